"""The range within which a figure counts as unchanged."""

import math
from statistics import NormalDist, fmean, linear_regression, median
from typing import NamedTuple

from latbench.regression.baseline import LEVEL_RUNS, Baseline

# The chance of a false alarm in one run, over all its figures together.
FALSE_ALARMS = 0.007
MIN_DEGREES_OF_FREEDOM = 8
# With fewer, this much noise between runs is assumed, and the smallest reported change is this much larger.
ASSUMED_SPREAD = 0.025
WIDER_MARGIN = 0.10
OUTLIER_SPREADS = 6
HIGHER_IS_BETTER = ("throughput", "goodput", "capacity")
# These move in steps, so a history of equal values does not show that they have no noise.
_COUNTED = (*HIGHER_IS_BETTER, "errorRate")
_MIN_LATENCY_CHANGE_MS = 0.2
_MIN_ERROR_RATE_CHANGE = 0.001
_FALSE_TRENDS = 0.005
_NEARLY_NOTHING = 1e-9


class Band(NamedTuple):
    low: float
    centre: float
    high: float
    from_history: bool


def student_quantile(tail: float, degrees_of_freedom: float) -> float:
    """Where Student's t has this upper tail. Within 2% from 8 degrees of freedom on."""
    z = NormalDist().inv_cdf(1 - tail)
    return math.sqrt(
        degrees_of_freedom * math.expm1(z * z * (degrees_of_freedom - 1.5) / (degrees_of_freedom - 1) ** 2)
    )


def _scale(figure: str, value: float) -> float:
    """On this scale the noise does not depend on the level."""
    return math.asin(math.sqrt(min(value, 1))) if figure == "errorRate" else math.log(max(value, _NEARLY_NOTHING))


def _unscale(figure: str, scaled: float) -> float:
    if figure == "errorRate":
        return math.sin(min(max(scaled, 0), math.pi / 2)) ** 2
    value = math.exp(min(scaled, 40))
    return value if value > 2 * _NEARLY_NOTHING else 0


def _typical(figure: str, values: list[float]) -> list[tuple[int, float]]:
    """Scaled values with their positions, less any that lie far from the rest."""
    scaled = [_scale(figure, value) for value in values]
    middle = median(scaled)
    reach = OUTLIER_SPREADS * 1.4826 * median(abs(value - middle) for value in scaled)
    if len(scaled) < 5 or not reach:
        return list(enumerate(scaled))
    return [(at, value) for at, value in enumerate(scaled) if abs(value - middle) <= reach]


def _trend(points: list[tuple[int, float]]) -> tuple[float, list[float]]:
    """The slope of the line through the points, and how far each lies from it."""
    slope, intercept = linear_regression(*zip(*points, strict=True))
    return slope, [value - intercept - slope * at for at, value in points]


def _level(figure: str, values: list[float]) -> list[float]:
    """Where the runs get steadily worse, only the first third: the rest would teach the baseline the drift."""
    points = _typical(figure, values)
    if (freedom := len(points) - 2) >= MIN_DEGREES_OF_FREEDOM:
        slope, residuals = _trend(points)
        error = math.sqrt(sum(each**2 for each in residuals) / freedom * 12 / (len(points) ** 3 - len(points)))
        if (-slope if figure in HIGHER_IS_BETTER else slope) > student_quantile(_FALSE_TRENDS, freedom) * error:
            points = points[: math.ceil(len(points) / 3)]
    return [value for _, value in points]


def _spread(figure: str, blocks: list[list[float]]) -> tuple[float, float]:
    """The deviation about each block's own trend, so that a drift does not pass for noise, and its freedom."""
    residuals = [each for block in blocks for each in _trend(_typical(figure, block))[1]]
    count, squares = len(residuals), sum(each**2 for each in residuals)
    freedom: float = count - 2 * len(blocks)
    deviation = math.sqrt(squares / max(freedom, 1))
    if freedom > LEVEL_RUNS and deviation > _NEARLY_NOTHING:
        # Heavy tails widen the band: Student's t with 4 + 6 / k degrees of freedom has an excess kurtosis of k.
        excess = max(0, count * sum(each**4 for each in residuals) / squares**2 - 3 - math.sqrt(24 / count))
        freedom = max(MIN_DEGREES_OF_FREEDOM, 1 / (1 / freedom + excess / (6 + 4 * excess)))
    return deviation, freedom


def band_of(figure: str, baseline: Baseline, error: float, figures: int, min_change: float) -> Band:
    """A prediction interval for one more run, with the false alarms shared out over the figures."""
    level = _level(figure, [sample.value for sample in baseline.level])
    usual_error = median(sample.error for sample in baseline.level)
    spread, freedom = _spread(figure, baseline.blocks)
    tail = FALSE_ALARMS / figures
    if from_history := freedom >= MIN_DEGREES_OF_FREEDOM:
        quantile = student_quantile(tail, freedom)
        spread = max(spread, usual_error) if figure in _COUNTED else spread
    else:
        quantile = NormalDist().inv_cdf(1 - tail)
        # The lesser error, as a run that has gone wrong has wide intervals, which must not excuse it.
        within = min(usual_error, error or usual_error)
        spread = max(spread, math.hypot(within, 0 if figure == "errorRate" else ASSUMED_SPREAD))
        min_change += WIDER_MARGIN
    margin = quantile * spread * math.sqrt(1 + 1 / len(level))
    low, centre, high = (_unscale(figure, fmean(level) + side * margin) for side in (-1, 0, 1))
    least = {"errorRate": _MIN_ERROR_RATE_CHANGE}.get(figure, 0 if figure in _COUNTED else _MIN_LATENCY_CHANGE_MS)
    least = max(least, centre * min_change)
    return Band(max(min(low, centre - least), 0), centre, max(high, centre + least), from_history)
