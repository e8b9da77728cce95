"""A figure's course over a history, with the band that this run was judged by."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from latbench.regression.baseline import baseline_of, differences
from latbench.regression.changes import changes_of
from latbench.regression.formatting import describe_change, label, unit
from latbench.regression.gate import gate
from latbench.regression.history import History, RunRecord, StageMetrics
from latbench.regression.record import run_record_of
from latbench.report.charts import Chart, Series, short
from latbench.result.regression import Finding
from latbench.result.run import Result
from latbench.spec.gate import Gate

MAX_STAGES = 12
MAX_REGRESSED = 2
_USUAL = ("capacity", "ttft.p95", "tpot.p95", "e2e.p95", "throughput", "errorRate")
GroupRun = list[tuple[RunRecord, StageMetrics]]


class Trend(NamedTuple):
    charts: list[Chart]
    events: list[tuple[RunRecord, str]]


class Trends(NamedTuple):
    runs: list[RunRecord]
    by_stage: dict[str, Trend]
    left_out: int


def _events(group_run: GroupRun) -> list[tuple[RunRecord, str]]:
    events = []
    for (before, old), (entry, new) in pairwise(group_run):
        # Marked as accepted, because the gate would look past a run that regressed.
        previous = History(runs=[before.model_copy(update={"accepted": True})])
        told = [describe_change(change) for change in changes_of(new.target, entry, previous, regressed=False)]
        told += [f"{key} changed" for key in differences(old, new, "capacity")]
        if entry.accepted:
            told.append("accepted as the new baseline")
        if told:
            events.append((entry, ", ".join(told)))
    return events


def _chart(figure: str, group_run: GroupRun, finding: Finding | None, events: list[tuple[RunRecord, str]]) -> Chart:
    scale = 100 if figure == "errorRate" else 1
    series = Series(name=label(figure), colour=0, points=[], dots=[])
    for entry, reading in group_run:
        at, value = int(entry.finished_at.timestamp()), reading.values.get(figure)
        series["points"].append((at, None if value is None else short(value * scale)))
        if value is not None and figure in reading.regressed:
            series["dots"].append((at, value * scale, "alarm", f"{entry.name}: regressed"))
    chart = Chart(
        title=label(figure) if "." in figure else label(figure).capitalize(),
        scale="date",
        x="Date",
        y="Failed, %" if figure == "errorRate" else unit(figure).strip() or "Requests/s, or in flight",
        series=[series],
        spans=[
            (at, at, f"{mark}: {text}")
            for mark, (entry, text) in enumerate(events, 1)
            for at in [entry.finished_at.timestamp()]
        ],
    )
    if finding:
        level = baseline_of(figure, group_run[-1][1], group_run[:-1]).level
        since = (level[0].entry if level else group_run[0][0]).finished_at.timestamp()
        chart["band"] = since, finding.low * scale, finding.baseline * scale, finding.high * scale
    return chart


def _trend(group_run: GroupRun, findings: dict[str, Finding]) -> Trend:
    latest, events = group_run[-1][1], _events(group_run)
    regressed = sorted(latest.regressed, key=lambda figure: figure not in _USUAL)[:MAX_REGRESSED]
    figures = [figure for figure in dict.fromkeys([*regressed, *_USUAL]) if figure in latest.values]
    return Trend([_chart(figure, group_run, findings.get(figure), events) for figure in figures], events)


def _up_to(result: Result, history: History) -> History:
    """A later run is not what this one's band was made from."""
    return History(runs=[entry for entry in history.runs if entry.finished_at <= result.finished_at])


def judged_by(result: Result, history: History) -> Result:
    """With the verdict that `latbench compare` gives, unless the run has been through the gate or is the first."""
    history = _up_to(result, history)
    if result.regression or all(entry.key == (result.finished_at, result.name) for entry in history.runs):
        return result
    return gate(result, history, Gate.model_validate(result.spec.get("gate") or {}), required=True)


def trends(result: Result, history: History) -> Trends:
    result, history = judged_by(result, history), _up_to(result, history)
    runs = history.merged([run_record_of(result)]).runs
    group_runs: dict[tuple[str, str], GroupRun] = defaultdict(list)
    for entry in runs:
        for reading in entry.readings:
            group_runs[reading.target, reading.stage].append((entry, reading))
    findings: dict[tuple[str, str], dict[str, Finding]] = defaultdict(dict)
    for finding in result.regression.findings if result.regression else []:
        findings[finding.target, finding.stage][finding.figure] = finding
    keys = sorted(
        (key for key, group_run in group_runs.items() if len(group_run) > 1),
        key=lambda key: (group_runs[key][-1][0].finished_at, bool(group_runs[key][-1][1].regressed)),
        reverse=True,
    )
    by_stage = {"/".join(key): _trend(group_runs[key], findings[key]) for key in keys[:MAX_STAGES]}
    return Trends(runs, by_stage, len(keys) - len(by_stage))
