"""Runs one target here as if the operator had found its pods. The engine patches the process, so it gets its own."""

import json
import sys

if __name__ == "__main__":
    from latbench.runner.local import run_locally

    # isort: split
    from latbench.driver import RunConfig, TargetState

    class Driver:
        def observe(self):
            return TargetState.model_validate_json(sys.argv[2])

        def show(self, progress):
            pass

        def save(self, measurements):
            pass

    run_config = RunConfig(spec=json.loads(sys.argv[1]), target="t", workers=1)
    print(run_locally(run_config, Driver(), None).model_dump_json())
