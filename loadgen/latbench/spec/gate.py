"""What a run is compared with, and which changes count as a regression."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from latbench.latency import Metric
from latbench.spec.base import Model, ObjectName, exactly_one

GatedMetric = Literal[Metric, "throughput", "goodput", "errorRate", "capacity"]
GatedPercentile = Literal[50, 90, 95, 99]
_GATED_METRICS: list[GatedMetric] = list(get_args(GatedMetric))


class Baseline(Model):
    """Earlier results in the benchmark's namespace."""

    rules = (exactly_one("benchmark", "schedule"),)
    benchmark: ObjectName | None = None
    """A finished LatencyBenchmark."""
    schedule: ObjectName | None = None
    """A LatencyBenchmarkSchedule, whose history is used."""


class Gate(Model):
    """Which changes from the baseline count as a regression."""

    min_change: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The smallest change that counts, as a share of the baseline. A change must also be larger than the noise."""
    metrics: Annotated[list[GatedMetric], Field(min_length=1, max_length=len(_GATED_METRICS))] = _GATED_METRICS
    """The figures that are compared. With fewer figures, smaller changes are detected. Default: all."""
    percentiles: Annotated[list[GatedPercentile], Field(min_length=1, max_length=4)] = [50, 95, 99]
    """The percentiles of each latency that are compared, where a stage has enough requests. Default: 50, 95 and 99."""
