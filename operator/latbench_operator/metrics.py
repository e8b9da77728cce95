"""The operator's /metrics: the names of its series, their latest values, and the limit on their number."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily

from latbench import __version__

MAX_BENCHMARK_SERIES = 10_000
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
    "benchmark_info": "A benchmark's phase, and its verdict's reason once it has finished.",
    "benchmark_finished_timestamp_seconds": "When the benchmark finished.",
    "benchmark_latency_seconds": "A latency percentile of a finished benchmark's valid stage, over its successes.",
    "benchmark_requests_per_second": "The requests that succeeded in that stage.",
    "benchmark_output_tokens_per_second": "The throughput of that stage.",
    "benchmark_inputs_per_second": "The throughput of that stage, for Embeddings and Rerank.",
    "benchmark_error_ratio": "The share of that stage's requests that failed.",
    "benchmark_capacity": "The rate or concurrency that the benchmark's search found.",
    "benchmark_rank": "A target's place in the benchmark's comparison: 1 is best.",
    "live_stage_info": "The stage that a target is running.",
    "live_requests_in_flight": "The requests that a target has yet to answer. They are in no other live figure.",
    "live_latency_seconds": "Provisional: a latency percentile of the running stage so far, over its successes.",
    "live_requests_per_second": "Provisional: the requests that have succeeded in the running stage.",
    "live_output_tokens_per_second": "Provisional: the throughput of the running stage so far.",
    "live_inputs_per_second": "Provisional: the throughput of the running stage so far, for Embeddings and Rerank.",
    "live_error_ratio": "Provisional: the share of the running stage's requests that have failed.",
    "notices_unsent": "The notices that wait to be posted to a channel.",
    "notices_failing": "Those of them that could not be posted or stored.",
}
Key = tuple[str, str]
"""A namespace and a name."""


class Gauge(NamedTuple):
    """One value of a metric."""

    name: str
    labels: dict[str, str]
    value: float
    expires_at: float = math.inf
    """The Unix time from which it is no longer served, even if the operator hears nothing more."""


class Metrics:
    def __init__(self) -> None:
        self.schedules: dict[Key, list[Gauge]] = {}
        self.channels: dict[Key, list[Gauge]] = {}
        self._benchmarks: dict[Key, list[Gauge]] = {}
        self._finished_at: dict[Key, float] = {}

    def set_benchmark(self, key: Key, gauges: list[Gauge], finished_at: float = math.inf) -> None:
        """Replaces its series. Beyond the limit, the benchmarks that finished first lose all of theirs."""
        self._benchmarks[key], self._finished_at[key] = gauges, finished_at
        while sum(map(len, self._benchmarks.values())) > MAX_BENCHMARK_SERIES:
            self.remove_benchmark(min(self._finished_at, key=self._finished_at.__getitem__))

    def remove_benchmark(self, key: Key) -> None:
        self._benchmarks.pop(key, None)
        self._finished_at.pop(key, None)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {name: GaugeMetricFamily(f"latbench_{name}", text) for name, text in _HELP.items()}
        families["operator_info"].add_sample("latbench_operator_info", {"version": __version__}, 1)
        now = time.time()
        by_kind = {"schedule": self.schedules, "benchmark": self._benchmarks, "channel": self.channels}
        for kind, resources in by_kind.items():
            for (namespace, name), gauges in resources.copy().items():  # A copy, as other threads change it.
                for gauge in gauges:
                    if now < gauge.expires_at:
                        labels = {"namespace": namespace, kind: name} | gauge.labels
                        families[gauge.name].add_sample(f"latbench_{gauge.name}", labels, gauge.value)
        yield from families.values()

    def serve(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        registry = CollectorRegistry()
        registry.register(self)
        start_http_server(int(port), host, registry)
