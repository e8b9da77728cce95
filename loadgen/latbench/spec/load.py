"""The spec of the load: when requests are sent, and how many at once."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from latbench.spec.base import Duration, Model, Name, Rule, at_most_one, exactly_one, needs, positive, unique_names
from latbench.spec.search import Search
from latbench.spec.workload import BatchSize, ImageCount, ImageSide, Shape, Tokens, TraceFile

MAX_STAGES = 40
MAX_REQUESTS = 5_000_000
MAX_WORKERS = 64
MIN_DEFAULT_TIMEOUT_S = 120
Rate = Annotated[float, Field(ge=0, le=50_000)]
Concurrency = Annotated[int, Field(ge=1, le=100_000)]
_SWEEP_LENGTH = Field(min_length=1, max_length=MAX_STAGES)
_SWEEP_FIELDS = ("rate", "concurrency", "prompt_tokens", "output_tokens", "batch_size", "image_count", "image_size")


class Sweep(Model):
    """Repeats a stage once for each value."""

    rules = (exactly_one(*_SWEEP_FIELDS),)
    rate: Annotated[list[Annotated[Rate, Field(gt=0)]], _SWEEP_LENGTH] | None = None
    """Requests per second."""
    concurrency: Annotated[list[Concurrency], _SWEEP_LENGTH] | None = None
    """Requests in flight."""
    prompt_tokens: Annotated[list[Tokens], _SWEEP_LENGTH] | None = None
    """Prompt lengths."""
    output_tokens: Annotated[list[Tokens], _SWEEP_LENGTH] | None = None
    """Reply lengths."""
    batch_size: Annotated[list[BatchSize], _SWEEP_LENGTH] | None = None
    """Inputs or documents in each request, for Embeddings and Rerank."""
    image_count: Annotated[list[ImageCount], _SWEEP_LENGTH] | None = None
    """Images in each request."""
    image_size: Annotated[list[ImageSide], _SWEEP_LENGTH] | None = None
    """Sides of square images, in pixels."""


def _has_one_load(stage: "Stage") -> bool:
    loads: list[object] = [stage.rate, stage.concurrency]
    if stage.sweep:
        loads += [stage.sweep.rate, stage.sweep.concurrency]
    return sum(load is not None for load in loads) == 1


class Stage(Model):
    """One level of load, measured and judged on its own."""

    rules = (
        Rule(
            "set exactly one of: rate, concurrency, sweep.rate, sweep.concurrency",
            "(has(self.rate) ? 1 : 0) + (has(self.concurrency) ? 1 : 0)"
            " + (has(self.sweep) && (has(self.sweep.rate) || has(self.sweep.concurrency)) ? 1 : 0) == 1",
            _has_one_load,
        ),
        Rule(
            "rate must be above 0, unless the stage ramps up from it",
            "!has(self.rate) || self.rate > 0.0 || has(self.rampTo) && self.rampTo > 0.0",
            lambda stage: stage.rate != 0 or bool(stage.ramp_to),
        ),
        Rule(
            "arrivals go only with a rate; a concurrency stage sends when a reply ends",
            "!has(self.arrivals) || has(self.rate) || has(self.sweep) && has(self.sweep.rate)",
            lambda stage: not stage.arrivals or stage.rate is not None or bool(stage.sweep and stage.sweep.rate),
        ),
        Rule(
            "burstiness goes only with arrivals: Gamma",
            "!has(self.burstiness) || has(self.arrivals) && self.arrivals == 'Gamma'",
            lambda stage: stage.burstiness is None or stage.arrivals == "Gamma",
        ),
        needs("ramp_to", "rate"),
        at_most_one("duration", "requests"),
        positive("duration"),
    )
    name: Name | None = None
    """The stage's name in results. Default: its load, such as rate-5."""
    rate: Rate | None = None
    """Requests per second, sent on schedule whether or not replies have come."""
    ramp_to: Rate | None = None
    """The rate at the end of the stage. Where a ramp meets a stage of the same rate, the load goes on with no break."""
    arrivals: Literal["Poisson", "Constant", "Gamma"] | None = None
    """How the gaps between requests are distributed. Default: Poisson."""
    burstiness: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """The Gamma shape, as in `vllm bench`: 1 is Poisson, and less is burstier. Default: 0.5."""
    concurrency: Concurrency | None = None
    """How many requests are kept in flight. When one ends, the next is sent."""
    duration: Duration | None = None
    """How long the stage is measured. Default: at least 30s, and until objectives and figures have enough samples."""
    requests: Annotated[int, Field(ge=1, le=MAX_REQUESTS)] | None = None
    """How many requests are measured."""
    judge: bool = True
    """Whether the objectives and maxErrorRate apply to the stage. Set to false for a deliberate overload."""
    workload: Shape | None = None
    """Overrides of the workload for this stage."""
    sweep: Sweep | None = None
    """Repeats the stage for several rates, concurrencies, lengths, batch sizes or images."""


class Replay(Model):
    """Sends the arrivals and lengths of a recorded trace."""

    rules = (positive("duration"),)
    trace: TraceFile
    """The trace: Azure LLM inference, Mooncake, Bailian, BurstGPT or a log with similar columns."""
    start_seconds: Annotated[float, Field(ge=0, le=1e9)] = 0
    """Where the replay starts, in seconds of the trace's time after its first row."""
    duration: Duration | None = None
    """How much of the trace is replayed, in the trace's time. Default: up to its last row."""
    speed: Annotated[float, Field(ge=0.001, le=1e6)] = 1
    """How many times faster than recorded the trace is sent."""


class AbortWhen(Model):
    """Ends a stage early, so that a struggling server is not pushed further. The stage then fails."""

    rules = (positive("queue_time"),)
    error_rate: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Abort when more than this share of the latest replies failed. 1 never aborts.

    The latest replies are those of the last 5 s, and at least 20.
    """
    queue_time: Duration = Duration("20s")
    """Abort when ten requests have waited this much longer for their first token than the quickest request did.

    It applies to streamed stages with a rate.
    """


class TimingTolerance(Model):
    """How far latbench's own timing may be off before a stage is invalid. The larger of the two applies."""

    absolute: Duration = Duration("1ms")
    """The error that is allowed, as a time."""
    relative: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """The error that is allowed, as a share of the figure."""


def _stage_count(stage: Stage) -> int:
    """How many stages are run for one that is written."""
    if stage.sweep is None:
        return 1
    return sum(len(getattr(stage.sweep, field) or []) for field in _SWEEP_FIELDS)


def _stage_limit() -> Rule:
    sizes = " + ".join(f"(has(s.sweep.{name}) ? size(s.sweep.{name}) : 0)" for name in map(to_camel, _SWEEP_FIELDS))
    return Rule(
        f"the limit is {MAX_STAGES} stages, and each value of a sweep is one; use two benchmarks",
        f"!has(self.stages) || self.stages.map(s, has(s.sweep) ? {sizes} : 1).sum() <= {MAX_STAGES}",
        lambda load: sum(map(_stage_count, load.stages or [])) <= MAX_STAGES,
    )


class Load(Model):
    """When the requests are sent."""

    rules = (at_most_one("stages", "search", "replay"), unique_names("stages"), _stage_limit(), positive("timeout"))
    stages: Annotated[list[Stage], Field(min_length=1, max_length=MAX_STAGES)] | None = None
    """The levels of load, in order. Default: concurrency 1, 4 and 16."""
    search: Search | None = None
    """A search for the highest load that meets the objectives, in place of stages."""
    replay: Replay | None = None
    """A recorded trace, in place of stages."""
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    """How many processes send the load to each target. Each uses one core. Default: enough for the load."""
    warmup: Duration = Duration("10s")
    """The least time for which unmeasured load is sent before a stage. It is extended until the server is steady.

    0s turns off all unmeasured load, before and after a stage.
    """
    timeout: Duration | None = None
    """How long a request may take before it fails.

    Default: 1m plus 250ms for each token of the longest reply, and at least 2m.
    """
    abort_when: AbortWhen = AbortWhen()
    """When a stage ends early."""
    max_attempts: Annotated[int, Field(ge=1, le=10)] = 3
    """How many times in all a stage may be measured while it turns out invalid. 1 turns repeats off."""
    timing_tolerance: TimingTolerance = TimingTolerance()
    """How much timing error a valid stage may have."""
    reuse_connections: bool = True
    """Whether connections are kept open. With false each request opens one, to spread load over a Service's pods."""
    seed: Annotated[int, Field(ge=0, le=2**31 - 1)] = 0
    """The random seed for arrival times and lengths. Prompt text differs in every run, whatever the seed."""

    @property
    def min_timeout_s(self) -> float:
        """The timeout of a short reply."""
        return self.timeout.seconds if self.timeout else MIN_DEFAULT_TIMEOUT_S
