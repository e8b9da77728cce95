"""The result of a whole run: its targets and its verdict."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from latbench.redaction import literal_secrets, masked, masked_spec, without_secrets
from latbench.result.base import Data, Figure, Text, clip
from latbench.result.capacity import Capacity
from latbench.result.cost import Comparison
from latbench.result.regression import Regression, Round
from latbench.result.server import Role, ServerFigures
from latbench.result.spend import Spend
from latbench.result.stage import Problem, StageResult
from latbench.result.tuning import Tuning

Phase = Literal["Passed", "Failed", "Error", "Cancelled"]
MEASUREMENT_METHOD = 2
MAX_RESULT_BYTES = 256 << 20
EXIT_CODES: dict[Phase, int] = {"Passed": 0, "Failed": 1, "Error": 3, "Cancelled": 3}


class ColdStart(Data):
    """How long a managed server took to start, step by step."""

    scheduling_seconds: Figure | None = None
    image_pull_seconds: Figure | None = None
    model_load_seconds: Figure | None = None
    first_request_seconds: Figure | None = None


class Setup(Data):
    """What was measured and how: the server, its hardware, and latbench's own settings."""

    latbench_version: Text | None = None
    measurement_method: int | None = None
    """Rises when a release measures the same server differently. Absent from 0.1.0's results, whose method is 1."""
    simulated: bool = False
    """True when the server was latbench's simulator: the figures then say nothing about any GPU."""
    model: Text | None = None
    server: Text | None = None
    server_version: Text | None = None
    max_model_len: int | None = None
    args: Annotated[list[Text], AfterValidator(masked)] | None = None
    env: dict[Text, Text] | None = None
    """The server's environment variables. A secret is masked. A reference gives the name that it refers to."""
    resources: dict[Text, Text] | None = None
    """The server's requests and limits, such as `limits.cpu`."""
    image: Text | None = None
    image_digest: Text | None = None
    replicas: int | None = None
    pods_per_replica: dict[Role, int] | None = None
    """With split serving, a replica is the smallest set of pods that has the measured ratio of the two roles."""
    gpus_per_replica: int | None = None
    gpu_product: Text | None = None
    """As the node reports it."""
    gpu_memory_mib: int | None = None
    gpu_driver: Text | None = None
    nodes: list[Text] | None = None
    instance_type: Text | None = None
    """The nodes' machine type in their cloud."""
    node_cpus: int | None = None
    """The CPUs of the smallest node."""
    cache_config: dict[Text, Text] | None = None
    api: Text | None = None
    stream: bool | None = None
    request_fields: list[Text] | None = None
    """The optional request fields that the server took."""
    token_counts: Literal["Usage", "Events"] | None = None
    """Usage: the server counted the tokens. Events: it did not, so each event counts as one token."""
    data_digest: Text | None = None
    """Identifies the content of the dataset or trace."""
    workers: int | None = None
    seed: int | None = None
    timestamps: Literal["Kernel", "Process"] | None = None
    """Kernel: tokens were timed as their packets arrived. Process: they were timed when a worker read them."""
    timing_tolerance_ms: Figure | None = None
    """A valid stage's timing error is within this or timingToleranceShare, whichever is larger."""
    timing_tolerance_share: Figure | None = None
    round_trip_ms: Figure | None = None
    connect_ms: Figure | None = None
    tls_ms: Figure | None = None
    first_request_ms: Figure | None = None
    cold_start: ColdStart | None = None

    @property
    def flags(self) -> dict[str, str]:
        """The values in `args` by flag, spelled with hyphens. What comes before the first flag is under `arguments`."""
        flags: dict[str, str] = {}
        flag = "arguments"
        for word in " ".join(self.args or []).split():
            if word.startswith("--"):
                flag, _, word = word.partition("=")
                flag = flag.replace("_", "-")
            flags[flag] = f"{flags.get(flag, '')} {word}".strip()
        return flags


class Tally(Data):
    """Counts of requests and their tokens."""

    requests: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    """The prompt tokens that replies reported as cached."""
    inputs: int | None = None
    """For Embeddings and Rerank: the inputs or documents. vLLM counts each as a request."""
    cut_off: int | None = None
    """Requests that latbench closed itself. A server may or may not count them, as with failed ones."""

    def __add__(self, other: "Tally") -> "Tally":
        cut_off = (self.cut_off or 0) + (other.cut_off or 0)
        return Tally(
            requests=self.requests + other.requests,
            failed=self.failed + other.failed,
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=(self.cached_tokens or 0) + (other.cached_tokens or 0) or None,
            inputs=(self.inputs or 0) + (other.inputs or 0) or None,
            cut_off=cut_off or None,
        )

    @property
    def answered(self) -> int:
        return self.requests - self.failed - (self.cut_off or 0)


class Totals(Data):
    """Everything that was sent. The parts add up to the server's own counters."""

    preflight: Tally = Tally()
    warmup: Tally = Tally()
    measured: Tally = Tally()
    cooldown: Tally | None = None
    """Unmeasured load after a stage's window."""
    discarded: Tally | None = None
    """The requests of attempts that were measured again, and a search's checks that the server answers."""
    other_rounds: Tally | None = None
    """With `baseline.target`, all that was sent in the rounds that `stages` does not show."""

    @property
    def everything(self) -> Tally:
        return sum((tally for _, tally in self if tally), Tally())


class Fault(Data):
    """Why a target could not be measured to the end."""

    reason: Text
    """The cause in one word, such as Unreachable or WorkerLost."""
    message: Text
    """What happened, and what to do."""
    log: list[Text] | None = None
    """The server's last log lines."""


class TargetResult(Data):
    name: Text
    passed: bool = False
    error: Fault | None = None
    problems: list[Problem] = []
    setup: Setup = Setup()
    gpu_count_unknown: bool | None = None
    """True where its pods did not show their GPUs. A price per GPU then gives a cost only with `price.gpus`."""
    started: float | None = None
    """Unix time just before the first request."""
    ended: float | None = None
    """Unix time just after the last reply."""
    totals: Totals | None = None
    spend: Spend | None = None
    kept_from: Text | None = None
    """The earlier run that measured it, where `rerun` kept its measurements."""
    server: ServerFigures | None = None
    """The server's own metrics over the whole run."""
    capacity: Capacity | None = None
    tuning: Tuning | None = None
    rounds: list[Round] | None = None
    """With `baseline.target`, each time that it was measured. The other fields describe one of them."""
    stages: list[StageResult] = []
    confirmation: "TargetResult | None" = None
    """The second measurement of the stages that regressed. The target's `spend` includes it."""

    def stage(self, name: str | None) -> StageResult | None:
        return next((stage for stage in self.stages if stage.name == name), None)

    def is_burst(self, stage: StageResult) -> bool:
        """Whether it is one of the short loads that give a search's model its data. They reach no steady state."""
        return self.capacity is not None and stage.name.startswith("ramp-")

    @property
    def steady_stages(self) -> list[StageResult]:
        return [stage for stage in self.stages if not self.is_burst(stage)]

    @property
    def interrupted(self) -> bool:
        return bool(self.capacity and self.capacity.limited_by == "Interrupted")

    @property
    def capacity_stage(self) -> StageResult | None:
        return self.stage(self.capacity.stage) if self.capacity else None


class Verdict(Data):
    passed: bool
    valid: bool
    """False when the figures cannot decide the verdict: there was a fault, an inconclusive stage, or no stage."""
    phase: Phase
    reason: Text
    """The leading cause in one word, such as ObjectivesMet, ObjectiveMissed or InvalidMeasurement."""
    reasons: list[Text] = []
    """Each cause in a sentence, the most serious first."""
    notes: list[Text] = []
    """What to know before trusting the verdict."""


class Result(Data):
    schema_version: Literal[1] = 1
    name: Text
    finished_at: datetime
    verdict: Verdict
    comparison: Comparison | None = None
    targets: list[TargetResult]
    spend: Spend | None = None
    """What this run used, over the targets that it measured."""
    regression: Regression | None = None
    """The comparison with a baseline, where there is one."""
    spec: dict[str, Any]
    """The spec that was run."""

    @property
    def currency(self) -> str | None:
        return clip(str(self.spec.get("currency") or "")) or None

    @model_validator(mode="after")
    def _mask_secrets(self) -> Self:
        """This also runs when a stored result is read, since an earlier release knew fewer secret names."""
        if secrets := literal_secrets(self.spec):
            self.verdict = Verdict.model_validate(without_secrets(self.verdict.stored(), secrets))
            self.targets = [
                TargetResult.model_validate(without_secrets(target.stored(), secrets)) for target in self.targets
            ]
        self.spec = masked_spec(self.spec)
        return self
