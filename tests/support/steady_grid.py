"""A seeded grid of servers and loads, and each one's true figures from a long run of the simulator's scheduler."""

import itertools
from typing import NamedTuple

import numpy as np

from latbench.simulator.batching import Engine, Hardware, Request, serve_in_virtual_time

PROMPT_TOKENS, OUTPUT_TOKENS = 16, 40
MAX_RATE = 100
"""Faster cases cost minutes each, and have the most samples."""


class Case(NamedTuple):
    reply_s: float
    """How long a reply takes under the load."""
    in_flight: int
    batch_share: float
    """The share of a step's time that is due to the batch. At 0.6 a full server is 2.5 times slower than an empty."""
    arrivals: str
    """Poisson, Constant, or Closed for a concurrency stage."""
    seed: int = 0

    @property
    def hardware(self):
        step_ms = self.reply_s / OUTPUT_TOKENS * 1e3
        fixed_ms, sequence_ms = step_ms * (1 - self.batch_share), step_ms * self.batch_share / self.in_flight
        return Hardware(fixed_ms, sequence_ms, prefill_token_ms=0, max_num_seqs=1024)

    @property
    def rate(self):
        return self.in_flight / self.reply_s

    @property
    def spec(self):
        """Default settings but for the load and the lengths."""
        is_closed = self.arrivals == "Closed"
        stage = {"concurrency": self.in_flight} if is_closed else {"rate": self.rate, "arrivals": self.arrivals}
        workload = {"promptTokens": PROMPT_TOKENS, "outputTokens": OUTPUT_TOKENS}
        return {"workload": workload, "load": {"stages": [stage], "seed": self.seed}}


def grid(seeds):
    axes = (0.1, 1, 5, 25, 60), (4, 16, 64), (0, 0.3, 0.6, 0.75), ("Poisson", "Constant", "Closed"), range(seeds)
    cases = [Case(*values) for values in itertools.product(*axes)]
    return [case for case in cases if case.rate <= MAX_RATE]


def _middle(values):
    return values[len(values) // 10 : -len(values) // 20]


def _closed_loop(case, count):
    engine, ended = Engine(case.hardware), []
    joins_s = np.arange(case.in_flight) * case.reply_s / case.in_flight
    engine.waiting.extend(Request(at_s, PROMPT_TOKENS, OUTPUT_TOKENS) for at_s in joins_s)
    while len(ended) < count:
        now_s = engine.begin_step()
        finished = [request for request in engine.end_step() if request.finished]
        ended += finished
        # A user's next request comes just after the next step has begun.
        engine.waiting.extend(Request(now_s + 1e-9, PROMPT_TOKENS, OUTPUT_TOKENS) for _ in finished)
    return ended


def _open_loop(case, count):
    gaps = np.random.default_rng(1).exponential(size=count) if case.arrivals == "Poisson" else np.ones(count)
    # The part that is measured gets exactly the rate, as a server near its limit magnifies any excess.
    arrivals_s = np.cumsum(gaps) / _middle(gaps).mean() / case.rate
    requests = [Request(at_s, PROMPT_TOKENS, OUTPUT_TOKENS) for at_s in arrivals_s.tolist()]
    serve_in_virtual_time(case.hardware, requests)
    return requests


def true_figures(case, count):
    """Requests per second and median TPOT in ms, over all but the ends of `count` requests."""
    served = _closed_loop(case, count) if case.arrivals == "Closed" else _open_loop(case, count)
    middle = _middle(served)
    tpot_s = np.median([(each.last_token_s - each.first_token_s) / (OUTPUT_TOKENS - 1) for each in middle])
    mean_reply_s = np.mean([each.last_token_s - each.arrived_s for each in middle])
    return case.in_flight / mean_reply_s if case.arrivals == "Closed" else case.rate, tpot_s * 1e3


def errors(stage, truth):
    """Of requests per second, tokens per second and median TPOT, as shares."""
    rate, tpot_ms = truth
    found = stage.requests_per_second / rate, stage.output_tokens_per_second / rate / OUTPUT_TOKENS
    return [share - 1 for share in (*found, stage.tpot_ms.p50 / tpot_ms)]


def is_within_stated_error(stage, truth):
    """Whether each true figure is within the stage's sampling error of the measured one, or else within 3%."""
    allowed = stage.sampling_error or 0.03
    return all(abs(1 / (1 + error) - 1) <= allowed for error in errors(stage, truth))
