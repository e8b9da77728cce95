"""Turns figures into text, in the same way for the terminal, the status, the report and every export."""

from decimal import Decimal
from typing import Literal, NamedTuple

from latbench.reasons import ProblemKind
from latbench.result.base import MAX_TEXT, clip
from latbench.result.live import LiveFigures, LiveRequests, Percentiles
from latbench.result.run import Result, TargetResult
from latbench.result.stage import Failure, Figures, Latency, ObjectiveOutcome, Requests, StageResult

StageOutcome = Literal["passed", "failed", "not judged", "invalid", "inconclusive"]
ObjectiveState = Literal["met", "missed", "undecided"]
_SECOND_RUN = " (second run)"


def number(value: float | None, digits: int = 3) -> str:
    """The value to this many significant digits, or to a whole number if that has more. Empty for None."""
    if value is None:
        return ""
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    rounded = Decimal(f"{value:.{digits}g}")
    return f"{rounded:,f}"  # Unlike a float, a Decimal prints a small number in full and adds no zeros.


def money(amount: float, currency: str | None) -> str:
    """Such as: 1,460 USD."""
    return f"{number(amount)} {currency}" if currency else number(amount)


def price(amount: float, currency: str | None) -> str:
    """Such as: 1.10 USD, or 0.075 USD. Unlike a measured cost, a price is exact."""
    text = f"{amount:,.2f}" if round(amount, 2) == round(amount, 9) else number(amount, 5)
    return f"{text} {currency}" if currency else text


def describe_range(low: float | None, high: float | None) -> str:
    """Such as: 14.9 to 19.3. Empty where an end is unknown, or both read the same."""
    is_range = low is not None and high is not None and number(low) != number(high)
    return f"{number(low)} to {number(high)}" if is_range else ""


def cost_heading(heading: str, currency: str | None) -> str:
    """For a column or an axis of costs."""
    return f"{heading}, {currency}" if currency else heading


def priced_tokens(is_pooling: bool) -> str:
    return f"per million {'input' if is_pooling else 'output'} tokens"


def token_cost_heading(is_pooling: bool, currency: str | None) -> str:
    return cost_heading(f"Cost {priced_tokens(is_pooling)}", currency)


def work_rates(stage: StageResult, is_pooling: bool) -> dict[str, str]:
    """What the stage got done each second, by heading."""
    if is_pooling:
        return {"Inputs/s": number(stage.inputs_per_second), "Input tokens/s": number(stage.input_tokens_per_second)}
    return {"Output tokens/s": number(stage.output_tokens_per_second)}


def time_left(seconds: int) -> str:
    """Such as: 40s left, 12m left or 2h05m left."""
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours}h{minutes:02}m left"
    return f"{minutes}m left" if seconds >= 100 else f"{seconds}s left"


def counted(count: int, noun: str) -> str:
    """Such as: 1 stage, or 3 stages."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: list[str]) -> str:
    """Such as: a, b and c."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def percentiles(latency: Latency | Percentiles | None, between: str = "/") -> str:
    """p50, p95 and p99."""
    return between.join(map(number, (latency.p50, latency.p95, latency.p99))) if latency else ""


def error_share(requests: Requests | LiveRequests) -> str:
    """Such as: 1.25%. Empty if no request has ended."""
    ended = requests.succeeded + requests.failed
    return f"{number(100 * requests.failed / ended)}%" if ended else ""


def describe_live(live: LiveFigures) -> str:
    """Such as "so far: 4.9 requests/s, 0% failed, p50/95/99 TTFT 48/70/120 ms, E2E 910/1,204/1,310 ms"."""
    if not (failed := error_share(live.requests)):
        return "no reply so far"
    rates = {
        "requests/s": live.requests_per_second,
        "tokens/s": live.output_tokens_per_second,
        "inputs/s": live.inputs_per_second,
    }
    parts = [f"{number(rate)} {unit}" for unit, rate in rates.items() if rate is not None] + [f"{failed} failed"]
    latencies = {"TTFT": live.ttft_ms, "TPOT": live.tpot_ms, "E2E": live.e2e_ms}
    if timed := [f"{label} {percentiles(latency)} ms" for label, latency in latencies.items() if latency]:
        parts.append(f"p50/95/99 {', '.join(timed)}")
    return f"so far: {', '.join(parts)}"


def percentile_name(metric: str, percentile: float, part: str | None = None) -> str:
    """Such as: p95 TTFT, or p95 TTFT of chat."""
    name = f"p{percentile:g} {metric.upper()}"
    return f"{name} of {part}" if part else name


def objective_name(objective: ObjectiveOutcome) -> str:
    return f"{percentile_name(objective.metric, objective.percentile)} within {objective.max_ms:g} ms"


def observed(objective: ObjectiveOutcome) -> str:
    """The observed milliseconds, with enough digits that rounding does not move them across the limit."""
    if objective.observed_ms is None:
        return ""
    for digits in range(3, 9):
        text = number(objective.observed_ms, digits)
        looks_met = float(text.replace(",", "")) <= objective.max_ms
        if looks_met == objective.met:
            return text
    return number(objective.observed_ms)


def describe_objective(objective: ObjectiveOutcome) -> str:
    if not objective.samples:
        return "missed: it has no samples"
    if objective.observed_ms is None:
        return "missed: too many requests failed or lack this figure"
    text = f"{'met' if objective.met else 'missed'}: {observed(objective)} ms"
    return text if objective.enough_samples else f"{text}, from too few samples ({objective.samples})"


class ObjectiveView(NamedTuple):
    """An objective's outcome as every format shows it."""

    name: str
    objective: ObjectiveOutcome
    part: str | None
    """The class of requests that it is for, if any."""
    value_ms: float | None
    value: str
    """value_ms as text. Empty where there is no figure."""
    state: ObjectiveState
    text: str


def _measured_ms(figures: Figures, objective: ObjectiveOutcome) -> float | None:
    """The percentile over the requests that ended. None if it falls on one that failed or lacks the figure."""
    latency, requests = figures.latency(objective.metric), figures.requests
    if not latency:
        return None
    without_figure = max(requests.failed, requests.sent - latency.count)
    if 100 * without_figure > (100 - objective.percentile) * requests.sent:
        return None
    stored = {50.0: latency.p50, 90.0: latency.p90, 95.0: latency.p95, 99.0: latency.p99, 100.0: latency.max}
    stored |= {point.percentile: point.value for point in latency.curve or []}
    # Where this percentile is not stored, take the next higher one, which cannot make the server look faster.
    return stored[min(percentile for percentile in stored if percentile >= objective.percentile)]


def _view(stage: StageResult, part: Figures | None, objective: ObjectiveOutcome) -> ObjectiveView:
    part_name = part.name if part else None
    name = percentile_name(objective.metric, objective.percentile, part_name)
    value_ms = objective.observed_ms
    value = observed(objective)
    text = describe_objective(objective)
    state: ObjectiveState = "met" if objective.met else "missed"
    server_failed = any(problem.effect == "Failed" for problem in stage.problems)
    unmeasured_after_stop = stage.stopped_early and server_failed and objective.observed_ms is None
    measured_ms = _measured_ms(part or stage, objective) if unmeasured_after_stop else None
    if measured_ms is not None:
        # The objective counts requests that were never sent as slow. That says nothing about those that were.
        measured = objective.model_copy(update={"observed_ms": measured_ms, "met": measured_ms <= objective.max_ms})
        value_ms = measured_ms
        value = observed(measured)
        state = "undecided" if measured.met else "missed"
        text = f"{state}: {value} ms until the stage was stopped early"
    elif stage.stopped_early and value:
        text += " until the stage was stopped early"
    elif unmeasured_after_stop and not stage.requests.sent:
        state = "undecided"
        text = "undecided: the stage was stopped before any measured request ended"
    elif objective.met and is_inconclusive(stage):
        text += ", but the stage is inconclusive"
    return ObjectiveView(name, objective, part_name, value_ms, value, state, text)


def objective_views(stage: StageResult) -> list[ObjectiveView]:
    """The stage's own objectives, and then those of its classes."""
    views = [_view(stage, None, objective) for objective in stage.objectives]
    return views + [_view(stage, part, objective) for part in stage.classes or [] for objective in part.objectives]


def describe_unmeasured(requests: Requests) -> str:
    """What became of the planned requests that count neither as succeeded nor as failed."""
    cut_off = requests.cut_off or 0
    counts = {"cut off": cut_off, "not sent": requests.planned - requests.sent - cut_off}
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count > 0)


def describe_successes(requests: Requests) -> str:
    """Such as: 6 of 8 (4 cut off, 24 not sent)."""
    successes = f"{requests.succeeded:,} of {requests.sent:,}"
    gave_up = f"{requests.gave_up:,} more gave up" if requests.gave_up else ""
    unmeasured = ", ".join(filter(None, [describe_unmeasured(requests), gave_up]))
    return f"{successes} ({unmeasured})" if unmeasured else successes


def describe_failure(error: Failure, max_characters: int = MAX_TEXT) -> str:
    return f"{error.count:,} failed with {error.kind}, such as: {clip(error.example, max_characters)}"


def is_inconclusive(stage: StageResult) -> bool:
    return stage.has_problem(ProblemKind.INCONCLUSIVE)


def outcome(stage: StageResult) -> StageOutcome:
    if not stage.valid:
        return "invalid"
    if not stage.judged:
        return "not judged"
    if stage.passed:
        return "passed"
    return "inconclusive" if is_inconclusive(stage) else "failed"


def second_run_stages(target: TargetResult) -> list[StageResult]:
    """The stages of a confirmation run, named as such."""
    second = target.confirmation.steady_stages if target.confirmation else []
    return [stage.model_copy(update={"name": stage.name + _SECOND_RUN}) for stage in second]


def listed_stages(target: TargetResult) -> list[StageResult]:
    """The stages that a table lists."""
    return target.steady_stages + second_run_stages(target)


def gated_outcome(result: Result, target: TargetResult, stage: StageResult) -> str:
    """A stage that passed its objectives may still have failed the comparison with its baseline."""
    word = outcome(stage)
    if word != "passed" or not result.regression:
        return word
    name_in_history = "search" if stage is target.capacity_stage else stage.name.removesuffix(_SECOND_RUN)
    return result.regression.stage_outcome(target.name, name_in_history) or word


def rate_unit(has_conversations: bool) -> str:
    """A rate counts arrivals, and a conversation arrives once however many requests it makes."""
    return "conversations/s" if has_conversations else "requests/s"


def describe_load(stage: StageResult) -> str:
    load = stage.load
    if load.concurrency:
        return f"concurrency {load.concurrency:,}"
    if load.rate is None:
        return f"{number(stage.client.offered_per_second or 0)} requests/s"
    ramp = "" if load.ramp_to is None else f" to {number(load.ramp_to)}"
    return f"{number(load.rate)}{ramp} {rate_unit(bool(stage.turns))}"
