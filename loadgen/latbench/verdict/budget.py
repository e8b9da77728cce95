"""Counts what a run uses, and shares its budget among the targets. Both drivers and the coordinator use this."""

import math
from collections.abc import Iterable, Mapping

from latbench.driver import Allowance
from latbench.result.formatting import money, number
from latbench.result.run import Tally, TargetResult
from latbench.result.spend import Spend
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Price, Target
from latbench.verdict.cost import rents_gpus


def charges_for_requests(price: Price | None) -> bool:
    return bool(price and (price.per_request or price.per_million_input_tokens or price.per_million_output_tokens))


def gpus_of(spec: BenchmarkSpec, target: Target, seen: int = 0) -> int:
    """`seen` is what its pods show. Where nothing says, one GPU is assumed if a price or the budget needs a count."""
    price, managed = target.price, target.managed
    if count := (price and price.gpus) or seen or (managed and (managed.gpus or 1) * managed.replicas):
        return count
    return int(rents_gpus(price) or bool(spec.budget and spec.budget.gpu_hours and not charges_for_requests(price)))


def request_cost(price: Price | None, sent: Tally) -> float:
    if not price:
        return 0
    cached_share = (sent.cached_tokens or 0) / max(sent.prompt_tokens, 1)
    input_cost = price.per_million_prompt_tokens(cached_share) * sent.prompt_tokens / 1e6
    output_cost = (price.per_million_output_tokens or 0) * sent.output_tokens / 1e6
    return (price.per_request or 0) * (sent.requests - sent.failed) + input_cost + output_cost


def _cost(price: Price | None, gpu_hours: float | None, for_requests: float) -> float | None:
    return (price.per_gpu_hour or 0) * (gpu_hours or 0) + for_requests if price else None


def spend_until(now: float, allowance: Allowance, for_requests: float = 0) -> Spend:
    """`for_requests` is the cost of the requests sent until the Unix time `now`."""
    hours = max(now - (allowance.since or now), 0) / 3600
    gpu_hours = allowance.gpus * hours if allowance.gpus else None
    cost = _cost(allowance.price, gpu_hours, allowance.earlier_request_cost + for_requests)
    return Spend(gpus=allowance.gpus or None, since=allowance.since, gpu_hours=gpu_hours, cost=cost)


def priced_spend(target: TargetResult, price: Price | None) -> Spend | None:
    """The target's spend at this price, which may have been corrected since the run."""
    if not (spend := target.spend):
        return None
    sent = [each.totals.everything for each in (target, target.confirmation) if each and each.totals]
    for_requests = request_cost(price, sum(sent, Tally()))
    if price and price.gpus and spend.gpus and price.gpus != spend.gpus:
        spend = spend.model_copy(update={"gpus": price.gpus, "gpu_hours": price.gpus * spend.held_s / 3600})
    lacks_gpu_hours = rents_gpus(price) and spend.gpu_hours is None
    return spend.model_copy(update={"cost": None if lacks_gpu_hours else _cost(price, spend.gpu_hours, for_requests)})


def total_spend(spends: Iterable[Spend | None]) -> Spend | None:
    known = list(filter(None, spends))
    gpu_hours = [spend.gpu_hours for spend in known if spend.gpu_hours is not None]
    costs = [spend.cost for spend in known if spend.cost is not None]
    if not (gpu_hours or costs):
        return None
    return Spend(gpu_hours=sum(gpu_hours) if gpu_hours else None, cost=sum(costs) if costs else None)


def describe_spend(spend: Spend, currency: str | None) -> str:
    parts = []
    if spend.gpu_hours is not None:
        parts.append(f"used {number(spend.gpu_hours)} GPU hours")
    if spend.cost is not None:
        parts.append(f"cost {money(spend.cost, currency)}")
    return f"This run {' and '.join(parts)}."


def _cost_share(target: Target, sharing: list[Target], gpus: Mapping[str, int]) -> float:
    """A target that charges for requests gets an equal part. The others share the rest by their rent."""
    if charges_for_requests(target.price):
        return 1 / len(sharing)
    renting = [each for each in sharing if not charges_for_requests(each.price)]
    rents = {each.name: _cost(each.price, gpus[each.name], 0) or 0 for each in renting}
    return rents[target.name] and len(renting) / len(sharing) * rents[target.name] / sum(rents.values())


def allowance_for(
    spec: BenchmarkSpec,
    target: Target,
    since: float | None,
    finished: Mapping[str, Spend | None],
    seen_gpus: Mapping[str, int],
) -> Allowance:
    """The targets that have not finished share what the others left, so that each gets the same time."""
    sharing = [each for each in spec.targets if each.name not in finished]
    gpus = {each.name: gpus_of(spec, each, seen_gpus.get(each.name, 0)) for each in sharing}
    allowance = Allowance(gpus=gpus[target.name], since=since, price=target.price)
    budget, used = spec.budget, total_spend(finished.values()) or Spend()
    if budget and budget.gpu_hours and allowance.gpus:
        allowance.gpu_hours = max(budget.gpu_hours - (used.gpu_hours or 0), 0) * allowance.gpus / sum(gpus.values())
    if budget and budget.cost and (share := _cost_share(target, sharing, gpus)):
        allowance.cost = max(budget.cost - (used.cost or 0), 0) * share
    return allowance


def _time_left_s(allowance: Allowance, spend: Spend) -> dict[str, float]:
    """By the budget's field. Further requests may shorten it."""
    left_s = {}
    if allowance.gpu_hours is not None:
        left_s["gpuHours"] = 3600 * (allowance.gpu_hours - (spend.gpu_hours or 0)) / allowance.gpus
    if allowance.cost is not None:
        left, rent = allowance.cost - (spend.cost or 0), _cost(allowance.price, allowance.gpus, 0)
        if rent or left <= 0:
            left_s["cost"] = 3600 * left / rent if rent else 0
    return left_s


def time_left_s(allowance: Allowance, spend: Spend) -> float:
    return min(_time_left_s(allowance, spend).values(), default=math.inf)


def why_exhausted(allowance: Allowance, spend: Spend) -> str | None:
    """None while some of the allowance is left."""
    for field, left_s in _time_left_s(allowance, spend).items():
        if left_s <= 0:
            share = number(allowance.gpu_hours if field == "gpuHours" else allowance.cost)
            return f"it was stopped at its share of budget.{field}, which was {share}; raise the budget"
    return None
