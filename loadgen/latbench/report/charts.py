"""Charts as data, which report.js draws."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Literal, NotRequired, TypedDict

from latbench.report.views import Outline, Pair, TargetView
from latbench.result.formatting import describe_load, objective_views, outcome, percentile_name
from latbench.result.stage import StageResult
from latbench.spec.objective import Metric
from latbench.spec.stages import expand_stages
from latbench.verdict.headline import mean_in_flight

Point = Sequence[float | None]
"""x and y, and then the ends of y's interval, if it has one. Without y it breaks the line."""
Look = Literal["passed", "failed", "invalid", "capacity", "alarm"]
TITLES: dict[Metric, str] = {
    "ttft": "Time to first token",
    "ttfo": "Time to the answer's first token",
    "tpot": "Time per output token",
    "itl": "Gap between tokens",
    "e2e": "Time to last token",
}


class Series(TypedDict):
    name: str
    colour: int
    points: list[Point]
    dots: NotRequired[list[tuple[float, float, Look, str]]]
    """x, y, how it looks, and what to say on hovering."""


class Chart(TypedDict):
    title: str
    scale: Literal["linear", "percentile", "seconds", "date"]
    x: str
    y: str
    series: list[Series]
    limits: NotRequired[list[tuple[float | None, float]]]
    """x and y. Without x, the limit is a line across the chart."""
    spans: NotRequired[list[tuple[float, float, str]]]
    """Named ranges of x. One of no width is an event."""
    band: NotRequired[tuple[float, float, float, float]]
    """The x at which a baseline starts, and its low end, centre and high end."""


def short(value: float | None) -> float | None:
    """More digits than a screen can show would double the file."""
    return None if value is None else round(value) if value >= 1000 else float(f"{value:.4g}")


def metrics_of(stages: list[StageResult]) -> list[Metric]:
    """TTFO only where it says more than TTFT."""
    return [metric for metric in TITLES if any(_says_something(stage, metric) for stage in stages)]


def _says_something(stage: StageResult, metric: Metric) -> bool:
    if metric == "ttfo" and stage.ttfo_ms and stage.ttft_ms and stage.ttfo_ms.mean == stage.ttft_ms.mean:
        return any(goal.metric == metric for goal in stage.objectives)
    return stage.latency(metric) is not None


def charted_percentiles(run: Outline) -> list[tuple[Metric, float]]:
    """The percentiles that the objectives name, and then p95 of the other usual latencies."""
    named = list(dict.fromkeys((goal.metric, goal.percentile) for goal in run.spec.objectives or []))
    measured = metrics_of(run.stages)
    return named + [(metric, 95) for metric in measured if metric != "itl" and metric not in dict(named)]


def reading_ms(stage: StageResult, metric: Metric, percentile: float) -> float | None:
    """As the objective saw it, so that a figure never looks within a limit that it missed."""
    for view in objective_views(stage):
        if not view.part and (view.goal.metric, view.goal.percentile) == (metric, percentile):
            return view.value_ms
    latency = stage.latency(metric)
    return latency.p95 if latency and percentile == 95 else None


def _path(
    run: Outline, target_view: TargetView, places: Iterable[tuple[StageResult, float | None, float | None]]
) -> Series:
    """A dot for each stage. The line joins only those that differ by their steady load alone."""
    planned, capacity = expand_stages(run.spec.load), target_view.capacity_stage
    apart = {stage.name for stage in planned if stage.workload != planned[0].workload or stage.ramp_to is not None}
    series = Series(name=target_view.name, colour=target_view.colour, points=[], dots=[])
    for stage, x, y in sorted(places, key=lambda place: mean_in_flight(place[0])):
        if x is None or y is None:
            continue
        look: Look = "invalid" if not stage.valid else "passed" if stage.passed else "failed"
        about = f"{stage.name} ({describe_load(stage)}): {outcome(stage)}"
        series["dots"].append((x, y, "capacity" if stage is capacity else look, about))
        if stage.valid and stage.name not in apart:
            series["points"].append((x, y))
    return series


def _against_latency(
    run: Outline, title: str, x: str, x_of: Callable[[StageResult], float | None], stick: tuple[Metric, float]
) -> Chart:
    series = [
        _path(
            run, target_view, ((stage, x_of(stage), reading_ms(stage, *stick)) for stage in target_view.target.stages)
        )
        for target_view in run.target_views
    ]
    goals = [goal for goal in run.spec.objectives or [] if (goal.metric, goal.percentile) == stick]
    y = f"{percentile_name(*stick)}, ms"
    return Chart(title=title, scale="linear", x=x, y=y, series=series, limits=[(None, goal.max.ms) for goal in goals])


def load_charts(run: Outline) -> list[Chart]:
    """Latency against throughput, and against cost. One dot is no chart."""

    def cost(stage: StageResult) -> float | None:
        return stage.cost.per_million_output_tokens if stage.cost else None

    sticks, rate = charted_percentiles(run), attrgetter("requests_per_second")
    charts = [_against_latency(run, TITLES[stick[0]], "Requests finished a second", rate, stick) for stick in sticks]
    for stick in sticks[:1]:
        charts.append(_against_latency(run, "Cost against latency", "Cost per million output tokens", cost, stick))
    return [chart for chart in charts if sum(len(series["dots"]) for series in chart["series"]) > 1]


def curves(pairs: list[Pair]) -> list[Chart]:
    charts = []
    for metric in metrics_of([stage for _, stage in pairs]):
        series = [
            Series(
                name=target_view.name,
                colour=target_view.colour,
                points=[
                    (point.percentile, short(point.value), short(point.low), short(point.high))
                    for point in latency.curve
                    # Beyond this the percentile is merely the slowest sample.
                    if point.percentile >= 10 and round(latency.count * (100 - point.percentile), 6) >= 100
                ],
            )
            for target_view, stage in pairs
            if stage.valid and (latency := stage.latency(metric)) and latency.curve
        ]
        limits: list[tuple[float | None, float]] = [
            (goal.percentile, goal.max_ms)
            for goal in pairs[0][1].objectives
            if goal.metric == metric and goal.percentile < 100
        ]
        if any(one["points"] for one in series):
            y = f"{metric.upper()}, ms"
            charts.append(
                Chart(title=TITLES[metric], scale="percentile", x="Percentile", y=y, series=series, limits=limits)
            )
    return charts
