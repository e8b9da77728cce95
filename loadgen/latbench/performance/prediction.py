"""Runs a fitted model for a long time, to find the highest rate that meets the objectives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latbench.latency import Metric
from latbench.performance.simulation import Floats, Requests, Timings, latencies_ms, simulate
from latbench.result.capacity import ClassLengths, ServerModel

_UNSETTLED_SHARE = 0.05
_MIN_RATE_SHARE = 1e-3
"""Of the saturation rate. Below it, requests have the server to themselves."""
MAX_RATE_SHARE = 0.99
"""Of the saturation rate. Nearer to it, a queue takes too long to settle."""
_SLIGHT_OVERLOAD = 1.08
_FIRST_STRIDE, _MAX_BRACKET = 0.04, 0.07
_MIN_SLOPE, _MAX_SLOPE = 0.05, 20.0


class Goal(NamedTuple):
    """An objective, with the factor by which the real figure was found to exceed the model's."""

    name: str
    metric: Metric
    percentile: float
    max_ms: float
    class_index: int | None = None
    correction: float = 1


class Prediction(NamedTuple):
    rate: float
    """0 if no rate meets the objectives."""
    binding: Goal | None
    """None where the limit is saturation."""
    slope: float
    """The share by which the binding figure rises for each share of extra load."""


class Occupancy(NamedTuple):
    """Of one replica."""

    running: float
    waiting: float
    kv_tokens: float
    peak_running: float
    """The number that is running at the 99.8th percentile of arrivals."""


def goal_values_ms(requests: Requests, timings: Timings, goal: Goal, chosen: slice | np.ndarray) -> Floats:
    values_ms = latencies_ms(requests, timings, goal.metric)[chosen]
    if goal.class_index is not None:
        values_ms = values_ms[requests.class_index[chosen] == goal.class_index]
    return np.asarray(values_ms[~np.isnan(values_ms)])


class LongRun:
    """One seeded draw of requests, which is run at any rate. So figures change smoothly with the rate."""

    def __init__(self, model: ServerModel, classes: Sequence[ClassLengths], count: int) -> None:
        rng = np.random.default_rng(0)
        weights = np.array([each.weight for each in classes])
        class_index = rng.choice(len(classes), count, p=weights / weights.sum())
        lengths = np.empty((3, count), np.int64)
        for index, each in enumerate(classes):
            own = np.flatnonzero(class_index == index)
            for row, table in enumerate((each.prompt_tokens, each.cached_tokens, each.output_tokens)):
                # Each value of the table is used equally often, so the draw adds no error to the mean length.
                places = (rng.permutation(len(own)) + 0.5) / max(1, len(own)) * len(table)
                lengths[row, own] = np.array(table)[places.astype(np.int64)]
        prompt_tokens, cached_tokens, output_tokens = lengths
        decode_steps = np.rint((output_tokens - 1) * rng.choice(model.steps_per_token or [1], count)).astype(np.int64)
        sent = np.cumsum(rng.exponential(size=count))
        cached_tokens = np.minimum(cached_tokens, prompt_tokens - 1)
        self._model = model
        self._requests = Requests(
            sent * count / sent[-1], prompt_tokens, cached_tokens, output_tokens, decode_steps, class_index
        )
        self._settled = slice(round(count * _UNSETTLED_SHARE), round(count * (1 - _UNSETTLED_SHARE)))

    def _run(self, rate: float) -> tuple[Requests, Timings]:
        requests = self._requests._replace(sent_s=self._requests.sent_s / rate)
        return requests, simulate(self._model, requests)

    def _served_rate(self, rate: float) -> float:
        first_s = np.sort(self._run(rate)[1].first_s)
        middle_s = first_s[len(first_s) // 5 : -len(first_s) // 10]
        return float(len(middle_s) / max(np.ptp(middle_s), 1e-9))

    def saturation_rate(self) -> float:
        """The most requests a second that the model keeps up with."""
        rate = self._served_rate(math.inf)
        # A flood can drive the batch so far past the probes' that the model is slower than under a slight overload.
        while (served := self._served_rate(_SLIGHT_OVERLOAD * rate)) > math.sqrt(_SLIGHT_OVERLOAD) * rate:
            rate = served
        # A flood of equal requests also moves in lockstep, which saves steps with a prompt that real arrivals need.
        return min(rate, served)

    def figures_ms(self, rate: float, goals: Sequence[Goal]) -> Floats:
        """Each goal's percentile, corrected. 0 for a goal that no request counts towards."""
        requests, timings = self._run(rate)
        figures_ms = np.zeros(len(goals))
        for index, goal in enumerate(goals):
            if len(values_ms := goal_values_ms(requests, timings, goal, self._settled)):
                figures_ms[index] = goal.correction * np.percentile(values_ms, goal.percentile)
        return figures_ms

    def occupancy(self, rate: float) -> Occupancy:
        requests, timings = self._run(rate)
        rate_per_replica = rate / self._model.replicas
        running_s = timings.last_s - timings.scheduled_s
        front_s = (self._model.front_end_ms + self._model.delay_ms) * self._model.slowdown / 1e3
        waiting_s = (timings.scheduled_s - requests.sent_s - front_s).clip(min=0)
        held_tokens = requests.prompt_tokens - requests.cached_tokens + requests.output_tokens / 2
        started = np.sort(timings.first_s)
        running = np.arange(1, len(started) + 1) - np.sort(timings.last_s).searchsorted(started)
        return Occupancy(
            running=rate_per_replica * float(running_s.mean()),
            waiting=rate_per_replica * float(waiting_s.mean()),
            kv_tokens=rate_per_replica * float((running_s * held_tokens).mean()),
            peak_running=float(np.percentile(running, 99.8)) / self._model.replicas,
        )

    def capacity(self, goals: Sequence[Goal], guess: float | None = None) -> Prediction:
        """A good guess saves runs."""
        saturation = self.saturation_rate()
        lowest, highest = math.log(_MIN_RATE_SHARE * saturation), math.log(MAX_RATE_SHARE * saturation)
        if not goals:
            return Prediction(math.exp(highest), None, _MAX_SLOPE)
        limits_ms = np.array([max(goal.max_ms, 1e-9) for goal in goals])
        excesses: dict[float, Floats] = {}
        passing, failing = -math.inf, math.inf
        # Rates are logarithms here. Strides double until the limit is bracketed, and then the bracket is halved.
        log_rate = min(max(math.log(guess or saturation / 2) - _FIRST_STRIDE / 2, lowest), highest)
        stride = _FIRST_STRIDE if guess else 8 * _FIRST_STRIDE
        while failing - passing > _MAX_BRACKET:
            excesses[log_rate] = np.log(np.maximum(self.figures_ms(math.exp(log_rate), goals) / limits_ms, 1e-9))
            if excesses[log_rate].max() <= 0:
                passing = log_rate
            else:
                failing = log_rate
            if passing == highest:
                return Prediction(math.exp(highest), None, _MAX_SLOPE)
            if failing == lowest:
                return Prediction(0, goals[int(excesses[failing].argmax())], _MIN_SLOPE)
            if failing == math.inf:
                log_rate = min(passing + stride, highest)
            elif passing == -math.inf:
                log_rate = max(failing - stride, lowest)
            else:
                log_rate = (passing + failing) / 2
            stride *= 2
        slopes = np.maximum((excesses[failing] - excesses[passing]) / (failing - passing), 1e-9)
        rooms = -excesses[passing] / slopes
        binding = int(rooms.argmin())
        slope = min(max(float(slopes[binding]), _MIN_SLOPE), _MAX_SLOPE)
        return Prediction(math.exp(passing + rooms[binding]), goals[binding], slope)
