"""Figures in words: the same in the terminal, the status, the report and every export."""

from decimal import Decimal
from typing import Literal, NamedTuple

from latbench.result.base import MAX_TEXT, clip
from latbench.result.run import Result, TargetResult
from latbench.result.stage import Failure, Figures, Latency, ObjectiveOutcome, Requests, StageResult
from latbench.spec.objective import Metric

Outcome = Literal["passed", "failed", "not judged", "invalid", "inconclusive"]
INCONCLUSIVE = "Inconclusive"
"""The problem of a stage, and the reason of a verdict, where objectives were neither surely met nor missed."""
USUAL_METRICS: tuple[Metric, ...] = ("ttft", "tpot", "e2e")
"""The latencies that are shown where there is no room for all."""


def number(value: float | None, digits: int = 3) -> str:
    """So many significant digits or all whole ones, and nothing for a figure with no samples."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{Decimal(f'{value:.{digits}g}'):,f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: list[str]) -> str:
    """Such as: a, b and c."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def percentiles(latency: Latency | None, between: str = "/") -> str:
    """p50, p95 and p99."""
    return between.join(map(number, (latency.p50, latency.p95, latency.p99))) if latency else ""


def percentile_name(metric: str, percentile: float, part: str | None = None) -> str:
    """Such as: p95 TTFT, or p95 TTFT of chat."""
    return f"p{percentile:g} {metric.upper()}" + (f" of {part}" if part else "")


def objective_name(goal: ObjectiveOutcome) -> str:
    return f"{percentile_name(goal.metric, goal.percentile)} within {goal.max_ms:g} ms"


def observed(goal: ObjectiveOutcome) -> str:
    """In milliseconds, with as many digits as it takes to lie on the right side of the limit."""
    texts = [number(goal.observed_ms, digits) for digits in range(3, 9)]
    return next(
        (text for text in texts if text and (float(text.replace(",", "")) <= goal.max_ms) == goal.met), texts[0]
    )


def describe_objective(goal: ObjectiveOutcome) -> str:
    if not goal.samples:
        return "missed: it has no samples"
    if goal.observed_ms is None:
        return "missed: too many requests failed or lack this figure"
    uncertainty = "" if goal.enough_samples else f", from too few samples ({goal.samples})"
    return f"{'met' if goal.met else 'missed'}: {observed(goal)} ms{uncertainty}"


class ObjectiveView(NamedTuple):
    """An objective's outcome as every format shows it."""

    name: str
    goal: ObjectiveOutcome
    part: str | None
    """The class of requests that it is for, if any."""
    value_ms: float | None
    value: str
    """value_ms as text. Empty where there is no figure."""
    state: Literal["met", "missed", "undecided"]
    text: str


def _measured_ms(figures: Figures, goal: ObjectiveOutcome) -> float | None:
    """The percentile of the requests that ended, unless one that failed or lacks the figure holds its rank."""
    latency, requests = figures.latency(goal.metric), figures.requests
    if not latency:
        return None
    without_figure = max(requests.failed, requests.sent - latency.count)
    if 100 * without_figure > (100 - goal.percentile) * requests.sent:
        return None
    stored = {50.0: latency.p50, 90.0: latency.p90, 95.0: latency.p95, 99.0: latency.p99, 100.0: latency.max}
    stored |= {point.percentile: point.value for point in latency.curve or []}
    # Where this percentile is not stored, the next higher one cannot flatter it.
    return stored[min(percentile for percentile in stored if percentile >= goal.percentile)]


def _view(stage: StageResult, part: Figures | None, goal: ObjectiveOutcome) -> ObjectiveView:
    part_name = part.name if part else None
    name = percentile_name(goal.metric, goal.percentile, part_name)
    value_ms, value, text = goal.observed_ms, observed(goal), describe_objective(goal)
    state: Literal["met", "missed", "undecided"] = "met" if goal.met else "missed"
    lost_to_stop = (
        stage.stopped_early and goal.observed_ms is None and any(each.effect == "Failed" for each in stage.problems)
    )
    if lost_to_stop and (measured_ms := _measured_ms(part or stage, goal)) is not None:
        # The objective counts requests that were never sent as slow. That says nothing about those that were.
        measured = goal.model_copy(update={"observed_ms": measured_ms, "met": measured_ms <= goal.max_ms})
        value_ms, value = measured_ms, observed(measured)
        state = "undecided" if measured.met else "missed"
        text = f"{state}: {value} ms until the stage was stopped early"
    elif stage.stopped_early and value:
        text += " until the stage was stopped early"
    elif lost_to_stop and not stage.requests.sent:
        state, text = "undecided", "undecided: the stage was stopped before any measured request ended"
    elif goal.met and is_inconclusive(stage):
        text += ", but the stage is inconclusive"
    return ObjectiveView(name, goal, part_name, value_ms, value, state, text)


def objective_views(stage: StageResult) -> list[ObjectiveView]:
    """The stage's own objectives, and then those of its classes."""
    views = [_view(stage, None, goal) for goal in stage.objectives]
    return views + [_view(stage, part, goal) for part in stage.classes or [] for goal in part.objectives]


def describe_unmeasured(requests: Requests) -> str:
    """What became of the planned requests that count neither as succeeded nor as failed."""
    cut_off = requests.cut_off or 0
    counts = {"cut off": cut_off, "not sent": requests.planned - requests.sent - cut_off}
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count > 0)


def describe_successes(requests: Requests) -> str:
    """Such as: 6 of 8 (4 cut off, 24 not sent)."""
    unmeasured = describe_unmeasured(requests)
    return f"{requests.succeeded:,} of {requests.sent:,}" + (f" ({unmeasured})" if unmeasured else "")


def describe_failure(error: Failure, most_characters: int = MAX_TEXT) -> str:
    return f"{error.count:,} failed with {error.kind}, such as: {clip(error.example, most_characters)}"


def is_inconclusive(stage: StageResult) -> bool:
    return any(problem.kind == INCONCLUSIVE for problem in stage.problems)


def outcome(stage: StageResult) -> Outcome:
    if not stage.valid:
        return "invalid"
    if not stage.judged:
        return "not judged"
    if stage.passed:
        return "passed"
    return "inconclusive" if is_inconclusive(stage) else "failed"


def gated_outcome(result: Result, target: TargetResult, stage: StageResult) -> str:
    """A stage that passed its objectives may still have failed the comparison with its baseline."""
    word = outcome(stage)
    if word != "passed" or not result.regression:
        return word
    gated_as = "search" if stage is target.capacity_stage else stage.name
    return result.regression.stage_outcome(target.name, gated_as) or word


def rate_unit(converses: bool) -> str:
    """A rate counts arrivals, and a conversation arrives once however many requests it makes."""
    return "conversations/s" if converses else "requests/s"


def describe_load(stage: StageResult) -> str:
    load = stage.load
    if load.concurrency:
        return f"concurrency {load.concurrency:,}"
    if load.rate is None:
        return f"{number(stage.client.offered_per_second or 0)} requests/s"
    ramp = "" if load.ramp_to is None else f" to {number(load.ramp_to)}"
    return f"{number(load.rate)}{ramp} {rate_unit(bool(stage.turns))}"
