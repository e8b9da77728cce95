"""The engine's state under SGLang's metric names and labels. As in SGLang, a series appears with its first event."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from latbench.simulator.batching import Engine, Request
from latbench.simulator.metrics import single_series
from latbench.simulator.settings import Settings


class SglangMetrics:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._registry = CollectorRegistry()
        self._labels = {"model_name": settings.models[0], "engine_type": "unified"}
        self._scheduler_labels = self._labels | {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}
        self._counters: dict[str, Counter] = {}
        self._histograms: dict[str, Histogram] = {}

    def _count(self, name: str, labels: dict[str, str], amount: int) -> None:
        if name not in self._counters:
            self._counters[name] = Counter(f"sglang:{name}", "Simulated.", labels, registry=self._registry)
        self._counters[name].labels(**labels).inc(amount)

    def _observe(self, name: str, labels: dict[str, str], seconds: float) -> None:
        if name not in self._histograms:
            self._histograms[name] = Histogram(f"sglang:{name}", "Simulated.", labels, registry=self._registry)
        self._histograms[name].labels(**labels).observe(seconds)

    def observe_tokens(self, request: Request, previous_s: float | None) -> None:
        if previous_s is not None:
            self._observe("inter_token_latency_seconds", self._labels, request.last_token_s - previous_s)
            return
        self._observe("time_to_first_token_seconds", self._labels, request.last_token_s - request.arrived_s)
        self._observe("queue_time_seconds", self._scheduler_labels, request.scheduled_s - request.arrived_s)
        prefill_labels = self._scheduler_labels | {"stage": "prefill_forward"}
        self._observe("per_stage_req_latency_seconds", prefill_labels, request.last_token_s - request.scheduled_s)

    def observe_finish(self, request: Request, _reason: str) -> None:
        self._count("num_requests_total", self._labels, 1)
        self._count("prompt_tokens_total", self._labels, request.prompt_tokens)
        self._count("generation_tokens_total", self._labels, request.output_tokens)
        if request.cached_tokens:
            self._count("cached_tokens_total", self._labels | {"cache_source": "device"}, request.cached_tokens)
        self._observe("e2e_request_latency_seconds", self._labels, request.last_token_s - request.arrived_s)
        if request.output_tokens > 1:
            gap_s = (request.last_token_s - request.first_token_s) / (request.output_tokens - 1)
            self._observe("request_time_per_output_token_seconds", self._labels | {"is_streaming": "true"}, gap_s)

    def collect(self) -> Iterator[Metric]:
        engine, labels = self._engine, self._scheduler_labels
        yield single_series("sglang:num_running_reqs", "gauge", labels, len(engine.running))
        yield single_series("sglang:num_queue_reqs", "gauge", labels, len(engine.waiting))
        yield single_series("sglang:token_usage", "gauge", labels, engine.cache.used / engine.cache.blocks)
        if engine.totals.preemptions:
            yield single_series("sglang:num_retracted_requests_total", "counter", labels, engine.totals.preemptions)
        yield from self._registry.collect()
