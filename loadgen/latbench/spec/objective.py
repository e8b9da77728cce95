"""Latency objectives, and the number of samples that it takes to judge one."""

import math
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo

from latbench.latency import LATENCIES, Metric
from latbench.spec.base import Duration, Model, is_new

_METRIC_DEFINITIONS = " ".join(f"`{key}`: {latency.definition}" for key, latency in LATENCIES.items())
_FRACTION_MESSAGE = "write a percentile as a percentage above 1, such as 95 for p95, and not as a fraction such as 0.95"


def _has_fraction_cel(owner: str) -> str:
    return f"has({owner}.objectives) && {owner}.objectives.exists(o, has(o.percentile) && o.percentile <= 1.0)"


_FRACTION_IN_MIX_CEL = (
    f"has(self.workload) && has(self.workload.mix) && self.workload.mix.exists(c, {_has_fraction_cel('c')})"
)
# This CRD rule is on the whole spec, and applies only when a resource is created. Before Kubernetes 1.33, a rule on the
# field itself would refuse every write to the status of a stored resource that breaks it.
# The operator checks a schedule that is edited.
PERCENTILE_VALIDATION = {
    "rule": f"oldSelf.hasValue() || !({_has_fraction_cel('self')} || {_FRACTION_IN_MIX_CEL})",
    "optionalOldSelf": True,
    "message": f"objectives: {_FRACTION_MESSAGE}",
}


def _refuse_fraction(percentile: float, info: ValidationInfo) -> float:
    if percentile <= 1 and is_new(info):
        raise ValueError(_FRACTION_MESSAGE)
    return percentile


class Objective(Model):
    """A limit on a latency percentile. A failed request counts as slower than any limit."""

    metric: Annotated[Metric, Field(description=_METRIC_DEFINITIONS)]
    percentile: Annotated[float, Field(gt=0, le=100), AfterValidator(_refuse_fraction)] = 95
    """The percentage of requests that must be within max, such as 95 or 99.9."""
    max: Duration
    """The limit, such as 300ms."""


Objectives = Annotated[list[Objective], Field(max_length=8)]

CONFIDENCE_RISK = 0.05
"""The chance that a true percentile lies beyond its confidence bound."""


def samples_needed(percentile: float) -> int:
    """The fewest samples whose slowest bounds the percentile with 95% confidence: 59 for p95, 299 for p99."""
    if percentile >= 100:
        return 1
    return math.ceil(math.log(CONFIDENCE_RISK) / math.log(percentile / 100))
