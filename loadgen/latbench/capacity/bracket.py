"""Where the probes so far put the capacity, and how sure that is.

Distances between loads are natural logarithms, so 0.05 is about 5%. The constants are set by bench/capacity_study.py.
"""

import math
from collections.abc import Sequence

from latbench.capacity.evidence import ERRORS, QUEUE, SIGMAS, ProbeOutcome, swing

_NEARBY = 0.1
_MIN_SLOPE = 0.3
_TAIL_UNCERTAINTY = 0.5
_QUEUE_UNCERTAINTY = 3.0


def distance(low: ProbeOutcome, high: ProbeOutcome) -> float:
    return math.log(high.probe.level / low.probe.level)


def min_uncertainty(outcome: ProbeOutcome) -> float:
    """Divided by the square root of the request count, it is the least uncertainty that a probe can have.

    A short probe can miss a rare burst, or consist of one, and its own scatter would not show that.
    """
    tail = min((margin.tail for margin in outcome.margins.values() if margin.excess > -math.log(2)), default=1)
    return max(1, _TAIL_UNCERTAINTY / math.sqrt(tail))


class Bracket:
    """`high` is the lowest load that did not pass, and `low` the highest passing one under it."""

    def __init__(self, history: Sequence[ProbeOutcome]) -> None:
        self._valid = [outcome for outcome in history if outcome.valid]
        # A load's latest probe is its longest, and overrules the others.
        latest = sorted({each.probe.level: each for each in history}.values(), key=lambda each: each.probe.level)
        self.high = next((each for each in latest if not each.passed), None)
        self.passing = [each for each in latest if not self.high or each.probe.level < self.high.probe.level]
        self.low = self.passing[-1] if self.passing else None
        self._failing = [each for each in latest if each.valid and not each.passed]

    def uncertainty(self, outcome: ProbeOutcome) -> float:
        """How far the capacity may lie on the other side of this probe than it says."""
        least = min_uncertainty(outcome) / math.sqrt(outcome.probe.requests)
        return max(self.sampling_error(outcome), least) if outcome.valid else 0

    def uncertainty_below(self, low: ProbeOutcome) -> float:
        """How far under this passing probe the capacity may lie, given also the lower loads that passed."""
        lower = [each for each in self.passing if each.enough_samples and each.probe.level < low.probe.level]
        return min(distance(each, low) + self.uncertainty(each) for each in [low, *lower])

    def uncertainty_above(self, high: ProbeOutcome) -> float:
        """How far over this failing probe the capacity may lie, given also the higher loads that failed."""
        return min(distance(high, each) + self.uncertainty(each) for each in self._failing)

    def sampling_error(self, outcome: ProbeOutcome) -> float:
        """The uncertainty that the probe's own scatter leaves. Under zero, its verdict is beyond chance."""
        if outcome.passed:
            return max((self._uncertain_distance(outcome, name, 1) for name in outcome.margins), default=0)
        return self._uncertain_distance(outcome, self.binding(outcome), -1)

    def binding(self, outcome: ProbeOutcome) -> str:
        """What a failed probe failed most surely."""
        failed = [name for name, margin in outcome.margins.items() if margin.failed]
        return min(failed, key=lambda name: self._uncertain_distance(outcome, name, -1))

    def _swing(self, outcome: ProbeOutcome) -> float:
        probe = outcome.probe
        measured_s = min(probe.requests / probe.level, max(outcome.load_s - probe.warmup_s, outcome.latency_s))
        return swing(min(outcome.latency_s, (self.low or outcome).latency_s), measured_s)

    def _uncertain_distance(self, outcome: ProbeOutcome, name: str, side: int) -> float:
        """How far the load would have to move to put this margin beyond chance. `side` is 1 for a pass, else -1."""
        margin = outcome.margins[name]
        if name == QUEUE and side < 0:
            # Growth rises in step with an overload, but falls only slowly with the load below the capacity.
            return _QUEUE_UNCERTAINTY * (SIGMAS * margin.standard_error + self._swing(outcome) - margin.excess)
        if name in (ERRORS, QUEUE):  # Both rise in step with an overload.
            return SIGMAS * margin.standard_error + side * margin.excess
        others = [(each, each.margins[name], distance(each, outcome)) for each in self._valid if name in each.margins]
        # Latency rises ever faster with load, so its rise since a lower load never overstates its slope.
        rises = [
            (margin.excess - other.excess - math.hypot(margin.standard_error, other.standard_error)) / below
            for _, other, below in others
            if below > _NEARBY / 2
        ]
        # A lucky probe also looks steadier than it is, so it is taken to be as noisy as its neighbours.
        nearby = [(each.probe.requests, other.standard_error) for each, other, below in others if abs(below) < _NEARBY]
        nearby_requests = sum(count for count, _ in nearby)
        variance = sum((count * standard_error) ** 2 for count, standard_error in nearby) / nearby_requests
        standard_error = max(margin.standard_error, math.sqrt(variance / outcome.probe.requests))
        return (SIGMAS * standard_error + side * margin.excess) / max([_MIN_SLOPE, *rises])
