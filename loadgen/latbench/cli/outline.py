"""What `latbench validate` prints about a benchmark: its stages, requests, lengths and duration."""

import math
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from latbench.analysis.percentiles import Sample
from latbench.cli.display import aligned_columns
from latbench.datasets.rows import BYTES_PER_TOKEN, plain_text
from latbench.estimate import estimate_lines
from latbench.plan.commands import Calibration, Period, StageGroup, WorkerConfig
from latbench.plan.input_data import prepare, read_file
from latbench.plan.planner import Planner
from latbench.plan.request_classes import has_images
from latbench.plan.requests import first_request
from latbench.plan.sizing import workers_for
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages, first_stage_group

_MAX_SAMPLED_REQUESTS = 500


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _describe_lengths(lengths: Sample) -> str:
    """p50/p95/max, or one number if all lengths are the same."""
    values = [f"{lengths.percentile(percentile):.0f}" for percentile in (50, 95, 100)]
    all_equal = lengths.at_rank(1) == lengths.at_rank(lengths.count)
    return values[0] if all_equal else "/".join(values)


def _length_cells(stage_group: StageGroup, period: Period, worker_config: WorkerConfig) -> list[str]:
    """Prompt and output lengths, from a trace's columns or else from the first requests that would be sent."""
    if trace := period.trace_columns:
        return [
            _describe_lengths(Sample(np.frombuffer(column, "i4")))
            for column in (trace.prompt_tokens, trace.output_tokens)
        ]
    # Only the lengths are wanted, so the requests get no other fields, and one word for a synthetic prompt.
    bare = [
        replace(template, body={}, calibration=Calibration(tokens_per_word=math.inf), images=None)
        for template in period.templates
    ]
    for template in bare:
        template.batch_sizes = [1] if template.batch_sizes else []
    period = replace(period, templates=bare)
    prompt_tokens = []
    output_tokens = []
    for index in range(min(period.count or _MAX_SAMPLED_REQUESTS, _MAX_SAMPLED_REQUESTS)):
        request = first_request(stage_group, period, index, worker_config)
        prompt_tokens.append(request.prompt_tokens or len(plain_text(request.messages).encode()) / BYTES_PER_TOKEN)
        output_tokens.append(request.output_tokens)
    prompt = _describe_lengths(Sample(np.array(prompt_tokens)))
    output = _describe_lengths(Sample(np.array(output_tokens)))
    is_estimated = any(not template.prompt_tokens for template in period.templates)
    return [f"~{prompt}" if is_estimated else prompt, output]


def _load_cell(stage: Stage) -> str:
    if stage.concurrency:
        return f"{stage.concurrency} in flight"
    if stage.ramp_to is None:
        return f"{stage.rate:.4g}/s"
    return f"{stage.rate:.4g} to {stage.ramp_to:.4g}/s"


def _size_cells(period: Period) -> list[str]:
    """The number of requests, and the duration."""
    at_least = "+" if period.provisional else ""
    turns = max(template.turns for template in period.templates)
    count = f"{period.count:,}{at_least}" if period.count else "-"
    if period.count and turns > 1:
        count += (
            f" x {turns} turns"
            if all(len(each.turn_counts) < 2 and not each.is_recorded for each in period.templates)
            else f" x up to {turns} turns"
        )
    seconds = period.end_s - period.start_s
    return [count, _clock(seconds) + at_least if math.isfinite(seconds) else "-"]


def outline(name: str, spec: BenchmarkSpec, folder: Path, is_scheduled: bool = False) -> Iterator[str]:
    workers = workers_for(spec)
    yield f"{name} is valid. Targets: {', '.join(target.name for target in spec.targets)}. Workers for each: {workers}."
    left_out = [field for field in ("workload", "load") if field not in spec.model_fields_set]
    if spec.baseline and spec.baseline.schedule and left_out:
        yield (
            f"It takes its {' and '.join(left_out)} from the schedule {spec.baseline.schedule}."
            " `latbench doctor -f FILE` checks it with them."
        )
        return
    location = spec.data_file.location(folder) if spec.data_file else None
    if spec.data_file and not location:
        yield "Its file is in the cluster, so the file and the plan are checked when it runs."
        yield from estimate_lines(spec, expand_stages(spec.load), is_scheduled)
        return
    file = read_file(spec, location)
    planner = Planner(spec, prepare(spec, file))
    if file:
        yield f"{file.format}, {file.total:,} rows."
    yield from (problem.message for problem in planner.input_data.problems)
    if search := spec.load.search:
        planner.templates(None)  # Raises if the workload cannot be planned.
        yield f"A search by {search.by.lower()} chooses its own stages, and has at most {search.time_limit} of load."
    else:
        yield from _timetable(planner)
    yield from estimate_lines(spec, planner.stages(), is_scheduled)


def _timetable(planner: Planner) -> Iterator[str]:
    rows = [["stage", "load", "requests", "duration", "prompt p50/95/max", "output p50/95/max"]]
    worker_config = WorkerConfig(0, 1, planner.input_data.rows, verbatim=True)
    warmup_s = planner.spec.load.warmup.seconds
    durations_s = []
    may_lengthen = False
    remaining = planner.stages()
    while remaining:
        stages = first_stage_group(remaining)
        remaining = remaining[len(stages) :]
        stage_group = planner.stage_group(stages, warmup_s)
        warmup, *periods = stage_group.periods
        durations_s.append(warmup.end_s)
        for stage, period in zip(stages, periods, strict=True):
            durations_s.append(period.end_s - period.start_s)
            may_lengthen = may_lengthen or period.provisional
            lengths = _length_cells(stage_group, period, worker_config)
            rows.append([stage.name or "", _load_cell(stage), *_size_cells(period), *lengths])
    yield from aligned_columns(rows)
    yield "Prompt and output lengths are in tokens."
    if planner.spec.workload.is_pooling:
        yield "A prompt is one input of a batch."
    if has_images(planner.spec):
        yield "Images add to a prompt's tokens, by as many as the model makes of them."
    total_s = sum(filter(math.isfinite, durations_s))
    yield f"Each target takes {_clock(total_s)} with warm-up, plus the last replies of each stage."
    if not all(map(math.isfinite, durations_s)):
        yield "That leaves out the stages that end after a number of requests."
    if warmup_s:
        yield "Slow replies add to that: a warm-up goes on until the server is full."
    if may_lengthen:
        yield "A stage marked + goes on until its objectives and figures have enough samples."
