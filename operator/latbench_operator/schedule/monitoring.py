"""A schedule's Prometheus series."""

from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile

from latbench.regression.findings import findings_of
from latbench.regression.history import History, RunRecord
from latbench.regression.record import unresolved
from latbench.spec.gate import Gate
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.metrics import Gauge

_METRIC_OF_FIGURE = {
    "throughput": "output_tokens_per_second",
    "inputRate": "inputs_per_second",
    "goodput": "goodput_per_second",
    "errorRate": "error_ratio",
    "capacity": "capacity",
}


def _figure_gauges(run: RunRecord, history: History, settings: Gate) -> Iterator[Gauge]:
    for stage in run.stages:
        labels = {"target": stage.target, "stage": stage.stage}
        for figure, value in stage.values.items():
            metric, _, percentile = figure.partition(".p")
            if percentile:
                seconds = float("inf") if value is None else value / 1000
                yield Gauge("latency_seconds", labels | {"metric": metric, "percentile": percentile}, seconds)
            elif figure in _METRIC_OF_FIGURE and value is not None:
                yield Gauge(_METRIC_OF_FIGURE[figure], labels, value)
    earlier = History(runs=list(takewhile(lambda other: other is not run, history.runs)))
    for finding in findings_of(run, earlier, settings):
        if finding.change is not None:
            labels = {"target": finding.target, "stage": finding.stage, "figure": finding.figure}
            yield Gauge("change_ratio", labels, finding.change)


def schedule_gauges(spec: ScheduleSpec, history: History, created: datetime) -> Iterator[Gauge]:
    """They all come from the history, so that a restart loses none."""
    yield Gauge("schedule_suspended", {}, spec.suspend)
    yield Gauge("schedule_regressed", {}, unresolved(history, spec.template) is not None)
    valid_run_times = [run.finished_at for run in history.runs if run.stages and (run.phase != "Error" or run.accepted)]
    if due := next(spec.slots(max([created, *valid_run_times])), None):
        yield Gauge("schedule_due_timestamp_seconds", {}, due.timestamp())
    if history.runs:
        last = history.runs[-1]
        yield Gauge("schedule_last_run_info", {"phase": last.phase, "reason": last.reason}, 1)
        yield Gauge("schedule_last_run_timestamp_seconds", {}, last.finished_at.timestamp())
    if history.last_gated:
        yield from _figure_gauges(history.last_gated, history, spec.template.gate_settings)
