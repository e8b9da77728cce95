"""The remarks that accompany a target's figures. They are gathered here once, and each format chooses among them."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from latbench.latency import LATENCIES, Metric
from latbench.reasons import ProblemKind
from latbench.result.cost import Comparison
from latbench.result.formatting import counted, describe_failure, describe_unmeasured, number
from latbench.result.run import TargetResult
from latbench.result.stage import Problem, StageResult

P95_SPELLED_OUT = "p95: 95% of the requests were at least this fast."
MAX_REPLICA_STEPS = 6
MAX_EXAMPLE_CHARACTERS = 300


class Remark(NamedTuple):
    text: str
    stage: StageResult | None = None
    """None if the remark is about the whole target."""
    problem: Problem | None = None
    """The problem that the text comes from, if any."""
    in_verdict: bool = False
    """Whether the verdict's reasons already say it."""


def _how_it_was_measured(stage: StageResult) -> Iterator[str]:
    if stage.stopped_early and stage.requests.sent:
        yield "stopped early, so the figures are of the requests that had ended"
    elif stage.stopped_early:
        yield "stopped early, before any measured request had ended"
    if unmeasured := describe_unmeasured(stage.requests):
        yield f"of {stage.requests.planned:,} planned requests, {unmeasured}"
    attempts = stage.discarded_attempts or []
    for count, attempt in enumerate(attempts, 1):
        causes = [problem for problem in attempt.problems if problem.effect == "Invalid"] or attempt.problems
        cause = causes[0].message if causes else "it was invalid"
        yield f"measured {len(attempts) + 1} times; attempt {count} was discarded: {cause}"


def _token_remarks(stage: StageResult) -> Iterator[str]:
    output = stage.output_tokens
    if output and output.hidden_mean:
        yield (
            f"{number(output.hidden_mean)} of a reply's {number(output.mean)} output tokens were not streamed, as with"
            " hidden reasoning; they count in cost, and not in TPOT"
        )
    if stage.image_tokens:
        yield f"images added {number(stage.image_tokens.mean)} tokens to a prompt"
    elif stage.images:
        yield "the images' tokens are unknown: that takes synthetic text, and a server that counts prompt tokens"
    if stage.planned_cache_hit_rate:
        observed = "unknown" if stage.observed_cache_hit_rate is None else f"{stage.observed_cache_hit_rate:.0%}"
        yield f"prefix-cache hits planned {stage.planned_cache_hit_rate:.0%}, observed {observed}"
    if give_ups := stage.give_ups:
        count = f"{counted(give_ups.requests, 'client')} gave up, counting those outside the window"
        if give_ups.unknown:
            yield f"{count}; whether the server freed their requests is unknown, as {give_ups.unknown}"
        elif give_ups.freed:
            made = f"{give_ups.wasted_tokens or 0:,} of their {give_ups.unread_tokens:,} unread tokens"
            yield f"{count}; the server freed their requests, and made only {made}"


def _replica_counts(stage: StageResult) -> list[int]:
    """The number of ready replicas at the start of the stage, and after each change."""
    counts = [moment.replicas for moment in stage.timeline or [] if moment.replicas is not None]
    return [count for count, _ in groupby(counts)]


def _replica_changes(counts: list[int], count_before: int | None) -> Iterator[str]:
    if counts and count_before is not None and counts[0] != count_before:
        yield f"ready replicas changed before the stage: {count_before} to {counts[0]}"
    if len(counts) > MAX_REPLICA_STEPS:
        yield f"ready replicas changed during the stage, between {min(counts)} and {max(counts)}"
    elif len(counts) > 1:
        yield f"ready replicas changed during the stage: {' to '.join(map(str, counts))}"


def _missing_metrics(stage: StageResult) -> Iterator[str]:
    if stage.server and stage.server.missing:
        yield f"server metrics are missing: {stage.server.missing}"
    elif stage.server and stage.server.incomplete:
        yield f"server metrics are incomplete: {stage.server.incomplete}"
    if stage.gpu and stage.gpu.missing:
        yield f"GPU metrics are missing: {stage.gpu.missing}"


def describe_method(target: TargetResult) -> str | None:
    """How a search found its capacity. None for a result of a release that had only one method."""
    capacity = target.capacity
    if not (capacity and capacity.method):
        return None
    if capacity.model:
        error = capacity.model.request_error
        return (
            f"a model of the server chose the probes, and predicted a capacity of"
            f" {number(capacity.model.predicted_rate)} requests/s; it replayed the median request within {error:.1%}"
        )
    return "found by measurement alone" + (f", as {capacity.why_no_model}" if capacity.why_no_model else "")


def _search_remarks(target: TargetResult) -> Iterator[str]:
    assert target.capacity
    yield target.capacity.message
    if (method := describe_method(target)) and "measurement alone" not in target.capacity.message:
        yield f"method: {method}"
    if bursts := len(target.stages) - len(target.steady_stages):
        yield f"the tables leave out {counted(bursts, 'short burst')} (ramp-N), too brief to show a steady latency"


def target_remarks(target: TargetResult) -> Iterator[Remark]:
    """The remarks on the whole target, and then those on each stage."""
    if target.error:
        yield Remark(target.error.message, in_verdict=True)
    if target.capacity:
        yield from map(Remark, _search_remarks(target))
    for problem in target.problems:
        yield Remark(problem.message, problem=problem, in_verdict=problem.effect == "Failed")
    replicas_before = None
    for stage in target.stages:
        for error in stage.errors:
            yield Remark(describe_failure(error, MAX_EXAMPLE_CHARACTERS), stage)
        for problem in stage.problems:
            if target.is_burst(stage) and (problem.effect != "Failed" or problem.kind == ProblemKind.OVERLOADED):
                continue
            is_reason = problem.effect in ("Invalid", "Failed") or problem.kind == ProblemKind.INCONCLUSIVE
            yield Remark(problem.message, stage, problem, in_verdict=is_reason and stage.judged and not target.capacity)
        replicas = _replica_counts(stage)
        facts = [
            *_how_it_was_measured(stage),
            *_token_remarks(stage),
            *_replica_changes(replicas, replicas_before),
            *_missing_metrics(stage),
        ]
        if not target.is_burst(stage):
            yield from (Remark(fact, stage) for fact in facts)
        if replicas:
            replicas_before = replicas[-1]


def remark_lines(target: TargetResult, remarks: Iterable[Remark]) -> list[str]:
    """Each text once, led by the names of the stages that it is about."""
    lines = []
    stages_by_text: dict[str, list[str]] = {}
    for remark in remarks:
        if remark.stage:
            stages_by_text.setdefault(remark.text, []).append(remark.stage.name)
        else:
            lines.append(remark.text)
    for text, names in stages_by_text.items():
        is_every_stage = len(names) > 1 and len(names) == len(target.steady_stages)
        lines.append(f"{'every stage' if is_every_stage else ', '.join(names)}: {text}")
    return lines


def spelled_out(metrics: Iterable[Metric]) -> str:
    """Such as `TTFT: time to first token.`, for each metric."""
    return " ".join(f"{LATENCIES[metric].label}: {LATENCIES[metric].title.lower()}." for metric in metrics)


def comparison_remarks(comparison: Comparison) -> list[str]:
    differences = [f"the targets differ in {difference}" for difference in comparison.differences]
    return comparison.notes + differences
