"""How many workers a load needs, what the load pods ask for, and how long a run can take."""

import math
from statistics import fmean

from latbench.planning.calls import DEFAULT_OUTPUT_TOKENS
from latbench.planning.lengths import table_of
from latbench.planning.shapes import DEFAULT_PROMPT_TOKENS, classes_in
from latbench.spec.base import LONGEST_S
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import MOST_STAGES, MOST_WORKERS, Stage
from latbench.spec.stages import expand_stages, length_s

WORKER_REQUESTS = {"cpu": "1", "memory": "384Mi"}
COORDINATOR_REQUESTS = {"cpu": "250m", "memory": "512Mi"}
# Well under half of what docs/benchmark.md shows for one core, to allow for TLS and slower processors.
_EVENTS_PER_S = 40_000
_EVENTS_A_REQUEST = 20
_PROMPT_TOKENS_AN_EVENT = 1000
_EVENTS_PER_S_A_STREAM = 100
_PREPARING_S = 1800
_BETWEEN_STAGES_S = 60
_SEARCH_OVERRUN = 1.1  # A probe is stopped a tenth past the time that was left for it.


def _events_per_s(spec: BenchmarkSpec, stage: Stage) -> float:
    if stage.concurrency:
        return stage.concurrency * _EVENTS_PER_S_A_STREAM
    classes, work = classes_in(spec, stage), 0.0
    for shape in classes:
        events = fmean(table_of(shape.output_tokens or DEFAULT_OUTPUT_TOKENS)) if spec.workload.stream else 0
        events += fmean(table_of(shape.prompt_tokens or DEFAULT_PROMPT_TOKENS)) / _PROMPT_TOKENS_AN_EVENT
        work += shape.weight * (shape.conversation.turns if shape.conversation else 1) * (events + _EVENTS_A_REQUEST)
    return max(stage.rate or 0, stage.ramp_to or 0) * work / sum(shape.weight for shape in classes)


def workers_for(spec: BenchmarkSpec) -> int:
    """A replay or a search gets one worker by default, as its load is not known beforehand."""
    needed = max((_events_per_s(spec, stage) for stage in expand_stages(spec.load)), default=0) / _EVENTS_PER_S
    return spec.load.workers or min(max(math.ceil(needed), 1), MOST_WORKERS)


def _longest_reply_s(spec: BenchmarkSpec, stage: Stage) -> float:
    """Of a whole conversation, where there is one."""
    timeout_s = spec.load.timeout.seconds
    talks = [shape.conversation for shape in classes_in(spec, stage) if shape.conversation]
    return min(
        max((talk.turns * (timeout_s + talk.think_time.seconds) for talk in talks), default=timeout_s), LONGEST_S
    )


def longest_s(spec: BenchmarkSpec) -> float:
    """An upper bound on one target's run, for deadlines."""
    load = spec.load
    total_s = _PREPARING_S + 2 * load.timeout.seconds
    if replay := load.replay:
        replay_s = replay.duration.seconds / replay.speed if replay.duration else LONGEST_S
        total_s += load.warmup.seconds + min(replay_s, LONGEST_S)
    if search := load.search:
        total_s += _SEARCH_OVERRUN * search.time_limit.seconds + MOST_STAGES * _BETWEEN_STAGES_S
    for stage in expand_stages(load):
        one_s = _longest_reply_s(spec, stage)
        rounds = math.ceil((stage.requests or 0) / (stage.concurrency or 1)) + 1
        total_s += load.warmup.seconds + (length_s(stage) or min(rounds * one_s, LONGEST_S)) + one_s + _BETWEEN_STAGES_S
    return total_s
