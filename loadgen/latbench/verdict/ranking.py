"""Ranks the targets that meet the objectives by what they cost, and names a winner if there is one."""

import math

from latbench.result.base import clip
from latbench.result.cost import Basis, Cheapest, Comparison, Standing
from latbench.result.formatting import number
from latbench.result.run import TargetResult
from latbench.spec.benchmark import BenchmarkSpec, Demand
from latbench.spec.stages import expand_stages
from latbench.verdict.candidates import MAX_TOLERANCE, Candidate, Excluded, candidate_for
from latbench.verdict.cost import MONTH_S, Offer, break_even, cheapest_by_rate, cost_in
from latbench.verdict.differences import differences
from latbench.verdict.rank_reasons import binding_of, first_failure, ranked_figure, why_behind, why_tied
from latbench.verdict.recommendation import comparison_notes, recommendation

REPLICAS_CHARTED = 4
"""The cheapest target is given for rates up to what this many of the largest replicas serve."""
MIN_RANGE_WIDTH = 0.05


def _basis(priced: bool, demand: Demand) -> Basis:
    if not priced:
        return "Capacity"
    return "MonthlyCost" if demand.rate else "CostAtCapacity"


def compare_targets(spec: BenchmarkSpec, targets: list[TargetResult], cancelled: bool = False) -> Comparison | None:
    """None where there is nothing to rank by: no price, and no search over several targets."""
    prices = {target.name: target.price for target in spec.targets}
    if not any(prices.values()) and (len(spec.targets) < 2 or not any(target.capacity for target in targets)):
        return None
    found = {target.name: candidate_for(spec, target, prices.get(target.name)) for target in targets}
    return rank_candidates(spec, targets, found, cancelled)


def rank_candidates(
    spec: BenchmarkSpec, targets: list[TargetResult], found: dict[str, Candidate | Excluded], cancelled: bool
) -> Comparison:
    """`found` has each target's capacity, or why it has none."""
    prices = {target.name: target.price for target in spec.targets}
    demand = spec.demand or Demand()
    priced = any(prices.values())
    basis = _basis(priced, demand)
    candidates = [each for each in found.values() if isinstance(each, Candidate)]
    candidates.sort(key=lambda each: each.score(basis, demand))
    ranked = [each for each in candidates if each.score(basis, demand) < math.inf]
    excluded = {each.name: _unscored(each, demand) for each in candidates[len(ranked) :]}
    excluded |= {name: each for name, each in found.items() if isinstance(each, Excluded)}

    ranks = _ranks(ranked, basis, demand)
    offers = [offer for each in candidates if (offer := each.sizing_offer(demand))]
    standings = {each.name: _standing(spec, each, ranks.get(each.name), offers, basis) for each in candidates}
    for each in ranked[1:]:
        why_not_first = why_tied if ranks[each.name] == 1 else why_behind
        standings[each.name].explanation = clip(why_not_first(each, ranked[0], spec, basis))
    for name, why in excluded.items():
        standings.setdefault(name, Standing(name=name)).unranked = why.reason
    for target in targets:
        missed = found.get(target.name)
        if isinstance(missed, Excluded) and not missed.undecided and not target.passed:
            failure = first_failure(spec, target)
            standings[target.name].explanation = failure and clip(failure)

    planned_stages = len(expand_stages(spec.load))
    unfinished = {target.name for target in targets if cancelled and len(target.stages) < planned_stages}
    unfinished |= {target.name for target in targets if target.tuning and not target.tuning.finished}
    undecided = [
        name
        for name in prices
        if name not in found or name in unfinished or (name in excluded and excluded[name].undecided)
    ]
    leaders = [each.name for each in ranked if ranks[each.name] == 1]
    comparison = Comparison(
        recommendation="",  # Worded below, from the other fields.
        winner=leaders[0] if len(leaders) == 1 and not undecided else None,
        tied=leaders if len(leaders) > 1 else None,
        undecided=undecided or None,
        basis=basis,
        currency=spec.currency if priced else None,
        simulated=any(target.setup.simulated for target in targets),
        rate=demand.rate,
        headroom=demand.headroom,
        ranking=list(standings.values()),
        cheapest_by_rate=None if undecided else _cheapest_ranges(offers, candidates, demand),
        differences=differences(spec, {each.name: (each.target.setup, each.stage) for each in ranked}),
        notes=list(comparison_notes(spec, ranked, basis, demand)),
    )
    comparison.recommendation = clip(recommendation(spec, targets, comparison, candidates))
    return comparison


def _unscored(candidate: Candidate, demand: Demand) -> Excluded:
    """Why a target that meets the objectives has no cost."""
    if not candidate.price:
        return Excluded("it has no price", undecided=False)
    if not candidate.offer(0):
        return Excluded("its price is empty, or it did not count the priced tokens", undecided=True)
    if not candidate.sizing_offer(demand):
        advice = (
            "set load.search.by: Rate" if candidate.target.capacity else "add stages with a rate, or use load.search"
        )
        reason = "it was measured only at a fixed concurrency, which overstates the arrival rate that it can take"
        return Excluded(f"{reason}; {advice}", undecided=True)
    tested = f"{number(candidate.per_second)} requests/s"
    if candidate.lower_bound and (demand.rate or 0) < (candidate.failing_per_second or 0):
        advice = "load.search finds its limit"
        return Excluded(
            f"it passed at {tested} and failed at {number(candidate.failing_per_second)}; {advice}", undecided=True
        )
    return Excluded(f"it meets the objectives only up to {tested}", undecided=False)


def _ranks(ranked: list[Candidate], basis: Basis, demand: Demand) -> dict[str, int]:
    """A target shares a better one's rank when, within what is known of both capacities, it could be as good."""
    ranks: dict[str, int] = {}
    for leader in ranked:
        if leader.name in ranks:
            continue
        rank = len(ranks) + 1
        worst = leader.worst_score(basis, demand) * (1 + 1e-9)  # The factor allows for rounding.
        for candidate in ranked:
            if candidate.best_score(basis, demand) <= worst:
                ranks.setdefault(candidate.name, rank)
    return ranks


def _capacity_range(candidate: Candidate) -> tuple[float | None, float | None]:
    """Fixed stages give only a lower bound, and so no range."""
    if candidate.tolerance is None:
        return None, None
    rate, error = candidate.per_second, candidate.relative_error
    return rate * (1 - min(error, MAX_TOLERANCE)), None if candidate.why_limit_not_found else rate * (1 + error)


def _standing(
    spec: BenchmarkSpec, candidate: Candidate, rank: int | None, offers: list[Offer], basis: Basis
) -> Standing:
    demand = spec.demand or Demand()
    offer = candidate.sizing_offer(demand)
    hosted = min((offer for offer in offers if not offer.scales), key=lambda offer: offer.per_request, default=None)
    capacity_low, capacity_high = _capacity_range(candidate)
    worst = candidate.worst_score(basis, demand) if capacity_high and rank and basis != "Capacity" else math.inf
    return Standing(
        name=candidate.name,
        rank=rank,
        stage=candidate.stage.name,
        capacity_per_second=candidate.per_second,
        capacity_low=capacity_low,
        capacity_high=capacity_high,
        binding=binding_of(candidate),
        lower_bound=candidate.lower_bound,
        cost=cost_in(spec, candidate.target, candidate.stage, candidate.price),
        replicas=offer.replicas(demand.rate) if offer and offer.scales and demand.rate else None,
        monthly_cost=MONTH_S * offer.cost_per_s(demand.rate) if offer and rank and demand.rate else None,
        cost_low=ranked_figure(candidate.best_score(basis, demand), basis) if worst < math.inf else None,
        cost_high=ranked_figure(worst, basis) if worst < math.inf else None,
        break_even_per_second=break_even(offer, hosted) if offer and offer.scales and hosted else None,
    )


def without_narrow_ranges(ranges: list[Cheapest], errors: dict[str, float], demand: float) -> list[Cheapest]:
    """A range ends at a multiple of a capacity. So one that is narrower than that capacity's error may not exist.

    The narrowest goes to the range before it, until none is left. The range that holds the demand stays.
    """
    ranges = [each.model_copy() for each in ranges]

    def width_in_errors(at: int) -> float:
        own = ranges[at]
        if own.from_per_second < demand <= own.to_per_second:
            return math.inf
        error = max(errors[own.target], errors[ranges[at - 1].target])
        return (own.to_per_second / own.from_per_second - 1) / error

    while len(ranges) > 1 and width_in_errors(at := min(range(1, len(ranges)), key=width_in_errors)) < 1:
        narrow = ranges.pop(at)
        if at < len(ranges):
            joins_next = ranges[at].target == ranges[at - 1].target
            ranges[at - 1].to_per_second = (ranges.pop(at) if joins_next else narrow).to_per_second
    return ranges


def _cheapest_ranges(offers: list[Offer], candidates: list[Candidate], demand: Demand) -> list[Cheapest] | None:
    replica_rates = [offer.usable_per_s for offer in offers if offer.scales]
    if len(offers) < 2 or not replica_rates:
        return None
    ranges = cheapest_by_rate(offers, max(REPLICAS_CHARTED * max(replica_rates), 2 * (demand.rate or 0)))
    errors = {each.name: max(each.relative_error, MIN_RANGE_WIDTH) for each in candidates}
    return without_narrow_ranges(ranges, errors, demand.rate or 0)
