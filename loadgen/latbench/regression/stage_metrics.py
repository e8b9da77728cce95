"""Reduces a result to the figures that the gate judges and the history keeps."""

import math
from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np

from latbench.regression.changes import recorded_setup
from latbench.regression.conditions import SEARCH, conditions_of, judged_stage_names
from latbench.regression.history import RunRecord, StageMetrics
from latbench.result.capacity import Capacity
from latbench.result.run import Result, TargetResult
from latbench.result.stage import Latency, StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import GatedPercentile
from latbench.spec.objective import METRICS, Metric, samples_needed
from latbench.verdict.comparability import why_not_comparable

_Z_95 = 1.645
# A stage of fixed duration has a few more or fewer requests each night, which must not decide whether it is judged.
MIN_SHARE_OF_NEEDED_SAMPLES = 0.8


class Measured(NamedTuple):
    figure: str
    value: float | None
    error: float
    is_estimate: bool = False


class Part(NamedTuple):
    """A stage of a target, or a target's search."""

    target: TargetResult
    stage: StageResult | None
    """For a search, the stage at capacity."""
    reading: StageMetrics
    """It has no values if there is a flaw."""
    estimates: dict[str, float]
    """Figures that can be judged against a baseline, but are too rough to become one."""
    flaw: str | None
    setup: dict[str, str]
    """The target's, as a history keeps it."""


def _percentiles(metric: Metric, latency: Latency | None, planned: int, answered: int) -> Iterator[Measured]:
    """Percentiles over all planned requests, with the unanswered ones ranked slowest."""
    curve = [point for point in latency.curve or [] if point.value > 0] if latency else []
    bounded = {point.percentile: point.high / point.low for point in curve if point.low and point.high}
    share = 100 * answered / planned
    for percentile in get_args(GatedPercentile):
        figure = f"{metric}.p{percentile}"
        uncertainty = 3 * math.sqrt(percentile * (100 - percentile) / planned)
        if not latency or not answered or percentile - uncertainty > share:
            yield Measured(figure, None, 0)
        elif percentile in bounded and (answered == planned or percentile + uncertainty < share):
            rank = 100 * percentile / share
            ranks, values = zip(*((point.percentile, point.value) for point in curve), (100, latency.max), strict=True)
            ratio = np.interp(rank, list(bounded), list(bounded.values()))
            yield Measured(figure, float(np.interp(rank, ranks, values)), abs(math.log(ratio)) / (2 * _Z_95))
        elif percentile <= share and latency.count >= MIN_SHARE_OF_NEEDED_SAMPLES * samples_needed(percentile):
            # Near the failures chance decides the value, so they are left to the error rate.
            yield Measured(figure, getattr(latency, f"p{percentile}"), 0, is_estimate=True)


def _latency_figures(stage: StageResult) -> Iterator[Measured]:
    planned, succeeded = stage.requests.planned, stage.requests.succeeded
    for metric in METRICS:
        latency = stage.latency(metric)
        if metric == "ttfo" and latency == stage.ttft_ms:
            continue
        if metric == "ttfo" and (latency or any(problem.kind == "NoAnswer" for problem in stage.problems)):
            yield from _percentiles(metric, latency, planned, latency.count if latency else 0)
        elif latency or not succeeded:
            yield from _percentiles(metric, latency, planned, succeeded)


def _stage_figures(stage: StageResult) -> Iterator[Measured]:
    planned, succeeded = stage.requests.planned, stage.requests.succeeded
    yield from _latency_figures(stage)
    yield Measured("errorRate", 1 - succeeded / planned, 0.5 / math.sqrt(planned))
    rates = {"throughput": stage.output_tokens_per_second}
    if any(stage.goals()):
        rates["goodput"] = stage.goodput_per_second
    for figure, rate in rates.items():
        if rate is None and succeeded:
            continue
        rate = rate or 0.0
        counted = succeeded if figure == "throughput" else min(rate * stage.window.seconds, planned)
        # Binomial, with one request added for the window's edges.
        yield Measured(figure, rate, math.sqrt((planned - counted + 1) / planned / max(counted, 1)))


def _capacity_figures(capacity: Capacity) -> Iterator[Measured]:
    found = capacity.rate or capacity.concurrency
    if capacity.limited_by == "LowestLoad":
        yield Measured("capacity", 0, 0)
    elif found and capacity.limited_by in ("Server", "Cap"):
        yield Measured("capacity", found, (capacity.tolerance or 0) / 2)


def _part(spec: BenchmarkSpec, target: TargetResult, name: str) -> Part:
    figures: list[Measured] = []
    stage = target.capacity_stage if target.capacity else target.stage(name)
    if target.capacity:
        figures = list(_capacity_figures(target.capacity))
        flaw = why_not_comparable(target, stage) if figures else target.capacity.message
    elif stage and stage.requests.planned:
        figures, flaw = list(_stage_figures(stage)), why_not_comparable(target, stage)
    else:
        flaw = "it was not measured"
    if flaw:
        figures = []
    sure = [each for each in figures if not each.is_estimate]
    reading = StageMetrics(
        target=target.name,
        stage=name,
        like=conditions_of(spec, target.name, name, target.setup),
        values={each.figure: None if each.value is None else float(f"{each.value:.4g}") for each in sure},
        errors={each.figure: float(f"{each.error:.2g}") for each in sure},
    )
    estimates = {each.figure: each.value for each in figures if each.is_estimate and each.value}
    written = next((each for each in spec.targets if each.name == target.name), None)
    return Part(target, stage, reading, estimates, flaw, recorded_setup(target.setup, written))


def was_measured_validly(result: Result) -> bool:
    return result.verdict.valid and result.verdict.phase not in ("Cancelled", "Error")


def parts_of(result: Result, spec: BenchmarkSpec) -> list[Part]:
    """Each stage that is judged, also one that the spec asks for and the result lacks."""
    targets = {target.name: target for target in result.targets}
    if len(targets) < len(spec.targets):
        targets = {each.name: TargetResult(name=each.name) for each in spec.targets} | targets
    parts = []
    for target in targets.values():
        measured = [stage.name for stage in target.stages if stage.judged]
        missing = [name for name in judged_stage_names(spec) if not target.stage(name)]
        names = [SEARCH] if target.capacity else measured + missing
        parts += [_part(spec, target, name) for name in names]
    return parts


def bare_entry(result: Result, parts: list[Part]) -> RunRecord:
    """The run as a history entry, before the gate's outcomes are added."""
    flawed: dict[str, dict[str, list[str]]] = {}
    for part in parts:
        if part.flaw:
            flawed.setdefault(part.target.name, {})[part.reading.stage] = []
    return RunRecord(
        name=result.name,
        finished_at=result.finished_at,
        phase=result.verdict.phase,
        reason=result.verdict.reason,
        setups={part.target.name: part.setup for part in parts},
        readings=[part.reading for part in parts if not part.flaw],
        unjudged=flawed,
    )
