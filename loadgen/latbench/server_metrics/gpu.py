"""A stage's GPU figures, from the metrics of NVIDIA's DCGM exporter."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from latbench.result.server import GpuFigures, ServerFigures
from latbench.result.stage import StageResult
from latbench.server_metrics.findings import shared_with_others
from latbench.server_metrics.gauges import Points, combined, mean_value, value_nearest

UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
MEMORY = "DCGM_FI_DEV_FB_USED"
POWER = "DCGM_FI_DEV_POWER_USAGE"
ENGINE_ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
GPU_METRIC_NAMES = [UTILIZATION, MEMORY, POWER, ENGINE_ACTIVE]
MAX_GPU_VALUE = 1e7
"""DCGM reports a huge number in place of a value that it lacks."""


@dataclass
class Gpu:
    partition: bool
    """Whether it is a MIG slice, whose power is that of the whole board."""
    pods: set[str] = field(default_factory=set)
    samples: dict[str, dict[float, float]] = field(default_factory=dict)
    """By metric name, then by time."""

    def points(self, name: str) -> Points:
        return sorted((at, value) for at, value in self.samples.get(name, {}).items() if 0 <= value < MAX_GPU_VALUE)

    def utilization(self) -> Points:
        return [(at, percent / 100) for at, percent in self.points(UTILIZATION)] or self.points(ENGINE_ACTIVE)

    def was_sampled(self, start: float, end: float) -> bool:
        return any(start <= at <= end for times in self.samples.values() for at in times)


def with_gpu_figures(stage: StageResult, gpus: list[Gpu], period_s: float) -> StageResult:
    """`period_s` is how often the exporter reads the GPUs."""
    window = stage.window
    # A value can be a whole period old when it is scraped, so earlier ones may predate the stage's load.
    start = max(window.start, window.start - window.warmup_seconds + period_s)
    end = window.start + window.seconds
    sampled = [gpu for gpu in gpus if gpu.was_sampled(start, end)]
    if missing := _why_missing(stage, gpus, sampled, end - start, period_s):
        return stage.model_copy(update={"gpu": GpuFigures(missing=missing)})

    utilization = combined((gpu.utilization() for gpu in sampled), start, end, fmean)
    memory_mib = [value for gpu in sampled for at, value in gpu.points(MEMORY) if start <= at <= end]
    powers = [[] if gpu.partition else gpu.points(POWER) for gpu in sampled]
    watts = mean_value(combined(powers, start, end, math.fsum)) if all(powers) else None
    # On a ramp the power and the tokens are of different loads. With other traffic they are of different requests.
    is_power_ours = stage.load.ramp_to is None and not shared_with_others(stage)
    tokens_per_s = stage.output_tokens_per_second if is_power_ours else None
    figures = GpuFigures(
        gpus=len(sampled),
        utilization=mean_value(utilization),
        memory_used_mib=max(memory_mib, default=None),
        power_watts=watts,
        joules_per_output_token=watts / tokens_per_s if watts and tokens_per_s else None,
    )
    server = stage.server.model_copy(deep=True) if stage.server else None
    if server and utilization:
        for point in server.timeline or []:
            at = window.start + point.at_seconds
            if at >= start:
                point.gpu_utilization = round(value_nearest(utilization, at), 4)
    return stage.model_copy(update={"gpu": figures, "server": server})


def _why_missing(
    stage: StageResult, gpus: list[Gpu], sampled: list[Gpu], usable_s: float, period_s: float
) -> str | None:
    if not gpus:
        return "Prometheus has no DCGM series that name the target's pods"
    if usable_s < period_s:
        needed_s = max(period_s, 2 * period_s - stage.window.warmup_seconds)
        return f"the DCGM exporter reads the GPUs every {period_s:g}s; the stage needs to last at least {needed_s:g}s"
    if not sampled:
        return "Prometheus has no DCGM samples from this stage"
    server = stage.server or ServerFigures()
    serving_pods = {replica.name for replica in server.replicas or [] if replica.share}
    if unsampled_pods := serving_pods - {pod for gpu in sampled for pod in gpu.pods}:
        return f"Prometheus has no DCGM samples for {min(unsampled_pods)}, which served part of the load"
    return None
