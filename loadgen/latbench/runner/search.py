"""Runs a capacity search: keeps it off a server that others use, and takes no outage for an overload."""

import math
import time

import gevent

from latbench import engines
from latbench.analysis.group_run import GroupRun
from latbench.capacity.outage import outage_errors, silence_s, usual_wait_s
from latbench.capacity.probing import find_capacity, has_failed
from latbench.driver import RunConfig
from latbench.errors import CannotMeasure
from latbench.reasons import FaultReason, ProblemKind, http_error_kind
from latbench.result.run import TargetResult
from latbench.result.stage import Problem, StageResult
from latbench.runner.group_runner import EarlyStop
from latbench.runner.saver import Saver
from latbench.runner.stage_runner import StageRunner
from latbench.runner.target_monitor import TargetMonitor
from latbench.server_metrics.findings import shared_with_others
from latbench.server_metrics.traffic import Traffic
from latbench.spec.load import Stage
from latbench.spec.search import Search
from latbench.verdict.budget import time_left_s

MIN_CHECK_REQUESTS = 8
"""Enough that a gateway is likely to pass one to a replica that is down."""
MIN_CHECK_S = 5
_CHECK_PAUSE_S = 2


class SearchRunner:
    def __init__(
        self, search: Search, run_config: RunConfig, runner: StageRunner, monitor: TargetMonitor, result: TargetResult
    ) -> None:
        self._search, self._run_config = search, run_config
        self._runner, self._monitor, self._result = runner, monitor, result
        self._is_guarded = not (search.allow_other_traffic or run_config.managed)
        self._idle_wait_s = 0.0
        self._waited_s = 0.0
        self._repeated_probes: set[str] = set()
        self._overload_errors: set[str] = set()
        """The kinds of error with which this server has been seen to shed load."""

    def run(self, saver: Saver) -> None:
        self._monitor.scraper.ask_again()
        try:
            # The model is fitted in a thread, so that heartbeats go on.
            compute = gevent.get_hub().threadpool.apply
            cache_config = self._result.setup.cache_config
            for capacity in find_capacity(
                self._search,
                self._run_config,
                self._probe,
                compute,
                self._show_estimate,
                cache_config,
                self._budget_left_s,
            ):
                self._result.capacity = capacity
                saver.save()
        except CannotMeasure as error:
            if not self._result.stages:
                self._result.capacity = None
            elif self._result.capacity and error.reason == FaultReason.SERVER_UNAVAILABLE:
                self._result.capacity.message += ", as the server had an outage"
            raise

    def _budget_left_s(self) -> float:
        allowance, spend = self._monitor.target_state.allowance, self._result.spend
        return time_left_s(allowance, spend) if allowance and spend else math.inf

    def _show_estimate(self, rate: float | None) -> None:
        self._monitor.progress.capacity_estimate = None if rate is None else float(f"{rate:.3g}")

    def _probe(self, stage: Stage, warmup_s: float, early_stop: EarlyStop) -> tuple[GroupRun, StageResult]:
        if self._is_guarded and not self._result.stages:
            _refuse_unless_idle(self._monitor.look_for_other_traffic())
        so_far = self._result.capacity
        fits_a_model = self._search.by == "Rate" and not (so_far and so_far.why_no_model)
        group_run = self._runner.measure([stage], warmup_s, early_stop, self._review, keep_token_times=fits_a_model)
        return group_run, self._result.stages[-1]

    def _review(self, group_run: GroupRun, probe: StageResult) -> bool:
        """After each attempt at a probe, and so before the next. True has the probe repeated."""
        met_an_outage = self._met_an_outage(group_run, probe)
        if self._is_guarded:
            _refuse_unless_idle(self._traffic_after(probe))
        return met_an_outage

    def _traffic_after(self, probe: StageResult) -> Traffic:
        others, latest = self._runner.others, self._monitor.scraper.latest
        if shared_with_others(probe):
            return Traffic("Busy", f"it finished {others.at_least} requests of other clients during {probe.name}")
        if others.has_unseen_pods and probe.valid:
            return Traffic("Unknown", others.uncertainty or "")
        if not (others.at_least or others.uncertainty or latest.unread or latest.in_flight):
            return Traffic("Idle")
        traffic = self._monitor.look_for_other_traffic()
        if traffic.state == "Unknown" and self._wait_for_server():
            return self._monitor.look_for_other_traffic()
        return traffic

    def _met_an_outage(self, group_run: GroupRun, probe: StageResult) -> bool:
        """A probe that fails with signs of an outage is repeated once. If they return, its load is their cause."""
        self._idle_wait_s = self._idle_wait_s or usual_wait_s(group_run.record_store.records)
        errors, failed = outage_errors(group_run), has_failed(group_run, probe)
        silent_s = silence_s(group_run, self._idle_wait_s) if failed else None
        found_down = None
        if errors or silent_s or self._monitor.left_in_flight is None:
            try:
                found_down = self._wait_for_server()
            except CannotMeasure as error:
                if error.reason == FaultReason.SERVER_UNAVAILABLE:
                    _invalidate(probe, str(error))
                raise
        if not failed or probe.has_problem(ProblemKind.TIME_LIMIT):
            return False
        if probe.name in self._repeated_probes:
            if not (silent_s or found_down):
                self._overload_errors |= errors.keys()
            return False
        signs = [_describe(kind, example) for kind, example in errors.items() if kind not in self._overload_errors]
        if silent_s:
            signs.append(f"no token for {silent_s:.1f} s")
        if not (sign := next(iter(signs), found_down)):
            return False
        self._repeated_probes.add(probe.name)
        _invalidate(probe, f"the server may have had an outage ({sign}), which says nothing of its capacity")
        self._monitor.scraper.accept_restart()
        return True

    def _wait_for_server(self) -> str | None:
        """Returns once it answers: with what was wrong at first, or None if it answered at once."""
        began = time.monotonic()
        limit_s = min(self._search.recovery_timeout.seconds, self._search.time_limit.seconds - self._waited_s)
        first_trouble = trouble = self._check_server(began + limit_s)
        while trouble:
            if (waited_s := time.monotonic() - began) >= limit_s:
                setting = "recoveryTimeout" if limit_s == self._search.recovery_timeout.seconds else "timeLimit"
                raise CannotMeasure(
                    FaultReason.SERVER_UNAVAILABLE,
                    f"the server had an outage, and did not recover within {waited_s:.0f} s ({trouble}); read its log."
                    f" Raise load.search.{setting} if it needs longer, or set load.search.max if the load crashed it",
                )
            gevent.sleep(_CHECK_PAUSE_S)
            trouble = self._check_server(began + limit_s)
        if first_trouble:
            self._waited_s += time.monotonic() - began
            self._monitor.scraper.accept_restart()
        return first_trouble

    def _check_server(self, deadline: float) -> str | None:
        """What is wrong with the server, if anything."""
        count = max(MIN_CHECK_REQUESTS, len(self._monitor.target_state.urls))
        deadline = max(deadline, time.monotonic() + MIN_CHECK_S + 2 * count * self._idle_wait_s)

        def is_rate_limited(group_run: GroupRun) -> bool:
            return http_error_kind(429) in group_run.record_store.errors[1]

        def has_answer(group_run: GroupRun) -> bool:
            return bool(outage_errors(group_run)) or is_rate_limited(group_run) or time.monotonic() > deadline

        group_run = self._runner.send_checks(count, should_stop=has_answer)
        if errors := outage_errors(group_run):
            return _describe(*errors.popitem())
        return "it sends no reply" if time.monotonic() > deadline and not is_rate_limited(group_run) else None


def _describe(kind: str, example: str) -> str:
    return f"{kind}: {example[:200]}"


def _invalidate(probe: StageResult, message: str) -> None:
    probe.valid = False
    probe.problems.append(Problem.of(ProblemKind.SERVER_UNAVAILABLE, message))


def _refuse_unless_idle(traffic: Traffic) -> None:
    """A search overloads the server on purpose, which others who use it would feel."""
    if traffic.state == "Busy":
        raise CannotMeasure(
            FaultReason.OTHER_TRAFFIC,
            f"the server has other traffic ({traffic.evidence}), and a search would overload it; measure a copy"
            " (vllm.fromDeployment or sglang.fromDeployment), or set load.search.allowOtherTraffic",
        )
    if traffic.state == "Unknown":
        raise CannotMeasure(
            FaultReason.OTHER_TRAFFIC_UNKNOWN,
            f"latbench cannot tell whether the server has other traffic ({traffic.evidence}), and a search would"
            " overload it; set load.search.allowOtherTraffic if that is acceptable, or show latbench the server's"
            f" /metrics: set the target's podSelector, or {engines.enable_metrics_advice()}",
        )
