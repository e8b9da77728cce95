"""How often the regression gate is wrong, by seeded simulation: `python -m bench.gate_study [TRIALS]`.

`python -m bench.gate_study real DIR...` replays the result.json of real repeated runs through the gate.
"""

import math
import random
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from pathlib import Path
from statistics import fmean, median

from latbench.regression.findings import findings_of
from latbench.regression.gate import gate
from latbench.regression.history import History, RunRecord, StageMetrics
from latbench.regression.record import run_record_of, with_outcomes
from latbench.result.run import Result
from latbench.spec.gate import Gate

Noise = Callable[[random.Random], float]
FIGURES = [f"{metric}.p{percentile}" for metric in ("ttft", "tpot") for percentile in (50, 95, 99)]
SETTINGS = Gate()


def normal(spread: float) -> Noise:
    return lambda rng: rng.gauss(0, spread)


def heavy_tailed(rng: random.Random) -> float:
    """Student's t with 3 degrees of freedom, scaled to a deviation of 2%."""
    return 0.02 * rng.gauss(0, 1) / math.sqrt(rng.gammavariate(1.5, 2))


class Nights:
    """One schedule. Each figure is 100 ms with independent noise, and the first can be slowed."""

    def __init__(self, seed: int, noise: Noise, figures: int = 6, settings: Gate = SETTINGS) -> None:
        self.rng, self.noise, self.figures, self.settings = random.Random(seed), noise, figures, settings
        self.history = History()

    def record(self, slowdown: float = 0) -> RunRecord:
        stages = []
        for first in range(0, self.figures, len(FIGURES)):
            values = {name: 100 * math.exp(self.noise(self.rng)) for name in FIGURES[: self.figures - first]}
            values[FIGURES[0]] *= 1 + slowdown * (first == 0)
            stages.append(StageMetrics(target="a", stage=str(first), comparison_key={}, values={**values}))
        when = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=len(self.history.runs))
        return RunRecord(name="night", finished_at=when, phase="Passed", reason="", stages=stages)

    def given(self, slowdowns: list[float]) -> "Nights":
        """Starts from a history that the gate has not filtered."""
        for slowdown in slowdowns:
            self.history.runs.append(self.record(slowdown))
        return self

    def run(self, slowdown: float = 0) -> bool:
        """One more night: whether it is red and, if a figure was slowed, for that figure."""
        record = self.record(slowdown)
        record = with_outcomes(record, findings_of(record, self.history, self.settings))
        self.history.runs.append(record)
        return FIGURES[0] in record.stages[0].regressed if slowdown else record.regressed


def red_share(trials: int, slowdown: float, noise: Noise, figures: int = 6, past: list[float] | None = None) -> float:
    """Each trial has a history of its own, of 20 nights unless past gives others."""
    return sum(Nights(seed, noise, figures).given(past or [0] * 20).run(slowdown) for seed in range(trials)) / trials


def drift_when_caught(trials: int, steady_nights: int = 20) -> list[float]:
    """The total of a drift of 1% a night, on the first night that it is red."""
    totals = []
    for seed in range(trials):
        nights = Nights(seed, normal(0.02)).given([0] * steady_nights)
        totals.append(next(total for night in count(1) if nights.run(total := 1.01**night - 1) or total > 1))
    return totals


def red_nights(schedules: int, noise: Noise, skip: int, nights: int, slowdown: float = 0) -> list[float]:
    """Each schedule's share of red nights when the gate filters its own history, as in a cluster."""

    def life(seed: int) -> Iterator[bool]:
        schedule = Nights(seed, noise)
        return (schedule.run(slowdown * (night >= skip)) for night in count())

    return [sum(islice(life(seed), skip, skip + nights)) / nights for seed in range(schedules)]


def study(trials: int) -> Iterator[tuple[str, str]]:
    usual, outlier = normal(0.02), [0.0] * 10 + [0.5] + [0.0] * 9
    cases = {
        "2% noise": (usual, 6, None),
        "2% noise, 100 figures": (usual, 100, None),
        "5% noise": (normal(0.05), 6, None),
        "heavy-tailed 2% noise": (heavy_tailed, 6, None),
        "heavy-tailed 2% noise, 100 nights of history": (heavy_tailed, 6, [0.0] * 100),
        "2% noise, one night 50% slow in the history": (usual, 6, outlier),
        "2% noise, 1 night of history": (usual, 6, [0.0]),
        "2% noise, 5 nights of history": (usual, 6, [0.0] * 5),
    }
    for name, (noise, figures, past) in cases.items():
        large = figures > 6 or len(past or []) > 20
        slowed = trials // (20 if large else 4)
        shares = [red_share(trials // 4 if large else trials, 0, noise, figures, past)]
        shares += [red_share(slowed, slowdown, noise, figures, past) for slowdown in (0.1, 0.15, 0.25)]
        yield name, "false alarms {:.2%}; caught at 10% {:.1%}, 15% {:.1%}, 25% {:.1%}".format(*shares)
    lenient = Gate(min_change=0.1)
    alarms = sum(Nights(seed, heavy_tailed, settings=lenient).given([0] * 20).run() for seed in range(trials))
    yield "heavy-tailed 2% noise, minChange 0.1", f"false alarms {alarms / trials:.2%}"
    for steady in (20, 1):
        totals = drift_when_caught(trials // 20, steady)
        yield f"drift after {steady} steady nights", f"caught at median {median(totals):.1%}, worst {max(totals):.1%}"
    for name, noise in (("2%", usual), ("5%", normal(0.05)), ("heavy-tailed 2%", heavy_tailed)):
        early, late = (red_nights(trials // 200, noise, *span) for span in ((0, 20), (20, 80)))
        stuck = f"{sum(share > 0.5 for share in late)} of {len(late)} mostly red, median {median(late):.2%}"
        yield (
            f"{name} noise from the first night",
            f"red on {fmean(early):.2%} of nights 1-20, {fmean(late):.2%} of nights 21-100; {stuck}",
        )
    yield "10% slowdown that lasts", f"red on {fmean(red_nights(trials // 200, usual, 20, 60, 0.1)):.1%} of 60 nights"


def replay(directories: list[str]) -> Iterator[tuple[str, str]]:
    history = History()
    for directory in directories:
        result = gate(Result.model_validate_json(Path(directory, "result.json").read_bytes()), history, SETTINGS)
        record = run_record_of(result)
        history = history.merged([record])
        yield Path(directory).name, f"{result.verdict.reason}: {record.summary}"


if __name__ == "__main__":
    words = sys.argv[1:] or ["20000"]
    for case, outcome in replay(words[1:]) if words[0] == "real" else study(int(words[0])):
        print(f"{case:46}{outcome}", flush=True)
