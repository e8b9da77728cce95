"""Adds judged runs to a history, and keeps it to size."""

from collections import defaultdict

from latbench.regression.baseline import LEVEL_RUNS, baseline_of, earlier
from latbench.regression.history import MOST_RUNS, Entry, History
from latbench.regression.readings import read
from latbench.result.base import clip
from latbench.result.regression import Finding
from latbench.result.run import Result
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.stages import expand_stages

MOST_OLD_RUNS = 2 * LEVEL_RUNS


def marked(entry: Entry, findings: list[Finding]) -> Entry:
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


def entry_of(result: Result) -> Entry:
    """What the history keeps of a gated result."""
    entry, _ = read(result)
    verdict, regression = result.verdict, result.regression
    causes = [] if verdict.passed else verdict.reasons[:1]
    if regression and (verdict.passed or regression.reasons):
        causes.append(regression.summary)
    entry.summary = clip(" ".join(dict.fromkeys(causes)))
    return marked(entry, regression.findings if regression else [])


def trimmed(history: History) -> History:
    """The latest runs, and the older ones that a baseline rests on: a regression must not outlast them."""
    old, recent = history.runs[:-MOST_RUNS], history.runs[-MOST_RUNS:]
    if not old:
        return history
    latest = {(reading.target, reading.stage): reading for entry in history.runs for reading in entry.readings}
    needed = {
        id(sample.entry)
        for reading in latest.values()
        for series in [earlier(history, reading)]
        for figure in reading.values
        for sample in baseline_of(figure, reading, series).level
    }
    # Without the acceptance that began it, a level would join the one before.
    kept = [entry for entry in old if id(entry) in needed or entry.accepted]
    return History(runs=kept[-MOST_OLD_RUNS:] + recent)


def unresolved(history: History, spec: BenchmarkSpec) -> Entry | None:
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
            seen.add((reading.target, reading.stage))
    return None
