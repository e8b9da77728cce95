"""Measures one target from start to end."""

import logging
import time
from collections.abc import Callable

import gevent
from msgspec.structs import replace

from latbench import __version__
from latbench.analysis.group_run import Course
from latbench.driver import Assignment, Measurements, Site
from latbench.errors import BadInput, CannotMeasure
from latbench.plan.commands import Briefing, Reroute
from latbench.protocol.config import Route
from latbench.result.run import MEASUREMENT_METHOD, Fault, Setup, TargetResult
from latbench.runner.preparation import check_workers, prepare_run
from latbench.runner.saver import Saver
from latbench.runner.search import SearchRunner
from latbench.runner.stage_runner import StageRunner
from latbench.runner.target_monitor import Watch
from latbench.runner.worker_pool import Fleet
from latbench.server_metrics.analysis import attach_server_figures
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
        workload = self._spec.workload
        setup = Setup(latbench_version=__version__, api=workload.api, stream=workload.stream)
        setup.measurement_method = MEASUREMENT_METHOD
        setup.workers, setup.seed = fleet.size, self._spec.load.seed
        tolerance = self._spec.load.timing_tolerance
        setup.timing_tolerance_ms, setup.timing_tolerance_share = tolerance.absolute.ms, tolerance.relative
        self._result = TargetResult(name=assignment.target, setup=setup)
        self._saver = Saver(site, self._result)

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
        self._saver.join()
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

    def _reroute(self, route: Route) -> None:
        """Tells the workers where the target is now. `route` also holds what preflight found out."""
        if urls := self._watch.now.urls:
            is_one_service = len(urls) == 1 and len(self._watch.now.pods) > 1
            self._fleet.order(Reroute(replace(route, urls=urls, balanced_by_connection=is_one_service)))

    def _measure(self) -> None:
        fleet, watch = self._fleet, self._watch
        route = self._route()
        planner = prepare_run(self._assignment, route, watch, self._result)
        planner.keep_ids = self._on_course is not None
        self._saver.save()
        dataset = self._spec.workload.dataset
        fleet.muster(Briefing(0, fleet.size, planner.material.rows, verbatim=bool(dataset and dataset.verbatim)))
        check_workers(fleet, route, watch)
        watch.on_move = lambda: self._reroute(route)
        watch.on_move()
        stages = planner.stages()
        watch.progress.stages = len(stages) or None
        runner = StageRunner(planner, fleet, watch, self._result, self._saver, self._on_course)
        if search := self._spec.load.search:
            SearchRunner(search, self._assignment, runner, watch, self._result).run(self._saver)
        while remaining := stages[len(self._result.stages) :]:
            runner.measure(first_leg(remaining), self._spec.load.warmup.seconds)
        self._result.ended = time.time()
        watch.scrape()
