"""The LatencyBenchmark resource's spec."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from latbench.latency import LATENCIES
from latbench.spec.api_fields import api_misfits
from latbench.spec.archive import Archive
from latbench.spec.base import FreeForm, Model, Rule, unique_names
from latbench.spec.budget import Budget
from latbench.spec.gate import DEFAULT_MAX_ROUNDS, MAX_GATED_STAGES, Baseline, Gate
from latbench.spec.load import Load
from latbench.spec.objective import Objectives
from latbench.spec.pricing import with_pricing
from latbench.spec.rerun import Rerun
from latbench.spec.session_checks import session_violations
from latbench.spec.size import json_bytes
from latbench.spec.stages import expand_stages, limit_violations
from latbench.spec.target import Target
from latbench.spec.workload import File, Workload

GROUP = "latbench.dev"
VERSION = "v1alpha1"
KIND = "LatencyBenchmark"
MAX_TARGETS = 10
# etcd limits a resource to 1.5 MiB. That must also hold kubectl's copy of the spec, the managed fields and the status.
MAX_SPEC_BYTES = 256 << 10
_HAS_NO_ROUNDS = "!has(self.baseline) || !has(self.baseline.target)"


class Demand(Model):
    """The traffic to size and price each target for."""

    rate: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    """Requests per second, day and night. Without it, targets are ranked by their cost at capacity."""
    headroom: Annotated[float, Field(ge=0, le=0.9)] = 0.2
    """The share of each replica's capacity that is kept free."""


class BenchmarkSpec(Model):
    """What to measure, under which load, and what counts as a pass.

    Only cancel, run, demand, currency and each target's price can change later.
    """

    rules = (
        unique_names("targets"),
        Rule(
            "budget.cost needs a price on every target; add the missing ones, or use budget.gpuHours",
            "!has(self.budget) || !has(self.budget.cost) || self.targets.all(t, has(t.price))",
            lambda spec: not (spec.budget and spec.budget.cost) or all(target.price for target in spec.targets),
        ),
        Rule(
            "rerun.targets must be names of this benchmark's targets",
            "!has(self.rerun) || self.rerun.targets.all(name, self.targets.exists(t, t.name == name))",
            lambda spec: not spec.rerun or set(spec.rerun.targets) <= {target.name for target in spec.targets},
        ),
        Rule(
            "baseline.target must be the name of one of this benchmark's targets, and there must be another",
            f"{_HAS_NO_ROUNDS} || (size(self.targets) > 1 && self.targets.exists(t, t.name == self.baseline.target))",
            lambda spec: not spec.baseline_target or {spec.baseline_target} < {target.name for target in spec.targets},
        ),
        Rule(
            "baseline.target needs the same arrivals for every target; replace load.search with load.stages",
            f"{_HAS_NO_ROUNDS} || !has(self.load) || !has(self.load.search)",
            lambda spec: not (spec.baseline_target and spec.load.search),
        ),
        Rule(
            "remove rerun: with baseline.target, each run measures every target",
            f"{_HAS_NO_ROUNDS} || !has(self.rerun)",
            lambda spec: not (spec.baseline_target and spec.rerun),
        ),
    )
    targets: Annotated[list[Target], Field(min_length=1, max_length=MAX_TARGETS)]
    """The servers to measure. All get the same request lengths and arrival times."""
    workload: Workload = Field(default_factory=Workload)
    """What the requests contain."""
    load: Load = Field(default_factory=Load)
    """When the requests are sent."""
    objectives: Objectives | None = None
    """Latency limits that each stage of each target must meet."""
    max_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The share of a stage's requests that may fail, from 0 to 1."""
    pass_when: Literal["AllTargets", "AnyTarget"] = "AllTargets"
    """Whether every target must pass, or one is enough, as when targets are compared."""
    baseline: Baseline | None = None
    """What this run must not be slower than: one of its targets or, in a cluster, earlier results."""
    gate: Gate | None = None
    """Which changes from the baseline, or from a schedule's history, count as a regression."""
    parallelism: Annotated[int, Field(ge=1, le=MAX_TARGETS)] | None = None
    """In a cluster, how many targets may run at once. Default: all that use different servers and fit the cluster."""
    demand: Demand | None = None
    """The traffic that you expect. Targets with a price are sized and ranked for it."""
    currency: Annotated[str, Field(max_length=3, pattern="^[A-Z]{3}$")] | None = None
    """The currency of all prices, as a code such as USD or EUR. It labels costs, and nothing is converted."""
    budget: Budget | None = None
    """The most GPU time or money that one run may use. Default: no limit."""
    archive: Archive | None = None
    """A volume or an object store that also gets the result, the report and, on request, the records."""
    pod_template: FreeForm | None = None
    """A partial pod template that is merged into the load pods, for node selectors, resources or annotations."""
    ttl_seconds_after_finished: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """Deletes the benchmark and its result this long after it finished. Default: never."""
    cancel: bool = False
    """Set to true to stop the run. Its finished stages are kept."""
    run: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    """The number of the run. Raise it to run the benchmark again."""
    rerun: Rerun | None = None
    """The only targets that the next run measures. It keeps the others' measurements."""

    @property
    def data_file(self) -> File | None:
        """The trace, the recorded sessions or the dataset."""
        return self.load.replay.trace if self.load.replay else self.workload.sessions or self.workload.dataset

    @property
    def gate_settings(self) -> Gate:
        """`gate`, or the defaults if it is not given."""
        return self.gate or Gate()

    @property
    def baseline_target(self) -> str | None:
        return self.baseline.target if self.baseline else None

    @property
    def max_rounds(self) -> int:
        """How many times each target may be measured."""
        return self.baseline.max_rounds or DEFAULT_MAX_ROUNDS if self.baseline and self.baseline.target else 1

    @model_validator(mode="after")
    def _check_stages_suit_rounds(self) -> Self:
        if not self.baseline_target:
            return self
        stages = expand_stages(self.load)
        if (count := len(self.targets) * len(stages)) > MAX_GATED_STAGES:
            limit = f"with baseline.target the limit is {MAX_GATED_STAGES}"
            raise ValueError(f"targets times stages is {count}; {limit}, so use fewer stages")
        if stages and not any(stage.judge for stage in stages):
            raise ValueError("baseline.target compares the judged stages, and there is none; remove judge: false")
        return self

    @model_validator(mode="after")
    def _check_sessions(self) -> Self:
        for violation in session_violations(self.workload, self.load, self.objectives):
            raise ValueError(violation)
        return self

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        for violation in limit_violations(expand_stages(self.load), self.load.warmup.seconds, self.workload):
            raise ValueError(violation)
        # What can change is left out, so that changing it never takes a spec over the limit.
        size = json_bytes(with_pricing(self.model_dump(exclude_none=True, exclude={"cancel", "run"}), {}))
        if size > MAX_SPEC_BYTES:
            limit = f"the limit is {MAX_SPEC_BYTES >> 10} KiB"
            raise ValueError(f"it is {size:,} bytes as JSON; {limit}, so shorten extraBody, podTemplate or headers")
        return self

    @model_validator(mode="after")
    def _check_tuning_has_a_search(self) -> Self:
        tuned = [target.name for target in self.targets if target.managed and target.managed.tune]
        if tuned and not (self.load.search and self.load.search.by == "Rate"):
            raise ValueError(f"tune compares the capacities of {tuned[0]}'s settings; set load.search, by Rate")
        return self

    @model_validator(mode="after")
    def _check_fields_suit_the_api(self) -> Self:
        for misfit in api_misfits(self.workload, expand_stages(self.load), self.targets):
            raise ValueError(misfit)
        return self

    @model_validator(mode="after")
    def _check_replay_has_no_dataset(self) -> Self:
        if self.load.replay and self.workload.dataset:
            raise ValueError("a replay sends synthetic text of the trace's lengths; remove workload.dataset")
        return self

    @model_validator(mode="after")
    def _check_objectives_can_be_measured(self) -> Self:
        objectives = list(self.objectives or [])
        for request_class in self.workload.mix or []:
            objectives += request_class.objectives or []
        if not self.workload.is_streamed and any(LATENCIES[objective.metric].needs_stream for objective in objectives):
            measurable = ", ".join(
                key for key, row in LATENCIES.items() if not (row.needs_stream or row.is_per_session)
            )
            if self.workload.is_pooling:
                raise ValueError(f"objectives: api: {self.workload.api} generates no tokens; use metric: {measurable}")
            raise ValueError(
                f"objectives: without streaming only {measurable} can be measured; set workload.stream to true"
            )
        return self
