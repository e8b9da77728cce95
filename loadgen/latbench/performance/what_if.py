"""Answers from a search's stored model, with no server: other objectives, other lengths, and a replica's load."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from latbench.errors import BadInput
from latbench.performance.prediction import Goal, LongRun
from latbench.performance.simulation import MAX_PERCENTILE, MODELLED_METRICS
from latbench.result.capacity import Capacity, ClassLengths, FittedModel
from latbench.result.formatting import percentile_name
from latbench.spec.objective import Objective

MIN_LENGTH_FACTOR, MAX_LENGTH_FACTOR = 0.5, 3
MAX_BATCH_FACTOR = 1.25
"""Times the largest batch that a probe reached."""
_REQUESTS = 20_000
_STEP_TIME_DOUBT = 0.015
_STEP_TIME_DOUBT_PER_DOUBLING = 0.02
_RUN_DOUBT = 0.03


class PredictedCapacity(NamedTuple):
    """Requests a second for the whole target. All are 0 if no rate meets the objectives."""

    rate: float
    low: float
    high: float
    binding: str


class ReplicaLoad(NamedTuple):
    """Averages for one replica."""

    running: float
    waiting: float
    kv_tokens: float
    """Without shared prefixes."""
    kv_share: float | None
    """None where the probes did not fill the KV cache, so that its size is not known."""


def _model_of(capacity: Capacity) -> FittedModel:
    if not capacity.model:
        why = capacity.why_no_model or "it is not from a finished search by rate of this version"
        raise BadInput(f"the result holds no model of the server ({why}); run a search with the new settings")
    return capacity.model


def mean_lengths(model: FittedModel) -> tuple[float, float]:
    """The mean prompt and output lengths that were probed, in tokens."""
    weights = [each.weight for each in model.classes]
    prompt_tokens = fmean([fmean(each.prompt_tokens) for each in model.classes], weights)
    return prompt_tokens, fmean([fmean(each.output_tokens) for each in model.classes], weights)


def _length_factor(name: str, asked: int | None, probed: float) -> float:
    factor = 1 if asked is None else asked / probed
    if not 0.99 * MIN_LENGTH_FACTOR <= factor <= 1.01 * MAX_LENGTH_FACTOR:
        raise BadInput(
            f"{name} of {asked:,} tokens are outside what the probes covered, which is"
            f" {MIN_LENGTH_FACTOR * probed:,.0f} to {MAX_LENGTH_FACTOR * probed:,.0f}; run a search with that length"
        )
    return factor


def _scaled(classes: Sequence[ClassLengths], prompt_factor: float, output_factor: float) -> list[ClassLengths]:
    """A shared prefix keeps its length."""
    return [
        ClassLengths(
            weight=each.weight,
            prompt_tokens=[max(1, round(tokens * prompt_factor)) for tokens in each.prompt_tokens],
            cached_tokens=each.cached_tokens,
            output_tokens=[max(1, round(tokens * output_factor)) for tokens in each.output_tokens],
        )
        for each in classes
    ]


def _goals(model: FittedModel, objectives: Sequence[Objective] | None) -> list[Goal]:
    probed = [
        Goal(each.name, each.metric, each.percentile, each.max_ms, each.class_index, each.correction)
        for each in model.objectives
    ]
    if objectives is None:
        return probed
    corrections = {goal.metric: goal.correction for goal in probed if goal.class_index is None}
    goals = []
    for objective in objectives:
        metric, percentile = objective.metric, objective.percentile
        name = f"{percentile_name(metric, percentile, None)} within {objective.max}"
        if metric not in MODELLED_METRICS or percentile > MAX_PERCENTILE:
            metrics = ", ".join(MODELLED_METRICS)
            raise BadInput(f"{name}: the model predicts only {metrics}, up to p{MAX_PERCENTILE}; run a search")
        goals.append(Goal(name, metric, percentile, objective.max.ms, None, corrections.get(metric, 1)))
    return goals


def _refuse_unless_covered(model: FittedModel, run: LongRun, rate: float, tokens_per_request: float) -> None:
    """A limit that no probe reached may lie anywhere above what they did reach."""
    server, covered = model.server, model.covered
    peak = run.occupancy(rate).peak_running
    if not server.max_sequences and peak > MAX_BATCH_FACTOR * covered.sequences:
        raise BadInput(
            f"that needs batches of {peak:,.0f} requests, and the probes reached only {covered.sequences:,};"
            " run a search with these settings"
        )
    if not server.kv_tokens and peak * tokens_per_request > MAX_BATCH_FACTOR * covered.kv_tokens:
        raise BadInput(
            f"that needs {peak * tokens_per_request:,.0f} tokens of KV cache, and the probes showed only that it holds"
            f" {covered.kv_tokens:,}; run a search with these settings"
        )


def predict_capacity(
    capacity: Capacity,
    objectives: Sequence[Objective] | None = None,
    prompt_tokens: int | None = None,
    output_tokens: int | None = None,
) -> PredictedCapacity:
    """The capacity under other objectives, or other mean lengths. What is None stays as it was in the search.

    Raises BadInput where there is no model, or the answer would lie outside what the probes covered.
    """
    model = _model_of(capacity)
    probed_prompt, probed_output = mean_lengths(model)
    prompt_factor = _length_factor("prompts", prompt_tokens, probed_prompt)
    output_factor = _length_factor("replies", output_tokens, probed_output)
    run = LongRun(model.server, _scaled(model.classes, prompt_factor, output_factor), _REQUESTS)
    rate, binding, slope = run.capacity(_goals(model, objectives))
    if rate:
        cached = fmean([fmean(each.cached_tokens) for each in model.classes], [each.weight for each in model.classes])
        held_tokens = max(1, prompt_factor * probed_prompt - cached) + output_factor * probed_output / 2
        _refuse_unless_covered(model, run, rate, held_tokens)
    doublings = abs(math.log2(prompt_factor)) + abs(math.log2(output_factor))
    # An error in the step time moves the load that the server can take, and also the latency at that load.
    step_time_doubt = (_STEP_TIME_DOUBT + _STEP_TIME_DOUBT_PER_DOUBLING * doublings) * (1 + 1 / slope)
    factor = math.exp(math.hypot(math.log1p(capacity.tolerance or 0), step_time_doubt, _RUN_DOUBT))
    return PredictedCapacity(rate, rate / factor, rate * factor, binding.name if binding else "growing queue")


def replica_load(
    capacity: Capacity, rate: float, prompt_tokens: int | None = None, output_tokens: int | None = None
) -> ReplicaLoad:
    """What one replica holds when the whole target gets `rate`. Raises BadInput, also where it cannot keep up."""
    model = _model_of(capacity)
    probed_prompt, probed_output = mean_lengths(model)
    prompt_factor = _length_factor("prompts", prompt_tokens, probed_prompt)
    output_factor = _length_factor("replies", output_tokens, probed_output)
    run = LongRun(model.server, _scaled(model.classes, prompt_factor, output_factor), _REQUESTS)
    if not 0 < rate < (saturation := run.saturation_rate()):
        raise BadInput(f"the rate must be above 0 and under {saturation:.3g} a second, where the server saturates")
    running, waiting, kv_tokens, _ = run.occupancy(rate)
    cache_size = model.server.kv_tokens
    return ReplicaLoad(running, waiting, kv_tokens, kv_tokens / cache_size if cache_size else None)
