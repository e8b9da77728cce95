"""Runs requests through a fitted model: its front end, its router and the engine of each replica."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latbench.latency import Metric
from latbench.performance import scheduler
from latbench.result.capacity import Curve, ServerModel

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
MODELLED_METRICS: tuple[Metric, ...] = ("ttft", "tpot", "e2e")
MAX_PERCENTILE = 99.9
MAX_SEQUENCES = 4096
"""Stands in for a batch limit that no probe reached."""
_UNLIMITED_KV_TOKENS = 1e15
_MIN_STEP_S = 1e-6


class Requests(NamedTuple):
    """One item for each request, in the order sent."""

    sent_s: Floats
    prompt_tokens: Ints
    cached_tokens: Ints
    output_tokens: Ints
    decode_steps: Ints
    """The steps after the first token. With speculation, they are fewer than the tokens."""
    class_index: Ints


class Timings(NamedTuple):
    """When each request was first scheduled, and got its first and its last token."""

    scheduled_s: Floats
    first_s: Floats
    last_s: Floats


def latencies_ms(requests: Requests, timings: Timings, metric: Metric) -> Floats:
    """NaN for the TPOT of a reply of one token."""
    if metric == "tpot":
        later_tokens = np.where(requests.output_tokens > 1, requests.output_tokens - 1, np.nan)
        return np.asarray(1e3 * (timings.last_s - timings.first_s) / later_tokens)
    until_s = timings.first_s if metric == "ttft" else timings.last_s
    return 1e3 * (until_s - requests.sent_s)


def front_end_exits_s(sent_s: Floats, service_s: float) -> Floats:
    """When each request leaves a front end that takes `service_s` for one at a time."""
    earlier_work_s = service_s * np.arange(len(sent_s))
    return np.asarray(np.maximum.accumulate(sent_s - earlier_work_s) + earlier_work_s + service_s)


def _table_s(curve: Curve, size: int, slowdown: float) -> list[float]:
    """The curve at every count up to `size`. Past its last point, it goes on at its last slope."""
    counts = np.arange(size + 1)
    last_slope_ms = (curve.ms[-1] - curve.ms[-2]) / (curve.counts[-1] - curve.counts[-2])
    table_ms = np.interp(counts, curve.counts, curve.ms) + last_slope_ms * (counts - curve.counts[-1]).clip(min=0)
    table_s: list[float] = (table_ms * slowdown / 1e3 + _MIN_STEP_S).tolist()
    return table_s


def serve_replica(
    columns: list[Floats | Ints], limits: scheduler.Limits, costs: scheduler.StepCosts, tokens_per_step: float
) -> Floats:
    """`columns` are those of scheduler.Arrivals. The loop reads lists much faster than arrays."""
    arrivals = scheduler.Arrivals(*(column.tolist() for column in columns))
    return np.array(scheduler.serve(arrivals, limits, costs, tokens_per_step))


def simulate(model: ServerModel, requests: Requests, replica_of: Ints | None = None) -> Timings:
    """`replica_of` gives each request's replica, in place of the model's own routing."""
    count, step_time = len(requests.sent_s), model.step_time
    seconds_per_ms = model.slowdown / 1e3
    if replica_of is None and model.routing == "Random":
        replica_of = np.random.default_rng(0).integers(model.replicas, size=count)
    elif replica_of is None:
        replica_of = np.arange(count) % model.replicas
    kv_tokens = float(model.kv_tokens or _UNLIMITED_KV_TOKENS)
    limits = scheduler.Limits(
        sequences=model.max_sequences or MAX_SEQUENCES,
        step_tokens=model.max_step_tokens,
        kv_tokens=kv_tokens,
        admission_kv_tokens=kv_tokens * (1 - model.kv_headroom),
        steps_ahead=int(model.schedules_ahead),
    )
    costs = scheduler.StepCosts(
        by_tokens=_table_s(step_time.by_tokens, limits.step_tokens, model.slowdown),
        by_sequences=_table_s(step_time.by_sequences, limits.step_tokens, model.slowdown),
        prefill=step_time.prefill_ms * seconds_per_ms,
        context_token=step_time.context_token_ms * seconds_per_ms,
        attention_pair=step_time.attention_pair_ms * seconds_per_ms,
    )
    arrived_s = front_end_exits_s(requests.sent_s, model.front_end_ms * seconds_per_ms)
    arrived_s += model.delay_ms * seconds_per_ms
    new_tokens = np.maximum(requests.prompt_tokens - requests.cached_tokens, 1)
    tokens_per_step = max(1.0, float((requests.output_tokens - 1).sum() / max(1, requests.decode_steps.sum())))
    columns: list[Floats | Ints] = [arrived_s, new_tokens, requests.cached_tokens, requests.decode_steps]
    times_s = np.empty((3, count))
    for replica in range(model.replicas):
        own = np.flatnonzero(replica_of % model.replicas == replica)
        times_s[:, own] = serve_replica([column[own] for column in columns], limits, costs, tokens_per_step)
    return Timings(*times_s)
