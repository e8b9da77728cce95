"""The README's steps that need no cluster, taken from its text."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

from support.docs import ROOT, block, follow, rewritten
from support.runs import HELD_UP


def test_the_first_benchmark_runs_against_the_simulator(tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    [simulate] = re.findall(r"`(\S*latbench simulate .*?)`", (ROOT / "README.md").read_text(encoding="utf-8"))
    simulate = shlex.split(rewritten(simulate, {"8000": 0}))
    with subprocess.Popen(simulate, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            shorter = {"http://127.0.0.1:8000": url, r"duration: 1m}\]": "duration: 1s}]\n    warmup: 0s"}
            (tmp_path / "voice.yaml").write_text(rewritten(block("README.md", "yaml", "name: voice"), shorter))
            done = follow(block("README.md", "sh", "latbench run"), tmp_path, os.environ | {"PATH": os.defpath})
        finally:
            server.terminate()
    [folder] = (tmp_path / "results").iterdir()
    [stage] = json.loads((folder / "result.json").read_text())["targets"][0]["stages"]
    assert (stage["requests"]["succeeded"], (folder / "report.html").exists()) == (7, True), done.stdout
    # A busy machine holds up the worker, which voids the stage, or the simulator, which then misses the objective.
    held_up = HELD_UP & {problem["kind"] for problem in stage["problems"]}
    assert done.returncode == (3 if held_up else int(stage["ttftMs"]["p95"] > 300)), done.stdout


def test_the_demo_measures_three_pools_and_names_its_report(tmp_path):
    """As `make demo` runs it once it has installed, with one short stage."""
    shorter = {"16, 26, 36": 16, "duration: 2s": "duration: 250ms", "warmup: 500ms": "warmup: 0s"}
    (tmp_path / "demo.yaml").write_text(rewritten((ROOT / "examples/demo.yaml").read_text(), shorter))
    done = follow(shlex.join([sys.executable, str(shutil.copy(ROOT / "examples/demo.py", tmp_path))]), tmp_path)
    stages = [
        target["stages"][0] for target in json.loads((tmp_path / "results/demo/result.json").read_text())["targets"]
    ]
    assert [stage["requests"]["succeeded"] for stage in stages] == [4, 4, 4], done.stdout
    if not HELD_UP & {problem["kind"] for stage in stages for problem in stage["problems"]}:
        assert done.stdout.endswith(f"Open {(tmp_path / 'results/demo/report.html').as_uri()}\n")
