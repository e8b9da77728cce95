"""Finds out whether a stage met its objectives only because the server had less to do than the manifest asks for."""

from collections.abc import Iterator
from math import prod
from statistics import fmean
from typing import NamedTuple

from latbench.latency import LATENCIES, METRICS, Metric
from latbench.reasons import ProblemKind
from latbench.result.formatting import number, observed, percentile_name
from latbench.result.stage import Lengths, Problem, StageResult

MIN_UNCACHED_SHARE = 0.01
_PREFILL_METRICS = tuple(metric.key for metric in LATENCIES.values() if metric.includes_prefill)
_WHOLE_REPLY_METRICS = tuple(metric.key for metric in LATENCIES.values() if not metric.needs_stream)
_UNDERLOAD_KINDS = (ProblemKind.SHORT_WARMUP, ProblemKind.USERS_STUCK, ProblemKind.LOAD_DIFFERS)


class Shortfall(NamedTuple):
    """Work that the manifest asks for and the server did not have to do."""

    cause: str
    factor: float
    """The work asked for, over the work done."""
    metrics: tuple[Metric, ...]
    """The latencies that grow with this work."""
    advice: str


def _length_factor(lengths: Lengths) -> float:
    return (lengths.planned_mean or lengths.mean) / lengths.mean


def _load_factor(stage: StageResult) -> float:
    """The requests that the stage's load keeps in flight in a steady state, over those that were in flight."""
    if not stage.e2e_ms:
        return 1
    reply_s = stage.e2e_ms.mean / 1e3
    users = stage.load.concurrency
    if users:
        if stage.turns:
            # A user who pauses between turns has no request in flight, so count the users who took part.
            return users / max(stage.turns[0].requests.sent, 1)
        return users / max((stage.requests_per_second or 0) * reply_s, 1)
    if stage.load.rate is None:
        per_second = stage.client.offered_per_second or 0
    else:
        end_rate = stage.load.rate if stage.load.ramp_to is None else stage.load.ramp_to
        requests_per_arrival = stage.requests.sent / max(stage.turns[0].requests.sent, 1) if stage.turns else 1
        per_second = (stage.load.rate + end_rate) / 2 * requests_per_arrival
    in_flight = fmean(moment.in_flight for moment in stage.timeline) if stage.timeline else 0
    return per_second * reply_s / max(in_flight, 1)


def _shortfalls(stage: StageResult) -> Iterator[Shortfall]:
    kinds = {problem.kind for problem in stage.problems if problem.effect == "NotComparable"}
    if ProblemKind.OUTPUT_LENGTH in kinds and (output := stage.output_tokens):
        advice = f"set workload.outputTokens to {output.mean:.0f} or less, or use prompts that get longer replies"
        yield Shortfall("replies were shorter than asked for", _length_factor(output), _WHOLE_REPLY_METRICS, advice)
    if ProblemKind.PROMPT_LENGTH in kinds and (prompt := stage.prompt_tokens):
        advice = f"set workload.promptTokens to {prompt.mean:.0f} or less, or raise the server's context length"
        yield Shortfall("prompts were shorter than asked for", _length_factor(prompt), _PREFILL_METRICS, advice)
    if ProblemKind.UNPLANNED_CACHE_HITS in kinds:
        uncached = max(1 - (stage.observed_cache_hit_rate or 0), MIN_UNCACHED_SHARE)
        factor = (1 - (stage.planned_cache_hit_rate or 0)) / uncached
        advice = "use prompts that do not repeat, or declare the repeated part as workload.sharedPrefix"
        yield Shortfall("the prefix cache held more than planned", factor, _PREFILL_METRICS, advice)
    if kinds.intersection(_UNDERLOAD_KINDS):
        advice = "raise load.warmup or leave it unset, and raise the stage's duration or requests"
        yield Shortfall("the server was not under the stage's full load", _load_factor(stage), METRICS, advice)
    if stage.sampling_error:
        cause = "the stage was too short to average out the swings in its load"
        yield Shortfall(cause, 1 + stage.sampling_error, METRICS, "set a longer duration on the stage")


def shortfalls(stage: StageResult) -> list[Shortfall]:
    return [shortfall for shortfall in _shortfalls(stage) if shortfall.factor > 1]


def inconclusive_problem(stage: StageResult) -> Problem | None:
    """Names the first objective that was met, but would be missed if latency grew in proportion to the missing work."""
    found = shortfalls(stage)
    for part, objective in stage.goals():
        relevant = [shortfall for shortfall in found if objective.metric in shortfall.metrics]
        if not (objective.met and objective.observed_ms):
            continue
        scaled_ms = objective.observed_ms * prod(shortfall.factor for shortfall in relevant)
        if relevant and scaled_ms > objective.max_ms:
            largest = max(relevant, key=lambda shortfall: shortfall.factor)
            name = percentile_name(objective.metric, objective.percentile, part)
            message = (
                f"cannot tell whether {name} is within {objective.max_ms:g}"
                f" ms: it was {observed(objective)} ms, but {largest.cause}, and it could otherwise be"
                f" {number(scaled_ms)} ms; {largest.advice}"
            )
            return Problem.of(ProblemKind.INCONCLUSIVE, message)
    return None
