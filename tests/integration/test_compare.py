import subprocess
import sys
from xml.etree import ElementTree

import pytest

from latbench.report.formats import render_json
from support.nightly import SPEC, Schedule, night


@pytest.fixture
def compare(tmp_path):
    files = {
        "old.json": render_json(night(1)),
        "same/result.json": render_json(night(2, ttft=183)),
        "slow.json": render_json(night(30, ttft=230)),
        "unlike.json": render_json(night(4, setup={"replicas": 2})),
        "longer.json": render_json(night(4, spec=SPEC | {"workload": {"promptTokens": 4000}})),
        "history.json": Schedule(20).history.exported(),
        "other.json": "{}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "latbench", "compare"]
    return lambda line: subprocess.run([*command, *line.split()], cwd=tmp_path, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("old.json same", 0, "No regression in 12 figures"),
        ("history.json slow.json --min-change 0.5", 0, "Passed"),
        ("old.json unlike.json", 3, "the replicas changed"),
        ("old.json longer.json", 3, "workload.promptTokens from the default to 4000"),
        ("old.json other.json", 2, "other.json: not a result"),
        ("gone.json old.json", 2, "cannot read gone.json"),
        ("old.json", 2, "at least one baseline"),
    ],
)
def test_the_exit_code_gives_the_verdict(compare, line, code, said):
    done = compare(line)
    assert (done.returncode, said in done.stdout + done.stderr) == (code, True), done


def test_a_regression_exits_with_1_and_fails_the_junit_report(compare, tmp_path):
    done = compare("old.json same slow.json --output out")
    assert (done.returncode, done.stdout) == (1, (tmp_path / "out/summary.md").read_text())
    assert ElementTree.parse(tmp_path / "out/junit.xml").getroot().get("failures") == "4"
