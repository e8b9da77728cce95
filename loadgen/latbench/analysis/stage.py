"""From a leg's ledger to one stage's result."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from latbench.analysis.caveats import caveats, is_buffered
from latbench.analysis.coverage import coverage_problems
from latbench.analysis.figures import good, summarise
from latbench.analysis.ledger import Ledger
from latbench.analysis.percentiles import Sample
from latbench.analysis.records import ITL_SAMPLE, Records
from latbench.analysis.validity import client_figures, instrument_problems
from latbench.planning.orders import Leg
from latbench.result.run import Tally
from latbench.result.stage import Failure, Figures, Moment, Problem, StageLoad, StageResult, Window
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage

_MOST_MOMENTS = 60
_FEWEST_SAMPLED = 30


@dataclass
class Course:
    """A leg, and what came of it. Stage n is segment n + 1."""

    spec: BenchmarkSpec
    stages: list[Stage]
    leg: Leg
    ledger: Ledger
    idle_at: float = 0
    """Unix time at which the server was last seen without our load."""
    origin: float = 0
    """Unix time at which the leg began."""
    stopped_s: float = float("inf")
    cache_block_tokens: int = 1
    replicas: list[tuple[float, int]] = field(default_factory=list)
    """Each change in the number of ready pods, with its Unix time."""


def tally(records: Records) -> Tally:
    return Tally(
        requests=len(records),
        failed=int((~records["ok"]).sum()),
        prompt_tokens=int(records["prompt_tokens"].sum(dtype=np.int64)),
        output_tokens=int(records["output_tokens"].sum(dtype=np.int64)),
    )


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


def _timeline(course: Course, start_s: float, end_s: float) -> list[Moment]:
    records = course.ledger.records
    edges = np.linspace(start_s, end_s, int(np.clip(end_s - start_s, 1, _MOST_MOMENTS)) + 1)
    order = np.argsort(records["start_s"])
    started = np.searchsorted(records["start_s"], edges, sorter=order)
    ended = np.searchsorted(np.sort(records["start_s"] + records["took_ms"] / 1e3), edges)
    tokens, moments = course.ledger.tokens_between(edges), []
    for place, (begin_s, finish_s) in enumerate(pairwise(edges)):
        sent, seconds = records[order[started[place] : started[place + 1]]], finish_s - begin_s
        ttft, e2e = Sample(sent["ttft_ms"]), Sample(sent["e2e_ms"])
        ready = [count for at, count in course.replicas if at <= course.origin + finish_s]
        moments.append(
            Moment(
                at_seconds=begin_s + seconds / 2 - start_s,
                sent_per_second=len(sent) / seconds,
                failed_per_second=(~sent["ok"]).sum() / seconds,
                output_tokens_per_second=tokens[place] / seconds,
                in_flight=int(started[place + 1] - ended[place + 1]),
                ttft_p50_ms=ttft.percentile(50),
                ttft_p95_ms=ttft.percentile(95),
                e2e_p50_ms=e2e.percentile(50),
                e2e_p95_ms=e2e.percentile(95),
                replicas=ready[-1] if ready else None,
            )
        )
    return moments


def _parts(course: Course, number: int, records: Records, unsent: int, buffered: bool) -> dict[str, list[Figures]]:
    """The figures of each class and of each turn."""
    mix, segment = course.spec.workload.mix or [], course.leg.segments[number]
    parts: dict[str, list[Figures]] = {}
    for kind, shape in enumerate(mix):
        gaps = None if buffered else course.ledger.gaps_ms(number, kind=kind)
        share = round(unsent * segment.picks.count(kind) / len(segment.picks))
        figures = summarise(shape.name, records[records["kind"] == kind], gaps, share, shape.objectives or [])
        parts.setdefault("classes", []).append(figures)
    for turn in np.unique(records["turn"]).tolist() if records["turn"].any() else []:
        gaps = None if buffered else course.ledger.gaps_ms(number, turn=turn)
        parts.setdefault("turns", []).append(summarise(f"turn-{turn + 1}", records[records["turn"] == turn], gaps))
    return parts


def _load(stage: Stage, replayed: bool) -> StageLoad:
    arrivals = "Replay" if replayed else None if stage.concurrency else stage.arrivals or "Poisson"
    return StageLoad(rate=stage.rate, ramp_to=stage.ramp_to, arrivals=arrivals, concurrency=stage.concurrency)


def analyse(course: Course, number: int, problems: list[Problem]) -> StageResult:
    """The result of segment `number`, given the problems that only the coordinator can know."""
    spec, ledger, segment, stage = course.spec, course.ledger, course.leg.segments[number], course.stages[number - 1]
    everything, records = ledger.records, _own_records(course, number)
    ends_s = everything["start_s"] + everything["took_ms"] / 1e3
    last_reply_s = float(ends_s.max(initial=0))
    start_s, end_s = segment.start_s, min(segment.end_s, course.stopped_s)
    if segment.end_s == np.inf:  # a number of requests in a closed loop
        end_s = last_reply_s + 1e-6
    is_last = number == len(course.stages) or course.stopped_s < segment.end_s
    # A stage that was stopped in its warm-up has no window, and so no rates.
    start_s, seconds = min(start_s, end_s), max(end_s - start_s, 0)

    unsent = max(0, (segment.count or 0) - int((records["turn"] == 0).sum()))
    gaps_ms = ledger.gaps_ms(number)
    buffered = is_buffered(records, gaps_ms)
    figures = summarise(stage.name or "", records, None if buffered else gaps_ms, unsent, spec.objectives or [], True)
    health = list(ledger.health[number].values())
    offered = ((everything["start_s"] >= start_s) & (everything["start_s"] < end_s)).sum()
    errors = sorted(ledger.errors[number].items(), key=lambda error: -error[1][0])
    result = StageResult(
        **dict(figures),
        **_parts(course, number, records, unsent, buffered),
        valid=True,
        judged=stage.judge,
        load=_load(stage, segment.recording is not None),
        window=Window(
            start=course.origin + start_s,
            seconds=seconds,
            warmup_seconds=start_s if number == 1 else 0,
            drained=course.origin + (max(end_s, last_reply_s) if is_last else end_s),
            after=course.idle_at if number == 1 else course.origin + start_s,
        ),
        errors=[Failure(kind=kind, count=count, example=example) for kind, (count, example) in errors],
        client=client_figures(records, health, len(ledger.latest), offered / seconds if seconds else 0),
    )
    if seconds:
        done = ((ends_s >= start_s) & (ends_s < end_s)).astype(np.float64)
        if segment.concurrency:
            # A few users finish in step, so whole completions would depend on where the window happens to end.
            inside_s = ends_s.clip(start_s, end_s) - everything["start_s"].clip(start_s, end_s)
            np.divide(inside_s, ends_s - everything["start_s"], out=done, where=ends_s > everything["start_s"])
        within = good(everything, spec.objectives or [])
        for kind, shape in enumerate(spec.workload.mix or []):
            within &= (everything["kind"] != kind) | good(everything, shape.objectives or [])
        result.requests_per_second = float(done[everything["ok"]].sum()) / seconds
        result.goodput_per_second = float(done[within].sum()) / seconds
        # The last reply's tokens lie in a slice that ends after it.
        tokens_until_s = end_s + 1 if segment.end_s == np.inf else end_s
        result.output_tokens_per_second = float(ledger.tokens_between([start_s, tokens_until_s])[0]) / seconds
        result.timeline = _timeline(course, start_s, end_s)
    sampled = ledger.needs_sample(number) and int(records["sampled"].sum()) >= _FEWEST_SAMPLED
    blurred = 0 if buffered else ledger.blurred_share(number, sampled)
    result.problems = [*problems, *instrument_problems(result, records, health, blurred)]
    if sampled:
        message = f"a worker was too busy to time every token, so ITL is from a random 1 in {ITL_SAMPLE} of the streams"
        result.problems.append(Problem(kind="ItlSampled", effect="Note", message=message))
    result.problems += caveats(result, records, buffered)
    warmup = everything[(everything["segment"] == 0) & (number == 1)]
    result.problems += coverage_problems(result, segment, warmup, spec.max_error_rate, course.stopped_s < segment.end_s)
    result.valid = all(problem.effect != "Invalid" for problem in result.problems)
    return result
