"""The charts of each target's run over time."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from latbench.report.charts import Chart, ChartSeries, Point, YKind, rounded
from latbench.report.views import RunView
from latbench.result.run import TargetResult
from latbench.result.server import ServerPoint
from latbench.result.stage import Moment

MAX_POINTS = 360
_RED = 10


class _Layout(NamedTuple):
    title: str
    y_label: str
    y_kind: YKind
    fields: dict[str, str]
    """By the name of each line, the field of Moment or ServerPoint that it shows."""


_LAYOUTS = (
    _Layout(
        "Offered load and errors", "Requests/s", "other", {"sent": "sent_per_second", "failed": "failed_per_second"}
    ),
    _Layout("Time to first token", "TTFT, ms", "latency", {"p50": "ttft_p50_ms", "p95": "ttft_p95_ms"}),
    _Layout("Time to last token", "E2E, ms", "latency", {"p50": "e2e_p50_ms", "p95": "e2e_p95_ms"}),
    _Layout("Queue depth", "Requests", "other", {"running": "running", "waiting": "waiting", "in flight": "in_flight"}),
    _Layout("KV cache and GPU", "In use, %", "percent", {"KV cache": "kv_cache_usage", "GPU": "gpu_utilization"}),
    _Layout("Replicas", "Ready pods", "count", {"ready": "replicas"}),
)


def _peaks(samples: Sequence[Moment | ServerPoint], field: str, limit: int) -> list[tuple[float, float]]:
    """At most `limit` values with their times. Where samples are merged the highest is kept, so no spike is lost."""
    if not samples or field not in type(samples[0]).model_fields:
        return []
    known = [(value, sample.at_seconds) for sample in samples if (value := getattr(sample, field)) is not None]
    group_size = ceil(len(known) / limit) or 1
    return [max(known[start : start + group_size]) for start in range(0, len(known), group_size)]


def _line(target: TargetResult, field: str, y_kind: YKind) -> list[Point]:
    factor = 100 if y_kind == "percent" else 1
    points: list[Point] = []
    for stage in target.stages:
        offset_s = stage.window.start - target.stages[0].window.start
        server_timeline = stage.server.timeline if stage.server else None
        for samples in (stage.timeline, server_timeline):
            peaks = _peaks(samples or [], field, ceil(MAX_POINTS / len(target.stages)))
            points += [(round(offset_s + at_s, 1), rounded(value * factor)) for value, at_s in peaks]
            if peaks:
                last_x = points[-1][0]
                points.append((last_x, None))  # Breaks the line between stages.
    return points


def _charts(target: TargetResult) -> list[Chart]:
    spans = []
    for stage in target.stages:
        start_s = round(stage.window.start - target.stages[0].window.start, 1)
        spans.append((start_s, round(start_s + stage.window.seconds, 1), stage.name))
    charts = []
    for title, y_label, y_kind, fields in _LAYOUTS:
        series = []
        for colour, (name, field) in enumerate(fields.items()):
            if points := _line(target, field, y_kind):
                series.append(ChartSeries(name=name, colour=_RED if name == "failed" else colour, points=points))
        if series:
            charts.append(
                Chart(
                    title=title,
                    scale="seconds",
                    xLabel="Time",
                    yLabel=y_label,
                    yKind=y_kind,
                    series=series,
                    spans=spans,
                )
            )
    return charts


def timelines(run: RunView) -> dict[str, list[Chart]]:
    """By target. A target with nothing to draw is left out."""
    return {target_view.name: charts for target_view in run.target_views if (charts := _charts(target_view.target))}
