"""Combines gauges that were sampled at different moments, by pods or GPUs that come and go."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from statistics import fmean

Track = list[tuple[float, float]]
"""Moments and values, in order of time."""


def nearest(track: Track, at: float) -> tuple[float, float]:
    index = bisect_left(track, (at,))
    return min(track[max(0, index - 1) : index + 1], key=lambda point: abs(point[0] - at))


def level(tracks: Iterable[Track], start: float, end: float, combine: Callable[[list[float]], float]) -> Track:
    """The combined value at evenly spaced moments, from samples between start and end alone."""
    present = []
    for track in tracks:
        if inside := [point for point in track if start <= point[0] <= end]:
            gap_s = (track[-1][0] - track[0][0]) / (len(track) - 1) if len(track) > 1 else end - start
            present.append((track[0][0] - gap_s, track[-1][0] + gap_s, inside))
    count = max((len(inside) for _, _, inside in present), default=0)
    combined = []
    for at in (start + (end - start) * (index + 0.5) / count for index in range(count)):
        if values := [nearest(inside, at)[1] for came, left, inside in present if came <= at <= left]:
            combined.append((at, combine(values)))
    return combined


def mean(track: Track) -> float | None:
    return fmean(value for _, value in track) if track else None


def condensed(track: Track, most: int) -> Track:
    count = min(most, len(track))
    slices = (track[len(track) * index // count : len(track) * (index + 1) // count] for index in range(count))
    return [(fmean(at for at, _ in part), fmean(value for _, value in part)) for part in slices]
