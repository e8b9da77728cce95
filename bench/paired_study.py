"""How often a comparison in rounds is wrong, by seeded simulation: `make paired-study ARGS="TRIALS FIRST_SEED"`.

Only the figures are made up. The order of the rounds, the statistics and the end of a run are the product's.
"""

import math
import random
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from bench.gate_study import Noise, heavy_tailed, normal
from latbench.regression.history import StageMetrics
from latbench.regression.rounds import (
    Records,
    RoundRecord,
    findings_of_pairs,
    has_ended,
    is_decided,
    pairs_of,
    round_order,
)
from latbench.spec.benchmark import BenchmarkSpec

LATENCIES = [f"{metric}.p{percentile}" for metric in ("ttft", "tpot", "itl", "e2e") for percentile in (50, 95, 99)]
FIGURES = [*LATENCIES, "throughput", "goodput"]
SPEC = BenchmarkSpec.model_validate(
    {
        "targets": [{"name": name, "url": "http://127.0.0.1:1"} for name in ("main", "change")],
        "baseline": {"target": "main"},
    }
)
FIRST_SEED = 1_000_000
"""The rules were chosen on seeds below 10,000."""


class Case(NamedTuple):
    noise: Noise
    """Of each figure of each target in each round."""
    stages: int = 1
    figures: tuple[str, ...] = tuple(FIGURES)
    is_shared: bool = False
    """Whether a target's figures move together in a round. Otherwise each has noise of its own."""
    drift: float = 0
    """How much slower the machine gets with each turn."""
    freak_rate: float = 0
    """The share of turns in which every figure is 50% worse."""


CASES = {
    "2% noise": Case(normal(0.02)),
    "2% noise, figures move together": Case(normal(0.02), is_shared=True),
    "2% noise, one gated figure": Case(normal(0.02), figures=("ttft.p50",)),
    "2% noise, 3 stages": Case(normal(0.02), stages=3),
    "0.5% noise": Case(normal(0.005)),
    "5% noise": Case(normal(0.05)),
    "heavy-tailed 2% noise": Case(heavy_tailed),
    "2% noise, 1 turn in 50 is 50% slow": Case(normal(0.02), freak_rate=0.02),
    "2% noise, drift of 1% a turn": Case(normal(0.02), drift=0.01),
}


def _turn(rng: random.Random, case: Case, target: str, level: float, slowdown: float) -> Iterator[StageMetrics]:
    """The slowdown is of one figure of one stage, which is the hardest to catch."""
    level += math.log(1.5) * (rng.random() < case.freak_rate)
    shared = case.noise(rng)
    for stage in range(case.stages):
        worse = {figure: level + (shared if case.is_shared else case.noise(rng)) for figure in case.figures}
        worse[case.figures[0]] += math.log1p(slowdown) * (stage == 0)
        values = {figure: 100 * math.exp(by if figure in LATENCIES else -by) for figure, by in worse.items()}
        errors = dict.fromkeys(values, 0.0)
        yield StageMetrics.model_construct(target=target, stage=str(stage), values=values, errors=errors)


def trial(seed: int, case: Case, slowdown: float) -> tuple[str, int]:
    """How the run ends, and after how many rounds."""
    rng, turns = random.Random(seed), count()
    records: Records = {target.name: [] for target in SPEC.targets}
    for number in count(1):
        for name in round_order(SPEC, number):
            stages = _turn(rng, case, name, case.drift * next(turns), slowdown * (name == "change"))
            records[name].append(RoundRecord(number, list(stages)))
        if has_ended(SPEC, records):
            break
    pairs = pairs_of(SPEC, records)
    findings = findings_of_pairs(SPEC, pairs)
    if any(finding.outcome == "Regressed" for finding in findings):
        return "regressed", number
    return "passed" if is_decided("change", pairs, findings) else "could not tell", number


def outcomes(case: Case, slowdown: float, seeds: range) -> tuple[dict[str, float], float]:
    """The share of each ending, and the mean number of rounds."""
    endings, rounds = zip(*(trial(seed, case, slowdown) for seed in seeds), strict=True)
    counts = Counter(endings)
    shares = {ending: counts[ending] / len(seeds) for ending in ("regressed", "could not tell", "passed")}
    return shares, sum(rounds) / len(seeds)


def main(trials: int = 2000, first_seed: int = FIRST_SEED) -> None:
    """The first case, for which the rules are made, gets all the trials. The others get a fifth."""
    for index, (name, case) in enumerate(CASES.items()):
        for slowdown in (0, 0.05):
            seeds = range(first_seed, first_seed + (trials // 5 if index else trials))
            shares, rounds = outcomes(case, slowdown, seeds)
            first_seed = seeds.stop
            endings = ", ".join(f"{ending} {share:.2%}" for ending, share in shares.items())
            print(f"{name:36}{slowdown:3.0%} slower: {endings}; {rounds:.1f} rounds", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
