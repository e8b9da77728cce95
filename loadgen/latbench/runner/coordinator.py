"""Measures one target from start to end: preflight, then its stages or its search."""

import logging
import time
from collections.abc import Callable

import gevent
from msgspec.structs import replace

from latbench import __version__
from latbench.analysis.group_run import GroupRun
from latbench.driver import Driver, Measurements, Replies, RunConfig
from latbench.errors import BadInput, CannotMeasure
from latbench.estimate import expected_search_s, expected_stages_s
from latbench.plan.commands import UpdateTarget, WorkerConfig
from latbench.protocol.config import ClientConfig
from latbench.reasons import FaultReason
from latbench.result.run import MEASUREMENT_METHOD, Fault, Setup, TargetResult
from latbench.result.tuning import Trial
from latbench.runner.meter import update_meter
from latbench.runner.preparation import check_workers, prepare_run
from latbench.runner.saver import Saver
from latbench.runner.search import SearchRunner
from latbench.runner.stage_runner import StageRunner
from latbench.runner.target_monitor import TargetMonitor
from latbench.runner.worker_pool import WorkerPool
from latbench.server_metrics.analysis import with_server_figures
from latbench.spec.stages import first_stage_group
from latbench.tuning.trials import PlannedTrial, record_trial

_METER_S = 0.5


def _internal_fault(error: BaseException) -> Fault:
    return Fault(reason=FaultReason.INTERNAL_ERROR, message=f"latbench itself failed: {error!r}")


class Coordinator:
    def __init__(
        self,
        run_config: RunConfig,
        driver: Driver,
        worker_pool: WorkerPool,
        on_group_run: Callable[[GroupRun], None] | None = None,
    ) -> None:
        """`on_group_run` is given each stage group's records when the stage group ends."""
        self._run_config = run_config
        self._driver = driver
        self._worker_pool = worker_pool
        self._on_group_run = on_group_run
        self._spec = spec = run_config.spec
        self._monitor = TargetMonitor(run_config, driver)
        setup = Setup(
            latbench_version=__version__,
            measurement_method=MEASUREMENT_METHOD,
            api=spec.workload.api,
            stream=spec.workload.is_streamed,
            workers=worker_pool.size,
            seed=spec.load.seed,
            timing_tolerance_ms=spec.load.timing_tolerance.absolute.ms,
            timing_tolerance_share=spec.load.timing_tolerance.relative,
        )
        self._result = TargetResult(name=run_config.target, setup=setup)
        self._saver = Saver(driver, self._result)
        self._runner: StageRunner | None = None
        self._began_at = 0.0
        """The Unix time at which the search or the latest stage group began."""
        self._stages_s: float | None = None
        """How long that stage group and the later ones should take."""
        self._replies: Replies | None = None
        self._trial: Trial | None = None

    def run(self) -> TargetResult:
        """Never raises for a fault in measuring: that is part of the result."""
        following = gevent.spawn(self._monitor.follow_driver)
        scraping = gevent.spawn(self._monitor.follow_server)
        measuring = gevent.spawn(self._measure_or_record_fault)
        metering = gevent.spawn(self._await_end_of_budget)
        gevent.wait([following, measuring, metering], count=1)
        if error := following.exception or metering.exception:  # the stages so far must not pass for the whole run
            self._result.error = _internal_fault(error)
        cancelled = not measuring.ready()
        if cancelled and metering.successful():
            self._result.error = metering.value
        gevent.killall([following, measuring, scraping, metering])
        self._update_meter()
        self._add_estimate()
        self._worker_pool.shutdown()
        self._saver.join()
        result = with_server_figures(self._result, self._monitor.scraper.series, "Scrape")
        self._driver.save(
            Measurements(target=result, finished=True, cancelled=cancelled, trial=self._trial, replies=self._replies)
        )
        return result

    def _update_meter(self) -> Fault | None:
        expected_s, capacity = self._stages_s, self._result.capacity
        if (search := self._spec.load.search) and capacity:
            expected_s = expected_search_s(self._spec, search, gave_up_model=bool(capacity.why_no_model))
        unsettled = self._runner.unsettled if self._runner else None
        return update_meter(self._monitor, self._result, unsettled, self._began_at + (expected_s or 0))

    def _await_end_of_budget(self) -> Fault:
        while not (fault := self._update_meter()):
            gevent.sleep(_METER_S)
        return fault

    def _add_estimate(self) -> None:
        """A search that did not finish says where it was heading."""
        capacity, estimate = self._result.capacity, self._monitor.progress.capacity_estimate
        if capacity and self._result.interrupted and estimate:
            capacity.message += f"; its probes pointed to about {estimate:g} requests/s, which is not confirmed"

    def _measure_or_record_fault(self) -> None:
        try:
            self._measure()
        except CannotMeasure as error:
            self._result.error = Fault(reason=error.reason, message=str(error))
        except BadInput as error:
            self._result.error = Fault(reason=FaultReason.BAD_INPUT, message=str(error))
        except Exception as error:
            logging.exception("latbench itself failed")
            self._result.error = _internal_fault(error)

    def _client_config(self) -> ClientConfig:
        run_config, target = self._run_config, self._run_config.target_spec
        return ClientConfig(
            self._monitor.target_state.urls,
            api_name=self._spec.workload.api,
            headers={header.name: header.value for header in target.headers or [] if header.value is not None},
            key_variable=run_config.key_variable,
            header_variables=run_config.header_variables,
            ca_file=run_config.ca_file,
            server_name=self._monitor.target_state.server_name,
            may_use_proxy=target.url is not None,
            reuse_connections=self._spec.load.reuse_connections,
        )

    def _update_workers_target(self, client_config: ClientConfig) -> None:
        """Tells the workers where the target is now. `client_config` also holds what preflight found out."""
        state = self._monitor.target_state
        if state.urls:
            is_one_service = len(state.urls) == 1 and len(state.pods) > 1
            updated = replace(client_config, urls=state.urls, balanced_by_connection=is_one_service)
            self._worker_pool.broadcast(UpdateTarget(updated))

    def _measure(self) -> None:
        worker_pool, monitor = self._worker_pool, self._monitor
        client_config = self._client_config()
        planner, self._replies = prepare_run(self._run_config, client_config, monitor, self._result)
        planner.keep_ids = self._on_group_run is not None
        self._saver.save()
        dataset = self._spec.workload.dataset
        verbatim = bool(dataset and dataset.verbatim)
        input_data = planner.input_data
        worker_pool.wait_for_workers(WorkerConfig(0, worker_pool.size, input_data.rows, verbatim, input_data.recording))
        check_workers(worker_pool, client_config, monitor)
        monitor.on_target_change = lambda: self._update_workers_target(client_config)
        monitor.on_target_change()
        only = self._run_config.repeat and self._run_config.repeat.stages
        stages = [stage for stage in planner.stages() if not only or stage.name in only]
        monitor.progress.stages = len(stages) or None
        runner = StageRunner(planner, worker_pool, monitor, self._result, self._saver, self._on_group_run)
        self._runner, self._began_at = runner, time.time()
        if search := self._spec.load.search:
            SearchRunner(search, self._run_config, runner, monitor, self._result).run(self._saver)
        while remaining := stages[len(self._result.stages) :]:
            self._began_at, self._stages_s = time.time(), expected_stages_s(self._spec, remaining)
            runner.measure(first_stage_group(remaining), self._spec.load.warmup.seconds)
        self._result.ended = time.time()
        monitor.scrape()
        if search and (trial := self._run_config.trial):
            # Its predictions are made in a thread, so that heartbeats go on. The operator knows how long it took.
            arguments = trial.target.managed, PlannedTrial(trial.candidate, trial.kind, search), self._result, 0
            self._trial = gevent.get_hub().threadpool.apply(record_trial, arguments)
