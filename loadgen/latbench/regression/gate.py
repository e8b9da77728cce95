"""Compares a result with earlier runs, and adds the outcome to its verdict."""

from collections import defaultdict
from collections.abc import Iterator

from latbench.latency import LATENCIES
from latbench.reasons import VerdictReason
from latbench.regression.baseline import OUTVOTING_RUNS, baseline_of
from latbench.regression.changes import changes_of
from latbench.regression.confirmation import apply_confirmations, with_second_values
from latbench.regression.findings import baseline_runs_of, findings_of, largest_first
from latbench.regression.formatting import describe_change, describe_finding
from latbench.regression.history import History, RunRecord, metric_of, with_metric
from latbench.regression.methods import without_moved_figures
from latbench.regression.stage_metrics import StageToJudge, record_of_stages, stages_to_judge, was_measured_validly
from latbench.regression.unjudged import NEW_BASELINE, Review, explain_unjudged
from latbench.result.formatting import counted
from latbench.result.regression import Change, Finding, Regression
from latbench.result.run import Result, Verdict
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate
from latbench.verdict.rules import server_failures

GATE_REASONS = (
    VerdictReason.REGRESSED,
    VerdictReason.UNCONFIRMED,
    VerdictReason.NOTHING_COMPARED,
    VerdictReason.COMPARISON_INCOMPLETE,
)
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
        findings = result.regression.findings if result.regression else []
        run.stages = [with_second_values(metrics, findings) for metrics in run.stages]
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


def _second_stages(result: Result, review: Review) -> list[StageToJudge]:
    targets = [target.confirmation for target in result.targets if target.confirmation]
    names = {target.name for target in targets}
    stages = stages_to_judge(result.model_copy(update={"targets": targets}), review.spec) if targets else []
    return [_with_stand_ins(each, review.history, review.settings) for each in stages if each.target.name in names]


def _second_failures(result: Result, spec: BenchmarkSpec) -> dict[str, str]:
    seconds = [target.confirmation for target in result.targets if target.confirmation]
    return {second.name: causes[0].message for second in seconds if (causes := server_failures(second, spec))}


def _notes_on_freaks(review: Review, findings: list[Finding]) -> Iterator[str]:
    """What to know about a run, or a baseline, that was unlike the others."""
    stages = {metrics.place: metrics for metrics in review.run.stages}
    for (target, stage), metrics in stages.items():
        own = largest_first([each for each in findings if (each.target, each.stage) == (target, stage)])
        regressed = [each for each in own if each.outcome == "Regressed"]
        if not regressed and (dismissed := [each for each in own if each.confirmed is False]):
            yield f"{target}/{stage} was measured again, and did not regress again: {describe_finding(dismissed[0])}."
        if not review.required and regressed and all(each.runs == 1 for each in regressed):
            yield (
                f"The baseline of {target}/{stage} is one run, which may have been unusually good. If {OUTVOTING_RUNS}"
                " runs in a row regress with its set-up, and without more errors, they take its place."
            )
        new = next((each for each in own if each.runs == OUTVOTING_RUNS), None)
        if new and baseline_of(new.figure, metrics, review.history.of_stage(metrics)).was_outvoted:
            yield (
                f"{NEW_BASELINE} on {target}/{stage}: the last {OUTVOTING_RUNS} runs were all worse than the"
                " one run that it had, with no change of the recorded set-up."
            )


def _compare(result: Result, review: Review) -> Regression:
    second_stages, second_failures = _second_stages(result, review), _second_failures(result, review.spec)
    findings, unconfirmed = apply_confirmations(review.findings, review.to_judge, second_stages, second_failures)
    unjudged, uncertainties, notes = explain_unjudged(review)
    unjudged = unconfirmed + unjudged
    uncertainties[:0] = [
        f"Could not tell whether {each.target}/{each.stage} regressed: {each.cause}" for each in unconfirmed
    ]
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
    notes += _notes_on_freaks(review, findings)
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
        baseline_runs=baseline_runs_of(review.run, review.history, review.settings),
        changes=changes,
        findings=findings,
        unjudged=unjudged or None,
    )
    if regressed_targets:
        regression.outcome = "Regressed"
    elif unconfirmed:
        regression.outcome = "Unconfirmed"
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


def apply_to_verdict(result: Result, regression: Regression, required: bool) -> Result:
    verdict = _verdict_before_gate(result)
    update: dict[str, object] = {}
    if verdict.passed and regression.outcome == "NotCompared" and (required or regression.unjudged):
        if not regression.reasons:
            regression.reasons = regression.notes or [regression.summary]
            regression.notes = []
        update = {"passed": False, "phase": "Error", "reason": VerdictReason.NOTHING_COMPARED}
    elif verdict.passed and regression.outcome == "Incomplete":
        update = {"passed": False, "phase": "Error", "reason": VerdictReason.COMPARISON_INCOMPLETE}
    elif verdict.passed and regression.outcome == "Unconfirmed":
        update = {"passed": False, "phase": "Error", "reason": VerdictReason.UNCONFIRMED}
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
        return apply_to_verdict(result, _not_compared(cause), required=True)
    review = _review(result, history, settings, required)
    return apply_to_verdict(result, _compare(result, review), required)


def without_baseline(result: Result, cause: str) -> Result:
    """The result of a run whose baseline could not be read."""
    return apply_to_verdict(result, _not_compared(cause), required=True)
