"""A stage's GPU figures from the DCGM exporter's readings."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from latbench.result.server import GpuFigures
from latbench.result.stage import StageResult
from latbench.server_metrics.findings import shared_with_others
from latbench.server_metrics.levels import Track, level, mean, nearest

UTILIZATION, MEMORY, POWER = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_POWER_USAGE"
ENGINE_ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
GPU_NAMES = [UTILIZATION, MEMORY, POWER, ENGINE_ACTIVE]
LARGEST_READING = 1e7
"""DCGM stands in for a reading that it lacks with a huge number."""


@dataclass
class Gpu:
    partition: bool
    """A MIG slice. Its power reading is the whole board's."""
    pods: set[str] = field(default_factory=set)
    readings: dict[str, dict[float, float]] = field(default_factory=dict)

    def track(self, name: str) -> Track:
        return sorted(point for point in self.readings.get(name, {}).items() if 0 <= point[1] < LARGEST_READING)

    def utilization(self) -> Track:
        return [(at, percent / 100) for at, percent in self.track(UTILIZATION)] or self.track(ENGINE_ACTIVE)


def with_gpu_figures(stage: StageResult, gpus: list[Gpu], period_s: float) -> StageResult:
    window = stage.window
    # A reading can be a whole period old when it is scraped, so earlier ones may predate the stage's load.
    start = max(window.start, window.start - window.warmup_seconds + period_s)
    end = window.start + window.seconds
    seen = [gpu for gpu in gpus if any(start <= at <= end for track in gpu.readings.values() for at in track)]
    if missing := _why_missing(stage, gpus, seen, end - start, period_s):
        return stage.model_copy(update={"gpu": GpuFigures(missing=missing)})

    utilization = level((gpu.utilization() for gpu in seen), start, end, fmean)
    memory = [value for gpu in seen for at, value in gpu.track(MEMORY) if start <= at <= end]
    powers = [[] if gpu.partition else gpu.track(POWER) for gpu in seen]
    watts = mean(level(powers, start, end, math.fsum)) if all(powers) else None
    # On a ramp the readings and the tokens cover different loads; with other traffic, different requests.
    attributable = stage.load.ramp_to is None and not shared_with_others(stage)
    tokens_per_s = stage.output_tokens_per_second if attributable else None
    figures = GpuFigures(
        gpus=len(seen),
        utilization=mean(utilization),
        memory_used_mib=max(memory, default=None),
        power_watts=watts,
        joules_per_output_token=watts / tokens_per_s if watts and tokens_per_s else None,
    )
    stage = stage.model_copy(update={"gpu": figures, "server": stage.server and stage.server.model_copy(deep=True)})
    for point in (utilization and stage.server and stage.server.timeline) or []:
        if (at := window.start + point.at_seconds) >= start:
            point.gpu_utilization = round(nearest(utilization, at)[1], 4)
    return stage


def _why_missing(stage: StageResult, gpus: list[Gpu], seen: list[Gpu], usable_s: float, period_s: float) -> str | None:
    if not gpus:
        return "Prometheus has no DCGM series that name the target's pods"
    if usable_s < period_s:
        least_s = max(period_s, 2 * period_s - stage.window.warmup_seconds)
        return f"the DCGM exporter reads the GPUs every {period_s:g}s; the stage needs to last at least {least_s:g}s"
    if not seen:
        return "Prometheus has no DCGM samples from this stage"
    serving = {replica.name for replica in (stage.server and stage.server.replicas) or [] if replica.share}
    if unseen := serving - {pod for gpu in seen for pod in gpu.pods}:
        return f"Prometheus has no DCGM samples for {min(unseen)}, which served part of the load"
    return None
