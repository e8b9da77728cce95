"""Decides, while the load runs, when the warm-up has filled the server, and when a stage with no size can end."""

import math

import numpy as np

from latbench.analysis.group_run import GroupRun
from latbench.analysis.records import Records
from latbench.analysis.steadiness import (
    MAX_SAMPLING_ERROR,
    MIN_BACKLOG_GROWTH,
    backlog_growth,
    conversation_s,
    error_bound,
    falls_behind,
    is_overloaded,
    successes_in_order,
    throughput_error,
    time_per_token_ms,
    tpot_error,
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

_NOTICE_S = 0.3
"""How long a command may take to reach every worker."""
_DECIDING_S = 0.7
"""How long before a provisional end it is either made final or moved."""
_MAX_RECORDS_READ = 20_000

# A constant that ends in _REPLIES is a time, in units of one reply or conversation.
_FILLING_REPLIES = 1.25
_SETTLING_REPLIES_PER_RISE = 2
_MAX_SETTLING_REPLIES = 50
_MIN_SETTLING_LIMIT_S = 60

_MAX_STANDARD_ERROR = 0.01
# Past the longer of these two, a window goes on only while median TPOT may be over MAX_SAMPLING_ERROR off.
_LONG_WINDOW_REPLIES = 150
_LONG_WINDOW_S = 500
_MAX_WINDOW_FOR_LENGTHS_S = 250
_MIN_IN_FLIGHT_TO_OVERLAP = 0.25
_MIN_RECORDS_FOR_ERROR = 10


class Pacer:
    """Moves the provisional ends of the warm-up and the window. Each stays ahead of the clock until it is final."""

    def __init__(self, group_run: GroupRun) -> None:
        self._group_run = group_run
        self._store = group_run.record_store
        self._periods = group_run.stage_group.periods
        self._warmup, self._window = self._periods[0], self._periods[-1]
        self._min_warmup_s = self._warmup.end_s
        self._first_tpot_ms = math.inf
        """The median TPOT of the warm-up's first requests, which met a nearly empty server."""

    def update(self, at_s: float) -> bool:
        """Returns whether an end has just become final, which the workers must be told."""
        period = self._warmup if self._warmup.provisional else self._window
        if not period.provisional or at_s + _DECIDING_S < period.end_s:
            return False
        if period is self._warmup:
            self._pace_warmup(at_s)
        else:
            self._pace_window(at_s)
        return not period.provisional

    def _recent_records(self) -> Records:
        """The later half of the requests that have ended."""
        records = self._store.records
        return records[max(len(records) // 2, len(records) - _MAX_RECORDS_READ) :]

    def _reply_times_s(self) -> tuple[float, float]:
        """How long a reply or conversation takes: on average, and nearly at most. Open requests count too."""
        took_s = self._recent_records()["took_ms"] / 1e3
        open_s = max(batch.open_age_s for batch in self._store.latest)
        if not len(took_s):
            return open_s, open_s
        mean_s = conversation_s(self._window, max(float(took_s.mean()), 1e-6))
        return mean_s, max(mean_s, open_s, float(np.percentile(took_s, 98)))

    def _pace_warmup(self, at_s: float) -> None:
        end_s = max(self._warmup.end_s, at_s + _NOTICE_S)
        if self._warmup_can_end(end_s):
            self._warmup.provisional = False
            end_s = self._end_between_arrivals_s(end_s)
        delay_s = end_s - self._warmup.end_s
        self._warmup.end_s = end_s
        for period in self._periods[1:]:
            period.start_s += delay_s
            period.end_s += delay_s

    def _end_between_arrivals_s(self, end_s: float) -> float:
        """Evenly spaced arrivals must not come closer together where the stage takes over from the warm-up."""
        if self._warmup.gamma_shape < math.inf or not self._warmup.rate:
            return end_s
        gap_s = 1 / self._warmup.rate
        last_arrival_s = math.floor(end_s / gap_s - 1e-6) * gap_s
        _, longest_s = self._reply_times_s()
        return max(end_s, last_arrival_s + min(gap_s, 2 * longest_s))

    def _warmup_can_end(self, end_s: float) -> bool:
        group_run, store, warmup = self._group_run, self._store, self._warmup
        if store.count > MAX_REQUESTS // 4:
            return True
        if not store.count:
            return False
        group_run.still_slowing = False
        successes = successes_in_order(store.records[-_MAX_RECORDS_READ:])
        if not len(successes) and store.count >= store.in_flight:
            return True  # A server that fails every request will not fill.
        if group_run.stage_group.queue_timeout_s < math.inf and is_overloaded(successes, warmup.gamma_shape):
            return True  # A server with a growing queue is as full as it gets.
        mean_s, longest_s = self._reply_times_s()
        if group_run.spec.load.search and end_s >= max(MAX_PROBE_WARMUP_FACTOR * self._min_warmup_s, 2 * longest_s):
            return True  # A probe has its own test for latency that still grows.
        if self._awaits_a_class(end_s):
            return False
        if warmup.concurrency > 1:
            # Users join, have one reply each, and spread out over the time of a second reply.
            return end_s >= min(self._min_warmup_s / 2 + 2 * longest_s, MAX_FILLING_REPLIES * longest_s)
        if warmup.concurrency:
            return True
        return end_s >= _FILLING_REPLIES * longest_s + self._estimate_settling_s(end_s, mean_s)

    def _awaits_a_class(self, end_s: float) -> bool:
        """A class that has not been seen may have far longer replies than the rest."""
        classes_seen = len(np.unique(self._store.records["class_index"][:_MAX_RECORDS_READ]))
        return classes_seen < len(set(self._warmup.class_table)) and end_s < MAX_WAIT_FOR_CLASSES_S

    def _estimate_settling_s(self, at_s: float, mean_s: float) -> float:
        """The extra warm-up for a server that slows as it fills. Notes in the group run if that is over the limit.

        Slower replies stay longer, which fills the server further and slows them again. Where a step's time is linear
        in the batch, TPOT is within about 1% of its final value after a time that is proportional to how far it has
        risen above that of the first requests.
        """
        earliest = successes_in_order(self._store.records[:_MAX_RECORDS_READ])
        recent = successes_in_order(self._recent_records())
        if not len(earliest) or not len(recent) or self._window.trace_columns:  # A trace's own load changes.
            return 0
        at_once_s = float(earliest["took_ms"][0]) / 1e3 / 10  # Requests sent this close together meet the same load.
        first = earliest[earliest["start_s"] <= earliest["start_s"][0] + at_once_s]
        newest = recent[len(recent) // 2 :]
        first_reply_s = conversation_s(self._warmup, float(first["took_ms"].max()) / 1e3)
        limit_s = min(max(_MAX_SETTLING_REPLIES * first_reply_s, _MIN_SETTLING_LIMIT_S), MAX_SETTLING_S)
        observed_s = float(np.median(newest["start_s"]) - np.median(first["start_s"]))
        if observed_s < at_once_s:
            return limit_s if self._store.in_flight else 0
        self._first_tpot_ms = float(np.median(time_per_token_ms(first)))
        observed_rise = max(0, float(np.median(time_per_token_ms(newest))) / self._first_tpot_ms - 1)
        # Requests that have ended show the server as it was a reply ago, so their rise is carried on to the present.
        rise = observed_rise * at_s / observed_s
        settling_s = _SETTLING_REPLIES_PER_RISE * rise * mean_s
        self._group_run.still_slowing = settling_s > limit_s
        return min(settling_s, limit_s)

    def _pace_window(self, at_s: float) -> None:
        window = self._window
        if window.concurrency:
            window.end_s = max(window.end_s, at_s + _NOTICE_S)
            window.provisional = not self._window_can_end(next_length_s=window.end_s - window.start_s)
            return
        # A schedule offers its exact rate only over whole blocks.
        next_blocks = grown_block_count((window.count or 0) // window.block_count, window.block_s)
        next_length_s = next_blocks * window.block_s
        if at_s < window.end_s and self._window_can_end(next_length_s):
            window.provisional = False
        else:
            window.end_s = window.start_s + next_length_s
            window.count = next_blocks * window.block_count

    def _window_can_end(self, next_length_s: float) -> bool:
        """`next_length_s` is how long the window will be at least if it does not end now."""
        next_requests = self._store.count + (self._window.count or 0)
        is_at_limit = next_length_s > MAX_WINDOW_S or next_requests > MAX_REQUESTS // 2
        return self._has_measured_enough(next_length_s) or is_at_limit

    def _has_measured_enough(self, next_length_s: float) -> bool:
        """Also notes in the group run how far the figures may still be off."""
        group_run, window = self._group_run, self._window
        if not self._store.count:
            return False
        recent = successes_in_order(self._recent_records())
        if not len(recent):
            return True  # More failures would show nothing new.
        if window.concurrency and not self._objectives_have_samples():
            return False
        if not group_run.stage_group.cooldown:
            return True

        mean_s, longest_s = self._reply_times_s()
        is_long = next_length_s > max(_LONG_WINDOW_REPLIES * mean_s, _LONG_WINDOW_S)
        error_of_tpot = tpot_error(recent, window, mean_s, self._first_tpot_ms)
        error_of_throughput = throughput_error(recent, window, mean_s)
        group_run.sampling_error = error_bound(max(error_of_tpot, error_of_throughput))

        if window.rate:
            measured = successes_in_order(self._window_records()[-_MAX_RECORDS_READ:])
            # Half the shape asks for more evidence than the stage's verdict does, which then agrees.
            if is_overloaded(measured, window.gamma_shape / 2) and falls_behind(measured):
                group_run.sampling_error = 0  # The server has no steady state to be off from.
                return True
            if backlog_growth(measured) > MIN_BACKLOG_GROWTH and not is_long:
                return False  # A longer window tells a burst from an overload.
        if window.end_s - window.start_s < longest_s:
            return False
        overlaps_at_random = window.gamma_shape < math.inf and window.rate * mean_s > _MIN_IN_FLIGHT_TO_OVERLAP
        if overlaps_at_random and len(recent) < _MIN_RECORDS_FOR_ERROR:
            return False  # A few replies may agree by chance.

        is_tpot_acceptable = error_bound(error_of_tpot) <= MAX_SAMPLING_ERROR
        has_tpot = error_of_tpot <= _MAX_STANDARD_ERROR or (is_long and is_tpot_acceptable)
        has_throughput = error_of_throughput <= _MAX_STANDARD_ERROR or next_length_s > _MAX_WINDOW_FOR_LENGTHS_S
        return has_tpot and has_throughput

    def _window_records(self) -> Records:
        return self._store.records_of(len(self._periods) - 1)

    def _objectives_have_samples(self) -> bool:
        return self._has_samples(per_session=False) and self._has_samples(per_session=True)

    def _has_samples(self, per_session: bool) -> bool:
        needed, needed_by_class = requests_needed(self._group_run.spec, self._group_run.stages[-1], per_session)
        records = self._store.records
        # A few columns only, as this runs four times a second.
        is_sample = (records["period"] == len(self._periods) - 1) & ~records["impatient"]
        classes = records["class_index"][is_sample & records["ends_session"] if per_session else is_sample]
        ended_by_class = np.bincount(classes, minlength=len(needed_by_class))
        each_class_has = all(ended_by_class[index] >= needed_by_class[index] for index in set(self._window.class_table))
        return len(classes) >= needed and each_class_has
