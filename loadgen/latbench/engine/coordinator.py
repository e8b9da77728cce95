"""Measures one target from start to end."""

import logging
import time
from collections.abc import Callable

import gevent
from gevent.util import wrap_errors
from msgspec.structs import replace

from latbench import __version__
from latbench.analysis.course import Course, tally
from latbench.analysis.ledger import Ledger
from latbench.assignment import Assignment, Measurements, Site
from latbench.capacity.probing import find_capacity
from latbench.engine.fleet import Fleet
from latbench.engine.lap import Lap, Umpire
from latbench.engine.preparation import check_workers, prepare_run
from latbench.engine.watch import Watch
from latbench.errors import BadInput, CannotMeasure
from latbench.metrics.analysis import attach_server_figures
from latbench.metrics.findings import shared_with_others
from latbench.planning.orders import Briefing, Reroute, Route
from latbench.planning.planner import Planner
from latbench.result.run import MEASUREMENT_METHOD, Fault, Setup, TargetResult, Totals
from latbench.result.stage import StageResult
from latbench.spec.load import Stage
from latbench.spec.search import Search
from latbench.spec.stages import first_leg


def _own_fault(error: BaseException) -> Fault:
    return Fault(reason="InternalError", message=f"latbench itself failed: {error!r}")


class Coordinator:
    def __init__(
        self, assignment: Assignment, site: Site, fleet: Fleet, on_course: Callable[[Course], None] | None = None
    ) -> None:
        """`on_course` is given each leg's records when the leg ends."""
        self._assignment, self._site, self._fleet, self._on_course = assignment, site, fleet, on_course
        self._spec = assignment.spec
        self._watch = Watch(assignment, site)
        self._unsaved = False
        self._saving = gevent.spawn(self._save_until_current)
        workload = self._spec.workload
        setup = Setup(latbench_version=__version__, api=workload.api, stream=workload.stream)
        setup.measurement_method = MEASUREMENT_METHOD
        setup.workers, setup.seed = fleet.size, self._spec.load.seed
        tolerance = self._spec.load.timing_tolerance
        setup.timing_tolerance_ms, setup.timing_tolerance_share = tolerance.absolute.ms, tolerance.relative
        self._result = TargetResult(name=assignment.target, setup=setup)

    def run(self) -> TargetResult:
        """Never raises for a fault in measuring: that is part of the result."""
        following = gevent.spawn(self._watch.follow_site)
        scraping = gevent.spawn(self._watch.follow_server)
        measuring = gevent.spawn(self._measure_or_explain)
        gevent.wait([following, measuring], count=1)
        if following.exception:  # the stages so far must not pass for the whole run
            self._result.error = _own_fault(following.exception)
        cancelled = not measuring.ready()
        gevent.killall([following, measuring, scraping])
        self._fleet.dismiss()
        self._saving.join()
        result = attach_server_figures(self._result, self._watch.scraper.series, "Scrape")
        self._site.save(Measurements(target=result, finished=True, cancelled=cancelled))
        return result

    def _measure_or_explain(self) -> None:
        try:
            self._measure()
        except CannotMeasure as error:
            self._result.error = Fault(reason=error.reason, message=str(error))
        except BadInput as error:
            self._result.error = Fault(reason="BadInput", message=str(error))
        except Exception as error:
            logging.exception("latbench itself failed")
            self._result.error = _own_fault(error)

    def _route(self) -> Route:
        assignment, target = self._assignment, self._assignment.target_spec
        return Route(
            self._watch.now.urls,
            chat=self._spec.workload.api == "Chat",
            headers={header.name: header.value for header in target.headers or [] if header.value is not None},
            key_variable=assignment.key_variable,
            header_variables=assignment.header_variables,
            ca_file=assignment.ca_file,
            server_name=self._watch.now.server_name,
            may_use_proxy=target.url is not None,
            reuse_connections=self._spec.load.reuse_connections,
        )

    def _measure(self) -> None:
        fleet, watch = self._fleet, self._watch
        route = self._route()
        planner = prepare_run(self._assignment, route, watch, self._result)
        planner.keep_ids = self._on_course is not None
        self._save()
        dataset = self._spec.workload.dataset
        fleet.muster(Briefing(0, fleet.size, planner.material.rows, verbatim=bool(dataset and dataset.verbatim)))
        check_workers(fleet, route, watch)
        watch.on_move = lambda: fleet.order(Reroute(replace(route, urls=watch.now.urls))) if watch.now.urls else None
        watch.on_move()
        stages = planner.stages()
        watch.progress.stages = len(stages) or None
        if search := self._spec.load.search:
            self._search(planner, search)
        while remaining := stages[len(self._result.stages) :]:
            self._run_leg(planner, first_leg(remaining), self._spec.load.warmup.seconds)
        self._result.ended = time.time()
        watch.scrape()

    def _search(self, planner: Planner, search: Search) -> None:
        """A search overloads the server on purpose, which others who use it would feel."""

        def refuse_if(shared: bool) -> None:
            if shared and not (search.allow_other_traffic or self._assignment.managed):
                raise CannotMeasure(
                    "OtherTraffic",
                    "the server has other traffic, and a search would overload it; measure a copy"
                    " (vllm.fromDeployment), or set load.search.allowOtherTraffic",
                )

        def probe(stage: Stage, warmup_s: float, umpire: Umpire) -> tuple[Course, StageResult]:
            course = self._run_leg(planner, [stage], warmup_s, umpire)
            refuse_if(shared_with_others(self._result.stages[-1]))
            return course, self._result.stages[-1]

        refuse_if(self._watch.sees_other_traffic())
        for capacity in find_capacity(search, self._assignment, probe):
            self._result.capacity = capacity
            self._save()

    def _run_leg(self, planner: Planner, stages: list[Stage], warmup_s: float, umpire: Umpire | None = None) -> Course:
        result = self._result
        self._await_saves()
        result.totals = totals = result.totals or Totals()
        course = Course(self._spec, stages, planner.leg(stages, warmup_s), Ledger(self._fleet.size))
        block = (result.setup.cache_config or {}).get("block_size", "")
        course.replicas, course.cache_block_tokens = self._watch.replicas, int(block) or 1 if block.isdecimal() else 1
        try:
            for stage in Lap(course, self._fleet, self._watch, umpire).run():
                result.stages.append(stage)
                result.setup.timestamps = stage.client.timestamps or result.setup.timestamps
                self._watch.progress.stages_done += 1
                self._save()
        finally:
            records = course.ledger.records
            totals.warmup += tally(records[records["segment"] == 0])
            totals.measured += tally(records[records["segment"] > 0])
            if self._on_course:
                self._on_course(course)
        self._fleet.raise_if_lost()
        if eviction := self._watch.now.eviction:
            raise CannotMeasure(eviction.problem().kind, eviction.problem().message)
        return course

    def _save(self) -> None:
        """Beside the load, which must be looked after even while a save waits for the API server."""
        self._unsaved = True
        if self._saving.ready():
            self._await_saves()
            self._saving = gevent.spawn(wrap_errors((BadInput, CannotMeasure), self._save_until_current))

    def _await_saves(self) -> None:
        if error := self._saving.get():
            raise error

    def _save_until_current(self) -> None:
        while self._unsaved:
            self._unsaved = False
            self._site.save(Measurements(target=self._result))
