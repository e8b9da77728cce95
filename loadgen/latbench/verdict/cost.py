"""Computes costs from prices and measured throughput."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from latbench.plan.request_classes import has_conversations
from latbench.reasons import ProblemKind
from latbench.result.cost import Cheapest, Cost
from latbench.result.run import Setup, TargetResult
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Price

MONTH_S = 730 * 3600
MAX_RANGES = 12
MAX_STEPS = 1000


def stage_cost(stage: StageResult, price: Price | None, setup: Setup) -> Cost | None:
    return _cost_at(stage.requests_per_second, stage.output_tokens_per_second, stage, price, setup)


def searched_rate(spec: BenchmarkSpec, target: TargetResult, stage: StageResult) -> float | None:
    """The rate that a search established with this stage. Unlike the stage's throughput, it has no random error."""
    if not target.capacity or target.capacity.stage != stage.name:
        return None
    # Where the workload has conversations, a search's rate counts those. It also counts the clients that gave up.
    return None if has_conversations(spec) or stage.give_ups else target.capacity.rate


def unknown_gpu_count(target: TargetResult) -> str | None:
    """Why the target has no cost, where its pods were seen and did not show their GPUs. A simulator has none."""
    messages = (problem.message for problem in target.problems if problem.kind == ProblemKind.GPU_COUNT_UNKNOWN)
    return None if target.setup.simulated else next(messages, None)


def cost_in(spec: BenchmarkSpec, target: TargetResult, stage: StageResult, price: Price | None) -> Cost | None:
    """The stage's one cost, wherever it is shown. The stage at a search's capacity is priced at that capacity."""
    if unknown_gpu_count(target):
        return None
    if rate := searched_rate(spec, target, stage):
        tokens_per_s = rate * stage.output_tokens.mean if stage.output_tokens else None
        return _cost_at(rate, tokens_per_s, stage, price, target.setup)
    return stage_cost(stage, price, target.setup)


def _cost_at(
    requests_per_s: float | None, tokens_per_s: float | None, stage: StageResult, price: Price | None, setup: Setup
) -> Cost | None:
    if not price or not requests_per_s:
        return None
    per_request = request_price(stage, price)
    if per_request is None:
        return None
    rent = rent_per_s(stage, price, setup)
    per_token = None
    if tokens_per_s and stage.output_tokens and stage.output_tokens.mean:
        per_token = rent / tokens_per_s + per_request / stage.output_tokens.mean
    cost_per_request = rent / requests_per_s + per_request
    input_tokens = stage.prompt_tokens.mean if stage.inputs and stage.prompt_tokens else None
    return Cost(
        per_million_input_tokens=1e6 * cost_per_request / input_tokens if input_tokens else None,
        per_million_output_tokens=None if per_token is None else 1e6 * per_token,
        per_thousand_requests=1000 * cost_per_request,
    )


def request_price(stage: StageResult, price: Price) -> float | None:
    """What a mean request adds to the bill. None where nothing is priced, or priced tokens were not counted."""
    prices = (price.per_gpu_hour, price.per_request, price.per_million_input_tokens, price.per_million_output_tokens)
    if all(each is None for each in prices):
        return None
    token_cost = 0.0
    for per_million, lengths in (
        (price.per_million_prompt_tokens(stage.cache_hit_rate or 0), stage.prompt_tokens),
        (None if stage.inputs else price.per_million_output_tokens, stage.output_tokens),
    ):
        if per_million:
            if not lengths:
                return None
            token_cost += per_million * lengths.mean / 1e6
    return (price.per_request or 0) + token_cost


def rents_gpus(price: Price | None) -> bool:
    return price is not None and price.per_gpu_hour is not None


def replicas_of(stage: StageResult, setup: Setup) -> float:
    """The mean over the stage, as an autoscaler can change it."""
    ready = [moment.replicas for moment in stage.timeline or [] if moment.replicas]
    pods_per_replica = sum((setup.pods_per_replica or {}).values()) or 1
    return fmean(ready) / pods_per_replica if ready else setup.replicas or 1


def gpus_are_assumed(price: Price | None, setup: Setup) -> bool:
    """Whether a price per GPU is multiplied by one GPU a replica, for lack of a count."""
    return bool(price and price.per_gpu_hour and not price.gpus and not setup.gpus_per_replica)


def rent_per_s(stage: StageResult, price: Price, setup: Setup) -> float:
    gpus = price.gpus or replicas_of(stage, setup) * (setup.gpus_per_replica or 1)
    return (price.per_gpu_hour or 0) * gpus / 3600


@dataclass(frozen=True)
class Offer:
    """What a target charges for any rate."""

    name: str
    per_request: float
    rent_per_s: float
    """For one replica."""
    usable_per_s: float
    """The requests per second that one replica is given, once its headroom is set aside."""
    scales: bool
    """False for a hosted API, which cannot be given more replicas."""
    measured_replicas: float = 1
    """How many replicas shared the load when it was measured."""

    def serves_per_s(self, replicas: int) -> float:
        """A fleet smaller than the one measured evens out fewer bursts, so each of its replicas takes less.

        Queueing time at the same load per replica grows at worst in inverse proportion to their number.
        """
        return replicas * self.usable_per_s * min(1, replicas / self.measured_replicas)

    def replicas(self, rate: float) -> int:
        """The fewest that serve the rate."""
        in_proportion = rate / self.usable_per_s
        needed = max(in_proportion, math.sqrt(in_proportion * self.measured_replicas))
        # Rounded first, so that 8 requests/s on 10 x 0.8 never need a second replica for a float's last digit.
        return max(1, math.ceil(round(needed, 9)))

    def cost_per_s(self, rate: float) -> float:
        if not self.scales and self.replicas(rate) > 1:
            return math.inf
        return self.replicas(rate) * self.rent_per_s + rate * self.per_request


def break_even(own: Offer, hosted: Offer) -> float | None:
    """The lowest rate at which rented GPUs cost less than a hosted API, if there is one.

    Only fleets up to the measured size are tried. If that one never pays for itself, no larger one does.
    """
    saving = hosted.per_request - own.per_request
    if saving <= 0:
        return None
    for replicas in range(1, math.ceil(own.measured_replicas) + 1):
        rate = replicas * own.rent_per_s / saving
        if rate <= own.serves_per_s(replicas):
            return rate
    return None


def cheapest_by_rate(offers: Sequence[Offer], up_to: float) -> list[Cheapest]:
    """Which offer is cheapest, for each range of rates from zero to `up_to`.

    A cost jumps with each new replica, and rises in a line between. So the cheapest offer can change only where it
    needs another replica, or where another offer's line crosses its own.
    """
    ranges: list[Cheapest] = []
    rate = 0.0
    for _ in range(MAX_STEPS):
        above = rate * (1 + 1e-6) + 1e-9
        costs = {offer: offer.cost_per_s(above) for offer in offers}
        best = min(costs, key=costs.__getitem__)
        crossings = (
            above + (cost - costs[best]) / (best.per_request - offer.per_request)
            for offer, cost in costs.items()
            if offer.per_request < best.per_request
        )
        until = min(up_to, best.serves_per_s(best.replicas(above)), *crossings)
        start = ranges.pop().from_per_second if ranges and ranges[-1].target == best.name else rate
        ranges.append(Cheapest(from_per_second=start, to_per_second=until, target=best.name))
        rate = until
        if rate >= up_to:
            break
    return ranges[:MAX_RANGES]
