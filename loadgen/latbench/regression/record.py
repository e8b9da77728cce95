"""Adds judged runs to a history, and keeps it to size."""

from collections import defaultdict

from latbench.regression.baseline import LEVEL_RUNS, baseline_of
from latbench.regression.confirmation import with_second_values
from latbench.regression.gate import record_before_gate
from latbench.regression.history import MAX_RUNS, History, RunRecord
from latbench.regression.stage_metrics import record_of_stages
from latbench.result.base import clip
from latbench.result.regression import Finding
from latbench.result.run import Result
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.stages import expand_stages

MAX_OLD_RUNS = 2 * LEVEL_RUNS


def with_outcomes(run: RunRecord, findings: list[Finding]) -> RunRecord:
    """The run with the gate's outcomes, which decide what later baselines are made of."""
    by_stage = defaultdict(list)
    for finding in findings:
        by_stage[finding.target, finding.stage].append(finding)
    stages = []
    for metrics in run.stages:
        stage_findings = by_stage[metrics.place]
        # The errors are half of a history's size, and only a level's first runs need theirs.
        is_settled = stage_findings and all(
            finding.runs == LEVEL_RUNS and finding.outcome == "Unchanged" for finding in stage_findings
        )
        update = {
            "regressed": [finding.figure for finding in stage_findings if finding.outcome == "Regressed"],
            "improved": [finding.figure for finding in stage_findings if finding.outcome == "Improved"],
            "errors": {} if is_settled else metrics.errors,
        }
        stages.append(with_second_values(metrics, stage_findings).model_copy(update=update))
    return run.model_copy(update={"stages": stages})


def run_record_of(result: Result) -> RunRecord:
    """What the history keeps of a gated result."""
    verdict, regression = result.verdict, result.regression
    unjudged = (regression.unjudged or []) if regression else []
    # A run whose baseline could not be read was not judged at all, so its figures must not join that baseline.
    was_judged = verdict.phase != "Error" or unjudged
    run = record_before_gate(result) if was_judged else record_of_stages(result, [])
    for each in unjudged:
        run.unjudged.setdefault(each.target, {}).setdefault(each.stage, []).extend(each.figures)
    causes = [] if verdict.passed else verdict.reasons[:1]
    if regression and (verdict.passed or regression.reasons):
        causes.append(regression.summary)
    run.summary = clip(" ".join(dict.fromkeys(causes)))
    return with_outcomes(run, regression.findings if regression else [])


def retained_history(history: History) -> History:
    """The latest runs, and the older ones that a baseline rests on: a regression must not outlast them."""
    old, recent = history.runs[:-MAX_RUNS], history.runs[-MAX_RUNS:]
    if not old:
        return history
    latest = {metrics.place: metrics for run in history.runs for metrics in run.stages}
    needed = set()
    for metrics in latest.values():
        earlier = history.of_stage(metrics)
        for figure in {figure for _, stage in earlier for figure in stage.values}:
            needed |= {id(each.run) for each in baseline_of(figure, metrics, earlier).level}
    # Without the acceptance that began it, a level would join the one before.
    kept = [run for run in old if id(run) in needed or run.accepted]
    return History(runs=kept[-MAX_OLD_RUNS:] + recent)


def unresolved(history: History, spec: BenchmarkSpec) -> RunRecord | None:
    """The latest run with a regression that no later run has cleared, in a stage that the spec still has."""
    target_names = {target.name for target in spec.targets}
    stage_names = {stage.name for stage in expand_stages(spec.load)}
    cleared = set()
    for run in reversed(history.runs):
        if run.accepted:
            break
        for metrics in run.stages:
            is_in_spec = metrics.target in target_names and (not stage_names or metrics.stage in stage_names)
            if is_in_spec and metrics.regressed and metrics.place not in cleared:
                return run
            # A stage that was judged only in part does not show that its regression is gone.
            if not run.unjudged_figures(metrics):
                cleared.add(metrics.place)
    return None
