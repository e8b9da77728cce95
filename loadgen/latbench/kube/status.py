"""A LatencyBenchmark's status. Only the operator writes it."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field

from latbench.driver import Progress, Repeat
from latbench.kube.api import Object
from latbench.result.base import Data, Figure, clip
from latbench.result.run import Fault, Phase
from latbench.result.spend import Spend
from latbench.result.tuning import TrialKind

TargetPhase = Literal["Queued", "Preparing", "Starting", "Running", "Collecting", "Done"]
Message = Annotated[str, AfterValidator(clip)]


class Condition(Data):
    type: str
    """Finished, Valid, Passed, Reconciling, Stalled, Archived or Repriced."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """The cause in one word."""
    message: Message
    """The cause in a sentence."""
    observed_generation: int
    """The generation of the spec that it describes."""
    last_transition_time: datetime
    """When its status last changed."""


Conditions = Annotated[
    list[Condition], Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]})
]


class TrialStatus(Data):
    """One start of a tuned target's server, with one candidate's settings, and one capacity search."""

    number: int
    """It counts from 1."""
    kind: TrialKind
    """Screening: a short search with a wide tolerance. Confirmation: the search that load.search describes."""
    candidate: int
    """An index into the result's candidates. 0 is the baseline."""
    settings: Message
    """How the candidate differs from the baseline."""
    search: dict[str, Any]
    """What takes the place of load.search."""
    held_seconds: Figure = 0
    """How long the earlier trials held their GPUs."""
    confirmations: list[int] = []
    """The numbers of the earlier trials whose measurements are kept."""


class RepeatStatus(Repeat):
    """A further measurement of a target in the same run, with new pods."""

    held_seconds: Figure = 0
    """How long the target held its GPUs before."""
    request_cost: Figure = 0
    """What its earlier requests cost."""
    errors: dict[str, Fault] | None = None
    """By number, why earlier rounds were cut short."""


class TargetStatus(Data):
    """Once the benchmark has finished, this also holds passed, and the main figures of setup, capacity and stages."""

    model_config = ConfigDict(extra="allow")
    name: str
    """The target's name."""
    phase: TargetPhase
    """Queued, Preparing (its servers), Starting (the load pods), Running, Collecting or Done."""
    reason: str | None = None
    """What it waits for, in one word."""
    message: Message | None = None
    """What it waits for, in a sentence."""
    since: datetime | None = None
    """When the phase or reason last changed. The limit of a wait counts from here."""
    deadline: datetime | None = None
    """When the target is given up if it is still in this phase. Absent while it waits for another target."""
    progress: Progress | None = None
    """The stage and step that it is in, and its counts of requests so far."""
    spend: Spend | None = None
    """The GPU hours and money that it has used. While its server starts, only `since` is kept up to date."""
    error: Fault | None = None
    """Why it could not be measured to the end: a reason, a message and a server's last log lines."""
    trial: TrialStatus | None = None
    """For a tuned target, the trial that the other fields are about. `spend` counts all its trials."""
    repeat: RepeatStatus | None = None
    """For a target that is measured again, the repeat that the other fields are about. `spend` counts them all."""

    @property
    def pass_number(self) -> int:
        """The number of the repeat or trial that it is in, or 0. The operator names its pods by it."""
        current = self.repeat or self.trial
        return current.number if current else 0

    @property
    def is_confirming(self) -> bool:
        return self.repeat is not None and self.repeat.kind == "Confirmation"

    @property
    def title(self) -> str:
        """Its name in a message."""
        if self.is_confirming:
            return f"{self.name}, confirming a regression"
        if self.repeat:
            return f"{self.name}, round {self.repeat.number}"
        if not self.trial:
            return self.name
        return f"{self.name}, trial {self.trial.number} ({self.trial.kind.lower()}: {clip(self.trial.settings, 200)})"


class Summary(Data):
    """The one stage that `kubectl get` shows."""

    target: str
    """The stage's target."""
    stage: str
    """The stage's name."""
    ttft: str | None = None
    """Time to first token: p50/p95/p99."""
    tpot: str | None = None
    """Time per output token: p50/p95/p99."""
    e2e: str | None = None
    """Time to last token: p50/p95/p99."""
    requests_per_second: str | None = None
    """Completed requests per second."""
    output_tokens_per_second: str | None = None
    """Generated tokens per second."""
    inputs_per_second: str | None = None
    """For Embeddings and Rerank: inputs or documents per second."""
    errors: str | None = None
    """The share of the requests that failed, such as 1.25%."""


class ArchiveStatus(Data):
    """This run's folder in the archive. The condition Archived says whether the files got there."""

    location: str
    """A URL, or CLAIM:/FOLDER."""
    since: datetime
    """When archiving began."""


class BenchmarkStatus(Data):
    """The progress and outcome of the latest run."""

    observed_generation: int = -1
    """The generation of the spec that this describes; -1 until the operator has seen it."""
    run: int | None = None
    """The value of spec.run that this describes."""
    phase: Literal["Pending", "Preparing", "Running", Phase] = "Pending"
    """Pending, Preparing, Running, and then Passed, Failed, Error or Cancelled. Scripts should use the conditions."""
    message: Message | None = None
    """What is happening, or why it ended as it did."""
    progress: str | None = None
    """How much of the load has been sent, such as 40%, or a search's probes and estimate; and the time left."""
    conditions: Conditions = []
    """Finished turns True on every ending, Valid says whether to trust the numbers, and Passed is the verdict."""
    started_at: datetime | None = None
    """When the operator took up the run."""
    finished_at: datetime | None = None
    """When the run ended."""
    cancelled_because: Message | None = None
    """Why the run is being, or was, cancelled. Once it is set, nothing resumes the run."""
    detail: str | None = None
    """The message in a few words, for `kubectl get`: such as the winner, the capacity, or the reason for an Error."""
    live: Summary | None = None
    """While a stage runs: its provisional figures so far, each marked with ~. They are no result."""
    inherited: dict[str, Any] | None = None
    """The fields that the spec leaves out, and that this run took from the schedule that is its baseline."""
    summary: Summary | None = None
    """Once the run has finished: its headline stage. In a comparison, that is the winner's."""
    targets: list[TargetStatus] = []
    """Each target's progress, and at the end its main figures, rounded. The stored result has them all."""
    verdict: dict[str, Any] | None = None
    """The result's verdict: passed, valid, reasons and notes."""
    comparison: dict[str, Any] | None = None
    """The result's ranking of the targets, and the cheapest that meets the objectives."""
    spend: Spend | None = None
    """The GPU hours and money that the run used."""
    regression: dict[str, Any] | None = None
    """The result's comparison with the baseline, with only the figures that changed."""
    abridged: bool | None = None
    """True when more was left out to keep the status within its budget. The stored result has it all."""
    archive: ArchiveStatus | None = None
    """Where spec.archive puts this run's files."""
    result_config_maps: list[str] | None = None
    """The ConfigMaps whose key result.json.gz, joined in this order, holds the whole result."""


def status_of(benchmark: Object) -> BenchmarkStatus:
    """The status of the run that the spec asks for: an empty one until the operator has taken that run up."""
    status = BenchmarkStatus.model_validate(benchmark.get("status", {}))
    return status if status.run == benchmark["spec"]["run"] else BenchmarkStatus()


def spec_in_effect(benchmark: Object) -> Object:
    """The spec, with what the run in the status took from a schedule."""
    spec: Object = benchmark.get("status", {}).get("inherited", {}) | benchmark["spec"]
    return spec
