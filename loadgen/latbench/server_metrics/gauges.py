"""Combines gauges that were sampled at different moments, by pods or GPUs that come and go."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from statistics import fmean
from typing import NamedTuple

from latbench.result.server import Gauge, ServerPoint
from latbench.server_metrics.series import TargetSeries

MAX_TIMELINE_POINTS = 60

Points = list[tuple[float, float]]
"""A gauge's times and values, oldest first."""


class _Source(NamedTuple):
    """A pod or a GPU: when it existed, and its points in the period that is asked for."""

    since: float
    until: float
    points: Points


def value_nearest(points: Points, at: float) -> float:
    index = bisect_left(points, (at,))
    neighbours = points[max(0, index - 1) : index + 1]
    _, value = min(neighbours, key=lambda point: abs(point[0] - at))
    return value


def mean_value(points: Points) -> float | None:
    return fmean(value for _, value in points) if points else None


def combined(gauges: Iterable[Points], start: float, end: float, combine: Callable[[list[float]], float]) -> Points:
    """The gauges as one, at evenly spaced moments. Only samples between start and end count."""
    sources = []
    for points in gauges:
        if inside := [(at, value) for at, value in points if start <= at <= end]:
            first_at, last_at = points[0][0], points[-1][0]
            interval_s = (last_at - first_at) / (len(points) - 1) if len(points) > 1 else end - start
            sources.append(_Source(first_at - interval_s, last_at + interval_s, inside))
    count = max((len(source.points) for source in sources), default=0)
    result = []
    for index in range(count):
        at = start + (end - start) * (index + 0.5) / count
        if values := [value_nearest(source.points, at) for source in sources if source.since <= at <= source.until]:
            result.append((at, combine(values)))
    return result


def over_pods(series: TargetSeries, names: Collection[str], signal: str, start: float, end: float) -> Points:
    gauges = (
        [(sample.at, value) for sample in pod.samples if (value := sample.get(signal)) is not None]
        for name, pod in series.pods.items()
        if name in names
    )
    return combined(gauges, start, end, fmean if signal == "kv_cache_usage" else math.fsum)


def mean_and_max(points: Points) -> Gauge | None:
    values = [value for _, value in points]
    return Gauge(mean=fmean(values), max=max(values)) if values else None


def _downsampled(points: Points, limit: int) -> Points:
    count = min(limit, len(points))
    buckets = (points[len(points) * index // count : len(points) * (index + 1) // count] for index in range(count))
    return [(fmean(at for at, _ in bucket), fmean(value for _, value in bucket)) for bucket in buckets]


def timeline(gauges: dict[str, Points], start: float) -> list[ServerPoint] | None:
    """The gauges, given by signal, at the moments of the one with the most points."""
    gauges = {signal: _downsampled(points, MAX_TIMELINE_POINTS) for signal, points in gauges.items() if points}
    if not gauges:
        return None
    rows = []
    for at, _ in max(gauges.values(), key=len):
        values = {signal: value_nearest(points, at) for signal, points in gauges.items()}
        rows.append(ServerPoint(at_seconds=at - start, **values))
    return rows
