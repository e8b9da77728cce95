"""From a leg's ledger to one stage's result."""

from collections.abc import Iterator

import numpy as np

from latbench.analysis.caveats import caveats, is_buffered
from latbench.analysis.course import Course, ends_s
from latbench.analysis.coverage import coverage_problems
from latbench.analysis.figures import good, summarise
from latbench.analysis.ledger import Ledger, PooledGaps
from latbench.analysis.records import ITL_SAMPLE, Records
from latbench.analysis.timeline import timeline
from latbench.analysis.validity import client_figures, instrument_problems
from latbench.result.stage import Failure, Figures, Problem, StageLoad, StageResult, Window
from latbench.spec.load import Stage

MOST_ERROR_KINDS = 10
_FEWEST_SAMPLED = 30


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


def _parts(
    course: Course, number: int, records: Records, unsent: int, gaps: PooledGaps | None
) -> dict[str, list[Figures]]:
    """The figures of each class and of each turn."""
    mix, segment = course.spec.workload.mix or [], course.leg.segments[number]
    parts: dict[str, list[Figures]] = {}
    for kind, shape in enumerate(mix):
        share = round(unsent * segment.picks.count(kind) / len(segment.picks))
        own, gaps_ms = records[records["kind"] == kind], gaps.sample_ms(kind=kind) if gaps else None
        parts.setdefault("classes", []).append(summarise(shape.name, own, gaps_ms, share, shape.objectives or []))
    for turn in np.unique(records["turn"]).tolist() if records["turn"].any() else []:
        own, gaps_ms = records[records["turn"] == turn], gaps.sample_ms(turn=turn) if gaps else None
        parts.setdefault("turns", []).append(summarise(f"turn-{turn + 1}", own, gaps_ms))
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
        end_s = float(ends_s(course.ledger.records).max(initial=0)) + 1e-6
    return min(segment.start_s, end_s), end_s


def _window(course: Course, number: int, start_s: float, end_s: float) -> Window:
    is_last = number == len(course.stages) or course.stopped_s < course.leg.segments[number].end_s
    return Window(
        start=course.origin + start_s,
        seconds=end_s - start_s,
        warmup_seconds=start_s if number == 1 else 0,
        drained=course.origin + (float(ends_s(course.ledger.records).max(initial=end_s)) if is_last else end_s),
        after=course.idle_at if number == 1 else course.origin + start_s,
    )


def _rates(course: Course, number: int, start_s: float, end_s: float) -> dict[str, float]:
    """Of all that arrived inside the window, whichever stage it was planned in."""
    spec, segment, records = course.spec, course.leg.segments[number], course.ledger.records
    begun_s, ended_s = records["start_s"], ends_s(records)
    done = ((ended_s >= start_s) & (ended_s < end_s)).astype(np.float64)
    if segment.concurrency:
        # A few users finish in step, so whole completions would depend on where the window happens to end.
        inside_s = ended_s.clip(start_s, end_s) - begun_s.clip(start_s, end_s)
        np.divide(inside_s, ended_s - begun_s, out=done, where=ended_s > begun_s)
    within = good(records, spec.objectives or [])
    for kind, shape in enumerate(spec.workload.mix or []):
        within &= (records["kind"] != kind) | good(records, shape.objectives or [])
    # The last reply's tokens lie in a slice that ends after it.
    tokens_until_s = end_s + 1 if segment.end_s == np.inf else end_s
    counts = {
        "requests_per_second": done[records["ok"]].sum(),
        "goodput_per_second": done[within].sum(),
        "output_tokens_per_second": course.ledger.tokens_between([start_s, tokens_until_s])[0],
    }
    return {name: float(count) / (end_s - start_s) for name, count in counts.items()}


def _problems(
    course: Course, number: int, stage: StageResult, records: Records, gaps: PooledGaps, buffered: bool
) -> Iterator[Problem]:
    ledger, segment = course.ledger, course.leg.segments[number]
    sampled = gaps.sampled and int(records["sampled"].sum()) >= _FEWEST_SAMPLED
    blurred = 0 if buffered else ledger.blurred_share(number, sampled)
    yield from instrument_problems(stage, records, list(ledger.health[number].values()), blurred)
    if sampled:
        message = f"a worker was too busy to time every token, so ITL is from a random 1 in {ITL_SAMPLE} of the streams"
        yield Problem(kind="ItlSampled", effect="Note", message=message)
    yield from caveats(stage, records, buffered)
    warmup = ledger.records[(ledger.records["segment"] == 0) & (number == 1)]
    yield from coverage_problems(stage, segment, warmup, course.spec.max_error_rate, course.stopped_s < segment.end_s)


def analyse(course: Course, number: int, problems: list[Problem]) -> StageResult:
    """The result of segment `number`, given the problems that only the coordinator can know."""
    ledger, segment, stage = course.ledger, course.leg.segments[number], course.stages[number - 1]
    records, gaps = _own_records(course, number), ledger.gaps(number)
    start_s, end_s = _bounds_s(course, number)
    seconds, begun_s = end_s - start_s, ledger.records["start_s"]
    offered_per_s = ((begun_s >= start_s) & (begun_s < end_s)).sum() / seconds if seconds else 0
    unsent = max(0, (segment.count or 0) - int((records["turn"] == 0).sum()))
    buffered = is_buffered(records, gaps_ms := gaps.sample_ms())
    objectives = course.spec.objectives or []
    result = StageResult(
        **dict(summarise(stage.name or "", records, None if buffered else gaps_ms, unsent, objectives, detailed=True)),
        **_parts(course, number, records, unsent, None if buffered else gaps),
        **(_rates(course, number, start_s, end_s) if seconds else {}),
        valid=True,
        judged=stage.judge,
        load=_load(stage, segment.recording is not None),
        window=_window(course, number, start_s, end_s),
        errors=_errors(ledger, number),
        client=client_figures(records, list(ledger.health[number].values()), len(ledger.latest), offered_per_s),
        timeline=timeline(course, start_s, end_s) if seconds else None,
    )
    result.problems = [*problems, *_problems(course, number, result, records, gaps, buffered)]
    result.valid = all(problem.effect != "Invalid" for problem in result.problems)
    return result
