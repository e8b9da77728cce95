"""Describes the report's charts as data, which report.js draws."""

from collections.abc import Callable, Sequence
from typing import Literal, NotRequired, TypedDict

from latbench.latency import LATENCIES, Metric
from latbench.report.views import RunView, TargetStage, TargetView, metrics_of
from latbench.result.formatting import (
    describe_load,
    objective_views,
    outcome,
    percentile_name,
    token_cost_heading,
)
from latbench.result.stage import Latency, StageResult
from latbench.spec.stages import expand_stages
from latbench.verdict.headline import mean_in_flight

Point = Sequence[float | None]
"""x and y, and then the ends of y's interval, if it has one. A point without y breaks the line."""
DotStyle = Literal["passed", "failed", "invalid", "capacity", "alarm", "burst"]
YKind = Literal["latency", "percent", "count", "other"]
StageFigure = Callable[[StageResult], float | None]


class ChartSeries(TypedDict):
    name: str
    colour: int
    """The number of a colour class in report.css."""
    points: list[Point]
    note: NotRequired[str]
    """What the tooltips of the points say beside the name."""
    dots: NotRequired[list[tuple[float, float, DotStyle, str]]]
    """x, y, the style, and the tooltip."""


class Chart(TypedDict):
    title: str
    scale: Literal["linear", "percentile", "seconds", "date"]
    """The scale of x."""
    xLabel: str
    yLabel: str
    yKind: YKind
    """Decides the range and ticks of y."""
    series: list[ChartSeries]
    limits: NotRequired[list[tuple[float | None, float]]]
    """x and y of each objective. Without x, the limit is a line across the chart."""
    limitLabelSide: NotRequired[Literal["left", "right"]]
    diagonal: NotRequired[bool]
    """Gives both axes one log scale, and draws the line on which they are equal."""
    spans: NotRequired[list[tuple[float, float, str]]]
    """Named ranges of x. On a date scale they have no width, and mark events."""
    band: NotRequired[tuple[float, float, float, float]]
    """The x at which a baseline starts, and its low end, centre and high end."""


def rounded(value: float | None) -> float | None:
    """To four digits. More than a screen can show would double the size of the file."""
    if value is None:
        return None
    return round(value) if value >= 1000 else float(f"{value:.4g}")


def charted_percentiles(run: RunView) -> list[tuple[Metric, float]]:
    """The percentiles that the objectives name, and then p95 of the other latencies that each request has."""
    named = list(dict.fromkeys((objective.metric, objective.percentile) for objective in run.spec.objectives or []))
    named_metrics = {metric for metric, _ in named}
    others = [metric for metric in run.metrics if metric not in named_metrics]
    return named + [(metric, 95) for metric in others if not LATENCIES[metric].is_pooled]


def percentile_ms(stage: StageResult, metric: Metric, percentile: float) -> float | None:
    """The objective's own figure, if there is one, so that a figure never looks within a limit that it missed."""
    for view in objective_views(stage):
        if not view.part and (view.objective.metric, view.objective.percentile) == (metric, percentile):
            return view.value_ms
    latency = stage.latency(metric)
    return latency.p95 if latency and percentile == 95 else None


def dot_style(target_view: TargetView, stage: StageResult) -> DotStyle:
    if stage is target_view.capacity_stage:
        return "capacity"
    if not stage.valid:
        return "invalid"
    return "passed" if stage.passed else "failed"


def _stage_series(run: RunView, target_view: TargetView, x_of: StageFigure, y_of: StageFigure) -> ChartSeries:
    """A dot for each stage. The line leaves out ramps, and stages whose workload is not the first one's.

    Past the server's limit the throughput can fall. The line leaves those stages out too, or it would turn back.
    """
    planned = expand_stages(run.spec.load)
    off_line = {stage.name for stage in planned if stage.workload != planned[0].workload or stage.ramp_to is not None}
    # A model's probes are all near the capacity, so a line from the lone requests would show no real latency.
    has_model = target_view.target.capacity and target_view.target.capacity.model
    series = ChartSeries(name=target_view.name, colour=target_view.colour, points=[], dots=[])
    highest_per_second = 0.0
    for stage in sorted(target_view.target.steady_stages, key=mean_in_flight):
        x, y = x_of(stage), y_of(stage)
        if x is None or y is None:
            continue
        tooltip = f"{stage.name} ({describe_load(stage)}): {outcome(stage)}"
        series["dots"].append((x, y, dot_style(target_view, stage), tooltip))
        per_second = stage.requests_per_second or 0
        if stage.valid and stage.name not in off_line and not has_model and per_second >= highest_per_second:
            highest_per_second = per_second
            series["points"].append((x, y))
    return series


def _latency_chart(run: RunView, metric: Metric, percentile: float, x_label: str, x_of: StageFigure) -> Chart:
    def latency_ms(stage: StageResult) -> float | None:
        return percentile_ms(stage, metric, percentile)

    objectives = [
        objective
        for objective in run.spec.objectives or []
        if (objective.metric, objective.percentile) == (metric, percentile)
    ]
    return Chart(
        title=LATENCIES[metric].title,
        scale="linear",
        xLabel=x_label,
        yLabel=f"{percentile_name(metric, percentile)}, ms",
        yKind="latency",
        series=[_stage_series(run, target_view, x_of, latency_ms) for target_view in run.target_views],
        limits=[(None, objective.max.ms) for objective in objectives],
    )


def load_charts(run: RunView) -> list[Chart]:
    """Latency against throughput, and against cost. A chart with only one dot is left out."""

    def cost(stage: StageResult) -> float | None:
        return stage.cost.per_million_tokens if stage.cost else None

    percentiles = charted_percentiles(run)
    charts = [
        _latency_chart(run, metric, percentile, "Requests finished a second", lambda stage: stage.requests_per_second)
        for metric, percentile in percentiles
    ]
    if percentiles:
        metric, percentile = percentiles[0]
        x_label = token_cost_heading(run.spec.workload.is_pooling, run.spec.currency)
        cost_chart = _latency_chart(run, metric, percentile, x_label, cost)
        cost_chart["title"] = "Cost against latency"
        cost_chart["limitLabelSide"] = "right"  # Latency is highest where cost is lowest, on the left.
        charts.append(cost_chart)
    return [chart for chart in charts if sum(len(series["dots"]) for series in chart["series"]) > 1]


def _curve_points(latency: Latency) -> list[Point]:
    points: list[Point] = []
    for point in latency.curve or []:
        # With less than one sample above it, a percentile is merely the slowest sample.
        samples_above = round(latency.count * (100 - point.percentile), 6) / 100
        if point.percentile >= 10 and samples_above >= 1:
            points.append((point.percentile, rounded(point.value), rounded(point.low), rounded(point.high)))
    return points


def percentile_charts(target_stages: list[TargetStage]) -> list[Chart]:
    """For each metric, latency against percentile, with a line for each target."""
    stages = [stage for _, stage in target_stages]
    charts = []
    for metric in metrics_of(stages):
        series = [
            ChartSeries(
                name=target_view.name, colour=target_view.colour, points=_curve_points(latency), note=stage.name
            )
            for target_view, stage in target_stages
            if stage.valid and (latency := stage.latency(metric)) and latency.curve
        ]
        objectives = [
            objective for objective in stages[0].objectives if objective.metric == metric and objective.percentile < 100
        ]
        if any(each["points"] for each in series):
            chart = Chart(
                title=LATENCIES[metric].title,
                scale="percentile",
                xLabel="Percentile",
                yLabel=f"{LATENCIES[metric].label}, ms",
                yKind="latency",
                series=series,
                limits=[(objective.percentile, objective.max_ms) for objective in objectives],
            )
            charts.append(chart)
    return charts
