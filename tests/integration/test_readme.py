"""The README's steps that need no cluster, taken from its text."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

from support.docs import ROOT, block, follow, missing_lines, rewritten
from support.retries import problem_kinds, retry_if_held_up


def targets(folder):
    """Of the latest result that a run in this folder has written."""
    latest = max(folder.glob("results/*/result.json"), key=lambda path: path.stat().st_mtime)
    return json.loads(latest.read_text())["targets"]


def test_the_first_benchmark_runs_against_the_simulator(tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    [simulate] = re.findall(r"`(\S*latbench simulate .*?)`", (ROOT / "README.md").read_text(encoding="utf-8"))
    simulate = shlex.split(rewritten(simulate, {"8000": 0}))
    script, env = block("README.md", "sh", "latbench run"), os.environ | {"PATH": os.defpath}
    with subprocess.Popen(simulate, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            shorter = {"http://127.0.0.1:8000": url, r"duration: 1m}\]": "duration: 1s}]\n    warmup: 0s"}
            (tmp_path / "voice.yaml").write_text(rewritten(block("README.md", "yaml", "name: voice"), shorter))
            done = retry_if_held_up(lambda _: follow(script, tmp_path, env), lambda _: problem_kinds(targets(tmp_path)))
        finally:
            server.terminate()
    [stage] = targets(tmp_path)[0]["stages"]
    assert stage["requests"]["succeeded"] == 7 and list(tmp_path.glob("results/*/report.html")), done.stdout
    # A busy machine can slow the simulator, which then misses the objective.
    assert done.returncode == int(stage["ttftMs"]["p95"] > 300), done.stdout


def test_the_demo_measures_three_pools_and_names_its_report(tmp_path):
    """As `make demo` runs it once it has installed, with one short stage."""
    shorter = {"16, 26, 36": 16, "duration: 2s": "duration: 250ms", "warmup: 500ms": "warmup: 0s"}
    (tmp_path / "demo.yaml").write_text(rewritten((ROOT / "examples/demo.yaml").read_text(), shorter))
    script = shlex.join([sys.executable, str(shutil.copy(ROOT / "examples/demo.py", tmp_path))])
    done = retry_if_held_up(lambda _: follow(script, tmp_path), lambda _: problem_kinds(targets(tmp_path)))
    assert [target["stages"][0]["requests"]["succeeded"] for target in targets(tmp_path)] == [4, 4, 4], done.stdout
    # This shorter run has other stages than the README's, so only the table's head is compared.
    shown = block("README.md", "text", "sim-medium").partition("rate-16")[0]
    assert missing_lines(shown, done.stdout) == [], done.stdout
    assert done.stdout.endswith(f"Open {(tmp_path / 'results/demo/report.html').as_uri()}\n")
