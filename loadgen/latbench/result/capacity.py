"""What a capacity search found."""

from typing import Annotated, Literal

from pydantic import Field

from latbench.latency import Metric
from latbench.result.base import Data, Figure, Text

Limit = Literal["Server", "Cap", "Client", "Budget", "LowestLoad", "Interrupted"]


NonNegative = Annotated[Figure, Field(ge=0)]
TokenTable = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class Curve(Data):
    """Milliseconds at each count. It is straight between its points, and goes on at its last slope."""

    counts: Annotated[list[int], Field(min_length=2)]
    ms: Annotated[list[NonNegative], Field(min_length=2)]


class StepTime(Data):
    """The time of an engine's step is the sum of these terms."""

    by_tokens: Curve
    """By the step's decoding sequences plus its prompt tokens."""
    by_sequences: Curve
    """By its decoding sequences."""
    prefill_ms: NonNegative
    """If it has any prompt token."""
    context_token_ms: NonNegative
    """For each token of the decoding sequences' contexts."""
    attention_pair_ms: NonNegative
    """For each pair of a prompt token and a token before it."""
    median_error: Figure
    """Of the fit, as a share of a step's time."""


class ServerModel(Data):
    """A server as its token times show it. The limits are those of one replica."""

    step_time: StepTime
    max_step_tokens: Annotated[int, Field(ge=1, le=1 << 22)]
    max_sequences: Annotated[int, Field(ge=1)] | None = None
    """The batch limit. Absent if no probe reached it."""
    kv_tokens: Annotated[int, Field(ge=1)] | None = None
    """The KV cache, less what shared prefixes take. Absent if no probe filled it and no metric states it."""
    kv_headroom: Annotated[Figure, Field(ge=0, lt=1)] = 0
    """The share of the KV cache that the engine keeps free when it admits a request."""
    schedules_ahead: bool = False
    """Whether a batch is chosen while the step before it runs, as with vLLM's asynchronous scheduling."""
    front_end_ms: NonNegative
    """The most that the front end can spend on each request, one at a time."""
    delay_ms: NonNegative
    """What each request waits besides, such as for the network."""
    replicas: Annotated[int, Field(ge=1, le=64)]
    routing: Literal["Even", "Random"]
    """How requests are spread over the replicas."""
    steps_per_token: list[NonNegative] | None = None
    """Evenly spaced percentiles over the replies. Absent where each step gives one token, as without speculation."""
    slowdown: Annotated[Figure, Field(gt=0)] = 1
    """Multiplies all of the model's times, so that its replays of the probes match what was measured."""


class ClassLengths(Data):
    """The lengths of one class of requests. Each value of a list is equally likely."""

    weight: Annotated[Figure, Field(gt=0)]
    prompt_tokens: TokenTable
    cached_tokens: TokenTable
    output_tokens: TokenTable


class Coverage(Data):
    """The most that the probes reached."""

    rate: Figure
    sequences: int
    """In one step of one replica."""
    kv_tokens: int
    """In use on one replica, without shared prefixes."""


class PredictedPoint(Data):
    """The model's figure at one rate."""

    rate: Figure
    predicted_ms: Figure
    stage: Text | None = None
    """For a probe: its stage. The prediction is then for that probe's own arrivals."""
    measured_ms: Figure | None = None


class ModelledObjective(Data):
    """One objective, as the model predicts it."""

    name: Text
    metric: Metric
    percentile: float
    max_ms: Figure
    class_index: int | None = None
    """Which class of the mix it is for."""
    correction: Figure
    """The measured figure over the model's, in the probes near the capacity."""
    probes: list[PredictedPoint]
    """Predicted against measured, before the correction."""
    curve: list[PredictedPoint]
    """The figure of a long run at each rate, with the correction."""


class FittedModel(Data):
    """What a search learnt about its server."""

    server: ServerModel
    classes: Annotated[list[ClassLengths], Field(min_length=1)]
    covered: Coverage
    objectives: list[ModelledObjective]
    predicted_rate: Figure
    """The model's capacity. The search's own is that of the nearest probe that passed."""
    request_error: Figure
    """The median error of a replayed request's E2E latency, as a share."""


class Capacity(Data):
    """The highest load that passed. Both rate and concurrency are absent when no capacity was established."""

    rate: Figure | None = None
    concurrency: int | None = None
    stage: Text | None = None
    """The stage that passed at this load, and holds its latency, throughput and cost."""
    first_failing: Figure | None = None
    """The lowest rate or concurrency that failed."""
    binding: Text | None = None
    """What failed there: an objective such as `p95 TTFT within 300ms`, `error rate` or `growing queue`."""
    limited_by: Limit
    """Server: found within the tolerance. Cap, Client, Budget: the server may take more. LowestLoad: nothing passed.

    Interrupted: the search was cancelled or met a fault, so this is a lower bound, and is never ranked or gated.
    """
    tolerance: Figure | None = None
    """How far the true capacity may be from this one, as a share of it. Absent from a lower bound that is sure."""
    message: Text
    probes: int
    load_seconds: Figure
    """How long the probes kept the server busy, warm-up and drain included."""
    method: Literal["Model", "Measurement"] | None = None
    """Model: a fitted model chose the probes, and they confirmed it. Measurement: by probes alone, as in 0.1.0."""
    why_no_model: Text | None = None
    """Why a search by rate went on by measurement alone."""
    model: FittedModel | None = None
