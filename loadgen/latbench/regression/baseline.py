"""Which earlier runs a figure is compared with."""

from typing import NamedTuple

from latbench.regression.history import Place, RunRecord, StageHistory, StageMetrics

# The level is fixed by the first runs, as one that followed the latest would follow a slow drift too.
LEVEL_RUNS = 20
MAX_SPREAD_BLOCKS = 5
MIN_BLOCK_RUNS = 3
LASTING_IMPROVEMENT_RUNS = 3
OUTVOTING_RUNS = 3


class EarlierValue(NamedTuple):
    """A figure in one earlier run."""

    value: float
    error: float
    run: RunRecord
    is_outlier: bool = False
    """A run outside the band that was followed by a usual one, with nothing changed. It shows noise, not the level."""


class Baseline(NamedTuple):
    level: list[EarlierValue]
    """The first runs since the last acceptance or lasting improvement."""
    blocks: list[list[float]]
    """Recent values, in groups that lie on one level. They give the spread."""
    regressed: bool
    """Whether the figure was last seen regressed."""
    was_outvoted: bool = False
    """Whether the latest runs have just taken the place of a level of one run."""


def differences(old: StageMetrics, new: StageMetrics, figure: str) -> list[str]:
    """The conditions that differ between two runs of a stage, and so keep the figure from being compared."""
    before, after = old.comparison_key, new.comparison_key
    if before == after:
        return []
    ignored = set() if figure in ("goodput", "capacity") else {"objectives"}
    return sorted(name for name in {*before, *after} - ignored if before.get(name) != after.get(name))


def _outvote(level: list[EarlierValue], later: list[EarlierValue | None], place: Place) -> list[EarlierValue]:
    """The later runs, if they take the level's place.

    A level of one run may itself be a freak. It is taken for one when several in a row regress on the same set-up,
    unless their requests fail or someone accepted it.
    """
    latest = [each for each in later[-OUTVOTING_RUNS:] if each]
    if len(level) != 1 or level[0].run.accepted or len(latest) < OUTVOTING_RUNS:
        return []
    for each in latest:
        old = next(old for old in each.run.stages if old.place == place)
        is_alike = each.run.setups.get(old.target) == level[0].run.setups.get(old.target)
        if not (is_alike and old.regressed) or "errorRate" in old.regressed:
            return []
    return latest


def baseline_of(figure: str, metrics: StageMetrics, earlier: StageHistory) -> Baseline:
    """Goes through the earlier runs in order. An acceptance or a lasting improvement starts a new level."""
    levels: list[list[EarlierValue]] = [[]]
    improvements: list[EarlierValue] = []  # The latest runs in a row that improved.
    outside_band: list[EarlierValue | None] = []  # The latest runs in a row that stayed out of the level.
    regressed = was_outvoted = False
    for run, old in earlier:
        key = old.key_of(figure)
        if not key or differences(old, metrics, figure) or not run.may_be_baseline(old, figure):
            continue
        value = old.values[key]
        current = None if value is None else EarlierValue(value, old.errors.get(key, 0), run)
        regressed = (figure in old.regressed or key in old.regressed) and not run.accepted
        was_outvoted = False
        has_improved = (figure in old.improved or key in old.improved) and not old.regressed
        if not has_improved:
            improvements = []
        elif current:
            improvements.append(current)

        if run.accepted:
            levels.append([current] if current else [])
            improvements, outside_band = [], []
        elif len(improvements) == LASTING_IMPROVEMENT_RUNS:
            levels.append(improvements)
            improvements, outside_band = [], []
        # A run that needed a second try may be the start of a regression, unless a user named it as the baseline.
        elif improvements or old.regressed or (old.dismissed and not run.spec):
            outside_band.append(current)
            if majority := _outvote(levels[-1], outside_band, metrics.place):
                levels.append(majority)
                outside_band, regressed, was_outvoted = [], False, True
        else:
            lone = outside_band[0] if len(outside_band) == 1 else None
            if lone and lone.run.setups.get(metrics.target) == run.setups.get(metrics.target):
                levels[-1].append(lone._replace(is_outlier=True))
            if current:
                levels[-1].append(current)
            outside_band = []
    level = [each for each in levels[-1] if not each.is_outlier][:LEVEL_RUNS]
    return Baseline(level, _recent_blocks(levels), regressed, was_outvoted)


def _recent_blocks(levels: list[list[EarlierValue]]) -> list[list[float]]:
    blocks = [
        [each.value for each in level[start : start + LEVEL_RUNS]]
        for level in levels
        for start in range(0, len(level), LEVEL_RUNS)
    ]
    return [block for block in blocks if len(block) >= MIN_BLOCK_RUNS][-MAX_SPREAD_BLOCKS:]
