"""The one way in which a test may try again: when latbench itself says that the machine held a worker up."""

import os

HELD_UP = {"ClientBehind", "LateReads"}
MAX_ATTEMPTS = 4
# For a whole test run. A change that makes workers stall more often must not hide behind the retries.
BUDGET = 6

retries = []
"""The test and the kinds of problem, for each retry so far."""


def problem_kinds(targets):
    """Of targets as a result holds them."""
    targets = [*targets, *(target["confirmation"] for target in targets if "confirmation" in target)]
    stages = [stage for target in targets for stage in target.get("stages", [])]
    return {problem["kind"] for stage in stages for problem in stage.get("problems", [])}


def retry_if_held_up(measure, kinds_of):
    """Returns the first `measure(attempt)` in which `kinds_of` finds no held-up worker. Attempts count from 1."""
    for attempt in range(1, MAX_ATTEMPTS + 1):
        outcome = measure(attempt)
        held_up = HELD_UP & kinds_of(outcome)
        if not held_up:
            return outcome
        retries.append((os.environ.get("PYTEST_CURRENT_TEST", "a script").removesuffix(" (call)"), sorted(held_up)))
    raise AssertionError(f"a worker was held up in each of {MAX_ATTEMPTS} attempts: {outcome}")


def pytest_sessionfinish(session):
    if len(retries) > BUDGET and not session.exitstatus:
        session.exitstatus = 1


def pytest_terminal_summary(terminalreporter):
    if retries:
        terminalreporter.section(f"{len(retries)} of {BUDGET} allowed retries", red=len(retries) > BUDGET)
    for test, kinds in retries:
        terminalreporter.line(f"{test}: {', '.join(kinds)}")
