"""The capacity that a model gives once it is fitted to a search's probes, and how sure that is.

Distances between loads are natural logarithms. The constants are set by bench/capacity_study.py.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from latbench.performance.fit import fit
from latbench.performance.prediction import MAX_RATE_SHARE, Goal, LongRun, Prediction
from latbench.performance.replay import Replay, calibrated, correction, replay, request_errors, with_best_limits
from latbench.performance.steps import Observation
from latbench.result.capacity import (
    ClassLengths,
    Coverage,
    FittedModel,
    ModelledObjective,
    PredictedPoint,
    ServerModel,
)

ROUGH_RUN_REQUESTS = 6_000
LONG_RUN_REQUESTS = 120_000
_SIGMAS = 2.0
_RUN_ERROR = 0.01
_DRIFT = 0.005
"""How far a server's speed during a few minutes is taken to be from its average."""
_CORRECTION_UNCERTAINTY = 0.3
"""The share of a correction that may not carry over from the probes to a long run."""
_CURVE_RATE_SHARES = (0.25, 0.5, 0.7, 0.85, 1, 1.1)
_CURVE_REQUESTS = 30_000
_STORED_LENGTHS = 100


class Workload(NamedTuple):
    classes: list[ClassLengths]
    standard_error: float = 0
    """Of the work in a mean request, as a share, where the lengths are known only from the probes."""


class Estimate(NamedTuple):
    model: ServerModel
    goals: list[Goal]
    prediction: Prediction
    is_covered: bool
    """Whether the probes reached a limit of the engine, or else the largest batch that this rate needs."""
    request_error: float = 0
    """The median error of a replayed request's E2E latency."""
    shift: float = 0
    """How far the replays moved the capacity from where the steps alone put it."""
    sampling_error: float = math.inf
    """The part of the uncertainty that more probes would shrink."""
    uncertainty: float = math.inf


def coverage(observations: Sequence[Observation], rate: float) -> Coverage:
    replicas = [steps for observation in observations for steps in observation.timelines]
    return Coverage(
        rate=rate,
        sequences=round(max((steps.decoding + steps.prompts).max() for steps in replicas)),
        kv_tokens=round(max((steps.kv_tokens + steps.prompt_tokens).max() for steps in replicas)),
    )


def rough_estimate(observations: Sequence[Observation], workload: Workload, goals: list[Goal]) -> Estimate:
    """From the steps alone, and a short run."""
    model = fit(observations)
    run = LongRun(model, workload.classes, ROUGH_RUN_REQUESTS * model.replicas)
    prediction = run.capacity(goals)
    is_covered = bool(model.max_sequences or model.kv_tokens or not prediction.rate)
    if not is_covered:
        is_covered = run.occupancy(prediction.rate).peak_running <= coverage(observations, 0).sequences
    return Estimate(model, goals, prediction, is_covered)


def _with_stated_cache(model: ServerModel, kv_tokens: int, observations: Sequence[Observation]) -> ServerModel:
    """Unless the probes held more than the metrics state, as a model with sliding-window attention can."""
    kv_tokens -= max(int(observation.requests.cached_tokens.max()) for observation in observations)
    return (
        model.model_copy(update={"kv_tokens": kv_tokens}) if kv_tokens >= coverage(observations, 0).kv_tokens else model
    )


def corrected_estimate(
    observations: Sequence[Observation],
    checks: Sequence[Observation],
    workload: Workload,
    goals: list[Goal],
    guess: float,
    stated_kv_tokens: int | None,
) -> Estimate:
    """`checks` are those of the observations that were made near the capacity."""
    model = with_best_limits(fit(observations), observations)
    if stated_kv_tokens and not model.kv_tokens:
        model = _with_stated_cache(model, stated_kv_tokens, observations)
    model, replays = calibrated(model, checks)
    corrections = {goal.name: correction(replays, goal) for goal in goals}
    goals = [goal._replace(correction=math.exp(corrections[goal.name].log_ratio)) for goal in goals]
    prediction = LongRun(model, workload.classes, LONG_RUN_REQUESTS).capacity(goals, guess)
    log_ratio, ratio_error = corrections[prediction.binding.name] if prediction.binding else (0, 0)
    slope, log_slowdown = prediction.slope, math.log(model.slowdown)
    sampling_error = _SIGMAS * math.hypot(ratio_error / slope, workload.standard_error)
    # A slower server takes less load, and is also slower at that load.
    model_error = _SIGMAS * math.hypot(
        _RUN_ERROR,
        _DRIFT * (1 + 1 / slope),
        _CORRECTION_UNCERTAINTY * log_slowdown,
        _CORRECTION_UNCERTAINTY * log_ratio / slope,
    )
    below_saturation = 0 if prediction.binding else -math.log(MAX_RATE_SHARE)
    return Estimate(
        model,
        goals,
        prediction,
        is_covered=True,
        request_error=float(np.median(abs(request_errors(replays)))),
        shift=abs(log_slowdown) + abs(log_ratio) / max(1, slope),
        sampling_error=sampling_error,
        uncertainty=math.hypot(sampling_error, model_error) + below_saturation,
    )


def _shortened(table: list[int]) -> list[int]:
    """The means of equal parts, which keeps the mean of the whole."""
    if len(set(table)) == 1:
        return table[:1]
    repeated = np.repeat(np.sort(table), _STORED_LENGTHS)
    means: list[int] = np.rint(repeated.reshape(_STORED_LENGTHS, -1).mean(axis=1)).astype(int).tolist()
    return means


def _probe_point(stage: str, rate: float, replayed: Replay, goal: Goal) -> PredictedPoint | None:
    measured_ms, predicted_ms = replayed.values_ms(goal)
    if not len(measured_ms):
        return None
    measured, predicted = np.percentile([measured_ms, predicted_ms], goal.percentile, 1, method="inverted_cdf")
    return PredictedPoint(rate=rate, stage=stage, predicted_ms=predicted, measured_ms=measured)


def stored_model(
    estimate: Estimate, workload: Workload, probes: Mapping[tuple[str, float], Observation]
) -> FittedModel:
    """`probes` are by their stage's name and their rate."""
    replays = {probe: replay(estimate.model, observation) for probe, observation in probes.items()}
    run = LongRun(estimate.model, workload.classes, _CURVE_REQUESTS)
    saturation = run.saturation_rate()
    rates = [share * estimate.prediction.rate for share in _CURVE_RATE_SHARES] if estimate.goals else []
    curves_ms = {rate: run.figures_ms(rate, estimate.goals) for rate in rates if rate < saturation}
    objectives = [
        ModelledObjective(
            **goal._asdict(),
            probes=[point for probe, each in replays.items() if (point := _probe_point(*probe, each, goal))],
            curve=[PredictedPoint(rate=rate, predicted_ms=figures_ms[index]) for rate, figures_ms in curves_ms.items()],
        )
        for index, goal in enumerate(estimate.goals)
    ]
    classes = [
        ClassLengths(
            weight=each.weight,
            prompt_tokens=_shortened(each.prompt_tokens),
            cached_tokens=_shortened(each.cached_tokens),
            output_tokens=_shortened(each.output_tokens),
        )
        for each in workload.classes
    ]
    return FittedModel(
        server=estimate.model,
        classes=classes,
        covered=coverage(list(probes.values()), max(rate for _, rate in probes)),
        objectives=objectives,
        predicted_rate=estimate.prediction.rate,
        request_error=estimate.request_error,
    )
