"""How often the regression gate is wrong, by seeded simulation: `make gate-study`.

The figures are made up. The product judges them, chooses what to confirm, and decides what its history keeps.
`ARGS="--replay DIR..."` puts the result.json of real repeated runs through the gate.
"""

import argparse
import math
import random
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from statistics import fmean, median

from latbench.regression.confirmation import apply_confirmations
from latbench.regression.findings import findings_of
from latbench.regression.gate import gate
from latbench.regression.history import History, RunRecord, StageMetrics
from latbench.regression.record import run_record_of, with_outcomes
from latbench.regression.stage_metrics import StageToJudge
from latbench.result.run import Result, TargetResult
from latbench.result.stage import StageResult
from latbench.spec.gate import Gate

Noise = Callable[[random.Random], float]
FIGURES = [f"{metric}.p{percentile}" for metric in ("ttft", "tpot") for percentile in (50, 95, 99)]
SETTINGS = Gate()


def normal(spread: float) -> Noise:
    return lambda rng: rng.gauss(0, spread)


def heavy_tailed(rng: random.Random) -> float:
    """Student's t with 3 degrees of freedom, scaled to a deviation of 2%."""
    return 0.02 * rng.gauss(0, 1) / math.sqrt(rng.gammavariate(1.5, 2))


def _to_judge(stages: list[StageMetrics]) -> list[StageToJudge]:
    target = TargetResult.model_construct(name="a", stages=[StageResult.model_construct(name=s.stage) for s in stages])
    return [StageToJudge(target, None, metrics, {}, None, {}) for metrics in stages]


class Nights:
    """One schedule. Each figure is 100 ms with independent noise, and the first can be slowed.

    `lasting` is the share of the noise's variance that lasts through a night, so that both of its runs have it.
    """

    def __init__(
        self, seed: int, noise: Noise, figures: int = 6, settings: Gate = SETTINGS, lasting: float = 0
    ) -> None:
        self.rng, self.noise, self.figures = random.Random(seed), noise, figures
        self.settings, self.lasting = settings, lasting
        self.history = History()
        self.confirmations = 0

    def _night(self, slowdown: float) -> list[float]:
        """What both runs of a night have in common, for each figure."""
        shifts = [math.sqrt(self.lasting) * self.noise(self.rng) if self.lasting else 0 for _ in range(self.figures)]
        shifts[0] += math.log1p(slowdown)
        return shifts

    def _measure(self, night: list[float]) -> RunRecord:
        values = [100 * math.exp(shift + math.sqrt(1 - self.lasting) * self.noise(self.rng)) for shift in night]
        stages = [
            StageMetrics(
                target="a", stage=str(first), comparison_key={}, values=dict(zip(FIGURES, values[first:], strict=False))
            )
            for first in range(0, self.figures, len(FIGURES))
        ]
        when = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=len(self.history.runs))
        return RunRecord(name="night", finished_at=when, phase="Passed", reason="", stages=stages)

    def given(self, slowdowns: list[float]) -> "Nights":
        """Starts from a history that the gate has not filtered."""
        for slowdown in slowdowns:
            self.history.runs.append(self._measure(self._night(slowdown)))
        return self

    def run(self, slowdown: float = 0) -> bool:
        """One more night: whether it is red and, if a figure was slowed, for that figure."""
        night = self._night(slowdown)
        record = self._measure(night)
        findings = findings_of(record, self.history, self.settings)
        if self.settings.confirm and any(finding.outcome == "Regressed" for finding in findings):
            self.confirmations += 1
            second = self._measure(night)
            findings, _ = apply_confirmations(findings, _to_judge(record.stages), _to_judge(second.stages), {})
        record = with_outcomes(record, findings)
        self.history.runs.append(record)
        return FIGURES[0] in record.stages[0].regressed if slowdown else record.regressed


def red_share(seeds: range, slowdown: float, noise: Noise, figures: int = 6, past: list[float] | None = None) -> float:
    """Each trial has a history of its own, of 20 nights unless past gives others."""
    return fmean(Nights(seed, noise, figures).given(past or [0] * 20).run(slowdown) for seed in seeds)


def drift_when_caught(seeds: range, steady_nights: int = 20) -> list[float]:
    """The total of a drift of 1% a night, on the first night that it is red."""
    totals = []
    for seed in seeds:
        nights = Nights(seed, normal(0.02)).given([0] * steady_nights)
        totals.append(next(total for night in count(1) if nights.run(total := 1.01**night - 1) or total > 1))
    return totals


def follow(schedules: list[Nights], nights: int, slowdown: float = 0) -> tuple[list[float], float]:
    """Each schedule's share of red nights among its next ones, and the share of all that were measured twice."""
    before = sum(schedule.confirmations for schedule in schedules)
    shares = [fmean(schedule.run(slowdown) for _ in range(nights)) for schedule in schedules]
    return shares, (sum(schedule.confirmations for schedule in schedules) - before) / nights / len(schedules)


def unchanged_servers(seeds: range) -> Iterator[tuple[str, str]]:
    """Each schedule is followed from its first night, with nothing accepted. The first quarter go on to night 60."""
    few = seeds[: len(seeds) // 5]
    cases = {
        "5% noise": (normal(0.05), 0.0, seeds),
        "heavy-tailed 2% noise": (heavy_tailed, 0.0, seeds),
        "2% noise": (normal(0.02), 0.0, few),
        "5% noise, half of it lasting the night": (normal(0.05), 0.5, few),
        "heavy-tailed, half of it lasting the night": (heavy_tailed, 0.5, few),
    }
    for name, (noise, lasting, own_seeds) in cases.items():
        schedules = [Nights(seed, noise, lasting=lasting) for seed in own_seeds]
        for span, some, nights in (("1-20", schedules, 20), ("21-60", schedules[: len(schedules) // 4], 40)):
            shares, twice = follow(some, nights)
            outcome = f"red {fmean(shares):.2%}, measured twice {twice:.1%}; worst of {len(some)}: {max(shares):.0%}"
            yield f"{name}, nights {span}", outcome


def slowed_servers(seeds: range) -> Iterator[tuple[str, str]]:
    usual, outlier = normal(0.02), [0.0] * 10 + [0.5] + [0.0] * 9
    cases = {
        "2% noise": (usual, 6, None),
        "2% noise, 100 figures": (usual, 100, None),
        "5% noise": (normal(0.05), 6, None),
        "heavy-tailed 2% noise": (heavy_tailed, 6, None),
        "2% noise, one night 50% slow in the history": (usual, 6, outlier),
        "2% noise, 1 night of history": (usual, 6, [0.0]),
        "2% noise, 5 nights of history": (usual, 6, [0.0] * 5),
    }
    for name, (noise, figures, past) in cases.items():
        some = seeds[: len(seeds) // 10] if figures > 6 else seeds
        shares = [red_share(some, slowdown, noise, figures, past) for slowdown in (0.1, 0.15, 0.25)]
        yield name, "caught at 10% {:.1%}, 15% {:.1%}, 25% {:.1%}".format(*shares)
    few = seeds[: len(seeds) // 10]
    for steady in (20, 1):
        totals = drift_when_caught(few, steady)
        yield f"drift after {steady} steady nights", f"caught at median {median(totals):.1%}, worst {max(totals):.1%}"
    shares, _ = follow([Nights(seed, usual).given([0] * 20) for seed in few], 30, slowdown=0.1)
    yield "10% slowdown that lasts", f"red on {fmean(shares):.1%} of 30 nights"
    shares, _ = follow([Nights(seed, usual).given([-0.3]) for seed in few], 20)
    yield "first night 30% fast", f"red on at most {max(shares) * 20:.0f} of the next 20 nights"


def replay(directories: list[str]) -> Iterator[tuple[str, str]]:
    history = History()
    for directory in directories:
        result = gate(Result.model_validate_json(Path(directory, "result.json").read_bytes()), history, SETTINGS)
        record = run_record_of(result)
        history = history.merged([record])
        yield Path(directory).name, f"{result.verdict.reason}: {record.summary}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=300_000)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--replay", nargs="+", metavar="DIR")
    options = parser.parse_args()
    chosen = range(options.first_seed, options.first_seed + options.schedules)
    for part in [replay(options.replay)] if options.replay else [unchanged_servers(chosen), slowed_servers(chosen)]:
        for case, outcome in part:
            print(f"{case:58}{outcome}", flush=True)
