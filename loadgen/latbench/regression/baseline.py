"""Which earlier runs a figure is compared with."""

from typing import NamedTuple

from latbench.regression.history import History, RunRecord, StageMetrics

# The level is fixed by the first runs, as one that followed the latest would follow a slow drift too.
LEVEL_RUNS = 20
SPREAD_BLOCKS = 5
LASTING_IMPROVEMENT_RUNS = 3


class Sample(NamedTuple):
    value: float
    error: float
    entry: RunRecord
    outlier: bool = False
    """A run outside the band that was followed by a usual one, with nothing changed. It shows noise, not the level."""


class Baseline(NamedTuple):
    level: list[Sample]
    """The first runs since the last acceptance or lasting improvement."""
    blocks: list[list[float]]
    """Recent values, in groups that lie on one level. They give the spread."""
    regressed: bool
    """Whether the figure was last seen regressed."""


def earlier(history: History, reading: StageMetrics) -> list[tuple[RunRecord, StageMetrics]]:
    """The same target and stage in each run that has it."""
    return [
        (entry, old)
        for entry in history.runs
        for old in entry.readings
        if old.stage == reading.stage and old.target == reading.target
    ]


def differences(old: StageMetrics, new: StageMetrics, figure: str) -> list[str]:
    """What keeps the figure from being compared between two readings."""
    if old.like == new.like:
        return []
    ignored = set() if figure in ("goodput", "capacity") else {"objectives"}
    return sorted(key for key in {*old.like, *new.like} - ignored if old.like.get(key) != new.like.get(key))


def value_source(figure: str, reading: StageMetrics) -> str | None:
    """The key under which the reading has the figure, if it does. TTFT stands for a TTFO that equalled it."""
    if figure.startswith("ttfo.") and not reading.has_own_ttfo:
        figure = figure.replace("ttfo", "ttft")
    return figure if figure in reading.values else None


def baseline_of(figure: str, reading: StageMetrics, series: list[tuple[RunRecord, StageMetrics]]) -> Baseline:
    levels: list[list[Sample]] = [[]]
    improved: list[Sample] = []
    apart: list[list[Sample]] = []  # The latest runs in a row that stayed out of the level.
    regressed = False
    for entry, old in series:
        source = value_source(figure, old)
        if not source or differences(old, reading, figure) or not entry.may_be_baseline(old, figure):
            continue
        value = old.values[source]
        sample = [] if value is None else [Sample(value, old.errors.get(source, 0), entry)]
        regressed = (figure in old.regressed or source in old.regressed) and not entry.accepted
        has_improved = figure in old.improved or source in old.improved
        improved = improved + sample if has_improved and not old.regressed else []
        if entry.accepted or len(improved) == LASTING_IMPROVEMENT_RUNS:
            levels.append(sample if entry.accepted else improved)
            improved, apart = [], []
        elif improved or old.regressed:
            apart.append(sample)
        else:
            for lone in apart[0] if len(apart) == 1 else []:
                if lone.entry.setups.get(reading.target) == entry.setups.get(reading.target):
                    levels[-1].append(lone._replace(outlier=True))
            levels[-1] += sample
            apart = []
    blocks = [
        [sample.value for sample in level[start : start + LEVEL_RUNS]]
        for level in levels
        for start in range(0, len(level), LEVEL_RUNS)
    ]
    level = [sample for sample in levels[-1] if not sample.outlier][:LEVEL_RUNS]
    return Baseline(level, [block for block in blocks if len(block) > 2][-SPREAD_BLOCKS:], regressed)
