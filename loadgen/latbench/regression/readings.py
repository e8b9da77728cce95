"""Reduces a result to the figures that the gate judges and the history keeps."""

import hashlib
import json
import math
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np

from latbench.judging.flaws import flaw_of
from latbench.regression.history import Entry, Reading
from latbench.result.capacity import Capacity
from latbench.result.run import Result, Setup, TargetResult
from latbench.result.stage import Latency, StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import GatedPercentile
from latbench.spec.objective import METRICS
from latbench.spec.stages import expand_stages

_Z_95 = 1.645
# A figure's name, value and standard error.
Measured = tuple[str, float | None, float]


def _percentiles(latency: Latency | None, planned: int, answered: int) -> Iterator[tuple[int, float | None, float]]:
    """Percentiles over all planned requests, with the unanswered ones ranked slowest."""
    curve = [point for point in latency.curve or [] if point.value > 0] if latency else []
    bounded = {point.percentile: point.high / point.low for point in curve if point.low and point.high}
    for percentile in get_args(GatedPercentile):
        doubt = 3 * math.sqrt(percentile * (100 - percentile) / planned)
        share = 100 * answered / planned
        if not answered or percentile - doubt > share:
            yield percentile, None, 0
        # Where chance decides whether a failure holds the rank, the error rate is judged in the percentile's place.
        elif latency and percentile in bounded and (answered == planned or percentile + doubt < share):
            rank = 100 * percentile / share
            ranks, values = zip(*((point.percentile, point.value) for point in curve), (100, latency.max), strict=True)
            ratio = np.interp(rank, list(bounded), list(bounded.values()))
            yield percentile, float(np.interp(rank, ranks, values)), abs(math.log(ratio)) / (2 * _Z_95)


def _stage_figures(stage: StageResult) -> Iterator[Measured]:
    planned, succeeded = stage.requests.planned, stage.requests.succeeded
    for metric in METRICS:
        latency = stage.latency(metric)
        if (metric == "ttfo" and latency == stage.ttft_ms) or (succeeded and not latency):
            continue
        answered = latency.count if latency and metric == "ttfo" else succeeded
        for percentile, value, error in _percentiles(latency, planned, answered):
            yield f"{metric}.p{percentile}", value, error
    yield "errorRate", 1 - succeeded / planned, 0.5 / math.sqrt(planned)
    rates = {"throughput": stage.output_tokens_per_second or 0.0}
    if any(stage.goals()):
        rates["goodput"] = stage.goodput_per_second or 0.0
    for figure, rate in rates.items():
        counted = succeeded if figure == "throughput" else min(rate * stage.window.seconds, planned)
        # Binomial, with one request added for the window's edges.
        yield figure, rate, math.sqrt((planned - counted + 1) / planned / max(counted, 1))


def _capacity_figures(capacity: Capacity) -> Iterator[Measured]:
    found = capacity.rate or capacity.concurrency
    if capacity.limited_by == "LowestLoad":
        yield "capacity", 0, 0
    elif found and capacity.limited_by in ("Server", "Cap"):
        yield "capacity", found, (capacity.tolerance or 0) / 2


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


def _like(spec: BenchmarkSpec, target: TargetResult) -> dict[str, dict[str, str]]:
    """By stage. Defaults are left out, so that a field added by a later release starts no new baseline."""
    written = spec.model_dump(mode="json", exclude_defaults=True)
    workload, load, setup = written.get("workload", {}), written.get("load", {}), target.setup
    # A file is known by its content, wherever it lies.
    workload["dataset"] = workload.get("dataset", {}).get("verbatim")
    load.get("replay", {}).pop("trace", None)
    for field in ("stages", "workers", "abortWhen"):
        load.pop(field, None)
    body = next((each.extra_body for each in spec.targets if each.name == target.name), None)
    shared = {
        "objectives": _digest(written.get("objectives"), written.get("maxErrorRate")),
        "replicas": setup.replicas,
        "GPU type": setup.gpu_product,
        "GPUs per replica": setup.gpus_per_replica,
        "simulation": setup.simulated,
    }
    stages = {stage.name: stage.model_dump(mode="json", exclude_defaults=True) for stage in expand_stages(spec.load)}
    likes = {}
    for name in ["search"] if target.capacity else [stage.name for stage in target.stages]:
        stage = stages.get(name, {})
        own = {
            "workload": _digest(workload, stage.pop("workload", None), body, setup.data_digest),
            "load": _digest(load, stage),
        }
        likes[name] = own | {key: str(value) for key, value in shared.items() if value}
    return likes


def _setup(setup: Setup) -> dict[str, str]:
    named = {"image", "image_digest", "server_version", "model", "gpu_driver", "latbench_version"}
    return setup.model_dump(include=named, exclude_none=True) | setup.flags


def _target_readings(spec: BenchmarkSpec, target: TargetResult) -> Iterator[Reading | str]:
    """A sentence stands in for each stage that cannot be compared."""
    parts: dict[str, tuple[str | None, list[Measured]]] = {}
    if target.capacity:
        figures = list(_capacity_figures(target.capacity))
        parts["search"] = flaw_of(target, target.capacity_stage) if figures else target.capacity.message, figures
    else:
        for stage in target.stages:
            if stage.judged and stage.requests.planned:
                parts[stage.name] = flaw_of(target, stage), list(_stage_figures(stage))
    likes = _like(spec, target)
    for name, (cause, figures) in parts.items():
        if cause:
            yield f"{target.name}/{name} is neither compared nor added to the baseline: {cause}"
            continue
        yield Reading(
            target=target.name,
            stage=name,
            like=likes[name],
            values={figure: None if value is None else float(f"{value:.4g}") for figure, value, _ in figures},
            errors={figure: float(f"{error:.2g}") for figure, _, error in figures},
        )


def read(result: Result) -> tuple[Entry, list[str]]:
    """The run as a history entry that has not been judged, and a sentence on each part that was left out."""
    verdict = result.verdict
    entry = Entry(name=result.name, finished_at=result.finished_at, phase=verdict.phase, reason=verdict.reason)
    if not verdict.valid or verdict.phase in ("Cancelled", "Error"):
        return entry, [f"The run is neither compared nor added to the baseline, as it ended with {verdict.reason}."]
    spec = BenchmarkSpec.model_validate(result.spec)
    parts = [part for target in result.targets for part in _target_readings(spec, target)]
    entry.setups = {target.name: _setup(target.setup) for target in result.targets}
    entry.readings = [part for part in parts if isinstance(part, Reading)]
    return entry, [part for part in parts if isinstance(part, str)]
