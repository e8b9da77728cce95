"""Replays the arrivals of real probes through a model, and measures by how much the model is off."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latbench.performance.fit import with_full_cache
from latbench.performance.prediction import Goal, goal_values_ms
from latbench.performance.simulation import Floats, Timings, latencies_ms, simulate
from latbench.performance.steps import Observation
from latbench.result.capacity import ServerModel

_BLOCKS = 8
_BAND_SHARE = 0.7
"""A percentile is averaged over its neighbours, up to this share of the way to the slowest request."""
_FIRST_STRIDE, _PRECISION, _MAX_SLOWDOWN = 0.004, 0.001, 0.3
"""All are logarithms."""
_BETTER_REPLAY_SHARE = 0.85
_BUSY_FRONT_END_SHARE = 0.3
_FRONT_END_SHARES = (0.85, 0.88, 0.91, 0.94, 0.97, 1, 1.03, 1.06)
"""Of what a request to an idle server takes besides its prefill."""


class Correction(NamedTuple):
    """The logarithm of a measured percentile over the replayed one."""

    log_ratio: float
    standard_error: float


class Replay(NamedTuple):
    observation: Observation
    timings: Timings

    def values_ms(self, goal: Goal) -> tuple[Floats, Floats]:
        """Measured and replayed, for the probe's measured requests."""
        requests, chosen = self.observation.requests, self.observation.is_measured
        measured_ms = goal_values_ms(requests, self.observation.timings, goal, chosen)
        return measured_ms, goal_values_ms(requests, self.timings, goal, chosen)


def replay(model: ServerModel, observation: Observation) -> Replay:
    """A router's random choices are replayed as they fell, since they are part of the arrivals."""
    replica_of = observation.replica_of if model.routing == "Random" else None
    return Replay(observation, simulate(model, observation.requests, replica_of))


def request_errors(replays: Sequence[Replay]) -> Floats:
    """For each measured request, the logarithm of its E2E latency over the replayed one."""
    errors = []
    for observation, timings in replays:
        measured_ms = latencies_ms(observation.requests, observation.timings, "e2e")
        errors.append(np.log(measured_ms / latencies_ms(observation.requests, timings, "e2e"))[observation.is_measured])
    return np.concatenate(errors)


def with_best_limits(model: ServerModel, observations: Sequence[Observation]) -> ServerModel:
    """Waits show a limit poorly where long prompts also cause them. So each is tried at the most that was seen."""

    def error(candidate: ServerModel) -> float:
        errors = []
        for observation in observations:
            requests, replayed = observation.requests, replay(candidate, observation).timings
            for metric in ("ttft", "tpot"):
                measured_ms = latencies_ms(requests, observation.timings, metric)
                replayed_ms = latencies_ms(requests, replayed, metric)
                errors.append(abs(measured_ms - replayed_ms) / (measured_ms + replayed_ms))
        return float(np.nanmean(np.concatenate(errors)))

    def best(fitted: ServerModel, others: list[ServerModel]) -> ServerModel:
        return min([fitted, *others], key=lambda each: error(each) * (_BETTER_REPLAY_SHARE if each is fitted else 1))

    replicas = [steps for observation in observations for steps in observation.timelines]
    candidates = []
    if not model.kv_tokens:
        candidates.append(with_full_cache(model.model_copy(update={"max_sequences": None}), replicas))
    if not model.max_sequences:
        largest_batch = max(round((steps.decoding + steps.prompts).max()) for steps in replicas)
        candidates.append(model.model_copy(update={"max_sequences": largest_batch}))
    model = best(model, candidates)
    # Where a front end's time varies, its quickest turns put the fit's bound on it too low.
    sent_s, overhead_ms = observations[-1].requests.sent_s, model.front_end_ms + model.delay_ms
    if len(sent_s) * model.front_end_ms / 1e3 < _BUSY_FRONT_END_SHARE * np.ptp(sent_s):
        return model
    splits = [
        {"front_end_ms": share * overhead_ms, "delay_ms": max(0, 1 - share) * overhead_ms}
        for share in _FRONT_END_SHARES
    ]
    return best(model, [model.model_copy(update=split) for split in splits])


def calibrated(model: ServerModel, observations: Sequence[Observation]) -> tuple[ServerModel, list[Replay]]:
    """The model with the slowdown at which its replays take as long as the probes did, and those replays."""

    def at(log_slowdown: float) -> tuple[ServerModel, list[Replay], float]:
        slowed = model.model_copy(update={"slowdown": math.exp(log_slowdown)})
        replays = [replay(slowed, observation) for observation in observations]
        return slowed, replays, float(request_errors(replays).mean())

    # Near saturation, latency is very sensitive to the slowdown. So strides start small, and end with bisection.
    too_fast, too_slow = -math.inf, math.inf
    log_slowdown, stride = 0.0, _FIRST_STRIDE
    while True:
        slowed, replays, error = at(log_slowdown)
        too_fast, too_slow = (log_slowdown, too_slow) if error > 0 else (too_fast, log_slowdown)
        if abs(error) < _PRECISION or too_slow - too_fast < _PRECISION or abs(log_slowdown) > _MAX_SLOWDOWN:
            return slowed, replays
        if too_slow - too_fast < math.inf:
            log_slowdown = (too_fast + too_slow) / 2
        else:
            log_slowdown += math.copysign(min(stride, abs(error)), error)
            stride *= 2


def _log_percentile(values_ms: Floats, percentile: float) -> float:
    width = _BAND_SHARE * min(percentile, 100 - percentile)
    band_ms = np.percentile(values_ms, np.linspace(percentile - width, percentile + width, 9))
    return float(np.log(np.maximum(band_ms, 1e-6)).mean())


def correction(replays: Sequence[Replay], goal: Goal) -> Correction:
    """The replay met the same bursts as the server, so the ratio is far more certain than either figure."""
    measured_ms, replayed_ms = (
        np.concatenate(part) for part in zip(*(r.values_ms(goal) for r in replays), strict=True)
    )
    if len(measured_ms) < 2 * _BLOCKS:
        return Correction(0, 1)

    def log_ratio(chosen: slice | np.ndarray) -> float:
        measured = _log_percentile(measured_ms[chosen], goal.percentile)
        return measured - _log_percentile(replayed_ms[chosen], goal.percentile)

    # The jackknife leaves out whole runs of requests, as neighbours wait in the same queue.
    block = np.arange(len(measured_ms)) * _BLOCKS // len(measured_ms)
    without_one = [log_ratio(block != left_out) for left_out in range(_BLOCKS)]
    return Correction(log_ratio(slice(None)), float(np.std(without_one)) * math.sqrt(_BLOCKS - 1))
