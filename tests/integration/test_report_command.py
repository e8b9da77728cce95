import json
import subprocess
import sys

import pytest

from latbench.report.formats import render_json
from support.nightly import night
from support.reports import nights


@pytest.fixture
def report(tmp_path):
    result, history = nights(12)
    (tmp_path / "result.json").write_text(render_json(result))
    (tmp_path / "history.json").write_text(history.exported())

    def run(*arguments):
        command = [sys.executable, "-m", "latbench", "report", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_folder_and_a_history_give_a_report_with_the_trend(report, tmp_path):
    assert report(".", "--history", "history.json").returncode == 0
    assert '<section id="trend">' in (tmp_path / "report.html").read_text()


def test_a_history_gives_the_report_the_verdict_of_the_gate(report, tmp_path):
    (tmp_path / "last.json").write_text(render_json(night(1)))
    (tmp_path / "tonight.json").write_text(render_json(night(2, ttft=300)))
    assert "Failed (Regressed)" in report("tonight.json", "--history", "last.json", "--format", "markdown").stdout


def test_other_formats_go_to_standard_output_or_follow_the_files_name(report, tmp_path):
    assert json.loads(report("result.json", "--format", "json").stdout)["name"] == "night-11"
    report("result.json", "-o", "out.xml")
    assert "<testsuite" in (tmp_path / "out.xml").read_text()


@pytest.mark.parametrize(
    ("arguments", "error_message"),
    [
        (["history.json"], "not a result"),
        (["result.json", "-o", "no/report.html"], "cannot write"),
        (["result.json", "--format", "csv", "-o", "result.json"], "would be overwritten"),
    ],
)
def test_bad_input_is_named(report, arguments, error_message):
    done = report(*arguments)
    assert (done.returncode, error_message in done.stderr) == (2, True), done.stderr
