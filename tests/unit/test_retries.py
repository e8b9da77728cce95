"""The retry helper of these tests, run in a pytest of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.retries import BUDGET, MAX_ATTEMPTS

TESTS = """
import pytest
from support.retries import retry_if_held_up

@pytest.mark.parametrize("number", range({tests}))
def test_measuring(number):
    assert retry_if_held_up(lambda attempt: {{"{kind}"}} if attempt <= {bad_attempts} else set(), set) == set()
"""


@pytest.mark.parametrize(
    ("tests", "kind", "bad_attempts", "code", "words"),
    [
        (1, "LateReads", 1, 0, "test_it.py::test_measuring[0]: LateReads"),
        (BUDGET + 1, "LateReads", 1, 1, f"{BUDGET + 1} of {BUDGET} allowed retries"),
        (1, "ClientBehind", MAX_ATTEMPTS, 1, f"in each of {MAX_ATTEMPTS} attempts"),
        (1, "WorkerLost", 1, 1, "1 failed"),
    ],
)
def test_only_a_held_up_worker_is_retried_visibly_and_within_a_budget(tmp_path, tests, kind, bad_attempts, code, words):
    (tmp_path / "test_it.py").write_text(TESTS.format(tests=tests, kind=kind, bad_attempts=bad_attempts))
    env = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "support.retries"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == code and words in done.stdout, done.stdout
