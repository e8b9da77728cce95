"""Turns a finished capacity search into a trial, and predicts other batch limits from its model."""

from typing import NamedTuple

from latbench.performance.prediction import Goal, LongRun
from latbench.performance.what_if import Question, goals_of
from latbench.result.base import clip
from latbench.result.capacity import FittedModel
from latbench.result.run import TargetResult
from latbench.result.tuning import Predicted, Trial, TrialKind
from latbench.spec.managed import ManagedServer
from latbench.spec.search import Search
from latbench.tuning.candidates import BASELINE, Settings, baseline_value, candidates_of

_REQUESTS_IN_ALL, _MIN_REQUESTS, _MAX_REQUESTS = 120_000, 2_000, 12_000
"""The length of the model's runs, which bounds the time that the predictions take."""
_MEDIAN_E2E = Goal("median", "e2e", 50, 0)
_MAX_FAILURE_CHARACTERS = 400


class PlannedTrial(NamedTuple):
    candidate: int
    kind: TrialKind
    search: Search


def step_settings(server: ManagedServer, settings: Settings) -> Settings:
    """Those that may change the time of a step. Candidates that have the same ones share a model."""
    return tuple(value for axis, value in zip(server.tune_axes, settings, strict=True) if not axis.limit)


def batch_limits(server: ManagedServer, settings: Settings) -> dict[str, int]:
    """By their fields in a fitted model. A limit that is left to the engine is absent."""
    limits = {}
    for axis, chosen in zip(server.tune_axes, settings, strict=True):
        value = chosen or baseline_value(server, axis) or ""
        if axis.limit and value.isascii() and value.isdecimal() and int(value):
            limits[str(axis.limit)] = int(value)
    return limits


def _predictions(server: ManagedServer, trial: Trial, model: FittedModel) -> list[Predicted]:
    """Each is the trial's own figure times the change that the model shows, so most of the model's error cancels."""
    candidates, goals = candidates_of(server), goals_of(model, Question())
    tried = candidates[trial.candidate]
    others = {
        index: settings
        for index, settings in enumerate(candidates)
        if index not in (BASELINE, trial.candidate) and step_settings(server, settings) == step_settings(server, tried)
    }
    requests = min(max(_REQUESTS_IN_ALL // (len(others) + 1), _MIN_REQUESTS), _MAX_REQUESTS)

    def figures(settings: Settings) -> tuple[float, float]:
        run = LongRun(model.server.model_copy(update=batch_limits(server, settings)), model.classes, requests)
        rate = run.capacity(goals, model.predicted_rate).rate
        return rate, float(run.figures_ms(rate, [_MEDIAN_E2E])[0]) if rate else 0

    own_rate, own_ms = figures(tried) if others else (0, 0)
    predictions = []
    for index, settings in others.items() if own_rate else []:
        rate, e2e_ms = figures(settings)
        predictions.append(
            Predicted(
                candidate=index,
                rate=round(model.predicted_rate * rate / own_rate, 4),
                e2e_ms=round((trial.e2e_ms or own_ms) * e2e_ms / own_ms, 1) or None,
            )
        )
    return predictions


def record_trial(server: ManagedServer, planned: PlannedTrial, target: TargetResult, seconds: float) -> Trial:
    """May compute for half a minute. `server` is the target's own, with its `tune`."""
    trial = Trial(candidate=planned.candidate, kind=planned.kind, seconds=seconds)
    capacity, stage = target.capacity, target.capacity_stage
    if target.error or not capacity:
        failure = f"{target.error.reason}: {target.error.message}" if target.error else "it was not searched"
        trial.failure = clip(failure, _MAX_FAILURE_CHARACTERS)
    elif capacity.rate:
        trial.rate = capacity.model.predicted_rate if capacity.model else capacity.rate
        trial.tolerance = capacity.tolerance
        trial.lower_bound = (capacity.limited_by != "Server" and not capacity.first_failing) or None
        trial.e2e_ms = stage.e2e_ms.p50 if stage and stage.e2e_ms else None
        if capacity.model:
            trial.predicted = _predictions(server, trial, capacity.model) or None
    elif capacity.limited_by == "LowestLoad":
        trial.rate = 0
    else:
        trial.failure = clip(capacity.message, _MAX_FAILURE_CHARACTERS)
    return Trial.model_validate(trial.stored())
