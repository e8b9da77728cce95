"""How many workers a load needs, what the load pods ask for, and how long a run can take."""

import math
from statistics import fmean

from latbench.plan.defaults import (
    MAX_FILLING_REPLIES,
    MAX_SETTLING_S,
    MAX_WAIT_FOR_CLASSES_S,
    MAX_WINDOW_S,
    is_unsized,
    timeout_s,
)
from latbench.plan.lengths import quantiles_of
from latbench.plan.request_classes import DEFAULT_PROMPT_TOKENS, classes_in
from latbench.plan.requests import DEFAULT_OUTPUT_TOKENS
from latbench.spec.base import LONGEST_S
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import MAX_STAGES, MAX_WORKERS, Stage
from latbench.spec.stages import expand_stages, length_s
from latbench.spec.workload import MAX_TOKENS

WORKER_REQUESTS = {"cpu": "1", "memory": "384Mi"}
COORDINATOR_REQUESTS = {"cpu": "250m", "memory": "512Mi"}
# Well under half of what docs/contributing/benchmark.md shows for one core, to allow for TLS and slower processors.
_EVENTS_PER_S = 40_000
_EVENTS_A_REQUEST = 20
_PROMPT_TOKENS_AN_EVENT = 1000
_EVENTS_PER_S_A_STREAM = 100
_PREPARING_S = 1800
_BETWEEN_STAGES_S = 60
_MAX_RUN_S = 1000 * LONGEST_S  # Ten times this fits a deadline in Kubernetes, which is an int32.
_SEARCH_OVERRUN = 1.1  # A probe is stopped a tenth past the time that was left for it.


def _events_per_s(spec: BenchmarkSpec, stage: Stage) -> float:
    if stage.concurrency:
        return stage.concurrency * _EVENTS_PER_S_A_STREAM
    classes, work = classes_in(spec, stage), 0.0
    for shape in classes:
        events = fmean(quantiles_of(shape.output_tokens or DEFAULT_OUTPUT_TOKENS)) if spec.workload.stream else 0
        events += fmean(quantiles_of(shape.prompt_tokens or DEFAULT_PROMPT_TOKENS)) / _PROMPT_TOKENS_AN_EVENT
        work += shape.weight * (shape.conversation.turns if shape.conversation else 1) * (events + _EVENTS_A_REQUEST)
    return max(stage.rate or 0, stage.ramp_to or 0) * work / sum(shape.weight for shape in classes)


def _heaviest_stages(spec: BenchmarkSpec) -> list[Stage]:
    if (search := spec.load.search) and search.max:
        return [Stage(rate=search.max) if search.by == "Rate" else Stage(concurrency=int(search.max))]
    return expand_stages(spec.load)


def workers_for(spec: BenchmarkSpec) -> int:
    """A replay, or a search with no max, gets one worker by default, as its load is not known beforehand."""
    needed = max((_events_per_s(spec, stage) for stage in _heaviest_stages(spec)), default=0) / _EVENTS_PER_S
    return spec.load.workers or min(max(math.ceil(needed), 1), MAX_WORKERS)


def _longest_reply_s(spec: BenchmarkSpec, stage: Stage | None) -> float:
    """Of a whole conversation, where there is one."""
    shapes = classes_in(spec, stage)
    lengths = [quantiles_of(shape.output_tokens or DEFAULT_OUTPUT_TOKENS)[-1] for shape in shapes]
    file_sets_length = spec.load.replay or (spec.data_file and not all(shape.output_tokens for shape in shapes))
    one_s = timeout_s(spec.load, MAX_TOKENS if file_sets_length else max(lengths))
    talks = [shape.conversation for shape in shapes if shape.conversation]
    return min(max((talk.turns * (one_s + talk.think_time.seconds) for talk in talks), default=one_s), LONGEST_S)


def _around_window_s(spec: BenchmarkSpec, stage: Stage | None) -> float:
    """The most that a warm-up, a cool-down and the last replies take."""
    reply_s, warmup_s = _longest_reply_s(spec, stage), spec.load.warmup.seconds
    if not warmup_s:
        return reply_s + _BETWEEN_STAGES_S
    settling_s = MAX_SETTLING_S if stage and stage.rate else 0
    return warmup_s + settling_s + (MAX_FILLING_REPLIES + 2) * reply_s + MAX_WAIT_FOR_CLASSES_S + _BETWEEN_STAGES_S


def _longest_window_s(spec: BenchmarkSpec, stage: Stage) -> float:
    if is_unsized(stage):
        return MAX_WINDOW_S
    rounds = math.ceil((stage.requests or 0) / (stage.concurrency or 1)) + 1
    return length_s(stage) or rounds * _longest_reply_s(spec, stage)


def longest_s(spec: BenchmarkSpec) -> float:
    """An upper bound on one target's run, for deadlines."""
    load = spec.load
    attempt_s = sum(
        min(_longest_window_s(spec, stage), LONGEST_S) + _around_window_s(spec, stage) for stage in expand_stages(load)
    )
    total_s = _PREPARING_S + 2 * load.min_timeout_s
    if replay := load.replay:
        replay_s = replay.duration.seconds / replay.speed if replay.duration else LONGEST_S
        attempt_s += min(replay_s, LONGEST_S) + _around_window_s(spec, None)
    if search := load.search:
        # It may wait as long again for a server that is down.
        total_s += (_SEARCH_OVERRUN + 1) * search.time_limit.seconds + 2 * _longest_reply_s(spec, None)
        attempt_s += MAX_STAGES * _BETWEEN_STAGES_S
    return min(total_s + load.max_attempts * attempt_s, _MAX_RUN_S)
