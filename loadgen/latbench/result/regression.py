"""How a run compares with its baseline."""

from datetime import datetime
from typing import Literal

from latbench.result.base import Data, Figure, Text

FindingOutcome = Literal["Regressed", "Improved", "Unchanged"]


class Finding(Data):
    """One figure against its baseline. Latencies are in milliseconds."""

    target: Text
    stage: Text
    """The stage's name, or `search` for a capacity."""
    figure: Text
    """A latency percentile such as `ttft.p95`, or throughput, goodput, errorRate or capacity."""
    outcome: FindingOutcome | Literal["Undecided"]
    """Undecided: the rounds show neither a regression nor that there is none."""
    value: Figure | None = None
    """Failed requests count as the slowest. Absent where the percentile falls on a failed request."""
    baseline: Figure
    change: Figure | None = None
    """As a share of the baseline: 0.23 is 23% more."""
    change_low: Figure | None = None
    """With rounds, the true change is between this and changeHigh, with 99.5% confidence."""
    change_high: Figure | None = None
    low: Figure
    """From low to high, the figure counts as unchanged."""
    high: Figure
    method: Literal["History", "Intervals", "Rounds"]
    """Where low and high come from: the spread between runs or, with few runs, their confidence intervals.
    With Rounds they are the smallest change that counts, and the change's own range is held against them."""
    runs: int
    """How many runs or rounds the baseline is the mean of."""
    confirmed: bool | None = None
    """Set where the figure regressed and was measured again: whether it did so again. If not, it is Unchanged."""
    second_value: Figure | None = None
    """Its value in that confirmation run."""


class Round(Data):
    """One measurement of a target's stages, where one target is the baseline for the others."""

    number: int
    """It counts from 1. Rounds with the same number had the same arrivals."""
    started: float | None = None
    """Unix time just before the first request."""
    passed: bool
    """Whether it met the objectives and the limit on errors."""
    shown: bool = False
    """True for the round whose stages the target has."""
    left_out: Text | None = None
    """Why it is not compared."""
    figures: dict[Text, dict[Text, Figure | None]] = {}
    """By stage, each figure that the gate can judge. Null where a percentile falls on a failed request."""


class Change(Data):
    """Something about a target that differs from its baseline, and may be the cause."""

    target: Text
    field: Text
    """image, imageDigest, serverVersion, model, gpuDriver, latbenchVersion, a flag, `env NAME` or `resources NAME`."""
    before: Text | None = None
    after: Text | None = None
    since: datetime | None = None
    """Set when the change is older than the last run that passed the gate: the first run that had it."""


class Unjudged(Data):
    """Figures of one stage that should have been compared with the baseline, and could not be."""

    target: Text
    stage: Text
    figures: list[Text]
    cause: Text


class BaselineRuns(Data):
    """The earlier runs that any figure's baseline is taken from."""

    count: int
    first: Text
    """The earliest one's name."""
    first_finished_at: datetime
    last: Text
    last_finished_at: datetime


class Regression(Data):
    outcome: FindingOutcome | Literal["NotCompared", "Incomplete", "Unconfirmed"]
    """Incomplete: no compared figure regressed, but others could not be compared.

    Unconfirmed: a figure regressed, and its confirmation run could not be compared.
    """
    summary: Text
    reasons: list[Text] = []
    """What this comparison added to the verdict's reasons."""
    notes: list[Text] = []
    """Improvements, new baselines, and what was not compared."""
    baseline_runs: BaselineRuns | None = None
    changes: list[Change] = []
    findings: list[Finding] = []
    unjudged: list[Unjudged] | None = None
    """What keeps the gate from telling whether the run regressed. Such a run does not pass."""

    def stage_outcome(self, target: str, stage: str) -> Literal["regressed", "not compared"] | None:
        """Why the gate does not let a stage pass, or None if it does."""
        for finding in self.findings:
            if finding.target == target and finding.stage == stage and finding.outcome == "Regressed":
                return "regressed"
        if any(unjudged.target == target and unjudged.stage == stage for unjudged in self.unjudged or []):
            return "not compared"
        return None
