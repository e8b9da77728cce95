import re
import subprocess
import sys

import pytest

from latbench.cli.display import show_result
from latbench.verdict.diagnosis import explain
from support import reports


def shown(result, capsys, monkeypatch, **env):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in ({"TERM": "xterm"} | env).items():
        monkeypatch.setenv(name, value)
    show_result(result)
    return capsys.readouterr().out


@pytest.mark.parametrize("columns", [50, 80])
def test_a_narrow_terminal_shows_every_figure_whole_and_within_its_width(columns, capsys, monkeypatch):
    result = reports.run(rates=(10, 5000))
    result.targets[0].stages[0].name = "a-stage-with-a-name-of-forty-characters-"
    piped = shown(result, capsys, monkeypatch)
    narrow = re.sub("\x1b.*?m", "", shown(result, capsys, monkeypatch, FORCE_COLOR="1", COLUMNS=str(columns)))
    assert max(map(len, narrow.splitlines())) <= columns
    assert set(re.findall(r"[\d.,]+/[\d.,/]+", piped)) <= set(re.findall(r"[\d.,]+/[\d.,/]+", narrow))


def test_a_pipe_gets_plain_text_with_the_diagnosis_and_no_color_gets_no_colour(capsys, monkeypatch):
    result = reports.run(rates=(10, 40))
    piped = shown(result, capsys, monkeypatch)
    assert "\x1b" not in piped + shown(reports.hostile()[0], capsys, monkeypatch)
    assert explain(result.targets[0])[0] in piped
    assert re.search(r"\x1b\[[\d;]*3\dm", shown(result, capsys, monkeypatch, FORCE_COLOR="1"))
    assert not re.search(r"\x1b\[[\d;]*3\dm", shown(result, capsys, monkeypatch, FORCE_COLOR="1", NO_COLOR="1"))


def test_help_loads_none_of_the_libraries_that_are_slow_to_import():
    command = [sys.executable, "-X", "importtime", "-m", "latbench", "--help"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.findall(r"\| +(kubernetes|numpy|pydantic|rich|aiohttp|jinja2|yaml|locust)$", loaded, re.MULTILINE)
