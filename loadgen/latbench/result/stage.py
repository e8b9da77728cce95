"""The result of one stage: its figures, its problems and its objectives' outcomes."""

from collections.abc import Iterator
from typing import Literal, Self

from latbench.latency import LATENCIES, Metric, is_repeat
from latbench.reasons import Effect, ProblemKind
from latbench.result.base import Data, Figure, Text
from latbench.result.cost import Cost
from latbench.result.server import GpuFigures, ServerFigures


class Percentile(Data):
    percentile: float
    value: Figure
    low: Figure | None = None
    """The true value is above this with 95% confidence. With too few samples, low or high is absent."""
    high: Figure | None = None
    """The true value is below this with 95% confidence."""


class Latency(Data):
    """Milliseconds over the requests that succeeded. Percentiles use the nearest rank."""

    count: int
    mean: Figure
    min: Figure
    p50: Figure
    p90: Figure
    p95: Figure
    p99: Figure
    max: Figure
    stddev: Figure | None = None
    curve: list[Percentile] | None = None


class Lengths(Data):
    """Tokens as the server counted them, over the requests that succeeded."""

    total: int
    mean: Figure
    planned_mean: Figure | None = None
    hidden_mean: Figure | None = None
    """Tokens that were counted and billed but never streamed, such as hidden reasoning."""


class Counts(Data):
    """How many of something the requests that succeeded held: in all, and in the mean request."""

    total: int
    mean: Figure


class Requests(Data):
    """sent = succeeded + failed. Fewer are sent than planned when a stage is stopped early."""

    planned: int
    sent: int
    succeeded: int
    failed: int
    cut_off: int | None = None
    """Requests that latbench closed when it stopped the stage early. They count neither as sent nor as failed."""
    gave_up: int | None = None
    """Requests whose client gave up, as workload.giveUp asks. They count neither as planned, sent nor failed."""

    def too_many_failed(self, max_error_rate: float) -> bool:
        # Multiplying the rate instead would go wrong, since 0.29 * 100 is a little under 29.
        return self.failed / max(self.sent, 1) > max_error_rate


class Failure(Data):
    """The requests that failed with one kind of error."""

    kind: Text
    """The error in one word, such as Timeout, or an HTTP status, such as HTTP 429."""
    count: int
    example: Text


class Problem(Data):
    """A finding that bears on the figures of a stage or a target."""

    kind: Text
    """The finding in one word, such as ShortWarmup."""
    effect: Effect
    """Invalid: latbench was at fault. Failed: the server was. NotComparable: kept from rankings and baselines."""
    message: Text
    error_kind: Text | None = None
    """The most common error of the requests that this problem is about, such as Timeout."""

    @classmethod
    def of(cls, kind: ProblemKind, message: str, effect: Effect | None = None, error_kind: str | None = None) -> Self:
        """A problem of a known kind, with that kind's usual effect unless another is given."""
        return cls(kind=kind, effect=effect or kind.effect, message=message, error_kind=error_kind)

    @property
    def misleads(self) -> bool:
        return self.effect in ("Invalid", "NotComparable")


class ObjectiveOutcome(Data):
    metric: Metric
    percentile: float
    max_ms: Figure
    met: bool
    observed_ms: Figure | None = None
    """The percentile, with failed requests counted as the slowest. Absent where it falls on a failed request."""
    attainment: Figure | None = None
    """The share of samples within the limit, from 0 to 1."""
    samples: int
    enough_samples: bool
    """Whether there are enough samples to bound the percentile with 95% confidence."""


class Figures(Data):
    """What is reported for any set of requests."""

    name: Text
    requests: Requests
    objectives: list[ObjectiveOutcome] = []
    ttft_ms: Latency | None = None
    ttfo_ms: Latency | None = None
    tpot_ms: Latency | None = None
    itl_ms: Latency | None = None
    e2e_ms: Latency | None = None
    session_ms: Latency | None = None
    wait_ms: Latency | None = None
    sessions: int | None = None
    """The conversations that ended, failed ones included. Those that succeeded give sessionMs and waitMs."""
    prompt_tokens: Lengths | None = None
    output_tokens: Lengths | None = None
    inputs: Counts | None = None
    """For Embeddings and Rerank: the inputs or documents. promptTokens is then the sum over a request's inputs."""
    images: Counts | None = None
    """The synthetic images."""
    image_tokens: Lengths | None = None
    """What a request's images added to its prompt. They are part of promptTokens."""
    planned_cache_hit_rate: Figure | None = None
    """The share of prompt tokens that the workload repeats on purpose."""
    cache_hit_rate: Figure | None = None
    """The share of prompt tokens that replies report as cached."""

    def latency(self, metric: Metric) -> Latency | None:
        found: Latency | None = getattr(self, LATENCIES[metric].column)
        return found

    def is_repeat(self, metric: Metric) -> bool:
        """Whether the metric only repeats another here, as TTFO repeats TTFT for a model that does not reason."""
        return is_repeat(metric, self.latency)


class StageLoad(Data):
    rate: Figure | None = None
    ramp_to: Figure | None = None
    arrivals: Literal["Poisson", "Constant", "Gamma", "Replay"] | None = None
    concurrency: int | None = None


class Window(Data):
    """When the stage was measured. start, drained and after are Unix time in seconds."""

    start: float
    seconds: Figure
    warmup_seconds: Figure
    cooldown_seconds: Figure | None = None
    """How long unmeasured load went on after the window."""
    drained: float
    """When its last reply ended, or the next stage took over."""
    after: float
    """No other stage's load ran between this moment and the start."""


class ClientFigures(Data):
    """The load generator's own figures, which show whether it kept up."""

    workers: int
    offered_per_second: Figure | None = None
    """The rate at which requests were really sent."""
    send_lag_ms: Latency | None = None
    """How late requests left."""
    connect_ms: Latency | None = None
    """TCP and TLS set-up, over the requests that opened a connection."""
    round_trip_ms: Figure | None = None
    """The shortest TCP round trip to the target. Every latency includes one round trip."""
    worker_cpu: Figure | None = None
    """The busiest worker's share of one core."""
    worker_starved: Figure | None = None
    """The largest share of time that a worker was ready to run and had no core."""
    worker_throttled: Figure | None = None
    """The largest share of time that a worker's cgroup was held back by its CPU limit."""
    longest_stall_ms: Figure | None = None
    """The longest time for which a worker sent and read nothing."""
    merged_reads: int = 0
    """Reads that came late and returned several packets under one timestamp."""
    tokens_per_event: Figure | None = None
    timestamps: Literal["Kernel", "Process"] | None = None


class Moment(Data):
    """One slice of a stage's timeline."""

    at_seconds: Figure
    """The slice's middle, in seconds after the start of the window."""
    sent_per_second: Figure
    failed_per_second: Figure
    output_tokens_per_second: Figure
    in_flight: int
    ttft_p50_ms: Figure | None = None
    ttft_p95_ms: Figure | None = None
    e2e_p50_ms: Figure | None = None
    e2e_p95_ms: Figure | None = None
    replicas: int | None = None
    """Ready pods."""


class DiscardedAttempt(Data):
    """A measurement of a stage that was invalid, so that the stage was measured again."""

    start: float
    """Unix time in seconds."""
    problems: list[Problem]


class GiveUps(Data):
    """What the server did with the requests whose clients gave up, those of the warm-up and cool-down included."""

    requests: int
    unread_tokens: int
    """The tokens that they had asked for and not yet received."""
    wasted_tokens: int | None = None
    """How many of those the server generated all the same, by its own count."""
    freed: bool | None = None
    """Whether the server stopped working on them."""
    unknown: Text | None = None
    """Why that could not be told."""


class StageResult(Figures):
    valid: bool
    """False when latbench or its environment was at fault. The problems say how."""
    judged: bool = True
    """False where the stage has `judge: false`."""
    passed: bool = False
    problems: list[Problem] = []
    stopped_early: bool | None = None
    """True when latbench ended the stage before its planned end. The figures are of the requests that had ended."""
    sampling_error: Figure | None = None
    """How far median TPOT and throughput may be from those of an endless stage, as a share.

    Given where latbench chose the length of the stage and could not bring this under 3%.
    """
    discarded_attempts: list[DiscardedAttempt] | None = None
    load: StageLoad
    window: Window
    errors: list[Failure] = []
    requests_per_second: Figure | None = None
    """Requests that succeeded."""
    output_tokens_per_second: Figure | None = None
    inputs_per_second: Figure | None = None
    """For Embeddings and Rerank: the inputs or documents of the requests that succeeded."""
    input_tokens_per_second: Figure | None = None
    """For Embeddings and Rerank: their tokens, if the server counts them."""
    goodput_per_second: Figure | None = None
    """Requests that succeeded within the limit of every objective, except those on ITL and on sessions."""
    classes: list[Figures] | None = None
    """The figures of each class of a mix."""
    turns: list[Figures] | None = None
    """The figures of each turn of a conversation, or of ranges of turns where there are more than 50."""
    give_ups: GiveUps | None = None
    client: ClientFigures
    server: ServerFigures | None = None
    gpu: GpuFigures | None = None
    cost: Cost | None = None
    timeline: list[Moment] | None = None

    @property
    def parts(self) -> list[Figures]:
        return [*(self.classes or []), *(self.turns or [])]

    @property
    def observed_cache_hit_rate(self) -> float | None:
        """As the replies report it, or else as the server does, over all its clients."""
        if self.cache_hit_rate is None and self.server:
            return self.server.prefix_cache_hit_rate
        return self.cache_hit_rate

    def has_problem(self, *kinds: ProblemKind) -> bool:
        return any(problem.kind in kinds for problem in self.problems)

    def goals(self) -> Iterator[tuple[str | None, ObjectiveOutcome]]:
        """Every objective that the stage is held to, with the name of the class that it is for, if any."""
        for objective in self.objectives:
            yield None, objective
        for request_class in self.classes or []:
            for objective in request_class.objectives:
                yield request_class.name, objective

    @property
    def enough_samples(self) -> bool:
        return all(objective.enough_samples for _, objective in self.goals())
