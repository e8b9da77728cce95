"""Merges the workers' batches into one account of a stage group."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from latbench.analysis.percentiles import Sample
from latbench.analysis.records import GAP_STEP, RECORD, SLICE_S, Batch, Records, WorkerHealth

MAX_UNTIMED_GAP_SHARE = 0.05
MAX_TOKEN_TIMES = 4_000_000


def _grown(counts: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    return (
        counts if size <= len(counts) else np.concatenate([counts, np.zeros(max(size - len(counts), len(counts) // 4))])
    )


@dataclass(frozen=True)
class PooledGaps:
    """One period's gaps between token events."""

    histograms: list[tuple[int, int, NDArray[np.float64]]]
    """Each with its class and turn."""
    sampled: bool
    """Whether they are only those of the streams that were read promptly."""

    def sample_ms(self, kind: int | None = None, turn: int | None = None) -> Sample:
        parts = [counts for of, at, counts in self.histograms if kind in (None, of) and turn in (None, at)]
        total = np.zeros(max(map(len, parts), default=0))
        for counts in parts:
            total[: len(counts)] += counts
        buckets = np.flatnonzero(total)
        return Sample(np.exp(buckets * GAP_STEP) / 1e6, total[buckets])


class RecordStore:
    def __init__(self, workers: int) -> None:
        self.latest = [Batch() for _ in range(workers)]
        self.health: dict[int, dict[int, WorkerHealth]] = defaultdict(dict)
        """By period, then by worker."""
        self.errors: dict[int, dict[str, tuple[int, str]]] = defaultdict(dict)
        """By period, then by kind: the count and the first example."""
        self.labels: list[tuple[str, str]] = []
        self.count = self.failed = self.cut_off = 0
        self._records = np.empty(0, RECORD)
        self._gaps: dict[tuple[int, int, int, bool], NDArray[np.float64]] = defaultdict(lambda: np.zeros(0))
        self._tokens = np.zeros(1)
        self._token_times: list[bytes] = []
        self._token_time_count = 0

    def add(self, worker: int, batch: Batch) -> None:
        self.latest[worker] = batch
        self.labels += batch.labels
        for period, health in batch.health.items():
            self.health[period][worker] = health
        for period, kind, count, example in batch.errors:
            if kind == "CutOff":
                self.cut_off += count
                continue
            before, example = self.errors[period].get(kind, (0, example))
            self.errors[period][kind] = before + count, example
            self.failed += count
        records = np.frombuffer(batch.records, RECORD)
        start, self.count = self.count, self.count + len(records)
        if self.count > len(self._records):
            self._records, earlier = np.empty(2 * self.count, RECORD), self._records[:start]
            self._records[:start] = earlier
        self._records[start : self.count] = records
        for gaps in batch.gaps:
            key, buckets = (gaps.period, gaps.kind, gaps.turn, gaps.sampled), np.frombuffer(gaps.buckets, "u2")
            self._gaps[key] = _grown(self._gaps[key], int(buckets.max(initial=0)) + 1)
            self._gaps[key][buckets] += np.frombuffer(gaps.counts, "u4")
        tokens = np.frombuffer(batch.tokens)
        self._tokens = _grown(self._tokens, batch.first_slice + len(tokens))
        self._tokens[batch.first_slice : batch.first_slice + len(tokens)] += tokens
        self._add_token_times(batch.token_times)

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

    @property
    def in_flight(self) -> int:
        return sum(batch.in_flight for batch in self.latest)

    @property
    def settled(self) -> int:
        return min(batch.settled for batch in self.latest)

    def untimed_gap_share(self, period: int, sampled_only: bool = False) -> float:
        """How many of the gaps between token events could not be timed."""
        records = self.records
        chosen = (records["period"] == period) & records["ok"] & (records["sampled"] | (not sampled_only))
        gaps = (records["events"][chosen] - 1).sum(dtype=np.int64)
        return float(records["untimed_gaps"][chosen].sum(dtype=np.int64) / max(gaps, 1))

    def gaps(self, period: int) -> PooledGaps:
        # Late reads swallow short gaps more often than long ones, so the gaps that they leave would mislead.
        sampled = self.untimed_gap_share(period) > MAX_UNTIMED_GAP_SHARE
        histograms = [
            (kind, turn, counts)
            for (own, kind, turn, in_sample), counts in list(self._gaps.items())
            if own == period and (in_sample or not sampled)
        ]
        return PooledGaps(histograms, sampled)

    def tokens_between(self, edges_s: ArrayLike) -> NDArray[np.float64]:
        """How many tokens arrived between each two neighbouring moments."""
        by_then = np.concatenate([[0], np.cumsum(self._tokens)])
        return np.diff(np.asarray(np.interp(np.asarray(edges_s) / SLICE_S, np.arange(len(by_then)), by_then)))
