"""The charts of each figure over a history of runs, with the band that this run was compared with."""

from collections import defaultdict
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from latbench.latency import HEADLINE_METRICS
from latbench.regression.baseline import baseline_of, differences
from latbench.regression.changes import changes_of
from latbench.regression.formatting import describe_change, label, unit
from latbench.regression.gate import gate
from latbench.regression.history import History, RunRecord, StageHistory
from latbench.regression.record import run_record_of
from latbench.report.charts import Chart, ChartSeries, rounded
from latbench.result.regression import Finding
from latbench.result.run import Result
from latbench.spec.gate import Gate

MAX_STAGES = 12
MAX_REGRESSED_FIGURES = 2
_USUAL_FIGURES = ("capacity", *(f"{metric}.p95" for metric in HEADLINE_METRICS), "throughput", "inputRate", "errorRate")


class Trend(NamedTuple):
    """One stage's charts, and the runs at which its set-up changed."""

    charts: list[Chart]
    events: list[tuple[RunRecord, str]]


class Trends(NamedTuple):
    runs: list[RunRecord]
    by_stage: dict[str, Trend]
    left_out: int
    """How many stages are not drawn."""


def _events(stage_history: StageHistory) -> list[tuple[RunRecord, str]]:
    events = []
    for (before, old), (run, new) in pairwise(stage_history):
        # Marked as accepted, because the gate would look past a run that regressed.
        previous = History(runs=[before.model_copy(update={"accepted": True})])
        changes = [describe_change(change) for change in changes_of(new.target, run, previous, regressed=False)]
        changes += [f"{key} changed" for key in differences(old, new, "capacity")]
        if run.accepted:
            changes.append("accepted as the new baseline")
        if changes:
            events.append((run, ", ".join(changes)))
    return events


def _chart(
    figure: str, stage_history: StageHistory, finding: Finding | None, events: list[tuple[RunRecord, str]]
) -> Chart:
    scale = 100 if figure == "errorRate" else 1
    series = ChartSeries(name=label(figure), colour=0, points=[], dots=[])
    for run, metrics in stage_history:
        at = int(run.finished_at.timestamp())
        value = metrics.values.get(figure)
        series["points"].append((at, None if value is None else rounded(value * scale)))
        if value is not None and figure in metrics.regressed:
            series["dots"].append((at, value * scale, "alarm", f"{run.name}: regressed"))
    spans = []
    for number, (run, text) in enumerate(events, 1):
        spans.append((run.finished_at.timestamp(), run.finished_at.timestamp(), f"{number}: {text}"))
    is_latency = "." in figure  # Such as ttft.p95.
    y_label = unit(figure).strip() or "Requests/s, or in flight"
    chart = Chart(
        title=label(figure) if is_latency else label(figure).capitalize(),
        scale="date",
        xLabel="Date",
        yLabel="Failed, %" if figure == "errorRate" else y_label,
        yKind="latency" if is_latency else "other",
        series=[series],
        spans=spans,
    )
    if finding:
        *earlier, (_, latest) = stage_history
        level = baseline_of(figure, latest, earlier).level
        first_run, _ = stage_history[0]
        since = (level[0].run if level else first_run).finished_at.timestamp()
        chart["band"] = since, finding.low * scale, finding.baseline * scale, finding.high * scale
    return chart


def _trend(stage_history: StageHistory, findings: dict[str, Finding]) -> Trend:
    _, latest = stage_history[-1]
    events = _events(stage_history)
    regressed = sorted(latest.regressed, key=lambda figure: figure not in _USUAL_FIGURES)[:MAX_REGRESSED_FIGURES]
    figures = [figure for figure in dict.fromkeys([*regressed, *_USUAL_FIGURES]) if figure in latest.values]
    return Trend([_chart(figure, stage_history, findings.get(figure), events) for figure in figures], events)


def _up_to(result: Result, history: History) -> History:
    """The history without the runs that finished after this one."""
    return History(runs=[run for run in history.runs if run.finished_at <= result.finished_at])


def compared_with(result: Result, history: History) -> Result:
    """The result as `latbench compare` judges it. A first or already compared run is unchanged."""
    history = _up_to(result, history)
    if result.regression or all(run.key == (result.finished_at, result.name) for run in history.runs):
        return result
    return gate(result, history, Gate.model_validate(result.spec.get("gate") or {}), required=True)


def trends(result: Result, history: History) -> Trends:
    result = compared_with(result, history)
    history = _up_to(result, history)
    runs = history.merged([run_record_of(result)]).runs
    histories: dict[tuple[str, str], StageHistory] = defaultdict(list)
    for run in runs:
        for metrics in run.stages:
            histories[metrics.place].append((run, metrics))
    findings: dict[tuple[str, str], dict[str, Finding]] = defaultdict(dict)
    for finding in result.regression.findings if result.regression else []:
        findings[finding.target, finding.stage][finding.figure] = finding

    def priority(key: tuple[str, str]) -> tuple[datetime, bool]:
        """The latest run's stages come first, and of those the ones that regressed."""
        run, metrics = histories[key][-1]
        return run.finished_at, bool(metrics.regressed)

    keys = sorted(
        (key for key, stage_history in histories.items() if len(stage_history) > 1), key=priority, reverse=True
    )
    by_stage = {"/".join(key): _trend(histories[key], findings[key]) for key in keys[:MAX_STAGES]}
    return Trends(runs, by_stage, len(keys) - len(by_stage))
