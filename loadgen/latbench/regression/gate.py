"""Compares a result with earlier runs, and folds the outcome into its verdict."""

import math
from collections import defaultdict
from collections.abc import Iterator

from latbench.regression.baseline import differences, earlier
from latbench.regression.changes import changes_of
from latbench.regression.findings import is_gated, judge
from latbench.regression.history import Entry, History
from latbench.regression.readings import read
from latbench.regression.wording import describe_change, describe_finding, label
from latbench.result.regression import Change, Finding, Regression
from latbench.result.run import Result, Verdict
from latbench.result.words import counted
from latbench.spec.gate import Gate


def history_of(results: list[Result]) -> History:
    """Results that a user names as the baseline, whatever an earlier gate made of them."""
    return History().merged([read(result)[0] for result in results])


def _renamed(history: History, entry: Entry) -> History:
    """One target is compared with one target whatever their names, as a canary is with production."""
    last = history.last_gated
    if not last or len(entry.setups) != 1 or len(last.setups) != 1 or last.setups.keys() == entry.setups.keys():
        return history
    [name], [old_name] = entry.setups, last.setups
    runs = []
    for run in history.runs:
        if old_name in run.setups:
            readings = [old.model_copy(update={"target": name}) for old in run.readings if old.target == old_name]
            run = run.model_copy(update={"readings": readings, "setups": {name: run.setups[old_name]}})
        runs.append(run)
    return History(runs=runs)


def _without_baselines(entry: Entry, history: History, findings: list[Finding], settings: Gate) -> Iterator[str]:
    judged = {(finding.target, finding.stage, finding.figure) for finding in findings}
    stages_by_cause = defaultdict(list)
    for reading in entry.readings:
        gated = [figure for figure, value in reading.values.items() if value is not None and is_gated(figure, settings)]
        new = [figure for figure in gated if (reading.target, reading.stage, figure) not in judged]
        if not new:
            continue
        series = earlier(history, reading)
        changed = sorted(
            {key for figure in new for key in differences(series[-1][1], reading, figure)} if series else []
        )
        cause = f"the {' and '.join(changed)} changed" if changed else "there is no earlier valid run"
        which = "" if new == gated else f" ({', '.join(map(label, new))})"
        stages_by_cause[reading.target, cause].append(reading.stage + which)
    for (target, cause), stages in stages_by_cause.items():
        yield f"{target}, as {cause}: {', '.join(stages)}."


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
        causes = [describe_change(change) for change in changes if change.target == target]
        cause = ", ".join(causes) or "no change of image, version, flags or driver was seen"
        sentences.append(f"{describe_finding(worst)} on {target}/{worst.stage}{more}; {cause}")
    return sentences


def _compare(result: Result, history: History, settings: Gate, required: bool) -> Regression:
    entry, notes = read(result)
    # A run that is in the history already is not its own baseline.
    others = [run for run in history.runs if run.key != entry.key]
    history = _renamed(History(runs=others), entry)
    findings = judge(entry, history, settings)
    lead = "Nothing is compared" if required else "A new baseline starts"
    notes += [f"{lead} on {rest}" for rest in _without_baselines(entry, history, findings, settings)]
    if not findings:
        return Regression(outcome="NotCompared", summary=notes[0] if notes else "No figure is gated.", notes=notes)
    worse = {finding.target for finding in findings if finding.outcome == "Regressed"}
    compared = dict.fromkeys(finding.target for finding in findings)
    changes = [change for target in compared for change in changes_of(target, entry, history, target in worse)]
    reasons = _sentences(findings, changes, "Regressed")
    improvements = [f"Improved: {sentence}" for sentence in _sentences(findings, changes, "Improved")]
    if young := sum(finding.method == "Intervals" for finding in findings):
        notes.append(
            f"{young} of {len(findings)} figures have too little history to show their noise, which takes 10 runs. "
            "They were judged by the intervals within runs and a wider margin."
        )
    despite = f", with {', '.join(dict.fromkeys(map(describe_change, changes)))}" if changes else ""
    return Regression(
        outcome="Regressed" if reasons else "Improved" if improvements else "Unchanged",
        summary=[*reasons, *improvements, f"No regression in {counted(len(findings), 'figure')}{despite}"][0],
        reasons=reasons,
        notes=improvements + notes,
        changes=changes,
        findings=findings,
    )


def _ungated(result: Result) -> Verdict:
    """The verdict without an earlier comparison's part in it."""
    verdict, old = result.verdict, result.regression
    if old is None:
        return verdict
    update: dict[str, object] = {
        "reasons": [reason for reason in verdict.reasons if reason not in old.reasons],
        "notes": [note for note in verdict.notes if note not in old.notes],
    }
    if verdict.reason in ("Regressed", "NothingCompared"):
        update |= {"passed": True, "phase": "Passed", "reason": "NoRegression"}
    return verdict.model_copy(update=update)


def _folded(result: Result, regression: Regression, required: bool) -> Result:
    verdict = _ungated(result)
    update: dict[str, object] = {}
    if verdict.passed and required and regression.outcome == "NotCompared":
        regression.reasons, regression.notes = regression.notes or [regression.summary], []
        update = {"passed": False, "phase": "Error", "reason": "NothingCompared"}
    elif verdict.passed and regression.outcome == "Regressed":
        update = {"passed": False, "phase": "Failed", "reason": "Regressed"}
    reasons = regression.reasons + verdict.reasons if verdict.passed else verdict.reasons + regression.reasons
    verdict = verdict.model_copy(update=update | {"reasons": reasons, "notes": verdict.notes + regression.notes})
    return result.model_copy(update={"verdict": verdict, "regression": regression})


def gate(result: Result, history: History, settings: Gate, *, required: bool = False) -> Result:
    """With required, a run that had nothing to be compared with cannot pass: it would wave any rollout through."""
    return _folded(result, _compare(result, history, settings, required), required)


def without_baseline(result: Result, cause: str) -> Result:
    """The result of a run whose baseline could not be read."""
    return _folded(result, Regression(outcome="NotCompared", summary=cause, notes=[cause]), required=True)
