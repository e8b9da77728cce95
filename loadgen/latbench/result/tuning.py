"""What the tuner tried and found. Rates are requests per second within the objectives, over all replicas."""

from typing import Literal

from latbench.result.base import Data, Figure, Text

TrialKind = Literal["Screening", "Confirmation"]


class Setting(Data):
    """One thing that the tuner varies."""

    kind: Literal["Gpus", "Model", "Flag", "Variable"]
    name: Text
    """The flag or the variable, or else `gpus` or `model`."""
    values: list[Text]


class Agreement(Data):
    """How far a candidate's greedy replies to fixed prompts are the baseline's."""

    prompts: int
    share: Figure
    """From 0 to 1."""
    baseline_share: Figure
    """The same figure for the baseline against itself, as batching changes some replies."""
    differs: bool
    """Whether `share` is lower than the baseline's disagreement with itself explains."""


class Predicted(Data):
    """A candidate that differs from a trial's only in its batch limits, as that trial's model predicts it."""

    candidate: int
    rate: Figure
    e2e_ms: Figure | None = None


class Trial(Data):
    """One start of the server, and one capacity search."""

    candidate: int
    """An index into the candidates. 0 is the baseline."""
    kind: TrialKind
    """Screening: a short search with a wide tolerance. Confirmation: the search that load.search describes."""
    seconds: Figure
    """With the server's start."""
    rate: Figure | None = None
    """0 if no load met the objectives. Absent if it failed."""
    tolerance: Figure | None = None
    lower_bound: bool | None = None
    """True when its limit was not found."""
    e2e_ms: Figure | None = None
    """The median at that rate."""
    failure: Text | None = None
    """Why it has no rate, such as a server that ran out of memory."""
    predicted: list[Predicted] | None = None
    agreement: Agreement | None = None


class CandidateResult(Data):
    """The most that is known of one combination of settings."""

    choices: list[int]
    """For each setting, an index into its values, or -1 where it is as the baseline has it."""
    evidence: Literal["Confirmed", "Screened", "Predicted", "Failed", "NotTried"]
    """Predicted: by the model of a trial with other batch limits. NotTried: others made it unlikely to win."""
    rate: Figure | None = None
    e2e_ms: Figure | None = None
    """The median at that rate."""


class Gain(Data):
    """The best confirmed candidate's capacity over the baseline's, less 1."""

    candidate: int
    share: Figure
    low: Figure
    high: Figure
    lower_bound: bool | None = None
    """True when the candidate's limit was not found, so that the gain may be higher."""


class Tuning(Data):
    """The search for a target's best settings. The target's other figures are the winner's."""

    outcome: Literal["Improved", "Tie", "BaselineBest", "BaselineFailed", "LimitNotFound", "NoWinner"]
    """Tie: the gain is inside the noise, so the baseline wins. BaselineFailed: only other settings have a capacity.

    LimitNotFound: the baseline's capacity is a lower bound, so nothing can be compared with it.
    """
    finished: bool
    """False after a cancel or the budget's end. A candidate that was not confirmed may then be better."""
    message: Text
    winner: int | None = None
    """An index into the candidates. 0 is the baseline."""
    winning_trial: int | None = None
    """An index into the trials: the one whose measurements are the target's."""
    gain: Gain | None = None
    agreement: Agreement | None = None
    """Of the candidate that the gain is for, or else of the winner."""
    settings: list[Setting]
    candidates: list[CandidateResult]
    trials: list[Trial]

    def rates_by_split(self) -> dict[int, float]:
        """By GPUs for each replica, the highest capacity known. The baseline's own split is left out."""
        rates: dict[int, float] = {}
        for candidate in self.candidates:
            for setting, choice in zip(self.settings, candidate.choices, strict=True):
                if setting.kind == "Gpus" and choice >= 0 and candidate.rate:
                    gpus = int(setting.values[choice])
                    rates[gpus] = max(rates.get(gpus, 0), candidate.rate)
        return rates
