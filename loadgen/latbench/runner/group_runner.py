"""Drives the workers through one stage group, and yields each stage's result as soon as it is complete."""

import math
import time
from collections.abc import Callable, Iterator

import gevent

from latbench.analysis.abort import AbortMonitor
from latbench.analysis.group_run import WARMUP, GroupRun
from latbench.analysis.live import LiveMeter
from latbench.analysis.pacing import Pacer
from latbench.analysis.stage import analyse
from latbench.driver import Step
from latbench.plan.commands import Retime, Start, Stop
from latbench.reasons import ProblemKind
from latbench.result.stage import Problem, StageResult
from latbench.runner.target_monitor import TargetMonitor
from latbench.runner.worker_pool import WorkerPool
from latbench.server_metrics.analysis import stage_figures

_CHECK_S = 0.25
_STOPS_WITHOUT_DRAINING = (
    ProblemKind.WORKER_LOST,
    ProblemKind.TARGET_EVICTED,
    ProblemKind.ABANDONED,
    ProblemKind.TIME_LIMIT,
)
EarlyStop = Callable[[GroupRun, float], Problem | None]
"""Is given the seconds since the stage group began. It ends the stage group by returning a problem."""


class GroupRunner:
    def __init__(
        self, group_run: GroupRun, worker_pool: WorkerPool, monitor: TargetMonitor, early_stop: EarlyStop | None = None
    ) -> None:
        self._group_run = group_run
        self._worker_pool = worker_pool
        self._monitor = monitor
        self._early_stop = early_stop
        self._stage_group = group_run.stage_group
        self._periods = group_run.stage_group.periods
        self._store = group_run.record_store
        self._abort_monitor = AbortMonitor(group_run.spec.load.abort_when, self._store)
        self._pacer = Pacer(group_run)
        self._live_meter = LiveMeter(group_run)
        self._scrapes: dict[float, gevent.Greenlet] = {}
        self._stop: Problem | None = None
        """Why the load was stopped early, if it was."""
        self._is_measured = False
        """Whether every measured request has ended."""
        self._last_stage = len(group_run.stages)
        """The number of the last stage that gets a result. A stop lowers it."""

    def run(self) -> Iterator[StageResult]:
        self._worker_pool.broadcast(self._stage_group)
        self._worker_pool.wait_until_ready()
        self._group_run.idle_at = time.time()
        self._monitor.scrape()
        in_flight_before = self._monitor.scraper.busy() or 0
        self._worker_pool.broadcast(Start())
        self._group_run.origin, began_s = time.time(), time.monotonic()
        self._scrape_at_period_ends(0)
        next_stage, next_check_s = 1, 0.0
        try:
            while not self._is_over():
                self._receive_batch()
                at_s = time.monotonic() - began_s
                if at_s < next_check_s:
                    continue
                next_check_s = at_s + _CHECK_S
                self._pace(at_s)
                self._stop_if_needed(at_s)
                self._update_progress(at_s)
                while next_stage < min(self._store.settled, self._last_stage):
                    yield self._stage_result(next_stage)
                    next_stage += 1
        finally:
            self._monitor.progress.live = None
            gevent.killall(list(self._scrapes.values()))
        self._stop_if_needed(time.monotonic() - began_s, is_over=True)
        self._monitor.scrape()
        if (self._store.failed or self._store.cut_off) and not self._worker_pool.lost:
            self._monitor.wait_until_drained(in_flight_before)
        yield from [self._stage_result(number) for number in range(next_stage, self._last_stage + 1)]

    def _receive_batch(self) -> None:
        report = self._worker_pool.receive(_CHECK_S)
        if not report:
            return
        worker, batch = report
        if batch:
            self._store.add(worker, batch)
            self._end_cooldown_if_measured()

    def _scrape_at_period_ends(self, at_s: float) -> None:
        for end_s in self._stage_group.ends_s:
            if 0 < end_s < math.inf and end_s not in self._scrapes:
                self._scrapes[end_s] = gevent.spawn_later(max(0, end_s - at_s), self._monitor.scrape)

    def _pace(self, at_s: float) -> None:
        if not self._stop and self._pacer.update(at_s):
            self._worker_pool.broadcast(Retime(self._stage_group.ends_s))
            self._scrape_at_period_ends(at_s)

    def _end_cooldown_if_measured(self) -> None:
        """Its open requests are drained, so that our totals agree with the server's counters."""
        if not self._is_measured and self._store.settled >= len(self._periods):
            self._is_measured = True
            if self._stage_group.cooldown and not self._stop:
                self._worker_pool.broadcast(Stop())

    def _is_over(self) -> bool:
        return all(
            batch.settled == self._stage_group.period_count or worker in self._worker_pool.lost
            for worker, batch in enumerate(self._store.latest)
        )

    def _period_at(self, at_s: float) -> int:
        return max(number for number, period in enumerate(self._periods) if period.start_s <= at_s)

    def _stop_if_needed(self, at_s: float, is_over: bool = False) -> None:
        stop = self._reason_to_stop(at_s, is_over)
        if not stop or stop == self._stop:
            return
        self._stop = stop
        self._group_run.stopped_s = min(at_s, self._group_run.stopped_s)
        self._last_stage = max(1, self._period_at(self._group_run.stopped_s))
        self._worker_pool.broadcast(Stop(cut=stop.kind in _STOPS_WITHOUT_DRAINING))

    def _reason_to_stop(self, at_s: float, is_over: bool) -> Problem | None:
        """A lost worker replaces any earlier reason, and a time limit one that waits for the open requests.

        Once all is sent, only those two and what makes the stage invalid count.
        """
        if self._worker_pool.find_lost():
            return Problem.of(ProblemKind.WORKER_LOST, self._worker_pool.describe_lost())
        is_cut = self._stop and self._stop.kind in _STOPS_WITHOUT_DRAINING
        early = self._early_stop(self._group_run, at_s) if self._early_stop and not (is_over or is_cut) else None
        if early and early.kind == ProblemKind.TIME_LIMIT:
            return early
        if self._stop:
            return self._stop
        if eviction := self._monitor.target_state.eviction:
            return eviction.problem()
        last_period = self._periods[-1]
        is_measuring = not is_over and not self._is_measured
        in_window = is_measuring and at_s < last_period.end_s
        problem = self._abort_monitor.check(at_s, open_ended=bool(last_period.concurrency))
        if not problem and in_window:
            problem = early
        is_sending = in_window or (is_measuring and self._stage_group.cooldown is not None)
        if problem and (is_sending or problem.effect == "Invalid"):
            return problem
        return None

    def _update_progress(self, at_s: float) -> None:
        progress = self._monitor.progress
        number = self._period_at(min(at_s, self._group_run.stopped_s))
        stage_number = max(number, 1)  # The warm-up is shown as a part of the first stage.
        progress.stage = self._group_run.stages[stage_number - 1].name
        if self._stop or at_s >= self._periods[stage_number].end_s:
            progress.step = Step.DRAINING
        elif number == WARMUP:
            progress.step = Step.WARMING_UP
        else:
            progress.step = Step.MEASURING
        progress.in_flight = self._store.in_flight
        progress.sent = self._store.count + progress.in_flight
        progress.failed = self._store.failed
        progress.live = self._live_meter.update(number, at_s)
        if progress.stages:
            stages_done = progress.stages_done + min(self._share_done(number, at_s), 1)
            progress.percent = max(progress.percent, min(99, int(100 * stages_done / progress.stages)))

    def _share_done(self, number: int, at_s: float) -> float:
        """How far the stage has come, while period `number` runs."""
        period = self._periods[max(number, 1)]
        if number != WARMUP and period.end_s == math.inf:  # A closed loop with a number of requests
            count = period.count or 1
            return float((self._store.records["period"][-count:] == number).sum() / count)
        start_s = period.start_s if number > 1 else 0
        share = (at_s - start_s) / (period.end_s - start_s)
        if self._periods[WARMUP].provisional or period.provisional:
            return share / 2  # Its end may yet move, and the percentage never falls.
        return share

    def _stage_result(self, number: int) -> StageResult:
        stop = self._stop
        problems = [stop] if stop and (number == self._last_stage or stop.effect == "Invalid") else []
        # In a thread, so that heartbeats go on while millions of records are sorted.
        result: StageResult = gevent.get_hub().threadpool.apply(analyse, (self._group_run, number, problems))
        next_stage_at = result.window.drained if number < self._last_stage else None
        result.server = stage_figures(self._monitor.scraper.series, result.window, "Scrape", next_stage_at)
        return result
