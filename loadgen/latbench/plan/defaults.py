"""What is sized from the workload where the manifest is silent: a stage's length, and the timeout."""

import math

from latbench.plan.lengths import quantiles_of
from latbench.plan.request_classes import classes_in
from latbench.plan.requests import DEFAULT_OUTPUT_TOKENS
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import MAX_REQUESTS, Load, Stage
from latbench.spec.objective import Objective, samples_needed
from latbench.spec.stages import length_s, mean_rate
from latbench.spec.workload import RequestClass

MAX_SETTLING_S = 3600
"""The most warm-up that is added for a server that slows as it fills."""
MAX_FILLING_REPLIES = 2.5
"""The most that the rest of a warm-up takes, in units of the longest reply or conversation."""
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
    fitted_s = _FIRST_TOKEN_ALLOWANCE_S + _TOKEN_ALLOWANCE_S * max_output_tokens
    return min(max(load.min_timeout_s, fitted_s), MAX_DEFAULT_TIMEOUT_S)


def _requests_needed(objectives: list[Objective] | None, shapes: list[RequestClass]) -> int:
    shortest_reply = min(quantiles_of(shape.output_tokens or DEFAULT_OUTPUT_TOKENS)[0] for shape in shapes)
    gaps = max(1, shortest_reply - 1)
    needs = (samples_needed(goal.percentile) / (gaps if goal.metric == "itl" else 1) for goal in objectives or [])
    return math.ceil(max(needs, default=0))


def requests_needed(spec: BenchmarkSpec, stage: Stage) -> tuple[int, list[int]]:
    """How many requests the stage's objectives need: in all, and of each class."""
    shapes = classes_in(spec, stage)
    if not stage.judge:
        return 0, [0] * len(shapes)
    return _requests_needed(spec.objectives, shapes), [_requests_needed(shape.objectives, [shape]) for shape in shapes]


def _arrivals_needed(spec: BenchmarkSpec, stage: Stage) -> int:
    shapes = classes_in(spec, stage)
    in_all, by_class = requests_needed(spec, stage)
    # Each turn is a sample, but a dataset's conversations may be short, and some stages end conversations unfinished.
    counts_turns = bool(spec.load.warmup.seconds) and stage.ramp_to is None and not spec.workload.dataset
    turns = [shape.conversation.turns if shape.conversation and counts_turns else 1 for shape in shapes]
    needs = [in_all / min(turns)]
    for shape, needed, own_turns in zip(shapes, by_class, turns, strict=True):
        share, arrivals = shape.weight / sum(each.weight for each in shapes), needed / own_turns
        # Each request's class is drawn, so the count has a margin of four standard deviations.
        needs.append((arrivals + 4 * math.sqrt(arrivals * (1 - share))) / share)
    return math.ceil(max(needs))


def planned_length_s(spec: BenchmarkSpec, stage: Stage) -> float | None:
    """The window's length before the server has been seen, or None where a count of requests ends a closed loop."""
    seconds = length_s(stage)
    if seconds is None or stage.concurrency or not is_unsized(stage):
        return seconds
    rate = mean_rate(stage)
    needed = min(_arrivals_needed(spec, stage), math.floor(rate * MAX_WINDOW_S), MAX_REQUESTS // 10)
    count = round(rate * seconds)
    if count >= needed and abs(count - rate * seconds) <= _MAX_RATE_ROUNDING * count:
        return seconds
    return min(max(needed, math.ceil(rate * seconds)) / rate, MAX_WINDOW_S)
