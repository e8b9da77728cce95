"""Works out a stage's length and the request timeout from the workload, where the manifest does not set them."""

import math

from latbench.latency import LATENCIES
from latbench.plan.lengths import output_quantiles, turn_quantiles
from latbench.plan.request_classes import classes_in
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import MAX_REQUESTS, Load, Stage
from latbench.spec.objective import Objective, samples_needed
from latbench.spec.stages import length_s, mean_rate
from latbench.spec.workload import RequestClass

MAX_SETTLING_S = 3600
"""The longest that a warm-up is extended for a server whose replies keep getting slower."""
MAX_FILLING_REPLIES = 2.5
"""The longest that the rest of a warm-up takes, as a multiple of the longest reply or conversation."""
MAX_PROBE_WARMUP_FACTOR = 4
MAX_WAIT_FOR_CLASSES_S = 120
MAX_WINDOW_S = 3600
"""The longest that a stage with neither duration nor requests is made."""
MAX_DEFAULT_TIMEOUT_S = 7200
_FIRST_TOKEN_ALLOWANCE_S = 60
_TOKEN_ALLOWANCE_S = 0.25
_MAX_RATE_ROUNDING = 0.01


def is_unsized(stage: Stage) -> bool:
    return stage.duration is None and stage.requests is None


def timeout_s(load: Load, max_output_tokens: int) -> float:
    if load.timeout:
        return load.timeout.seconds
    allowance_s = _FIRST_TOKEN_ALLOWANCE_S + _TOKEN_ALLOWANCE_S * max_output_tokens
    return min(max(load.min_timeout_s, allowance_s), MAX_DEFAULT_TIMEOUT_S)


def _requests_needed(objectives: list[Objective] | None, classes: list[RequestClass], per_session: bool) -> int:
    min_output_tokens = min(output_quantiles(request_class)[0] for request_class in classes)
    gaps_per_reply = max(1, min_output_tokens - 1)
    needed = 0.0
    for objective in objectives or []:
        if LATENCIES[objective.metric].is_per_session != per_session:
            continue
        samples_per_reply = gaps_per_reply if LATENCIES[objective.metric].is_pooled else 1
        needed = max(needed, samples_needed(objective.percentile) / samples_per_reply)
    return math.ceil(needed)


def requests_needed(spec: BenchmarkSpec, stage: Stage, per_session: bool = False) -> tuple[int, list[int]]:
    """How many requests, or sessions, the stage's objectives need: in all, and of each class."""
    classes = classes_in(spec, stage)
    if not stage.judge:
        return 0, [0] * len(classes)
    by_class = [_requests_needed(each.objectives, [each], per_session) for each in classes]
    return _requests_needed(spec.objectives, classes, per_session), by_class


def _arrivals_for(samples: float, share: float) -> float:
    """Which arrivals give a sample is drawn at random, so the count has a margin of four standard deviations."""
    return (samples + 4 * math.sqrt(samples * (1 - share))) / share


def _arrivals_needed(spec: BenchmarkSpec, stage: Stage, per_session: bool) -> int:
    classes = classes_in(spec, stage)
    in_all, by_class = requests_needed(spec, stage, per_session)
    # Each turn is a sample, but a dataset's conversations may be short, and some stages end conversations unfinished.
    counts_turns = bool(spec.load.warmup.seconds) and stage.ramp_to is None and not spec.workload.dataset
    counts_turns &= not (per_session or spec.workload.sessions)
    turns_by_class = [turn_quantiles(request_class)[0] if counts_turns else 1 for request_class in classes]
    total_weight = sum(request_class.weight for request_class in classes)
    needed = sampled_weight = 0.0
    for request_class, requests, turns in zip(classes, by_class, turns_by_class, strict=True):
        patient_weight = request_class.weight * (1 - (request_class.give_up.share if request_class.give_up else 0))
        needed = max(needed, _arrivals_for(requests / turns, patient_weight / total_weight))
        if request_class.conversation or spec.workload.sessions or not per_session:
            sampled_weight += patient_weight
    if in_all:
        needed = max(needed, _arrivals_for(in_all / min(turns_by_class), min(sampled_weight / total_weight, 1)))
    return math.ceil(needed)


def planned_length_s(spec: BenchmarkSpec, stage: Stage) -> float | None:
    """The window's length before the server has been seen, or None where a count of requests ends a closed loop."""
    seconds = length_s(stage)
    if seconds is None or stage.concurrency or not is_unsized(stage):
        return seconds
    rate = mean_rate(stage)
    arrivals = max(_arrivals_needed(spec, stage, per_session) for per_session in (False, True))
    needed = min(arrivals, math.floor(rate * MAX_WINDOW_S), MAX_REQUESTS // 10)
    count = round(rate * seconds)
    if count >= needed and abs(count - rate * seconds) <= _MAX_RATE_ROUNDING * count:
        return seconds
    return min(max(needed, math.ceil(rate * seconds)) / rate, MAX_WINDOW_S)
