"""Measures stages, again where they are invalid, and adds them and their totals to the target's result."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import gevent
import numpy as np

from latbench.analysis.attempts import faults_of, is_worth_repeating
from latbench.analysis.coverage import drain_problem
from latbench.analysis.give_ups import give_ups, not_freed_problem
from latbench.analysis.group_run import WARMUP, GroupRun, tally
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import Records
from latbench.errors import CannotMeasure
from latbench.plan.planner import Planner
from latbench.reasons import FaultReason, ProblemKind
from latbench.result.run import Tally, TargetResult, Totals
from latbench.result.stage import DiscardedAttempt, Problem, StageResult
from latbench.runner.group_runner import EarlyStop, GroupRunner
from latbench.runner.saver import Saver
from latbench.runner.target_monitor import TargetMonitor
from latbench.runner.worker_pool import WorkerPool
from latbench.server_metrics.traffic import OtherRequests, Snapshot, generated_tokens, other_requests
from latbench.spec.load import Stage

_PAUSE_S = 1
"""Before the second attempt. It grows with each, so that one disturbance does not spoil them all."""
_ABANDONED = Problem.of(ProblemKind.ABANDONED, "stopped, as its figures were no longer needed")

Review = Callable[[GroupRun, StageResult], bool]
"""Sees a stage before it is kept. True has it measured again, whatever load.maxAttempts says."""


@dataclass
class _Attempt:
    """One run of a stage group."""

    group_run: GroupRun
    lead_in: int
    """How many of its first stages an earlier attempt has measured. They run only to lead into the others."""
    may_repeat: bool
    stages: list[StageResult] = field(default_factory=list)
    kept: int = 0
    """How many of `stages` are settled: the lead-in, and those in the result."""
    repeat: bool = False


class StageRunner:
    def __init__(
        self,
        planner: Planner,
        worker_pool: WorkerPool,
        monitor: TargetMonitor,
        result: TargetResult,
        saver: Saver,
        on_group_run: Callable[[GroupRun], None] | None,
    ) -> None:
        self._planner = planner
        self._worker_pool = worker_pool
        self._monitor = monitor
        self._result = result
        self._saver = saver
        self._on_group_run = on_group_run
        self._spec = planner.spec
        self.others = OtherRequests(0)
        """Other clients' requests during the latest attempt."""
        self.unsettled: GroupRun | None = None
        """The load under way, which is not in the totals yet."""
        self._discarded: dict[str, list[DiscardedAttempt]] = defaultdict(list)
        self._drain_problem: Problem | None = None

    def measure(
        self,
        stages: list[Stage],
        warmup_s: float,
        early_stop: EarlyStop | None = None,
        review: Review | None = None,
        keep_token_times: bool = False,
    ) -> GroupRun:
        """Runs a stage group until its stages are valid or the attempts are used up. Returns the last attempt."""
        stages_before, attempt_number = len(self._result.stages), 1
        for shown_number in itertools.count(1):  # It also counts the attempts that a review asked for.
            self._show_attempt(shown_number)
            lead_in = len(self._result.stages) - stages_before
            may_repeat = attempt_number < self._spec.load.max_attempts
            attempt = _Attempt(self._plan(stages, warmup_s), lead_in, may_repeat, kept=lead_in)
            attempt.group_run.stage_group.keep_token_times = keep_token_times
            try:
                self._run(attempt, early_stop)
                if review and review(attempt.group_run, attempt.stages[-1]):
                    attempt.repeat = True
                    continue
            except BaseException:
                attempt.repeat = False
                raise
            finally:
                self._settle(attempt)
            if not attempt.repeat:
                break
            gevent.sleep(_PAUSE_S * attempt_number)
            attempt_number += 1
        self._monitor.progress.attempt = None
        return attempt.group_run

    def _show_attempt(self, number: int) -> None:
        """The percentage goes back to where the stage began."""
        progress = self._monitor.progress
        progress.attempt = number if number > 1 else None
        if progress.attempt and progress.stages:
            progress.percent = 100 * progress.stages_done // progress.stages

    def send_checks(self, count: int, should_stop: Callable[[GroupRun], bool]) -> GroupRun:
        """Sends unmeasured one-token requests, one at a time. Their replies also show that the queue has drained."""
        group_run = self._plan([Stage(name="server-check", concurrency=1, requests=count)], warmup_s=0)
        for template in group_run.stage_group.periods[1].templates:
            template.output_tokens, template.turns = [1], 1
            template.images, template.batch_sizes = None, [1] if template.batch_sizes else []
            template.is_recorded, template.give_up_share = False, 0
        group_run.discarded_periods = {WARMUP, 1}

        def stop_early(group_run: GroupRun, _: float) -> Problem | None:
            return _ABANDONED if should_stop(group_run) else None

        try:
            list(GroupRunner(group_run, self._worker_pool, self._monitor, stop_early).run())
        finally:
            self._add_to_totals(group_run)
        self._raise_if_disturbed()
        self._drain_problem = None
        return group_run

    def _plan(self, stages: list[Stage], warmup_s: float) -> GroupRun:
        stage_group = self._planner.stage_group(stages, warmup_s)
        group_run = GroupRun(self._spec, stages, stage_group, RecordStore(self._worker_pool.size))
        block_size = (self._result.setup.cache_config or {}).get("block_size", "")
        group_run.cache_block_tokens = max(1, int(block_size)) if block_size.isdecimal() else 1
        group_run.replicas = self._monitor.replicas
        self.unsettled = group_run
        return group_run

    def _run(self, attempt: _Attempt, early_stop: EarlyStop | None) -> None:
        def stop_early(group_run: GroupRun, at_s: float) -> Problem | None:
            if attempt.repeat:
                return _ABANDONED
            return early_stop(group_run, at_s) if early_stop else None

        self._saver.wait()
        self._monitor.scrape()
        self._monitor.left_in_flight = 0
        before = self._monitor.scraper.latest
        for stage in GroupRunner(attempt.group_run, self._worker_pool, self._monitor, stop_early).run():
            if self._drain_problem and not attempt.stages:
                stage.problems.append(self._drain_problem)
            attempt.stages.append(stage)
            is_next = len(attempt.stages) == attempt.kept + 1
            if is_next and attempt.may_repeat and is_worth_repeating(stage, self._spec):
                attempt.repeat = True
            elif is_next and len(attempt.stages) < len(attempt.group_run.stages):
                self._keep(attempt, stage)  # at once, so that it outlasts a fault later in the stage group
        self._raise_if_disturbed()
        self._count_other_traffic(attempt, before)
        self._note_give_ups(attempt, before)
        self._drain_problem = drain_problem(attempt.group_run.record_store, self._monitor.left_in_flight)

    def _raise_if_disturbed(self) -> None:
        self._worker_pool.raise_if_lost()
        if eviction := self._monitor.target_state.eviction:
            raise CannotMeasure(FaultReason.TARGET_EVICTED, eviction.problem().message)

    def _count_other_traffic(self, attempt: _Attempt, before: Snapshot) -> None:
        """Other clients' traffic can be counted only between idle moments, so joined stages share it by time."""
        ours = _max_served(attempt.group_run.record_store.records)
        self.others = others = other_requests(before, self._monitor.scraper.latest, ours)
        total_s = sum(stage.window.seconds for stage in attempt.stages)
        for stage in attempt.stages:
            if not stage.server:
                continue
            share = stage.window.seconds / total_s if total_s else 1
            is_known = others.at_least > 0 or not others.uncertainty
            stage.server.other_requests = math.ceil(others.at_least * share) if is_known else None
            if others.uncertainty and stage.server.source:
                message = f"other clients' requests could not all be counted: {others.uncertainty}"
                stage.problems.append(Problem.of(ProblemKind.OTHER_TRAFFIC_UNKNOWN, message))

    def _note_give_ups(self, attempt: _Attempt, before: Snapshot) -> None:
        is_alone = not (self.others.at_least or self.others.has_unseen_pods)
        generated = generated_tokens(before, self._monitor.scraper.latest) if is_alone else None
        found = give_ups(attempt.group_run.record_store.records, generated, self._spec.workload.stream)
        for stage in attempt.stages:
            stage.give_ups = found
            if problem := not_freed_problem(found):
                stage.problems.append(problem)

    def _keep(self, attempt: _Attempt, stage: StageResult) -> None:
        stage.discarded_attempts = self._discarded.pop(stage.name, None)
        attempt.kept += 1
        self._result.stages.append(stage)
        self._result.setup.timestamps = stage.client.timestamps or self._result.setup.timestamps
        self._monitor.progress.stages_done += 1
        self._saver.save()

    def _settle(self, attempt: _Attempt) -> None:
        """Keeps or discards the stages that are still open, and accounts for the attempt's requests."""
        open_stages = attempt.stages[attempt.kept :]
        for stage in open_stages:
            if attempt.repeat:
                # A valid stage is discarded with the invalid one that leads into it.
                faults = faults_of(stage) or faults_of(open_stages[0])
                start = stage.window.start - stage.window.warmup_seconds
                self._discarded[stage.name].append(DiscardedAttempt(start=start, problems=faults))
            elif _ABANDONED not in stage.problems or not stage.valid:
                self._keep(attempt, stage)
        attempt.group_run.discarded_periods = set(_discarded_periods(attempt))
        self._add_to_totals(attempt.group_run)

    def _add_to_totals(self, group_run: GroupRun) -> None:
        self.unsettled = None
        self._result.totals = totals = self._result.totals or Totals()
        records = group_run.record_store.records
        periods = records["period"]
        discarded = np.isin(periods, list(group_run.discarded_periods))
        warmup = ~discarded & (periods == WARMUP)
        cooldown = ~discarded & (periods == group_run.cooldown_number)
        totals.warmup += tally(records[warmup])
        totals.measured += tally(records[~(discarded | warmup | cooldown)])
        if cooldown.any():
            totals.cooldown = (totals.cooldown or Tally()) + tally(records[cooldown])
        if discarded.any():
            totals.discarded = (totals.discarded or Tally()) + tally(records[discarded])
        if self._on_group_run:
            self._on_group_run(group_run)


def _discarded_periods(attempt: _Attempt) -> Iterator[int]:
    """The numbers of the periods whose requests are in no result."""
    yield from range(1, attempt.lead_in + 1)
    if attempt.repeat:
        yield from range(attempt.kept + 1, attempt.group_run.cooldown_number + 1)
        if attempt.kept == attempt.lead_in:
            yield WARMUP


def _max_served(records: Records) -> Tally:
    """The most that the server did for us. A reply that broke off or was not counted may have run to its limit."""
    served = tally(records)
    if served.inputs:  # vLLM and SGLang count each input as a request.
        unanswered = served.inputs - int(records["inputs"][records["ok"]].sum())
        return Tally(requests=served.inputs, failed=unanswered, inputs=served.inputs)
    longest = np.maximum(records["output_tokens"], records["planned_output_tokens"])
    tokens = np.where(records["ok"] & records["counted"], records["output_tokens"], longest)
    served.output_tokens = int(tokens.sum(dtype=np.int64))
    return served
