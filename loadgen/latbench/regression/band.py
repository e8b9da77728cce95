"""The noise band: the range around a baseline within which a figure counts as unchanged."""

import math
from statistics import NormalDist, fmean, linear_regression, median
from typing import NamedTuple

from latbench.regression.baseline import LEVEL_RUNS, Baseline

# The chance of a false alarm in one run, over all its figures together.
FALSE_ALARM_RATE = 0.007
MIN_DEGREES_OF_FREEDOM = 8
# With fewer, this much noise between runs is assumed, and the smallest reported change is this much larger.
ASSUMED_SPREAD = 0.025
EXTRA_MIN_CHANGE = 0.10
MAX_DEVIATIONS = 6
HIGHER_IS_BETTER = ("throughput", "inputRate", "goodput", "capacity")
# These move in steps, so a history of equal values does not show that they have no noise.
_DISCRETE_FIGURES = (*HIGHER_IS_BETTER, "errorRate")
_MIN_LATENCY_CHANGE_MS = 0.2
MIN_ERROR_RATE_CHANGE = 0.001
_FALSE_TREND_RATE = 0.005
_EPSILON = 1e-9
_MIN_RUNS_TO_FIND_OUTLIERS = 5
_SD_PER_MAD = 1.4826
"""The standard deviation of normal noise, in median absolute deviations."""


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


def _scaled(figure: str, value: float) -> float:
    """On this scale the noise does not depend on the level."""
    return math.asin(math.sqrt(min(value, 1))) if figure == "errorRate" else math.log(max(value, _EPSILON))


def _unscaled(figure: str, scaled: float) -> float:
    if figure == "errorRate":
        return math.sin(min(max(scaled, 0), math.pi / 2)) ** 2
    value = math.exp(min(scaled, 40))
    return value if value > 2 * _EPSILON else 0


def _without_outliers(figure: str, values: list[float]) -> list[tuple[int, float]]:
    """Scaled values with their positions, less any that lie far from the rest."""
    scaled = [_scaled(figure, value) for value in values]
    middle = median(scaled)
    limit = MAX_DEVIATIONS * _SD_PER_MAD * median(abs(value - middle) for value in scaled)
    if len(scaled) < _MIN_RUNS_TO_FIND_OUTLIERS or not limit:
        return list(enumerate(scaled))
    return [(at, value) for at, value in enumerate(scaled) if abs(value - middle) <= limit]


def _trend(points: list[tuple[int, float]]) -> tuple[float, list[float]]:
    """The slope of the line through the points, and how far each lies from it."""
    slope, intercept = linear_regression(*zip(*points, strict=True))
    return slope, [value - intercept - slope * at for at, value in points]


def _level(figure: str, values: list[float]) -> list[float]:
    """The scaled values that set the level. If they get steadily worse, only the first third, to keep a drift out."""
    points = _without_outliers(figure, values)
    freedom = len(points) - 2
    if freedom >= MIN_DEGREES_OF_FREEDOM:
        slope, residuals = _trend(points)
        residual_variance = sum(each**2 for each in residuals) / freedom
        slope_error = math.sqrt(residual_variance * 12 / (len(points) ** 3 - len(points)))
        worsening = -slope if figure in HIGHER_IS_BETTER else slope
        if worsening > student_quantile(_FALSE_TREND_RATE, freedom) * slope_error:
            points = points[: math.ceil(len(points) / 3)]
    return [value for _, value in points]


def _spread(figure: str, blocks: list[list[float]]) -> tuple[float, float]:
    """The standard deviation about each block's own trend, which leaves drift out, and its degrees of freedom."""
    residuals = [each for block in blocks for each in _trend(_without_outliers(figure, block))[1]]
    count, squares = len(residuals), sum(each**2 for each in residuals)
    freedom: float = count - 2 * len(blocks)
    deviation = math.sqrt(squares / max(freedom, 1))
    if freedom > LEVEL_RUNS and deviation > _EPSILON:
        # Heavy tails widen the band: Student's t with 4 + 6 / k degrees of freedom has an excess kurtosis of k.
        excess = max(0, count * sum(each**4 for each in residuals) / squares**2 - 3 - math.sqrt(24 / count))
        freedom = max(MIN_DEGREES_OF_FREEDOM, 1 / (1 / freedom + excess / (6 + 4 * excess)))
    return deviation, freedom


def band_of(figure: str, baseline: Baseline, error: float, figure_count: int, min_change: float) -> Band:
    """A prediction interval for one more run, with the false alarms shared out over the figures."""
    level = _level(figure, [each.value for each in baseline.level])
    usual_error = median(each.error for each in baseline.level)
    spread, freedom = _spread(figure, baseline.blocks)
    tail = FALSE_ALARM_RATE / figure_count
    from_history = freedom >= MIN_DEGREES_OF_FREEDOM
    if from_history:
        quantile = student_quantile(tail, freedom)
        spread = max(spread, usual_error) if figure in _DISCRETE_FIGURES else spread
    else:
        quantile = NormalDist().inv_cdf(1 - tail)
        # The lesser error, as a run that has gone wrong has wide intervals, which must not excuse it.
        within = min(usual_error, error or usual_error)
        spread = max(spread, math.hypot(within, 0 if figure == "errorRate" else ASSUMED_SPREAD))
        min_change += EXTRA_MIN_CHANGE
    margin = quantile * spread * math.sqrt(1 + 1 / len(level))
    low, centre, high = (_unscaled(figure, fmean(level) + side * margin) for side in (-1, 0, 1))
    min_distance = max(min_absolute_change(figure), centre * min_change)
    low = max(min(low, centre - min_distance), 0)
    high = max(high, centre + min_distance)
    return Band(low, centre, high, from_history)


def min_absolute_change(figure: str) -> float:
    if figure == "errorRate":
        return MIN_ERROR_RATE_CHANGE
    return 0 if figure in _DISCRETE_FIGURES else _MIN_LATENCY_CHANGE_MS
