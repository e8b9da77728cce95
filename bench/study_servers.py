"""The seeded servers of the capacity study, and their true capacities.

The step times are figures that we fitted to two public sets of measurements. The B300 rows are from steps of vLLM in
ai-dynamo/aiconfigurator (Apache-2.0). The others are from the dense layers in microsoft/vidur (MIT), with a context
cost from each GPU's memory bandwidth.
"""

import ctypes
import hashlib
import math
import os
import pickle
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latbench.performance.prediction import Goal
from latbench.performance.simulation import Requests, Timings, latencies_ms
from latbench.plan.lengths import quantiles_of
from latbench.result.capacity import ClassLengths
from latbench.spec.workload import Distribution

# Milliseconds: reading the weights, a token's compute, a sequence, and 1,000 tokens of context.
GPUS = {
    "Qwen3-32B, B300": (12.96, 0.0513, 0.1195, 0.0433),
    "Qwen3-32B, 2 B300": (8.58, 0.028, 0.0844, 0.0152),
    "Qwen3-32B, 4 B300": (5.91, 0.0154, 0.0634, 0.0053),
    "Qwen3-32B, 8 B300": (4.58, 0.0109, 0.0233, 0.0056),
    "Llama-3-8B, A100": (9.7, 0.068, 0.02, 0.075),
    "Llama-3-8B, 4 A100": (3.4, 0.0185, 0.01, 0.02),
    "Llama-2-7B, H100": (5.6, 0.02, 0.015, 0.17),
    "Llama-2-7B, 8 H100": (1.3, 0.004, 0.005, 0.022),
    "Llama-2-7B, A40": (23.9, 0.127, 0.03, 0.8),
}
KINDS = ("Plain", "KV pressure", "Shared prefixes", "Speculation", "Replicas", "Slow front end", "Drift")
MISFITS = (
    "Buffering gateway",
    "Hosted API",
    "Prefill stalls decoding",
    "Shortest prompt first",
    "Newest first",
    "Static batches",
)
RATE_BANDS = ((0.5, 2), (2, 8), (8, 32), (32, 125), (125, 500))
TRUTH_TOKENS, MIN_TRUTH_REQUESTS, MAX_TRUTH_REQUESTS = 30_000_000, 150_000, 400_000
ENGINE_SOURCE = Path(__file__).with_name("engine.c")


class Server(NamedTuple):
    """The fields of Server in engine.c, in their order."""

    floor_s: float
    token_s: float
    tile: float
    sequence_s: float
    context_s: float
    attention_s: float
    eager_s: float
    noise: float
    prefill_noise: float
    drift: float
    drift_s: float
    slots: float
    budget: float
    kv_tokens: float
    prefill_first: float = 0
    lookahead: float = 0
    shortest_first: float = 0
    drafts: float = 0
    acceptance: float = 0
    replicas: float = 1
    routing: float = 0
    front_end_s: float = 0
    delay_s: float = 0
    emit_s: float = 0
    newest_first: float = 0
    static_batches: float = 0


@cache
def cache_folder():
    """Its name changes with the code that defines the servers."""
    digest = hashlib.sha256(Path(__file__).read_bytes() + ENGINE_SOURCE.read_bytes()).hexdigest()[:12]
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "latbench", "capacity-study", digest)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def engine():
    library = cache_folder() / "engine.so"
    if not library.exists():
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, ENGINE_SOURCE, "-lm"], check=True)
    return ctypes.CDLL(library).serve


def _address(array):
    return None if array is None else array.ctypes.data_as(ctypes.c_void_p)


class Case(NamedTuple):
    seed: int
    kind: str
    server: Server
    lengths: ClassLengths
    goal: Goal | None = None
    capacity: float = 0

    def requests(self, rng, sent_s):
        tables = self.lengths.prompt_tokens, self.lengths.cached_tokens, self.lengths.output_tokens
        prompts, cached, outputs = (rng.choice(np.array(table), len(sent_s)) for table in tables)
        return Requests(sent_s, prompts, cached, outputs, outputs - 1, np.zeros(len(sent_s), np.int64))

    def serve(self, rng, requests, started_s=0.0, with_events=False):
        """Each request's timings, and the times of its token events if they are asked for."""
        count, starts = len(requests.sent_s), np.cumsum(requests.output_tokens) - requests.output_tokens
        events_s = np.empty(requests.output_tokens.sum()) if with_events else None
        first_s, last_s, counts = np.empty(count), np.empty(count), np.zeros(count, np.int64)
        server = np.array(self.server, float)
        seeds = ctypes.c_long(rng.integers(1 << 40)), ctypes.c_long(self.seed)
        arrays = *requests[:4], first_s, last_s, events_s, starts, counts
        engine()(_address(server), *seeds, ctypes.c_double(started_s), ctypes.c_long(count), *map(_address, arrays))
        streams = [events_s[at : at + size] for at, size in zip(starts, counts, strict=True)] if with_events else None
        if self.kind == "Hosted API":  # Each reply takes its own path, with its own delay.
            delays_s = rng.gamma(4, 0.01, count)
            first_s, last_s = first_s + delays_s, last_s + delays_s
            streams = streams and [stream + delay_s for stream, delay_s in zip(streams, delays_s, strict=True)]
        if self.kind == "Buffering gateway":  # Each reply is flushed every 100 ms from its start.

            def flushed(times_s, sent_s):
                return sent_s + np.ceil((times_s - sent_s) * 10) / 10

            first_s, last_s = flushed(first_s, requests.sent_s), flushed(last_s, requests.sent_s)
            streams = streams and [flushed(*pair) for pair in zip(streams, requests.sent_s, strict=True)]
        return Timings(first_s, first_s, last_s), streams

    def saturation_rate(self, count, offered=math.inf):
        """By default, of requests that all come at once."""
        rng = np.random.default_rng([3, self.seed])
        sent_s = np.cumsum(np.random.default_rng([5, self.seed]).exponential(1 / offered, count))
        first_s = np.sort(self.serve(rng, self.requests(rng, sent_s))[0].first_s)[count // 5 : -count // 10]
        return len(first_s) / np.ptp(first_s)

    def sustained_rate(self, count):
        """Under a slight overload. Equal requests that all come at once move in lockstep, which is up to 8% faster."""
        return self.saturation_rate(count, 1.1 * self.saturation_rate(3000))

    def long_run_ms(self, metric, percentile, rate, count):
        rng = np.random.default_rng([4, self.seed])
        requests = self.requests(rng, np.cumsum(rng.exponential(1 / rate, count)))
        values_ms = latencies_ms(requests, self.serve(rng, requests)[0], metric)[count // 20 : -count // 20]
        return float(np.nanpercentile(values_ms, percentile))


def _table(mean, spread, least):
    if not spread:
        return [max(mean, least)]
    shape = Distribution(distribution="LogNormal", mean=mean, stddev=spread * mean, min=least, max=6 * mean)
    return quantiles_of(shape)


def draw_server(rng, seed, kind):
    floor_ms, token_ms, sequence_ms, context_ms = list(GPUS.values())[rng.integers(len(GPUS))]
    prompt, output = int(rng.choice([64, 200, 800, 800, 3000, 6000])), int(rng.choice([20, 50, 100, 100, 300, 600]))
    spread = float(rng.choice([0, 0.4, 0.8]))
    server = Server(
        floor_s=floor_ms / 1e3,
        token_s=token_ms / 1e3,
        tile=rng.choice([64, 128]),
        sequence_s=sequence_ms / 1e3,
        context_s=context_ms / 1e6,
        attention_s=token_ms / 1e3 / 30_000,
        eager_s=rng.uniform(0, 0.5) * floor_ms / 1e3,
        noise=0.02,
        prefill_noise=0.06,
        drift=0,
        drift_s=1,
        slots=rng.choice([4, 16, 64, 128, 256, 256, 1024]),
        budget=rng.choice([2048, 2048, 8192]),
        kv_tokens=rng.choice([2e5, 5e5, 1e6]),
        lookahead=rng.choice([0, 1]),
        front_end_s=rng.uniform(1e-4, 5e-4),
        delay_s=rng.uniform(0.001, 0.01),
        emit_s=min(rng.uniform(2e-6, 2e-5), floor_ms / 1e6),
    )
    shared = 0
    if kind == "KV pressure":
        server = server._replace(slots=256, kv_tokens=(prompt + output) * rng.uniform(13, 40))
    elif kind == "Shared prefixes":
        shared = int(prompt * rng.uniform(0.3, 0.85)) // 16 * 16
    elif kind == "Speculation":
        server = server._replace(drafts=rng.choice([1, 2, 4]), acceptance=rng.uniform(0.5, 0.85))
    elif kind == "Replicas":
        server = server._replace(replicas=rng.choice([2, 3, 4]), routing=rng.integers(3))
    elif kind == "Drift":
        server = server._replace(drift=rng.uniform(0.005, 0.015), drift_s=rng.uniform(120, 900))
    elif kind == "Prefill stalls decoding":
        server = server._replace(prefill_first=1)
    elif kind == "Shortest prompt first":
        server, spread = server._replace(shortest_first=1), 0.8
    elif kind == "Newest first":
        server = server._replace(newest_first=1, lookahead=0)
    elif kind == "Static batches":
        server = server._replace(static_batches=1)
    lengths = ClassLengths(
        weight=1,
        prompt_tokens=_table(prompt, spread, shared + 8),
        cached_tokens=[shared],
        output_tokens=_table(output, spread, 2),
    )
    case = Case(seed, kind, server, lengths)
    if kind == "Slow front end":
        front_end_s = rng.uniform(0.7, 1.5) / case.saturation_rate(3000)
        case = case._replace(server=server._replace(front_end_s=front_end_s))
    return case


def draw_case(seed, kinds=KINDS):
    """Finding a server's true capacity takes seconds, so each case is kept on disk."""
    kind = kinds[seed % len(kinds)]
    path = cache_folder() / f"{kind} {seed}.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps(_case_with_capacity(seed, kind)))
    return pickle.loads(path.read_bytes())


def metric_of(seed):
    return ["ttft", "ttft", "e2e", "tpot", None][seed % 5]


def _case_with_capacity(seed, kind):
    """The limit is what a long run shows at the drawn rate, which makes that rate the true capacity."""
    rng = np.random.default_rng([1, seed])
    metric = metric_of(seed)
    lowest, highest = RATE_BANDS[rng.integers(len(RATE_BANDS))]
    while True:
        case = draw_server(rng, seed, kind)
        rate = case.saturation_rate(3000) * (rng.uniform(0.5, 0.92) if metric else 1)
        if not lowest <= rate <= highest:
            continue
        count = min(
            max(TRUTH_TOKENS // round(np.mean(case.lengths.output_tokens)), MIN_TRUTH_REQUESTS), MAX_TRUTH_REQUESTS
        )
        if not metric:
            return case._replace(capacity=case.sustained_rate(count // 4))
        percentile = int(rng.choice([90, 95, 95, 99]))
        # Where the figure hardly moves with the load, no rate is the capacity more than its neighbours are.
        below_ms, above_ms = (case.long_run_ms(metric, percentile, share * rate, 15_000) for share in (0.95, 1.05))
        if math.log(above_ms / below_ms) >= 0.05:
            limit_ms = case.long_run_ms(metric, percentile, rate, count)
            return case._replace(goal=Goal(f"p{percentile} {metric}", metric, percentile, limit_ms), capacity=rate)
