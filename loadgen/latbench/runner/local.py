"""Runs a target's coordinator in this process, with its workers beside it."""

import subprocess
import sys
from collections.abc import Callable

from latbench.analysis.group_run import GroupRun
from latbench.driver import Driver, RunConfig
from latbench.result.run import TargetResult
from latbench.runner.coordinator import Coordinator
from latbench.runner.worker_pool import WorkerPool

_LOOPBACK = "127.0.0.1"


def run_locally(run_config: RunConfig, driver: Driver, on_group_run: Callable[[GroupRun], None] | None) -> TargetResult:
    worker_pool = WorkerPool(run_config.workers, _LOOPBACK, 0)
    # -P: a folder named latbench where the user stands must not be imported.
    command = [sys.executable, "-P", "-m", "latbench"]
    command += ["pod-worker", _LOOPBACK, str(worker_pool.port), "--until-stdin-closes"]
    # Ctrl-C is for the coordinator alone, which stops the workers once it has what they measured.
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) for _ in range(worker_pool.size)]
    worker_pool.has_died = lambda: any(worker.poll() is not None for worker in workers)
    try:
        return Coordinator(run_config, driver, worker_pool, on_group_run).run()
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
