"""The traffic that a comparison of targets plans for."""

from typing import Annotated

from pydantic import Field

from latbench.spec.base import Model


class Demand(Model):
    """The traffic to size and price each target for."""

    rate: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    """Requests per second, around the clock. Without it, targets are ranked by their cost at capacity."""
    headroom: Annotated[float, Field(ge=0, le=0.9)] = 0.2
    """The share of each replica's capacity that is kept free."""
