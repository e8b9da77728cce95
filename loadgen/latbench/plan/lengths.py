"""Turns any distribution of lengths into a table of quantiles, so that workers draw from all of them in one way."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from latbench.datasets.rows import DEFAULT_OUTPUT_TOKENS
from latbench.plan.commands import QUANTILE_COUNT, ImagePlan, Quantiles
from latbench.spec.base import MAX_DURATION_S
from latbench.spec.pauses import Pause, PauseDistribution
from latbench.spec.workload import (
    DEFAULT_IMAGE_SIDE,
    MAX_BATCH_SIZE,
    MAX_IMAGE_SIDE,
    MAX_IMAGES,
    MAX_TOKENS,
    MAX_TURNS,
    MIN_IMAGE_SIDE,
    Distribution,
    Images,
    RequestClass,
    WeightedValue,
)

_SHARES = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT


@cache
def _normal_quantiles() -> NDArray[np.float64]:
    return np.array([*map(NormalDist().inv_cdf, _SHARES)])


def weighted_quantiles(values: Sequence[int], weights: Sequence[float]) -> Quantiles:
    if len(values) == 1:
        return list(values)
    cumulative_shares = np.cumsum(weights) / sum(weights)
    return [values[index] for index in np.searchsorted(cumulative_shares, _SHARES)]


def quantiles_of(length: int | Distribution) -> Quantiles:
    if isinstance(length, int):
        return [length]
    mean = length.mean or 1
    stddev = length.stddev or 0
    max_tokens = length.max or MAX_TOKENS
    if length.values:
        values = [choice.value for choice in length.values]
        weights = [choice.weight for choice in length.values]
        drawn = np.array(weighted_quantiles(values, weights))
    elif length.distribution == "Uniform":
        drawn = np.floor(length.min + _SHARES * (max_tokens + 1 - length.min))
    elif length.distribution == "Normal":
        drawn = mean + stddev * _normal_quantiles()
    else:  # LogNormal
        variance = math.log1p((stddev / mean) ** 2)
        drawn = mean * np.exp(math.sqrt(variance) * _normal_quantiles() - variance / 2)
    return sorted(np.rint(drawn).clip(length.min, max_tokens).astype(int).tolist())


def pause_quantiles_ms(pause: Pause) -> Quantiles:
    if not isinstance(pause, PauseDistribution):
        return [round(pause.ms)]
    values = [
        WeightedValue.model_construct(value=round(each.value.ms), weight=each.weight) for each in pause.values or []
    ]
    max_ms = round(pause.max.ms) if pause.max else MAX_DURATION_S * 1000
    in_ms = Distribution.model_construct(
        distribution=pause.distribution,
        mean=pause.mean.ms if pause.mean else None,
        stddev=pause.stddev.ms if pause.stddev else None,
        min=round(pause.min.ms),
        max=max_ms,
        values=values,
    )
    return quantiles_of(in_ms) if max_ms else [0]


def turn_quantiles(request_class: RequestClass) -> Quantiles:
    """One turn where the spec gives no number, as for recorded sessions."""
    turns = request_class.conversation.turns if request_class.conversation else None
    return _quantiles_within(turns or 1, 1, MAX_TURNS)


def output_quantiles(request_class: RequestClass) -> Quantiles:
    return quantiles_of(request_class.output_tokens or DEFAULT_OUTPUT_TOKENS)


def _quantiles_within(given: int | Distribution, low: int, high: int) -> Quantiles:
    return [min(max(value, low), high) for value in quantiles_of(given)]


def batch_quantiles(request_class: RequestClass) -> Quantiles:
    return _quantiles_within(request_class.batch_size or 1, 1, MAX_BATCH_SIZE)


def image_plan(images: Images | None) -> ImagePlan | None:
    if images is None or images.count == 0:
        return None
    widths = _quantiles_within(images.width or images.height or DEFAULT_IMAGE_SIDE, MIN_IMAGE_SIDE, MAX_IMAGE_SIDE)
    heights = None
    if images.width and images.height:
        heights = _quantiles_within(images.height, MIN_IMAGE_SIDE, MAX_IMAGE_SIDE)
    return ImagePlan(_quantiles_within(images.count or 1, 1, MAX_IMAGES), widths, heights, images.distinct)


def median_of(quantiles: Quantiles) -> int:
    return quantiles[len(quantiles) // 2]
