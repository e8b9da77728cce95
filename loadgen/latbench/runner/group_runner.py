"""Drives the workers through one leg, and yields each stage's result as soon as it is complete."""

import math
import time
from collections.abc import Callable, Iterator

import gevent

from latbench.analysis.abort import Lookout
from latbench.analysis.group_run import Course
from latbench.analysis.pacing import Pacer
from latbench.analysis.stage import analyse
from latbench.plan.commands import Go, Retime, Stop
from latbench.result.stage import Problem, StageResult
from latbench.runner.target_monitor import Watch
from latbench.runner.worker_pool import Fleet, lost_message
from latbench.server_metrics.analysis import stage_figures

_CHECK_S = 0.25
Umpire = Callable[[Course, float], Problem | None]
"""Given the seconds since the leg began, may end it early."""


class Lap:
    def __init__(self, course: Course, fleet: Fleet, watch: Watch, umpire: Umpire | None = None) -> None:
        self._course, self._fleet, self._watch, self._umpire = course, fleet, watch, umpire
        self._segments = course.leg.segments
        self._lookout = Lookout(course.spec.load.abort_when, course.ledger)
        self._pacer = Pacer(course)
        self._scrapes: dict[float, gevent.Greenlet] = {}
        self._stop: Problem | None = None
        self._is_measured = False
        """Whether every measured request has ended."""
        self._last = len(course.stages)
        self._began_s = 0.0

    def run(self) -> Iterator[StageResult]:
        course, fleet, watch, ledger = self._course, self._fleet, self._watch, self._course.ledger
        fleet.order(course.leg)
        fleet.wait_until_ready()
        course.idle_at = time.time()
        watch.scrape()
        busy_before = watch.scraper.busy() or 0
        fleet.order(Go())
        course.origin, self._began_s = time.time(), time.monotonic()
        self._scrape_at_edges(0)
        results: list[StageResult] = []
        check_at_s = 0.0
        try:
            while not self._is_over():
                if (report := fleet.receive(_CHECK_S)) and report[1]:
                    ledger.add(report[0], report[1])
                    self._end_cooldown_if_measured()
                if (at_s := time.monotonic() - self._began_s) >= check_at_s:
                    check_at_s = at_s + _CHECK_S
                    self._pace(at_s)
                    self._check(at_s)
                    self._show(at_s)
                    while len(results) + 1 < min(ledger.settled, self._last):
                        results.append(self._result(len(results) + 1))
                        yield results[-1]
        finally:
            gevent.killall(list(self._scrapes.values()))
        self._check(time.monotonic() - self._began_s, ended=True)
        watch.scrape()
        if (ledger.failed or ledger.cut_off) and not fleet.lost:
            watch.wait_until_drained(busy_before)
        yield from [self._result(number) for number in range(len(results) + 1, self._last + 1)]

    def _scrape_at_edges(self, at_s: float) -> None:
        for edge_s in set(self._course.leg.ends_s) - {0, math.inf} - self._scrapes.keys():
            self._scrapes[edge_s] = gevent.spawn_later(max(0, edge_s - at_s), self._watch.scrape)

    def _pace(self, at_s: float) -> None:
        if not self._stop and self._pacer.update(at_s):
            self._fleet.order(Retime(self._course.leg.ends_s))
            self._scrape_at_edges(at_s)

    def _end_cooldown_if_measured(self) -> None:
        """Its open requests are drained, so that our totals agree with the server's counters."""
        if not self._is_measured and self._course.ledger.settled >= len(self._segments):
            self._is_measured = True
            if self._course.leg.cooldown and not self._stop:
                self._fleet.order(Stop())

    def _is_over(self) -> bool:
        latest = enumerate(self._course.ledger.latest)
        segments = self._course.leg.segment_count
        return all(batch.settled == segments or worker in self._fleet.lost for worker, batch in latest)

    def _number_at(self, at_s: float) -> int:
        return max(number for number, segment in enumerate(self._segments) if segment.start_s <= at_s)

    def _check(self, at_s: float, ended: bool = False) -> None:
        """Once all is sent, only a fault of the instrument still counts."""
        course, last = self._course, self._segments[-1]
        if lost := self._fleet.find_lost():
            stop = Problem(kind="WorkerLost", effect="Invalid", message=lost_message(len(lost), self._fleet.size))
        elif self._stop:
            return
        elif eviction := self._watch.now.eviction:
            stop = eviction.problem()
        else:
            found = self._lookout.check(at_s, open_ended=bool(last.concurrency))
            ended = ended or self._is_measured
            in_window = not ended and at_s < last.end_s
            found = found or (self._umpire(course, at_s) if self._umpire and in_window else None)
            is_sending = in_window or (not ended and course.leg.cooldown is not None)
            if not found or (not is_sending and found.effect != "Invalid"):
                return
            stop = found
        if stop != self._stop:
            self._stop, course.stopped_s = stop, min(at_s, course.stopped_s)
            self._last = max(1, self._number_at(course.stopped_s))
            self._fleet.order(Stop(cut=stop.kind in ("WorkerLost", "TargetEvicted", "Abandoned")))

    def _show(self, at_s: float) -> None:
        course, progress = self._course, self._watch.progress
        ledger, number = course.ledger, self._number_at(min(at_s, course.stopped_s))
        segment = self._segments[max(number, 1)]
        since_s = segment.start_s if number > 1 else 0
        share = (at_s - since_s) / (segment.end_s - since_s)
        if self._segments[0].provisional or segment.provisional:
            share /= 2  # Its end may yet move, and the percentage never falls.
        if number and segment.end_s == math.inf:
            share = (ledger.records["segment"][-(segment.count or 1) :] == number).sum() / (segment.count or 1)
        progress.stage = course.stages[max(number, 1) - 1].name
        progress.step = "Draining" if self._stop or at_s >= segment.end_s else "Measuring" if number else "WarmingUp"
        progress.sent, progress.failed, progress.in_flight = (
            ledger.count + ledger.in_flight,
            ledger.failed,
            ledger.in_flight,
        )
        if progress.stages:
            progress.percent = max(
                progress.percent, min(99, int(100 * (progress.stages_done + min(share, 1)) / progress.stages))
            )

    def _result(self, number: int) -> StageResult:
        stop = self._stop
        problems = [stop] if stop and (number == self._last or stop.effect == "Invalid") else []
        # In a thread, so that heartbeats go on while millions of records are sorted.
        result: StageResult = gevent.get_hub().threadpool.apply(analyse, (self._course, number, problems))
        following = result.window.drained if number < self._last else None
        result.server = stage_figures(self._watch.scraper.series, result.window, "Scrape", following)
        return result
