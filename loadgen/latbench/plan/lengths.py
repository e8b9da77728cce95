"""Turns any distribution into a table of quantiles, so that workers draw from all of them in one way."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from latbench.plan.commands import QUANTILE_COUNT, Quantiles
from latbench.spec.workload import MAX_TOKENS, Distribution

_SHARES = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT


@cache
def _normal() -> NDArray[np.float64]:
    return np.array([*map(NormalDist().inv_cdf, _SHARES)])


def weighted_quantiles(values: Sequence[int], weights: Sequence[float]) -> Quantiles:
    if len(values) == 1:
        return list(values)
    return [values[place] for place in np.searchsorted(np.cumsum(weights) / sum(weights), _SHARES)]


def quantiles_of(length: int | Distribution) -> Quantiles:
    if isinstance(length, int):
        return [length]
    mean, stddev, most = length.mean or 1, length.stddev or 0, length.max or MAX_TOKENS
    if length.values:
        drawn = np.array(
            weighted_quantiles([one.value for one in length.values], [one.weight for one in length.values])
        )
    elif length.distribution == "Uniform":
        drawn = np.floor(length.min + _SHARES * (most + 1 - length.min))
    elif length.distribution == "Normal":
        drawn = mean + stddev * _normal()
    else:
        variance = math.log1p((stddev / mean) ** 2)
        drawn = mean * np.exp(math.sqrt(variance) * _normal() - variance / 2)
    return sorted(np.rint(drawn).clip(length.min, most).astype(int).tolist())
