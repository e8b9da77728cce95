"""Exact percentiles and their confidence bounds."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.result.stage import Latency, Percentile
from latbench.spec.objective import CONFIDENCE_RISK

CURVE = (1, 5, 10, 25, 50, 75, 90, 92.5, 95, 96, 97, 98, 99, 99.5, 99.9)


def rank_of(percentile: float, count: int) -> int:
    """The nearest rank, from 1. Interpolating would let a figure look within a limit that its objective misses."""
    return max(1, math.ceil(round(percentile * count / 100, 6)))


@lru_cache(1024)
def bounding_ranks(percentile: float, count: int) -> tuple[int, int]:
    """The ranks that bound the true percentile from below and above, whatever the distribution.

    The number of samples under it is binomial. A rank outside 1..count means too few samples for that bound.
    """
    share = percentile / 100
    # Only the counts within eight standard deviations of the mean have any probability worth summing.
    margin = 8 * math.sqrt(count * share * (1 - share)) + 16
    counts_under = np.arange(max(0, int(count * share - margin)), min(count, int(count * share + margin)) + 1)
    # Each probability is found from the one before it, in logarithms so that nothing overflows.
    log_ratios = np.log((count - counts_under[:-1]) / (counts_under[:-1] + 1) * share / (1 - share))
    log_weights = np.concatenate([[0], np.cumsum(log_ratios)])
    cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
    low, high = counts_under[np.searchsorted(cumulative / cumulative[-1], [CONFIDENCE_RISK, 1 - CONFIDENCE_RISK])]
    return int(low), int(high) + 1


class Sample:
    """The measured values of one metric: raw, with NaNs dropped, or a histogram's rising values with their counts."""

    def __init__(self, values: NDArray[Any], counts: NDArray[np.float64] | None = None) -> None:
        self.values = np.sort(values[~np.isnan(values)]).astype(np.float64)
        self._counts = counts
        self._ranks = None if counts is None else np.cumsum(counts)
        self.count = len(self.values) if counts is None else int(counts.sum())

    def at_rank(self, rank: int) -> float | None:
        if not 1 <= rank <= self.count:
            return None
        index = rank - 1 if self._ranks is None else np.searchsorted(self._ranks, rank)
        return float(self.values[index])

    def percentile(self, percentile: float) -> float | None:
        return self.at_rank(rank_of(percentile, self.count))

    def within(self, limit: float) -> int:
        """How many values are at most `limit`."""
        end = int(np.searchsorted(self.values, limit, "right"))
        return end if self._counts is None else int(self._counts[:end].sum())

    def summary(self, detailed: bool = True) -> Latency | None:
        if not self.count:
            return None
        mean = float(np.average(self.values, weights=self._counts))
        figures: dict[str, Any] = {f"p{percentile}": self.percentile(percentile) for percentile in (50, 90, 95, 99)}
        if detailed:
            figures["stddev"] = math.sqrt(np.average((self.values - mean) ** 2, weights=self._counts))
            figures["curve"] = [self._point(percentile) for percentile in CURVE]
        return Latency(count=self.count, mean=mean, min=self.values[0], max=self.values[-1], **figures)

    def _point(self, percentile: float) -> Percentile:
        low, high = map(self.at_rank, bounding_ranks(percentile, self.count))
        return Percentile(percentile=percentile, value=self.percentile(percentile) or 0, low=low, high=high)
