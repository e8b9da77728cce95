"""The status of a benchmark under way, and of one that has ended."""

from datetime import datetime
from typing import Any

from latbench.kube.api import Object
from latbench.kube.status import BenchmarkStatus, Summary, TargetStatus
from latbench.result.base import MAX_TEXT, clip
from latbench.result.formatting import number, percentiles
from latbench.result.run import Result, TargetResult, Verdict
from latbench.result.stage import Latency
from latbench.spec.size import json_bytes
from latbench.verdict.headline import headline_stage
from latbench.verdict.rules import SIMULATED
from latbench_operator.events import conditions

BUDGET_BYTES = 64 * 1024
_PASSED = {"ObjectivesMet": "every objective was met", "Measured": "measured, with no objectives to judge by"}
_UNDECIDED = {"InvalidMeasurement", "Inconclusive", "ComparisonIncomplete"}
_BULKY = {"curve", "timeline", "classes", "turns", "client", "window", "cacheConfig", "env", "discardedAttempts"}
_HEADLINE = {"name", "valid", "passed", "ttftMs", "tpotMs", "e2eMs", "p50", "p95", "p99"}
_HEADLINE |= {"requestsPerSecond", "outputTokensPerSecond"}
_PROSE = {"message", "log", "reasons", "notes", "cancelledBecause"}


def _shortened(value: Any, most: int, field: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _shortened(part, most, key) for key, part in value.items()}
    if isinstance(value, list):
        return [_shortened(item, most, field) for item in value]
    return clip(value, most) if field in _PROSE and isinstance(value, str) else value


def _within_budget(status: BenchmarkStatus) -> BenchmarkStatus:
    """A character can take twelve bytes, so limits on the length of texts do not suffice."""
    most = MAX_TEXT
    while json_bytes(stored := status.stored()) > BUDGET_BYTES and (most := most // 2):
        status = BenchmarkStatus.model_validate(_shortened(stored, most) | {"abridged": True})
    return status


def _doing(target: TargetStatus) -> str:
    if target.message or target.phase != "Running" or not (progress := target.progress):
        return f"{target.name}: {target.message or target.phase}"
    return f"{target.name}: {progress.step}" + (f" {progress.stage}" if progress.stage else "")


def _progress(benchmark: Object, status: BenchmarkStatus) -> str:
    """A search does not know how many probes it will need."""
    reports = [target.progress for target in status.targets if target.progress]
    if "search" in benchmark["spec"].get("load", {}):
        return f"{sum(report.stages_done for report in reports)} probes"
    return f"{sum(min(report.percent, 100) for report in reports) // len(status.targets)}%"


def _phase(status: BenchmarkStatus) -> str:
    """A target that ends before its load pods are up does not make the benchmark Running."""
    phases = {target.phase for target in status.targets}
    if "Running" in phases or status.phase == "Running":
        return "Running"
    if phases & {"Preparing", "Starting"}:
        return "Preparing"
    return "Pending" if phases == {"Queued"} else status.phase


def under_way(
    benchmark: Object, status: BenchmarkStatus, now: datetime, last: str = "storing the result"
) -> BenchmarkStatus:
    phase = _phase(status)
    message = "; ".join(_doing(target) for target in status.targets if target.phase != "Done") or last
    states = {"Finished": False, "Valid": None, "Passed": None, "Reconciling": True, "Stalled": False}
    changes = {
        "observed_generation": benchmark["metadata"]["generation"],
        "phase": phase,
        "message": clip(message),
        "progress": _progress(benchmark, status),
        "conditions": conditions(benchmark, states, phase, message, now),
    }
    return _within_budget(status.model_copy(update=changes))


def _percentiles(latency: Latency | None) -> str | None:
    return f"{percentiles(latency)}ms" if latency else None


def _summary(result: Result) -> Summary | None:
    """Of the first target that shares the verdict."""
    for target in sorted(result.targets, key=lambda target: target.passed != result.verdict.passed):
        if stage := headline_stage(target):
            return Summary(
                target=target.name,
                stage=clip(stage.name, 100),
                ttft=_percentiles(stage.ttft_ms),
                tpot=_percentiles(stage.tpot_ms),
                e2e=_percentiles(stage.e2e_ms),
                requests_per_second=number(stage.requests_per_second) or None,
                output_tokens_per_second=number(stage.output_tokens_per_second) or None,
            )
    return None


def _pruned(value: Any, drop: set[str], keep: set[str] | None = None, most: int | None = None) -> Any:
    """Without the keys in drop or outside keep, and with lists and texts cut to `most` items and 20 times that."""
    if isinstance(value, dict):
        kept = (key for key in value if key not in drop and (keep is None or key in keep))
        return {key: _pruned(value[key], drop, keep, most) for key in kept}
    if isinstance(value, list):
        return [_pruned(item, drop, keep, most) for item in value[:most]]
    return clip(value, 20 * most) if most and isinstance(value, str) else value


def _figures(target: TargetResult, brevity: int) -> Object:
    """From 0 to 4: all stages, their headline figures, the headline stage's, with less text, and no figures."""
    if brevity >= 2:
        target = target.model_copy(update={"stages": list(filter(None, [headline_stage(target)]))})
    figures: Object = _pruned(target.stored(), _BULKY)
    if brevity >= 1:
        figures["stages"] = _pruned(figures["stages"], _BULKY, _HEADLINE)
    if brevity >= 3:
        figures = _pruned(figures, {"server"}, most=5)
    return figures if brevity < 4 else _pruned(figures, set(), {"name", "passed", "error", "reason", "message"})


def ended(benchmark: Object, status: BenchmarkStatus, verdict: Verdict, now: datetime) -> BenchmarkStatus:
    message = "; ".join(verdict.reasons[:3]) or _PASSED.get(verdict.reason, verdict.reason)
    message += " (simulated server)" * (SIMULATED in verdict.notes)
    error = verdict.phase == "Error"
    all_sent = verdict.phase in ("Passed", "Failed") or verdict.reason in _UNDECIDED
    states: dict[str, bool | None] = {
        "Finished": True,
        "Valid": verdict.valid,
        "Passed": verdict.passed,
        "Reconciling": False,
        "Stalled": error,
    }
    changes = {
        "observed_generation": benchmark["metadata"]["generation"],
        "phase": verdict.phase,
        "message": clip(message),
        "progress": "100%" if all_sent else status.progress,
        "conditions": conditions(benchmark, states, verdict.reason, message, now),
        "finished_at": now,
        "verdict": _pruned(verdict.stored(), set(), most=10),
        "targets": [],
    }
    return _within_budget(status.model_copy(update=changes))


def failed(benchmark: Object, status: BenchmarkStatus, reason: str, message: str, now: datetime) -> BenchmarkStatus:
    """The end of a run that has no stored result."""
    verdict = Verdict(passed=False, valid=False, phase="Error", reason=reason, reasons=message.splitlines())
    return ended(benchmark, status, verdict, now)


def with_figures(status: BenchmarkStatus, result: Result) -> BenchmarkStatus:
    """As much of the result as the budget allows."""
    wholes = result.model_copy(update={"targets": []}).stored()
    for brevity in range(5):
        targets = [TargetStatus(phase="Done", **_figures(target, brevity)) for target in result.targets]
        parts = {
            part: _pruned(wholes.get(part), _BULKY, most=(None, 20, 10, 5, 1)[brevity])
            for part in ("comparison", "regression")
        }
        changes = {"targets": targets, "summary": _summary(result), "abridged": brevity > 0 or None, **parts}
        status = status.model_copy(update=changes)
        if json_bytes(status.stored()) <= BUDGET_BYTES:
            break
    return _within_budget(status)
