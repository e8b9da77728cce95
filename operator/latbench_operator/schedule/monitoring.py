"""The operator's /metrics. Only schedules have series, so the labels are bounded by what users have declared."""

from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily

from latbench import __version__
from latbench.regression.findings import findings_of
from latbench.regression.history import History, RunRecord
from latbench.regression.record import unresolved
from latbench.spec.gate import Gate
from latbench.spec.schedule import ScheduleSpec

_HELP = {
    "operator_info": "The operator's version.",
    "schedule_suspended": "1 while the schedule is suspended.",
    "schedule_stalled": "1 while the schedule cannot start runs. Its status says why.",
    "schedule_regressed": "1 from a regression until it is fixed or accepted.",
    "schedule_last_run_info": "The phase and reason of the latest finished run.",
    "schedule_last_run_timestamp_seconds": "When the latest run finished.",
    "schedule_due_timestamp_seconds": "The first slot after the latest valid run.",
    "latency_seconds": "A latency percentile of the latest valid run, with failures ranked slowest.",
    "output_tokens_per_second": "The throughput of the latest valid run.",
    "inputs_per_second": "The throughput of the latest valid run, for Embeddings and Rerank.",
    "goodput_per_second": "Requests per second within the objectives, in the latest valid run.",
    "error_ratio": "The share of the latest valid run's requests that failed.",
    "capacity": "The rate or concurrency that the latest valid search found.",
    "change_ratio": "How far a gated figure is from its baseline: 0.2 is 20% more.",
}
_METRIC_OF_FIGURE = {
    "throughput": "output_tokens_per_second",
    "inputRate": "inputs_per_second",
    "goodput": "goodput_per_second",
    "errorRate": "error_ratio",
    "capacity": "capacity",
}


class Gauge(NamedTuple):
    """One value of a metric."""

    name: str
    labels: dict[str, str]
    value: float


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
        yield from _figure_gauges(history.last_gated, history, spec.template.gate or Gate())


class Metrics:
    def __init__(self) -> None:
        self.schedules: dict[tuple[str, str], list[Gauge]] = {}
        """By namespace and name."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {name: GaugeMetricFamily(f"latbench_{name}", text) for name, text in _HELP.items()}
        families["operator_info"].add_sample("latbench_operator_info", {"version": __version__}, 1)
        for (namespace, schedule), gauges in list(self.schedules.items()):
            for name, labels, value in gauges:
                families[name].add_sample(
                    f"latbench_{name}", {"namespace": namespace, "schedule": schedule} | labels, value
                )
        yield from families.values()

    def serve(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        registry = CollectorRegistry()
        registry.register(self)
        start_http_server(int(port), host, registry)
