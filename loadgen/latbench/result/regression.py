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
    outcome: FindingOutcome
    value: Figure | None = None
    """Failed requests count as the slowest. Absent where the percentile falls on a failed request."""
    baseline: Figure
    change: Figure | None = None
    """As a share of the baseline: 0.23 is 23% more."""
    low: Figure
    """From low to high, the figure counts as unchanged."""
    high: Figure
    method: Literal["History", "Intervals"]
    """Where low and high come from: the spread between runs or, with few runs, their confidence intervals."""
    runs: int
    """How many runs the baseline is the mean of."""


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


class Regression(Data):
    outcome: FindingOutcome | Literal["NotCompared", "Incomplete"]
    """Incomplete: no compared figure regressed, but others could not be compared."""
    summary: Text
    reasons: list[Text] = []
    """What this comparison added to the verdict's reasons."""
    notes: list[Text] = []
    """Improvements, new baselines, and what was not compared."""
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
