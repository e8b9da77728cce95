"""A running stage's figures so far. They are for watching: nothing checks, judges or keeps them."""

from latbench.result.base import Data, ShownFigure

MAX_LIVE_AGE_S = 30
"""Figures that a coordinator has not renewed for this long are no longer shown."""


class Percentiles(Data):
    """Milliseconds over the requests that have succeeded."""

    p50: ShownFigure
    p95: ShownFigure
    p99: ShownFigure


class LiveRequests(Data):
    """The stage's requests that have ended."""

    succeeded: int
    failed: int


class LiveFigures(Data):
    """Provisional figures of the running stage, from the requests that have ended. The result may differ."""

    requests: LiveRequests
    """How many of the stage's requests have succeeded, and how many have failed."""
    requests_per_second: ShownFigure | None = None
    """Requests that succeeded, since the stage's window began."""
    output_tokens_per_second: ShownFigure | None = None
    """Their generated tokens."""
    inputs_per_second: ShownFigure | None = None
    """For Embeddings and Rerank: their inputs or documents."""
    ttft_ms: Percentiles | None = None
    """Time to first token."""
    tpot_ms: Percentiles | None = None
    """Time per output token."""
    e2e_ms: Percentiles | None = None
    """Time to last token."""
