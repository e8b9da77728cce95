"""From a leg's ledger to one stage's result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from latbench.analysis.across_replies import correct_records
from latbench.analysis.coverage import coverage_problems, failures_in
from latbench.analysis.figures import summarise
from latbench.analysis.group_run import Course, ends_s
from latbench.analysis.percentiles import Sample
from latbench.analysis.record_store import Ledger, PooledGaps
from latbench.analysis.records import ITL_SAMPLE, Records
from latbench.analysis.throughput import throughput
from latbench.analysis.timeline import timeline
from latbench.analysis.validity import client_figures, instrument_problems
from latbench.analysis.warnings import caveats, is_buffered
from latbench.result.stage import Failure, Figures, Problem, StageLoad, StageResult, Window
from latbench.spec.load import Stage
from latbench.spec.objective import Objective

MOST_ERROR_KINDS = 10
_FEWEST_SAMPLED = 30


class _Unsent(NamedTuple):
    requests: int
    count_as_slow: bool
    """Against an objective. False where the stage was stopped for another cause than overload."""


def _own_records(course: Course, number: int) -> Records:
    everything = course.ledger.records
    mine = everything["segment"] == number
    # The first request with a shared prefix is the one that fills the cache, which holds whole blocks only.
    fills = np.zeros(len(everything), bool)
    if (everything["group"] >= 0).any():
        fills[np.unique(everything["group"], return_index=True)[1]] = True
    records: Records = everything[mine]
    records["reusable_tokens"] -= records["reusable_tokens"] % course.cache_block_tokens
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
    course: Course, number: int, records: Records, unsent: _Unsent, gaps: PooledGaps | None
) -> dict[str, list[Figures]]:
    """The figures of each class and of each turn."""
    mix, segment = course.spec.workload.mix or [], course.leg.segments[number]
    parts: dict[str, list[Figures]] = {}
    for kind, shape in enumerate(mix):
        share = unsent._replace(requests=round(unsent.requests * segment.picks.count(kind) / len(segment.picks)))
        own, gaps_ms = records[records["kind"] == kind], gaps.sample_ms(kind=kind) if gaps else None
        parts.setdefault("classes", []).append(_figures(shape.name, own, gaps_ms, share, shape.objectives or []))
    for turn in np.unique(records["turn"]).tolist() if records["turn"].any() else []:
        own, gaps_ms = records[records["turn"] == turn], gaps.sample_ms(turn=turn) if gaps else None
        parts.setdefault("turns", []).append(_figures(f"turn-{turn + 1}", own, gaps_ms, _Unsent(0, False)))
    return parts


def _load(stage: Stage, replayed: bool) -> StageLoad:
    arrivals = "Replay" if replayed else None if stage.concurrency else stage.arrivals or "Poisson"
    return StageLoad(rate=stage.rate, ramp_to=stage.ramp_to, arrivals=arrivals, concurrency=stage.concurrency)


def _errors(ledger: Ledger, number: int) -> list[Failure]:
    """The commonest first. A server can make up hundreds of kinds, so the rarest are counted as one."""
    kinds = sorted(ledger.errors[number].items(), key=lambda error: -error[1][0])
    errors = [Failure(kind=kind, count=count, example=example) for kind, (count, example) in kinds]
    if len(rest := errors[MOST_ERROR_KINDS:]) > 1:
        example = f"{rest[0].kind}: {rest[0].example}"
        errors[MOST_ERROR_KINDS:] = [Failure(kind="Other", count=sum(each.count for each in rest), example=example)]
    return errors


def _bounds_s(course: Course, number: int) -> tuple[float, float]:
    """Where the window starts and ends in the leg. A stage that was stopped in its warm-up has none."""
    segment = course.leg.segments[number]
    end_s = min(segment.end_s, course.stopped_s)
    if segment.end_s == np.inf:  # a number of requests in a closed loop
        records = course.ledger.records
        end_s = min(end_s, float(ends_s(records[records["segment"] == number]).max(initial=segment.start_s)) + 1e-6)
    return min(segment.start_s, end_s), end_s


def _window(course: Course, number: int, start_s: float, end_s: float) -> Window:
    is_last = number == len(course.stages) or course.stopped_s < course.leg.segments[number].end_s
    records = course.ledger.records
    cooldown_starts_s = records["start_s"][records["segment"] > len(course.stages)]
    has_cooled = number == len(course.stages) and len(cooldown_starts_s) > 0
    return Window(
        start=course.origin + start_s,
        seconds=end_s - start_s,
        warmup_seconds=start_s if number == 1 else 0,
        cooldown_seconds=max(0, float(cooldown_starts_s.max()) - end_s) if has_cooled else None,
        drained=course.origin + (float(ends_s(course.ledger.records).max(initial=end_s)) if is_last else end_s),
        after=course.idle_at if number == 1 else course.origin + start_s,
    )


def _with_counts(course: Course, number: int, problem: Problem) -> Problem:
    """Adds the final counts to a stop for errors, and says so if a stop came outside the window."""
    details = []
    if problem.kind == "ErrorsRanAway":
        segments = (number, 0, len(course.stages) + 1)
        details = [failures for segment in segments if (failures := failures_in(course, segment))]
    if problem.effect == "Failed" and course.stopped_s < course.leg.segments[1].start_s:
        details.append("the stage ended in its warm-up, so no request was measured")
    if problem.effect == "Failed" and course.stopped_s >= course.leg.segments[-1].end_s:
        details.append("the window had ended, so only the cool-down was cut short")
    return problem.model_copy(update={"message": "; ".join([problem.message, *details])})


def _problems(
    course: Course, number: int, stage: StageResult, records: Records, gaps: PooledGaps, buffered: bool
) -> Iterator[Problem]:
    ledger, tolerance = course.ledger, course.spec.load.timing_tolerance
    sampled = gaps.sampled and int(records["sampled"].sum()) >= _FEWEST_SAMPLED
    blurred = 0 if buffered else ledger.blurred_share(number, sampled)
    yield from instrument_problems(stage, records, list(ledger.health[number].values()), blurred, tolerance)
    if sampled:
        message = f"a worker was too busy to time every token, so ITL is from a random 1 in {ITL_SAMPLE} of the streams"
        yield Problem(kind="ItlSampled", effect="Note", message=message)
    yield from caveats(stage, records, buffered)
    yield from coverage_problems(course, number, stage, records)


def analyse(course: Course, number: int, problems: list[Problem]) -> StageResult:
    """The result of segment `number`, given the problems that only the coordinator can know."""
    correct_records(course.ledger)
    ledger, segment, stage = course.ledger, course.leg.segments[number], course.stages[number - 1]
    records, gaps = _own_records(course, number), ledger.gaps(number)
    start_s, end_s = _bounds_s(course, number)
    seconds, begun_s = end_s - start_s, ledger.records["start_s"]
    offered_per_s = ((begun_s >= start_s) & (begun_s < end_s)).sum() / seconds if seconds else 0
    unsent = _Unsent(
        requests=max(0, (segment.count or 0) - int((records["turn"] == 0).sum())),
        count_as_slow=all(problem.kind == "Overloaded" for problem in problems),
    )
    buffered = is_buffered(records, gaps_ms := gaps.sample_ms())
    if buffered:
        # Goodput, a search and the CSV read the records, and must not use a TPOT that the stage leaves out.
        ledger.records["tpot_ms"][ledger.records["segment"] == number] = np.nan
    objectives = course.spec.objectives or []
    result = StageResult(
        **dict(_figures(stage.name or "", records, None if buffered else gaps_ms, unsent, objectives, detailed=True)),
        **_parts(course, number, records, unsent, None if buffered else gaps),
        **(throughput(course, number, start_s, end_s) if seconds else {}),
        valid=True,
        judged=stage.judge,
        stopped_early=course.stopped_s < segment.end_s or None,
        load=_load(stage, segment.recording is not None),
        window=_window(course, number, start_s, end_s),
        errors=_errors(ledger, number),
        client=client_figures(records, list(ledger.health[number].values()), len(ledger.latest), offered_per_s),
        timeline=timeline(course, start_s, end_s) if seconds else None,
    )
    result.problems = [_with_counts(course, number, problem) for problem in problems]
    result.problems += _problems(course, number, result, records, gaps, buffered)
    result.valid = all(problem.effect != "Invalid" for problem in result.problems)
    return result
