"""Finds out before a run whether it could be compared with its baseline."""

from collections.abc import Iterator

from latbench.redaction import masked_spec
from latbench.regression.conditions import conditions_of, differing_fields, judged_stage_names
from latbench.regression.formatting import listed
from latbench.regression.history import History, Place
from latbench.result.run import Setup
from latbench.spec.benchmark import BenchmarkSpec

Conditions = dict[Place, list[dict[str, str]]]
"""By target and stage, the conditions of each run of the baseline."""


def _as_stored(spec: BenchmarkSpec) -> BenchmarkSpec:
    """The gate sees a result's spec, whose secrets are masked."""
    return BenchmarkSpec.model_validate(masked_spec(spec.model_dump(mode="json", exclude_none=True)))


def _recorded_conditions(spec: BenchmarkSpec, history: History) -> Conditions:
    recorded: Conditions = {}
    for run in history.with_target_renamed([target.name for target in spec.targets]).runs:
        for metrics in run.stages:
            recorded.setdefault((metrics.target, metrics.stage), []).append(metrics.comparison_key)
    return recorded


def _planned_conditions(spec: BenchmarkSpec, baseline: BenchmarkSpec) -> Conditions:
    """For a baseline that has no history."""
    is_lone_pair = len(spec.targets) == len(baseline.targets) == 1
    return {
        (spec.targets[0].name if is_lone_pair else target.name, stage): [
            conditions_of(baseline, target.name, stage, Setup())
        ]
        for target in baseline.targets
        for stage in judged_stage_names(baseline)
    }


def _differences(spec: BenchmarkSpec, known: Conditions, baseline: BenchmarkSpec | None) -> Iterator[str]:
    for (target, stage), runs in known.items():
        if target not in (each.name for each in spec.targets) or stage not in judged_stage_names(spec):
            continue
        planned = conditions_of(spec, target, stage, Setup())
        # The workload's digest covers the content of a file, which is not read until the run starts.
        names = ["load"] if spec.data_file else ["workload", "load"]
        matches_a_run = any(all(conditions.get(name) == planned[name] for name in names) for conditions in runs)
        fields = differing_fields(spec, target, stage, baseline) if baseline else []
        if fields and (spec.data_file or not matches_a_run):
            yield from fields
        elif not matches_a_run:
            yield from (f"the {name} of stage {stage}" for name in names if runs[-1].get(name) != planned[name])


def why_incomparable(spec: BenchmarkSpec, history: History, baseline: BenchmarkSpec | None) -> str | None:
    """`baseline` is the spec that the baseline is run with, if that is known. A history may hold others too."""
    spec = _as_stored(spec)
    known = _recorded_conditions(spec, history)
    if baseline:
        baseline = _as_stored(baseline)
        known = known or _planned_conditions(spec, baseline)
    planned = [(target.name, stage) for target in spec.targets for stage in judged_stage_names(spec)]
    if known and known.keys().isdisjoint(planned):
        theirs, ours = (listed(["/".join(place) for place in places]) for places in (known, planned))
        return f"it has {theirs}, and this spec has {ours}; give targets and load.stages the baseline's names"
    if differences := list(dict.fromkeys(_differences(spec, known, baseline))):
        return f"this spec changes {listed(differences)}; use the baseline's workload and load"
    return None
