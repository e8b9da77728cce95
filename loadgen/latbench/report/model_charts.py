"""The charts that set a search's model against its probes."""

from latbench.report.charts import Chart, ChartSeries, DotStyle, dot_style, rounded
from latbench.report.views import RunView, TargetView
from latbench.result.capacity import ModelledObjective

MAX_OBJECTIVES = 8


def _series(target_view: TargetView, objective: ModelledObjective) -> tuple[ChartSeries, ChartSeries]:
    """Latency against the rate, and measured against predicted. Only a replay can be compared with a burst."""
    target = target_view.target
    by_rate, replayed = (ChartSeries(name=target.name, colour=target_view.colour, points=[], dots=[]) for _ in range(2))
    by_rate["note"] = "the model"
    by_rate["points"] = [(rounded(point.rate), rounded(point.predicted_ms)) for point in objective.curve]
    for point in objective.probes:
        if not ((stage := target.stage(point.stage)) and point.measured_ms and point.predicted_ms > 0):
            continue
        style: DotStyle = "burst" if target.is_burst(stage) else dot_style(target_view, stage)
        replayed["dots"].append((point.predicted_ms, point.measured_ms, style, stage.name))
        if style != "burst":
            by_rate["dots"].append((point.rate, point.measured_ms, style, stage.name))
    return by_rate, replayed


def model_charts(run: RunView) -> list[Chart]:
    """Two for each objective."""
    by_name: dict[str, list[tuple[TargetView, ModelledObjective]]] = {}
    for target_view in run.target_views:
        capacity = target_view.target.capacity
        for objective in capacity.model.objectives if capacity and capacity.model else []:
            by_name.setdefault(objective.name, []).append((target_view, objective))
    charts = []
    for name, modelled in list(by_name.items())[:MAX_OBJECTIVES]:
        by_rate, replayed = zip(*(_series(*each) for each in modelled), strict=True)
        figure = name.partition(" within ")[0]
        charts += [
            Chart(
                title=f"{figure}: the model and the probes",
                scale="linear",
                xLabel="Requests sent a second",
                yLabel=f"{figure}, ms",
                yKind="latency",
                series=list(by_rate),
                limits=[(None, modelled[0][1].max_ms)],
            ),
            Chart(
                title=f"{figure}: measured against predicted",
                scale="linear",
                xLabel="Predicted, ms",
                yLabel="Measured, ms",
                yKind="latency",
                series=list(replayed),
                diagonal=True,
            ),
        ]
    return [chart for chart in charts if any(series["dots"] for series in chart["series"])]
