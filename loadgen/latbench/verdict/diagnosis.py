"""Explains in sentences where a stage's time went, and why it failed.

A rule says nothing if the figures that it needs are missing or contradict each other.
"""

from collections.abc import Iterator
from typing import NamedTuple

from latbench.engines import UNIDENTIFIED, Flags, engine_of
from latbench.latency import LATENCIES
from latbench.result.formatting import ObjectiveView, describe_load, number, objective_views, outcome
from latbench.result.run import Setup, TargetResult
from latbench.result.stage import StageResult
from latbench.server_metrics.findings import shared_with_others
from latbench.verdict.error_advice import error_advice
from latbench.verdict.headline import stage_to_diagnose

MIN_DOMINANT_SHARE = 0.5
"""The share of the time from which a phase is named."""
MIN_DOMINANT_DECODE_SHARE = 0.75
"""Decoding is the longest phase of most requests, so it takes more to name it."""
MIN_FULL_CACHE_USAGE = 0.95
MIN_NOTABLE_CACHE_HIT_RATE = 0.2
MIN_NOTABLE_ERROR_RATE = 0.01
MIN_NOTABLE_MS = 20
MIN_STALL_FACTOR = 5
"""How many times the median gap between tokens a stall lasts."""
MIN_WAIT_GROWTH = 0.05
"""A queue is growing if the wait for a first token rises by this many seconds in each second."""
MAX_MISMATCH = 0.2
"""How far the server's request counts and times may differ from ours, and still be taken for the same requests."""


class TimeSplit(NamedTuple):
    """The mean request's time, by phase. Network is what the client waited beyond the engine's own phases."""

    network_ms: float
    queue_ms: float
    prefill_ms: float
    decode_ms: float


def time_split(stage: StageResult) -> TimeSplit | None:
    """None unless the server's timings are complete, and are of this stage's requests alone."""
    server = stage.server
    if not (server and stage.e2e_ms and stage.valid) or server.incomplete or shared_with_others(stage):
        return None
    if server.queue_ms is None or server.prefill_ms is None or server.decode_ms is None:
        return None
    first_token_ms = stage.ttft_ms.mean if stage.ttft_ms else stage.e2e_ms.mean - server.decode_ms
    network_ms = max(0, first_token_ms - (server.queue_ms + server.prefill_ms))
    split = TimeSplit(network_ms, server.queue_ms, server.prefill_ms, server.decode_ms)
    total_ms = sum(split)
    return split if total_ms and abs(total_ms / stage.e2e_ms.mean - 1) <= MAX_MISMATCH else None


def _queue_cause(stage: StageResult) -> Iterator[str]:
    if not (stage.server and stage.server.kv_cache_usage):
        return
    peak = stage.server.kv_cache_usage.max
    if peak >= MIN_FULL_CACHE_USAGE:
        yield f"The server's KV cache is full ({peak:.0%} of its memory for tokens, at the peak)."
        return
    yield f"The server's KV cache (its memory for tokens) was at most {peak:.0%} full."
    if stage.server.running:
        yield f"The server ran at most {stage.server.running.max:,.0f} requests at once."


def _queue_cause_and_advice(stage: StageResult, flags: Flags) -> Iterator[str]:
    yield from _queue_cause(stage)
    cache = stage.server.kv_cache_usage if stage.server else None
    if cache and cache.max >= MIN_FULL_CACHE_USAGE:
        yield f"Add replicas, or give the KV cache more memory ({flags.kv_cache})."
    else:
        yield f"Add replicas, or raise the server's batch limits ({flags.batch_size}, {flags.batch_tokens})."


def _errors(stage: StageResult) -> Iterator[str]:
    requests = stage.requests
    load = describe_load(stage)
    if stage.errors and requests.failed:
        share = f"{requests.failed / requests.sent:.1%} of the requests" if requests.succeeded else "Every request"
        mostly = ", most of them" if stage.errors[0].count < requests.failed else ""
        yield f"{share} at {load} failed{mostly} with {stage.errors[0].kind}: {error_advice(stage)}."
    elif advice := error_advice(stage):
        yield f"Requests at {load} failed in the warm-up: {advice}."


def _prefill_advice(stage: StageResult) -> str:
    if stage.inputs:
        return "Use a faster GPU, or lower workload.batchSize or workload.promptTokens."
    if stage.images:
        return "Use a faster GPU, or send fewer or smaller images."
    return "Use a faster GPU or prefix caching, or lower workload.promptTokens."


def _slowest_phase(stage: StageResult, split: TimeSplit, flags: Flags, includes_decode: bool) -> str:
    """The phase that takes the largest share of the mean, and what shortens it."""
    phases = [
        (split.queue_ms, " ".join(["queueing.", *_queue_cause_and_advice(stage, flags)])),
        (split.prefill_ms, f"prefill (reading the prompt). {_prefill_advice(stage)}"),
        (split.network_ms, "spent outside the engine. Look at the network, any gateway and the API server's CPU."),
    ]
    if includes_decode:
        advice = "Use a faster GPU or more replicas, or lower workload.outputTokens."
        phases.append((split.decode_ms, f"decoding (generating the reply). {advice}"))
    longest_ms, text = max(phases)
    total_ms = sum(phase_ms for phase_ms, _ in phases) or 1
    return f"{longest_ms / total_ms:.0%} of the mean is {text}"


def _cause_of_miss(stage: StageResult, view: ObjectiveView, flags: Flags) -> list[str]:
    metric = LATENCIES[view.objective.metric]
    figures = next((part for part in stage.classes or [] if part.name == view.part), stage)
    latency = figures.latency(metric.key)
    median_meets = latency is not None and latency.p50 <= view.objective.max_ms
    median = f"The median is {number(latency.p50)} ms" if latency else "There is no median"
    if not metric.includes_prefill:
        if median_meets:
            advice = f"Add replicas, or lower {flags.batch_tokens} so that new prompts pause the streams less."
            return [f"{median}, so decoding is slow only at times.", advice]
        return [f"{median}, so decoding is slow throughout.", "Use a faster GPU, or add replicas for smaller batches."]
    if latency and metric.is_per_session and figures.wait_ms and latency.mean > 2 * figures.wait_ms.mean:
        paused = f"{1 - figures.wait_ms.mean / latency.mean:.0%} of a session's time is its pauses"
        return [f"{median}, and {paused}, which no server shortens.", "An objective on wait leaves them out."]
    if metric.needs_answer and latency and figures.ttft_ms and latency.mean > 2 * figures.ttft_ms.mean:
        return ["Most of the wait is reasoning.", "Limit it with the target's extraBody, such as reasoning_effort."]
    split = time_split(stage)
    if split and not median_meets:
        # A metric that needs no stream runs to the end of the reply.
        return [f"{median}.", _slowest_phase(stage, split, flags, includes_decode=not metric.needs_stream)]
    # The longest phase of the mean does not explain a few slow requests. A queue does, as it holds only some.
    if split and split.queue_ms > MIN_NOTABLE_MS:
        queueing = f"the slowest requests lose time in queueing ({number(split.queue_ms)} ms on average)"
        return [f"{median}, so {queueing}.", *_queue_cause_and_advice(stage, flags)]
    if median_meets:
        return [f"{median}, so only the slowest requests miss it.", "Add replicas if they wait behind others."]
    return [f"{median}, so most requests miss it.", "A stage of concurrency: 1 shows whether less load would help."]


def _misses(stage: StageResult, missed: list[ObjectiveView], flags: Flags) -> Iterator[str]:
    """For each metric, explains the objective that is missed by the largest factor."""

    def factor(view: ObjectiveView) -> float:
        return (view.objective.observed_ms or 0) / (view.objective.max_ms or 1)

    explained = set()
    for view in sorted(missed, key=factor, reverse=True):
        if view.objective.metric not in explained:
            explained.add(view.objective.metric)
            limit_ms = view.objective.max_ms
            miss = f"{view.name} at {describe_load(stage)} is {view.value} ms, over its {limit_ms:g} ms limit."
            yield " ".join([miss, *_cause_of_miss(stage, view, flags)])


def _waiting(stage: StageResult) -> Iterator[str]:
    split = time_split(stage)
    if not (split and stage.server):
        return
    if stage.ttft_ms:
        wait, wait_ms = f"TTFT at {describe_load(stage)}", sum(split) - split.decode_ms
    else:
        # Without a stream there is no first token, so the user waits for the whole reply.
        wait, wait_ms = f"E2E at {describe_load(stage)}", sum(split)
    notable_ms = max(MIN_DOMINANT_SHARE * wait_ms, MIN_NOTABLE_MS)
    if split.queue_ms > notable_ms:
        yield " ".join([f"{split.queue_ms / wait_ms:.0%} of {wait} is queueing.", *_queue_cause(stage)])
    # Network time is a difference of two means, which holds only if both are over the same requests.
    server_requests = stage.server.requests or 0
    if split.network_ms > notable_ms and abs(server_requests / stage.requests.sent - 1) <= MAX_MISMATCH:
        yield (
            f"{split.network_ms / wait_ms:.0%} of {wait} ({number(split.network_ms)} ms) is spent outside the"
            " engine: in the network, a gateway or the API server."
        )


def _computing(stage: StageResult) -> Iterator[str]:
    split = time_split(stage)
    if not split:
        return
    load = describe_load(stage)
    total_ms = sum(split)
    if split.prefill_ms > MIN_DOMINANT_SHARE * total_ms and stage.prompt_tokens:
        tokens = number(stage.prompt_tokens.mean)
        yield f"{split.prefill_ms / total_ms:.0%} of E2E at {load} is the prefill (reading) of {tokens} prompt tokens."
    if split.decode_ms > MIN_DOMINANT_DECODE_SHARE * total_ms and stage.output_tokens:
        tokens = number(stage.output_tokens.mean)
        share = split.decode_ms / total_ms
        yield f"{share:.0%} of E2E at {load} is the decoding (generating) of {tokens} output tokens."


def falls_behind(stage: StageResult) -> bool:
    """Whether the queue grew throughout a stage of steady rate."""
    offered = stage.client.offered_per_second
    finished = stage.requests_per_second
    moments = [moment for moment in stage.timeline or [] if moment.ttft_p50_ms is not None]
    is_steady_rate = not stage.load.concurrency and stage.load.ramp_to is None
    if not (is_steady_rate and offered and finished) or len(moments) < 2:
        return False
    first, last = moments[0], moments[-1]
    # A server that is still filling also finishes less than it gets, and its first tokens come a little later as its
    # batches grow. Only a queue makes the wait grow with the clock.
    added_wait_s = ((last.ttft_p50_ms or 0) - (first.ttft_p50_ms or 0)) / 1e3
    wait_growth = added_wait_s / (last.at_seconds - first.at_seconds)
    return wait_growth > MIN_WAIT_GROWTH and finished < 0.9 * offered and last.in_flight - first.in_flight >= 10


def _backlog(stage: StageResult) -> Iterator[str]:
    if stage.timeline and falls_behind(stage):
        yield (
            f"The server falls behind: it finished {number(stage.requests_per_second)} of the"
            f" {number(stage.client.offered_per_second)} requests/s offered. The requests in flight grew from"
            f" {stage.timeline[0].in_flight:,} to {stage.timeline[-1].in_flight:,}."
        )


def _stalls(stage: StageResult) -> Iterator[str]:
    gaps = stage.itl_ms
    if gaps and gaps.count >= 100 and gaps.p99 > max(MIN_STALL_FACTOR * gaps.p50, gaps.p50 + MIN_NOTABLE_MS):
        text = (
            f"Streams stall: 1 gap in 100 between tokens lasts {number(gaps.p99)} ms or more."
            f" The median gap is {number(gaps.p50)} ms."
        )
        if stage.server and stage.server.preemptions:
            text += f" The server preempted {stage.server.preemptions:,} times, which pauses a request to free memory."
        yield text


def _reasoning(stage: StageResult) -> Iterator[str]:
    if stage.ttfo_ms and stage.ttft_ms and stage.ttfo_ms.p50 > max(1.5 * stage.ttft_ms.p50, MIN_NOTABLE_MS):
        yield (
            f"Reasoning delays the answer: it starts after a median of {number(stage.ttfo_ms.p50)} ms."
            f" The first token comes after {number(stage.ttft_ms.p50)} ms."
        )


def _cache_hits(stage: StageResult) -> Iterator[str]:
    hit_rate = stage.observed_cache_hit_rate
    # The server's own rate also counts other clients' prompts, and those that it reads again after a preemption.
    server_rate_misleads = shared_with_others(stage) or (stage.server and stage.server.preemptions)
    is_of_our_prompts = stage.cache_hit_rate is not None or not server_rate_misleads
    if hit_rate and is_of_our_prompts and hit_rate >= MIN_NOTABLE_CACHE_HIT_RATE:
        yield f"{hit_rate:.0%} of prompt tokens came from the prefix cache, so the server did not read them again."


def _causes_of_failure(stage: StageResult, flags: Flags) -> list[str]:
    missed = [view for view in objective_views(stage) if view.state == "missed"]
    too_slow = [view for view in missed if view.value]
    errors = list(_errors(stage))
    misses = list(_misses(stage, too_slow, flags))
    errors_matter_most = len(too_slow) < len(missed) or stage.requests.too_many_failed(MIN_NOTABLE_ERROR_RATE)
    return errors + misses if errors_matter_most else misses + errors


def diagnose(stage: StageResult, setup: Setup | None = None) -> list[str]:
    """What failed the stage comes first. An invalid stage has no diagnosis, as its figures are not the server's."""
    if not stage.valid:
        return []
    has_failed = outcome(stage) == "failed"
    engine = engine_of(setup.server, setup.image) if setup else UNIDENTIFIED
    causes = _causes_of_failure(stage, engine.flags) if has_failed else []
    lines = [*causes, *_backlog(stage)]
    # Beside a failure, the usual shares of the time would point away from its cause.
    if not causes:
        lines += _waiting(stage)
    if not has_failed:
        lines += _computing(stage)
    return [*lines, *_stalls(stage), *_reasoning(stage), *_cache_hits(stage)]


def explain(target: TargetResult) -> list[str]:
    """A target's diagnosis in a few lines, each led by its stage's name."""
    stage = stage_to_diagnose(target)
    if not stage:
        return []
    name = f"{stage.name} (a short burst)" if target.is_burst(stage) else stage.name
    return [f"{name}: {line}" for line in diagnose(stage, target.setup)]
