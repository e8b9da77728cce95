"""What a capacity search found."""

from typing import Literal

from latbench.result.base import Data, Figure, Text

Limit = Literal["Server", "Cap", "Client", "Budget", "LowestLoad", "Interrupted"]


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
