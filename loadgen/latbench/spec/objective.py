"""Latency objectives."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from latbench.spec.base import Duration, Model

Metric = Literal["ttft", "ttfo", "tpot", "itl", "e2e"]
METRICS: tuple[Metric, ...] = get_args(Metric)


class Objective(Model):
    """A limit on a latency percentile. A failed request counts as slower than any limit."""

    metric: Metric
    """Time to first token, to first token of the answer, per output token, between token events, or to last token."""
    percentile: Annotated[float, Field(gt=0, le=100)] = 95
    """The percentage of requests that must be within max."""
    max: Duration
    """The limit, such as 300ms."""


Objectives = Annotated[list[Objective], Field(max_length=8)]
