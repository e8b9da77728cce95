"""Turns a finished capacity search into a trial, and predicts other batch limits from its model."""

from typing import NamedTuple

import numpy as np

from latbench.performance.prediction import Goal, LongRun
from latbench.performance.what_if import Question, goals_of
from latbench.result.base import clip
from latbench.result.capacity import Curve, FittedModel, ServerModel
from latbench.result.run import TargetResult
from latbench.result.tuning import Predicted, Trial, TrialKind
from latbench.spec.managed import ManagedServer
from latbench.spec.search import Search
from latbench.tuning.candidates import BASELINE, Settings, baseline_value, candidates_of

_REQUESTS_IN_ALL, _MIN_REQUESTS, _MAX_REQUESTS = 120_000, 2_000, 12_000
"""The length of the model's runs, which bounds the time that the predictions take."""
_MEDIAN_E2E = Goal("median", "e2e", 50, 0)
_MAX_DISAGREEMENT = 1.04
"""The factor between the capacities of two models that both explain a trial's steps."""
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


def _with_proportional_steps(model: FittedModel, limited: ServerModel) -> ServerModel | None:
    """The server if a step of its token limit costs as much for each token as the nearest step that the trial saw.

    Steps of one size do not tell a cost for each step from one for each token. None if the trial saw such steps.
    """
    step_time, limit = limited.step_time, limited.max_step_tokens
    counts, ms = step_time.by_tokens.counts, step_time.by_tokens.ms
    shortest_prompt = min(min(each.prompt_tokens) - max(each.cached_tokens) for each in model.classes)
    nearest = min(max(limit, shortest_prompt), counts[-1])
    if nearest == limit:
        return None
    full_step_ms = (float(np.interp(nearest, counts, ms)) + step_time.prefill_ms) * limit / nearest
    # Steps that only decode were seen, up to the largest batch.
    kept = sum(count <= (nearest if limit > nearest else min(model.covered.sequences, limit - 1)) for count in counts)
    curve = Curve(
        counts=[*counts[:kept], limit], ms=[*ms[:kept], max(ms[kept - 1], full_step_ms - step_time.prefill_ms)]
    )
    return limited.model_copy(update={"step_time": step_time.model_copy(update={"by_tokens": curve})})


def _predictions(server: ManagedServer, trial: Trial, model: FittedModel) -> list[Predicted]:
    """Each is the trial's own figure times the change that the model shows, so most of the model's error cancels.

    A candidate gets none if it may beat the trial, and its capacity depends on steps of a size that were not seen.
    """
    candidates, goals = candidates_of(server), goals_of(model, Question())
    tried = candidates[trial.candidate]
    others = {
        index: settings
        for index, settings in enumerate(candidates)
        if index not in (BASELINE, trial.candidate) and step_settings(server, settings) == step_settings(server, tried)
    }
    requests = min(max(_REQUESTS_IN_ALL // (len(others) + 1), _MIN_REQUESTS), _MAX_REQUESTS)

    def with_limits(settings: Settings) -> ServerModel:
        return model.server.model_copy(update=batch_limits(server, settings))

    def figures(limited: ServerModel) -> tuple[float, float]:
        run = LongRun(limited, model.classes, requests)
        rate = run.capacity(goals, model.predicted_rate).rate
        return rate, float(run.figures_ms(rate, [_MEDIAN_E2E])[0]) if rate else 0

    own = with_limits(tried)
    own_rate, own_ms = figures(own) if others else (0, 0)
    predictions = []
    for index, settings in others.items() if own_rate else []:
        limited = with_limits(settings)
        rate, e2e_ms = figures(limited)
        if limited.max_step_tokens != own.max_step_tokens and (other := _with_proportional_steps(model, limited)):
            low, high = sorted([rate, LongRun(other, model.classes, requests).capacity(goals, rate).rate])
            if high > _MAX_DISAGREEMENT * max(low, own_rate):
                continue
        predictions.append(
            Predicted(
                candidate=index,
                rate=round(model.predicted_rate * rate / own_rate, 4),
                e2e_ms=round((trial.e2e_ms or own_ms) * e2e_ms / own_ms, 1) or None,
            )
        )
    return predictions


def record_trial(server: ManagedServer, planned: PlannedTrial, target: TargetResult, seconds: float) -> Trial:
    """May compute for a minute. `server` is the target's own, with its `tune`."""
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
