"""The spec of the workload: what the requests contain."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from latbench.spec.base import (
    Duration,
    FreeForm,
    KeyRef,
    Model,
    Name,
    ObjectName,
    Rule,
    at_most_one,
    exactly_one,
    unique_names,
)
from latbench.spec.objective import Objectives
from latbench.spec.pauses import PARAMETERS_RULE, GiveUp, Pause

MAX_TOKENS = 2_000_000
MAX_TURNS = 1000
RESERVED_HEADERS = {"content-length", "transfer-encoding", "accept-encoding", "connection", "upgrade"}
_NOT_SESSION_HEADERS = RESERVED_HEADERS | {"host", "content-type", "authorization", "x-api-key", "cookie"}
DEFAULT_PROMPT_TOKENS = 800
POOLING_APIS = ("Embeddings", "Rerank")
"""The APIs that answer a batch of inputs with a vector or a score for each, and generate no tokens."""
DEFAULT_INPUT_TOKENS = 128  # many pooling models take no more than 256 or 512
DEFAULT_QUERY_TOKENS = 16
MAX_BATCH_SIZE = 2048
MAX_IMAGES = 32
MIN_IMAGE_SIDE, DEFAULT_IMAGE_SIDE, MAX_IMAGE_SIDE = 64, 1024, 4096
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS, strict=True)]
BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE, strict=True)]
ImageCount = Annotated[int, Field(ge=0, le=MAX_IMAGES, strict=True)]
ImageSide = Annotated[int, Field(ge=MIN_IMAGE_SIDE, le=MAX_IMAGE_SIDE, strict=True)]
Weight = Annotated[float, Field(gt=0, le=1e9)]
ModelName = Annotated[str, Field(min_length=1, max_length=256)]
TimeUnit = Literal["Seconds", "Milliseconds", "Microseconds", "Nanoseconds"]
# The request fields that extraBody may not set, each with what to do instead.
_RESERVED_FIELDS = {
    "model": "set the target's model",
    "messages": "use workload.dataset",
    "prompt": "use workload.dataset",
    "stream": "set workload.stream",
    "max_tokens": "set outputTokens",
    "max_completion_tokens": "set outputTokens",
    "n": "several choices in one reply have no single token timing",
}


def _refuse_reserved_fields(body: FreeForm) -> FreeForm:
    for field in body.keys() & _RESERVED_FIELDS.keys():
        raise ValueError(f"remove {field}: {_RESERVED_FIELDS[field]}")
    return body


ExtraBody = Annotated[FreeForm, AfterValidator(_refuse_reserved_fields)]


class WeightedValue(Model):
    """One length and its share."""

    value: Tokens
    """The length, or other number."""
    weight: Weight = 1
    """Its share, relative to the other weights."""


class Distribution(Model):
    """A distribution of whole numbers, such as lengths in tokens."""

    # A length is a number or a mapping, so the CRD gives it no type, and these rules hold in Python only.
    rules = (
        PARAMETERS_RULE,
        Rule("min must not exceed max", cel="true", holds=lambda lengths: lengths.min <= (lengths.max or MAX_TOKENS)),
    )
    distribution: Literal["Uniform", "Normal", "LogNormal", "Weighted"]
    """The kind of distribution."""
    mean: Annotated[float, Field(ge=1, le=MAX_TOKENS)] | None = None
    """The mean length, for Normal and LogNormal."""
    stddev: Annotated[float, Field(ge=0, le=MAX_TOKENS)] | None = None
    """The standard deviation of the length, for Normal and LogNormal."""
    min: Tokens = 1
    """The shortest length. Shorter draws are raised to it."""
    max: Tokens | None = None
    """The longest length. Longer draws are lowered to it."""
    values: Annotated[list[WeightedValue], Field(min_length=1, max_length=256)] | None = None
    """The lengths, for Weighted."""


def _length_form(value: Any) -> str:
    return "<distribution>" if isinstance(value, dict | Distribution) else "<number>"


Length = Annotated[
    Annotated[Tokens, Tag("<number>")] | Annotated[Distribution, Tag("<distribution>")], Discriminator(_length_form)
]


def _at_most(limit: int) -> AfterValidator:
    def check(given: Distribution) -> Distribution:
        if max(given.min, given.mean or 0, given.max or 0, *(each.value for each in given.values or [])) > limit:
            raise ValueError(f"the limit is {limit:,}; lower the distribution's values")
        return given

    return AfterValidator(check)


BatchSizes = Annotated[
    Annotated[BatchSize, Tag("<number>")] | Annotated[Distribution, _at_most(MAX_BATCH_SIZE), Tag("<distribution>")],
    Discriminator(_length_form),
]
ImageCounts = Annotated[
    Annotated[ImageCount, Tag("<number>")] | Annotated[Distribution, _at_most(MAX_IMAGES), Tag("<distribution>")],
    Discriminator(_length_form),
]
ImageSides = Annotated[
    Annotated[ImageSide, Tag("<number>")] | Annotated[Distribution, _at_most(MAX_IMAGE_SIDE), Tag("<distribution>")],
    Discriminator(_length_form),
]


class Images(Model):
    """Synthetic JPEG images that follow the text of a prompt. Their tokens come on top of promptTokens."""

    count: ImageCounts | None = None
    """Images in each request, from 0 to 32: a number or a distribution. Default: 1."""
    width: ImageSides | None = None
    """The width in pixels, from 64 to 4096: a number or a distribution. Default: the height, or else 1024."""
    height: ImageSides | None = None
    """The height in pixels, likewise. Default: the image's width."""
    distinct: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """How many different images a stage draws from, so that a cache can serve them. Default: every image is new."""


class SharedPrefix(Model):
    """A prefix that prompts share, so that the server's prefix cache can serve it."""

    tokens: Tokens
    """The length of the prefix. It is part of promptTokens."""
    groups: Annotated[int, Field(ge=1, le=100_000)] = 1
    """How many different prefixes there are. Each request gets one at random."""


class Compaction(Model):
    """Cuts a growing context back, as agents do: the first prompt stays, and a summary replaces the turns since."""

    rules = (
        Rule(
            "toTokens must be less than atTokens",
            "self.toTokens < self.atTokens",
            lambda cut: cut.to_tokens < cut.at_tokens,
        ),
    )
    at_tokens: Tokens
    """The prompt length past which the context is cut back."""
    to_tokens: Tokens
    """The prompt length after the cut. It includes the first prompt and the new turn."""


def _refuse_reserved_header(name: str) -> str:
    if name.lower() in _NOT_SESSION_HEADERS:
        raise ValueError(f"the header {name} has another use; name the one that your router reads")
    return name


SessionHeader = Annotated[
    str, Field(max_length=128, pattern="^[-A-Za-z0-9_.]+$"), AfterValidator(_refuse_reserved_header)
]
TurnCounts = Annotated[
    Annotated[int, Field(ge=1, le=MAX_TURNS), Tag("<number>")]
    | Annotated[Distribution, _at_most(MAX_TURNS), Tag("<distribution>")],
    Discriminator(_length_form),
]


class Conversation(Model):
    """Several requests in turn, each containing the earlier replies. A stage's load then counts conversations."""

    turns: TurnCounts | None = None
    """Requests per conversation, up to 1,000: a number or a distribution. Required, except with recorded sessions.

    With a dataset or recorded sessions, it is an upper limit.
    """
    think_time: Pause = Duration("0s")
    """The pause between a reply and the next turn, as for a tool to run: a time or a distribution."""
    turn_tokens: Length = 50
    """New prompt tokens in each turn after the first."""
    compaction: Compaction | None = None
    """Cuts the context back at a limit. Default: it grows with every turn."""
    session_header: SessionHeader | None = None
    """A header that carries the conversation's own id in each of its requests, for a router, such as x-session-id."""
    cookies: bool = True
    """Whether the cookies that replies set are sent back in the same conversation's later requests."""
    previous_response_id: bool | None = None
    """For the Responses API: whether the server stores the history, so that a turn sends only what is new.

    Default: each turn sends the whole history.
    """

    @property
    def usual_turns(self) -> int:
        """The mean, or a little more."""
        turns = self.turns or 1
        if isinstance(turns, int):
            return turns
        if values := turns.values:
            return round(sum(each.value * each.weight for each in values) / sum(each.weight for each in values))
        most = turns.max or MAX_TURNS
        if turns.mean is None:
            return round((turns.min + most) / 2)
        # Raising low draws to min adds at most this share of the standard deviation.
        return round(min(max(turns.mean, turns.min) + 0.4 * (turns.stddev or 0), most))


class ClaimedFile(Model):
    """A file on a PersistentVolumeClaim in the benchmark's namespace."""

    claim_name: ObjectName
    """The claim's name."""
    path: Annotated[str, Field(min_length=1, max_length=1024)]
    """The path within the volume."""


class File(Model):
    """A text or Parquet file, plain or gzipped, whose format is recognised by its content."""

    rules = (exactly_one("path", "config_map", "persistent_volume_claim", "url"),)
    path: Annotated[str, Field(min_length=1, max_length=4096)] | None = None
    """A local file, relative to the manifest. For `latbench run` only."""
    config_map: KeyRef | None = None
    """A key of a ConfigMap. In a cluster only."""
    persistent_volume_claim: ClaimedFile | None = None
    """A file on a volume. In a cluster only."""
    url: Annotated[str, Field(max_length=2048, pattern="^(https?|s3|gs|gcs)://[!-~]+$")] | None = None
    """An http, https, s3 or gs URL."""

    def location(self, folder: Path) -> str | None:
        """The URL, or the path as seen from the manifest's folder. None for a file in a cluster."""
        if self.path:
            return str(folder / Path(self.path).expanduser())
        return self.url


class Dataset(File):
    """Prompts from a file: plain text, or CSV, JSON, JSONL or Parquet with prompts, messages or turns."""

    verbatim: bool = False
    """Whether prompts are sent unchanged.

    Otherwise each gets six unique words in front, so that a row that is used again misses the prefix cache.
    """


class TraceFile(File):
    """Recorded arrivals and lengths, as CSV, JSON, JSONL or Parquet."""

    time_unit: TimeUnit | None = None
    """The unit of numeric times. Default: that of the trace's format. It must be set where the unit is unclear."""


class SessionFile(File):
    """Recorded sessions, as Weka's or Mooncake's traces, OpenTelemetry spans or AIPerf's dag_jsonl."""

    max_pause: Duration = Duration("1m")
    """The longest pause between a reply and the next request. Longer ones, as when a person was away, are cut to it."""


class Shape(Model):
    """What some of the requests contain. A field that is unset is inherited from the workload."""

    prompt_tokens: Length | None = None
    """Prompt length as the server counts it, chat template included: a number or a distribution. Default: 800.

    For Embeddings it is the length of each input, and for Rerank that of the query with one document. Default: 128.
    """
    output_tokens: Length | None = None
    """Reply length: a number or a distribution. Default: a dataset row's own, or else 100."""
    shared_prefix: SharedPrefix | None = None
    """A prefix that prompts share. Default: none, so prompts differ from their first token on."""
    conversation: Conversation | None = None
    """Makes each request the first turn of a conversation."""
    give_up: GiveUp | None = None
    """Clients that disconnect before their reply is complete. Default: none."""
    batch_size: BatchSizes | None = None
    """For Embeddings and Rerank, the inputs or documents in each request: a number or a distribution. Default: 1."""
    query_tokens: Tokens | None = None
    """For Rerank, the length of the query. It is part of promptTokens. Default: 16."""
    images: Images | None = None
    """Images in each request, or in the first turn of a conversation. Default: none."""
    extra_body: ExtraBody | None = None
    """Fields added to each request, such as temperature, tools or response_format. A null removes a field."""


class RequestClass(Shape):
    """One kind of request in a mix, with results of its own."""

    name: Name
    """The class's name in results."""
    weight: Weight = 1
    """Its share of requests, relative to the other weights."""
    model: ModelName | None = None
    """The model or LoRA adapter to ask for. Default: the target's."""
    objectives: Objectives | None = None
    """Objectives for this class alone, in addition to the benchmark's."""


class Workload(Shape):
    """What the requests contain."""

    rules = (at_most_one("dataset", "prompt_tokens"), at_most_one("dataset", "shared_prefix"), unique_names("mix"))
    api: Literal["Chat", "Completions", "Responses", "Messages", "Embeddings", "Rerank"] = "Chat"
    """The endpoint under /v1: chat/completions, completions, responses, messages, embeddings or rerank."""
    stream: bool = True
    """Whether replies are streamed. Without streaming only E2E latency can be measured.

    Embeddings and Rerank never stream.
    """
    dataset: Dataset | None = None
    """Prompts from a file, in place of synthetic ones. A class or stage that sets promptTokens stays synthetic."""
    sessions: SessionFile | None = None
    """Recorded sessions, whose lengths, pauses and parallel requests are replayed. A stage's load counts sessions."""
    mix: Annotated[list[RequestClass], Field(min_length=1, max_length=8)] | None = None
    """Several classes of request, which are sent mixed and reported one by one."""

    @property
    def is_pooling(self) -> bool:
        return self.api in POOLING_APIS

    @property
    def is_streamed(self) -> bool:
        return self.stream and not self.is_pooling

    def request_classes(self, stage_overrides: Shape | None) -> list[RequestClass]:
        """Each class with its inherited fields filled in. A stage overrides a class, and a class the workload.

        `prompt_tokens` stays unset only where a dataset gives the prompt.
        """
        resolved = []
        default_tokens = DEFAULT_INPUT_TOKENS if self.is_pooling else DEFAULT_PROMPT_TOKENS
        for request_class in self.mix or [RequestClass(name="all")]:
            fields: dict[str, Any] = {} if self.dataset else {"prompt_tokens": default_tokens}
            images: dict[str, Any] = {}
            extra_body: FreeForm = {}
            for layer in (self, request_class, stage_overrides or Shape()):
                fields |= {name: getattr(layer, name) for name in Shape.model_fields if getattr(layer, name)}
                extra_body |= layer.extra_body or {}
                if layer.images:
                    images |= {name: value for name, value in layer.images if value is not None}
                    fields["images"] = layer.images.model_copy(update=images)
            resolved.append(request_class.model_copy(update=fields | {"extra_body": extra_body}))
        return resolved
