"""Objectives in words."""

from latbench.regression.wording import number
from latbench.result.stage import ObjectiveOutcome


def objective_name(goal: ObjectiveOutcome) -> str:
    return f"p{goal.percentile:g} {goal.metric.upper()} within {goal.max_ms:g} ms"


def describe_objective(goal: ObjectiveOutcome) -> str:
    observed = "no successful request holds it" if goal.observed_ms is None else f"{number(goal.observed_ms)} ms"
    doubt = "" if goal.enough_samples else f", from too few samples ({goal.samples})"
    return f"{'met' if goal.met else 'missed'}: {observed}{doubt}"
