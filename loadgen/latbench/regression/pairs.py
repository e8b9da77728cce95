"""Judges one figure from pairs of measurements: the baseline's and a candidate's, round by round.

It is a sequential paired t-test on trimmed means. docs/contributing/methods.md explains it.
"""

import math
from functools import cache
from statistics import fmean, median
from typing import NamedTuple

from latbench.regression.band import HIGHER_IS_BETTER, MIN_ERROR_RATE_CHANGE, min_absolute_change
from latbench.regression.history import Place
from latbench.result.regression import Finding
from latbench.spec.gate import MIN_ROUNDS

FALSE_ALARM_RATE = 0.008
"""The chance of a false alarm in one run, over all its figures and all its looks."""
RANGE_TAIL = 0.0025
"""The chance that the true change is beyond one end of its range."""
_ROUNDS_PER_TRIMMED_PAIR = 10
_RESOLVABLE_ERRORS = 2.5
"""The default rounds can rule out a change of this many of one round's standard errors."""
_WORST_RATIO = 10
"""Stands for a percentile that falls on failed requests, or for a rate of zero."""


class Pair(NamedTuple):
    baseline: float
    candidate: float | None
    """None where the percentile falls on a failed request."""
    error: float
    """The sampling error of the baseline's value, as the history keeps it."""


def _student_tail(t: float, freedom: int) -> float:
    """The upper tail of Student's t, by the finite series of Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    angle = math.atan(t / math.sqrt(freedom))
    is_odd = freedom % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = (angle + math.sin(angle) * total) * 2 / math.pi if is_odd else math.sin(angle) * total
    return (1 - inside) / 2


@cache
def exact_student_quantile(tail: float, freedom: int) -> float:
    """Where Student's t has this upper tail. The nightly gate's approximation is too rough for a few rounds."""
    low, high = 0.0, 1e4
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _student_tail(middle, freedom) > tail else (low, middle)
    return high


def looks(max_rounds: int) -> list[int]:
    """The rounds after which the run may end. After an even number, no target has gone first more often."""
    return [*range(MIN_ROUNDS, max_rounds, 2), max_rounds]


def worsening(figure: str, pair: Pair) -> float:
    """How much worse the candidate is: as the logarithm of a ratio, or for the error rate as a difference."""
    if figure == "errorRate":
        return (pair.candidate or 0) - pair.baseline
    if not pair.candidate:
        return math.log(_WORST_RATIO)
    return math.log(pair.candidate / pair.baseline) * (-1 if figure in HIGHER_IS_BETTER else 1)


def _trimmed(values: list[float]) -> tuple[float, float, int]:
    """The trimmed mean, its standard error and its degrees of freedom (Tukey and McLaughlin, 1963)."""
    count, cut = len(values), len(values) // _ROUNDS_PER_TRIMMED_PAIR
    kept = sorted(values)[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    centre, freedom = fmean(winsorized), len(kept) - 1
    squares = sum((value - centre) ** 2 for value in winsorized)
    return fmean(kept), math.sqrt(squares / len(kept) / freedom), freedom


def _limit(figure: str, pairs: list[Pair], baseline: float, min_change: float) -> float:
    """The smallest worsening that counts. A tail and the error rate rest on few requests, which may raise it."""
    error = median(pair.error for pair in pairs)
    if figure == "errorRate":
        rate = fmean((pair.baseline + (pair.candidate or 0)) / 2 for pair in pairs)
        binomial_error = 2 * error * math.sqrt(rate * (1 - rate))
        return max(MIN_ERROR_RATE_CHANGE, baseline * min_change, _RESOLVABLE_ERRORS * binomial_error)
    if figure in HIGHER_IS_BETTER:
        return -math.log(max(1 - min_change, 1 / _WORST_RATIO))
    limit = math.log1p(max(min_change, min_absolute_change(figure) / baseline))
    return limit if figure.endswith(".p50") else max(limit, _RESOLVABLE_ERRORS * error)


def _moved(figure: str, baseline: float, worse_by: float) -> float:
    if figure == "errorRate":
        return max(baseline + worse_by, 0)
    return baseline * math.exp(-worse_by if figure in HIGHER_IS_BETTER else worse_by)


def judge_pairs(place: Place, figure: str, pairs: list[Pair], min_change: float, test_count: int) -> Finding:
    """`test_count` is the run's figures times its looks, which share the false alarms.

    A figure passes only if its range rules out the limit. It has regressed if it is surely worse, and does not pass.
    """
    mean, error, freedom = _trimmed([worsening(figure, pair) for pair in pairs])
    baseline = _trimmed([pair.baseline for pair in pairs])[0]
    limit = _limit(figure, pairs, baseline, min_change)
    half_range = exact_student_quantile(RANGE_TAIL, freedom) * error
    is_sure = abs(mean) > exact_student_quantile(FALSE_ALARM_RATE / test_count, freedom) * error
    value, best, worst, *limits = (
        _moved(figure, baseline, worse_by) for worse_by in (mean, mean - half_range, mean + half_range, -limit, limit)
    )
    finding = Finding(
        target=place[0],
        stage=place[1],
        figure=figure,
        outcome="Unchanged",
        value=value,
        baseline=baseline,
        low=min(limits),
        high=max(limits),
        method="Rounds",
        runs=len(pairs),
    )
    if mean + half_range > limit:
        finding.outcome = "Regressed" if is_sure and mean > 0 else "Undecided"
    elif is_sure and mean < -limit:
        finding.outcome = "Improved"
    if 2 * sum(pair.candidate is None for pair in pairs) > len(pairs):
        finding.value = None
    elif figure != "errorRate":
        changes = (round(each / baseline - 1, 6) for each in (value, min(best, worst), max(best, worst)))
        finding.change, finding.change_low, finding.change_high = changes
    return finding
