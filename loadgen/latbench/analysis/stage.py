"""From a stage group's record store to one stage's result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from latbench.analysis.across_replies import correct_records
from latbench.analysis.coverage import coverage_problems, failures_in
from latbench.analysis.figures import summarise
from latbench.analysis.group_run import GroupRun, ends_s
from latbench.analysis.percentiles import Sample
from latbench.analysis.record_store import PooledGaps, RecordStore
from latbench.analysis.records import ITL_SAMPLE, Records
from latbench.analysis.steadiness import MAX_SAMPLING_ERROR
from latbench.analysis.throughput import throughput
from latbench.analysis.timeline import timeline
from latbench.analysis.validity import client_figures, instrument_problems
from latbench.analysis.warnings import caveats, is_buffered
from latbench.result.stage import Failure, Figures, Problem, StageLoad, StageResult, Window
from latbench.spec.load import Stage
from latbench.spec.objective import Objective

MAX_ERROR_KINDS = 10
_MIN_SAMPLED = 30


class _Unsent(NamedTuple):
    requests: int
    count_as_slow: bool
    """Against an objective. False where the stage was stopped for another cause than overload."""


def _own_records(group_run: GroupRun, number: int) -> Records:
    everything = group_run.record_store.records
    mine = everything["period"] == number
    # The first request with a shared prefix is the one that fills the cache, which holds whole blocks only.
    fills = np.zeros(len(everything), bool)
    if (everything["group"] >= 0).any():
        fills[np.unique(everything["group"], return_index=True)[1]] = True
    records: Records = everything[mine]
    records["reusable_tokens"] -= records["reusable_tokens"] % group_run.cache_block_tokens
    records["reusable_tokens"][fills[mine] & (records["group"] >= 0)] = 0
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
    figures = summarise(name, ended, gaps_ms, unsent.requests if unsent.count_as_slow else 0, objectives, detailed)
    figures.requests.planned = len(records) + unsent.requests
    figures.requests.cut_off = len(records) - len(ended) or None
    return figures


def _parts(
    group_run: GroupRun, number: int, records: Records, unsent: _Unsent, gaps: PooledGaps | None
) -> dict[str, list[Figures]]:
    """The figures of each class and of each turn."""
    mix, period = group_run.spec.workload.mix or [], group_run.stage_group.periods[number]
    parts: dict[str, list[Figures]] = {}
    for kind, shape in enumerate(mix):
        share = unsent._replace(
            requests=round(unsent.requests * period.class_table.count(kind) / len(period.class_table))
        )
        own, gaps_ms = records[records["kind"] == kind], gaps.sample_ms(kind=kind) if gaps else None
        parts.setdefault("classes", []).append(_figures(shape.name, own, gaps_ms, share, shape.objectives or []))
    for turn in np.unique(records["turn"]).tolist() if records["turn"].any() else []:
        own, gaps_ms = records[records["turn"] == turn], gaps.sample_ms(turn=turn) if gaps else None
        parts.setdefault("turns", []).append(_figures(f"turn-{turn + 1}", own, gaps_ms, _Unsent(0, False)))
    return parts


def _load(stage: Stage, replayed: bool) -> StageLoad:
    arrivals = "Replay" if replayed else None if stage.concurrency else stage.arrivals or "Poisson"
    return StageLoad(rate=stage.rate, ramp_to=stage.ramp_to, arrivals=arrivals, concurrency=stage.concurrency)


def _errors(record_store: RecordStore, number: int) -> list[Failure]:
    """The commonest first. A server can make up hundreds of kinds, so the rarest are counted as one."""
    kinds = sorted(record_store.errors[number].items(), key=lambda error: -error[1][0])
    errors = [Failure(kind=kind, count=count, example=example) for kind, (count, example) in kinds]
    if len(rest := errors[MAX_ERROR_KINDS:]) > 1:
        example = f"{rest[0].kind}: {rest[0].example}"
        errors[MAX_ERROR_KINDS:] = [Failure(kind="Other", count=sum(each.count for each in rest), example=example)]
    return errors


def _bounds_s(group_run: GroupRun, number: int) -> tuple[float, float]:
    """Where the window starts and ends in the stage group. A stage that was stopped in its warm-up has none."""
    period = group_run.stage_group.periods[number]
    end_s = min(period.end_s, group_run.stopped_s)
    if period.end_s == np.inf:  # a number of requests in a closed loop
        records = group_run.record_store.records
        end_s = min(end_s, float(ends_s(records[records["period"] == number]).max(initial=period.start_s)) + 1e-6)
    return min(period.start_s, end_s), end_s


def _window(group_run: GroupRun, number: int, start_s: float, end_s: float) -> Window:
    is_last = number == len(group_run.stages) or group_run.stopped_s < group_run.stage_group.periods[number].end_s
    records = group_run.record_store.records
    cooldown_starts_s = records["start_s"][records["period"] > len(group_run.stages)]
    has_cooled = number == len(group_run.stages) and len(cooldown_starts_s) > 0
    return Window(
        start=group_run.origin + start_s,
        seconds=end_s - start_s,
        warmup_seconds=start_s if number == 1 else 0,
        cooldown_seconds=max(0, float(cooldown_starts_s.max()) - end_s) if has_cooled else None,
        drained=group_run.origin
        + (float(ends_s(group_run.record_store.records).max(initial=end_s)) if is_last else end_s),
        after=group_run.idle_at if number == 1 else group_run.origin + start_s,
    )


def _with_counts(group_run: GroupRun, number: int, problem: Problem) -> Problem:
    """Adds the final counts to a stop for errors, and says so if a stop came outside the window."""
    details = []
    if problem.kind == "ErrorsRanAway":
        periods = (number, 0, len(group_run.stages) + 1)
        details = [failures for period in periods if (failures := failures_in(group_run, period))]
    if problem.effect == "Failed" and group_run.stopped_s < group_run.stage_group.periods[1].start_s:
        details.append("the stage ended in its warm-up, so no request was measured")
    if problem.effect == "Failed" and group_run.stopped_s >= group_run.stage_group.periods[-1].end_s:
        details.append("the window had ended, so only the cool-down was cut short")
    return problem.model_copy(update={"message": "; ".join([problem.message, *details])})


def _problems(
    group_run: GroupRun, number: int, stage: StageResult, records: Records, gaps: PooledGaps, buffered: bool
) -> Iterator[Problem]:
    record_store, tolerance = group_run.record_store, group_run.spec.load.timing_tolerance
    sampled = gaps.sampled and int(records["sampled"].sum()) >= _MIN_SAMPLED
    untimed_gaps = 0 if buffered else record_store.untimed_gap_share(number, sampled)
    yield from instrument_problems(stage, records, list(record_store.health[number].values()), untimed_gaps, tolerance)
    if sampled:
        message = f"a worker was too busy to time every token, so ITL is from a random 1 in {ITL_SAMPLE} of the streams"
        yield Problem(kind="ItlSampled", effect="Note", message=message)
    yield from caveats(stage, records, buffered)
    yield from coverage_problems(group_run, number, stage, records)


def analyse(group_run: GroupRun, number: int, problems: list[Problem]) -> StageResult:
    """The result of period `number`, given the problems that only the coordinator can know."""
    correct_records(group_run.record_store)
    record_store, period, stage = (
        group_run.record_store,
        group_run.stage_group.periods[number],
        group_run.stages[number - 1],
    )
    records, gaps = _own_records(group_run, number), record_store.gaps(number)
    start_s, end_s = _bounds_s(group_run, number)
    seconds, begun_s = end_s - start_s, record_store.records["start_s"]
    offered_per_s = ((begun_s >= start_s) & (begun_s < end_s)).sum() / seconds if seconds else 0
    unsent = _Unsent(
        requests=max(0, (period.count or 0) - int((records["turn"] == 0).sum())),
        count_as_slow=all(problem.kind == "Overloaded" for problem in problems),
    )
    buffered = is_buffered(records, gaps_ms := gaps.sample_ms())
    if buffered:
        # Goodput, a search and the CSV read the records, and must not use a TPOT that the stage leaves out.
        record_store.records["tpot_ms"][record_store.records["period"] == number] = np.nan
    objectives = group_run.spec.objectives or []
    is_imprecise = group_run.sampling_error > MAX_SAMPLING_ERROR and group_run.stopped_s >= period.end_s
    result = StageResult(
        **dict(_figures(stage.name or "", records, None if buffered else gaps_ms, unsent, objectives, detailed=True)),
        **_parts(group_run, number, records, unsent, None if buffered else gaps),
        **(throughput(group_run, number, start_s, end_s) if seconds else {}),
        valid=True,
        judged=stage.judge,
        stopped_early=group_run.stopped_s < period.end_s or None,
        sampling_error=group_run.sampling_error if is_imprecise else None,
        load=_load(stage, period.recording is not None),
        window=_window(group_run, number, start_s, end_s),
        errors=_errors(record_store, number),
        client=client_figures(
            records, list(record_store.health[number].values()), len(record_store.latest), offered_per_s
        ),
        timeline=timeline(group_run, start_s, end_s) if seconds else None,
    )
    result.problems = [_with_counts(group_run, number, problem) for problem in problems]
    result.problems += _problems(group_run, number, result, records, gaps, buffered)
    result.valid = all(problem.effect != "Invalid" for problem in result.problems)
    return result
