"""The LatencyBenchmark resource's spec."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from latbench.spec.archive import Archive
from latbench.spec.base import FreeForm, Model, unique_names
from latbench.spec.gate import Baseline, Gate
from latbench.spec.load import Load
from latbench.spec.objective import Objectives
from latbench.spec.size import json_bytes
from latbench.spec.stages import expand_stages, limit_violations
from latbench.spec.target import Target
from latbench.spec.workload import File, Workload

GROUP = "latbench.dev"
VERSION = "v1alpha1"
KIND = "LatencyBenchmark"
MAX_TARGETS = 10
# A resource also holds kubectl's copy of its spec, the names of its fields, and its status, all within etcd's 1.5 MiB.
MAX_SPEC_BYTES = 256 << 10


class Demand(Model):
    """The traffic to size and price each target for."""

    rate: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    """Requests per second, around the clock. Without it, targets are ranked by their cost at capacity."""
    headroom: Annotated[float, Field(ge=0, le=0.9)] = 0.2
    """The share of each replica's capacity that is kept free."""


class BenchmarkSpec(Model):
    """What to measure, under which load, and what counts as a pass. Only cancel and run can change later."""

    rules = (unique_names("targets"),)
    targets: Annotated[list[Target], Field(min_length=1, max_length=MAX_TARGETS)]
    """The servers to measure. All get the same request lengths and arrival times."""
    workload: Workload = Field(default_factory=Workload)
    """What the requests hold."""
    load: Load = Field(default_factory=Load)
    """When the requests are sent."""
    objectives: Objectives | None = None
    """Latency limits that each stage of each target is judged by."""
    max_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The share of a stage's requests that may fail."""
    pass_when: Literal["AllTargets", "AnyTarget"] = "AllTargets"
    """Whether every target must pass, or one, as in a comparison."""
    baseline: Baseline | None = None
    """Earlier results that this run must not be slower than. In a cluster only: for files, use `latbench compare`."""
    gate: Gate | None = None
    """Which changes from the baseline, or from a schedule's history, count as a regression."""
    parallelism: Annotated[int, Field(ge=1, le=MAX_TARGETS)] | None = None
    """In a cluster, the most targets under way at once. Default: all that share no server and fit."""
    demand: Demand | None = None
    """The traffic that you expect, by which targets with a price are sized and ranked."""
    archive: Archive | None = None
    """A volume or an object store that also gets the result, the report and, on request, the records."""
    pod_template: FreeForm | None = None
    """A partial pod template laid over the load pods, for node selectors, resources or annotations."""
    ttl_seconds_after_finished: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """Deletes the benchmark and its result this long after it finished. Default: never."""
    cancel: bool = False
    """True stops the run and keeps the finished stages."""
    run: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    """Raise it to run the benchmark again."""

    @property
    def data_file(self) -> File | None:
        """The trace, or else the dataset."""
        return self.load.replay.trace if self.load.replay else self.workload.dataset

    @model_validator(mode="after")
    def _be_measurable(self) -> Self:
        for problem in limit_violations(expand_stages(self.load), self.load.warmup.seconds, self.workload):
            raise ValueError(problem)
        # Without cancel and run, so that changing them never carries a spec over the limit.
        if (size := json_bytes(self.model_dump(exclude_none=True, exclude={"cancel", "run"}))) > MAX_SPEC_BYTES:
            limit = f"the limit is {MAX_SPEC_BYTES >> 10} KiB"
            raise ValueError(f"it is {size:,} bytes as JSON; {limit}, so shorten extraBody, podTemplate or headers")
        if self.load.replay and self.workload.dataset:
            raise ValueError("a replay sends synthetic text of the trace's lengths; remove workload.dataset")
        by_class = [goal for shape in self.workload.mix or [] for goal in shape.objectives or []]
        objectives = [*(self.objectives or []), *by_class]
        if not self.workload.stream and any(goal.metric != "e2e" for goal in objectives):
            raise ValueError("objectives: without streaming only e2e can be measured; set workload.stream to true")
        return self
