"""Statistics that tell whether a server's queue is growing, and how precisely its steady state has been measured."""

import math

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.figures import latencies_ms
from latbench.analysis.records import Records
from latbench.plan.commands import Period

MIN_BACKLOG_GROWTH = 0.02
"""A wait that grows by this many seconds each second is that of a server that falls behind."""
MAX_SAMPLING_ERROR = 0.03
"""A default stage's median TPOT and throughput are this close to an endless stage's, or it states its error."""
_EDGE_PARTS = 6
"""Growth is measured between the first and the last of this many equal parts of the requests."""
_MIN_EDGE_REQUESTS = 3
_STEPS_TO_FIRST_TOKEN = 4
_MIN_BATCHES = 8
_NEGLIGIBLE_SPREAD = 0.005
_STANDARD_DEVIATIONS_P10_TO_P90 = 2.56


def successes_in_order(records: Records) -> Records:
    """The requests that succeeded, in the order sent."""
    succeeded = records[records["ok"]]
    return np.take(succeeded, np.argsort(succeeded["start_s"]))


def time_per_token_ms(records: Records) -> NDArray[np.float64]:
    """Each reply's time per token: its TPOT, or where it has none, its whole time over its tokens."""
    tpot_ms = latencies_ms(records, "tpot")
    return np.where(np.isnan(tpot_ms), records["took_ms"] / np.maximum(records["output_tokens"], 1), tpot_ms)


def conversation_s(period: Period, reply_s: float) -> float:
    """How long a long conversation takes. Without conversations, that is one reply."""
    return max(each.long_turns * reply_s + (each.long_turns - 1) * each.think_s for each in period.templates)


def _waits_s(records: Records) -> NDArray[np.float64]:
    """The time to the first token, or to the whole reply where it is not streamed.

    A first token takes a few of the server's steps with no queue at all, and steps lengthen as the server fills.
    """
    steps_ms = _STEPS_TO_FIRST_TOKEN * np.nan_to_num(latencies_ms(records, "tpot"))
    waits_ms = np.where(np.isnan(records["ttft_ms"]), records["took_ms"], records["ttft_ms"] - steps_ms)
    return np.asarray(waits_ms.clip(min=0) / 1e3)


def backlog_growth(records: Records) -> float:
    """The seconds that the wait gains each second, over records in the order sent.

    It compares the shortest waits at either end. Bursts lengthen some waits, and only a backlog lengthens them all.
    """
    edge = max(_MIN_EDGE_REQUESTS, len(records) // _EDGE_PARTS)
    if len(records) < 2 * edge:
        return 0
    early, late = records[:edge], records[-edge:]
    span_s = float(late["start_s"][0] - early["start_s"][0])
    return float(_waits_s(late).min() - _waits_s(early).min()) / span_s if span_s > 0 else 0


def falls_behind(records: Records) -> bool:
    """Whether a backlog grew, and was not just that of a late burst: it must have lasted through the later half."""
    if backlog_growth(records) <= MIN_BACKLOG_GROWTH:
        return False
    waits_s, half = _waits_s(records), len(records) // 2
    first_half_s = float(records["start_s"][half] - records["start_s"][0])
    return float(waits_s[half:].min() - waits_s.min()) > MIN_BACKLOG_GROWTH * first_half_s


def ends_with_backlog(records: Records) -> bool:
    """Whether the last requests met a queue that is long beside the time in which all were sent."""
    if not len(records):
        return False
    waits_s = _waits_s(records)
    backlog_s = float(waits_s[-_MIN_EDGE_REQUESTS:].min() - waits_s.min())
    return backlog_s > MIN_BACKLOG_GROWTH * float(np.ptp(records["start_s"]))


def is_overloaded(records: Records, gamma_shape: float) -> bool:
    """Whether the backlog grows faster than arrivals of this Gamma shape could make it grow by chance."""
    by_chance = 1.5 / math.sqrt(max(len(records), 1) * gamma_shape)
    return backlog_growth(records) > max(MIN_BACKLOG_GROWTH, by_chance)


def _relative_spread(values: NDArray[np.float64]) -> float:
    """The standard deviation as a share of the median. It is taken from percentiles, so that an outlier is ignored."""
    low, median, high = np.percentile(values, [10, 50, 90]).tolist()
    return float((high - low) / _STANDARD_DEVIATIONS_P10_TO_P90 / median) if median else 0


def _request_count(window: Period, reply_s: float) -> float:
    return window.count or max(1.0, window.concurrency * (window.end_s - window.start_s) / reply_s)


def _open_loop_tpot_error(records: Records, window: Period, reply_s: float, first_tpot_ms: float) -> float:
    """Requests that are in flight together meet the same swing in the load, so each reply's time is one sample."""
    tpot_ms = time_per_token_ms(records)
    seconds = window.end_s - window.start_s
    empty_tpot_ms = min(first_tpot_ms, float(np.percentile(tpot_ms, 1)))
    slowdown = float(np.median(tpot_ms)) / empty_tpot_ms
    # A short record may hold no large swing, so the swing in the number in flight that random arrivals give is a floor.
    in_flight = max(1, window.rate * reply_s)
    expected_spread = min(1, (slowdown - 1) / math.sqrt(in_flight * window.gamma_shape))
    spread = max(_relative_spread(tpot_ms), expected_spread)
    if spread < _NEGLIGIBLE_SPREAD:
        return spread
    if seconds < _MIN_BATCHES * reply_s:
        return 2 * spread
    span_in_replies = round(float(np.ptp(records["start_s"])) / reply_s)
    batches = np.array_split(tpot_ms, max(2, min(len(records), span_in_replies)))
    batch_spread = _relative_spread(np.array([np.median(batch) for batch in batches]))
    # A swing lasts longer the more that the server slows as it fills.
    swings = seconds / (reply_s * slowdown)
    return max(batch_spread, expected_spread) / math.sqrt(swings)


def tpot_error(records: Records, window: Period, reply_s: float, first_tpot_ms: float) -> float:
    """The standard error of the window's median TPOT, as a share.

    `records` are recent successes in the order sent, and `reply_s` is how long a reply or conversation takes.
    `first_tpot_ms` is the TPOT of the nearly empty server.
    """
    if window.concurrency:
        return _relative_spread(time_per_token_ms(records)) / math.sqrt(_request_count(window, reply_s))
    return _open_loop_tpot_error(records, window, reply_s, first_tpot_ms)


def error_bound(standard_error: float) -> float:
    """The most by which the true figure is likely to exceed the measured one, as a share of the measured one."""
    return math.expm1(2 * standard_error)


def throughput_error(records: Records, window: Period, reply_s: float) -> float:
    """The standard error that the draw of the replies' lengths gives the window's throughput, as a share."""
    tokens = records["output_tokens"]
    return float(tokens.std() / max(tokens.mean(), 1)) / math.sqrt(_request_count(window, reply_s))
