"""What serving costs, and how targets rank. Costs are in the currency of the manifest's prices."""

from typing import Literal

from latbench.result.base import Data, Figure, Text

Basis = Literal["MonthlyCost", "CostAtCapacity", "Capacity"]


class Cost(Data):
    per_million_output_tokens: Figure | None = None
    """The whole cost, prompts included, divided by the tokens generated."""
    per_million_input_tokens: Figure | None = None
    """For Embeddings and Rerank: the whole cost, divided by the tokens read."""
    per_thousand_requests: Figure | None = None

    @property
    def per_million_tokens(self) -> float | None:
        """Of the one kind that the workload is priced by."""
        return (
            self.per_million_output_tokens if self.per_million_input_tokens is None else self.per_million_input_tokens
        )


class Standing(Data):
    """One target's place in a comparison."""

    name: Text
    rank: int | None = None
    """1 is best. Targets that the measurements cannot tell apart share a rank."""
    unranked: Text | None = None
    """Why it has no rank."""
    explanation: Text | None = None
    """Why it is behind the best target or ties with it, or what it failed on."""
    stage: Text | None = None
    """The stage that its figures come from."""
    capacity_per_second: Figure | None = None
    """Requests per second within the objectives, over all the replicas measured."""
    capacity_low: Figure | None = None
    capacity_high: Figure | None = None
    """The range of a capacity that was searched for or predicted. It has no upper end if no limit was found."""
    binding: Text | None = None
    """What fails at a higher load."""
    lower_bound: bool | None = None
    """True when its limit was not found: it may serve more, and so cost less."""
    cost: Cost | None = None
    """The cost when the target runs at its capacity."""
    replicas: int | None = None
    """How many replicas the expected rate needs, with headroom."""
    monthly_cost: Figure | None = None
    """The cost of 730 hours at the expected rate."""
    cost_low: Figure | None = None
    cost_high: Figure | None = None
    """The range of the cost that it is ranked by, a month's or that of 1,000 requests, over its capacity's range."""
    break_even_per_second: Figure | None = None
    """The rate from which it first costs less than the cheapest hosted API. Absent if it never does."""

    @property
    def is_open_ended(self) -> bool:
        """Whether its capacity has no known upper end."""
        return bool(self.lower_bound and self.capacity_high is None)

    @property
    def may_need_fewer_replicas(self) -> bool:
        return bool(self.is_open_ended and self.replicas and self.replicas > 1)


class Cheapest(Data):
    """The target that costs least between two rates. Replicas are counted whole, and keep their headroom."""

    from_per_second: Figure
    to_per_second: Figure
    target: Text


class Comparison(Data):
    """The ranking of a benchmark's targets."""

    recommendation: Text
    winner: Text | None = None
    """Absent in a tie, where no target qualifies, and where one that might have won was not measured."""
    tied: list[Text] | None = None
    undecided: list[Text] | None = None
    """The targets that might be the best, but could not be measured or compared. With any, there is no winner."""
    basis: Basis
    """What is ranked: the cost of the expected rate, the cost per request at capacity or, with no prices, capacity."""
    currency: Text | None = None
    """Of all costs, from the spec."""
    simulated: bool = False
    predicted_for: Text | None = None
    """Only from `latbench plan`: the objectives and lengths for which the capacities were predicted, not measured."""
    rate: Figure | None = None
    """The expected rate, from `demand.rate`."""
    headroom: Figure
    ranking: list[Standing]
    """Best first, and then the unranked."""
    cheapest_by_rate: list[Cheapest] | None = None
    """A range that is narrower than the error of the capacities is counted to its neighbour."""
    differences: list[Text] = []
    """How the ranked targets differ other than by GPU."""
    notes: list[Text] = []
