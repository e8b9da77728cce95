"""Reduces a result to the figures that the gate judges and the history keeps."""

import math
from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np

from latbench.latency import LATENCIES, METRICS, Metric
from latbench.reasons import ProblemKind
from latbench.regression.changes import recorded_setup
from latbench.regression.conditions import SEARCH, conditions_of_stage, judged_stage_names
from latbench.regression.history import RunRecord, StageMetrics
from latbench.result.capacity import Capacity
from latbench.result.run import Result, TargetResult
from latbench.result.stage import Latency, StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import GatedPercentile
from latbench.spec.load import Stage
from latbench.spec.objective import samples_needed
from latbench.spec.stages import expand_stages
from latbench.verdict.comparability import why_not_comparable

_Z_95 = 1.645
# A stage of fixed duration has a few more or fewer requests in each run, which must not decide whether it is judged.
MIN_SHARE_OF_NEEDED_SAMPLES = 0.8


class _Figure(NamedTuple):
    figure: str
    value: float | None
    error: float
    is_estimate: bool = False


class StageToJudge(NamedTuple):
    """A stage of a target, or a target's search."""

    target: TargetResult
    stage: StageResult | None
    """For a search, the stage at capacity."""
    metrics: StageMetrics
    """It has no values if the stage is unusable."""
    estimates: dict[str, float]
    """Figures that can be judged against a baseline, but are too rough to become one."""
    why_unusable: str | None
    setup: dict[str, str]
    """The target's, as a history keeps it."""


def _percentiles(metric: Metric, latency: Latency | None, planned: int, answered: int) -> Iterator[_Figure]:
    """Percentiles over all planned requests, with the unanswered ones ranked slowest."""
    curve = [point for point in latency.curve or [] if point.value > 0] if latency else []
    interval_ratios = {point.percentile: point.high / point.low for point in curve if point.low and point.high}
    answered_percent = 100 * answered / planned
    for percentile in get_args(GatedPercentile):
        figure = f"{metric}.p{percentile}"
        uncertainty = 3 * math.sqrt(percentile * (100 - percentile) / planned)
        if not latency or not answered or percentile - uncertainty > answered_percent:
            yield _Figure(figure, None, 0)
        elif percentile in interval_ratios and (answered == planned or percentile + uncertainty < answered_percent):
            rank = 100 * percentile / answered_percent
            ranks = [*(point.percentile for point in curve), 100]
            values = [*(point.value for point in curve), latency.max]
            ratio = np.interp(rank, list(interval_ratios), list(interval_ratios.values()))
            yield _Figure(figure, float(np.interp(rank, ranks, values)), abs(math.log(ratio)) / (2 * _Z_95))
        elif percentile <= answered_percent and latency.count >= MIN_SHARE_OF_NEEDED_SAMPLES * samples_needed(
            percentile
        ):
            # Near the failures chance decides the value, so they are left to the error rate.
            yield _Figure(figure, getattr(latency, f"p{percentile}"), 0, is_estimate=True)


def _latency_figures(stage: StageResult) -> Iterator[_Figure]:
    planned, succeeded = stage.requests.planned, stage.requests.succeeded
    for metric in METRICS:
        latency = stage.latency(metric)
        if stage.is_repeat(metric):
            continue
        if LATENCIES[metric].is_per_session:
            if stage.sessions:
                yield from _percentiles(metric, latency, stage.sessions, latency.count if latency else 0)
        elif LATENCIES[metric].needs_answer and (latency or stage.has_problem(ProblemKind.NO_ANSWER)):
            yield from _percentiles(metric, latency, planned, latency.count if latency else 0)
        elif latency or not succeeded:
            yield from _percentiles(metric, latency, planned, succeeded)


def _stage_figures(stage: StageResult) -> Iterator[_Figure]:
    planned, succeeded = stage.requests.planned, stage.requests.succeeded
    yield from _latency_figures(stage)
    yield _Figure("errorRate", 1 - succeeded / planned, 0.5 / math.sqrt(planned))
    rates = {"throughput": stage.output_tokens_per_second}
    if stage.inputs_per_second is not None:
        rates = {"inputRate": stage.inputs_per_second}
    if any(stage.goals()):
        rates["goodput"] = stage.goodput_per_second
    for figure, rate in rates.items():
        if rate is None and succeeded:
            continue
        rate = rate or 0.0
        counted = min(rate * stage.window.seconds, planned) if figure == "goodput" else succeeded
        # Binomial, with one request added for the window's edges.
        yield _Figure(figure, rate, math.sqrt((planned - counted + 1) / planned / max(counted, 1)))


def _capacity_figures(capacity: Capacity) -> Iterator[_Figure]:
    load = capacity.rate or capacity.concurrency
    if capacity.limited_by == "LowestLoad":
        yield _Figure("capacity", 0, 0)
    elif load and capacity.limited_by in ("Server", "Cap"):
        yield _Figure("capacity", load, (capacity.tolerance or 0) / 2)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _stage_to_judge(spec: BenchmarkSpec, target: TargetResult, name: str, planned: Stage | None) -> StageToJudge:
    figures: list[_Figure] = []
    stage = target.capacity_stage if target.capacity else target.stage(name)
    if target.capacity:
        figures = list(_capacity_figures(target.capacity))
        why_unusable = why_not_comparable(target, stage) if figures else target.capacity.message
    elif stage and stage.requests.planned:
        figures = list(_stage_figures(stage))
        why_unusable = why_not_comparable(target, stage)
    else:
        why_unusable = "it was not measured"
    if why_unusable:
        figures = []
    exact = [each for each in figures if not each.is_estimate]
    metrics = StageMetrics(
        target=target.name,
        stage=name,
        comparison_key=conditions_of_stage(spec, target.name, planned, target.setup),
        values={each.figure: None if each.value is None else _rounded(each.value, 4) for each in exact},
        errors={each.figure: _rounded(each.error, 2) for each in exact},
    )
    estimates = {each.figure: each.value for each in figures if each.is_estimate and each.value}
    target_spec = next((each for each in spec.targets if each.name == target.name), None)
    return StageToJudge(target, stage, metrics, estimates, why_unusable, recorded_setup(target.setup, target_spec))


def was_measured_validly(result: Result) -> bool:
    return result.verdict.valid and result.verdict.phase not in ("Cancelled", "Error")


def stages_to_judge(result: Result, spec: BenchmarkSpec) -> list[StageToJudge]:
    """Each stage that is judged, also one that the spec asks for and the result lacks."""
    targets = {target.name: target for target in result.targets}
    if len(targets) < len(spec.targets):
        targets = {each.name: TargetResult(name=each.name) for each in spec.targets} | targets
    to_judge, planned = [], {stage.name: stage for stage in expand_stages(spec.load)}
    for target in targets.values():
        measured = [stage.name for stage in target.stages if stage.judged]
        missing = [name for name in judged_stage_names(spec) if not target.stage(name)]
        names = [SEARCH] if target.capacity else measured + missing
        to_judge += [_stage_to_judge(spec, target, name, planned.get(name)) for name in names]
    return to_judge


def record_of_stages(result: Result, to_judge: list[StageToJudge]) -> RunRecord:
    """What a history keeps of the run, before the gate's outcomes are added."""
    unjudged: dict[str, dict[str, list[str]]] = {}
    for current in to_judge:
        if current.why_unusable:
            unjudged.setdefault(current.target.name, {})[current.metrics.stage] = []
    return RunRecord(
        name=result.name,
        finished_at=result.finished_at,
        phase=result.verdict.phase,
        reason=result.verdict.reason,
        setups={current.target.name: current.setup for current in to_judge},
        stages=[current.metrics for current in to_judge if not current.why_unusable],
        unjudged=unjudged,
    )
