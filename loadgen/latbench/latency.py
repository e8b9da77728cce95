"""The latency metrics, and all that sets one apart from another.

To add a metric, add its key and its row here, its field to `result.stage.Figures`, and the code that times it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from latbench.reasons import ProblemKind

Metric = Literal["ttft", "ttfo", "tpot", "itl", "e2e", "session", "wait"]


@dataclass(frozen=True)
class LatencyMetric:
    key: Metric
    title: str
    definition: str
    other_names: tuple[str, ...]
    """What other tools call it, so that an error can suggest our name."""
    is_headline: bool = False
    """Whether summaries show it even when no objective names it."""
    includes_prefill: bool = False
    """Whether it runs from the start of the request. The others measure only the pace of decoding."""
    is_pooled: bool = False
    """Whether its samples are the gaps of all replies together. Then a request has no value and no record column."""
    is_per_session: bool = False
    """Whether a whole conversation has one value. It is in the record of the request that ended last."""
    needs_stream: bool = True
    exempts_one_token_replies: bool = False
    """Whether a reply of one token, which has no value, is left out of an objective instead of counting as slow."""
    unmeasured_by: tuple[ProblemKind, ...] = ()
    """The problems of a stream that leave successful replies without a value."""
    needs_answer: bool = False
    """Whether a reply that is all reasoning has no value."""
    repeats: Metric | None = None
    """The metric that it usually equals. See `is_repeat`."""

    @property
    def label(self) -> str:
        return self.key.upper()

    @property
    def column(self) -> str:
        """Its field in a stage's figures and, unless it is pooled, its column in the request records."""
        return f"{self.key}_ms"


_ROWS = (
    LatencyMetric(
        "ttft",
        title="Time to first token",
        definition="From the start of the request to its first token, be that text, reasoning or a tool call.",
        other_names=("time_to_first_token",),
        is_headline=True,
        includes_prefill=True,
    ),
    LatencyMetric(
        "ttfo",
        title="Time to the answer's first token",
        definition="From the start of the request to the first token of the answer, after any reasoning.",
        other_names=("time_to_first_output_token",),
        includes_prefill=True,
        needs_answer=True,
        repeats="ttft",
    ),
    LatencyMetric(
        "tpot",
        title="Time per output token",
        definition="The mean time that a reply took for each token after its first.",
        other_names=("time_per_output_token",),
        is_headline=True,
        exempts_one_token_replies=True,
        unmeasured_by=(
            ProblemKind.STREAM_BUFFERED,
            ProblemKind.USAGE_TOO_LOW,
            ProblemKind.UNSEEN_TOKENS,
            ProblemKind.TOOL_CALL_HELD_BACK,
            ProblemKind.ONE_PIECE,
        ),
    ),
    LatencyMetric(
        "itl",
        title="Gap between tokens",
        definition="Every gap between two token events, pooled over all replies.",
        other_names=("inter_token_latency", "inter_chunk_latency", "tbt", "time_between_tokens"),
        is_pooled=True,
        unmeasured_by=(ProblemKind.STREAM_BUFFERED, ProblemKind.ONE_PIECE),
    ),
    LatencyMetric(
        "e2e",
        title="Time to last token",
        definition="From the start of the request to its last token.",
        other_names=("e2el", "latency", "request_latency", "end_to_end", "e2e_latency", "ttlt"),
        is_headline=True,
        includes_prefill=True,
        needs_stream=False,
    ),
    LatencyMetric(
        "session",
        title="Total time of a session",
        definition="From the start of a conversation's first request to the end of its last reply, pauses included.",
        other_names=("session_time", "session_latency", "session_duration"),
        includes_prefill=True,
        is_per_session=True,
        needs_stream=False,
    ),
    LatencyMetric(
        "wait",
        title="A session's wait for the model",
        definition="The part of a conversation's time in which at least one of its requests was in flight.",
        other_names=("model_wait", "model_time"),
        includes_prefill=True,
        is_per_session=True,
        needs_stream=False,
    ),
)
LATENCIES: dict[Metric, LatencyMetric] = {row.key: row for row in _ROWS}
METRICS: tuple[Metric, ...] = tuple(LATENCIES)
HEADLINE_METRICS: tuple[Metric, ...] = tuple(row.key for row in _ROWS if row.is_headline)
PER_REQUEST_METRICS: tuple[Metric, ...] = tuple(row.key for row in _ROWS if not row.is_pooled)
SESSION_METRICS: tuple[Metric, ...] = tuple(row.key for row in _ROWS if row.is_per_session)


def is_repeat(metric: Metric, latency_of: Callable[[Metric], object]) -> bool:
    """Whether the metric says nothing of its own, as TTFO equals TTFT for a model that does not reason.

    A repeat is not shown unless an objective names it, and is not stored in a history. Where a comparison needs
    it, the metric that it repeats stands in. `Figures.is_repeat` applies this to a stage or a class.
    """
    original = LATENCIES[metric].repeats
    return original is not None and latency_of(metric) == latency_of(original)
