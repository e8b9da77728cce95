"""Adds judged runs to a history, and keeps it to size."""

from collections import defaultdict

from latbench.regression.baseline import LEVEL_RUNS, baseline_of, earlier
from latbench.regression.gate import entry_before_gate
from latbench.regression.history import MAX_RUNS, History, RunRecord
from latbench.regression.stage_metrics import bare_entry
from latbench.result.base import clip
from latbench.result.regression import Finding
from latbench.result.run import Result
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.stages import expand_stages

MAX_OLD_RUNS = 2 * LEVEL_RUNS


def marked(entry: RunRecord, findings: list[Finding]) -> RunRecord:
    """The entry with the gate's outcomes, which decide what later baselines are made of."""
    by_stage = defaultdict(list)
    for finding in findings:
        by_stage[finding.target, finding.stage].append(finding)
    readings = []
    for reading in entry.readings:
        own = by_stage[reading.target, reading.stage]
        # The errors are half of a history's size, and only a level's first runs need theirs.
        settled = own and all(finding.runs == LEVEL_RUNS and finding.outcome == "Unchanged" for finding in own)
        update = {
            "regressed": [finding.figure for finding in own if finding.outcome == "Regressed"],
            "improved": [finding.figure for finding in own if finding.outcome == "Improved"],
            "errors": {} if settled else reading.errors,
        }
        readings.append(reading.model_copy(update=update))
    return entry.model_copy(update={"readings": readings})


def run_record_of(result: Result) -> RunRecord:
    """What the history keeps of a gated result."""
    verdict, regression = result.verdict, result.regression
    unjudged = regression.unjudged or [] if regression else []
    # A run whose baseline could not be read was not judged at all, so its figures must not join that baseline.
    entry = bare_entry(result, []) if verdict.phase == "Error" and not unjudged else entry_before_gate(result)
    for each in unjudged:
        entry.unjudged.setdefault(each.target, {}).setdefault(each.stage, []).extend(each.figures)
    causes = [] if verdict.passed else verdict.reasons[:1]
    if regression and (verdict.passed or regression.reasons):
        causes.append(regression.summary)
    entry.summary = clip(" ".join(dict.fromkeys(causes)))
    return marked(entry, regression.findings if regression else [])


def trimmed(history: History) -> History:
    """The latest runs, and the older ones that a baseline rests on: a regression must not outlast them."""
    old, recent = history.runs[:-MAX_RUNS], history.runs[-MAX_RUNS:]
    if not old:
        return history
    latest = {(reading.target, reading.stage): reading for entry in history.runs for reading in entry.readings}
    needed = {
        id(sample.entry)
        for reading in latest.values()
        for series in [earlier(history, reading)]
        for figure in {figure for _, old in series for figure in old.values}
        for sample in baseline_of(figure, reading, series).level
    }
    # Without the acceptance that began it, a level would join the one before.
    kept = [entry for entry in old if id(entry) in needed or entry.accepted]
    return History(runs=kept[-MAX_OLD_RUNS:] + recent)


def unresolved(history: History, spec: BenchmarkSpec) -> RunRecord | None:
    """The latest run with a regression that no later run has cleared, in a stage that the spec still has."""
    targets, stages = {target.name for target in spec.targets}, {stage.name for stage in expand_stages(spec.load)}
    seen = set()
    for entry in reversed(history.runs):
        if entry.accepted:
            break
        for reading in entry.readings:
            current = reading.target in targets and (not stages or reading.stage in stages)
            if current and reading.regressed and (reading.target, reading.stage) not in seen:
                return entry
            # A stage that was judged only in part does not show that its regression is gone.
            if not entry.unjudged.get(reading.target, {}).get(reading.stage):
                seen.add((reading.target, reading.stage))
    return None
