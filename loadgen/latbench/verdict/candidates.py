"""The load at which each target meets the objectives, and what it costs there."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from latbench.plan.request_classes import has_conversations
from latbench.result.cost import Basis
from latbench.result.formatting import is_inconclusive
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.demand import Demand
from latbench.spec.stages import expand_stages
from latbench.spec.target import Price
from latbench.verdict.comparability import why_not_comparable, why_unmeasured
from latbench.verdict.cost import Offer, rent_per_s, replicas_of, request_price, searched_rate, unknown_gpu_count
from latbench.verdict.diagnosis import falls_behind

STAGE_TOLERANCE = 0.02
"""How far a throughput is taken to be off where no search states it."""
MAX_TOLERANCE = 0.9


class Excluded(NamedTuple):
    """Why a target has no load to be ranked by."""

    reason: str
    undecided: bool
    """False only if it was measured, and missed the objectives."""


@dataclass(frozen=True)
class Candidate:
    """A target with a load at which it meets the objectives."""

    target: TargetResult
    stage: StageResult
    price: Price | None
    per_second: float
    tolerance: float | None
    """As the search states it."""
    lower_bound: bool
    cut_short: str | None
    """Why the measurement that should have found its limit did not, with the cure."""
    failing_per_second: float | None
    """The lowest heavier load that failed, as requests offered."""

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def open_loop(self) -> bool:
        return not self.stage.load.concurrency

    @property
    def rents_gpus(self) -> bool:
        return bool(self.price and self.price.per_gpu_hour is not None)

    def free_share(self, headroom: float) -> float:
        """A fleet keeps free at least as much as the capacity may be off by."""
        return max(headroom, min(self.tolerance or 0, MAX_TOLERANCE))

    def offer(self, free_share: float) -> Offer | None:
        if not self.price or (per_request := request_price(self.stage, self.price)) is None:
            return None
        usable = self.per_second * (1 - free_share)
        if not self.rents_gpus:
            showed_no_limit = self.lower_bound and self.failing_per_second is None
            return Offer(self.name, per_request, 0, math.inf if showed_no_limit else usable, scales=False)
        replicas = replicas_of(self.stage, self.target.setup)
        rent = rent_per_s(self.stage, self.price, self.target.setup)
        return Offer(self.name, per_request, rent / replicas, usable / replicas, True, measured_replicas=replicas)

    def sizing_offer(self, demand: Demand) -> Offer | None:
        """None also where the target has a limit that only a closed loop measured.

        Users who wait for each reply never arrive in bursts, so they get a throughput that no arrival rate can.
        """
        offer = self.offer(self.free_share(demand.headroom))
        return offer if offer and (self.open_loop or offer.usable_per_s == math.inf) else None

    def score(self, basis: Basis, demand: Demand) -> float:
        """Lower is better."""
        if basis == "Capacity":
            return 1 / self.per_second
        if not (offer := self.sizing_offer(demand) if demand.rate else self.offer(0)):
            return math.inf
        if demand.rate:
            return offer.cost_per_s(demand.rate)
        return offer.per_request + offer.rent_per_s / offer.usable_per_s

    def at(self, per_second: float) -> "Candidate":
        """As if this were its exact capacity."""
        return replace(self, per_second=per_second, tolerance=None)

    def worst_score(self, basis: Basis, demand: Demand) -> float:
        lowest = self.per_second * (1 - min(self.tolerance or STAGE_TOLERANCE, MAX_TOLERANCE))
        return max(self.score(basis, demand), self.at(lowest).score(basis, demand))

    def best_score(self, basis: Basis, demand: Demand) -> float:
        highest = math.inf if self.cut_short else self.per_second * (1 + (self.tolerance or STAGE_TOLERANCE))
        return self.at(highest).score(basis, demand)


def stages_like_the_first(spec: BenchmarkSpec) -> dict[str | None, bool]:
    """By judged stage, whether its workload is the first one's. Else the shortest requests would always win."""
    judged = [stage for stage in expand_stages(spec.load) if stage.judge]
    return {stage.name: stage.workload == judged[0].workload for stage in judged}


def _from_search(spec: BenchmarkSpec, target: TargetResult, price: Price | None) -> Candidate | Excluded:
    capacity, stage = target.capacity, target.capacity_stage
    assert capacity
    if flaw := why_not_comparable(target, stage):
        return Excluded(flaw, undecided=True)
    if not stage:
        missed = capacity.limited_by == "LowestLoad" and all(map(_surely_failed, target.stages[-1:]))
        return Excluded(capacity.message, undecided=not missed)
    per_second = searched_rate(spec, target, stage) or stage.requests_per_second
    if not (per_second and stage.enough_samples):
        return Excluded("its passing probe has too few requests; raise load.search.timeLimit", undecided=True)
    lower_bound = capacity.limited_by != "Server"
    cut_short = capacity.message if lower_bound and capacity.first_failing is None else None
    failing = None if cut_short else _lowest_failing(target.stages, stage)
    return Candidate(target, stage, price, per_second, capacity.tolerance, lower_bound, cut_short, failing)


def _unfair_failure(stage: StageResult) -> str | None:
    """What may have failed a stage that the server would have passed."""
    causes = [problem for problem in stage.problems if problem.kind == "OtherTraffic" and problem.misleads]
    missed = [why_unmeasured(stage, goal) for _, goal in stage.goals() if not goal.met]
    if all(missed):
        causes += filter(None, missed)
    return causes[0].message if causes else None


def _surely_failed(stage: StageResult) -> bool:
    return stage.valid and not stage.passed and not is_inconclusive(stage) and not _unfair_failure(stage)


def _queue_grew(stage: StageResult) -> bool:
    return stage.valid and (falls_behind(stage) or any(problem.kind == "Overloaded" for problem in stage.problems))


def _uncertainty(target: TargetResult, stage: StageResult) -> str | None:
    """Why a stage that did not surely fail establishes no capacity, if it does not."""
    if flaw := why_not_comparable(target, stage) or _unfair_failure(stage):
        return flaw
    if not stage.enough_samples:
        return "its passing stages have too few requests for the objectives' percentiles; raise their duration"
    if not stage.requests_per_second:
        return "no request finished within a passing stage's window; raise its duration"
    return None


def _sizing_stages(stages: list[StageResult]) -> list[StageResult]:
    """The stages that are most like real arrivals: open loop before closed, and random before evenly spaced."""
    open_loop = [stage for stage in stages if not stage.load.concurrency]
    random = [stage for stage in open_loop if stage.load.arrivals != "Constant"]
    return random or open_loop or stages


def _steady_rate(stage: StageResult) -> float | None:
    return stage.load.rate if stage.load.ramp_to is None else None


def _from_stages(spec: BenchmarkSpec, target: TargetResult, price: Price | None) -> Candidate | Excluded:
    if flaw := why_not_comparable(target, None):
        return Excluded(flaw, undecided=True)
    alike, sizes_a_rate = stages_like_the_first(spec), bool(spec.demand and spec.demand.rate)
    stages = judged = [stage for stage in target.stages if stage.judged and alike.get(stage.name, True)]
    if not stages:
        return Excluded("it has no judged stage", undecided=True)
    if sizes_a_rate:
        stages = _sizing_stages(stages)
        # A pass above a rate that failed was luck, or had smoother arrivals. A growing queue fails given time.
        failed = [stage for stage in stages if _surely_failed(stage) or _queue_grew(stage)]
        lowest_failing = min(filter(None, map(_steady_rate, failed)), default=math.inf)
        stages = [stage for stage in stages if (_steady_rate(stage) or 0) < lowest_failing]
    uncertainties = [(stage, _uncertainty(target, stage)) for stage in stages if not _surely_failed(stage)]
    if not uncertainties:
        passed = any(stage.passed and stage.judged for stage in target.stages)
        reason = "no stage passed below a rate that failed or had a growing queue; add a lower rate"
        return Excluded(reason if passed and sizes_a_rate else "no stage passed", undecided=False)
    if not (proven := [stage for stage, uncertainty in uncertainties if not uncertainty]):
        return Excluded(str(uncertainties[-1][1]), undecided=True)
    best = max(proven, key=lambda stage: stage.requests_per_second or 0)
    per_second = best.requests_per_second or 0
    heavier = (
        f"{stage.name}: {uncertainty}"
        for stage, uncertainty in uncertainties
        if uncertainty and _load(stage) > _load(best)
    )
    cut_short = next(heavier, None)
    if sizes_a_rate and not has_conversations(spec):
        # A window can finish a few more requests than it was sent.
        per_second = min(per_second, _steady_rate(best) or per_second)
    failing = _lowest_failing(judged, best)
    return Candidate(target, best, price, per_second, None, True, cut_short, failing)


def _lowest_failing(stages: list[StageResult], passing: StageResult) -> float | None:
    """A closed loop past the server's limit offers no more than before, so there the concurrency tells."""
    heavier = (
        stage
        for stage in stages
        if _load(stage) > _load(passing) or (stage.load.concurrency or 0) > (passing.load.concurrency or math.inf)
    )
    return min((_load(stage) for stage in heavier if _surely_failed(stage)), default=None)


def _load(stage: StageResult) -> float:
    return stage.client.offered_per_second or stage.requests_per_second or 0


def candidate(spec: BenchmarkSpec, target: TargetResult, price: Price | None) -> Candidate | Excluded:
    if unknown := unknown_gpu_count(target):
        return Excluded(unknown, undecided=True)
    return _from_search(spec, target, price) if target.capacity else _from_stages(spec, target, price)
