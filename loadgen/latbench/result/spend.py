"""What a run itself used."""

from latbench.result.base import Data, Figure


class Spend(Data):
    """The GPU time and money that measuring took."""

    gpus: int | None = None
    """The target's GPUs, over all replicas."""
    since: float | None = None
    """The Unix time from which they count: when a managed server got a node, or else when the load began."""
    gpu_hours: Figure | None = None
    """GPUs times hours. Absent where the number of GPUs is not known."""
    cost: Figure | None = None
    """The GPU hours, and all requests and tokens, at the target's price. Absent without a price."""

    @property
    def held_s(self) -> float:
        """How long the GPUs counted."""
        return 3600 * self.gpu_hours / self.gpus if self.gpus and self.gpu_hours else 0
