"""The figures of the stage that is running, from the records that have come so far."""

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.figures import latencies_ms
from latbench.analysis.group_run import WARMUP, GroupRun, ends_s, has_failed
from latbench.analysis.percentiles import Sample
from latbench.analysis.records import GAP_STEP, Records
from latbench.latency import HEADLINE_METRICS, LATENCIES
from latbench.result.live import LiveFigures, LiveRequests, Percentiles

_BUCKETS = 1 << 15
"""Of the width of GAP_STEP, they reach from 1 ns to over 24 h."""
_MIN_RATE_WINDOW_S = 1


class _Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BUCKETS)

    def add(self, values_ms: NDArray[np.float64]) -> None:
        values_ns = np.maximum(values_ms[~np.isnan(values_ms)] * 1e6, 1)
        buckets = np.minimum(np.rint(np.log(values_ns) / GAP_STEP), _BUCKETS - 1)
        np.add.at(self._counts, buckets.astype(np.intp), 1)

    def percentiles(self) -> Percentiles | None:
        buckets = np.flatnonzero(self._counts > 0)
        sample = Sample(np.exp(buckets * GAP_STEP) / 1e6, self._counts[buckets])
        p50, p95, p99 = map(sample.percentile, (50, 95, 99))
        return Percentiles(p50=p50, p95=p95, p99=p99) if p50 and p95 and p99 else None


class _StageTotals:
    """As in a result, latencies and errors are of the stage's own requests, and rates of all that end in its window."""

    def __init__(self, group_run: GroupRun, number: int) -> None:
        self.number = number
        self._period = group_run.stage_group.periods[number]
        self._is_pooling = group_run.spec.workload.is_pooling
        self._histograms = {metric: _Histogram() for metric in HEADLINE_METRICS}
        self._succeeded = self._failed = 0
        self._replies_in_window = self._work_in_window = 0

    def add(self, records: Records) -> None:
        is_own = records["period"] == self.number
        self._succeeded += int((is_own & records["ok"]).sum())
        self._failed += int((is_own & has_failed(records)).sum())
        is_timed = is_own & records["ok"] & ~records["impatient"]
        for metric, histogram in self._histograms.items():
            histogram.add(latencies_ms(records, metric)[is_timed])
        ended_s = ends_s(records)
        in_window = records["ok"] & (ended_s >= self._period.start_s) & (ended_s < self._period.end_s)
        self._replies_in_window += int(in_window.sum())
        work = records["inputs" if self._is_pooling else "output_tokens"]
        self._work_in_window += int(work[in_window].sum(dtype=np.int64))

    def figures(self, at_s: float) -> LiveFigures:
        seconds = min(at_s, self._period.end_s) - self._period.start_s
        fields: dict[str, object] = {
            LATENCIES[metric].column: histogram.percentiles() for metric, histogram in self._histograms.items()
        }
        if seconds >= _MIN_RATE_WINDOW_S:
            work = "inputs_per_second" if self._is_pooling else "output_tokens_per_second"
            fields |= {"requests_per_second": self._replies_in_window / seconds, work: self._work_in_window / seconds}
        requests = LiveRequests(succeeded=self._succeeded, failed=self._failed)
        return LiveFigures.model_validate(fields | {"requests": requests})


class LiveMeter:
    """Reads each record once, into totals of a fixed size, so that its cost does not grow with the stage."""

    def __init__(self, group_run: GroupRun) -> None:
        self._group_run = group_run
        self._records_read = 0
        self._stage: _StageTotals | None = None

    def update(self, number: int, at_s: float) -> LiveFigures | None:
        """The figures while period `number` runs or drains. None for load that is not measured."""
        store = self._group_run.record_store
        new_records, self._records_read = store.records[self._records_read :], store.count
        if number == WARMUP or number in self._group_run.discarded_periods or at_s >= self._group_run.stopped_s:
            self._stage = None
            return None
        if not self._stage or self._stage.number != number:
            self._stage = _StageTotals(self._group_run, number)
        self._stage.add(new_records)
        return self._stage.figures(at_s)
