"""A benchmark's plan in words: its stages, requests, lengths and duration."""

import math
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from latbench.analysis.percentiles import Sample
from latbench.datasets.rows import BYTES_PER_TOKEN
from latbench.plan.commands import Calibration, Period, StageGroup, WorkerConfig
from latbench.plan.input_data import prepare, read_file
from latbench.plan.planner import Planner
from latbench.plan.requests import first_request, plain_text
from latbench.plan.sizing import workers_for
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import first_stage_group

_DRAWS = 500


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _spread(lengths: Sample) -> str:
    values = [f"{lengths.percentile(percentile):.0f}" for percentile in (50, 95, 100)]
    return values[0] if lengths.at_rank(1) == lengths.at_rank(lengths.count) else "/".join(values)


def _lengths(stage_group: StageGroup, period: Period, worker_config: WorkerConfig) -> list[str]:
    """From a trace's columns, or else from the very requests that would be sent first."""
    if recording := period.recording:
        return [
            _spread(Sample(np.frombuffer(column, "i4")))
            for column in (recording.prompt_tokens, recording.output_tokens)
        ]
    # Only the lengths are wanted, so the requests get no other fields, and one word for a synthetic prompt.
    bare = [
        replace(template, body={}, calibration=Calibration(tokens_per_word=math.inf)) for template in period.templates
    ]
    period = replace(period, templates=bare)
    calls = (
        first_request(stage_group, period, index, worker_config) for index in range(min(period.count or _DRAWS, _DRAWS))
    )
    drawn = [
        (request.prompt_tokens or len(plain_text(request.messages).encode()) / BYTES_PER_TOKEN, request.output_tokens)
        for request in calls
    ]
    prompt, output = (_spread(Sample(column)) for column in np.array(drawn).T)
    return ["~" * any(not template.prompt_tokens for template in period.templates) + prompt, output]


def _load(stage: Stage) -> str:
    if stage.concurrency:
        return f"{stage.concurrency} in flight"
    return f"{stage.rate:.4g}" + ("" if stage.ramp_to is None else f" to {stage.ramp_to:.4g}") + "/s"


def outline(name: str, spec: BenchmarkSpec, folder: Path) -> Iterator[str]:
    workers = workers_for(spec)
    yield f"{name} is valid. Targets: {', '.join(target.name for target in spec.targets)}. Workers for each: {workers}."
    location = spec.data_file.location(folder) if spec.data_file else None
    if spec.data_file and not location:
        yield "Its file is in the cluster, so the file and the plan are checked when it runs."
        return
    file = read_file(spec, location)
    planner = Planner(spec, prepare(spec, file))
    if file:
        yield f"{file.format}, {file.total:,} rows."
    yield from (problem.message for problem in planner.input_data.problems)
    if search := spec.load.search:
        planner.templates(None)
        yield f"A search by {search.by.lower()} chooses its own stages, and takes at most {search.time_limit}."
        return
    yield from _timetable(planner)


def _timetable(planner: Planner) -> Iterator[str]:
    rows = [["stage", "load", "requests", "duration", "prompt p50/95/max", "output p50/95/max"]]
    stages, total_s, open_ended, may_lengthen = planner.stages(), 0.0, False, False
    while remaining := stages[len(rows) - 1 :]:
        stage_group = planner.stage_group(joined := first_stage_group(remaining), planner.spec.load.warmup.seconds)
        total_s += stage_group.periods[0].end_s
        for stage, period in zip(joined, stage_group.periods[1:], strict=True):
            timed = math.isfinite(seconds := period.end_s - period.start_s)
            total_s, open_ended = total_s + (seconds if timed else 0), open_ended or not timed
            turns = max(template.turns for template in period.templates)
            more = "+" if period.provisional else ""
            count = f"{period.count:,}{more}" if period.count else "-"
            if period.count and turns > 1:
                count += f" x {turns} turns"
            may_lengthen = may_lengthen or period.provisional
            lengths = _lengths(stage_group, period, WorkerConfig(0, 1, planner.input_data.rows, verbatim=True))
            rows.append([stage.name or "", _load(stage), count, _clock(seconds) + more if timed else "-", *lengths])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    unknown = ", and stages that end by count" if open_ended else ""
    yield f"Each target takes {_clock(total_s)} with warm-up, plus the last replies of each stage{unknown}."
    if planner.spec.load.warmup.seconds:
        yield "Slow replies add to that: a warm-up goes on until the server is full."
    if may_lengthen:
        yield "A stage marked + goes on until its objectives and figures have enough samples."
