"""Ranks the targets that meet the objectives by what they cost, and names a winner if there is one."""

import math

from latbench.result.cost import Basis, Cheapest, Comparison, Standing
from latbench.result.formatting import number
from latbench.result.run import TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.demand import Demand
from latbench.spec.stages import expand_stages
from latbench.verdict.candidates import Candidate, Excluded, candidate
from latbench.verdict.cost import MONTH_S, Offer, break_even, cheapest_by_rate, cost_in
from latbench.verdict.differences import differences
from latbench.verdict.recommendation import NO_PRICE, SIMULATED_PREFIX, comparison_notes, recommendation

REPLICAS_CHARTED = 4


def compare_targets(spec: BenchmarkSpec, targets: list[TargetResult], cancelled: bool = False) -> Comparison | None:
    """None where there is nothing to rank by: no price, and no search over several targets."""
    prices = {target.name: target.price for target in spec.targets}
    demand = spec.demand or Demand()
    priced = any(prices.values())
    if not priced and sum(target.capacity is not None for target in targets) < 2:
        return None
    basis: Basis = "Capacity" if not priced else "MonthlyCost" if demand.rate else "CostAtCapacity"
    found = {target.name: candidate(spec, target, prices.get(target.name)) for target in targets}
    candidates = [each for each in found.values() if isinstance(each, Candidate)]
    candidates.sort(key=lambda each: each.score(basis, demand))
    ranked = [each for each in candidates if each.score(basis, demand) < math.inf]
    excluded = {each.name: _unscored(each, demand) for each in candidates[len(ranked) :]}
    excluded |= {name: each for name, each in found.items() if isinstance(each, Excluded)}

    ranks = _ranks(ranked, basis, demand)
    offers = [offer for each in candidates if (offer := each.sizing_offer(demand))]
    standings = {each.name: _standing(spec, each, ranks.get(each.name), offers) for each in candidates}
    for name, why in excluded.items():
        standings.setdefault(name, Standing(name=name)).unranked = why.reason

    planned_stages = len(expand_stages(spec.load))
    unfinished = {target.name for target in targets if cancelled and len(target.stages) < planned_stages}
    undecided = [
        name
        for name in prices
        if name not in found or name in unfinished or (name in excluded and excluded[name].undecided)
    ]
    first = [each.name for each in ranked if ranks[each.name] == 1]
    simulated = any(target.setup.simulated for target in targets)
    sentence = recommendation(ranked, standings, undecided, basis, demand)
    return Comparison(
        recommendation=SIMULATED_PREFIX + sentence if simulated else sentence,
        winner=first[0] if len(first) == 1 and not undecided else None,
        tied=first if len(first) > 1 else None,
        undecided=undecided or None,
        basis=basis,
        simulated=simulated,
        rate=demand.rate,
        headroom=demand.headroom,
        ranking=list(standings.values()),
        cheapest_by_rate=None if undecided else _chart(offers, demand),
        differences=differences(spec, {each.name: (each.target.setup, each.stage) for each in ranked}),
        notes=list(comparison_notes(spec, ranked, basis, demand)),
    )


def _unscored(entry: Candidate, demand: Demand) -> Excluded:
    """Why a target that meets the objectives has no cost."""
    if not entry.price:
        return Excluded(NO_PRICE, undecided=False)
    if not entry.offer(0):
        return Excluded("its price is empty, or it did not count the priced tokens", undecided=True)
    if not entry.sizing_offer(demand):
        cure = "set load.search.by: Rate" if entry.target.capacity else "add stages with a rate, or use load.search"
        reason = "it was measured only at a fixed concurrency, which overstates the arrival rate that it can take"
        return Excluded(f"{reason}; {cure}", undecided=True)
    tested = f"{number(entry.per_second)} requests/s"
    if entry.lower_bound and (demand.rate or 0) < (entry.failing_per_second or 0):
        cure = "load.search finds its limit"
        return Excluded(f"it passed at {tested} and failed at {number(entry.failing_per_second)}; {cure}", True)
    return Excluded(f"it meets the objectives only up to {tested}", undecided=False)


def _ranks(ranked: list[Candidate], basis: Basis, demand: Demand) -> dict[str, int]:
    """A target shares a better one's rank when, within what is known of both capacities, it could be as good."""
    ranks: dict[str, int] = {}
    for leader in ranked:
        if leader.name not in ranks:
            rank, worst = len(ranks) + 1, leader.worst_score(basis, demand) * (1 + 1e-9)
            ranks = {each.name: rank for each in ranked if each.best_score(basis, demand) <= worst} | ranks
    return ranks


def _standing(spec: BenchmarkSpec, entry: Candidate, rank: int | None, offers: list[Offer]) -> Standing:
    demand = spec.demand or Demand()
    offer = entry.sizing_offer(demand)
    hosted = min((offer for offer in offers if not offer.scales), key=lambda offer: offer.per_request, default=None)
    return Standing(
        name=entry.name,
        rank=rank,
        stage=entry.stage.name,
        capacity_per_second=entry.per_second,
        lower_bound=entry.lower_bound,
        cost=cost_in(spec, entry.target, entry.stage, entry.price),
        replicas=offer.replicas(demand.rate) if offer and offer.scales and demand.rate else None,
        monthly_cost=MONTH_S * offer.cost_per_s(demand.rate) if offer and rank and demand.rate else None,
        break_even_per_second=break_even(offer, hosted) if offer and offer.scales and hosted else None,
    )


def _chart(offers: list[Offer], demand: Demand) -> list[Cheapest] | None:
    steps = [offer.usable_per_s for offer in offers if offer.scales]
    if len(offers) < 2 or not steps:
        return None
    return cheapest_by_rate(offers, max(REPLICAS_CHARTED * max(steps), 2 * (demand.rate or 0)))
