"""The report's tables of figures. A row maps headings to cells."""

from collections.abc import Iterator
from typing import NamedTuple

from latbench.regression.wording import finding_cells, label
from latbench.report.charts import TITLES, metrics_of, reading_ms, yardsticks
from latbench.report.outline import Outline, Pair, Subject
from latbench.result.regression import Regression
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult
from latbench.result.words import (
    USUAL_METRICS,
    describe_failure,
    describe_load,
    describe_objective,
    number,
    objective_name,
    observed,
    outcome,
    percentile_name,
)

MOST_FINDINGS = 40
_PILLS = {"passed": "pill good", "failed": "pill bad", "not judged": "pill", "invalid": "pill warn"}


class Cell(NamedTuple):
    text: str
    under: str = ""
    tone: str = ""
    """The cell's CSS classes."""
    bar: float = 0
    """A bar's length, from 0 to 1."""


Row = dict[str, Cell | str]


def headings(rows: list[Row]) -> list[str]:
    """Those of the columns that hold anything."""
    filled = {key for row in rows for key, cell in row.items() if (cell if isinstance(cell, str) else cell.text)}
    return [heading for heading in rows[0] if heading in filled]


def _target(run: Outline, subject: Subject) -> Cell:
    setup = subject.target.setup
    about = ", ".join(filter(None, [setup.gpu_product, "simulated" * (setup.simulated and run.partly_real)]))
    return Cell(subject.name, about, f"name key c{subject.colour}")


def ranking(run: Outline) -> Iterator[Row]:
    standings = [(subject, subject.standing) for subject in run.subjects if subject.standing]
    dearest = max((standing.monthly_cost or 0 for _, standing in standings), default=0)
    for subject, standing in standings:
        cost, monthly = standing.cost, standing.monthly_cost
        yield {
            "Target": _target(run, subject),
            "Rank": Cell(str(standing.rank or "none"), tone="pill good" if standing.rank == 1 else "pill"),
            "Cost a month": Cell(number(monthly), "", f"c{subject.colour}", monthly / dearest if monthly else 0),
            "Replicas needed": str(standing.replicas or ""),
            "Capacity, requests/s": "≥ " * bool(standing.lower_bound) + number(standing.capacity_per_second),
            "Cost per million output tokens": number(cost.per_million_output_tokens if cost else None),
            "Cost per 1,000 requests": number(cost.per_thousand_requests if cost else None),
            "Beats the hosted API from, requests/s": number(standing.break_even_per_second),
        }


def stages(run: Outline, pairs: list[Pair], with_target: bool) -> Iterator[Row]:
    sticks = yardsticks(run)
    for subject, stage in pairs:
        word = outcome(stage)
        row: Row = {"Target": _target(run, subject)} if with_target else {}
        row |= {"Stage": Cell(stage.name, describe_load(stage), "name"), "Outcome": Cell(word, tone=_PILLS[word])}
        for metric, percentile in sticks:
            goals = [goal for goal in stage.objectives if (goal.metric, goal.percentile) == (metric, percentile)]
            missed, latency = not all(goal.met for goal in goals), stage.latency(metric)
            text = (observed(goals[0]) or "none") if goals else number(reading_ms(stage, metric, percentile))
            median = f"p50 {number(latency.p50)}" if latency else ""
            row[f"{percentile_name(metric, percentile)}, ms"] = Cell(text, median, "bad miss" * missed)
        requests = stage.requests
        erring = requests.too_many_failed(run.spec.max_error_rate)
        yield row | {
            "Requests/s": number(stage.requests_per_second),
            "Goodput/s": number(stage.goodput_per_second) if any(stage.goals()) else "",
            "Output tokens/s": number(stage.output_tokens_per_second),
            "Succeeded": Cell(f"{requests.succeeded:,}", f"of {requests.planned:,}", "bad miss" * erring),
            "Cost per million output tokens": number(stage.cost.per_million_output_tokens if stage.cost else None),
        }


def latencies(stage: StageResult) -> Iterator[Row]:
    for metric in metrics_of([stage]):
        if latency := stage.latency(metric):
            figures = {name: number(getattr(latency, name)) for name in ("mean", "p50", "p90", "p95", "p99", "max")}
            name = Cell(metric.upper(), TITLES[metric], "name")
            yield {"Milliseconds": name, **figures, "Samples": f"{latency.count:,}"}


def parts(target: TargetResult) -> Iterator[Row]:
    """Classes and turns."""
    for stage in target.stages:
        for part in stage.parts:
            row: Row = {"Part": Cell(part.name, stage.name, "name")}
            for metric in USUAL_METRICS:
                latency = part.latency(metric)
                row[f"{percentile_name(metric, 95)}, ms"] = number(latency.p95 if latency else None)
            goals = "; ".join(f"{objective_name(goal)} {describe_objective(goal)}" for goal in part.objectives)
            yield row | {
                "Succeeded": f"{part.requests.succeeded:,} of {part.requests.planned:,}",
                "Objectives": Cell(goals, tone="prose" + " bad" * any(not goal.met for goal in part.objectives)),
            }


def conditions(target: TargetResult) -> Iterator[Row]:
    """What each stage was, and how the server and the instrument fared."""

    def percent(share: float | None) -> str:
        return "" if share is None else f"{share:.0%}"

    for stage in target.stages:
        server, gpu, client = stage.server, stage.gpu, stage.client
        yield {
            "Stage": Cell(stage.name, stage.load.arrivals or "", "name"),
            "Window, s": Cell(number(stage.window.seconds), f"warm-up {number(stage.window.warmup_seconds)}"),
            "Prompt tokens": number(stage.prompt_tokens.mean if stage.prompt_tokens else None),
            "Output tokens": number(stage.output_tokens.mean if stage.output_tokens else None),
            "Prefix-cache hits": percent(stage.observed_cache_hit_rate),
            "Drafts accepted": percent(server.speculation_acceptance_rate if server else None),
            "Peak KV cache": percent(server.kv_cache_usage.max if server and server.kv_cache_usage else None),
            "GPU use": percent(gpu.utilization if gpu else None),
            "Joules a token": number(gpu.joules_per_output_token if gpu else None),
            "p99 send lag, ms": number(client.send_lag_ms.p99 if client.send_lag_ms else None),
            "Worker CPU": percent(client.worker_cpu),
        }


def remarks(target: TargetResult) -> list[str]:
    """Errors, problems and gaps. One that several stages share is told once."""
    stages_by_remark: dict[str, list[str]] = {}
    for stage in target.stages:
        told = [describe_failure(error) for error in stage.errors[:5]]
        told += [problem.message for problem in stage.problems]
        if stage.server and (gap := stage.server.missing or stage.server.incomplete):
            told.append(f"server metrics are {'missing' if stage.server.missing else 'incomplete'}: {gap}")
        if stage.gpu and stage.gpu.missing:
            told.append(f"GPU metrics are missing: {stage.gpu.missing}")
        for remark in told:
            stages_by_remark.setdefault(remark, []).append(stage.name)
    own = [one.message for one in (target.error, target.capacity, *target.problems) if one]
    return own + [
        f"{'every stage' if len(names) == len(target.stages) > 1 else ', '.join(names)}: {remark}"
        for remark, names in stages_by_remark.items()
    ]


def findings(regression: Regression) -> Iterator[Row]:
    """The figures that moved."""
    moved = [finding for finding in regression.findings if finding.outcome != "Unchanged"]
    for each in sorted(moved, key=lambda finding: finding.outcome != "Regressed")[:MOST_FINDINGS]:
        cells, tone = finding_cells(each), "bad" if each.outcome == "Regressed" else "good"
        yield {
            "Figure": Cell(label(each.figure), f"{each.target}/{each.stage}", "name"),
            "Outcome": Cell(each.outcome.lower(), tone=f"pill {tone}"),
            "Change": Cell(cells.pop("Change"), tone=tone),
            **cells,
        }
