"""Chooses the few figures of a result that go into the status, so that `kubectl describe` stays short."""

from typing import Any

from latbench.kube.api import Object
from latbench.kube.storage import pruned
from latbench.latency import HEADLINE_METRICS
from latbench.result.base import rounded
from latbench.result.cost import Comparison
from latbench.result.regression import Regression
from latbench.result.run import Result, TargetResult
from latbench.result.stage import Problem, StageResult
from latbench.verdict.headline import headline_stage

_TARGET_FIELDS = {"name", "passed", "error", "spend", "keptFrom"}
_SETUP_FIELDS = {
    *("simulated", "model", "server", "serverVersion", "image", "imageDigest"),
    *("replicas", "gpusPerReplica", "gpuProduct"),
}
_STAGE_KEYS = {
    *("name", "valid", "passed", "requestsPerSecond", "outputTokensPerSecond", "inputsPerSecond"),
    *("requests", "succeeded", "failed"),
    *(f"{metric}Ms" for metric in HEADLINE_METRICS),
    *("p50", "p95", "p99"),
}


def with_rounded_figures(value: Any) -> Any:
    """JSON with every figure rounded for reading."""
    if isinstance(value, dict):
        return {key: with_rounded_figures(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_rounded_figures(item) for item in value]
    return rounded(value) if isinstance(value, float) else value


def main_stage(result: Result, target: TargetResult) -> StageResult | None:
    """The stage that regressed; or else the one that the target is ranked by; or else its headline stage."""
    findings = result.regression.findings if result.regression else []
    ranking = result.comparison.ranking if result.comparison and len(result.targets) > 1 else []
    names = [
        *(finding.stage for finding in findings if (finding.target, finding.outcome) == (target.name, "Regressed")),
        *(standing.stage for standing in ranking if standing.name == target.name and standing.rank),
    ]
    return next(filter(None, map(target.stage, names)), None) or headline_stage(target)


def _weighty(problems: list[Problem]) -> Object:
    """The problems that bear on the verdict or on a comparison, as a field to add."""
    found = [problem.stored() for problem in problems if problem.effect != "Note"]
    return {"problems": found} if found else {}


def _stage_figures(stage: StageResult) -> Object:
    figures: Object = pruned(stage.stored(), keep=_STAGE_KEYS)
    return figures | _weighty(stage.problems)


def target_figures(result: Result, target: TargetResult, all_stages: bool) -> Object:
    """A search has only its main stage, whatever `all_stages` says. Its other probes answer nothing."""
    stages = target.stages
    if target.capacity or not all_stages:
        stages = [stage] if (stage := main_stage(result, target)) else []
    stored = target.model_copy(update={"stages": [], "confirmation": None}).stored()
    figures = {key: value for key, value in stored.items() if key in _TARGET_FIELDS} | _weighty(target.problems)
    figures["setup"] = pruned(stored["setup"], keep=_SETUP_FIELDS)
    figures["stages"] = list(map(_stage_figures, stages))
    if target.capacity:
        figures["capacity"] = pruned(stored["capacity"], drop={"model"})
    if target.confirmation and target.confirmation.error:
        figures["confirmation"] = {"error": target.confirmation.error.stored()}
    if target.tuning:
        figures["tuning"] = pruned(stored["tuning"], drop={"settings", "candidates", "trials"})
    shown: Object = with_rounded_figures(figures)
    return shown


def comparison_figures(comparison: Comparison) -> Object:
    shown: Object = with_rounded_figures(pruned(comparison.stored(), drop={"cheapestByRate"}))
    return shown


def regression_figures(regression: Regression) -> Object:
    """Only the figures that changed, or that did so in one of two runs."""
    changed = [one for one in regression.findings if one.outcome != "Unchanged" or one.confirmed is False]
    shown: Object = with_rounded_figures(regression.model_copy(update={"findings": changed}).stored())
    return shown
