"""What a driver (the command or the operator) and a target's coordinator tell each other."""

from enum import StrEnum
from typing import Annotated, Literal, Protocol

from pydantic import Field

from latbench.reasons import ProblemKind
from latbench.result.base import Data, Text
from latbench.result.live import MAX_LIVE_AGE_S, LiveFigures
from latbench.result.run import TargetResult
from latbench.result.server import Role
from latbench.result.stage import Problem
from latbench.result.tuning import Trial, TrialKind
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Price, Target

Replies = dict[int, tuple[str, str]]
"""By the line of a prompt, the digests of a server's greedy replies to it, in a small batch and in a large one."""


class TrialConfig(Data):
    """What a run is to the tuner."""

    number: int
    kind: TrialKind
    candidate: int
    target: Target
    """As the user wrote it, with `tune`. The run's own spec has the candidate's settings."""


class Repeat(Data):
    """A further measurement of a target in the same run, with new pods."""

    number: int
    """It is higher than that of any earlier trial or repeat of the target."""
    kind: Literal["Confirmation", "Round"]
    """Confirmation: the target regressed, and the alarm stands only if it does so again. Round: one of a pair."""
    stages: list[str] | None = None
    """The names of the only stages to measure. Default: the whole load."""


class RunConfig(Data):
    """One target's run. It names where secrets are found, and holds none."""

    spec: BenchmarkSpec
    target: str
    workers: int
    key_variable: str | None = None
    """The environment variable with the API key, in the coordinator and in each worker."""
    header_variables: dict[str, str] = {}
    """By header name, the environment variable with its value."""
    ca_file: str | None = None
    data_file: str | None = None
    """The path or URL of the dataset or trace. Only the coordinator reads it."""
    managed: bool = False
    """Whether latbench started the server."""
    max_rate: Annotated[float | None, Field(alias="mostRate")] = None
    """The administrator's cap, for loads that the manifest does not spell out: a replay or a search."""
    max_concurrency: Annotated[int | None, Field(alias="mostConcurrency")] = None
    trial: TrialConfig | None = None
    repeat: Repeat | None = None

    @property
    def target_spec(self) -> Target:
        return next(target for target in self.spec.targets if target.name == self.target)


class Eviction(Data):
    """The loss of a target's pod. What is measured from then on is not the target that was asked for."""

    pod: Text
    after: float
    """The last Unix time at which the pod is known to have been in place."""

    def problem(self) -> Problem:
        message = f"the target's pod {self.pod} was evicted, deleted, replaced or lost with its node; run again"
        return Problem.of(ProblemKind.TARGET_EVICTED, message)


class Allowance(Data):
    """How a target's use is counted, and its share of the budget. A limit that is absent does not apply."""

    gpus: int = 0
    since: float | None = None
    """The Unix time from which its GPUs count. Absent until they do."""
    price: Price | None = None
    gpu_hours: float | None = None
    cost: float | None = None
    earlier_request_cost: Annotated[float, Field(exclude_if=lambda cost: not cost)] = 0
    """What the requests cost that the target was sent before this repeat."""


class TargetState(Data):
    """What the driver knows of the target, and can change during a run."""

    urls: list[str]
    """Requests are spread evenly over these."""
    server_name: str | None = None
    """The name to verify certificates against, where the URLs hold pod addresses."""
    pods: dict[str, str] = {}
    """By name, the base URL of each ready pod, for its /metrics. With none, a lone URL's /metrics is tried."""
    roles: Annotated[dict[str, Role], Field(exclude_if=lambda roles: not roles)] = {}
    """By name, the role of each pod that has served and whose labels give one."""
    eviction: Eviction | None = None
    allowance: Allowance | None = None
    cancel: bool = False


class Step(StrEnum):
    """What the coordinator is doing. Progress stores it as text, since another version may have other steps."""

    STARTING = "Starting"
    PREFLIGHT = "Preflight"
    WARMING_UP = "WarmingUp"
    MEASURING = "Measuring"
    DRAINING = "Draining"


class Progress(Data):
    stage: Text | None = None
    step: Text = Step.STARTING.value
    """Starting, Preflight, WarmingUp, Measuring or Draining."""
    attempt: int | None = None
    """Set from 2 on, while a stage is measured again because its earlier attempt was invalid."""
    stages_done: int = 0
    stages: int | None = None
    percent: int = 0
    sent: int = 0
    failed: int = 0
    in_flight: int = 0
    capacity_estimate: float | None = None
    """During a search, the capacity that its probes so far point to, in requests a second."""
    seconds_left: int | None = None
    """How much longer the load is expected to take, within the budget. Absent where that is not known."""
    request_cost: float | None = None
    """What the requests so far have cost, where requests or tokens have a price."""
    live: LiveFigures | None = None
    """The stage's provisional figures so far. Absent in a warm-up, and once the stage has ended."""
    at: float = 0
    """The Unix time of this report."""

    def without_live(self) -> "Progress":
        return self.model_copy(update={"live": None})

    def as_of(self, now: float) -> "Progress":
        """Without its live figures, if they are too old to be shown at this Unix time."""
        return self if now < self.at + MAX_LIVE_AGE_S else self.without_live()


class Measurements(Data):
    target: TargetResult
    finished: bool = False
    """Whether these are the coordinator's last."""
    cancelled: bool = False
    """Whether it left stages out because it was told to stop."""
    trial: Trial | None = None
    """What a tuner's trial found, once its search has ended."""
    replies: Replies | None = None


class Driver(Protocol):
    """What the coordinator needs from its driver. Calls may block, since the load does not wait for them."""

    def observe(self) -> TargetState:
        """Called about once a second. It must not raise: when cut off, it returns what it last saw."""

    def show(self, progress: Progress) -> None:
        """Called about once a second. It must not raise."""

    def save(self, measurements: Measurements) -> None:
        """Called after preflight, after each stage and at the end. It returns once they are safe."""
