"""What workers report: one compact record a request, in batches."""

import math
from array import array
from enum import IntEnum

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from latbench.plan.requests import Request
from latbench.protocol.counting import AT_ONCE_NS, TokenCount
from latbench.protocol.finish_reasons import AT_LIMIT
from latbench.protocol.reply import Reply

RECORD = np.dtype(
    [
        ("start_s", "f8"),  # from the start of the stage group
        *[(name, "f4") for name in ("lag_ms", "took_ms", "connect_ms", "ttft_ms", "ttfo_ms", "tpot_ms", "e2e_ms")],
        *[(f"{name}_uncertainty_ms", "f4") for name in ("ttft", "ttfo", "e2e")],
        *[(name, "i4") for name in ("prompt_tokens", "output_tokens", "cached_tokens", "events", "untimed_gaps")],
        *[(name, "i4") for name in ("planned_prompt_tokens", "planned_output_tokens", "reusable_tokens", "group")],
        *[(name, "i4") for name in ("hidden_tokens", "timed_tokens")],
        *[(name, "u1") for name in ("period", "kind", "turn", "mismatch", "ending")],
        *[(name, "?") for name in ("ok", "cut_off", "sampled", "counted", "forced_length", "had_empty_events")],
        *[(name, "?") for name in ("reasoned", "inline_thinking", "unopened_thinking")],
    ]
)
"""A time that a request lacks is NaN. cached_tokens and group are -1 where there is none.
output_tokens are the billed ones, and timed_tokens are those that TPOT is divided by."""
Records = NDArray[np.void]
GAP_STEP = math.log(1.001)
"""Gaps between token events are counted in buckets 0.1% wide, from 1 ns up."""
ITL_SAMPLE = 16
"""One stream in so many is always read promptly, so that ITL can be told when the others are not."""
SLICE_S = 0.01
"""Token arrivals are counted in slices this long."""


class Ending(IntEnum):
    OTHER = 0
    AT_LIMIT = 1
    STOP_AFTER_SENTENCE = 2
    STOP_IN_SENTENCE = 3


class WorkerHealth(Struct):
    """A worker's check of itself during one period."""

    seconds: float = 0
    cpu_s: float = 0
    starved_s: float = 0
    throttled_s: float = 0
    longest_stall_s: float = 0
    clock_step_s: float = 0
    merged_reads: int = 0
    unstamped_reads: int = 0
    round_trip_us: int | None = None


class Gaps(Struct):
    period: int
    kind: int
    turn: int
    sampled: bool
    buckets: bytes
    counts: bytes


class Batch(Struct):
    records: bytes = b""
    gaps: list[Gaps] = []
    first_slice: int = 0
    tokens: bytes = b""
    """How many tokens arrived in each slice from first_slice on, as float64."""
    token_times: bytes = b""
    """If asked for: the milliseconds from each record's start_s to each of its token events, as float32."""
    errors: list[tuple[int, str, int, str]] = []
    """Period, kind, count and an example."""
    labels: list[tuple[str, str]] = []
    """For each record, if asked for: the reply's id and the kind of error."""
    health: dict[int, WorkerHealth] = field(default_factory=dict)
    in_flight: int = 0
    stuck: int = 0
    behind_s: float = 0
    open_age_s: float = 0
    """How long the requests in flight have been open, at their 90th percentile."""
    settled: int = 0
    """How many periods have all their requests reported."""


class SentRequest(Struct, gc=False, eq=False):
    """A request that has been sent."""

    request: Request
    reply: Reply
    period: int
    start_s: float
    lag_s: float
    took_s: float = 0


def _ending(reply: Reply) -> Ending:
    if reply.finish_reason in AT_LIMIT:
        return Ending.AT_LIMIT
    if reply.finish_reason == "stop":
        return Ending.STOP_AFTER_SENTENCE if reply.content.ends_a_sentence else Ending.STOP_IN_SENTENCE
    return Ending.OTHER


def _tpot_ms(reply: Reply, count: TokenCount) -> float:
    decoding_ns = reply.times[-1] - reply.times[count.first_timed] if count.timed else 0
    # Tokens that all came at once say nothing of the speed at which they were made.
    return decoding_ns / count.timed / 1e6 if decoding_ns > AT_ONCE_NS * count.timed else math.nan


def _record(sent_request: SentRequest, count: TokenCount) -> tuple[float, ...]:
    request, reply, usage = sent_request.request, sent_request.reply, sent_request.reply.usage
    ok = reply.error is None
    streamed = ok and bool(request.fields["stream"])
    cached_tokens = usage.cached_tokens if usage else None
    return (
        sent_request.start_s,
        sent_request.lag_s * 1e3,
        sent_request.took_s * 1e3,
        reply.connect_ns / 1e6 or math.nan,
        (reply.times[0] - reply.start_ns) / 1e6 if streamed else math.nan,
        (reply.answer_ns - reply.start_ns) / 1e6 if streamed and reply.answer_ns else math.nan,
        _tpot_ms(reply, count) if streamed else math.nan,
        (reply.times[-1] - reply.start_ns) / 1e6 if ok else math.nan,
        (reply.setup_uncertainty_ns + reply.first_uncertainty_ns) / 1e6,
        (reply.setup_uncertainty_ns + reply.answer_uncertainty_ns) / 1e6,
        (reply.setup_uncertainty_ns + reply.last_uncertainty_ns) / 1e6,
        (usage.prompt_tokens if usage else None) or 0,
        count.billed,
        -1 if cached_tokens is None else cached_tokens,
        len(reply.times),
        len(reply.untimed_gaps),
        request.prompt_tokens,
        0 if request.ends_by_itself else request.output_tokens,
        request.reusable_tokens,
        request.group,
        count.hidden,
        count.timed,
        sent_request.period,
        request.kind,
        request.turn,
        count.mismatch if streamed else 0,
        _ending(reply),
        ok,
        reply.error is not None and reply.error[0] == "CutOff",
        reply.sampled,
        bool(usage and (usage.completion_tokens or count.hidden)),
        bool(request.fields.get("ignore_eos")) and request.fields.keys().isdisjoint(("stop", "stop_token_ids")),
        reply.empty_events > 0,
        reply.content.reasoned,
        reply.content.inline_thinking,
        reply.content.unopened_thinking,
    )


def _gaps(key: tuple[int, int, int, bool], replies: list[tuple[Reply, TokenCount]]) -> Gaps:
    times, left_out = array("q"), array("q")
    for reply, count in replies:
        if reply.untimed_gaps:
            left_out.frombytes((np.asarray(reply.untimed_gaps) + len(times)).tobytes())
        left_out.extend(range(len(times), len(times) + min(count.first_timed + 1, len(reply.times))))
        times += reply.times
    gaps_ns = np.delete(np.diff(times, prepend=0), left_out)  # each event's gap from the one before
    counts = np.bincount(np.rint(np.log(np.maximum(gaps_ns, 1)) / GAP_STEP).astype(np.intp))
    buckets = np.flatnonzero(counts)
    return Gaps(*key, buckets.astype("u2").tobytes(), counts[buckets].astype("u4").tobytes())


def _arrivals(sent_requests: list[SentRequest], records: Records) -> tuple[int, bytes]:
    """A batch's first_slice and tokens."""
    times, events = (
        np.frombuffer(b"".join(sent_request.reply.times for sent_request in sent_requests), np.int64),
        records["events"],
    )
    if not len(times):
        return 0, b""
    since_s = (times - np.repeat([sent_request.reply.start_ns for sent_request in sent_requests], events)) / 1e9
    # The clip matters only after a clock step.
    at_s = np.repeat(records["start_s"], events) + since_s.clip(
        0, max(sent_request.took_s for sent_request in sent_requests) + 1
    )
    slices = (at_s / SLICE_S).astype(np.intp)
    weights = np.repeat(records["output_tokens"] / np.maximum(events, 1), events)
    return (first := int(slices.min())), np.bincount(slices - first, weights).tobytes()


def pack_token_times(sent_requests: list[SentRequest], origin_ns: int) -> bytes:
    """A batch's `token_times`. `origin_ns` is the Unix time from which start_s counts.

    Using one origin for all requests keeps tokens that arrived together at the same time.
    """
    offsets_ms = [
        (np.asarray(sent.reply.times, np.int64) - origin_ns) / 1e6 - sent.start_s * 1e3 for sent in sent_requests
    ]
    return b"".join(offsets.astype(np.float32).tobytes() for offsets in offsets_ms)


def pack(sent_requests: list[SentRequest], keep_ids: bool = False) -> Batch:
    """Reduces ended requests to their records, their pooled gaps and their tokens' arrival times."""
    if not sent_requests:
        return Batch()
    groups: dict[tuple[int, int, int, bool], list[tuple[Reply, TokenCount]]] = {}
    errors: dict[tuple[int, str], list[str]] = {}
    rows = []
    for sent_request in sent_requests:
        reply, count = sent_request.reply, sent_request.reply.count()
        rows.append(_record(sent_request, count))
        if reply.error:
            errors.setdefault((sent_request.period, reply.error[0]), []).append(reply.error[1])
        elif len(reply.times) > 1:
            key = sent_request.period, sent_request.request.kind, sent_request.request.turn, reply.sampled
            groups.setdefault(key, []).append((reply, count))
    records = np.array(rows, RECORD)
    return Batch(
        records.tobytes(),
        [_gaps(key, replies) for key, replies in groups.items()],
        *_arrivals(sent_requests, records),
        errors=[(*key, len(examples), examples[0]) for key, examples in errors.items()],
        labels=[
            (sent_request.reply.id or "", (sent_request.reply.error or [""])[0])
            for sent_request in sent_requests
            if keep_ids
        ],
    )
