"""When the requests are sent."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from latbench.spec.base import Duration, Model, Name, Rule, at_most_one, exactly_one, needs, positive, unique_names
from latbench.spec.search import Search
from latbench.spec.workload import Shape, Tokens, TraceFile

MAX_STAGES = 40
MAX_REQUESTS = 5_000_000
MAX_WORKERS = 64
MIN_DEFAULT_TIMEOUT_S = 120
Rate = Annotated[float, Field(ge=0, le=50_000)]
Concurrency = Annotated[int, Field(ge=1, le=100_000)]
_VALUES = Field(min_length=1, max_length=MAX_STAGES)
_SWEPT = ("rate", "concurrency", "prompt_tokens", "output_tokens")


class Sweep(Model):
    """Repeats a stage once for each value."""

    rules = (exactly_one(*_SWEPT),)
    rate: Annotated[list[Annotated[Rate, Field(gt=0)]], _VALUES] | None = None
    """Requests per second."""
    concurrency: Annotated[list[Concurrency], _VALUES] | None = None
    """Requests in flight."""
    prompt_tokens: Annotated[list[Tokens], _VALUES] | None = None
    """Prompt lengths."""
    output_tokens: Annotated[list[Tokens], _VALUES] | None = None
    """Reply lengths."""


def _levels(stage: "Stage") -> int:
    return sum(
        getattr(part, field, None) is not None for part in (stage, stage.sweep) for field in ("rate", "concurrency")
    )


class Stage(Model):
    """One level of load, measured and judged on its own."""

    rules = (
        Rule(
            "set exactly one of: rate, concurrency, sweep.rate, sweep.concurrency",
            "(has(self.rate) ? 1 : 0) + (has(self.concurrency) ? 1 : 0)"
            " + (has(self.sweep) && (has(self.sweep.rate) || has(self.sweep.concurrency)) ? 1 : 0) == 1",
            lambda stage: _levels(stage) == 1,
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
    """The rate at the stage's end. A neighbouring stage at the same rate runs on without a break."""
    arrivals: Literal["Poisson", "Constant", "Gamma"] | None = None
    """How the gaps between requests are distributed. Default: Poisson."""
    burstiness: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """The Gamma shape, as in `vllm bench`: 1 is Poisson, and less is burstier. Default: 0.5."""
    concurrency: Concurrency | None = None
    """Requests kept in flight."""
    duration: Duration | None = None
    """How long the stage is measured. Default: at least 30s, and until objectives and figures have enough samples."""
    requests: Annotated[int, Field(ge=1, le=MAX_REQUESTS)] | None = None
    """How many requests are measured."""
    judge: bool = True
    """False exempts the stage from the objectives and maxErrorRate, as for a deliberate overload."""
    workload: Shape | None = None
    """Overrides of the workload for this stage."""
    sweep: Sweep | None = None
    """Repeats the stage for several rates, concurrencies or lengths."""


class Replay(Model):
    """Sends the arrivals and lengths of a recorded trace."""

    rules = (positive("duration"),)
    trace: TraceFile
    """The trace: Azure LLM inference, Mooncake, Bailian, BurstGPT or a log with like columns."""
    start_seconds: Annotated[float, Field(ge=0, le=1e9)] = 0
    """Where the window starts, in trace time after the first row."""
    duration: Duration | None = None
    """The window's length in trace time. Default: to the last row."""
    speed: Annotated[float, Field(ge=0.001, le=1e6)] = 1
    """How many times faster than recorded the trace is sent."""


class AbortWhen(Model):
    """Ends a stage early, so that a struggling server is not pushed further. The stage then fails."""

    rules = (positive("queue_time"),)
    error_rate: Annotated[float, Field(ge=0, le=1)] = 0.5
    """More than this share of the latest replies failed (the last 5 s, and at least 20). 1 never aborts."""
    queue_time: Duration = Duration("20s")
    """In a streamed rate stage, ten requests have queued this much longer for a token than the quickest did."""


class TimingTolerance(Model):
    """How far latbench's own timing may be off before a stage is invalid. The larger of the two applies."""

    absolute: Duration = Duration("1ms")
    """As a time."""
    relative: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """As a share of the figure."""


def _few_stages() -> Rule:
    def unrolled(stage: Stage) -> int:
        return sum(len(values or []) for _, values in stage.sweep) if stage.sweep else 1

    sizes = " + ".join(f"(has(s.sweep.{name}) ? size(s.sweep.{name}) : 0)" for name in map(to_camel, _SWEPT))
    return Rule(
        f"the limit is {MAX_STAGES} stages, and each value of a sweep is one; use two benchmarks",
        f"!has(self.stages) || self.stages.map(s, has(s.sweep) ? {sizes} : 1).sum() <= {MAX_STAGES}",
        lambda load: sum(map(unrolled, load.stages or [])) <= MAX_STAGES,
    )


class Load(Model):
    """When the requests are sent."""

    rules = (at_most_one("stages", "search", "replay"), unique_names("stages"), _few_stages(), positive("timeout"))
    stages: Annotated[list[Stage], Field(min_length=1, max_length=MAX_STAGES)] | None = None
    """The levels of load, in order. Default: concurrency 1, 4 and 16."""
    search: Search | None = None
    """A search for the highest load that meets the objectives, in place of stages."""
    replay: Replay | None = None
    """A recorded trace, in place of stages."""
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    """Load processes per target, each using one core. Default: sized from the load."""
    warmup: Duration = Duration("10s")
    """The shortest warm-up. It goes on until the server is full. 0s turns off all load before and after a stage."""
    timeout: Duration | None = None
    """A request that takes longer has failed. Default: 1m plus 250ms a token of the longest reply, and at least 2m."""
    abort_when: AbortWhen = AbortWhen()
    """When a stage ends early."""
    max_attempts: Annotated[int, Field(ge=1, le=10)] = 3
    """How often a stage is measured before it stays invalid. 1 never measures it again."""
    timing_tolerance: TimingTolerance = TimingTolerance()
    """How much timing error a valid stage may have."""
    reuse_connections: bool = True
    """False opens a connection for each request, which spreads requests over a Service's pods."""
    seed: Annotated[int, Field(ge=0, le=2**31 - 1)] = 0
    """Fixes arrival times and lengths. Prompt text differs in every run regardless."""

    @property
    def min_timeout_s(self) -> float:
        """The timeout of a short reply."""
        return self.timeout.seconds if self.timeout else MIN_DEFAULT_TIMEOUT_S
