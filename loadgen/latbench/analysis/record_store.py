"""Collects all workers' batches of records for one stage group."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from latbench.analysis.percentiles import Sample
from latbench.analysis.records import (
    CLOSED_BY_LATBENCH,
    GAP_STEP,
    RECORD,
    SLICE_S,
    Batch,
    GapKey,
    Records,
    WorkerHealth,
)
from latbench.reasons import ErrorKind

MAX_UNTIMED_GAP_SHARE = 0.05
MAX_TOKEN_TIMES = 4_000_000


def _padded(counts: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """`counts` with zeros added up to at least `size`. It grows by a quarter or more, so that copies are rare."""
    if size <= len(counts):
        return counts
    return np.concatenate([counts, np.zeros(max(size - len(counts), len(counts) // 4))])


@dataclass(frozen=True)
class PooledGaps:
    """One period's gaps between token events."""

    histograms: list[tuple[GapKey, NDArray[np.float64]]]
    sampled: bool
    """Whether they are only those of the sample of streams that is always read promptly."""

    def sample_ms(self, class_index: int | None = None, turns: range | None = None) -> Sample:
        """The gaps of one class or range of turns, or of all."""
        chosen = [
            counts
            for key, counts in self.histograms
            if class_index in (None, key.class_index) and (turns is None or key.turn in turns)
        ]
        total = np.zeros(max(map(len, chosen), default=0))
        for counts in chosen:
            total[: len(counts)] += counts
        buckets = np.flatnonzero(total)
        return Sample(np.exp(buckets * GAP_STEP) / 1e6, total[buckets])


class RecordStore:
    def __init__(self, workers: int) -> None:
        self.latest = [Batch() for _ in range(workers)]
        """Each worker's last batch."""
        self.health: dict[int, dict[int, WorkerHealth]] = defaultdict(dict)
        """By period, then by worker."""
        self.errors: dict[int, dict[str, tuple[int, str]]] = defaultdict(dict)
        """By period, then by kind: the count and the first example."""
        self.labels: list[tuple[str, str]] = []
        """For each record, if asked for: the reply's id and the kind of error."""
        self.count = self.failed = self.cut_off = 0
        self._records = np.empty(0, RECORD)
        self._gaps: dict[GapKey, NDArray[np.float64]] = defaultdict(lambda: np.zeros(0))
        self._tokens_by_slice = np.zeros(1)
        self._token_times: list[bytes] = []
        self._token_time_count = 0

    def add(self, worker: int, batch: Batch) -> None:
        self.latest[worker] = batch
        self.labels += batch.labels
        for period, health in batch.health.items():
            self.health[period][worker] = health
        for period, kind, count, example in batch.errors:
            self.add_errors(period, kind, count, example)
        self._add_records(np.frombuffer(batch.records, RECORD))
        for gaps in batch.gaps:
            buckets = np.frombuffer(gaps.buckets, "u2")
            self._gaps[gaps.key] = _padded(self._gaps[gaps.key], int(buckets.max(initial=0)) + 1)
            self._gaps[gaps.key][buckets] += np.frombuffer(gaps.counts, "u4")
        tokens = np.frombuffer(batch.tokens)
        end_slice = batch.first_slice + len(tokens)
        self._tokens_by_slice = _padded(self._tokens_by_slice, end_slice)
        self._tokens_by_slice[batch.first_slice : end_slice] += tokens
        self._add_token_times(batch.token_times)

    def add_errors(self, period: int, kind: str, count: int, example: str) -> None:
        if kind in CLOSED_BY_LATBENCH:
            self.cut_off += count
            return
        earlier_count, first_example = self.errors[period].get(kind, (0, example))
        self.errors[period][kind] = earlier_count + count, first_example
        self.failed += count

    def _add_records(self, records: Records) -> None:
        start, end = self.count, self.count + len(records)
        if end > len(self._records):
            larger = np.empty(2 * end, RECORD)
            larger[:start] = self.records
            self._records = larger
        self._records[start:end] = records
        self.count = end

    def _add_token_times(self, token_times: bytes) -> None:
        self._token_time_count += len(token_times) // np.float32().itemsize
        if self._token_time_count > MAX_TOKEN_TIMES:
            self._token_times.clear()
        elif token_times:
            self._token_times.append(token_times)

    def token_times_ms(self) -> NDArray[np.float32] | None:
        """The time from each record's start_s to each of its token events: `events` values a record, in their order.

        None if the stage group did not keep them, or if there were none or over MAX_TOKEN_TIMES.
        """
        if not self._token_times:
            return None
        return np.frombuffer(b"".join(self._token_times), np.float32)

    @property
    def records(self) -> Records:
        """Every request that has ended, in about the order of ending."""
        return self._records[: self.count]

    def records_of(self, period: int) -> Records:
        """A copy of one period's records."""
        records = self.records
        return np.asarray(records[records["period"] == period])

    def has_error(self, kind: ErrorKind) -> bool:
        """Whether a request of any period failed in this way."""
        return any(kind in kinds for kinds in self.errors.values())

    def commonest_error(self, period: int) -> str | None:
        counts = {kind: count for kind, (count, _) in self.errors[period].items()}
        return max(counts, key=lambda kind: counts[kind], default=None)

    @property
    def in_flight(self) -> int:
        return sum(batch.in_flight for batch in self.latest)

    @property
    def settled(self) -> int:
        """How many periods have all their requests reported by every worker."""
        return min(batch.settled for batch in self.latest)

    def untimed_gap_share(self, period: int, sampled_only: bool = False) -> float:
        """The share of the gaps between token events that could not be timed."""
        records = self.records
        chosen = (records["period"] == period) & records["ok"]
        if sampled_only:
            chosen &= records["sampled"]
        gaps = (records["events"][chosen] - 1).sum(dtype=np.int64)
        return float(records["untimed_gaps"][chosen].sum(dtype=np.int64) / max(gaps, 1))

    def gaps(self, period: int) -> PooledGaps:
        # Late reads lose short gaps more often than long ones, so the gaps that they leave would mislead.
        sampled_only = self.untimed_gap_share(period) > MAX_UNTIMED_GAP_SHARE
        histograms = [
            (key, counts)
            for key, counts in list(self._gaps.items())  # A copy, as batches arrive while another thread analyses.
            if key.period == period and (key.sampled or not sampled_only)
        ]
        return PooledGaps(histograms, sampled_only)

    def tokens_between(self, edges_s: ArrayLike) -> NDArray[np.float64]:
        """How many tokens arrived between each two neighbouring moments."""
        total_by_slice = np.concatenate([[0], np.cumsum(self._tokens_by_slice)])
        total_by_edge = np.interp(np.asarray(edges_s) / SLICE_S, np.arange(len(total_by_slice)), total_by_slice)
        return np.diff(np.asarray(total_by_edge))
