"""The seeded pools of the tuning study: what each candidate's settings do to a server, and its true capacity.

The servers are those of the capacity study. The effects of the settings are drawn from ranges that we chose.
"""

import math
from typing import NamedTuple

import numpy as np

from bench.study_servers import Case, draw_server
from latbench.performance.prediction import Goal
from latbench.spec.managed import Vllm
from latbench.tuning.candidates import candidates_of, with_settings

SHAPES = {
    "4 GPUs, `tune: {}`": (4, {}),
    "2 GPUs, KV precision": (2, {"args": {"--kv-cache-dtype": [False, "fp8"]}}),
    "1 GPU, weight precision, speculation": (1, {"args": {"--spec-tokens": [False, 2]}, "models": ["fp8"]}),
    "4 GPUs, both precisions, 4 batch limits": (
        4,
        {
            "args": {
                "--kv-cache-dtype": [False, "fp8"],
                "--max-num-seqs": [64, 512],
                "--max-num-batched-tokens": [2048, 8192],
            },
            "models": ["fp8"],
        },
    ),
}
KINDS = ("Plain", "Shared prefixes", "Drift")
MIN_RATE, MAX_RATE = 2, 60
MAX_LIMITS_MS = {"ttft": 5000, "tpot": 100, "e2e": 60_000}
TRUTH_REQUESTS, SCREENING_REQUESTS = 60_000, 12_000
_PRECISION = 1.004


class Pool(NamedTuple):
    shape: str
    server: Vllm
    cases: list[Case | None]
    """One for each candidate. None runs out of memory as it starts."""


def _cases(rng, one_gpu, server):
    """Memory is counted in GPUs. Weights and a step's activations take some, and the rest is KV cache."""
    floor_per_doubling, compute_per_doubling = rng.uniform(0.55, 0.8), rng.uniform(0.52, 0.72)
    weights = rng.uniform(0.25, 1.2 if server.gpus > 1 else 0.8)
    activations_per_token = rng.uniform(0.02, 0.15) / 16384
    fp8_floor, fp8_compute, fp8_context = rng.uniform(0.55, 0.9), rng.uniform(0.65, 1.1), rng.uniform(0.55, 1.1)
    acceptance = rng.uniform(0.3, 0.85)
    default_slots, default_budget = [(256, 2048), (1024, 8192)][rng.integers(2)]
    longest = max(one_gpu.lengths.prompt_tokens) + max(one_gpu.lengths.output_tokens)
    tokens_per_gpu = rng.choice([1e5, 3e5, 1e6])
    base = one_gpu.server
    for settings in candidates_of(server):
        chosen = with_settings(server, settings)
        flags = dict(argument.split("=") for argument in chosen.args or [])
        doublings, is_fp8, has_fp8_cache = math.log2(chosen.gpus), chosen.model == "fp8", "--kv-cache-dtype" in flags
        budget = int(flags.get("--max-num-batched-tokens", default_budget))
        free = chosen.gpus - weights / (1 + is_fp8) - activations_per_token * budget
        own = base._replace(
            floor_s=base.floor_s * floor_per_doubling**doublings * (fp8_floor if is_fp8 else 1),
            token_s=base.token_s * compute_per_doubling**doublings * (fp8_compute if is_fp8 else 1),
            sequence_s=base.sequence_s * floor_per_doubling**doublings,
            context_s=base.context_s / chosen.gpus * (fp8_context if has_fp8_cache else 1),
            attention_s=base.attention_s / chosen.gpus * (1.1 if has_fp8_cache else 1),
            eager_s=base.eager_s * floor_per_doubling**doublings,
            slots=int(flags.get("--max-num-seqs", default_slots)),
            budget=budget,
            kv_tokens=free * tokens_per_gpu * (1 + has_fp8_cache),
            drafts=int(flags.get("--spec-tokens", 0)),
            acceptance=acceptance,
            replicas=chosen.replicas,
        )
        yield one_gpu._replace(server=own) if own.kv_tokens > 1.2 * longest else None


def draw_pool(seed):
    """The objective is what the baseline shows at a drawn share of its saturation rate."""
    rng = np.random.default_rng([6, seed])
    shape = list(SHAPES)[seed % len(SHAPES)]
    gpus, tune = SHAPES[shape]
    server = Vllm.model_validate({"model": "bf16", "gpus": gpus, "tune": tune})
    metric = ["ttft", "tpot", "e2e", "ttft", "tpot"][seed % 5]
    while True:
        cases = list(_cases(rng, draw_server(rng, seed, KINDS[seed % len(KINDS)]), server))
        baseline = cases[0]
        if not baseline:
            continue
        rate, percentile = baseline.saturation_rate(8000) * rng.uniform(0.5, 0.92), int(rng.choice([90, 95, 95, 99]))
        if not MIN_RATE <= rate <= MAX_RATE:
            continue
        # As in the capacity study, a figure that hardly moves with the load defines no capacity.
        below_ms, above_ms = (baseline.long_run_ms(metric, percentile, share * rate, 6000) for share in (0.95, 1.05))
        if math.log(above_ms / below_ms) >= 0.05 and above_ms <= MAX_LIMITS_MS[metric]:
            goal = Goal(f"p{percentile} {metric}", metric, percentile, math.sqrt(below_ms * above_ms))
            return Pool(shape, server, [case and case._replace(goal=goal) for case in cases])


def _meets_goal(case, rate, requests):
    return case.long_run_ms(case.goal.metric, case.goal.percentile, rate, requests) <= case.goal.max_ms


def true_capacity(case, guess):
    """By bisection over long runs, which have the same arrivals and lengths for every candidate."""
    saturation = case.saturation_rate(SCREENING_REQUESTS)

    def passes(rate):
        return rate <= saturation and _meets_goal(case, rate, TRUTH_REQUESTS)

    low, high = guess / 1.03, guess * 1.03
    while not passes(low):
        low, high = low / 1.15, low
    while passes(high):
        low, high = high, high * 1.15
    while high / low > _PRECISION:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low


def best_capacity(pool, known):
    """The highest true capacity in the pool, given one that some candidate has. Short runs screen the others."""
    for case in filter(None, pool.cases):
        may_be_better = case.saturation_rate(2000) > 0.97 * known and _meets_goal(
            case, 0.96 * known, SCREENING_REQUESTS
        )
        if may_be_better and _meets_goal(case, known * 1.01, TRUTH_REQUESTS):
            known = max(known, true_capacity(case, known * 1.04))
    return known
