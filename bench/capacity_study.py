"""Runs the capacity search on seeded servers in virtual time, and compares its answers with their true capacities.

make capacity-study    (needs a C compiler; exits 1 if the search misses its targets)

The search sees only what a client sees: each request's lengths and the times of its tokens.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from bench.study_servers import KINDS, MISFITS, draw_case, engine, metric_of
from latbench.capacity.evidence import (
    QUEUE,
    ObjectiveSamples,
    Probe,
    ProbeOutcome,
    Traffic,
    burst_margin,
    latency_margin,
    queue_margin,
    should_abandon,
)
from latbench.capacity.guided import GuidedSearch
from latbench.performance import scheduler, simulation
from latbench.performance.steps import DoesNotFit, observe
from latbench.spec.objective import samples_needed
from latbench.spec.search import Search
from support.virtual_search import poisson_arrivals_s

MAX_ERROR, MIN_SHARE = 0.05, 0.95
MAX_MEAN_LOAD_S, MAX_P90_LOAD_S = 12 * 60, 25 * 60
LONE_WARMUP_S, APART_S = 10, 1000
LOOKS = (0.1, 0.2, 0.35, 0.5, 0.7)


class Score(NamedTuple):
    seed: int
    kind: str
    capacity: float
    error: float
    tolerance: float
    load_s: float
    used_model: bool
    note: str


@cache
def compile_scheduler():
    """Numba compiles the product's own loop, which changes no figure and makes the study several times quicker."""
    import numba

    compiled = numba.njit(scheduler.serve, cache=True)

    def serve_replica(columns, limits, costs, tokens_per_step):
        costs = costs._replace(by_tokens=np.array(costs.by_tokens), by_sequences=np.array(costs.by_sequences))
        return np.array(compiled(scheduler.Arrivals(*columns), limits, costs, tokens_per_step))

    simulation.serve_replica = serve_replica


def _send(case, probe, rng):
    """A probe's requests, and which are measured. A cool-down holds the load until the last of those has ended."""
    if probe.by == "Concurrency":
        return case.requests(rng, np.arange(probe.requests, dtype=float) * APART_S), np.ones(probe.requests, bool)
    warming = math.ceil(probe.level * probe.warmup_s)
    counts = [warming, probe.requests, warming]
    starts_s = np.cumsum([0, *counts[:-1]]) / probe.level
    parts = [start_s + poisson_arrivals_s(rng, n, probe.level) for start_s, n in zip(starts_s, counts, strict=True)]
    return case.requests(rng, np.concatenate(parts)), np.repeat([False, True, False], counts)


def run_probe(case, probe, rng, started_s, with_events):
    """As the product runs it: with a warm-up, a cool-down and a drain, and abandoned once it has clearly failed."""
    requests, is_measured = _send(case, probe, rng)
    timings, streams = case.serve(rng, requests, started_s, with_events)
    sent = int(requests.sent_s.searchsorted(timings.last_s[is_measured].max()))
    if sent < len(is_measured) and with_events:
        requests, is_measured = type(requests)(*(column[:sent] for column in requests)), is_measured[:sent]
        timings, streams = case.serve(rng, requests, started_s, with_events)
    goal, took_s = case.goal, timings.last_s - requests.sent_s

    def seen_by(at_s, traffic=None):
        ended = is_measured & (timings.last_s <= at_s)
        samples = []
        if goal:
            values_ms = simulation.latencies_ms(requests, timings, goal.metric)[ended]
            samples.append(ObjectiveSamples(goal.percentile, goal.max_ms, values_ms))
        return samples, queue_margin(requests.sent_s[ended], took_s[ended], traffic) if probe.by == "Rate" else None

    stop_s = timings.last_s[:sent].max()
    abandoned_s = None
    if probe.by == "Rate" and probe.purpose != "Ramp":
        looks_s = [probe.warmup_s + share * probe.requests / probe.level for share in LOOKS]
        abandoned_s = next((at_s for at_s in looks_s if should_abandon(probe, probe.requests, *seen_by(at_s))), None)
    stop_s = abandoned_s or stop_s
    traffic = Traffic(requests.sent_s, timings.last_s, requests.prompt_tokens, requests.output_tokens)
    samples, queue = seen_by(stop_s, traffic)
    if probe.purpose == "Ramp":
        queue = burst_margin(requests.sent_s[is_measured], took_s[is_measured])
    margins = {goal.name: latency_margin(samples[0])} if goal and len(samples[0].values_ms) else {}
    if queue:
        margins[QUEUE] = queue
    load_s = stop_s if probe.by == "Rate" else LONE_WARMUP_S + took_s.sum()
    enough = not goal or probe.requests >= samples_needed(goal.percentile)
    outcome = ProbeOutcome(probe, margins, float(took_s[is_measured].mean()), float(load_s), enough)
    return outcome, None if abandoned_s else (requests, is_measured, streams)


def find_capacity(case, why_no_model=None, spec=None, rng=None, stated_kv_tokens=None):
    rng = rng or np.random.default_rng([2, case.seed])
    goals = [case.goal] if case.goal else []
    search = GuidedSearch(spec or Search(), goals, why_no_model, stated_kv_tokens=stated_kv_tokens)
    while isinstance(probe := search.next_probe(), Probe):
        started_s = sum(outcome.load_s for outcome in search.history)
        outcome, seen = run_probe(case, probe, rng, started_s, search.uses_model)
        observation = None
        try:
            if search.uses_model and not seen:
                raise DoesNotFit("the model's capacity overloaded the server")
            observation = observe(*seen) if search.uses_model else None
        except DoesNotFit as error:
            search.give_up_model(str(error))
        search.add(outcome, observation, [case.lengths])
    return search.capacity(probe)


def score(seed, kinds, why_no_model):
    compile_scheduler()
    case = draw_case(seed, kinds)
    found = find_capacity(case, why_no_model)
    error = (found.rate or 0) / case.capacity - 1
    tolerance = math.inf if found.tolerance is None else found.tolerance
    note = f"{case.goal.name if case.goal else 'saturation'}, {found.probes} probes. {found.why_no_model or ''}"
    return Score(seed, case.kind, case.capacity, error, tolerance, found.load_seconds, bool(found.model), note)


def summary(scores):
    """The shares within 5% and within the stated interval, and the mean and the 90th percentile of the load time."""
    loads_s = [each.load_s for each in scores]
    within = np.mean([abs(each.error) <= MAX_ERROR for each in scores])
    held = np.mean([abs(1 / max(1 + each.error, 1e-9) - 1) <= each.tolerance for each in scores])
    return within, held, np.mean(loads_s), np.percentile(loads_s, 90)


def show(name, scores):
    within, held, mean_s, p90_s = summary(scores)
    by_model, median_s = sum(each.used_model for each in scores), np.median([each.load_s for each in scores])
    minutes = " | ".join(f"{seconds / 60:.1f}" for seconds in (mean_s, median_s, p90_s))
    worst = max((each.error for each in scores), key=abs)
    print(f"| {name} | {len(scores)} | {by_model} | {within:.1%} | {worst:+.1%} | {held:.1%} | {minutes} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=40_040, help="The search was tuned on lower seeds.")
    parser.add_argument("--servers", type=int, default=210)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--misfits", action="store_true", help="Use servers that the model does not describe.")
    parser.add_argument("--no-model", action="store_true", help="Search by measurement alone.")
    parser.add_argument("--no-objective", action="store_true", help="Use only the seeds that have no objective.")
    options = parser.parse_args()
    seeds = (seed for seed in count(options.first_seed) if not (options.no_objective and metric_of(seed)))
    kinds, scores = MISFITS if options.misfits else KINDS, []
    score_seed = partial(score, kinds=kinds, why_no_model="the study asked for that" if options.no_model else None)
    engine()  # Compiles it before the processes start.
    with ProcessPoolExecutor(options.processes) as pool:
        for each in pool.map(score_seed, islice(seeds, options.servers)):
            scores.append(each)
            figures = f"{each.capacity:.3g}/s, {each.error:+.1%} within {each.tolerance:.1%}, {each.load_s:.0f} s"
            print(f"{each.seed} {each.kind}: {figures}, {each.note}", flush=True)
    print("\n| Servers | Count | By model | Within 5% | Worst | Interval holds | Mean minutes | Median | p90 |")
    print("|---|---|---|---|---|---|---|---|---|")
    for kind in kinds:
        show(kind, [each for each in scores if each.kind == kind])
    show("All", scores)
    within, held, mean_s, p90_s = summary(scores)
    is_quick = options.misfits or (mean_s <= MAX_MEAN_LOAD_S and p90_s <= MAX_P90_LOAD_S)
    return int(min(within, held) < MIN_SHARE or not is_quick)


if __name__ == "__main__":
    raise SystemExit(main())
