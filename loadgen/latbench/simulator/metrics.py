"""The engine's state under the metric names, labels and buckets of vLLM and of NVIDIA's DCGM exporter."""

import json
import os
import socket
import time
import uuid
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from latbench.simulator.batching import Engine, Request
from latbench.simulator.cache import BLOCK_TOKENS
from latbench.simulator.settings import Settings

# fmt: off
TTFT_BUCKETS_S = (.001, .005, .01, .02, .04, .06, .08, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560)
TOKEN_BUCKETS_S = (.01, .025, .05, .075, .1, .15, .2, .3, .4, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
PHASE_BUCKETS_S = (.3, .5, .8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
# fmt: on
FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
IDLE_W, BUSY_W, MEMORY_USED_MIB, MEMORY_FREE_MIB = 50, 300, 21_000, 2_000
UTILISATION_WINDOW_S = 1.0


def single_series(name: str, kind: str, labels: dict[str, str], value: float) -> Metric:
    metric = Metric(name.removesuffix("_total"), "Simulated.", kind)
    metric.add_sample(name, labels, value)
    return metric


class VllmMetrics:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._labels = {"engine": "0", "model_name": settings.models[0]}
        self._registry = CollectorRegistry()
        lengths = [n * 10**power for power in range(8) for n in (1, 2, 5) if n * 10**power <= settings.max_model_len]
        itl = "time_per_output_token_seconds" if settings.old_metric_names else "inter_token_latency_seconds"
        self._ttft = self._histogram("time_to_first_token_seconds", *TTFT_BUCKETS_S)
        self._itl = self._histogram(itl, *TOKEN_BUCKETS_S)
        self._tpot = self._histogram(
            "request_time_per_output_token_seconds", *TOKEN_BUCKETS_S, exposed=not settings.old_metric_names
        )
        self._e2e = self._histogram("e2e_request_latency_seconds", *PHASE_BUCKETS_S)
        self._queue, self._prefill, self._decode, self._inference = (
            self._histogram(f"request_{phase}_time_seconds", *PHASE_BUCKETS_S)
            for phase in ("queue", "prefill", "decode", "inference")
        )
        self._prompt = self._histogram("request_prompt_tokens", *lengths)
        self._generation = self._histogram("request_generation_tokens", *lengths)
        labels = [*self._labels, "finished_reason"]
        finished = Counter("vllm:request_success", "Simulated.", labels, registry=self._registry)
        self._finished = {reason: finished.labels(*self._labels.values(), reason) for reason in FINISH_REASONS}

    def _histogram(self, name: str, *buckets: float, exposed: bool = True) -> Histogram:
        registry = self._registry if exposed else None
        family = Histogram(f"vllm:{name}", "Simulated.", self._labels, registry=registry, buckets=buckets)
        return family.labels(**self._labels)

    def observe_tokens(self, request: Request, previous_s: float | None) -> None:
        if previous_s is None:
            self._ttft.observe(request.last_token_s - request.arrived_s)
        else:
            self._itl.observe(request.last_token_s - previous_s)

    def observe_finish(self, request: Request, reason: str) -> None:
        decode_s = request.last_token_s - request.first_token_s
        self._finished[reason].inc()
        self._e2e.observe(request.last_token_s - request.arrived_s)
        self._queue.observe(request.scheduled_s - request.arrived_s)
        self._prefill.observe(request.first_token_s - request.scheduled_s)
        self._decode.observe(decode_s)
        self._inference.observe(request.last_token_s - request.scheduled_s)
        self._tpot.observe(decode_s / max(1, request.output_tokens - 1))
        self._prompt.observe(request.prompt_tokens)
        self._generation.observe(request.output_tokens)

    def collect(self) -> Iterator[Metric]:
        engine, totals, old = self._engine, self._engine.totals, self._settings.old_metric_names
        prefix_cache = "gpu_prefix_cache" if old else "prefix_cache"
        values = {
            "num_requests_running": len(engine.running),
            "num_requests_waiting": len(engine.waiting),
            "gpu_cache_usage_perc" if old else "kv_cache_usage_perc": engine.cache.used / engine.cache.blocks,
            "prompt_tokens_total": totals.prompt_tokens,
            "generation_tokens_total": totals.generated_tokens,
            "num_preemptions_total": totals.preemptions,
            f"{prefix_cache}_queries_total": totals.prompt_tokens if self._settings.prefix_caching else 0,
            f"{prefix_cache}_hits_total": totals.cached_tokens,
        }
        if not old:
            values["prompt_tokens_cached_total"] = totals.cached_tokens
        if engine.hardware.draft_tokens:
            values["spec_decode_num_drafts_total"] = totals.drafts
            values["spec_decode_num_draft_tokens_total"] = totals.draft_tokens
            values["spec_decode_num_accepted_tokens_total"] = totals.accepted_tokens
        for name, value in values.items():
            yield single_series(f"vllm:{name}", "counter" if name.endswith("_total") else "gauge", self._labels, value)
        config = {
            "engine": "0",
            "block_size": str(BLOCK_TOKENS),
            "num_gpu_blocks": str(engine.cache.blocks),
            "enable_prefix_caching": str(self._settings.prefix_caching),
        }
        yield single_series("vllm:cache_config_info", "gauge", config, 1)
        yield from self._registry.collect()


class GpuMetrics:
    """One GPU that draws more power while the engine steps."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started_s = time.monotonic()
        self._readings = deque([(self._started_s, 0.0)])
        pod = os.environ.get("POD_NAME")
        self._labels = {
            "gpu": "0",
            "UUID": f"GPU-{uuid.uuid4()}",
            "pci_bus_id": "00000000:00:04.0",
            "device": "nvidia0",
            "modelName": "Simulated GPU",
            "hostname": socket.gethostname(),
            **({"pod": pod, "namespace": os.environ.get("POD_NAMESPACE", "")} if pod else {}),
        }

    def exposition(self) -> str:
        now_s = time.monotonic()
        busy_s = self._engine.totals.busy_s - max(0.0, self._engine.now_s - now_s)
        while len(self._readings) > 1 and self._readings[1][0] <= now_s - UTILISATION_WINDOW_S:
            self._readings.popleft()
        then_s, busy_then_s = self._readings[0]
        self._readings.append((now_s, busy_s))
        share = min(1.0, max(0.0, (busy_s - busy_then_s) / (now_s - then_s)))
        energy_j = IDLE_W * (now_s - self._started_s) + (BUSY_W - IDLE_W) * busy_s
        series = {
            "GPU_UTIL": ("gauge", round(100 * share)),
            "FB_USED": ("gauge", MEMORY_USED_MIB),
            "FB_FREE": ("gauge", MEMORY_FREE_MIB),
            "POWER_USAGE": ("gauge", IDLE_W + (BUSY_W - IDLE_W) * share),
            "TOTAL_ENERGY_CONSUMPTION": ("counter", round(1000 * energy_j)),
        }
        # Written by hand, because prometheus_client would append `_total` to the counter's name.
        labels = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in self._labels.items())
        return "".join(
            f"# TYPE DCGM_FI_DEV_{name} {kind}\nDCGM_FI_DEV_{name}{{{labels}}} {value}\n"
            for name, (kind, value) in series.items()
        )
