"""How many workers a load needs, what the load pods ask for, and how long a run can take."""

import math
from statistics import fmean

from latbench.planning.calls import DEFAULT_OUTPUT_TOKENS
from latbench.planning.lengths import table_of
from latbench.planning.shapes import DEFAULT_PROMPT_TOKENS, classes_in
from latbench.spec.base import LONGEST_S
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages, length_s

WORKER_REQUESTS = {"cpu": "1", "memory": "384Mi"}
COORDINATOR_REQUESTS = {"cpu": "250m", "memory": "512Mi"}
# Well under half of what docs/benchmark.md shows for one core, to allow for TLS and slower processors.
_EVENTS_PER_S = 40_000
_EVENTS_A_REQUEST = 20
_PROMPT_TOKENS_AN_EVENT = 1000
_EVENTS_PER_S_A_STREAM = 100
_MOST_WORKERS = 64
_PREPARING_S = 1800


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
    return spec.load.workers or min(max(math.ceil(needed), 1), _MOST_WORKERS)


def longest_s(spec: BenchmarkSpec) -> float:
    """An upper bound on one target's run, for deadlines."""
    load, total_s = spec.load, float(_PREPARING_S)
    timeout_s = load.timeout.seconds
    if replay := load.replay:
        total_s += load.warmup.seconds + (replay.duration.seconds / replay.speed if replay.duration else LONGEST_S)
    if load.search:
        total_s += 2 * load.search.time_limit.seconds
    for stage in expand_stages(load):
        talks = [shape.conversation for shape in classes_in(spec, stage) if shape.conversation]
        one_s = max((talk.turns * (timeout_s + talk.think_time.seconds) for talk in talks), default=timeout_s)
        rounds = math.ceil((stage.requests or 0) / (stage.concurrency or 1)) + 1
        total_s += load.warmup.seconds + (length_s(stage) or min(rounds * one_s, LONGEST_S)) + one_s + 60
    return total_s + 2 * timeout_s
