"""Explains each figure that the gate did not judge, and decides whether the run may pass without it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from latbench.regression.baseline import baseline_of, differences, earlier, value_source
from latbench.regression.changes import method_of, spec_names_another_server
from latbench.regression.conditions import SPEC_CONDITIONS, differing_fields
from latbench.regression.findings import is_gated, judge
from latbench.regression.formatting import MAX_LISTED, describe_finding, label, listed
from latbench.regression.history import History, RunRecord, StageMetrics
from latbench.regression.stage_metrics import Part
from latbench.result.regression import Finding, Unjudged
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate

METHOD_CHANGED = (
    "the baseline is from a release of latbench that measured these figures differently for such replies,"
    " so a change in them may not be the server's"
)
_NO_EARLIER_RUN = "there is no earlier valid run"
Series = list[tuple[RunRecord, StageMetrics]]


class Cause(NamedTuple):
    text: str
    blocks_pass: bool


@dataclass
class Review:
    """One run against one history. With `required`, the run was made in order to be compared."""

    spec: BenchmarkSpec
    entry: RunRecord
    parts: list[Part]
    history: History
    findings: list[Finding]
    settings: Gate
    required: bool

    def dropped_stages(self) -> list[str]:
        """Those of the last run that the spec no longer asks to judge."""
        last = self.history.last_gated
        current = {(part.reading.target, part.reading.stage) for part in self.parts}
        readings = last.readings if last else []
        return [f"{old.target}/{old.stage}" for old in readings if (old.target, old.stage) not in current]


def _was_waived(figure: str, reading: StageMetrics, history: History) -> bool:
    """Whether a run that lacked the figure was accepted, and no run has had it since."""
    for run in reversed(history.runs):
        own = (old for old in run.readings if (old.target, old.stage) == (reading.target, reading.stage))
        if any(value_source(figure, old) for old in own if not figure.startswith("ttfo") or old.has_own_ttfo):
            return False
        if run.accepted and run.left_unjudged(reading, figure):
            return True
    return False


def _why_missing(figure: str, part: Part) -> str:
    if part.flaw:
        return part.flaw
    metric = figure.partition(".")[0]
    stage = part.stage
    if stage and (latency := getattr(stage, f"{metric}_ms", None)):
        return f"{latency.count:,} samples from {stage.requests.planned:,} requests are too few; lengthen the stage"
    problems = (
        [f"; {problem.message}" for problem in stage.problems if metric.upper() in problem.message] if stage else []
    )
    return "the baseline has a value, and this run has none" + "".join(problems[:1])


def _describe_changed(
    review: Review, reading: StageMetrics, run: RunRecord, old: StageMetrics, changed: list[str]
) -> str:
    details = [
        f"{name} from {old.like.get(name, 'unknown')} to {reading.like.get(name, 'unknown')}"
        for name in changed
        if name not in SPEC_CONDITIONS
    ]
    if run.spec and {"workload", "load"}.intersection(changed):
        details += differing_fields(review.spec, reading.target, reading.stage, run.spec) or ["the file's content"]
    named = f" ({listed(details)})" if details else ""
    return f"the {' and '.join(changed)} changed{named}"


def _is_worse_than_before(review: Review, reading: StageMetrics, old: StageMetrics) -> bool:
    as_before = review.entry.model_copy(update={"readings": [reading.model_copy(update={"like": old.like})]})
    return any(finding.outcome == "Regressed" for finding in judge(as_before, review.history, review.settings))


def _cause_of_new_conditions(
    review: Review, part: Part, run: RunRecord, old: StageMetrics, changed: list[str]
) -> Cause:
    """The stage has a baseline, but under other conditions."""
    text = _describe_changed(review, part.reading, run, old, changed)
    if review.required:
        # New objectives leave a stage's other figures to be compared, but a search has no other.
        return Cause(text, changed != ["objectives"] or part.target.capacity is not None)
    target = part.reading.target
    # Another release can record the same spec differently, so across one a change may not be an edit.
    is_edit = SPEC_CONDITIONS.intersection(changed) and method_of(run, target) == method_of(review.entry, target)
    if is_edit or changed == ["objectives"] or spec_names_another_server(target, run, review.entry):
        return Cause(text, False)
    if part.flaw:
        return Cause(part.flaw, True)
    if _is_worse_than_before(review, part.reading, old):
        return Cause(f"{text}, and the stage is worse than it was before that", True)
    return Cause(text, False)


def _cause_of_no_baseline(review: Review, part: Part, series: Series) -> Cause:
    reading = part.reading
    if review.required and not series:
        if any(reading.stage in run.unjudged.get(reading.target, {}) for run in review.history.runs):
            return Cause("the baseline's own measurement of it cannot be compared; measure that again", True)
        if dropped := review.dropped_stages():
            return Cause(f"the baseline has {listed(dropped)} in its place", True)
    return Cause(_NO_EARLIER_RUN, False)


def _figures_by_cause(review: Review, part: Part) -> dict[Cause, list[str]]:
    reading, series = part.reading, earlier(review.history, part.reading)
    place = reading.target, reading.stage
    judged = {finding.figure for finding in review.findings if (finding.target, finding.stage) == place}
    known = dict.fromkeys([*reading.values, *(figure for _, old in series for figure in old.values)])
    if part.stage and part.stage.ttfo_ms and part.stage.ttfo_ms != part.stage.ttft_ms:
        known |= dict.fromkeys(figure.replace("ttft", "ttfo") for figure in list(known))
    figures_by_cause: dict[Cause, list[str]] = defaultdict(list)
    causes_by_change: dict[tuple[str, ...], Cause] = {}
    for figure in known:
        if figure in judged or not is_gated(figure, review.settings):
            continue
        if figure not in reading.values and _was_waived(figure, reading, review.history):
            continue
        usable = [(run, old) for run, old in series if figure in old.values and run.may_be_baseline(old, figure)]
        changed = differences(usable[-1][1], reading, figure) if usable else []
        if baseline_of(figure, reading, series).level:
            cause = Cause(METHOD_CHANGED if figure in reading.values else _why_missing(figure, part), True)
        elif changed and (part.flaw or figure in reading.values):
            if tuple(changed) not in causes_by_change:
                causes_by_change[tuple(changed)] = _cause_of_new_conditions(review, part, *usable[-1], changed)
            cause = causes_by_change[tuple(changed)]
        elif reading.values.get(figure) is not None:
            cause = _cause_of_no_baseline(review, part, series)
        else:
            continue
        figures_by_cause[cause].append(figure)
    return figures_by_cause


def _which_figures(part: Part, figures: list[str], findings: list[Finding]) -> str:
    """To follow the stage's name. Nothing where no figure of the stage was judged."""
    place = part.reading.target, part.reading.stage
    judged = [finding.figure for finding in findings if (finding.target, finding.stage) == place]
    if judged == ["errorRate"] and len(figures) > MAX_LISTED:
        return " (all but the error rate)"
    return f" ({', '.join(map(label, figures))})" if judged else ""


def _largest_move_across_methods(review: Review) -> str:
    """For whoever must decide whether to accept the run."""
    judged = {(finding.target, finding.stage, finding.figure) for finding in review.findings}
    moves = [
        finding
        for finding in judge(review.entry, review.history, review.settings)
        if (finding.target, finding.stage, finding.figure) not in judged
    ]
    worse = [finding for finding in moves if finding.outcome == "Regressed"]
    if not worse:
        return "None of them reads worse than that baseline."
    worst = max(worse, key=lambda finding: math.inf if finding.change is None else abs(finding.change))
    return f"Against that baseline, the worst is {describe_finding(worst)} on {worst.target}/{worst.stage}."


def _cure(review: Review, unjudged: list[Unjudged]) -> str:
    action = "use a run like this one as the baseline from now on"
    if not review.required:
        schedule = review.spec.baseline.schedule if review.spec.baseline else None
        action = f"run `latbench history accept {schedule or 'SCHEDULE'}`"
    if all(each.cause == METHOD_CHANGED for each in unjudged):
        return f"{_largest_move_across_methods(review)} If the server has not changed, {action}."
    return f"Remove the cause or, if this is the new normal, {action}."


class Explanation(NamedTuple):
    unjudged: list[Unjudged]
    reasons: list[str]
    """One sentence for each cause that keeps the run from passing, and one on what to do."""
    notes: list[str]


def _notes_on_flaws(review: Review, unjudged: list[Unjudged]) -> Iterator[str]:
    explained = {(each.target, each.stage) for each in unjudged}
    for part in review.parts:
        target, stage = part.reading.target, part.reading.stage
        if part.flaw and (target, stage) not in explained:
            yield f"{target}/{stage} is neither compared nor added to the baseline: {part.flaw}"


def explain_unjudged(review: Review) -> Explanation:
    unjudged = []
    places_by_cause, new_stages = defaultdict(list), defaultdict(list)
    for part in review.parts:
        target, stage = part.reading.target, part.reading.stage
        for cause, figures in _figures_by_cause(review, part).items():
            described = stage + _which_figures(part, figures, review.findings)
            if cause.blocks_pass:
                unjudged.append(Unjudged(target=target, stage=stage, figures=figures, cause=cause.text))
                places_by_cause[cause.text].append(f"{target}/{described}")
            elif not part.flaw:
                new_stages[target, cause.text].append(described)
    reasons = [f"Could not tell whether {listed(places)} regressed: {text}" for text, places in places_by_cause.items()]
    if unjudged:
        reasons.append(_cure(review, unjudged))
    notes = list(_notes_on_flaws(review, unjudged))
    lead = "Nothing is compared" if review.required else "A new baseline starts"
    notes += [f"{lead} on {target}, as {text}: {', '.join(stages)}." for (target, text), stages in new_stages.items()]
    if dropped := review.dropped_stages():
        notes.append(f"The baseline has stages that this run's spec does not judge: {listed(dropped)}.")
    return Explanation(unjudged, reasons, notes)
