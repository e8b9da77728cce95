"""Compares a result with earlier runs, and folds the outcome into its verdict."""

import math
from collections import defaultdict

from latbench.regression.baseline import earlier, value_source
from latbench.regression.changes import changes_of
from latbench.regression.findings import judge
from latbench.regression.formatting import describe_change, describe_finding
from latbench.regression.history import History, RunRecord
from latbench.regression.methods import without_moved_figures
from latbench.regression.stage_metrics import Part, bare_entry, parts_of, was_measured_validly
from latbench.regression.unjudged import Review, explain_unjudged
from latbench.result.formatting import counted
from latbench.result.regression import Change, Finding, Regression
from latbench.result.run import Result, Verdict
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate

GATE_REASONS = ("Regressed", "NothingCompared", "ComparisonIncomplete")
"""The reasons for which the gate keeps a run from passing."""


def entry_before_gate(result: Result) -> RunRecord:
    """The run as a history entry. It has its figures, whatever an earlier gate made of them."""
    if not was_measured_validly(result.model_copy(update={"verdict": _ungated(result)})):
        return bare_entry(result, [])
    return bare_entry(result, parts_of(result, BenchmarkSpec.model_validate(result.spec)))


def history_of(results: list[Result]) -> History:
    """Results that a user names as the baseline."""
    entries = []
    for result in results:
        entry = entry_before_gate(result)
        entry.spec = BenchmarkSpec.model_validate(result.spec)
        entries.append(entry)
    return History().merged(entries)


def with_target_renamed(history: History, names: list[str]) -> History:
    """One target is compared with one target whatever their names, as a canary is with production."""
    last = history.last_gated
    if not last or len(names) != 1 or len(last.setups) != 1 or list(last.setups) == names:
        return history
    [name], [old_name] = names, last.setups
    runs = []
    for run in history.runs:
        if old_name in run.setups:
            readings = [old.model_copy(update={"target": name}) for old in run.readings if old.target == old_name]
            setups, unjudged = {name: run.setups[old_name]}, {name: run.unjudged.get(old_name, {})}
            run = run.model_copy(update={"readings": readings, "setups": setups, "unjudged": unjudged})
        runs.append(run)
    return History(runs=runs)


def _with_stand_ins(part: Part, history: History, settings: Gate) -> Part:
    """With the figures that a history does not store, where they are needed for a comparison."""
    reading, series = part.reading, earlier(history, part.reading)
    estimates = {
        figure: value for figure, value in part.estimates.items() if any(value_source(figure, old) for _, old in series)
    }
    values = reading.values | estimates
    ttfo_is_ttft = part.stage is not None and part.stage.ttfo_ms == part.stage.ttft_ms
    if ttfo_is_ttft and ("ttft" not in settings.metrics or any(old.has_own_ttfo for _, old in series)):
        values |= {figure.replace("ttft", "ttfo"): value for figure, value in values.items() if "ttft" in figure}
    return part._replace(reading=reading.model_copy(update={"values": values}))


def _findings(
    entry: RunRecord, parts: list[Part], history: History, spec: BenchmarkSpec, settings: Gate
) -> list[Finding]:
    findings = judge(entry, without_moved_figures(history, entry, parts, spec), settings)
    estimated = {(part.reading.target, part.reading.stage, figure) for part in parts for figure in part.estimates}
    for finding in findings:
        # An estimate leaves out the failures, which would pass for a speed-up.
        if finding.outcome == "Improved" and (finding.target, finding.stage, finding.figure) in estimated:
            finding.outcome = "Unchanged"
    return findings


def _size(finding: Finding) -> float:
    if finding.figure == "errorRate":
        return math.inf
    return 1e9 if finding.change is None else abs(finding.change)


def _sentences(findings: list[Finding], changes: list[Change], outcome: str) -> list[str]:
    """One for each target, led by its largest change."""
    by_target = defaultdict(list)
    for finding in sorted(findings, key=_size, reverse=True):
        if finding.outcome == outcome:
            by_target[finding.target].append(finding)
    sentences = []
    for target, (worst, *rest) in by_target.items():
        more = f", and {counted(len(rest), 'more figure')}" if rest else ""
        own = [change for change in changes if change.target == target]
        cause = ", ".join(map(describe_change, own)) or "no change of the recorded set-up was seen"
        if own and own[0].since:
            cause = f"no change of the recorded set-up since a run that passed, and before that: {cause}"
        sentences.append(f"{describe_finding(worst)} on {target}/{worst.stage}{more}; {cause}")
    return sentences


def _review(result: Result, history: History, settings: Gate, required: bool) -> Review:
    spec = BenchmarkSpec.model_validate(result.spec)
    # A run that is in the history already is not its own baseline.
    others = [run for run in history.runs if run.key != (result.finished_at, result.name)]
    history = with_target_renamed(History(runs=others), [target.name for target in result.targets])
    parts = [_with_stand_ins(part, history, settings) for part in parts_of(result, spec)]
    entry = bare_entry(result, parts)
    return Review(spec, entry, parts, history, _findings(entry, parts, history, spec, settings), settings, required)


def _compare(review: Review) -> Regression:
    findings = review.findings
    unjudged, uncertainties, notes = explain_unjudged(review)
    if not findings and not unjudged:
        return Regression(outcome="NotCompared", summary=notes[0] if notes else "No figure is gated.", notes=notes)
    worse = {finding.target for finding in findings if finding.outcome == "Regressed"}
    targets = dict.fromkeys([*(finding.target for finding in findings), *(each.target for each in unjudged)])
    changes = [
        change for target in targets for change in changes_of(target, review.entry, review.history, target in worse)
    ]
    reasons = _sentences(findings, changes, "Regressed") + uncertainties
    improvements = [f"Improved: {sentence}" for sentence in _sentences(findings, changes, "Improved")]
    if young := sum(finding.method == "Intervals" for finding in findings):
        notes.append(
            f"{young} of {len(findings)} figures have too little history to show their noise, which takes 10 runs. "
            "They were judged by the intervals within runs and a wider margin."
        )
    despite = f", with {', '.join(dict.fromkeys(map(describe_change, changes)))}" if changes else ""
    regression = Regression(
        outcome="Improved" if improvements else "Unchanged",
        summary=[*reasons, *improvements, f"No regression in {counted(len(findings), 'figure')}{despite}"][0],
        reasons=reasons,
        notes=improvements + notes,
        changes=changes,
        findings=findings,
        unjudged=unjudged or None,
    )
    if worse:
        regression.outcome = "Regressed"
    elif unjudged:
        regression.outcome = "Incomplete" if findings else "NotCompared"
    return regression


def _ungated(result: Result) -> Verdict:
    """The verdict without an earlier comparison's part in it."""
    verdict, old = result.verdict, result.regression
    if old is None:
        return verdict
    update: dict[str, object] = {
        "reasons": [reason for reason in verdict.reasons if reason not in old.reasons],
        "notes": [note for note in verdict.notes if note not in old.notes],
    }
    if verdict.reason in GATE_REASONS:
        update |= {"passed": True, "phase": "Passed", "reason": "NoRegression"}
    return verdict.model_copy(update=update)


def _apply_to_verdict(result: Result, regression: Regression, required: bool) -> Result:
    verdict = _ungated(result)
    update: dict[str, object] = {}
    if verdict.passed and regression.outcome == "NotCompared" and (required or regression.unjudged):
        if not regression.reasons:
            regression.reasons, regression.notes = regression.notes or [regression.summary], []
        update = {"passed": False, "phase": "Error", "reason": "NothingCompared"}
    elif verdict.passed and regression.outcome == "Incomplete":
        update = {"passed": False, "phase": "Error", "reason": "ComparisonIncomplete"}
    elif verdict.passed and regression.outcome == "Regressed":
        update = {"passed": False, "phase": "Failed", "reason": "Regressed"}
    reasons = regression.reasons + verdict.reasons if verdict.passed else verdict.reasons + regression.reasons
    verdict = verdict.model_copy(update=update | {"reasons": reasons, "notes": verdict.notes + regression.notes})
    return result.model_copy(update={"verdict": verdict, "regression": regression})


def _not_compared(cause: str) -> Regression:
    return Regression(outcome="NotCompared", summary=cause, notes=[cause])


def gate(result: Result, history: History, settings: Gate, *, required: bool = False) -> Result:
    """A run never passes if a figure that has a baseline could not be compared with it.

    With required, nor does one that had nothing to be compared with: it would wave any rollout through.
    """
    result = result.model_copy(update={"verdict": _ungated(result), "regression": None})
    if not was_measured_validly(result):
        cause = f"The run is neither compared nor added to the baseline, as it ended with {result.verdict.reason}."
        return _apply_to_verdict(result, _not_compared(cause), required=True)
    return _apply_to_verdict(result, _compare(_review(result, history, settings, required)), required)


def without_baseline(result: Result, cause: str) -> Result:
    """The result of a run whose baseline could not be read."""
    return _apply_to_verdict(result, _not_compared(cause), required=True)
