"""Says in sentences what a stage's figures show. A rule that lacks its figures, or finds them at odds, says nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from latbench.judging.headline import telling_stage
from latbench.metrics.findings import shared_with_others
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult
from latbench.result.words import describe_load, number

MOST = 0.5
NEARLY_ALL = 0.75
FULL_CACHE = 0.95
NOTABLE_CACHE_HITS = 0.2
NOTICEABLE_MS = 20
STALL_GAPS = 5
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


def _time(stage: StageResult) -> Iterator[str]:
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
    if split.prefill_ms > MOST * e2e_ms and stage.prompt_tokens:
        tokens = number(stage.prompt_tokens.mean)
        yield f"{split.prefill_ms / e2e_ms:.0%} of E2E {at} is the prefill of {tokens} prompt tokens."
    if split.decode_ms > NEARLY_ALL * e2e_ms and stage.output_tokens:
        tokens = number(stage.output_tokens.mean)
        yield f"{split.decode_ms / e2e_ms:.0%} of E2E {at} is the decoding of {tokens} output tokens."


def _backlog(stage: StageResult) -> Iterator[str]:
    moments, offered, done = stage.timeline or [], stage.client.offered_per_second, stage.requests_per_second
    if stage.load.concurrency or stage.load.ramp_to is not None or len(moments) < 2 or not offered or not done:
        return
    first, last = moments[0], moments[-1]
    # A server that is still filling also finishes less than it gets, but its first tokens come no later.
    slowing = (last.ttft_p50_ms or 0) > 1.5 * (first.ttft_p50_ms or float("inf"))
    if slowing and done < 0.9 * offered and last.in_flight - first.in_flight >= 10:
        yield (
            f"The server falls behind: it finished {number(done)} of the {number(offered)} requests/s offered, and"
            f" those in flight grew from {first.in_flight:,} to {last.in_flight:,}."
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
    """Shares are of the mean. An invalid stage has no diagnosis, as its figures describe the instrument."""
    return [*_backlog(stage), *_time(stage), *_tokens(stage)] if stage.valid else []


def explain(target: TargetResult) -> list[str]:
    """A target's diagnosis in a few lines, each led by its stage's name."""
    stage = telling_stage(target)
    return [f"{stage.name}: {sentence}" for sentence in diagnose(stage)] if stage else []
