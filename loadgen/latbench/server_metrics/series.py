"""Raw samples of each pod, under latbench's own names whatever the server and its version call them."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_HISTOGRAMS = {
    "queue": ("request_queue_time_seconds",),
    "prefill": ("request_prefill_time_seconds",),
    "decode": ("request_decode_time_seconds",),
    "ttft": ("time_to_first_token_seconds",),
    "itl": ("inter_token_latency_seconds", "time_per_output_token_seconds"),
    "e2e": ("e2e_request_latency_seconds",),
}


def _sglang(name: str) -> list[str]:
    """Some scrapers and exporters replace the colon."""
    return [f"sglang:{name}", f"sglang_{name}"]


# Some vLLM releases expose a figure under its new and its old name at once, so the first name found wins.
COUNTERS = {
    "requests": ["vllm:request_success_total", *_sglang("num_requests_total"), "tgi_request_success"],
    "prompt_tokens": [
        "vllm:prompt_tokens_total",
        "llamacpp:prompt_tokens_total",
        *_sglang("prompt_tokens_total"),
        "tgi_request_input_length_sum",
    ],
    "output_tokens": [
        "vllm:generation_tokens_total",
        "llamacpp:tokens_predicted_total",
        *_sglang("generation_tokens_total"),
        "tgi_request_generated_tokens_sum",
    ],
    "generating_s": ["llamacpp:tokens_predicted_seconds_total"],
    "preemptions": ["vllm:num_preemptions_total"],
    "cache_queries": ["vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"],
    "cache_hits": ["vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"],
    "drafted": ["vllm:spec_decode_num_draft_tokens_total"],
    "accepted": ["vllm:spec_decode_num_accepted_tokens_total"],
    **{
        f"{phase}_{part}": [f"vllm:{name}_{part}" for name in names]
        for phase, names in _HISTOGRAMS.items()
        for part in ("sum", "count")
    },
}
GAUGES = {
    "running": [
        "vllm:num_requests_running",
        "llamacpp:requests_processing",
        *_sglang("num_running_reqs"),
        "tgi_batch_current_size",
    ],
    "waiting": [
        "vllm:num_requests_waiting",
        "llamacpp:requests_deferred",
        *_sglang("num_queue_reqs"),
        "tgi_queue_size",
    ],
    "kv_cache_usage": ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "llamacpp:kv_cache_usage_ratio"],
}
_SIGNALS = {**COUNTERS, **GAUGES, "started": ["process_start_time_seconds"]}
NAMES = sorted({name for names in _SIGNALS.values() for name in names})
_COLUMNS = {signal: column for column, signal in enumerate(_SIGNALS)}

MAX_SAMPLES = 2048
MAX_PODS = 256
LARGEST_VALUE = 1e18


def signals(readings: Iterable[tuple[str, float]]) -> dict[str, float]:
    """One scrape's values by signal, over all engines. Empty unless they came from an inference server."""
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for name, value in readings:
        totals[name] += value if 0 <= value < LARGEST_VALUE else math.nan
        counts[name] += 1
    found = {}
    for signal, names in _SIGNALS.items():
        if known := next((name for name in names if not math.isnan(totals.get(name, math.nan))), None):
            found[signal] = totals[known] / (counts[known] if signal in ("kv_cache_usage", "started") else 1)
    return found if found.keys() - {"started"} else {}


class Sample(NamedTuple):
    """One scrape of one pod. Counters run on across restarts, so any two samples can be subtracted."""

    at: float
    restarts: int
    values: "array[float]"

    def get(self, signal: str) -> float | None:
        value = self.values[_COLUMNS[signal]]
        return None if math.isnan(value) else value


@dataclass
class Pod:
    samples: list[Sample] = field(default_factory=list)
    restarts: int = 0
    _latest: dict[str, float] = field(default_factory=dict)
    _carried: dict[str, float] = field(default_factory=dict)

    def add(self, at: float, found: dict[str, float]) -> None:
        if self.samples and at <= self.samples[-1].at:
            return
        if self._restarted(found):
            self.restarts += 1
            self._carried = {name: self._carried.get(name, 0) + self._latest.get(name, 0) for name in COUNTERS}
            self._latest = {}
        self._latest |= found
        values = array("d", (found.get(signal, math.nan) + self._carried.get(signal, 0) for signal in _SIGNALS))
        self.samples.append(Sample(at, self.restarts, values))
        if len(self.samples) > MAX_SAMPLES:
            self._thin()

    def _restarted(self, found: dict[str, float]) -> bool:
        shared = found.keys() & self._latest.keys()
        # A start time is derived from the boot time, which wanders a little as the clock is adjusted.
        moved = "started" in shared and abs(found["started"] - self._latest["started"]) > 2
        return moved or any(found[name] < self._latest[name] for name in shared if name in COUNTERS)

    def _thin(self) -> None:
        """Keeps the first sample and the recent ones, and spaces out the rest."""
        old, recent = self.samples[: -MAX_SAMPLES // 4], self.samples[-MAX_SAMPLES // 4 :]
        step_s = (old[-1].at - old[0].at) / (MAX_SAMPLES // 2)
        first_of_step = {(sample.at - old[0].at) // step_s: sample for sample in reversed(old)}
        self.samples = [*reversed(first_of_step.values()), *recent]


def increases_between(first: Sample, last: Sample) -> dict[str, float]:
    """By counter. SGLang and TGI show no counter before their first request, so those start from zero."""
    unused = all(first.get(signal) is None for signal in COUNTERS)
    ends = {signal: (0 if unused else first.get(signal), last.get(signal)) for signal in COUNTERS}
    return {signal: end - start for signal, (start, end) in ends.items() if start is not None and end is not None}


class Outage(NamedTuple):
    """From when to when a pod gave no samples, and why."""

    start: float
    end: float
    reason: str


@dataclass
class Series:
    pods: dict[str, Pod] = field(default_factory=dict)
    outages: dict[str, Outage] = field(default_factory=dict)
    unusable: str | None = None
    """Why none of the samples can be trusted."""
