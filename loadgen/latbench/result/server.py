"""Figures from the metrics of the server and of its GPUs."""

from typing import Literal

from latbench.result.base import Data, Figure, Text

Role = Literal["Prefill", "Decode"]
"""In split serving, a prefill pod reads a request's prompt, and a decode pod writes its reply."""


class Gauge(Data):
    mean: Figure
    max: Figure


class Replica(Data):
    name: Text
    role: Literal["Prefill"] | None = None
    """Prefill: the pod only processes prompts. Other pods finish its requests, and only those count in the totals."""
    requests: int | None = None
    share: Figure | None = None
    """Its share of the requests that pods of its role served, from 0 to 1."""


class RoleFigures(Data):
    """The prefill pods or the decode pods of a target with split serving."""

    role: Role
    pods: int
    requests: int | None = None
    queue_ms: Figure | None = None
    """The mean time that one of its requests waited."""
    running: Gauge | None = None
    waiting: Gauge | None = None
    kv_cache_usage: Gauge | None = None


class ServerPoint(Data):
    """The server's state at one moment."""

    at_seconds: Figure
    """Seconds after the start of the stage's window."""
    running: Figure | None = None
    waiting: Figure | None = None
    kv_cache_usage: Figure | None = None
    gpu_utilization: Figure | None = None


class ServerFigures(Data):
    """The server's own metrics over a stage, or over a whole run."""

    source: Literal["Prometheus", "Scrape"] | None = None
    missing: Text | None = None
    """Why there are no figures."""
    incomplete: Text | None = None
    """Why the counts may fall short, such as a pod that restarted or could not be read."""
    seconds: Figure | None = None
    """The time between the first and last samples used. Counts cover this span, which can exceed the window."""
    requests: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    other_requests: int | None = None
    """Requests of other clients that the server finished meanwhile. Absent where they could not be counted."""
    queue_ms: Figure | None = None
    """The mean per request, as are the times that follow."""
    prefill_ms: Figure | None = None
    decode_ms: Figure | None = None
    ttft_ms: Figure | None = None
    itl_ms: Figure | None = None
    e2e_ms: Figure | None = None
    decode_per_token_ms: Figure | None = None
    """llama.cpp's decoding time over all its tokens. A reply has one gap fewer, so this is a little under ITL."""
    running: Gauge | None = None
    waiting: Gauge | None = None
    kv_cache_usage: Gauge | None = None
    """From 0 to 1, averaged over replicas."""
    prefix_cache_hit_rate: Figure | None = None
    speculation_acceptance_rate: Figure | None = None
    preemptions: int | None = None
    replicas: list[Replica] | None = None
    roles: list[RoleFigures] | None = None
    """Present only with split serving."""
    timeline: list[ServerPoint] | None = None


class GpuFigures(Data):
    """DCGM's metrics of the target's GPUs over a stage."""

    missing: Text | None = None
    """Why there are no figures."""
    gpus: int | None = None
    utilization: Figure | None = None
    """The mean, from 0 to 1."""
    memory_used_mib: Figure | None = None
    """The most memory that any one GPU used."""
    power_watts: Figure | None = None
    """The mean, summed over the GPUs."""
    joules_per_output_token: Figure | None = None
