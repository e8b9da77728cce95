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


def test_the_demo_ranks_two_pools_answers_a_question_and_catches_a_slowdown(tmp_path):
    """As `make demo` runs it once it has installed, in a path with spaces. One short stage stands for each search."""
    (folder := tmp_path / "my files").mkdir()
    shorter = {
        "demo.yaml": {"search: {tol.*}": "stages: [{rate: 8, requests: 8}]", "percentile: 90": "percentile: 10"},
        "demo-gate.yaml": {"requests: 60": "requests: 18"},
    }
    for name, changes in shorter.items():
        (folder / name).write_text(rewritten((ROOT / "examples" / name).read_text(), changes))
    done = follow(shlex.join([sys.executable, str(shutil.copy(ROOT / "examples/demo.py", folder))]), folder)
    assert done.returncode == 0, done.stdout
    assert [target["stages"][0]["requests"]["succeeded"] for target in targets(folder)] == [8, 8], done.stdout
    assert "at 200 requests/s" in done.stdout and "at 3 requests/s" in done.stdout, done.stdout
    # The rows are in the order of their changes, which varies. So only the table's head is compared.
    shown = block("README.md", "text", "sim-large").partition("sim-large")[0]
    assert missing_lines(shown, done.stdout) == [], done.stdout
    assert "Failed (Regressed)" in done.stdout
    for report in ("report.html", "gate/report.html"):
        assert (folder / "results/demo" / report).is_file()
        assert (folder / "results/demo" / report).as_uri() in done.stdout
