"""Each target's run over time."""

from collections.abc import Sequence
from math import ceil

from latbench.report.charts import Chart, Point, Series, short
from latbench.report.views import Outline
from latbench.result.base import Data
from latbench.result.run import TargetResult

MAX_POINTS = 360
RED = 10
# Each chart's title and unit, and its lines by name and field. The fields are Moment's and ServerPoint's.
_CHARTS = (
    ("Offered load and errors", "Requests/s", {"sent": "sent_per_second", "failed": "failed_per_second"}),
    ("Time to first token", "TTFT, ms", {"p50": "ttft_p50_ms", "p95": "ttft_p95_ms"}),
    ("Time to last token", "E2E, ms", {"p50": "e2e_p50_ms", "p95": "e2e_p95_ms"}),
    ("Queue depth", "Requests", {"running": "running", "waiting": "waiting", "in flight": "in_flight"}),
    ("KV cache and GPU", "In use, %", {"KV cache": "kv_cache_usage", "GPU": "gpu_utilization"}),
    ("Replicas", "Ready pods", {"ready": "replicas"}),
)


def _peaks(slices: Sequence[Data], field: str, offset_s: float, most: int) -> list[Point]:
    """Where slices must be merged the highest stands for them, so that no spike is lost."""
    if not slices or not hasattr(slices[0], field):
        return []
    known = [(value, vars(one)["at_seconds"]) for one in slices if (value := vars(one)[field]) is not None]
    size, scale = ceil(len(known) / most) or 1, 100 if field in ("kv_cache_usage", "gpu_utilization") else 1
    peaks = (max(known[start : start + size]) for start in range(0, len(known), size))
    return [(round(offset_s + at_s, 1), short(value * scale)) for value, at_s in peaks]


def _line(target: TargetResult, field: str) -> list[Point]:
    points: list[Point] = []
    for stage in target.stages:
        offset_s = stage.window.start - target.stages[0].window.start
        for slices in (stage.timeline, stage.server.timeline if stage.server else None):
            if peaks := _peaks(slices or [], field, offset_s, ceil(MAX_POINTS / len(target.stages))):
                points += [*peaks, (peaks[-1][0], None)]
    return points


def _charts(target: TargetResult) -> list[Chart]:
    spans = [
        (start_s, round(start_s + stage.window.seconds, 1), stage.name)
        for stage in target.stages
        for start_s in [round(stage.window.start - target.stages[0].window.start, 1)]
    ]
    charts = []
    for title, unit, lines in _CHARTS:
        series = [
            Series(name=name, colour=RED if name == "failed" else colour, points=points)
            for colour, (name, field) in enumerate(lines.items())
            if (points := _line(target, field))
        ]
        if series:
            charts.append(Chart(title=title, scale="seconds", x="Time", y=unit, series=series, spans=spans))
    return charts


def timelines(run: Outline) -> dict[str, list[Chart]]:
    return {target_view.name: charts for target_view in run.target_views if (charts := _charts(target_view.target))}
