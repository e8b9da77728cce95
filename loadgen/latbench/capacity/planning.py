"""Answers questions about a finished result with no server: the ranking under other conditions, and when to scale."""

from dataclasses import replace
from typing import NamedTuple

from latbench.errors import BadInput
from latbench.performance.what_if import (
    PredictedCapacity,
    Question,
    ReplicaLoad,
    goals_of,
    length_factors,
    model_of,
    predict_capacity,
    replica_load,
)
from latbench.result.base import clip
from latbench.result.cost import Comparison
from latbench.result.formatting import listed
from latbench.result.run import Result, TargetResult
from latbench.result.stage import Lengths
from latbench.spec.benchmark import BenchmarkSpec, Demand
from latbench.spec.target import Price
from latbench.verdict.candidates import Candidate, Excluded, candidate_for, stages_with_other_workloads
from latbench.verdict.cost import replicas_of
from latbench.verdict.pricing import reprice
from latbench.verdict.ranking import rank_candidates


class Answer(NamedTuple):
    comparison: Comparison
    candidates: dict[str, Candidate]
    """The targets that have a capacity, by name."""


class ScalePoint(NamedTuple):
    """One replica at the most load that leaves it its headroom. Figures are averages."""

    rate: float
    free_share: float
    in_flight: float
    """Running or waiting."""
    predicted: ReplicaLoad | None
    """None where there is no model. `in_flight` then comes from a measured stage."""
    replicas: int | None
    """How many the demand needs."""


def _times(lengths: Lengths | None, factor: float) -> Lengths | None:
    return lengths and lengths.model_copy(update={"mean": lengths.mean * factor})


def _predict(target: TargetResult, question: Question) -> PredictedCapacity:
    if not target.capacity:
        raise BadInput("it was measured by stages, which give no model of the server; run it with load.search")
    return predict_capacity(target.capacity, question, target.setup.max_model_len)


def _at_prediction(measured: Candidate, predicted: PredictedCapacity, question: Question) -> Candidate:
    """As if a search had found the predicted capacity. The lengths count where tokens have a price."""
    stage, capacity = measured.stage, measured.target.capacity
    assert capacity
    prompt_factor, output_factor = length_factors(model_of(capacity), question)
    lengths = {
        "prompt_tokens": _times(stage.prompt_tokens, prompt_factor),
        "output_tokens": _times(stage.output_tokens, output_factor),
    }
    return replace(
        measured,
        target=measured.target.model_copy(update={"capacity": capacity.model_copy(update={"rate": predicted.rate})}),
        stage=stage.model_copy(update=lengths),
        per_second=predicted.rate,
        tolerance=max(predicted.high / predicted.rate - 1, 1 - predicted.low / predicted.rate),
        predicted=True,
    )


def _conditions(targets: list[TargetResult], question: Question) -> str:
    model = next(target.capacity.model for target in targets if target.capacity and target.capacity.model)
    parts = [goal.name for goal in goals_of(model, question)] or ["no objectives"]
    for name, tokens in (("prompts", question.prompt_tokens), ("replies", question.output_tokens)):
        if tokens:
            parts.append(f"{name} of {tokens:,} tokens")
    return listed(parts)


def answer(result: Result, spec: BenchmarkSpec, question: Question) -> Answer:
    """At the spec's prices. Raises BadInput if the question has to be refused for every target."""
    targets = reprice(result, spec).targets
    prices = {target.name: target.price for target in spec.targets}
    found = {target.name: candidate_for(spec, target, prices.get(target.name)) for target in targets}
    predictions: dict[str, PredictedCapacity] = {}
    refusals = []
    for target in targets if any(question) else []:
        measured = found[target.name]
        try:
            if isinstance(measured, Excluded):
                raise BadInput(measured.reason)
            predictions[target.name] = predicted = _predict(target, question)
        except BadInput as refusal:
            found[target.name] = Excluded(f"no prediction, as {refusal}", undecided=True)
            refusals.append(f"{target.name}: no prediction, as {refusal}")
            continue
        if predicted.rate:
            found[target.name] = _at_prediction(measured, predicted, question)
        else:
            found[target.name] = Excluded(f"it is predicted to miss {predicted.binding} at any load", undecided=False)
    if refusals and not predictions:
        raise BadInput("\n".join(refusals))

    comparison = rank_candidates(spec, targets, found, cancelled=result.verdict.phase == "Cancelled")
    if predictions:
        comparison.predicted_for = clip(_conditions(targets, question))
        comparison.recommendation = clip(f"Predicted, not measured. {comparison.recommendation}")
    for standing in comparison.ranking:
        if (prediction := predictions.get(standing.name)) and prediction.rate:
            standing.stage = None
            standing.capacity_low, standing.capacity_high = prediction.low, prediction.high
            standing.binding = prediction.binding
    candidates = {name: each for name, each in found.items() if isinstance(each, Candidate)}
    return Answer(Comparison.model_validate(comparison.stored()), candidates)


def _measured_latency_s(spec: BenchmarkSpec, candidate: Candidate, rate: float) -> float:
    """The mean at the heaviest steady load up to this rate. It errs low, so replicas are added early."""
    target = candidate.target
    lighter = [
        (stage.requests_per_second, stage.e2e_ms.mean / 1e3)
        for stage in target.steady_stages
        if stage.passed and stage.e2e_ms and stage.requests_per_second and stage.requests_per_second <= rate
        if target.capacity or (stage.judged and stage.name not in stages_with_other_workloads(spec))
    ]
    if not lighter:
        raise BadInput("no stage passed at or below that load; add one with a lower rate, or use load.search")
    return max(lighter)[1]


def scale_point(spec: BenchmarkSpec, candidate: Candidate, question: Question) -> ScalePoint:
    """Raises BadInput where the result does not show it."""
    if candidate.price and not candidate.rents_gpus:
        raise BadInput("it is billed by use, and has no replicas to scale")
    demand, target = spec.demand or Demand(), candidate.target
    offer = replace(candidate, price=Price(per_gpu_hour=0)).sizing_offer(demand)
    if not offer:
        raise BadInput("it was measured only at a fixed concurrency; measure it with a rate")
    free_share = candidate.free_share(demand.headroom)
    rate = candidate.per_second * (1 - free_share)
    needed = offer.replicas(demand.rate) if demand.rate else None
    replicas = replicas_of(candidate.stage, target.setup)
    if target.capacity and (model := target.capacity.model):
        if model.server.replicas != round(replicas):
            raise BadInput(
                f"its token times show {model.server.replicas} engines in {replicas:g} replicas; measure one"
            )
        load = replica_load(model, rate, question)
        return ScalePoint(rate / replicas, free_share, load.running + load.waiting, load, needed)
    in_flight = rate * _measured_latency_s(spec, candidate, rate)
    return ScalePoint(rate / replicas, free_share, in_flight / replicas, None, needed)
