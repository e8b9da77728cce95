"""What a run is compared with, and which changes count as a regression."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from latbench.latency import Metric
from latbench.spec.base import Model, Name, ObjectName, exactly_one, needs

GatedMetric = Literal[Metric, "throughput", "goodput", "errorRate", "capacity"]
GatedPercentile = Literal[50, 90, 95, 99]
_GATED_METRICS: list[GatedMetric] = list(get_args(GatedMetric))
MIN_ROUNDS = 4
DEFAULT_MAX_ROUNDS = 24
# The full history of this many stages fits one ConfigMap, and the figures of all their rounds fit a result.
MAX_GATED_STAGES = 40


class Baseline(Model):
    """Earlier results in the benchmark's namespace, or one of its own targets."""

    rules = (exactly_one("benchmark", "schedule", "target"), needs("max_rounds", "target"))
    benchmark: ObjectName | None = None
    """A finished LatencyBenchmark."""
    schedule: ObjectName | None = None
    """A LatencyBenchmarkSchedule, whose history is used. Its workload and load are used too, unless they are given."""
    target: Name | None = None
    """One of this benchmark's targets. It and the others are measured in alternating rounds, and need no history."""
    max_rounds: Annotated[int, Field(ge=MIN_ROUNDS, le=40)] | None = None
    """With target, the most rounds. The run ends sooner when the answer is clear. Default: 24."""


class Gate(Model):
    """Which changes from the baseline count as a regression."""

    min_change: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The smallest change that counts, as a share of the baseline. A change must also be larger than the noise."""
    metrics: Annotated[list[GatedMetric], Field(min_length=1, max_length=len(_GATED_METRICS))] = _GATED_METRICS
    """The figures that are compared. With fewer figures, smaller changes are detected. Default: all."""
    percentiles: Annotated[list[GatedPercentile], Field(min_length=1, max_length=4)] = [50, 95, 99]
    """The percentiles of each latency that are compared, where a stage has enough requests. Default: 50, 95 and 99."""
    confirm: bool = True
    """Whether a stage that regressed is measured again at once. The run then fails only if the regression repeats."""
