"""A ranking in words: the recommendation, and the limits of that answer."""

import math
from collections.abc import Iterator

from latbench.result.cost import Basis, Standing
from latbench.result.formatting import counted, listed, number
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.demand import Demand
from latbench.verdict.candidates import Candidate, stages_like_the_first
from latbench.verdict.cost import gpus_are_assumed, replicas_of

NO_PRICE = "it has no price"
SIMULATED_PREFIX = "Simulated, not measured on GPUs: "


def _capacity_notes(entry: Candidate, basis: Basis, demand: Demand) -> Iterator[str]:
    name, tested = entry.name, f"{number(entry.per_second)} requests/s"
    if entry.price and not entry.rents_gpus:
        if entry.lower_bound and (demand.rate or 0) > entry.per_second:
            yield f"{name} was tested only up to {tested}; check its rate limits"
    elif entry.lower_bound:
        searched = entry.target.capacity.message if entry.target.capacity else None
        cure = entry.cut_short or searched or "load.search finds the limit"
        yield f"{name}'s capacity of {tested} is a lower bound, so it may rank better; {cure}"
    if gpus_are_assumed(entry.price, entry.target.setup):
        yield f"{name}'s GPU count is unknown, so its cost assumes one GPU a replica; set its price.gpus"
    if not entry.open_loop and entry.rents_gpus:
        yield (
            f"{name}'s capacity is its throughput at a fixed concurrency, and it takes less from independent users;"
            " to size a fleet, measure with a rate"
        )
    if basis == "MonthlyCost" and entry.rents_gpus:
        yield from _sizing_notes(entry, demand)


def _sizing_notes(entry: Candidate, demand: Demand) -> Iterator[str]:
    name, stage, offer = entry.name, entry.stage, entry.sizing_offer(demand)
    needed = offer.replicas(demand.rate or 0) if offer else 0
    measured = replicas_of(stage, entry.target.setup)
    if (free_share := entry.free_share(demand.headroom)) > demand.headroom:
        yield (
            f"{name}'s capacity is known only within {free_share:.0%}, so that share of each replica is kept free;"
            " lower load.search.tolerance or raise its timeLimit for a closer fit"
        )
    if needed < measured:
        yield (
            f"{name} was measured on {number(measured)} replicas, and fewer even out bursts less well, so each is"
            " given less load; measure one replica for a closer fit"
        )
    if needed > measured and stage.turns and stage.observed_cache_hit_rate:
        yield (
            f"{name}'s fleet needs a router that keeps each conversation on one replica, as"
            f" {stage.observed_cache_hit_rate:.0%} of prompt tokens were cached; else measure it through its router"
        )


def comparison_notes(spec: BenchmarkSpec, ranked: list[Candidate], basis: Basis, demand: Demand) -> Iterator[str]:
    for entry in ranked:
        yield from _capacity_notes(entry, basis, demand)
    if _sized_for_even_arrivals(ranked, basis):
        yield "the fleets are sized for evenly spaced requests; for independent users, set arrivals: Poisson"
    if not all(stages_like_the_first(spec).values()):
        yield "the stages have different workloads; only those with the first judged stage's are compared"
    if ranked and not any(any(entry.stage.goals()) for entry in ranked):
        yield "no objectives are set, so the ranking allows any latency"


def _sized_for_even_arrivals(ranked: list[Candidate], basis: Basis) -> bool:
    return basis == "MonthlyCost" and any(each.rents_gpus and each.stage.load.arrivals == "Constant" for each in ranked)


def recommendation(
    ranked: list[Candidate], standings: dict[str, Standing], undecided: list[str], basis: Basis, demand: Demand
) -> str:
    """A claim and, after a colon, the figures behind it."""
    if not ranked:
        reasons = "; ".join(f"{name}: {standing.unranked}" for name, standing in list(standings.items())[:3])
        return f"No target can be recommended: {reasons}."
    sentence = _compare_leaders(ranked, standings, basis, demand)
    if undecided:
        claim, _, terms = sentence.partition(": ")
        sentence = (
            f"There is no winner, as {listed(undecided)} could not be measured in full and compared:"
            f" so far {claim} ({terms.removesuffix('.')})."
        )
    elif rivals := _untested_rivals(ranked, standings, basis, demand):
        sentence += f" {listed(rivals)} passed the heaviest stage and may be cheaper; load.search would tell."
    if unpriced := [name for name, standing in standings.items() if standing.unranked == NO_PRICE]:
        sentence += f" This leaves out {listed(unpriced)}, for lack of a price."
    if assumed := [each.name for each in ranked if gpus_are_assumed(each.price, each.target.setup)]:
        sentence += f" This assumes one GPU a replica for {listed(assumed)}; set price.gpus."
    return sentence


def _untested_rivals(
    ranked: list[Candidate], standings: dict[str, Standing], basis: Basis, demand: Demand
) -> list[str]:
    """Those that lose at the stages' loads, but never failed, and would win with enough capacity."""
    leading = ranked[0].score(basis, demand)
    never_failed = [each for each in ranked if each.lower_bound and each.failing_per_second is None]
    return [
        each.name
        for each in never_failed
        if standings[each.name].rank != 1 and each.at(math.inf).score(basis, demand) < leading
    ]


def _compare_leaders(ranked: list[Candidate], standings: dict[str, Standing], basis: Basis, demand: Demand) -> str:
    first = [each for each in ranked if standings[each.name].rank == 1]
    others = [each for each in ranked if standings[each.name].rank != 1]
    terms = {each.name: _terms(each, standings[each.name], basis) for each in ranked}
    spacing = "evenly spaced " if _sized_for_even_arrivals(ranked, basis) else ""
    where = {
        "Capacity": "",
        "CostAtCapacity": " at capacity",
        "MonthlyCost": f" at {number(demand.rate)} {spacing}requests/s",
    }[basis]
    if len(first) > 1:
        names = listed([each.name for each in first])
        figures = ", against ".join(f"{terms[each.name]} for {each.name}" for each in first)
        if open_ended := [each.name for each in first if each.cut_short]:
            cause = f"the limit of {listed(open_ended)} was not found"
            return f"{names} cannot be told apart{where}, as {cause}: {figures}."
        return f"{names} tie{where}, as the measurements cannot tell them apart: {figures}."
    if any(each.lower_bound for each in ranked):
        where += ", judged by the loads tested"
    name = first[0].name
    if not others:
        return f"{name} is the only ranked target that meets the objectives{where}: {terms[name]}."
    best = "has the highest capacity within" if basis == "Capacity" else "is the cheapest that meets"
    return f"{name} {best} the objectives{where}: {terms[name]}, against {terms[others[0].name]} for {others[0].name}."


def _terms(entry: Candidate, standing: Standing, basis: Basis) -> str:
    if standing.monthly_cost is not None:
        bound = "at most " if standing.may_need_fewer_replicas else ""
        replicas = f" on {bound}{counted(standing.replicas, 'replica')}" if standing.replicas else ""
        return f"{bound}{number(standing.monthly_cost)} a month{replicas}"
    if basis == "CostAtCapacity" and standing.cost:
        bound = "at most " if entry.lower_bound and entry.rents_gpus else ""
        return f"{bound}{number(standing.cost.per_thousand_requests or 0)} per 1,000 requests"
    bound = "at least " if entry.lower_bound else ""
    return f"{bound}{number(entry.per_second)} requests/s"
