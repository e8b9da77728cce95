"""`latbench run` as a user runs it."""

import csv
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support.retries import retry_if_held_up

LATBENCH = [sys.executable, "-m", "latbench"]
# For tests that are not about timing error. A busy machine holds a worker up for 5 to 15 ms at a time.
BUSY_MACHINE = {"timingTolerance": {"absolute": "50ms"}}


def write_manifest(folder, url, stages=({"concurrency": 2, "requests": 6},), target=(), load=(), **spec):
    """One attempt at each stage, so that a test can count requests and cause faults. None gives a field's default."""
    load = {"warmup": "0s", "maxAttempts": 1, **({"stages": list(stages)} if stages else {}), **dict(load)}
    load = {name: value for name, value in load.items() if value is not None}
    spec = {"targets": [{"name": "t", "url": url, **dict(target)}], "load": load, **spec}
    document = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark", "metadata": {"name": "test"}}
    path = Path(folder, "manifest.yaml")
    path.write_text(json.dumps({**document, "spec": spec}))
    return path


@dataclass
class Run:
    code: int
    output: str
    folder: Path

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def target(self):
        return self.result["targets"][0]

    @property
    def stage(self):
        return self.target["stages"][0]

    @property
    def problems(self):
        return {problem["kind"]: problem for stage in self.target["stages"] for problem in stage["problems"]}

    @property
    def records(self):
        with (self.folder / "records.csv").open() as file:
            return list(csv.DictReader(file))


def start(manifest, prefix=(), **options):
    command = [*prefix, *LATBENCH, "run", manifest, "--output", manifest.parent / "out", "--records"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, manifest):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert "Traceback" not in output, output
    return Run(process.returncode, output, manifest.parent / "out")


def wait_for_line(process, text):
    assert any(text in line for line in iter(process.stdout.readline, "")), f"the run ended before {text!r}"


def run(folder, url, env=None, **spec):
    manifest = write_manifest(folder, url, **spec)
    return finish(start(manifest, env=env), manifest)


def run_undisturbed(folder, url, load=(), **spec):
    """A shared machine can hold a worker up, and latbench then rightly voids the stage. Runs again, as a user would."""
    load = BUSY_MACHINE | dict(load)
    return retry_if_held_up(lambda _: run(folder, url, load=load, **spec), lambda found: found.problems.keys())
