"""A benchmark's Prometheus series: live figures while it runs, and then its outcome.

They all come from the status, so that a restart loses none. It is not parsed, as thousands are read at start-up.
"""

from collections.abc import Iterator
from datetime import datetime

from latbench.kube.api import Object
from latbench.latency import HEADLINE_METRICS
from latbench.regression.conditions import SEARCH
from latbench.result.live import MAX_LIVE_AGE_S
from latbench_operator.metrics import Gauge, Metrics
from latbench_operator.names import SCHEDULE, label, name_of

_RATES = {
    "requestsPerSecond": "requests_per_second",
    "outputTokensPerSecond": "output_tokens_per_second",
    "inputsPerSecond": "inputs_per_second",
}


def _figure_gauges(prefix: str, labels: dict[str, str], figures: Object) -> Iterator[Gauge]:
    """`figures` is a stage or its live figures, whose fields have the same names."""
    for metric in HEADLINE_METRICS:
        if latency := figures.get(f"{metric}Ms"):
            for percentile in ("50", "95", "99"):
                which = {"metric": metric, "percentile": percentile}
                yield Gauge(f"{prefix}_latency_seconds", labels | which, latency[f"p{percentile}"] / 1000)
    for field, name in _RATES.items():
        if field in figures:
            yield Gauge(f"{prefix}_{name}", labels, figures[field])
    requests = figures.get("requests")
    if requests and (ended := requests["succeeded"] + requests["failed"]):
        yield Gauge(f"{prefix}_error_ratio", labels, requests["failed"] / ended)


def _live_gauges(target: Object) -> list[Gauge]:
    """Only one series names the stage, so that a search's probes do not each start a whole set."""
    progress, labels = target.get("progress", {}), {"target": target["name"]}
    if "live" not in progress:
        return []
    gauges = [
        Gauge("live_stage_info", labels | {"stage": progress.get("stage", "")}, 1),
        Gauge("live_requests_in_flight", labels, progress["inFlight"]),
        *_figure_gauges("live", labels, progress["live"]),
    ]
    return [gauge._replace(expires_at=progress["at"] + MAX_LIVE_AGE_S) for gauge in gauges]


def _target_gauges(target: Object) -> Iterator[Gauge]:
    labels, capacity = {"target": target["name"]}, target.get("capacity")
    for stage in target.get("stages", []):
        if stage["valid"] and (not capacity or stage["name"] == capacity.get("stage")):
            yield from _figure_gauges("benchmark", labels | {"stage": SEARCH if capacity else stage["name"]}, stage)
    for by in ("rate", "concurrency"):
        if capacity and by in capacity:
            yield Gauge("benchmark_capacity", labels | {"by": by, "limited_by": capacity["limitedBy"]}, capacity[by])


def _outcome_gauges(status: Object) -> Iterator[Gauge]:
    for target in status.get("targets", []):
        yield from _target_gauges(target)
    for standing in status.get("comparison", {}).get("ranking", []):
        if "rank" in standing and "undecided" not in status["comparison"]:
            yield Gauge("benchmark_rank", {"target": standing["name"]}, standing["rank"])


def update_series(metrics: Metrics, benchmark: Object, is_deleted: bool = False) -> None:
    """A scheduled run has series only while it runs. Its outcome is in those of its schedule."""
    key, status = (benchmark["metadata"]["namespace"], name_of(benchmark)), benchmark.get("status", {})
    is_finished = "finishedAt" in status
    if is_deleted or "phase" not in status or (is_finished and label(benchmark, SCHEDULE)):
        metrics.remove_benchmark(key)
        return
    info = Gauge("benchmark_info", {"phase": status["phase"], "reason": status.get("verdict", {}).get("reason", "")}, 1)
    if is_finished:
        finished_at = datetime.fromisoformat(status["finishedAt"]).timestamp()
        gauges = [info, Gauge("benchmark_finished_timestamp_seconds", {}, finished_at), *_outcome_gauges(status)]
        metrics.set_benchmark(key, gauges, finished_at)
    else:
        live = [gauge for target in status.get("targets", []) for gauge in _live_gauges(target)]
        metrics.set_benchmark(key, [info, *live])
