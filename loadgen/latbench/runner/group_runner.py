"""Drives the workers through one stage group, and yields each stage's result as soon as it is complete."""

import math
import time
from collections.abc import Callable, Iterator

import gevent

from latbench.analysis.abort import AbortMonitor
from latbench.analysis.group_run import GroupRun
from latbench.analysis.pacing import Pacer
from latbench.analysis.stage import analyse
from latbench.plan.commands import Retime, Start, Stop
from latbench.result.stage import Problem, StageResult
from latbench.runner.target_monitor import TargetMonitor
from latbench.runner.worker_pool import WorkerPool, lost_message
from latbench.server_metrics.analysis import stage_figures

_CHECK_S = 0.25
EarlyStop = Callable[[GroupRun, float], Problem | None]
"""Given the seconds since the stage group began, may end it early."""


class GroupRunner:
    def __init__(
        self, group_run: GroupRun, worker_pool: WorkerPool, monitor: TargetMonitor, early_stop: EarlyStop | None = None
    ) -> None:
        self._group_run, self._worker_pool, self._monitor, self._early_stop = (
            group_run,
            worker_pool,
            monitor,
            early_stop,
        )
        self._periods = group_run.stage_group.periods
        self._abort_monitor = AbortMonitor(group_run.spec.load.abort_when, group_run.record_store)
        self._pacer = Pacer(group_run)
        self._scrapes: dict[float, gevent.Greenlet] = {}
        self._stop: Problem | None = None
        self._is_measured = False
        """Whether every measured request has ended."""
        self._last = len(group_run.stages)
        self._began_s = 0.0

    def run(self) -> Iterator[StageResult]:
        group_run, worker_pool, monitor, record_store = (
            self._group_run,
            self._worker_pool,
            self._monitor,
            self._group_run.record_store,
        )
        worker_pool.order(group_run.stage_group)
        worker_pool.wait_until_ready()
        group_run.idle_at = time.time()
        monitor.scrape()
        busy_before = monitor.scraper.busy() or 0
        worker_pool.order(Start())
        group_run.origin, self._began_s = time.time(), time.monotonic()
        self._scrape_at_edges(0)
        results: list[StageResult] = []
        check_at_s = 0.0
        try:
            while not self._is_over():
                if (report := worker_pool.receive(_CHECK_S)) and report[1]:
                    record_store.add(report[0], report[1])
                    self._end_cooldown_if_measured()
                if (at_s := time.monotonic() - self._began_s) >= check_at_s:
                    check_at_s = at_s + _CHECK_S
                    self._pace(at_s)
                    self._check(at_s)
                    self._show(at_s)
                    while len(results) + 1 < min(record_store.settled, self._last):
                        results.append(self._result(len(results) + 1))
                        yield results[-1]
        finally:
            gevent.killall(list(self._scrapes.values()))
        self._check(time.monotonic() - self._began_s, ended=True)
        monitor.scrape()
        if (record_store.failed or record_store.cut_off) and not worker_pool.lost:
            monitor.wait_until_drained(busy_before)
        yield from [self._result(number) for number in range(len(results) + 1, self._last + 1)]

    def _scrape_at_edges(self, at_s: float) -> None:
        for edge_s in set(self._group_run.stage_group.ends_s) - {0, math.inf} - self._scrapes.keys():
            self._scrapes[edge_s] = gevent.spawn_later(max(0, edge_s - at_s), self._monitor.scrape)

    def _pace(self, at_s: float) -> None:
        if not self._stop and self._pacer.update(at_s):
            self._worker_pool.order(Retime(self._group_run.stage_group.ends_s))
            self._scrape_at_edges(at_s)

    def _end_cooldown_if_measured(self) -> None:
        """Its open requests are drained, so that our totals agree with the server's counters."""
        if not self._is_measured and self._group_run.record_store.settled >= len(self._periods):
            self._is_measured = True
            if self._group_run.stage_group.cooldown and not self._stop:
                self._worker_pool.order(Stop())

    def _is_over(self) -> bool:
        latest = enumerate(self._group_run.record_store.latest)
        periods = self._group_run.stage_group.period_count
        return all(batch.settled == periods or worker in self._worker_pool.lost for worker, batch in latest)

    def _number_at(self, at_s: float) -> int:
        return max(number for number, period in enumerate(self._periods) if period.start_s <= at_s)

    def _check(self, at_s: float, ended: bool = False) -> None:
        """Once all is sent, only a fault of the instrument still counts."""
        group_run, last = self._group_run, self._periods[-1]
        if lost := self._worker_pool.find_lost():
            stop = Problem(kind="WorkerLost", effect="Invalid", message=lost_message(len(lost), self._worker_pool.size))
        elif self._stop:
            return
        elif eviction := self._monitor.now.eviction:
            stop = eviction.problem()
        else:
            found = self._abort_monitor.check(at_s, open_ended=bool(last.concurrency))
            ended = ended or self._is_measured
            in_window = not ended and at_s < last.end_s
            found = found or (self._early_stop(group_run, at_s) if self._early_stop and in_window else None)
            is_sending = in_window or (not ended and group_run.stage_group.cooldown is not None)
            if not found or (not is_sending and found.effect != "Invalid"):
                return
            stop = found
        if stop != self._stop:
            self._stop, group_run.stopped_s = stop, min(at_s, group_run.stopped_s)
            self._last = max(1, self._number_at(group_run.stopped_s))
            self._worker_pool.order(Stop(cut=stop.kind in ("WorkerLost", "TargetEvicted", "Abandoned")))

    def _show(self, at_s: float) -> None:
        group_run, progress = self._group_run, self._monitor.progress
        record_store, number = group_run.record_store, self._number_at(min(at_s, group_run.stopped_s))
        period = self._periods[max(number, 1)]
        since_s = period.start_s if number > 1 else 0
        share = (at_s - since_s) / (period.end_s - since_s)
        if self._periods[0].provisional or period.provisional:
            share /= 2  # Its end may yet move, and the percentage never falls.
        if number and period.end_s == math.inf:
            share = (record_store.records["period"][-(period.count or 1) :] == number).sum() / (period.count or 1)
        progress.stage = group_run.stages[max(number, 1) - 1].name
        progress.step = "Draining" if self._stop or at_s >= period.end_s else "Measuring" if number else "WarmingUp"
        progress.sent, progress.failed, progress.in_flight = (
            record_store.count + record_store.in_flight,
            record_store.failed,
            record_store.in_flight,
        )
        if progress.stages:
            progress.percent = max(
                progress.percent, min(99, int(100 * (progress.stages_done + min(share, 1)) / progress.stages))
            )

    def _result(self, number: int) -> StageResult:
        stop = self._stop
        problems = [stop] if stop and (number == self._last or stop.effect == "Invalid") else []
        # In a thread, so that heartbeats go on while millions of records are sorted.
        result: StageResult = gevent.get_hub().threadpool.apply(analyse, (self._group_run, number, problems))
        following = result.window.drained if number < self._last else None
        result.server = stage_figures(self._monitor.scraper.series, result.window, "Scrape", following)
        return result
