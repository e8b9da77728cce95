"""Decides, while the load runs, when the warm-up has filled the server and when a stage with no size has enough."""

import math

import numpy as np

from latbench.analysis.group_run import GroupRun
from latbench.analysis.records import Records
from latbench.analysis.steadiness import (
    MAX_SAMPLING_ERROR,
    MIN_BACKLOG_GROWTH,
    backlog_growth,
    error_bound,
    falls_behind,
    in_order_sent,
    is_overloaded,
    throughput_error,
    token_times_ms,
    tpot_error,
    with_turns_s,
)
from latbench.plan.arrivals import grown_block_count
from latbench.plan.defaults import (
    MAX_FILLING_REPLIES,
    MAX_PROBE_WARMUP_FACTOR,
    MAX_SETTLING_S,
    MAX_WAIT_FOR_CLASSES_S,
    MAX_WINDOW_S,
    requests_needed,
)
from latbench.spec.load import MAX_REQUESTS

_NOTICE_S = 0.3  # for an order to reach every worker
_DECIDING_S = 0.7
_FILLING_REPLIES = 1.25
_SETTLING_REPLIES_PER_RISE = 2
_MAX_SETTLING_REPLIES, _MIN_SETTLING_LIMIT_S = 50, 60
_MAX_STANDARD_ERROR = 0.01
_MAX_WINDOW_REPLIES, _MIN_WINDOW_LIMIT_S = 150, 500
_MAX_WINDOW_FOR_LENGTHS_S = 250
_MIN_OVERLAP, _MIN_REPLIES_FOR_ERROR = 0.25, 10
_MAX_RECORDS_READ = 20_000


class Pacer:
    """Moves the provisional ends of the course's periods. Each stays ahead of the clock until it is decided."""

    def __init__(self, group_run: GroupRun) -> None:
        self._group_run, self._record_store, self._periods = (
            group_run,
            group_run.record_store,
            group_run.stage_group.periods,
        )
        self._min_warmup_s = self._periods[0].end_s
        self._first_tpot_ms = math.inf
        """The median TPOT of the warm-up's first requests, which met a nearly empty server."""

    def update(self, at_s: float) -> bool:
        """Whether an end has just been decided, which the workers must be told."""
        warmup, window = self._periods[0], self._periods[-1]
        if warmup.provisional:
            return at_s + _DECIDING_S >= warmup.end_s and self._pace_warmup(at_s)
        if window.provisional:
            return at_s + _DECIDING_S >= window.end_s and self._pace_window(at_s)
        return False

    def _pace_warmup(self, at_s: float) -> bool:
        warmup = self._periods[0]
        end_s = max(warmup.end_s, at_s + _NOTICE_S)
        if self._warmup_can_end(end_s):
            warmup.provisional = False
            end_s = self._clear_of_last_arrival(end_s)
        delay_s, warmup.end_s = end_s - warmup.end_s, end_s
        for period in self._periods[1:]:
            period.start_s += delay_s
            period.end_s += delay_s
        return not warmup.provisional

    def _pace_window(self, at_s: float) -> bool:
        window = self._periods[-1]
        if window.concurrency:
            window.end_s = max(window.end_s, at_s + _NOTICE_S)
            window.provisional = not self._window_can_end()
        elif at_s < window.end_s and self._window_can_end():
            window.provisional = False
        else:
            # A schedule offers its exact rate only over whole blocks.
            blocks = self._next_block_count()
            window.end_s, window.count = window.start_s + blocks * window.block_s, blocks * window.block_count
        return not window.provisional

    def _next_block_count(self) -> int:
        window = self._periods[-1]
        return grown_block_count((window.count or 0) // window.block_count, window.block_s)

    def _latest(self) -> Records:
        """The later half of the requests that have ended."""
        records = self._record_store.records
        return records[max(len(records) // 2, len(records) - _MAX_RECORDS_READ) :]

    def _reply_times_s(self) -> tuple[float, float]:
        """How long a reply or conversation takes: on average, and nearly at most. Open requests count too."""
        period, took_s = self._periods[-1], self._latest()["took_ms"] / 1e3
        open_s = max(batch.open_age_s for batch in self._record_store.latest)
        if not len(took_s):
            return open_s, open_s
        mean_s = with_turns_s(period, max(float(took_s.mean()), 1e-6))
        return mean_s, max(mean_s, open_s, float(np.percentile(took_s, 98)))

    def _clear_of_last_arrival(self, end_s: float) -> float:
        """Evenly spaced arrivals must not come closer together where the stage takes over from the warm-up."""
        warmup = self._periods[0]
        if warmup.shape < math.inf or not warmup.rate:
            return end_s
        gap_s = 1 / warmup.rate
        last_arrival_s = math.floor(end_s / gap_s - 1e-6) * gap_s
        return max(end_s, last_arrival_s + min(gap_s, 2 * self._reply_times_s()[1]))

    def _warmup_can_end(self, end_s: float) -> bool:
        group_run, warmup = self._group_run, self._periods[0]
        if self._record_store.count > MAX_REQUESTS // 4:
            return True
        if not self._record_store.count:
            return False
        group_run.still_slowing = False
        succeeded = in_order_sent(self._record_store.records[-_MAX_RECORDS_READ:])
        if not len(succeeded) and self._record_store.count >= self._record_store.in_flight:
            return True  # A server that fails every request will not fill.
        if group_run.stage_group.queue_timeout_s < math.inf and is_overloaded(succeeded, warmup.shape):
            return True  # A server with a growing queue is as full as it gets.
        mean_s, longest_s = self._reply_times_s()
        if group_run.spec.load.search and end_s >= max(MAX_PROBE_WARMUP_FACTOR * self._min_warmup_s, 2 * longest_s):
            return True  # A probe has its own test for latency that still grows.
        if self._awaits_a_class(end_s):
            return False
        if warmup.concurrency > 1:
            # Users join, have one reply each, and spread out over the time of a second.
            return end_s >= min(self._min_warmup_s / 2 + 2 * longest_s, MAX_FILLING_REPLIES * longest_s)
        if warmup.concurrency:
            return True
        return end_s >= _FILLING_REPLIES * longest_s + self._settling_s(end_s, mean_s)

    def _awaits_a_class(self, end_s: float) -> bool:
        """A class that has not been seen may have far longer replies than the rest."""
        seen = len(np.unique(self._record_store.records["kind"][:_MAX_RECORDS_READ]))
        return seen < len(set(self._periods[0].class_table)) and end_s < MAX_WAIT_FOR_CLASSES_S

    def _settling_s(self, at_s: float, mean_s: float) -> float:
        """Slower replies stay longer, which fills the server further and slows them again.

        Where a step's time is linear in the batch, TPOT is within about 1% of its final value after a time that is
        proportional to how far it has risen above that of the first requests.
        """
        earliest, latest = in_order_sent(self._record_store.records[:_MAX_RECORDS_READ]), in_order_sent(self._latest())
        if not len(earliest) or not len(latest) or self._periods[-1].recording:  # A trace's own load changes.
            return 0
        first_reply_s = float(earliest["took_ms"][0]) / 1e3
        first = earliest[earliest["start_s"] <= earliest["start_s"][0] + first_reply_s / 10]
        newest = latest[len(latest) // 2 :]
        first_s = with_turns_s(self._periods[0], float(first["took_ms"].max()) / 1e3)
        limit_s = min(max(_MAX_SETTLING_REPLIES * first_s, _MIN_SETTLING_LIMIT_S), MAX_SETTLING_S)
        observed_s = float(np.median(newest["start_s"]) - np.median(first["start_s"]))
        if observed_s < first_reply_s / 10:
            return limit_s if self._record_store.in_flight else 0
        self._first_tpot_ms = float(np.median(token_times_ms(first)))
        rise = max(0, float(np.median(token_times_ms(newest))) / self._first_tpot_ms - 1)
        # Requests that have ended show the server as it was a reply ago, so their rise is carried on to the present.
        settling_s = _SETTLING_REPLIES_PER_RISE * rise * at_s / observed_s * mean_s
        self._group_run.still_slowing = settling_s > limit_s
        return min(settling_s, limit_s)

    def _window_can_end(self) -> bool:
        window = self._periods[-1]
        seconds = window.end_s - window.start_s
        next_seconds = seconds if window.concurrency else self._next_block_count() * window.block_s
        next_requests = self._record_store.count + (window.count or 0)
        is_at_limit = next_seconds > MAX_WINDOW_S or next_requests > MAX_REQUESTS // 2
        return self._has_enough(seconds, next_seconds) or is_at_limit

    def _has_enough(self, seconds: float, next_seconds: float) -> bool:
        group_run, window, latest = self._group_run, self._periods[-1], self._latest()
        if len(latest) and not latest["ok"].any():
            return True
        if not len(latest) or (window.concurrency and not self._has_samples()):
            return False
        if not group_run.stage_group.cooldown:
            return True
        mean_s, longest_s = self._reply_times_s()
        is_at_limit = next_seconds > max(_MAX_WINDOW_REPLIES * mean_s, _MIN_WINDOW_LIMIT_S)
        latest = in_order_sent(latest)
        of_tpot = tpot_error(latest, window, mean_s, self._first_tpot_ms)
        of_throughput = throughput_error(latest, window, mean_s)
        group_run.sampling_error = error_bound(max(of_tpot, of_throughput))
        if window.rate:
            records = self._record_store.records
            measured = in_order_sent(records[records["period"] == len(self._periods) - 1][-_MAX_RECORDS_READ:])
            # Half the shape asks for more evidence than the stage's verdict does, which then agrees.
            if is_overloaded(measured, window.shape / 2) and falls_behind(measured):
                group_run.sampling_error = 0  # The server has no steady state to be off from.
                return True
            if backlog_growth(measured) > MIN_BACKLOG_GROWTH and not is_at_limit:
                return False  # A longer window tells a burst from an overload.
        if seconds < longest_s:
            return False
        overlaps_at_random = window.shape < math.inf and window.rate * mean_s > _MIN_OVERLAP
        if overlaps_at_random and len(latest) < _MIN_REPLIES_FOR_ERROR:
            return False  # A few replies may agree by chance.
        has_tpot = of_tpot <= _MAX_STANDARD_ERROR or (is_at_limit and error_bound(of_tpot) <= MAX_SAMPLING_ERROR)
        return has_tpot and (of_throughput <= _MAX_STANDARD_ERROR or next_seconds > _MAX_WINDOW_FOR_LENGTHS_S)

    def _has_samples(self) -> bool:
        records, window = self._record_store.records, self._periods[-1]
        in_all, by_class = requests_needed(self._group_run.spec, self._group_run.stages[-1])
        ended = np.bincount(records["kind"][records["period"] == len(self._periods) - 1], minlength=len(by_class))
        return bool(ended.sum() >= in_all) and all(ended[kind] >= by_class[kind] for kind in set(window.class_table))
