"""Ranks the targets that meet the objectives by what they cost, and recommends one."""

import math
from dataclasses import dataclass, replace

from latbench.judging.cost import (
    MONTH_S,
    Offer,
    break_even,
    cheapest_by_rate,
    cost_at,
    rent_per_s,
    replicas_of,
    request_price,
)
from latbench.judging.differences import differences
from latbench.judging.flaws import flaw_of
from latbench.planning.shapes import has_conversations
from latbench.result.cost import Basis, Cheapest, Comparison, Standing
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult
from latbench.result.words import counted, number
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.demand import Demand
from latbench.spec.stages import expand_stages
from latbench.spec.target import Price

STAGE_TOLERANCE = 0.02
"""How far a throughput is taken to be off where no search states it."""
REPLICAS_CHARTED = 4


@dataclass(frozen=True)
class _Entry:
    """A target with a load at which it meets the objectives."""

    target: TargetResult
    stage: StageResult
    per_second: float
    tolerance: float
    lower_bound: bool
    price: Price | None

    def offer(self, headroom: float) -> Offer | None:
        if not self.price or (per_request := request_price(self.stage, self.price)) is None:
            return None
        replicas, hosted = replicas_of(self.stage, self.target.setup), self.price.per_gpu_hour is None
        usable = self.per_second * (1 - headroom)
        if hosted:
            return Offer(self.target.name, per_request, 0, math.inf if self.lower_bound else usable, scales=False)
        rent = rent_per_s(self.stage, self.price, self.target.setup)
        return Offer(self.target.name, per_request, rent / replicas, usable / replicas, scales=True)

    def score(self, basis: Basis, demand: Demand, error: int = 0) -> float:
        """Lower is better. An error of 1 or -1 puts the capacity at the edge of its tolerance."""
        entry = replace(self, per_second=self.per_second * (1 + error * self.tolerance))
        if basis == "Capacity":
            return 1 / entry.per_second
        if not (offer := entry.offer(demand.headroom if demand.rate else 0)):
            return math.inf
        return (
            offer.cost_per_s(demand.rate) if demand.rate else offer.per_request + offer.rent_per_s / offer.usable_per_s
        )


def compare_targets(spec: BenchmarkSpec, targets: list[TargetResult]) -> Comparison | None:
    """None where there is nothing to rank by: no price, and no search over several targets."""
    prices = {target.name: target.price for target in spec.targets}
    demand = spec.demand or Demand()
    priced = any(prices.values())
    if not priced and sum(target.capacity is not None for target in targets) < 2:
        return None
    basis: Basis = "Capacity" if not priced else "MonthlyCost" if demand.rate else "CostAtCapacity"
    found = {target.name: _entry(spec, target, prices.get(target.name)) for target in targets}
    entries = [entry for entry in found.values() if isinstance(entry, _Entry)]
    entries.sort(key=lambda entry: entry.score(basis, demand))
    ranked = [entry for entry in entries if entry.score(basis, demand) < math.inf]
    ranks = _ranks(ranked, basis, demand)
    offers = [offer for entry in entries if (offer := entry.offer(demand.headroom))]
    standings = [_standing(entry, ranks.get(entry.target.name), demand, offers) for entry in entries]
    first = [standing for standing in standings if standing.rank == 1]
    simulated = any(target.setup.simulated for target in targets)
    sentence = _sentence(standings, basis, demand)
    whole = {target.name for target in targets if target.stages and not (target.error or target.interrupted)}
    if first and (rest := [name for name in prices if name not in whole]):
        sentence += f" This leaves out {', '.join(rest)}, which could not be measured to the end."
    return Comparison(
        recommendation="Simulated, not measured on GPUs: " * simulated + sentence,
        winner=first[0].name if len(first) == 1 else None,
        tied=[standing.name for standing in first] if len(first) > 1 else None,
        basis=basis,
        simulated=simulated,
        rate=demand.rate,
        headroom=demand.headroom,
        ranking=standings + [Standing(name=name, unranked=why) for name, why in found.items() if isinstance(why, str)],
        cheapest_by_rate=_chart(offers, demand),
        differences=differences(spec, {entry.target.name: (entry.target.setup, entry.stage) for entry in ranked}),
        notes=_notes(spec, ranked, demand),
    )


def _like_the_first(spec: BenchmarkSpec) -> dict[str | None, bool]:
    """By judged stage, whether its workload is the first one's. Else the shortest requests would always win."""
    judged = [stage for stage in expand_stages(spec.load) if stage.judge]
    return {stage.name: stage.workload == judged[0].workload for stage in judged}


def _entry(spec: BenchmarkSpec, target: TargetResult, price: Price | None) -> _Entry | str:
    """The target's capacity, or why it has none."""
    capacity, alike = target.capacity, _like_the_first(spec)
    passing = [stage for stage in target.stages if stage.judged and stage.passed and alike.get(stage.name, True)]
    if capacity:
        passing = list(filter(None, [target.capacity_stage]))
    if not passing:
        return target.error.message if target.error else capacity.message if capacity else "no stage passed"
    if not (comparable := [stage for stage in passing if not flaw_of(target, stage)]):
        return str(flaw_of(target, passing[-1]))
    if not (proven := [stage for stage in comparable if stage.enough_samples]):
        return "its passing stages have too few requests for the objectives' percentiles; make them longer"
    stage = max(proven, key=lambda stage: stage.requests_per_second or 0)
    # A search's rate is free of one probe's arrival noise, but counts conversations where the workload has them.
    per_second = (capacity.rate if capacity and not has_conversations(spec) else None) or stage.requests_per_second
    if not per_second:
        return "no request finished within a passing stage's window"
    tolerance = min(0.9, (capacity.tolerance if capacity else None) or STAGE_TOLERANCE)
    return _Entry(target, stage, per_second, tolerance, not capacity or capacity.limited_by != "Server", price)


def _ranks(ranked: list[_Entry], basis: Basis, demand: Demand) -> dict[str, int]:
    """A target shares a better one's rank when, within both tolerances, it could be as good."""
    ranks: dict[str, int] = {}
    for leader in ranked:
        rank, worst = len(ranks) + 1, leader.score(basis, demand, error=-1) * (1 + 1e-9)
        if leader.target.name not in ranks:
            ranks = {
                entry.target.name: rank for entry in ranked if entry.score(basis, demand, error=1) <= worst
            } | ranks
    return ranks


def _standing(entry: _Entry, rank: int | None, demand: Demand, offers: list[Offer]) -> Standing:
    stage, offer = entry.stage, entry.offer(demand.headroom)
    tokens_per_s = entry.per_second * stage.output_tokens.mean if stage.output_tokens else None
    hosted = min((offer for offer in offers if not offer.scales), key=lambda offer: offer.per_request, default=None)
    unranked = "it has no price" if not entry.price else "its price is empty, or it did not count the priced tokens"
    if offer:
        unranked = f"it meets the objectives only up to {number(entry.per_second)} requests/s"
    return Standing(
        name=entry.target.name,
        rank=rank,
        unranked=None if rank else unranked,
        stage=stage.name,
        capacity_per_second=entry.per_second,
        lower_bound=entry.lower_bound,
        cost=cost_at(entry.per_second, tokens_per_s, stage, entry.price, entry.target.setup),
        replicas=offer.replicas(demand.rate) if offer and offer.scales and demand.rate else None,
        monthly_cost=MONTH_S * offer.cost_per_s(demand.rate) if offer and rank and demand.rate else None,
        break_even_per_second=break_even(offer, hosted) if offer and offer.scales and hosted else None,
    )


def _chart(offers: list[Offer], demand: Demand) -> list[Cheapest] | None:
    steps = [offer.usable_per_s for offer in offers if offer.scales]
    if len(offers) < 2 or not steps:
        return None
    return cheapest_by_rate(offers, max(REPLICAS_CHARTED * max(steps), 2 * (demand.rate or 0)))


def _notes(spec: BenchmarkSpec, ranked: list[_Entry], demand: Demand) -> list[str]:
    notes = []
    for entry in ranked:
        name, offer = entry.target.name, entry.offer(demand.headroom)
        tested = f"{number(entry.per_second)} requests/s"
        if offer and not offer.scales:
            if entry.lower_bound and (demand.rate or 0) > entry.per_second:
                notes.append(f"{name} was tested only up to {tested}; check its rate limits")
        elif entry.lower_bound:
            cure = entry.target.capacity.message if entry.target.capacity else "load.search finds the limit"
            notes.append(f"{name}'s capacity of {tested} is a lower bound, so it may rank better; {cure}")
    if not all(_like_the_first(spec).values()):
        notes.append("the stages have different workloads; only those with the first judged stage's are compared")
    if ranked and not any(any(entry.stage.goals()) for entry in ranked):
        notes.append("no objectives are set, so the ranking allows any latency")
    return notes


def _sentence(standings: list[Standing], basis: Basis, demand: Demand) -> str:
    first = [standing for standing in standings if standing.rank == 1]
    others = [standing for standing in standings if standing.rank and standing.rank > 1]
    if not first:
        return "No target can be recommended; the ranking gives each one's reason."
    load = f"{number(demand.rate)} requests/s" if demand.rate else "capacity"
    where = "" if basis == "Capacity" else f" at {load}"
    if any(standing.lower_bound for standing in first + others):
        where += ", judged by the loads tested"
    best = "has the highest capacity within" if basis == "Capacity" else "is the cheapest that meets"
    if len(first) > 1:
        tied = " and ".join(f"{standing.name} ({_terms(standing, basis)})" for standing in first)
        return f"{tied} tie{where}: the measurements cannot tell them apart."
    if not others:
        return f"{first[0].name} is the only ranked target that meets the objectives{where}: {_terms(first[0], basis)}."
    against = f"against {_terms(others[0], basis)} for {others[0].name}"
    return f"{first[0].name} {best} the objectives{where}: {_terms(first[0], basis)}, {against}."


def _terms(standing: Standing, basis: Basis) -> str:
    if standing.monthly_cost is not None:
        replicas = f" on {counted(standing.replicas, 'replica')}" if standing.replicas else ""
        return f"{number(standing.monthly_cost)} a month{replicas}"
    if basis == "CostAtCapacity" and standing.cost:
        return f"{number(standing.cost.per_thousand_requests or 0)} per 1,000 requests"
    return f"{number(standing.capacity_per_second or 0)} requests/s"
