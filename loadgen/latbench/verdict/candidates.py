"""Finds the load at which each target meets the objectives, and what it costs there."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from latbench.plan.request_classes import has_conversations
from latbench.reasons import ProblemKind
from latbench.result.cost import Basis
from latbench.result.formatting import is_inconclusive
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec, Demand
from latbench.spec.stages import expand_stages
from latbench.spec.target import Price
from latbench.verdict.comparability import why_not_comparable, why_unmeasured
from latbench.verdict.cost import (
    Offer,
    rent_per_s,
    rents_gpus,
    replicas_of,
    request_price,
    searched_rate,
    unknown_gpu_count,
)
from latbench.verdict.diagnosis import falls_behind

STAGE_TOLERANCE = 0.02
"""The assumed error of a stage's throughput, as a share. A search states its own."""
MAX_TOLERANCE = 0.9


class Excluded(NamedTuple):
    """Why a target has no load to be ranked by."""

    reason: str
    undecided: bool
    """False only if it was measured, and missed the objectives."""


class Split(NamedTuple):
    """Another number of GPUs for each replica, and what the demand would cost with it."""

    cost_per_s: float
    gpus: int


@dataclass(frozen=True)
class Candidate:
    """A target with a load at which it meets the objectives."""

    target: TargetResult
    stage: StageResult
    price: Price | None
    per_second: float
    tolerance: float | None
    """The error of the capacity as a share, if a search found it."""
    lower_bound: bool
    """Whether the target may take more than `per_second`."""
    why_limit_not_found: str | None
    """Set if a heavier load should have shown its limit and gave no sure answer. It says what to do."""
    failing_per_second: float | None
    """The lowest heavier load that failed, as requests offered."""
    predicted: bool = False
    """Whether `per_second` is a model's answer for conditions that were not measured."""

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def open_loop(self) -> bool:
        return not self.stage.load.concurrency

    @property
    def rents_gpus(self) -> bool:
        return rents_gpus(self.price)

    @property
    def never_failed(self) -> bool:
        return self.lower_bound and self.failing_per_second is None

    def free_share(self, headroom: float) -> float:
        """A fleet keeps free at least as much as the capacity may be off by."""
        return max(headroom, min(self.tolerance or 0, MAX_TOLERANCE))

    def offer(self, free_share: float) -> Offer | None:
        per_request = request_price(self.stage, self.price) if self.price else None
        if not self.price or per_request is None:
            return None
        usable = self.per_second * (1 - free_share)
        if not self.rents_gpus:
            return Offer(self.name, per_request, 0, math.inf if self.never_failed else usable, scales=False)
        replicas = replicas_of(self.stage, self.target.setup)
        rent = rent_per_s(self.stage, self.price, self.target.setup)
        return Offer(
            self.name, per_request, rent / replicas, usable / replicas, scales=True, measured_replicas=replicas
        )

    def sizing_offer(self, demand: Demand) -> Offer | None:
        """The offer to size a fleet by. None if only a fixed concurrency measured the target's limit.

        Users who wait for each reply never arrive in bursts, so they get a throughput that no arrival rate can.
        """
        offer = self.offer(self.free_share(demand.headroom))
        return offer if offer and (self.open_loop or offer.usable_per_s == math.inf) else None

    def score(self, basis: Basis, demand: Demand) -> float:
        """Lower is better."""
        if basis == "Capacity":
            return 1 / self.per_second
        offer = self.sizing_offer(demand) if demand.rate else self.offer(0)
        if not offer:
            return math.inf
        if demand.rate:
            return offer.cost_per_s(demand.rate)
        return offer.per_request + offer.rent_per_s / offer.usable_per_s

    def at(self, per_second: float) -> "Candidate":
        """As if this were its exact capacity."""
        return replace(self, per_second=per_second, tolerance=None)

    @property
    def relative_error(self) -> float:
        """How far its capacity may be from `per_second`, as a share."""
        return max(self.tolerance or STAGE_TOLERANCE, self.stage.sampling_error or 0)

    def worst_score(self, basis: Basis, demand: Demand) -> float:
        lowest = self.per_second * (1 - min(self.relative_error, MAX_TOLERANCE))
        return max(self.score(basis, demand), self.at(lowest).score(basis, demand))

    def best_score(self, basis: Basis, demand: Demand) -> float:
        highest = math.inf if self.why_limit_not_found else self.per_second * (1 + self.relative_error)
        split = self.cheaper_split(demand) if basis == "MonthlyCost" else None
        return min(self.at(highest).score(basis, demand), split.cost_per_s if split else math.inf)

    def cheaper_split(self, demand: Demand) -> Split | None:
        """The tuner's winner has the most capacity. For a small demand, a split into smaller replicas can cost less."""
        tuning, own_gpus = self.target.tuning, self.target.setup.gpus_per_replica
        offer = self.sizing_offer(demand)
        if not (tuning and own_gpus and demand.rate and offer and offer.scales) or self.predicted:
            return None
        splits = []
        for gpus, rate in tuning.rates_by_split().items():
            size = gpus / own_gpus
            other = replace(
                offer,
                rent_per_s=offer.rent_per_s * size,
                usable_per_s=offer.usable_per_s * size * rate / self.per_second,
                measured_replicas=offer.measured_replicas / size,
            )
            if size < 1 and (cost_per_s := other.cost_per_s(demand.rate)) < offer.cost_per_s(demand.rate) * (1 - 1e-9):
                splits.append(Split(cost_per_s, gpus))
        return min(splits, default=None)


def stages_with_other_workloads(spec: BenchmarkSpec) -> set[str | None]:
    """The judged stages whose workload is not the first one's. Were they ranked, the shortest requests would win."""
    judged = [stage for stage in expand_stages(spec.load) if stage.judge]
    return {stage.name for stage in judged if stage.workload != judged[0].workload}


def _from_search(spec: BenchmarkSpec, target: TargetResult, price: Price | None) -> Candidate | Excluded:
    capacity = target.capacity
    stage = target.capacity_stage
    assert capacity
    if target.tuning and target.tuning.winner is not None:
        # The error is that of a later trial. The winner's own search was complete.
        target = target.model_copy(update={"error": None})
    if reason := why_not_comparable(target, stage):
        return Excluded(reason, undecided=True)
    if not stage:
        missed = capacity.limited_by == "LowestLoad" and all(map(_surely_failed, target.stages[-1:]))
        return Excluded(capacity.message, undecided=not missed)
    if capacity.limited_by == "Client":
        return Excluded(capacity.message, undecided=True)
    per_second = searched_rate(spec, target, stage) or stage.requests_per_second
    if not (per_second and stage.enough_samples):
        return Excluded("its passing probe has too few requests; raise load.search.timeLimit", undecided=True)
    lower_bound = capacity.limited_by != "Server"
    why_limit_not_found = capacity.message if lower_bound and capacity.first_failing is None else None
    failing = None if why_limit_not_found else _lowest_failing(target.stages, stage)
    return Candidate(target, stage, price, per_second, capacity.tolerance, lower_bound, why_limit_not_found, failing)


def _unfair_failure(stage: StageResult) -> str | None:
    """What may have failed a stage that the server would have passed."""
    causes = [problem for problem in stage.problems if problem.kind == ProblemKind.OTHER_TRAFFIC and problem.misleads]
    # For each missed objective, the problem that left it unmeasured, or None if the server was really too slow.
    unmeasured = [why_unmeasured(stage, goal) for _, goal in stage.goals() if not goal.met]
    if all(unmeasured):
        causes += filter(None, unmeasured)
    return causes[0].message if causes else None


def _surely_failed(stage: StageResult) -> bool:
    return stage.valid and not stage.passed and not is_inconclusive(stage) and not _unfair_failure(stage)


def _queue_grew(stage: StageResult) -> bool:
    return stage.valid and (falls_behind(stage) or stage.has_problem(ProblemKind.OVERLOADED))


def _why_unproven(target: TargetResult, stage: StageResult) -> str | None:
    """For a stage that did not surely fail, why it still establishes no capacity. None if it does."""
    if reason := why_not_comparable(target, stage) or _unfair_failure(stage):
        return reason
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


def _below_first_failure(stages: list[StageResult]) -> list[StageResult]:
    """A pass above a rate that failed was luck. A rate with a growing queue counts as failed, as it would in time."""
    failed = [stage for stage in stages if _surely_failed(stage) or _queue_grew(stage)]
    lowest_failing = min(filter(None, map(_steady_rate, failed)), default=math.inf)
    return [stage for stage in stages if (_steady_rate(stage) or 0) < lowest_failing]


def _from_stages(spec: BenchmarkSpec, target: TargetResult, price: Price | None) -> Candidate | Excluded:
    if reason := why_not_comparable(target, None):
        return Excluded(reason, undecided=True)
    left_out = stages_with_other_workloads(spec)
    judged = [stage for stage in target.stages if stage.judged and stage.name not in left_out]
    if not judged:
        return Excluded("it has no judged stage", undecided=True)
    sizes_a_fleet = bool(spec.demand and spec.demand.rate)
    usable = _below_first_failure(_sizing_stages(judged)) if sizes_a_fleet else judged
    not_failed = [stage for stage in usable if not _surely_failed(stage)]
    if not not_failed:
        reason = "no stage passed"
        if sizes_a_fleet and any(stage.passed and stage.judged for stage in target.stages):
            reason += " below a rate that failed or had a growing queue; add a lower rate"
        return Excluded(reason, undecided=False)
    unproven = [(stage, why) for stage in not_failed if (why := _why_unproven(target, stage))]
    proven = [stage for stage in not_failed if not _why_unproven(target, stage)]
    if not proven:
        _, reason = unproven[-1]
        return Excluded(reason, undecided=True)
    best = max(proven, key=lambda stage: stage.requests_per_second or 0)
    per_second = best.requests_per_second or 0
    if sizes_a_fleet and not has_conversations(spec):
        # A window can finish a few more requests than it was sent.
        per_second = min(per_second, _steady_rate(best) or per_second)
    heavier_unproven = (
        f"{stage.name}: {why}" for stage, why in unproven if _offered_per_second(stage) > _offered_per_second(best)
    )
    return Candidate(
        target,
        best,
        price,
        per_second,
        tolerance=None,
        lower_bound=True,
        why_limit_not_found=next(heavier_unproven, None),
        failing_per_second=_lowest_failing(judged, best),
    )


def _lowest_failing(stages: list[StageResult], passing: StageResult) -> float | None:
    """The rate offered in the lightest stage that failed and was heavier than the passing one.

    Past the server's limit, more users offer no more requests. So a higher concurrency also counts as heavier.
    """
    heavier = (
        stage
        for stage in stages
        if _offered_per_second(stage) > _offered_per_second(passing)
        or (stage.load.concurrency or 0) > (passing.load.concurrency or math.inf)
    )
    return min((_offered_per_second(stage) for stage in heavier if _surely_failed(stage)), default=None)


def _offered_per_second(stage: StageResult) -> float:
    return stage.client.offered_per_second or stage.requests_per_second or 0


def candidate_for(spec: BenchmarkSpec, target: TargetResult, price: Price | None) -> Candidate | Excluded:
    if unknown := unknown_gpu_count(target):
        return Excluded(unknown, undecided=True)
    return _from_search(spec, target, price) if target.capacity else _from_stages(spec, target, price)
