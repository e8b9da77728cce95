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
from latbench.plan.lengths import batch_quantiles, image_plan, output_quantiles, pause_quantiles_ms, quantiles_of
from latbench.plan.request_classes import classes_in, mean_turns_of, turns_of
from latbench.spec.base import MAX_DURATION_S
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import MAX_STAGES, MAX_WORKERS, Stage
from latbench.spec.stages import expand_stages, length_s
from latbench.spec.target import Target
from latbench.spec.workload import DEFAULT_PROMPT_TOKENS, MAX_TOKENS, RequestClass

# A worker is given under half a core's work, and has no limit. GKE's default node offers only 940m in all.
WORKER_REQUESTS = {"cpu": "500m", "memory": "384Mi"}
COORDINATOR_REQUESTS = {"cpu": "250m", "memory": "512Mi"}
# Well under half of what docs/contributing/benchmark.md shows for one core, to allow for TLS and slower processors.
_EVENTS_PER_S_PER_WORKER = 40_000
# A worker's other work is counted as the number of stream events that cost as much.
_EVENTS_PER_REQUEST = 20
_PROMPT_TOKENS_PER_EVENT = 1000
_EVENTS_PER_INPUT = 6
_PIXELS_PER_EVENT = 15_000
_EVENTS_PER_S_PER_STREAM = 100
_EVENTS_PER_S_PER_GPU, _MAX_SIZED_GPUS = 20_000, 16
_PREPARING_S = 1800
_BETWEEN_STAGES_S = 60
_MAX_RUN_S = 1000 * MAX_DURATION_S  # Ten times this fits a deadline in Kubernetes, which is an int32.


def _payload_events(spec: BenchmarkSpec, request_class: RequestClass) -> float:
    """What a request's inputs or images cost."""
    if spec.workload.is_pooling:
        return _EVENTS_PER_INPUT * fmean(batch_quantiles(request_class))
    if images := image_plan(request_class.images):
        return fmean(images.counts) * fmean(images.widths) * fmean(images.heights or images.widths) / _PIXELS_PER_EVENT
    return 0


def _events_per_s(spec: BenchmarkSpec, stage: Stage) -> float:
    if stage.concurrency:
        return stage.concurrency * _EVENTS_PER_S_PER_STREAM
    classes = classes_in(spec, stage)
    weighted_events = 0.0
    for request_class in classes:
        stream_events = fmean(output_quantiles(request_class)) if spec.workload.is_streamed else 0
        prompt_tokens = fmean(quantiles_of(request_class.prompt_tokens or DEFAULT_PROMPT_TOKENS))
        events_per_turn = stream_events + prompt_tokens / _PROMPT_TOKENS_PER_EVENT + _EVENTS_PER_REQUEST
        events_per_turn += _payload_events(spec, request_class)
        weighted_events += request_class.weight * mean_turns_of(request_class) * events_per_turn
    max_rate = max(stage.rate or 0, stage.ramp_to or 0)
    return max_rate * weighted_events / sum(request_class.weight for request_class in classes)


def _heaviest_stages(spec: BenchmarkSpec) -> list[Stage]:
    if (search := spec.load.search) and search.max:
        return [Stage(rate=search.max) if search.by == "Rate" else Stage(concurrency=int(search.max))]
    return expand_stages(spec.load)


def _gpus(target: Target) -> int:
    """price.gpus is not used, as it can change during a run."""
    return server.replicas * (server.gpus or 1) if (server := target.managed) else 1


def workers_for(spec: BenchmarkSpec) -> int:
    """A replay gets one worker by default, as its load is not known beforehand."""
    events_per_s = max((_events_per_s(spec, stage) for stage in _heaviest_stages(spec)), default=0)
    if spec.load.search and not spec.load.search.max:
        # However high a search goes, the workers read only as many tokens as the server's GPUs can make.
        events_per_s = _EVENTS_PER_S_PER_GPU * min(max(map(_gpus, spec.targets)), _MAX_SIZED_GPUS)
    return spec.load.workers or min(max(math.ceil(events_per_s / _EVENTS_PER_S_PER_WORKER), 1), MAX_WORKERS)


def _max_reply_s(spec: BenchmarkSpec, stage: Stage | None) -> float:
    """The longest that a reply can take, or a whole conversation where there is one."""
    if spec.workload.sessions:
        return MAX_DURATION_S  # the file has not been read
    classes = classes_in(spec, stage)
    max_output_tokens = max(output_quantiles(request_class)[-1] for request_class in classes)
    has_unset_length = not all(request_class.output_tokens for request_class in classes)
    if spec.load.replay or (spec.data_file and has_unset_length):
        max_output_tokens = MAX_TOKENS  # the file sets the length, and has not been read
    reply_s = timeout_s(spec.load, max_output_tokens)
    conversations_s = [
        turns_of(each) * (reply_s + pause_quantiles_ms(each.conversation.think_time)[-1] / 1e3)
        for each in classes
        if each.conversation
    ]
    return min(max(conversations_s, default=reply_s), MAX_DURATION_S)


def _max_unmeasured_s(spec: BenchmarkSpec, stage: Stage | None) -> float:
    """The longest that a warm-up, a cool-down and the last replies take."""
    reply_s, warmup_s = _max_reply_s(spec, stage), spec.load.warmup.seconds
    if not warmup_s:
        return reply_s + _BETWEEN_STAGES_S
    settling_s = MAX_SETTLING_S if stage and stage.rate else 0
    return warmup_s + settling_s + (MAX_FILLING_REPLIES + 2) * reply_s + MAX_WAIT_FOR_CLASSES_S + _BETWEEN_STAGES_S


def _max_window_s(spec: BenchmarkSpec, stage: Stage) -> float:
    if is_unsized(stage):
        return MAX_WINDOW_S
    rounds = math.ceil((stage.requests or 0) / (stage.concurrency or 1)) + 1
    return length_s(stage) or rounds * _max_reply_s(spec, stage)


def longest_s(spec: BenchmarkSpec) -> float:
    """An upper bound on one target's run, for deadlines."""
    load = spec.load
    attempt_s = sum(
        min(_max_window_s(spec, stage), MAX_DURATION_S) + _max_unmeasured_s(spec, stage)
        for stage in expand_stages(load)
    )
    total_s = _PREPARING_S + 2 * load.min_timeout_s
    if replay := load.replay:
        replay_s = replay.duration.seconds / replay.speed if replay.duration else MAX_DURATION_S
        attempt_s += min(replay_s, MAX_DURATION_S) + _max_unmeasured_s(spec, None)
    if search := load.search:
        # It may wait as long again for a server that is down.
        total_s += 2 * search.time_limit.seconds + 2 * _max_reply_s(spec, None)
        attempt_s += MAX_STAGES * _BETWEEN_STAGES_S
    return min(total_s + load.max_attempts * attempt_s, _MAX_RUN_S)
