"""Runs a benchmark with an installed latbench, not the checkout's. The one argument is the folder of its commands."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import latbench
import latbench_operator.__main__ as operator

ROOT = Path(__file__).resolve().parents[2]
# Slow, so that a busy machine's pauses are too small to void the stage.
SIMULATOR = ["simulate", "--port=0", "--step-ms=300"]
MANIFEST = """
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: installed}
spec:
  targets: [{name: simulator, url: "URL"}]
  workload: {promptTokens: 50, outputTokens: 1}
  load: {warmup: 0s, stages: [{concurrency: 2, requests: 4}]}
"""


def main(scripts):
    assert not any(Path(module.__file__).is_relative_to(ROOT) for module in (latbench, operator))
    version = subprocess.check_output([Path(scripts, "kubectl-latbench"), "--version"], text=True)
    assert version.strip() == latbench.__version__
    command = Path(scripts, "latbench")
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([command, *SIMULATOR], stdout=subprocess.PIPE, text=True) as simulator,
    ):
        try:
            manifest = MANIFEST.replace("URL", simulator.stdout.readline().split()[-1])
            done = subprocess.run([command, "run", "-", "--output=."], input=manifest, text=True, cwd=folder)
        finally:
            simulator.terminate()
        [stage] = json.loads(Path(folder, "result.json").read_text())["targets"][0]["stages"]
        assert (done.returncode, stage["requests"]["succeeded"]) == (0, 4)
        assert "Observable, Inc." in Path(folder, "report.html").read_text(encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
