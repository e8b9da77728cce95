"""Says in sentences what a stage's figures show. A rule that lacks its figures, or finds them at odds, says nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from latbench.result.formatting import ObjectiveView, describe_load, number, objective_views, outcome
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult
from latbench.server_metrics.findings import shared_with_others
from latbench.verdict.error_advice import error_cure
from latbench.verdict.headline import stage_to_diagnose

MOST = 0.5
NEARLY_ALL = 0.75
FULL_CACHE = 0.95
NOTABLE_CACHE_HITS = 0.2
NOTABLE_ERROR_SHARE = 0.01
NOTICEABLE_MS = 20
STALL_GAPS = 5
MIN_WAIT_GROWTH = 0.05
"""Seconds of further wait for a first token, per second, from which a queue counts as growing."""
MISMATCH = 0.2
"""How far the server's requests and times may exceed ours and still be taken for the same ones."""


class Split(NamedTuple):
    """The mean request's time. Network is what the client waited beyond the engine's own phases."""

    network_ms: float
    queue_ms: float
    prefill_ms: float
    decode_ms: float


def split_time(stage: StageResult) -> Split | None:
    server = stage.server
    if not (server and stage.e2e_ms and stage.valid) or server.incomplete or shared_with_others(stage):
        return None
    if server.queue_ms is None or server.prefill_ms is None or server.decode_ms is None:
        return None
    before_ms = server.queue_ms + server.prefill_ms
    waited_ms = stage.ttft_ms.mean if stage.ttft_ms else stage.e2e_ms.mean - server.decode_ms
    split = Split(max(0, waited_ms - before_ms), server.queue_ms, server.prefill_ms, server.decode_ms)
    return split if sum(split) and abs(sum(split) / stage.e2e_ms.mean - 1) <= MISMATCH else None


def _queue_cause(stage: StageResult) -> str:
    if not (stage.server and (cache := stage.server.kv_cache_usage)):
        return ""
    if cache.max >= FULL_CACHE:
        return f", and the KV cache is full ({cache.max:.0%} at its peak)"
    running = f" and running requests at {stage.server.running.max:,.0f}" if stage.server.running else ""
    return f", while the KV cache peaks at {cache.max:.0%}{running}"


def _errors(stage: StageResult) -> Iterator[str]:
    requests, at = stage.requests, f"at {describe_load(stage)}"
    if stage.errors and requests.failed:
        share = f"{requests.failed / requests.sent:.1%} of the requests" if requests.succeeded else "Every request"
        mostly = ", most of them" if stage.errors[0].count < requests.failed else ""
        yield f"{share} {at} failed{mostly} with {stage.errors[0].kind}: {error_cure(stage)}."
    elif cure := error_cure(stage):
        yield f"Requests {at} failed in the warm-up: {cure}."


def _queue_cure(stage: StageResult) -> str:
    cache = stage.server.kv_cache_usage if stage.server else None
    if cache and cache.max >= FULL_CACHE:
        return "add replicas, or give the KV cache more memory (--gpu-memory-utilization, --kv-cache-dtype fp8)"
    return "add replicas, or raise the server's batch limits (--max-num-seqs, --max-num-batched-tokens)"


def _slow_phase(stage: StageResult, split: Split, whole_reply: bool) -> str:
    """The phase that takes the largest share of the wait, and what shortens it."""
    phases = [
        (split.queue_ms, f"queueing{_queue_cause(stage)}; {_queue_cure(stage)}"),
        (split.prefill_ms, "prefill; use a faster GPU or prefix caching, or lower workload.promptTokens"),
        (split.network_ms, "spent outside the engine; look at the network, any gateway and the API server's CPU"),
    ]
    if whole_reply:
        phases.append((split.decode_ms, "decoding; use a faster GPU or more replicas, or lower workload.outputTokens"))
    longest_ms, words = max(phases)
    return f"{longest_ms / (sum(ms for ms, _ in phases) or 1):.0%} of the mean is {words}"


def _miss_cause(stage: StageResult, view: ObjectiveView) -> str:
    metric, limit_ms = view.goal.metric, view.goal.max_ms
    figures = next((part for part in stage.classes or [] if part.name == view.part), stage)
    latency, first_token = figures.latency(metric), figures.ttft_ms
    median_meets = latency is not None and latency.p50 <= limit_ms
    median = f"the median is {number(latency.p50)} ms" if latency else "there is no median"
    if metric in ("tpot", "itl"):
        if median_meets:
            cure = "add replicas, or lower --max-num-batched-tokens so that prefills pause streams less"
            return f"{median}, so decoding is slow only at times; {cure}"
        return f"{median}, so decoding is slow throughout; use a faster GPU, or smaller batches through more replicas"
    if metric == "ttfo" and latency and first_token and latency.mean > 2 * first_token.mean:
        return "most of the wait is reasoning; limit it with the target's extraBody, such as reasoning_effort"
    split = split_time(stage)
    if split and not median_meets:
        return f"{median}, and {_slow_phase(stage, split, whole_reply=metric == 'e2e')}"
    # The largest phase of the mean is not what sets the slowest few apart. A queue is, as it holds only some requests.
    if split and split.queue_ms > NOTICEABLE_MS:
        queueing = f"queueing ({number(split.queue_ms)} ms on average){_queue_cause(stage)}"
        return f"{median}, and the slowest requests lose time in {queueing}; {_queue_cure(stage)}"
    if median_meets:
        return f"{median}, so only the slowest requests miss it; add replicas if they wait behind others"
    return f"{median}, so most requests miss it; a stage of concurrency: 1 shows whether less load would help"


def _misses(stage: StageResult, missed: list[ObjectiveView]) -> Iterator[str]:
    """One sentence for each metric, about the objective that it misses by most."""
    explained = set()
    for view in sorted(missed, key=lambda view: -(view.goal.observed_ms or 0) / (view.goal.max_ms or 1)):
        if view.goal.metric not in explained:
            explained.add(view.goal.metric)
            miss = f"{view.name} at {describe_load(stage)} is {view.value} ms, over its {view.goal.max_ms:g} ms"
            yield f"{miss}: {_miss_cause(stage, view)}."


def _waiting(stage: StageResult) -> Iterator[str]:
    if not (split := split_time(stage)):
        return
    at, e2e_ms = f"at {describe_load(stage)}", sum(split)
    # Without a stream there is no first token, so the whole reply is what was waited for.
    wait, wait_ms = ("TTFT", e2e_ms - split.decode_ms) if stage.ttft_ms else ("E2E", e2e_ms)
    if split.queue_ms > max(MOST * wait_ms, NOTICEABLE_MS):
        yield f"{split.queue_ms / wait_ms:.0%} of {wait} {at} is queueing{_queue_cause(stage)}."
    # A difference of two means holds only where both are over the same requests.
    counted = stage.server.requests or 0 if stage.server else 0
    if split.network_ms > max(MOST * wait_ms, NOTICEABLE_MS) and abs(counted / stage.requests.sent - 1) <= MISMATCH:
        yield (
            f"{split.network_ms / wait_ms:.0%} of {wait} {at} ({number(split.network_ms)} ms) is spent outside the"
            " engine: in the network, a gateway or the API server."
        )


def _computing(stage: StageResult) -> Iterator[str]:
    if not (split := split_time(stage)):
        return
    at, e2e_ms = f"at {describe_load(stage)}", sum(split)
    if split.prefill_ms > MOST * e2e_ms and stage.prompt_tokens:
        tokens = number(stage.prompt_tokens.mean)
        yield f"{split.prefill_ms / e2e_ms:.0%} of E2E {at} is the prefill of {tokens} prompt tokens."
    if split.decode_ms > NEARLY_ALL * e2e_ms and stage.output_tokens:
        tokens = number(stage.output_tokens.mean)
        yield f"{split.decode_ms / e2e_ms:.0%} of E2E {at} is the decoding of {tokens} output tokens."


def falls_behind(stage: StageResult) -> bool:
    """Whether the queue grew throughout a stage of steady rate."""
    moments, offered, done = stage.timeline or [], stage.client.offered_per_second, stage.requests_per_second
    timed = [moment for moment in moments if moment.ttft_p50_ms is not None]
    if stage.load.concurrency or stage.load.ramp_to is not None or len(timed) < 2 or not offered or not done:
        return False
    first, last = timed[0], timed[-1]
    # A server that is still filling also finishes less than it gets, and its first tokens come a little later as its
    # batches grow. Only a queue makes the wait grow with the clock.
    wait_growth = ((last.ttft_p50_ms or 0) - (first.ttft_p50_ms or 0)) / 1e3 / (last.at_seconds - first.at_seconds)
    return wait_growth > MIN_WAIT_GROWTH and done < 0.9 * offered and last.in_flight - first.in_flight >= 10


def _backlog(stage: StageResult) -> Iterator[str]:
    if stage.timeline and falls_behind(stage):
        yield (
            f"The server falls behind: it finished {number(stage.requests_per_second)} of the"
            f" {number(stage.client.offered_per_second)} requests/s offered, and those in flight grew from"
            f" {stage.timeline[0].in_flight:,} to {stage.timeline[-1].in_flight:,}."
        )


def _tokens(stage: StageResult) -> Iterator[str]:
    server, gaps = stage.server, stage.itl_ms
    if gaps and gaps.count >= 100 and gaps.p99 > max(STALL_GAPS * gaps.p50, gaps.p50 + NOTICEABLE_MS):
        preempted = f", and the server preempted {server.preemptions:,} times" if server and server.preemptions else ""
        yield (
            f"Streams stall: 1 gap in 100 between tokens lasts {number(gaps.p99)} ms or more, against a usual"
            f" {number(gaps.p50)} ms{preempted}."
        )
    if stage.ttfo_ms and stage.ttft_ms and stage.ttfo_ms.p50 > max(1.5 * stage.ttft_ms.p50, NOTICEABLE_MS):
        yield (
            f"Reasoning delays the answer: it starts after a median of {number(stage.ttfo_ms.p50)} ms, and the first"
            f" token comes after {number(stage.ttft_ms.p50)} ms."
        )
    hits = stage.observed_cache_hit_rate
    # The server's own rate also counts others' prompts, and a preempted request's second reading.
    ours = stage.cache_hit_rate is not None or not (shared_with_others(stage) or (server and server.preemptions))
    if hits and ours and hits >= NOTABLE_CACHE_HITS:
        yield f"{hits:.0%} of prompt tokens came from the prefix cache, and needed no prefill."


def diagnose(stage: StageResult) -> list[str]:
    """What failed the stage comes first. An invalid stage has no diagnosis, as its figures describe the instrument."""
    if not stage.valid:
        return []
    if outcome(stage) != "failed":
        return [*_backlog(stage), *_waiting(stage), *_computing(stage), *_tokens(stage)]
    missed = [view for view in objective_views(stage) if view.state == "missed"]
    too_slow = [view for view in missed if view.value]
    errors, misses = list(_errors(stage)), list(_misses(stage, too_slow))
    errors_first = len(too_slow) < len(missed) or stage.requests.too_many_failed(NOTABLE_ERROR_SHARE)
    causes = errors + misses if errors_first else misses + errors
    # The shares of prefill and decoding would point away from the cause.
    return [*causes, *_backlog(stage), *([] if causes else _waiting(stage)), *_tokens(stage)]


def explain(target: TargetResult) -> list[str]:
    """A target's diagnosis in a few lines, each led by its stage's name."""
    stage = stage_to_diagnose(target)
    return [f"{stage.name}: {sentence}" for sentence in diagnose(stage)] if stage else []
