"""The tutorial's own commands print what the tutorial shows."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.docs import block, blocks, follow, missing_lines, rewritten
from support.retries import problem_kinds, retry_if_held_up

PAGE = "docs/start/tutorial.md"
ENV = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}


@pytest.fixture
def folder(tmp_path):
    """Holds the tutorial's manifest, which points at the tutorial's simulator."""
    simulate = shlex.split(rewritten(block(PAGE, "sh", "latbench simulate"), {"8000": 0}))
    with subprocess.Popen(simulate, env=ENV, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            manifest = rewritten(block(PAGE, "yaml", "name: first"), {"http://127.0.0.1:8000": url})
            (tmp_path / "first.yaml").write_text(manifest)
            yield tmp_path
        finally:
            server.terminate()


def test_each_command_prints_what_the_tutorial_shows(folder):
    def run_all(_attempt):
        return [follow(command, folder, ENV) for command in commands]

    def problems(_runs):
        return problem_kinds(json.loads((folder / "results/first/result.json").read_text())["targets"])

    sessions = [re.fullmatch(r"\$ (.*?)\n(.*)", text, re.DOTALL) for text in blocks(PAGE, "console")]
    commands = [session[1] for session in sessions]
    runs = retry_if_held_up(run_all, problems)

    for session, run in zip(sessions, runs, strict=True):
        assert missing_lines(session[2], run.stdout) == [], run.stdout
    assert [run.returncode for run in runs] == [0, 1, 0]
    assert "Where the time goes" in (folder / "results/first/report.html").read_text(encoding="utf-8")
    assert "ObjectiveMissed" in (folder / "summary.md").read_text(encoding="utf-8")


def test_only_numbers_and_spacing_may_differ_from_what_is_shown():
    shown = "a  1,200.5 ms passed\n...\nb 3 ms"
    assert missing_lines(shown, "a 7 ms   passed\nmore\nb 40 ms") == []
    assert missing_lines(shown, "a 7 ms passed\nb 40 s") == ["b 3 ms"]
    assert missing_lines(shown, "b 40 ms\na 7 ms passed") == ["b 3 ms"]
