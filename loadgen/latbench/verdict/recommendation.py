"""Puts a ranking into words: the recommendation, and notes on the limits of that answer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from latbench.result.cost import Basis, Comparison, Standing
from latbench.result.formatting import counted, describe_range, listed, money, number
from latbench.result.run import TargetResult
from latbench.spec.benchmark import BenchmarkSpec, Demand
from latbench.verdict.candidates import Candidate, stages_with_other_workloads
from latbench.verdict.cost import MONTH_S, gpus_are_assumed, rents_gpus, replicas_of

MAX_UNRANKED_NAMED = 3


class Conclusion(NamedTuple):
    claim: str
    """One sentence that says which target is best."""
    evidence: str
    """The figures behind the claim."""


def _capacity_notes(candidate: Candidate, basis: Basis, demand: Demand) -> Iterator[str]:
    name = candidate.name
    tested = f"{number(candidate.per_second)} requests/s"
    if candidate.price and not candidate.rents_gpus:
        if candidate.lower_bound and (demand.rate or 0) > candidate.per_second:
            yield f"{name} was tested only up to {tested}; check its rate limits"
    elif candidate.lower_bound and (candidate.why_limit_not_found or candidate.tolerance is None):
        search_message = candidate.target.capacity.message if candidate.target.capacity else None
        advice = candidate.why_limit_not_found or search_message or "load.search finds the limit"
        yield f"{name}'s capacity of {tested} is a lower bound, so it may rank better; {advice}"
    if gpus_are_assumed(candidate.price, candidate.target.setup):
        yield f"{name}'s GPU count is unknown, so its cost assumes one GPU a replica; set its price.gpus"
    if not candidate.open_loop and candidate.rents_gpus:
        yield (
            f"{name}'s capacity is its throughput at a fixed concurrency, and it takes less from independent users;"
            " to size a fleet, measure with a rate"
        )
    if basis == "MonthlyCost" and candidate.rents_gpus:
        yield from _sizing_notes(candidate, demand)


def _sizing_notes(candidate: Candidate, demand: Demand) -> Iterator[str]:
    name = candidate.name
    stage = candidate.stage
    offer = candidate.sizing_offer(demand)
    needed = offer.replicas(demand.rate or 0) if offer else 0
    measured = replicas_of(stage, candidate.target.setup)
    free_share = candidate.free_share(demand.headroom)
    if free_share > demand.headroom:
        advice = "run a search" if candidate.predicted else "lower load.search.tolerance or raise its timeLimit"
        yield (
            f"{name}'s capacity is known only within {free_share:.0%}, so that share of each replica is kept free;"
            f" {advice} for a closer fit"
        )
    if needed < measured:
        yield (
            f"{name} was measured on {number(measured)} replicas; a smaller fleet absorbs bursts less well, so each of"
            " its replicas is given less load; measure one replica for a closer fit"
        )
    if needed > measured and stage.turns and stage.observed_cache_hit_rate:
        yield (
            f"{name}'s fleet needs a router that keeps each conversation on one replica, as"
            f" {stage.observed_cache_hit_rate:.0%} of prompt tokens were cached; else measure it through its router"
        )


def comparison_notes(spec: BenchmarkSpec, ranked: list[Candidate], basis: Basis, demand: Demand) -> Iterator[str]:
    for candidate in ranked:
        yield from _capacity_notes(candidate, basis, demand)
    if basis == "MonthlyCost" and any(each.rents_gpus and each.stage.load.arrivals == "Constant" for each in ranked):
        yield "the fleets are sized for evenly spaced requests; for independent users, set arrivals: Poisson"
    if stages_with_other_workloads(spec):
        yield "the stages have different workloads; only those with the first judged stage's workload are compared"
    if ranked and not any(candidate.predicted or any(candidate.stage.goals()) for candidate in ranked):
        yield "no objectives are set, so the ranking allows any latency"


def _figure(standing: Standing, comparison: Comparison, pays_rent: bool) -> str:
    """The figure that the target is ranked by, with its range."""
    spread = describe_range(standing.cost_low, standing.cost_high)
    if standing.monthly_cost is not None:
        bound = "at most " if standing.may_need_fewer_replicas else ""
        replicas = f" on {bound}{counted(standing.replicas, 'replica')}" if standing.replicas else ""
        figure = f"{bound}{money(standing.monthly_cost, comparison.currency)} a month{replicas}"
    elif comparison.basis == "CostAtCapacity" and standing.cost:
        bound = "at most " if standing.is_open_ended and pays_rent else ""
        figure = f"{bound}{money(standing.cost.per_thousand_requests or 0, comparison.currency)} per 1,000 requests"
    else:
        bound = "at least " if standing.is_open_ended else ""
        figure = f"{bound}{number(standing.capacity_per_second)} requests/s"
        spread = describe_range(standing.capacity_low, standing.capacity_high)
    return f"{figure} (range {spread})" if spread else figure


def _at_load(comparison: Comparison, targets: list[TargetResult], renters: set[str]) -> str:
    """The load at which costs are compared, as the end of a sentence."""
    if comparison.basis == "Capacity":
        return ""
    if comparison.basis == "CostAtCapacity":
        return " at capacity"
    stage_names = {standing.name: standing.stage for standing in comparison.ranking if standing.rank}
    stages = [target.stage(stage_names.get(target.name)) for target in targets if target.name in renters]
    spacing = "evenly spaced " if any(stage and stage.load.arrivals == "Constant" for stage in stages) else ""
    return f" at {number(comparison.rate)} {spacing}requests/s"


def conclusion(spec: BenchmarkSpec, targets: list[TargetResult], comparison: Comparison) -> Conclusion:
    """Made from the comparison's figures alone, so that a report can word a stored result as well."""
    ranked = [standing for standing in comparison.ranking if standing.rank]
    if not ranked:
        reasons = [
            f"{each.name} has no rank: {str(each.unranked).removesuffix('.')}."
            for each in comparison.ranking[:MAX_UNRANKED_NAMED]
        ]
        return Conclusion("No target can be recommended.", " ".join(reasons))
    renters = {target.name for target in spec.targets if rents_gpus(target.price)}
    at_load = _at_load(comparison, targets, renters)
    leaders = [standing for standing in ranked if standing.rank == 1]
    names = listed([standing.name for standing in leaders])
    if len(leaders) > 1:
        claim = f"{names} tie{at_load}, as the measurements cannot tell them apart"
        quoted = leaders
    else:
        if len(ranked) == 1:
            claim = f"{names} is the only ranked target that meets the objectives{at_load}"
        elif comparison.basis == "Capacity":
            claim = f"{names} has the highest capacity within the objectives"
        else:
            claim = f"{names} is the cheapest that meets the objectives{at_load}"
        if any(standing.is_open_ended for standing in ranked):
            claim += ", judged by the loads tested"
        quoted = ranked[:2]
    verb = "serves" if comparison.basis == "Capacity" else "costs"
    evidence = " ".join(
        f"{standing.name} {verb} {_figure(standing, comparison, standing.name in renters)}." for standing in quoted
    )
    if comparison.undecided:
        no_winner = f"There is no winner, as {listed(comparison.undecided)} could not be measured in full and compared."
        return Conclusion(no_winner, f"So far, {claim}. {evidence}")
    return Conclusion(f"{claim}.", evidence)


def _caveats(comparison: Comparison, ranked: list[Candidate], unpriced: list[str], demand: Demand) -> Iterator[str]:
    """What could change the answer."""
    leaders = comparison.tied or [ranked[0].name]
    open_ended = [each.name for each in ranked if each.name in leaders and each.why_limit_not_found]
    if comparison.tied and open_ended:
        yield f"They tie because the limit of {listed(open_ended)} was not found."
    elif comparison.tied and not any(each.cheaper_split(demand) for each in ranked if each.name in leaders):
        searched = any(each.tolerance for each in ranked if each.name in leaders)
        yield f"{'A lower load.search.tolerance' if searched else 'load.search'} may break the tie."
    best_score = ranked[0].score(comparison.basis, demand)
    never_failed = [each for each in ranked if each.name not in leaders and each.never_failed]
    rivals = [each.name for each in never_failed if each.at(math.inf).score(comparison.basis, demand) < best_score]
    if rivals and not comparison.undecided:
        yield f"{listed(rivals)} passed the heaviest stage and may be cheaper; load.search would tell."
    for each in ranked:
        if split := each.cheaper_split(demand):
            yield (
                f"{each.name} may cost as little as {money(MONTH_S * split.cost_per_s, comparison.currency)} a month"
                f" on smaller replicas, which the tuner also tried; to be sure, add a pool with gpus: {split.gpus}."
            )
    if unpriced:
        yield f"This leaves out {listed(unpriced)}, for lack of a price."
    if assumed := [each.name for each in ranked if gpus_are_assumed(each.price, each.target.setup)]:
        yield f"This assumes one GPU a replica for {listed(assumed)}; set price.gpus."


def recommendation(
    spec: BenchmarkSpec, targets: list[TargetResult], comparison: Comparison, candidates: list[Candidate]
) -> str:
    """The conclusion and its caveats. `candidates` come best first."""
    ranked_names = {standing.name for standing in comparison.ranking if standing.rank}
    ranked = [candidate for candidate in candidates if candidate.name in ranked_names]
    unpriced = [
        candidate.name for candidate in candidates if candidate.name not in ranked_names and not candidate.price
    ]
    sentences = list(conclusion(spec, targets, comparison))
    if ranked:
        sentences += _caveats(comparison, ranked, unpriced, spec.demand or Demand())
    text = " ".join(sentences)
    return f"Simulated, not measured on GPUs: {text}" if comparison.simulated else text
