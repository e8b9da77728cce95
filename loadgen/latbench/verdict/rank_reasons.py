"""Says why each target has its place in a ranking."""

import math

from latbench.result.cost import Basis
from latbench.result.formatting import counted, money, number, objective_name, objective_views, price
from latbench.result.run import TargetResult
from latbench.spec.benchmark import BenchmarkSpec, Demand
from latbench.verdict.candidates import Candidate
from latbench.verdict.cost import MONTH_S, rent_per_s
from latbench.verdict.headline import stage_to_diagnose
from latbench.verdict.rules import stage_failures


def ranked_figure(score: float, basis: Basis) -> float:
    """A score as the cost of a month, the cost of 1,000 requests, or requests a second."""
    if basis == "Capacity":
        return 1 / score
    return score * (MONTH_S if basis == "MonthlyCost" else 1000)


def binding_of(candidate: Candidate) -> str | None:
    """What fails at a higher load, if one was seen to."""
    target = candidate.target
    if target.capacity:
        return target.capacity.binding
    stage = stage_to_diagnose(target)
    missed = [view for view in objective_views(stage) if view.state == "missed"] if stage else []
    return objective_name(missed[0].objective) if missed and candidate.failing_per_second else None


def first_failure(spec: BenchmarkSpec, target: TargetResult) -> str | None:
    """What went wrong at the lightest load that failed."""
    stage = stage_to_diagnose(target)
    cause = next(stage_failures(stage, spec.max_error_rate), None) if stage else None
    return f"In {stage.name}, {cause.message}." if stage and cause else None


def _what_it_pays_for(candidate: Candidate, spec: BenchmarkSpec, basis: Basis) -> str:
    demand = spec.demand or Demand()
    offer = candidate.sizing_offer(demand) if basis == "MonthlyCost" else candidate.offer(0)
    assert offer and candidate.price
    by_use = f"{money(1000 * offer.per_request, spec.currency)} per 1,000 requests"
    if not candidate.rents_gpus:
        return f"is billed {by_use}"
    if demand.rate:
        hourly = price(3600 * offer.rent_per_s, spec.currency)
        rent = f"needs {counted(offer.replicas(demand.rate), 'replica')} at {hourly} an hour"
    else:
        hourly = price(3600 * rent_per_s(candidate.stage, candidate.price, candidate.target.setup), spec.currency)
        rent = f"serves {number(candidate.per_second)} requests/s for {hourly} an hour"
    return f"{rent}, plus {by_use}" if offer.per_request else rent


def why_behind(candidate: Candidate, leader: Candidate, spec: BenchmarkSpec, basis: Basis) -> str:
    demand = spec.demand or Demand()
    own, best = (each.score(basis, demand) for each in (candidate, leader))
    judged = "By the loads tested, it" if candidate.lower_bound and not candidate.tolerance else "It"
    if basis == "Capacity":
        return f"{judged} serves {number(100 * (1 - best / own), 2)}% less than {leader.name}."
    more = f"{number(100 * (own / best - 1), 2)}% more" if best else "more"
    return (
        f"{judged} costs {more} than {leader.name}. It {_what_it_pays_for(candidate, spec, basis)},"
        f" and {leader.name} {_what_it_pays_for(leader, spec, basis)}."
    )


def why_tied(candidate: Candidate, leader: Candidate, spec: BenchmarkSpec, basis: Basis) -> str:
    demand = spec.demand or Demand()
    if candidate.why_limit_not_found:
        return f"It ties with {leader.name}, as its limit was not found."
    if (split := candidate.cheaper_split(demand)) and split.cost_per_s <= leader.worst_score(basis, demand):
        return f"It ties with {leader.name}, as smaller replicas may make it as cheap."
    if candidate.score(basis, demand) == leader.score(basis, demand):
        return f"It ties with {leader.name} exactly."
    if leader.worst_score(basis, demand) == math.inf:
        return f"It ties with {leader.name}, which may not serve the demand, within the error of its capacity."
    own = ranked_figure(candidate.best_score(basis, demand), basis)
    leaders = ranked_figure(leader.worst_score(basis, demand), basis)
    if basis == "Capacity":
        overlap = f"serve as much as {number(own)} requests/s, and {leader.name} as little as {number(leaders)}"
    else:
        overlap = f"cost as little as {money(own, spec.currency)}, and {leader.name} as much as {number(leaders)}"
    return f"It ties with {leader.name}. Within the error of their capacities it may {overlap}."
