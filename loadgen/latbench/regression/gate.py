"""Compares a result with earlier runs, and adds the outcome to its verdict."""

from collections import defaultdict

from latbench.latency import LATENCIES
from latbench.reasons import VerdictReason
from latbench.regression.changes import changes_of
from latbench.regression.findings import findings_of, largest_first
from latbench.regression.formatting import describe_change, describe_finding
from latbench.regression.history import History, RunRecord, metric_of, with_metric
from latbench.regression.methods import without_moved_figures
from latbench.regression.stage_metrics import StageToJudge, record_of_stages, stages_to_judge, was_measured_validly
from latbench.regression.unjudged import Review, explain_unjudged
from latbench.result.formatting import counted
from latbench.result.regression import Change, Finding, Regression
from latbench.result.run import Result, Verdict
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate

GATE_REASONS = (VerdictReason.REGRESSED, VerdictReason.NOTHING_COMPARED, VerdictReason.COMPARISON_INCOMPLETE)
"""The reasons for which the gate keeps a run from passing."""


def record_before_gate(result: Result) -> RunRecord:
    """What a history keeps of the run. It has its figures, whatever an earlier gate made of them."""
    if not was_measured_validly(result.model_copy(update={"verdict": _verdict_before_gate(result)})):
        return record_of_stages(result, [])
    return record_of_stages(result, stages_to_judge(result, BenchmarkSpec.model_validate(result.spec)))


def history_of(results: list[Result]) -> History:
    """Results that a user names as the baseline."""
    runs = []
    for result in results:
        run = record_before_gate(result)
        run.spec = BenchmarkSpec.model_validate(result.spec)
        runs.append(run)
    return History().merged(runs)


def _with_stand_ins(current: StageToJudge, history: History, settings: Gate) -> StageToJudge:
    """With the figures that a history does not store, where a comparison needs them: estimates, and repeats."""
    earlier = [old for _, old in history.of_stage(current.metrics)]
    values = dict(current.metrics.values)
    for figure, estimate in current.estimates.items():
        if any(old.key_of(figure) for old in earlier):
            values[figure] = estimate
    for metric, latency in LATENCIES.items():
        if not (current.stage and current.stage.is_repeat(metric)):
            continue
        if latency.repeats not in settings.metrics or any(old.has_metric(metric) for old in earlier):
            originals = [figure for figure in values if metric_of(figure) == latency.repeats]
            values |= {with_metric(figure, metric): values[figure] for figure in originals}
    return current._replace(metrics=current.metrics.model_copy(update={"values": values}))


def _findings(
    run: RunRecord, to_judge: list[StageToJudge], history: History, spec: BenchmarkSpec, settings: Gate
) -> list[Finding]:
    findings = findings_of(run, without_moved_figures(history, run, to_judge, spec), settings)
    estimated = {(*current.metrics.place, figure) for current in to_judge for figure in current.estimates}
    for finding in findings:
        # An estimate leaves out the failures, which would pass for a speed-up.
        if finding.outcome == "Improved" and (finding.target, finding.stage, finding.figure) in estimated:
            finding.outcome = "Unchanged"
    return findings


def _sentences(findings: list[Finding], changes: list[Change], outcome: str) -> list[str]:
    """One for each target, led by its largest change."""
    by_target = defaultdict(list)
    for finding in largest_first(findings):
        if finding.outcome == outcome:
            by_target[finding.target].append(finding)
    sentences = []
    for target, (worst, *rest) in by_target.items():
        more = f", and {counted(len(rest), 'more figure')}" if rest else ""
        target_changes = [change for change in changes if change.target == target]
        cause = ", ".join(map(describe_change, target_changes)) or "no change of the recorded set-up was seen"
        if target_changes and target_changes[0].since:
            cause = f"no change of the recorded set-up since a run that passed, and before that: {cause}"
        sentences.append(f"{describe_finding(worst)} on {target}/{worst.stage}{more}; {cause}")
    return sentences


def _review(result: Result, history: History, settings: Gate, required: bool) -> Review:
    spec = BenchmarkSpec.model_validate(result.spec)
    # A run that is in the history already is not its own baseline.
    others = [run for run in history.runs if run.key != (result.finished_at, result.name)]
    history = History(runs=others).with_target_renamed([target.name for target in result.targets])
    to_judge = [_with_stand_ins(current, history, settings) for current in stages_to_judge(result, spec)]
    run = record_of_stages(result, to_judge)
    return Review(spec, run, to_judge, history, _findings(run, to_judge, history, spec, settings), settings, required)


def _compare(review: Review) -> Regression:
    findings = review.findings
    unjudged, uncertainties, notes = explain_unjudged(review)
    if not findings and not unjudged:
        return Regression(outcome="NotCompared", summary=notes[0] if notes else "No figure is gated.", notes=notes)
    regressed_targets = {finding.target for finding in findings if finding.outcome == "Regressed"}
    targets = dict.fromkeys([*(finding.target for finding in findings), *(each.target for each in unjudged)])
    changes = [
        change
        for target in targets
        for change in changes_of(target, review.run, review.history, target in regressed_targets)
    ]
    reasons = _sentences(findings, changes, "Regressed") + uncertainties
    improvements = [f"Improved: {sentence}" for sentence in _sentences(findings, changes, "Improved")]
    without_history = sum(finding.method == "Intervals" for finding in findings)
    if without_history:
        notes.append(
            f"{without_history} of {len(findings)} figures have too little history to show their noise, "
            "which takes 10 runs. They were judged by the intervals within runs and a wider margin."
        )
    with_changes = f", with {', '.join(dict.fromkeys(map(describe_change, changes)))}" if changes else ""
    headlines = reasons or improvements or [f"No regression in {counted(len(findings), 'figure')}{with_changes}"]
    regression = Regression(
        outcome="Unchanged",
        summary=headlines[0],
        reasons=reasons,
        notes=improvements + notes,
        changes=changes,
        findings=findings,
        unjudged=unjudged or None,
    )
    if regressed_targets:
        regression.outcome = "Regressed"
    elif unjudged:
        regression.outcome = "Incomplete" if findings else "NotCompared"
    elif improvements:
        regression.outcome = "Improved"
    return regression


def _verdict_before_gate(result: Result) -> Verdict:
    """The verdict without an earlier comparison's part in it."""
    verdict, old = result.verdict, result.regression
    if old is None:
        return verdict
    update: dict[str, object] = {
        "reasons": [reason for reason in verdict.reasons if reason not in old.reasons],
        "notes": [note for note in verdict.notes if note not in old.notes],
    }
    if verdict.reason in GATE_REASONS:
        update |= {"passed": True, "phase": "Passed", "reason": VerdictReason.NO_REGRESSION}
    return verdict.model_copy(update=update)


def _apply_to_verdict(result: Result, regression: Regression, required: bool) -> Result:
    verdict = _verdict_before_gate(result)
    update: dict[str, object] = {}
    if verdict.passed and regression.outcome == "NotCompared" and (required or regression.unjudged):
        if not regression.reasons:
            regression.reasons = regression.notes or [regression.summary]
            regression.notes = []
        update = {"passed": False, "phase": "Error", "reason": VerdictReason.NOTHING_COMPARED}
    elif verdict.passed and regression.outcome == "Incomplete":
        update = {"passed": False, "phase": "Error", "reason": VerdictReason.COMPARISON_INCOMPLETE}
    elif verdict.passed and regression.outcome == "Regressed":
        update = {"passed": False, "phase": "Failed", "reason": VerdictReason.REGRESSED}
    reasons = regression.reasons + verdict.reasons if verdict.passed else verdict.reasons + regression.reasons
    verdict = verdict.model_copy(update=update | {"reasons": reasons, "notes": verdict.notes + regression.notes})
    return result.model_copy(update={"verdict": verdict, "regression": regression})


def _not_compared(cause: str) -> Regression:
    return Regression(outcome="NotCompared", summary=cause, notes=[cause])


def gate(result: Result, history: History, settings: Gate, *, required: bool = False) -> Result:
    """A run never passes if a figure that has a baseline could not be compared with it.

    With `required`, nor does one that had nothing to be compared with, or any rollout would pass.
    """
    result = result.model_copy(update={"verdict": _verdict_before_gate(result), "regression": None})
    if not was_measured_validly(result):
        cause = f"The run is neither compared nor added to the baseline, as it ended with {result.verdict.reason}."
        return _apply_to_verdict(result, _not_compared(cause), required=True)
    return _apply_to_verdict(result, _compare(_review(result, history, settings, required)), required)


def without_baseline(result: Result, cause: str) -> Result:
    """The result of a run whose baseline could not be read."""
    return _apply_to_verdict(result, _not_compared(cause), required=True)
