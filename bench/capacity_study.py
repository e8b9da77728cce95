"""Compares the capacity search with doubling and bisection, on 200 seeded servers in virtual time.

PYTHONPATH=tests python -m bench.capacity_study    (needs a C compiler; exits 1 if the search misses its targets)
"""

import argparse
import ctypes
import math
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latbench.capacity.evidence import Probe
from latbench.spec.search import Search
from support.virtual_search import figures_ms, run_probe, run_search

SERVERS, ERROR, SHARE_WITHIN = 200, 0.05, 0.95
TRUTH_REQUESTS = 1_000_000
MAX_SIMULATED = 300_000  # A longer bisection probe is charged in full, and judged on this many requests.
TOKENS = 100


@cache
def _model():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("queueing.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", f"{folder}/model.so", source, "-lm"], check=True)
        model = ctypes.CDLL(f"{folder}/model.so").serve
    model.argtypes = [ctypes.c_long] * 2 + [ctypes.c_double] * 2 + [np.ctypeslib.ndpointer(float)] * 5
    return model


class Server(NamedTuple):
    slots: int
    prefill_s: float
    step_s: float
    sequence_s: float
    spread: float
    """The coefficient of variation of prompt and output lengths."""

    def serve(self, rng, arrived_s):
        count, sigma = len(arrived_s), math.sqrt(math.log1p(self.spread**2))
        prompts, outputs = rng.lognormal(-(sigma**2) / 2, sigma, (2, count)) if sigma else np.ones((2, count))
        tokens, times_s = outputs * TOKENS, np.empty((2, count))
        _model()(count, self.slots, self.step_s, self.sequence_s, arrived_s, prompts * self.prefill_s, tokens, *times_s)
        return *times_s, tokens

    def stationary_ms(self, rng, metric, percentile, rate, count):
        values_ms = figures_ms(partial(self.serve, rng), np.cumsum(rng.exponential(1 / rate, count)))[metric]
        return float(np.percentile(values_ms[count // 20 : -count // 20], percentile))


class Case(NamedTuple):
    seed: int
    server: Server
    objective: tuple | None
    capacity: float


def draw_case(seed):
    """The limit is what a long stationary run shows at the drawn rate, which makes that rate the true capacity."""
    rng = np.random.default_rng([1, seed])
    capacity, metric = 0.5 * 1000 ** rng.random(), ["ttft", "ttft", "e2e", "tpot", None][seed % 5]
    while True:
        work_s = (rng.uniform(0.5, 0.95) if metric else 1) / capacity  # a request's share of a saturated server
        slots, prefill = int(rng.choice([1, 4, 16, 64, 256, 1024])), rng.uniform(0.1, 0.5)
        sequence = (1 - prefill) * rng.uniform(0.05, 0.6)
        step_s, sequence_s = (1 - prefill - sequence) * work_s * slots / TOKENS, sequence * work_s / TOKENS
        server = Server(slots, prefill * work_s, step_s, sequence_s, float(rng.choice([0, 0.3, 0.8])))
        if not 0.2 < server.prefill_s + TOKENS * (step_s + sequence_s) < 20:
            continue
        if not metric:
            return Case(seed, server, None, capacity)
        percentile = int(rng.choice([90, 95, 95, 99]))
        figure_ms = partial(server.stationary_ms, rng, metric, percentile)
        # Where the figure hardly moves with the load, no rate is the capacity more than its neighbours are.
        if figure_ms(1.1 * capacity, 100_000) >= 1.05 * figure_ms(capacity, 100_000):
            return Case(seed, server, (metric, percentile, figure_ms(capacity, TRUTH_REQUESTS)), capacity)


def _prober(case, **options):
    rng = np.random.default_rng([2, case.seed])
    return partial(run_probe, serve=partial(case.server.serve, rng), objective=case.objective, rng=rng, **options)


def search(case):
    found, _ = run_search(Search(), _prober(case))
    return found.rate or 0, found.load_seconds


def bisect(case, size, unit, width):
    """From 1 request/s, with the same verdict on a probe and a warm-up of a tenth of it."""
    outcome_of, low, high, rate, load_s = _prober(case, abandon=False), 0, math.inf, 1, 0
    while high > low * (1 + width) and rate > 0.01:
        requests = math.ceil(size if unit == "requests" else size * rate)
        simulated = min(requests, MAX_SIMULATED)
        outcome = outcome_of(Probe("Rate", rate, simulated, simulated / rate / 10))
        load_s += 1.1 * requests / rate  # The drain after an overload is not charged.
        low, high = (rate, high) if outcome.passed else (low, rate)
        rate = 2 * low if high == math.inf else math.sqrt(low * high) if low else high / 2
    return low, load_s


def score(cases, method, misses_allowed=math.inf, most_s=math.inf):
    """The share within ERROR and each case's load time. None as soon as it has too many misses or takes too long."""
    misses, loads_s = 0, []
    for case in cases:
        rate, load_s = method(case)
        misses += abs(rate / case.capacity - 1) > ERROR
        loads_s.append(load_s)
        if misses > misses_allowed or sum(loads_s) > most_s:
            return None
    return 1 - misses / len(cases), np.array(loads_s)


def show(name, within, loads_s):
    print(f"| {name} | {within:.1%} | {loads_s.mean() / 3600:.1f} h | {np.median(loads_s) / 3600:.1f} h |", flush=True)


def cheapest_bisection(cases):
    """Over both kinds of fixed size, rising by a factor of 1.41, and two final widths."""
    best = None
    for unit, width in [(unit, width) for unit in ("requests", "s") for width in (0.025, 0.05)]:
        for size in (round(500 * 2 ** (step / 2)) for step in range(17)):
            method = partial(bisect, size=size, unit=unit, width=width)
            most_s = best[1].sum() if best else math.inf
            if unit == "s" and 5 * size * len(cases) > most_s:  # It takes five probes or more.
                break
            if found := score(cases, method, round((1 - SHARE_WITHIN) * len(cases)), most_s):
                show(f"Bisection to {width:.1%}, probes of {size:,} {unit}", *(best := found))
                break
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    first = parser.parse_args().first_seed
    cases = sorted(map(draw_case, range(first, first + SERVERS)), key=lambda case: case.capacity)
    print("| Method | Within 5% | Mean load time | Median |\n|---|---|---|---|")
    within, loads_s = score(cases, search)
    show("Search, with its defaults", within, loads_s)
    baseline_s = cheapest_bisection(cases)[1]
    ratio = loads_s.sum() / baseline_s.sum()
    print(f"Search over the last bisection: {ratio:.2f} in all, {np.median(loads_s / baseline_s):.2f} at the median")
    return int(within < SHARE_WITHIN or ratio > 0.5)


if __name__ == "__main__":
    raise SystemExit(main())
