"""The messages that the coordinator sends to its workers. They hold no secret, and do not grow with a run's length."""

import math
from typing import Any

from msgspec import Struct

from latbench.datasets.rows import Row
from latbench.datasets.steps import Recording
from latbench.protocol.config import ClientConfig

QUANTILE_COUNT = 4096
Quantiles = list[int]
"""A distribution as its QUANTILE_COUNT evenly spaced quantiles, or a fixed value as a list of one."""


class Calibration(Struct):
    """What preflight learnt about one model's requests."""

    fields: dict[str, Any] = {}
    """The optional fields that the server takes."""
    limit_field: str = "max_tokens"
    overhead_tokens: float = 0
    """What the chat template and any tool definitions add to a prompt."""
    tokens_per_word: float = 1


class ImagePlan(Struct):
    """The synthetic images of one class of requests."""

    counts: Quantiles
    widths: Quantiles
    heights: Quantiles | None
    """None makes each image square."""
    distinct: int | None = None


class RequestTemplate(Struct):
    """How the requests of one class are made."""

    name: str
    body: dict[str, Any]
    calibration: Calibration
    prompt_tokens: Quantiles | None
    """None takes the prompt from a dataset row."""
    output_tokens: Quantiles | None
    """None takes a dataset row's own, if it has one."""
    prefix_tokens: int = 0
    prefix_groups: int = 1
    turns: int = 1
    """The most turns that a conversation has."""
    mean_turns: float = 1
    long_turns: int = 1
    """The turns of a long conversation: their 95th percentile."""
    turn_counts: Quantiles = []
    """Empty where requests are not conversations."""
    turn_tokens: Quantiles = []
    think_s: float = 0
    """The mean of think_ms."""
    think_ms: Quantiles = []
    compact_at_tokens: int = 0
    compact_to_tokens: int = 0
    is_recorded: bool = False
    """Whether the lengths and pauses are those of the worker's recording."""
    session_header: str = ""
    keeps_cookies: bool = False
    give_up_share: float = 0
    give_up_ms: Quantiles = []
    stored_history: bool = False
    """Whether a later turn names the response before it, and leaves out what the server has stored."""
    batch_sizes: Quantiles = []
    """Set for Embeddings and Rerank alone. prompt_tokens is then the length of one input."""
    query_tokens: int = 0
    images: ImagePlan | None = None


class TraceColumns(Struct):
    """A trace's columns as the bytes of arrays: float64 for at_s, and int32 for the rest. `Trace` defines them."""

    at_s: bytes
    prompt_tokens: bytes
    output_tokens: bytes
    reusable_tokens: bytes = b""
    """How much of each prompt repeats blocks of an earlier row."""
    blocks: bytes = b""
    block_offsets: bytes = b""
    block_tokens: int = 0


class Period(Struct):
    """A warm-up, a stage or a cool-down. Times count from the start of its stage group."""

    templates: list[RequestTemplate]
    class_table: Quantiles
    """The distribution from which each request draws its index into `templates`."""
    seed: int
    """Fixes arrivals and lengths, which are alike for all targets and runs."""
    salt: int
    """Makes the text unlike that of any other period or run."""
    start_s: float
    end_s: float = math.inf
    count: int | None = None
    """Requests, or conversations, to start."""
    rate: float = 0
    end_rate: float = 0
    gamma_shape: float = 1
    """The Gamma shape of the gaps: 1 is Poisson and infinity is constant."""
    concurrency: int = 0
    trace_columns: TraceColumns | None = None
    finish_conversations: bool = False
    """Whether later turns are still sent after the period has ended."""
    provisional: bool = False
    """Whether end_s is only the earliest end. The coordinator sets the real one while the stage group runs."""
    block_s: float = 0
    """If set, the schedule has no end, and is drawn in blocks. The first is this long."""
    block_count: int = 0
    """How many requests the first block has."""
    doubling: bool = False
    """Whether each block is as long as all before it, which keeps slow swings in the rate. Otherwise all are alike."""
    first_row: int = 0
    """Where a replay's warm-up or cool-down starts in the stage's trace. Each block repeats the same rows."""


class StageGroup(Struct, tag=True):
    """Periods that run without a break, starting on a drained server."""

    periods: list[Period]
    timeout_s: float
    queue_timeout_s: float
    """A request that has waited this much longer for a token than the quickest of its class is stuck in a queue."""
    prefix_salt: int
    """Makes the shared prefixes unlike those of any other stage group."""
    keep_ids: bool = False
    cooldown: Period | None = None
    """Unmeasured load from the end of the last stage until a Stop. Its records have the number len(periods)."""
    whole_conversations: bool = False
    """Whether each turn belongs to the period in which its conversation began, and not the one in which it is due."""
    timing_tolerance: tuple[int, float] = (1_000_000, 0.01)
    """The timing error that is accepted: in nanoseconds, or as a share of what is timed if that is more."""
    keep_token_times: bool = False
    """Whether workers report the time of every token, from which a search fits its model."""

    @property
    def period_count(self) -> int:
        """The number of periods, counting the cool-down."""
        return len(self.periods) + (self.cooldown is not None)

    @property
    def ends_s(self) -> list[float]:
        """Each period's end. It is infinite while that of the period, or of an earlier one, is provisional."""
        ends_s, known = [], True
        for period in self.periods:
            known = known and not period.provisional
            ends_s.append(period.end_s if known else math.inf)
        return ends_s


class WorkerConfig(Struct, tag=True):
    """What stays the same for a whole run."""

    worker: int
    workers: int
    rows: list[Row]
    verbatim: bool
    """Whether rows are sent unchanged, without the unique words that keep them out of the prefix cache."""
    recording: Recording | None = None


class CheckConnectivity(Struct, tag=True):
    """Connect to the target, and report a Batch that holds the error if that fails."""

    client_config: ClientConfig
    pod_urls: list[str]
    """The URLs of the pods behind the target's URL."""


class UpdateTarget(Struct, tag=True):
    """Send further requests to these addresses."""

    client_config: ClientConfig


class Start(Struct, tag=True):
    """Start the prepared stage group. Each worker counts from this message, so their clocks need not agree."""


class Retime(Struct, tag=True):
    """A provisional end has been decided."""

    ends_s: list[float]


class Stop(Struct, tag=True):
    """Send no more. Requests in flight are drained, or cut off."""

    cut: bool = False


Command = WorkerConfig | CheckConnectivity | UpdateTarget | StageGroup | Start | Retime | Stop
