"""Runs a search as stages, and reads each stage's records as evidence."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from latbench.analysis.attempts import faults_of
from latbench.analysis.figures import is_sampled, latencies_ms
from latbench.analysis.group_run import WARMUP, GroupRun, ends_s
from latbench.analysis.records import Records
from latbench.capacity.evidence import (
    ERRORS,
    QUEUE,
    Margin,
    ObjectiveSamples,
    Probe,
    ProbeOutcome,
    Traffic,
    burst_margin,
    error_margin,
    latency_margin,
    queue_margin,
    should_abandon,
)
from latbench.capacity.finding import stage_name
from latbench.capacity.guided import GuidedSearch
from latbench.capacity.model_input import (
    goals_of,
    named_objectives,
    observation_of,
    planned_lengths,
    stated_kv_tokens,
    why_not_covered,
)
from latbench.capacity.search import MAX_LEVEL, within
from latbench.driver import RunConfig
from latbench.errors import CannotMeasure
from latbench.latency import LATENCIES
from latbench.performance.steps import DoesNotFit
from latbench.plan.request_classes import all_classes, has_conversations, mean_turns_of
from latbench.reasons import FaultReason, ProblemKind, VerdictReason
from latbench.result.capacity import Capacity
from latbench.result.formatting import number
from latbench.result.stage import Problem, StageResult
from latbench.spec.load import Stage
from latbench.spec.search import Search
from latbench.verdict.rules import stage_failures

_STOPPING_S = 0.5
"""From the moment that a probe is due to be stopped until its workers have stopped."""
RunStage = Callable[[Stage, float, Callable[[GroupRun, float], Problem | None]], tuple[GroupRun, StageResult]]
"""Runs a stage on a drained server. It is given the seconds of warm-up, and a check that may stop it early."""


def find_capacity(
    search: Search,
    run_config: RunConfig,
    run: RunStage,
    compute: Callable[[Callable[[], Any]], Any] = lambda work: work(),
    show_estimate: Callable[[float | None], None] = lambda rate: None,
    cache_config: dict[str, str] | None = None,
    budget_left_s: Callable[[], float] = lambda: math.inf,
) -> Iterator[Capacity]:
    """Before each probe, what stands if the search is interrupted there; and last, what it found.

    `compute` is given the work that can take seconds. That is always between probes.
    `cache_config` is what the server's metrics say of its KV cache.
    Raises CannotMeasure if the time that the budget leaves is too short for the next probe.
    """
    spec = run_config.spec
    search = search.model_copy(update={"max": min(search.max or MAX_LEVEL, _allowed_level(search, run_config))})
    guided = GuidedSearch(
        search, goals_of(spec), why_not_covered(spec), has_conversations(spec), stated_kv_tokens(cache_config)
    )
    while isinstance(wanted := guided.next_probe(), Probe):
        yield guided.capacity("Interrupted")
        if not (probe := within(wanted, left_s := budget_left_s())):
            message = f"its share of the budget leaves {max(left_s, 0):.0f} s, too little for the search's next probe"
            raise CannotMeasure(FaultReason.BUDGET_EXHAUSTED, f"{message}; raise the budget")
        name = stage_name(len(guided.history) + 1, probe)
        stage = Stage.model_validate({"name": name, probe.by.lower(): probe.level, "requests": probe.requests})
        warmup_s = probe.warmup_s if guided.history else min(spec.load.warmup.seconds, guided.left_s / 4)
        early_stop = _ProbeEarlyStop(probe, guided.left_s)
        group_run, result = run(stage, warmup_s, early_stop)
        load_s = early_stop.discarded_s + result.window.drained - group_run.origin
        if result.has_problem(ProblemKind.TIME_LIMIT):
            found = guided.capacity("Budget")
            yield found.model_copy(update={"probes": found.probes + 1, "load_seconds": found.load_seconds + load_s})
            return
        outcome = _outcome(probe, group_run, result, load_s)
        if (queue := outcome.margins.get(QUEUE)) and queue.failed:
            message = f"the queue was growing by {number(queue.excess * 1000)} ms of work each second"
            result.problems.append(Problem.of(ProblemKind.QUEUE_GROWING, message))
        compute(partial(_learn, guided, outcome, group_run, result))
        show_estimate(guided.estimated_rate)
    yield compute(partial(guided.capacity, wanted))


def _learn(guided: GuidedSearch, outcome: ProbeOutcome, group_run: GroupRun, result: StageResult) -> None:
    observation = planned = None
    if guided.uses_model:
        try:
            observation, planned = observation_of(outcome, group_run, result), planned_lengths(group_run)
        except DoesNotFit as error:
            guided.give_up_model(str(error))
    guided.add(outcome, observation, planned)


def _allowed_level(search: Search, run_config: RunConfig) -> float:
    """The administrator's cap on the rate counts every turn, while a probe's rate counts conversations."""
    if search.by == "Concurrency":
        return run_config.max_concurrency or MAX_LEVEL
    if not run_config.max_rate:
        return MAX_LEVEL
    turns = max(map(mean_turns_of, all_classes(run_config.spec)))
    return run_config.max_rate / turns


class _ProbeEarlyStop:
    """Watches every attempt at one probe."""

    def __init__(self, probe: Probe, left_s: float) -> None:
        self.discarded_s = 0.0
        """The load time of the attempts before the latest."""
        self._probe, self._left_s, self._seen = probe, left_s, 0
        self._group_run: GroupRun | None = None

    def __call__(self, group_run: GroupRun, at_s: float) -> Problem | None:
        if group_run is not self._group_run:
            if self._group_run:
                self.discarded_s += float(ends_s(self._group_run.record_store.records).max(initial=0))
            self._group_run, self._seen = group_run, 0
        if self.discarded_s + at_s > self._left_s - _STOPPING_S:
            return Problem.of(ProblemKind.TIME_LIMIT, "stopped at load.search.timeLimit")
        # Looking only after each 5% more requests keeps the work in proportion to the probe.
        if self._probe.purpose == "Ramp" or group_run.record_store.count <= 1.05 * self._seen:
            return None
        self._seen, records = group_run.record_store.count, _ended(group_run)
        objectives = [samples for _, samples in _samples(group_run, records)]
        planned = round(_turns(group_run) * (group_run.stages[0].requests or 0))
        # Over the first few requests, a burst of arrivals looks like an overload.
        queue = _queue(group_run, records) if len(records) > planned / 10 else None
        if should_abandon(self._probe, planned, objectives, queue):
            message = "the search abandoned this probe once it had clearly failed, and cut off its open requests"
            return Problem.of(ProblemKind.ABANDONED, message)
        return None


def _turns(group_run: GroupRun) -> float:
    return max(template.mean_turns for template in group_run.stage_group.periods[1].templates)


def _ended(group_run: GroupRun) -> Records:
    """The measured requests in the order sent, without those that were open when the probe was stopped."""
    records = group_run.record_store.records
    records = records[(records["period"] == 1) & ~records["cut_off"] & (ends_s(records) <= group_run.stopped_s)]
    return np.take(records, np.argsort(records["start_s"]))


def _samples(group_run: GroupRun, records: Records) -> Iterator[tuple[str, ObjectiveSamples]]:
    for name, goal, class_index in named_objectives(group_run.spec):
        if not LATENCIES[goal.metric].is_pooled:
            own = records if class_index is None else records[records["class_index"] == class_index]
            values_ms = np.nan_to_num(latencies_ms(own, goal.metric)[is_sampled(own, goal.metric)], nan=math.inf)
            if LATENCIES[goal.metric].is_per_session:
                share = len(values_ms) / max(int(records["ends_session"].sum()), 1)
            else:
                share = len(own) / max(len(records), 1)
            if len(values_ms):
                yield name, ObjectiveSamples(goal.percentile, goal.max.ms, values_ms, share)


def _queue(group_run: GroupRun, records: Records, is_over: bool = False) -> Margin | None:
    """A closed loop has no queue to grow. Later turns are left out, since they are longer."""
    if not group_run.stages[0].rate:
        return None
    first = records[records["ok"] & (records["turn"] == 0)]
    sent_s, took_s = first["start_s"], latencies_ms(first, "e2e") / 1e3
    if is_over and not group_run.stage_group.periods[WARMUP].end_s:
        return burst_margin(sent_s, took_s)
    return queue_margin(sent_s, took_s, _traffic(group_run) if is_over else None)


def _traffic(group_run: GroupRun) -> Traffic:
    records = group_run.record_store.records
    # A request that got no reply has only its planned lengths.
    prompt_tokens, output_tokens = (
        np.where(records["ok"], records[column], records[f"planned_{column}"])
        for column in ("prompt_tokens", "output_tokens")
    )
    return Traffic(records["start_s"], ends_s(records), prompt_tokens, output_tokens)


def _gap_margins(group_run: GroupRun) -> Iterator[tuple[str, Margin]]:
    """Gaps between tokens are pooled, so they have no order by which to tell their noise."""
    for name, goal, class_index in named_objectives(group_run.spec):
        if not LATENCIES[goal.metric].is_pooled:
            continue
        found_ms = group_run.record_store.gaps(1).sample_ms(class_index).percentile(goal.percentile)
        if found_ms:
            margin = latency_margin(ObjectiveSamples(goal.percentile, goal.max.ms, np.array([found_ms])))
            yield name, margin._replace(failed=found_ms > goal.max.ms)


def _margins(group_run: GroupRun, result: StageResult) -> dict[str, Margin]:
    records, spec = _ended(group_run), group_run.spec
    margins = {name: latency_margin(samples) for name, samples in _samples(group_run, records)}
    margins.update(_gap_margins(group_run))
    if len(records):
        margins[ERRORS] = error_margin(int((~records["ok"]).sum()), len(records), spec.max_error_rate)
    if queue := _queue(group_run, records, is_over=True):
        margins[QUEUE] = queue
    if any(margin.failed for margin in margins.values()):
        return margins
    # The stage may have failed for a cause that no margin shows, as when abortWhen ended it.
    for reason, message in stage_failures(result, spec.max_error_rate):
        if reason != VerdictReason.OBJECTIVE_MISSED:
            return margins | {reason: Margin(1, 0, failed=True)}
        # An objective with too few samples, such as that of a rare class, does not fail the probe.
        if result.enough_samples:
            return margins | {message: Margin(1, 0, failed=True)}
    return margins


def has_failed(group_run: GroupRun, result: StageResult) -> bool:
    return any(margin.failed for margin in _margins(group_run, result).values())


def _outcome(probe: Probe, group_run: GroupRun, result: StageResult, load_s: float) -> ProbeOutcome:
    records = _ended(group_run)
    busy_s = float(records["took_ms"].sum(dtype=np.float64)) / 1e3 / max(1, int((records["turn"] == 0).sum()))
    thinking_s = max((each.mean_turns - 1) * each.think_s for each in group_run.stage_group.periods[1].templates)
    return ProbeOutcome(
        probe,
        _margins(group_run, result),
        latency_s=max(busy_s + thinking_s, 1e-4),
        load_s=load_s,
        enough_samples=result.enough_samples,
        valid=result.valid,
        fault=next((fault.message for fault in faults_of(result)), ""),
    )
