"""Builds one stage's result from the records of its stage group."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from latbench.analysis.across_replies import correct_records
from latbench.analysis.coverage import coverage_problems, describe_failures
from latbench.analysis.figures import UNMEASURED_WHEN_BUFFERED, summarise
from latbench.analysis.group_run import WARMUP, GroupRun, ends_s
from latbench.analysis.percentiles import Sample
from latbench.analysis.record_store import PooledGaps, RecordStore
from latbench.analysis.records import ITL_SAMPLE, Records
from latbench.analysis.steadiness import MAX_SAMPLING_ERROR
from latbench.analysis.throughput import throughput, timeline
from latbench.analysis.turn_groups import turn_groups
from latbench.analysis.validity import client_figures, instrument_problems
from latbench.analysis.warnings import is_buffered, reply_problems
from latbench.latency import LATENCIES, SESSION_METRICS
from latbench.reasons import ErrorKind, ProblemKind
from latbench.result.stage import Failure, Figures, Problem, StageLoad, StageResult, Window
from latbench.spec.load import Stage
from latbench.spec.objective import Objective

MAX_ERROR_KINDS = 10
_MIN_SAMPLED_STREAMS = 30


class _Unsent(NamedTuple):
    """Requests that were planned, and held back because the stage was stopped."""

    requests: int
    count_as_slow: bool
    """Whether they count against an objective. False where the stage was stopped for another cause than overload."""


def _stage_records(group_run: GroupRun, number: int) -> Records:
    """A copy of the stage's records, with `reusable_tokens` cut to what a prefix cache could have held."""
    all_records = group_run.record_store.records
    in_stage = all_records["period"] == number
    has_prefix = all_records["prefix_group"] >= 0
    # The first request with a shared prefix is the one that fills the cache, which holds whole blocks only.
    is_first_of_group = np.zeros(len(all_records), bool)
    if has_prefix.any():
        _, first_indices = np.unique(all_records["prefix_group"], return_index=True)
        is_first_of_group[first_indices] = True
    records: Records = all_records[in_stage]
    records["reusable_tokens"] -= records["reusable_tokens"] % group_run.cache_block_tokens
    records["reusable_tokens"][(is_first_of_group & has_prefix)[in_stage]] = 0
    return records


def _figures(
    name: str,
    records: Records,
    gaps_ms: Sample | None,
    unsent: _Unsent,
    objectives: Sequence[Objective] = (),
    detailed: bool = False,
) -> Figures:
    ended = records[~records["cut_off"]]
    slow_unsent = unsent.requests if unsent.count_as_slow else 0
    figures = summarise(name, ended, gaps_ms, slow_unsent, objectives, detailed)
    gave_up = int(records["gave_up"].sum())
    figures.requests.planned = len(records) - gave_up + unsent.requests
    figures.requests.cut_off = len(records) - gave_up - len(ended) or None
    figures.requests.gave_up = gave_up or None
    return figures


def _class_figures(
    group_run: GroupRun, number: int, records: Records, unsent: _Unsent, gaps: PooledGaps | None
) -> list[Figures] | None:
    class_table = group_run.stage_group.periods[number].class_table
    classes = []
    for index, request_class in enumerate(group_run.spec.workload.mix or []):
        class_unsent = unsent._replace(requests=round(unsent.requests * class_table.count(index) / len(class_table)))
        class_records = records[records["class_index"] == index]
        gaps_ms = gaps.sample_ms(class_index=index) if gaps else None
        objectives = request_class.objectives or []
        classes.append(_figures(request_class.name, class_records, gaps_ms, class_unsent, objectives))
    return classes or None


def _turn_figures(records: Records, gaps: PooledGaps | None) -> list[Figures] | None:
    if not records["turn"].any():
        return None
    turns = []
    for name, group in turn_groups(int(records["turn"].max())).items():
        own = records[(records["turn"] >= group.start) & (records["turn"] < group.stop)]
        if len(own):
            _erase_sessions(own)
            turns.append(_figures(name, own, gaps.sample_ms(turns=group) if gaps else None, _Unsent(0, False)))
    return turns


def _erase_sessions(records: Records) -> None:
    records["ends_session"] = False
    for metric in SESSION_METRICS:
        records[LATENCIES[metric].column] = np.nan


def _load(stage: Stage, is_replay: bool) -> StageLoad:
    arrivals: Literal["Poisson", "Constant", "Gamma", "Replay"] | None = None
    if is_replay:
        arrivals = "Replay"
    elif not stage.concurrency:
        arrivals = stage.arrivals or "Poisson"
    return StageLoad(rate=stage.rate, ramp_to=stage.ramp_to, arrivals=arrivals, concurrency=stage.concurrency)


def _errors(store: RecordStore, number: int) -> list[Failure]:
    """The commonest first. A server can make up hundreds of kinds, so the rarest are counted as one."""
    errors = [
        Failure(kind=kind, count=count, example=example) for kind, (count, example) in store.errors[number].items()
    ]
    errors.sort(key=lambda error: -error.count)
    rarest = errors[MAX_ERROR_KINDS:]
    if len(rarest) > 1:
        count = sum(error.count for error in rarest)
        example = f"{rarest[0].kind}: {rarest[0].example}"
        errors[MAX_ERROR_KINDS:] = [Failure(kind=ErrorKind.OTHER, count=count, example=example)]
    return errors


def _window_bounds_s(group_run: GroupRun, number: int) -> tuple[float, float]:
    """Where the window starts and ends in the stage group. It is empty if the stage was stopped in its warm-up."""
    period = group_run.stage_group.periods[number]
    end_s = min(period.end_s, group_run.stopped_s)
    if period.end_s == np.inf:  # A closed loop with a number of requests ends with its last reply.
        last_reply_s = float(ends_s(group_run.record_store.records_of(number)).max(initial=period.start_s))
        end_s = min(end_s, last_reply_s + 1e-6)
    return min(period.start_s, end_s), end_s


def _window(group_run: GroupRun, number: int, start_s: float, end_s: float) -> Window:
    records = group_run.record_store.records
    is_first, is_last = number == 1, number == len(group_run.stages)
    was_stopped = group_run.stopped_s < group_run.stage_group.periods[number].end_s
    drained_s = float(ends_s(records).max(initial=end_s)) if is_last or was_stopped else end_s
    cooldown_starts_s = records["start_s"][records["period"] == group_run.cooldown_number]
    has_cooldown = is_last and len(cooldown_starts_s) > 0
    return Window(
        start=group_run.origin + start_s,
        seconds=end_s - start_s,
        warmup_seconds=start_s if is_first else 0,
        cooldown_seconds=max(0, float(cooldown_starts_s.max()) - end_s) if has_cooldown else None,
        drained=group_run.origin + drained_s,
        after=group_run.idle_at if is_first else group_run.origin + start_s,
    )


def _detailed_stop(group_run: GroupRun, number: int, stop: Problem) -> Problem:
    """The problem that stopped the stage, with the final counts of errors, and whether it came outside the window."""
    store, periods = group_run.record_store, group_run.stage_group.periods
    sentences, error_kind = [stop.message], stop.error_kind
    if stop.kind == ProblemKind.ERRORS_RAN_AWAY:
        failing_periods = [period for period in (number, WARMUP, group_run.cooldown_number) if store.errors[period]]
        sentences += [describe_failures(group_run, period) for period in failing_periods]
        if failing_periods:
            error_kind = store.commonest_error(failing_periods[0])
    if stop.effect == "Failed" and group_run.stopped_s < periods[1].start_s:
        sentences.append("the stage ended in its warm-up, so no request was measured")
    if stop.effect == "Failed" and group_run.stopped_s >= periods[-1].end_s:
        sentences.append("the window had ended, so only the cool-down was cut short")
    return stop.model_copy(update={"message": "; ".join(sentences), "error_kind": error_kind})


def _problems_in_records(
    group_run: GroupRun, number: int, stage: StageResult, records: Records, gaps: PooledGaps, buffered: bool
) -> Iterator[Problem]:
    store = group_run.record_store
    is_itl_sampled = gaps.sampled and int(records["sampled"].sum()) >= _MIN_SAMPLED_STREAMS
    untimed_share = 0 if buffered else store.untimed_gap_share(number, is_itl_sampled)
    health = list(store.health[number].values())
    yield from instrument_problems(stage, records, health, untimed_share, group_run.spec.load.timing_tolerance)
    if is_itl_sampled:
        message = f"a worker was too busy to time every token, so ITL is from a random 1 in {ITL_SAMPLE} of the streams"
        yield Problem.of(ProblemKind.ITL_SAMPLED, message)
    yield from reply_problems(stage, records, buffered)
    yield from coverage_problems(group_run, number, stage, records)


def _erase_buffered_latencies(store: RecordStore, number: int) -> None:
    """Goodput, a search and the CSV read the records, and must not use a latency that the stage leaves out."""
    in_stage = store.records["period"] == number
    for metric in UNMEASURED_WHEN_BUFFERED:
        if not LATENCIES[metric].is_pooled:
            store.records[LATENCIES[metric].column][in_stage] = np.nan


def analyse(group_run: GroupRun, number: int, problems: list[Problem]) -> StageResult:
    """The result of the stage that is period `number`. `problems` are those for which the coordinator stopped it."""
    store = group_run.record_store
    correct_records(store)
    period, stage = group_run.stage_group.periods[number], group_run.stages[number - 1]
    records = _stage_records(group_run, number)
    if not (group_run.stage_group.cooldown or group_run.stage_group.periods[-1].finish_conversations):
        _erase_sessions(records)  # Only the shorter ones had the time to end.
    start_s, end_s = _window_bounds_s(group_run, number)
    seconds = end_s - start_s
    sent_in_window = ((store.records["start_s"] >= start_s) & (store.records["start_s"] < end_s)).sum()
    offered_per_s = sent_in_window / seconds if seconds else 0
    unsent = _Unsent(
        requests=max(0, (period.count or 0) - int((records["turn"] == 0).sum())),
        count_as_slow=all(problem.kind == ProblemKind.OVERLOADED for problem in problems),
    )

    gaps = store.gaps(number)
    gaps_ms = gaps.sample_ms()
    buffered = is_buffered(records, gaps_ms)
    if buffered:
        _erase_buffered_latencies(store, number)
    usable_gaps, usable_gaps_ms = (None, None) if buffered else (gaps, gaps_ms)

    figures = _figures(stage.name or "", records, usable_gaps_ms, unsent, group_run.spec.objectives or [], True)
    stopped_early = group_run.stopped_s < period.end_s
    is_imprecise = group_run.sampling_error > MAX_SAMPLING_ERROR and not stopped_early
    result = StageResult(
        **dict(figures),
        **(throughput(group_run, number, start_s, end_s) if seconds else {}),
        classes=_class_figures(group_run, number, records, unsent, usable_gaps),
        turns=_turn_figures(records, usable_gaps),
        valid=True,
        judged=stage.judge,
        stopped_early=stopped_early or None,
        sampling_error=group_run.sampling_error if is_imprecise else None,
        load=_load(stage, is_replay=period.trace_columns is not None),
        window=_window(group_run, number, start_s, end_s),
        errors=_errors(store, number),
        client=client_figures(records, list(store.health[number].values()), len(store.latest), offered_per_s),
        timeline=timeline(group_run, start_s, end_s) if seconds else None,
    )
    result.problems = [_detailed_stop(group_run, number, problem) for problem in problems]
    result.problems += _problems_in_records(group_run, number, result, records, gaps, buffered)
    result.valid = all(problem.effect != "Invalid" for problem in result.problems)
    return result
