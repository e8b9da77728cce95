"""The report's tables of figures. A row maps headings to cells."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from latbench.latency import HEADLINE_METRICS, LATENCIES, Metric
from latbench.regression.findings import largest_first
from latbench.regression.formatting import describe_outcome, finding_cells, label
from latbench.report.charts import charted_percentiles, percentile_ms
from latbench.report.views import RunView, TargetStage, TargetView, metrics_of
from latbench.result.formatting import (
    describe_load,
    describe_successes,
    describe_unmeasured,
    gated_outcome,
    number,
    objective_name,
    objective_views,
    percentile_name,
    token_cost_heading,
    work_rates,
)
from latbench.result.regression import Finding, Regression
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult

MAX_FINDINGS = 100
FINDINGS_IN_SIGHT = 8
_FINDING_TONES = {"Regressed": "bad", "Undecided": "warn", "Improved": "good", "Unchanged": ""}
EXPLANATION = ""
"""The heading of a text that goes under its row, across the table."""
_OUTCOME_CLASSES = {
    "passed": "pill good",
    "failed": "pill bad",
    "regressed": "pill bad",
    "invalid": "pill warn",
    "inconclusive": "pill warn",
    "not compared": "pill warn",
    "not judged": "pill",
}


class Cell(NamedTuple):
    text: str
    subtext: str = ""
    css_class: str = ""
    bar: float = 0
    """A bar's length, from 0 to 1."""


Row = dict[str, Cell | str]


def headings(rows: list[Row]) -> list[str]:
    """The headings of the columns that are not empty."""
    filled = {key for row in rows for key, cell in row.items() if (cell if isinstance(cell, str) else cell.text)}
    return [heading for heading in rows[0] if heading in filled and heading != EXPLANATION]


def target_cell(run: RunView, target_view: TargetView) -> Cell:
    setup = target_view.target.setup
    simulated = "simulated" if setup.simulated and run.partly_real else None
    about = ", ".join(filter(None, [setup.gpu_product, simulated]))
    return Cell(target_view.name, about, f"name key c{target_view.colour}")


def _how_measured(stage: StageResult) -> str:
    remarks = ["stopped early"] if stage.stopped_early else []
    if stage.discarded_attempts:
        remarks.append(f"attempt {len(stage.discarded_attempts) + 1}")
    return ", ".join(remarks)


def _percentile_cell(stage: StageResult, metric: Metric, percentile: float) -> Cell:
    latency = stage.latency(metric)
    median = f"p50 {number(latency.p50)}" if latency else ""
    views = [
        view
        for view in objective_views(stage)
        if not view.part and (view.objective.metric, view.objective.percentile) == (metric, percentile)
    ]
    if not views:
        return Cell(number(percentile_ms(stage, metric, percentile)), median)
    missed = any(view.state == "missed" for view in views)
    return Cell(views[0].value or "none", median, "bad miss" if missed else "")


def stages(run: RunView, target_stages: list[TargetStage], with_target: bool) -> Iterator[Row]:
    percentiles = charted_percentiles(run)
    for target_view, stage in target_stages:
        outcome = gated_outcome(run.result, target_view.target, stage)
        row: Row = {"Target": target_cell(run, target_view)} if with_target else {}
        row["Stage"] = Cell(stage.name, describe_load(stage), "name")
        row["Outcome"] = Cell(outcome, _how_measured(stage), _OUTCOME_CLASSES[outcome])
        for metric, percentile in percentiles:
            row[f"{percentile_name(metric, percentile)}, ms"] = _percentile_cell(stage, metric, percentile)
        requests = stage.requests
        total = ", ".join(filter(None, [f"of {requests.sent:,}", describe_unmeasured(requests)]))
        too_many_failed = requests.too_many_failed(run.spec.max_error_rate)
        yield row | {
            "Requests/s": number(stage.requests_per_second),
            "Goodput/s": number(stage.goodput_per_second) if any(stage.goals()) else "",
            **work_rates(stage, run.spec.workload.is_pooling),
            "Succeeded": Cell(f"{requests.succeeded:,}", total, "bad miss" if too_many_failed else ""),
            token_cost_heading(run.spec.workload.is_pooling, run.spec.currency): number(
                stage.cost.per_million_tokens if stage.cost else None
            ),
        }


def latencies(stage: StageResult) -> Iterator[Row]:
    for metric in metrics_of([stage]):
        if latency := stage.latency(metric):
            figures = {name: number(getattr(latency, name)) for name in ("mean", "p50", "p90", "p95", "p99", "max")}
            name = Cell(LATENCIES[metric].label, f"{LATENCIES[metric].title}, ms", "name")
            yield {"Metric": name, **figures, "Samples": f"{latency.count:,}"}


def parts(target: TargetResult) -> Iterator[Row]:
    """Classes and turns."""
    for stage in target.steady_stages:
        for part in stage.parts:
            row: Row = {"Part": Cell(part.name, stage.name, "name")}
            for metric in HEADLINE_METRICS:
                latency = part.latency(metric)
                row[f"{percentile_name(metric, 95)}, ms"] = number(latency.p95 if latency else None)
            views = [view for view in objective_views(stage) if view.part == part.name]
            objectives = "; ".join(f"{objective_name(view.objective)} {view.text}" for view in views)
            missed = any(view.state == "missed" for view in views)
            yield row | {
                "Succeeded": describe_successes(part.requests),
                "Objectives": Cell(objectives, css_class="prose bad" if missed else "prose"),
            }


def conditions(target: TargetResult) -> Iterator[Row]:
    """What each stage was, and how busy the server and the load generator were."""

    def percent(share: float | None) -> str:
        return "" if share is None else f"{share:.0%}"

    for stage in target.steady_stages:
        server = stage.server
        gpu = stage.gpu
        client = stage.client
        window = stage.window
        unmeasured = f"warm-up {number(window.warmup_seconds)}"
        if window.cooldown_seconds:
            unmeasured += f", cool-down {number(window.cooldown_seconds)}"
        yield {
            "Stage": Cell(stage.name, stage.load.arrivals or "", "name"),
            "Window, s": Cell(number(window.seconds), unmeasured),
            "Prompt tokens": number(stage.prompt_tokens.mean if stage.prompt_tokens else None),
            "Inputs": number(stage.inputs.mean if stage.inputs else None),
            "Images": number(stage.images.mean if stage.images else None),
            "Image tokens": number(stage.image_tokens.mean if stage.image_tokens else None),
            "Output tokens": number(stage.output_tokens.mean if stage.output_tokens else None),
            "Output tokens not streamed": number(stage.output_tokens.hidden_mean if stage.output_tokens else None),
            "Prefix-cache hits": percent(stage.observed_cache_hit_rate),
            "Draft tokens accepted": percent(server.speculation_acceptance_rate if server else None),
            "Peak KV cache": percent(server.kv_cache_usage.max if server and server.kv_cache_usage else None),
            "GPU use": percent(gpu.utilization if gpu else None),
            "Joules a token": number(gpu.joules_per_output_token if gpu else None),
            "p99 send lag, ms": number(client.send_lag_ms.p99 if client.send_lag_ms else None),
            "Worker CPU": percent(client.worker_cpu),
        }


def roles(target: TargetResult) -> Iterator[Row]:
    """The queue of the prefill pods and of the decode pods, with split serving."""
    for stage in target.steady_stages:
        for role in (stage.server and stage.server.roles) or []:
            yield {
                "Role": Cell(role.role, stage.name, "name"),
                "Pods": str(role.pods),
                "Mean queue time, ms": number(role.queue_ms),
                "Mean waiting": number(role.waiting.mean if role.waiting else None),
                "Peak waiting": number(role.waiting.max if role.waiting else None),
                "Mean running": number(role.running.mean if role.running else None),
                "Peak KV cache": f"{role.kv_cache_usage.max:.0%}" if role.kv_cache_usage else "",
            }


def ordered_findings(regression: Regression) -> list[Finding]:
    """Regressions first, and the largest changes first among each outcome. Those within the noise come last."""

    def order(finding: Finding) -> tuple[int, bool, bool]:
        has_not_moved = math.isclose(finding.value or 0, finding.baseline, abs_tol=1e-9)
        return list(_FINDING_TONES).index(finding.outcome), finding.confirmed is None, has_not_moved

    return sorted(largest_first(regression.findings), key=order)


def finding_texts(finding: Finding) -> dict[str, str]:
    """A row for the formats that have only text."""
    place = {"Target": finding.target, "Stage": finding.stage, "Figure": label(finding.figure)}
    return place | finding_cells(finding) | {"Outcome": describe_outcome(finding)}


def findings(regression: Regression) -> Iterator[Row]:
    for finding in ordered_findings(regression)[:MAX_FINDINGS]:
        cells = finding_cells(finding)
        tone = "warn" if finding.confirmed is False else _FINDING_TONES[finding.outcome]
        yield {
            "Figure": Cell(label(finding.figure), f"{finding.target}/{finding.stage}", "name"),
            "Outcome": Cell(describe_outcome(finding).lower(), css_class=f"pill {tone}"),
            "Change": Cell(cells.pop("Change"), css_class=tone),
            **cells,
        }
