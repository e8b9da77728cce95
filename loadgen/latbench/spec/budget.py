"""The limit on what a run may use."""

from typing import Annotated

from pydantic import Field

from latbench.spec.base import Model, Rule


class Budget(Model):
    """The most that one run may use. The targets share it, and each stops with what it has when its share is used."""

    rules = (
        Rule(
            "set gpuHours or cost",
            "has(self.gpuHours) || has(self.cost)",
            lambda budget: bool(budget.gpu_hours or budget.cost),
        ),
    )
    gpu_hours: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """GPUs times hours, over all targets. A managed server counts from when it gets a node."""
    cost: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Money, over all targets. Each target needs a price."""
