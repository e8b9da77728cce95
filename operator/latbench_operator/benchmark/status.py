"""Builds a benchmark's status, while it runs and when it has finished, within a limit on its size."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from latbench.kube.api import Object
from latbench.kube.status import BenchmarkStatus, TargetStatus
from latbench.kube.storage import pruned
from latbench.reasons import VerdictReason
from latbench.result.base import MAX_TEXT, clip
from latbench.result.formatting import describe_live, time_left
from latbench.result.run import Result, TargetResult, Verdict
from latbench.result.spend import Spend
from latbench.spec.size import json_bytes
from latbench.verdict.rules import SIMULATED
from latbench_operator.benchmark.figures import (
    comparison_figures,
    regression_figures,
    target_figures,
    with_rounded_figures,
)
from latbench_operator.benchmark.summary import final_row, live_row
from latbench_operator.events import conditions
from latbench_operator.state_machine.statuses import final_status
from latbench_operator.waits import Failure

MAX_STATUS_BYTES = 64 * 1024
MAX_STAGES = 12
"""Over all targets. Each takes 20 lines of `kubectl describe`."""
_CHARACTERS_PER_ITEM = 20
_PASSED_MESSAGES: dict[str, str] = {
    VerdictReason.OBJECTIVES_MET: "every objective was met",
    VerdictReason.MEASURED: "measured, with no objectives to judge by",
}
_ERRORS_AFTER_FULL_LOAD = {
    VerdictReason.INVALID_MEASUREMENT,
    VerdictReason.INCONCLUSIVE,
    VerdictReason.COMPARISON_INCOMPLETE,
    VerdictReason.UNCONFIRMED,
}
_OUTCOME_KEYS = {"name", "passed", "error", "reason", "message"}
_PROSE_KEYS = {"message", "log", "reasons", "notes", "cancelledBecause"}


def _cut(value: Any, max_items: int | None) -> Any:
    """Cuts every list to `max_items`, and every text in proportion."""
    max_characters = max_items * _CHARACTERS_PER_ITEM if max_items else None
    return pruned(value, max_items=max_items, max_characters=max_characters)


class _Detail(NamedTuple):
    """How much of a result goes into the status."""

    max_comparison_items: int | None
    all_stages: bool = False
    """Otherwise a target has only its headline stage."""
    max_target_items: int | None = None
    only_outcome: bool = False


_DETAIL_LEVELS = (
    _Detail(max_comparison_items=None, all_stages=True),
    _Detail(max_comparison_items=None),
    _Detail(max_comparison_items=10),
    _Detail(max_comparison_items=5, max_target_items=5),
    _Detail(max_comparison_items=1, max_target_items=5, only_outcome=True),
)


def _target_figures(result: Result, target: TargetResult, detail: _Detail) -> Object:
    figures = target_figures(result, target, detail.all_stages)
    if detail.max_target_items:
        figures = _cut(figures, detail.max_target_items)
    if detail.only_outcome:
        figures = pruned(figures, keep=_OUTCOME_KEYS)
    return figures


def _with_result(status: BenchmarkStatus, result: Result, detail: _Detail) -> BenchmarkStatus:
    comparison = comparison_figures(result.comparison) if result.comparison else None
    regression = regression_figures(result.regression) if result.regression else None
    verdict = Verdict.model_validate(status.verdict) if status.verdict else result.verdict
    summary, words = final_row(result, verdict)
    changes = {
        "targets": [final_status(_target_figures(result, target, detail)) for target in result.targets],
        "summary": summary,
        "detail": words,
        "spend": Spend.model_validate(with_rounded_figures(result.spend.stored())) if result.spend else None,
        "abridged": None if detail == _DETAIL_LEVELS[0] else True,
        "comparison": _cut(comparison, detail.max_comparison_items),
        "regression": _cut(regression, detail.max_comparison_items),
    }
    return status.model_copy(update=changes)


def _with_shorter_prose(status: BenchmarkStatus, max_characters: int) -> BenchmarkStatus:
    """Only messages and logs are cut, as names, reasons and times must stay whole."""
    stored = status.stored()
    targets = stored.get("targets", [])
    errors = [target["error"] for target in targets if target.get("error")]
    for part in (stored, stored.get("verdict", {}), *stored.get("conditions", []), *targets, *errors):
        for key in _PROSE_KEYS & part.keys():
            part[key] = pruned(part[key], max_characters=max_characters)
    return BenchmarkStatus.model_validate(stored | {"abridged": True})


def _ever_smaller(status: BenchmarkStatus, result: Result | None) -> Iterator[BenchmarkStatus]:
    """First with less and less of the result, and then with shorter and shorter messages."""
    if result:
        has_few_stages = sum(len(target.stages) for target in result.targets if not target.capacity) <= MAX_STAGES
        for detail in _DETAIL_LEVELS[0 if has_few_stages else 1 :]:
            status = _with_result(status, result, detail)
            yield status
    else:
        yield status
    # A character can take twelve bytes in JSON, so the usual limit on a text's length is not always enough.
    max_characters = MAX_TEXT // 2
    while max_characters:
        status = _with_shorter_prose(status, max_characters)
        yield status
        max_characters //= 2


def _within_size_limit(status: BenchmarkStatus, result: Result | None = None) -> BenchmarkStatus:
    for candidate in _ever_smaller(status, result):
        if json_bytes(candidate.stored()) <= MAX_STATUS_BYTES:
            break
    return candidate


def with_figures(status: BenchmarkStatus, result: Result) -> BenchmarkStatus:
    """The status with as much of the result as fits."""
    return _within_size_limit(status, result)


def _activity(target: TargetStatus) -> str:
    if target.message:
        return target.message
    if target.phase != "Running" or not target.progress:
        return target.phase
    progress = target.progress
    parts = [f"{progress.step} {progress.stage}" if progress.stage else progress.step]
    if progress.attempt:
        parts.append(f"attempt {progress.attempt}")
    if progress.live:
        parts.append(describe_live(progress.live))
    if progress.capacity_estimate:
        parts.append(f"capacity about {progress.capacity_estimate:g}/s so far")
    if progress.seconds_left is not None:
        parts.append(f"about {time_left(progress.seconds_left)}")
    return ", ".join(parts)


def _outlook(status: BenchmarkStatus) -> Iterator[str]:
    """The running searches' estimates, and the time left. A + says that some target's time is not in it."""
    unfinished = [target for target in status.targets if target.phase not in ("Collecting", "Done")]
    reports = [target.progress for target in unfinished if target.progress]
    yield from (f"~{report.capacity_estimate:g}/s" for report in reports if report.capacity_estimate)
    if times_s := [report.seconds_left for report in reports if report.seconds_left is not None]:
        is_whole = len(times_s) == len(unfinished) and not any(target.trial for target in unfinished)
        yield time_left(max(times_s)).replace(" ", " " if is_whole else "+ ")


def _without_outlook(progress: str | None) -> str | None:
    return progress and ", ".join(
        part for part in progress.split(", ") if not part.startswith("~") and not part.endswith(" left")
    )


def _progress(benchmark: Object, status: BenchmarkStatus) -> str:
    if confirming := [target for target in status.targets if target.is_confirming]:
        return f"confirming, {_load_sent(benchmark, confirming)}"
    if rounds := [target.repeat.number for target in status.targets if target.repeat]:
        return f"round {min(rounds)}"
    if trials := [target.trial.number for target in status.targets if target.trial]:
        return f"trial {'+'.join(map(str, trials))}"
    return _load_sent(benchmark, status.targets)


def _load_sent(benchmark: Object, targets: list[TargetStatus]) -> str:
    reports = [target.progress for target in targets if target.progress]
    sent = f"{sum(min(report.percent, 100) for report in reports) // len(targets)}%"
    if "search" in benchmark["spec"].get("load", {}):  # A search does not know how many probes it will need.
        sent = f"{sum(report.stages_done for report in reports)} probes"
    attempt = max((report.attempt or 0 for report in reports), default=0)
    return f"{sent}, attempt {attempt}" if attempt else sent


def _benchmark_phase(status: BenchmarkStatus) -> str:
    """A target that ends before its load pods are up does not make the benchmark Running."""
    phases = {target.phase for target in status.targets}
    if "Running" in phases or status.phase == "Running":
        return "Running"
    if phases & {"Preparing", "Starting"}:
        return "Preparing"
    return "Pending" if phases == {"Queued"} else status.phase


def unfinished_status(
    benchmark: Object, status: BenchmarkStatus, now: datetime, final_activity: str = "storing the result"
) -> BenchmarkStatus:
    """The status of a run that has not finished. `final_activity` is its message once all targets are Done."""
    phase = _benchmark_phase(status)
    activities = [f"{target.title}: {_activity(target)}" for target in status.targets if target.phase != "Done"]
    message = "; ".join(activities) or final_activity
    states = {"Finished": False, "Valid": None, "Passed": None, "Reconciling": True, "Stalled": False}
    live, detail = live_row(status)
    changes = {
        "observed_generation": benchmark["metadata"]["generation"],
        "phase": phase,
        "message": clip(message),
        "detail": detail,
        "live": live,
        "progress": ", ".join([_progress(benchmark, status), *_outlook(status)]),
        "conditions": conditions(benchmark, states, phase, message, now),
    }
    return _within_size_limit(status.model_copy(update=changes))


def finished_status(benchmark: Object, status: BenchmarkStatus, verdict: Verdict, now: datetime) -> BenchmarkStatus:
    """The status of a run that has its verdict, without the result's figures."""
    message = "; ".join(verdict.reasons[:3]) or _PASSED_MESSAGES.get(verdict.reason, verdict.reason)
    if SIMULATED in verdict.notes:
        message += " (simulated server)"
    sent_full_load = verdict.phase in ("Passed", "Failed") or verdict.reason in _ERRORS_AFTER_FULL_LOAD
    states: dict[str, bool | None] = {
        "Finished": True,
        "Valid": verdict.valid,
        "Passed": verdict.passed,
        "Reconciling": False,
        "Stalled": verdict.phase == "Error",
    }
    changes = {
        "observed_generation": benchmark["metadata"]["generation"],
        "phase": verdict.phase,
        "message": clip(message),
        "detail": verdict.reason,
        "live": None,
        "progress": "100%" if sent_full_load else _without_outlook(status.progress),
        "conditions": conditions(benchmark, states, verdict.reason, message, now),
        "finished_at": now,
        "verdict": _cut(verdict.stored(), max_items=10),
        "targets": [],
    }
    return _within_size_limit(status.model_copy(update=changes))


def failed_status(benchmark: Object, status: BenchmarkStatus, failure: Failure, now: datetime) -> BenchmarkStatus:
    """The status of a run that ends with no stored result."""
    reasons = failure.message.splitlines()
    verdict = Verdict(passed=False, valid=False, phase="Error", reason=failure.reason, reasons=reasons)
    return finished_status(benchmark, status, verdict, now)
