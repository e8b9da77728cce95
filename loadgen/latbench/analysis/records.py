"""What workers report to the coordinator: one compact record for each request, packed into batches."""

import math
from array import array
from collections import defaultdict
from collections.abc import Collection
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from latbench.analysis.turn_groups import pooled_turn
from latbench.latency import LATENCIES, PER_REQUEST_METRICS
from latbench.plan.requests import Request
from latbench.protocol.counting import AT_ONCE_NS, TokenCount
from latbench.protocol.events import FINISHED_AT_LIMIT
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind

TIMED_FROM_START = tuple(metric for metric in PER_REQUEST_METRICS if LATENCIES[metric].includes_prefill)
"""The latencies that have a column of their own for their uncertainty."""
CLOSED_BY_LATBENCH = (ErrorKind.CUT_OFF, ErrorKind.GAVE_UP)
"""The kinds of error that are no failure."""

RECORD = np.dtype(
    [
        # Times. One that a request lacks is NaN.
        ("start_s", "f8"),  # from the start of the stage group
        ("lag_ms", "f4"),
        ("took_ms", "f4"),
        ("connect_ms", "f4"),
        *[(LATENCIES[metric].column, "f4") for metric in PER_REQUEST_METRICS],
        *[(f"{metric}_uncertainty_ms", "f4") for metric in TIMED_FROM_START],
        # What the request was
        ("period", "u1"),
        (("class_index", "kind"), "u1"),
        ("turn", "u2"),
        ("ends_session", "?"),  # the last of its conversation to end
        ("impatient", "?"),  # its client would have given up, whether or not it came to that
        ("prefix_group", "i4"),  # -1 with no shared prefix
        ("planned_prompt_tokens", "i4"),
        ("planned_output_tokens", "i4"),
        ("reusable_tokens", "i4"),
        ("inputs", "u2"),
        ("images", "u1"),
        ("forced_length", "?"),  # sent with ignore_eos and no stop sequence
        ("sampled", "?"),  # see ITL_SAMPLE
        # What the reply held
        ("prompt_tokens", "i4"),
        ("output_tokens", "i4"),  # as billed
        ("cached_tokens", "i4"),  # -1 if the server does not say
        ("hidden_tokens", "i4"),
        ("timed_tokens", "i4"),  # those that TPOT is divided by
        ("events", "i4"),
        ("untimed_gaps", "i4"),
        ("mismatch", "u1"),
        ("ending", "u1"),
        ("ok", "?"),
        ("cut_off", "?"),  # closed by latbench, also where the client gave up
        ("gave_up", "?"),
        ("counted", "?"),  # whether the server counted the output tokens
        ("had_empty_events", "?"),
        ("reasoned", "?"),
        ("inline_thinking", "?"),
        ("unopened_thinking", "?"),
    ]
)
Records = NDArray[np.void]
GAP_STEP = math.log(1.001)
"""Gaps between token events are counted in buckets 0.1% wide, from 1 ns up."""
ITL_SAMPLE = 16
"""One stream in so many is always read promptly, so that ITL can be told when the others are not."""
SLICE_S = 0.01
"""Token arrivals are counted in slices this long."""


class Ending(IntEnum):
    """How a reply ended."""

    OTHER = 0
    AT_LIMIT = 1
    STOP_AFTER_SENTENCE = 2
    STOP_IN_SENTENCE = 3


class WorkerHealth(Struct):
    """How much CPU a worker had in one period, and whether it read on time."""

    seconds: float = 0
    cpu_s: float = 0
    starved_s: float = 0
    throttled_s: float = 0
    longest_stall_s: float = 0
    clock_step_s: float = 0
    merged_reads: int = 0
    unstamped_reads: int = 0
    round_trip_us: int | None = None


class GapKey(NamedTuple):
    """Which streams a histogram of gaps is of."""

    period: int
    class_index: int
    turn: int
    sampled: bool


class Gaps(Struct):
    """A histogram of the gaps between token events: its used buckets as uint16, and their counts as uint32."""

    key: GapKey
    buckets: bytes
    counts: bytes


class Batch(Struct):
    """One report of a worker: the requests that have ended since its last, and its present state."""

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
    """How many requests have been queued for longer than load.abortWhen.queueTime."""
    behind_s: float = 0
    """How long the next request has been due."""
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
    """How late it left."""
    took_s: float = 0


def open_age_s(in_flight: Collection[SentRequest], now_s: float) -> float:
    """The 90th percentile of how long the requests, which are in the order sent, have been open."""
    sent = next(islice(in_flight, len(in_flight) // 10, None), None)
    return now_s - sent.start_s if sent else 0


def _ending(reply: Reply) -> Ending:
    if reply.finish_reason in FINISHED_AT_LIMIT:
        return Ending.AT_LIMIT
    if reply.finish_reason == "stop":
        return Ending.STOP_AFTER_SENTENCE if reply.content.ends_a_sentence else Ending.STOP_IN_SENTENCE
    return Ending.OTHER


def _tpot_ms(reply: Reply, count: TokenCount) -> float:
    decoding_ns = reply.times[-1] - reply.times[count.first_timed] if count.timed else 0
    # Tokens that all came at once say nothing of the speed at which they were made.
    return decoding_ns / count.timed / 1e6 if decoding_ns > AT_ONCE_NS * count.timed else math.nan


def _record(sent: SentRequest, count: TokenCount) -> tuple[float, ...]:
    """The values of RECORD's columns, in their order."""
    request, reply, usage = sent.request, sent.reply, sent.reply.usage
    ok = reply.error is None
    streamed = ok and bool(request.fields.get("stream"))
    cached_tokens = usage.cached_tokens if usage else None
    session = request.session if request.ends_session else None
    session_s, wait_s = session.times_s() if session else (math.nan, math.nan)
    session_uncertainty_ms = session.uncertainty_ns / 1e6 if session else 0
    return (
        sent.start_s,
        sent.lag_s * 1e3,
        sent.took_s * 1e3,
        reply.connect_ns / 1e6 or math.nan,
        (reply.times[0] - reply.start_ns) / 1e6 if streamed else math.nan,
        (reply.answer_ns - reply.start_ns) / 1e6 if streamed and reply.answer_ns else math.nan,
        _tpot_ms(reply, count) if streamed else math.nan,
        (reply.times[-1] - reply.start_ns) / 1e6 if ok else math.nan,
        session_s * 1e3,
        wait_s * 1e3,
        (reply.setup_uncertainty_ns + reply.first_uncertainty_ns) / 1e6,
        (reply.setup_uncertainty_ns + reply.answer_uncertainty_ns) / 1e6,
        (reply.setup_uncertainty_ns + reply.last_uncertainty_ns) / 1e6,
        session_uncertainty_ms,
        session_uncertainty_ms,
        # What the request was
        sent.period,
        request.class_index,
        request.turn,
        request.ends_session,
        request.give_up_s > 0,
        request.prefix_group,
        request.prompt_tokens,
        0 if request.ends_by_itself else request.output_tokens,
        request.reusable_tokens,
        request.inputs,
        request.images,
        bool(request.fields.get("ignore_eos")) and request.fields.keys().isdisjoint(("stop", "stop_token_ids")),
        reply.sampled,
        # What the reply held
        (usage.prompt_tokens or 0) if usage else 0,
        count.billed,
        -1 if cached_tokens is None else cached_tokens,
        count.hidden,
        count.timed,
        len(reply.times),
        len(reply.untimed_gaps),
        count.mismatch if streamed else 0,
        _ending(reply),
        ok,
        reply.error_kind in CLOSED_BY_LATBENCH,
        reply.error_kind == ErrorKind.GAVE_UP,
        bool(usage and (usage.completion_tokens or count.hidden or request.inputs)),
        reply.empty_events > 0,
        reply.content.reasoned,
        reply.content.inline_thinking,
        reply.content.unopened_thinking,
    )


def _gap_histogram(key: GapKey, replies: list[tuple[Reply, TokenCount]]) -> Gaps:
    """All replies' times are joined, so that numpy finds the gaps in one pass."""
    times, left_out = array("q"), array("q")
    for reply, count in replies:
        offset = len(times)
        if reply.untimed_gaps:
            left_out.frombytes((np.asarray(reply.untimed_gaps) + offset).tobytes())
        # An event has no gap of its own up to and including the first one that is timed.
        left_out.extend(range(offset, offset + min(count.first_timed + 1, len(reply.times))))
        times += reply.times
    gaps_ns = np.delete(np.diff(times, prepend=0), left_out)  # each event's gap from the one before
    counts = np.bincount(np.rint(np.log(np.maximum(gaps_ns, 1)) / GAP_STEP).astype(np.intp))
    buckets = np.flatnonzero(counts)
    return Gaps(key, buckets.astype("u2").tobytes(), counts[buckets].astype("u4").tobytes())


def _tokens_by_slice(sent_requests: list[SentRequest], records: Records) -> tuple[int, bytes]:
    """A batch's `first_slice` and `tokens`."""
    times_ns = np.frombuffer(b"".join(sent.reply.times for sent in sent_requests), np.int64)
    if not len(times_ns):
        return 0, b""
    events = records["events"]
    starts_ns = np.repeat([sent.reply.start_ns for sent in sent_requests], events)
    # The clip matters only after a clock step.
    max_since_start_s = max(sent.took_s for sent in sent_requests) + 1
    since_start_s = ((times_ns - starts_ns) / 1e9).clip(0, max_since_start_s)
    slices = ((np.repeat(records["start_s"], events) + since_start_s) / SLICE_S).astype(np.intp)
    tokens_per_event = np.repeat(records["output_tokens"] / np.maximum(events, 1), events)
    first_slice = int(slices.min())
    return first_slice, np.bincount(slices - first_slice, tokens_per_event).tobytes()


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
    streams: dict[GapKey, list[tuple[Reply, TokenCount]]] = defaultdict(list)
    error_messages: dict[tuple[int, str], list[str]] = defaultdict(list)
    rows, labels = [], []
    for sent in sent_requests:
        reply, count = sent.reply, sent.reply.count()
        rows.append(_record(sent, count))
        error_kind = ""
        if reply.error:
            error_kind, message = reply.error
            error_messages[sent.period, error_kind].append(message)
        elif len(reply.times) > 1:
            key = GapKey(sent.period, sent.request.class_index, pooled_turn(sent.request.turn), reply.sampled)
            streams[key].append((reply, count))
        if keep_ids:
            labels.append((reply.id or "", error_kind))
    records = np.array(rows, RECORD)
    first_slice, tokens = _tokens_by_slice(sent_requests, records)
    return Batch(
        records=records.tobytes(),
        gaps=[_gap_histogram(key, replies) for key, replies in streams.items()],
        first_slice=first_slice,
        tokens=tokens,
        errors=[(period, kind, len(messages), messages[0]) for (period, kind), messages in error_messages.items()],
        labels=labels,
    )
