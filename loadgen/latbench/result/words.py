"""Figures in words: the same in the terminal, the status, the report and every export."""

from decimal import Decimal
from typing import Literal

from latbench.result.base import MOST_TEXT, clip
from latbench.result.stage import Failure, Latency, ObjectiveOutcome, StageResult
from latbench.spec.objective import Metric

Outcome = Literal["passed", "failed", "not judged", "invalid"]
USUAL_METRICS: tuple[Metric, ...] = ("ttft", "tpot", "e2e")
"""The latencies that are shown where there is no room for all."""


def number(value: float | None, digits: int = 3) -> str:
    """So many significant digits or all whole ones, and nothing for a figure with no samples."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{Decimal(f'{value:.{digits}g}'):,f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
    found = "no successful request holds it" if goal.observed_ms is None else f"{observed(goal)} ms"
    doubt = "" if goal.enough_samples else f", from too few samples ({goal.samples})"
    return f"{'met' if goal.met else 'missed'}: {found}{doubt}"


def describe_failure(error: Failure, most_characters: int = MOST_TEXT) -> str:
    return f"{error.count:,} failed with {error.kind}, such as: {clip(error.example, most_characters)}"


def outcome(stage: StageResult) -> Outcome:
    return (
        "invalid" if not stage.valid else "not judged" if not stage.judged else "passed" if stage.passed else "failed"
    )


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
