"""Runs a capacity search's probes in virtual time.

A server is a function from arrival times to the times of each request's first and last token, and its token count.
"""

import math

import numpy as np

from latbench.capacity.evidence import (
    QUEUE,
    ObjectiveSamples,
    Probe,
    ProbeOutcome,
    Traffic,
    latency_margin,
    queue_margin,
    should_abandon,
)
from latbench.capacity.finding import capacity_of
from latbench.capacity.search import next_probe
from latbench.spec.objective import samples_needed

APART_S = 1000


def figures_ms(serve, arrived_s):
    first_s, last_s, tokens = serve(arrived_s)
    seconds = {"ttft": first_s - arrived_s, "e2e": last_s - arrived_s, "tpot": (last_s - first_s) / tokens}
    return {metric: 1000 * values for metric, values in seconds.items()}


def poisson_arrivals_s(rng, count, rate):
    """Poisson with an exact count, as in a rate stage."""
    ends = np.cumsum(rng.exponential(size=count + 1))
    return ends[:-1] / ends[-1] * count / rate


def run_probe(probe, serve, objective, rng, abandon=True):
    """`objective` is a metric, a percentile and a limit in ms, or None. Concurrency is supported only at 1."""
    by_rate = probe.by == "Rate"
    warming = math.ceil(probe.level * probe.warmup_s) if by_rate else 0
    start_s, seconds = warming / probe.level, probe.requests / probe.level
    if by_rate:
        parts = (
            poisson_arrivals_s(rng, warming, probe.level),
            start_s + poisson_arrivals_s(rng, probe.requests, probe.level),
        )
        arrived_s = np.concatenate(parts)
    else:
        arrived_s = np.arange(probe.requests, dtype=float) * APART_S
    figures = figures_ms(serve, arrived_s)
    traffic = Traffic(arrived_s, arrived_s + figures["e2e"] / 1000, *np.ones((2, len(arrived_s)), int))
    figures = {metric: values[warming:] for metric, values in figures.items()}
    sent_s, took_s = arrived_s[warming:], figures["e2e"] / 1000
    ended_s = sent_s + took_s if by_rate else np.cumsum(took_s)

    def seen_by(at_s, traffic=None):
        ended = ended_s <= at_s
        samples = [ObjectiveSamples(*objective[1:], figures[objective[0]][ended])] if objective else []
        return samples, queue_margin(sent_s[ended], took_s[ended], traffic) if by_rate else None

    looks_s = [start_s + share * seconds for share in (0.1, 0.2, 0.35, 0.5, 0.7)] if abandon and by_rate else []
    stop_s = next((at_s for at_s in looks_s if should_abandon(probe, probe.requests, *seen_by(at_s))), ended_s.max())
    samples, queue = seen_by(stop_s, traffic)
    margins = {objective[0]: latency_margin(samples[0])} if objective else {}
    margins |= {QUEUE: queue} if queue else {}
    enough = not objective or probe.requests >= samples_needed(objective[1])
    return ProbeOutcome(probe, margins, float(took_s.mean()), float(stop_s), enough)


def run_search(search, outcome_of):
    """The capacity, and the outcomes that led to it."""
    history = []
    while isinstance(step := next_probe(search, history), Probe):
        history.append(outcome_of(step))
    return capacity_of(search, history, step), history
