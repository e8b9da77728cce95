"""Explains each figure that the gate did not judge, and decides whether the run may pass without it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from latbench.latency import LATENCIES
from latbench.reasons import ProblemKind
from latbench.regression.baseline import baseline_of, differences
from latbench.regression.changes import method_of, spec_names_another_server
from latbench.regression.conditions import SPEC_CONDITIONS, differing_fields
from latbench.regression.findings import findings_of, is_gated, lacks_latency, largest_first
from latbench.regression.formatting import MAX_LISTED, describe_finding, label, listed
from latbench.regression.history import (
    History,
    Place,
    RunRecord,
    StageHistory,
    StageMetrics,
    latency_of,
    metric_of,
    with_metric,
)
from latbench.regression.stage_metrics import StageToJudge
from latbench.result.regression import Finding, Unjudged
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate

METHOD_CHANGED = (
    "the baseline is from a release of latbench that measured these figures differently for such a load,"
    " so a change in them may not be the server's"
)
NEW_BASELINE = "A new baseline starts"
NO_LATENCY = "it or its baseline has too few samples for any gated latency; lengthen the stage, or edit gate"
_NO_EARLIER_RUN = "there is no earlier valid run"
_NO_EARLIER_FIGURE = "no earlier valid run has these figures"


class Cause(NamedTuple):
    """Why some figures were not judged."""

    text: str
    blocks_pass: bool


@dataclass
class Review:
    """One run against one history. With `required`, the run was made in order to be compared."""

    spec: BenchmarkSpec
    run: RunRecord
    to_judge: list[StageToJudge]
    history: History
    findings: list[Finding]
    settings: Gate
    required: bool

    @cached_property
    def _figures_by_place(self) -> dict[tuple[str, str], list[str]]:
        figures = defaultdict(list)
        for finding in self.findings:
            figures[finding.target, finding.stage].append(finding.figure)
        return figures

    def judged_figures(self, metrics: StageMetrics) -> list[str]:
        return self._figures_by_place.get(metrics.place, [])

    def dropped_stages(self) -> list[str]:
        """The stages of the last run that the spec no longer asks to judge."""
        last = self.history.last_gated
        places = {current.metrics.place for current in self.to_judge}
        stages = last.stages if last else []
        return [f"{old.target}/{old.stage}" for old in stages if old.place not in places]


def _was_waived(figure: str, metrics: StageMetrics, history: History) -> bool:
    """Whether a run that lacked the figure was accepted, and no run has had it since."""
    for run in reversed(history.runs):
        if any(old.place == metrics.place and figure in old.values for old in run.stages):
            return False
        if run.accepted and figure in run.unjudged_figures(metrics):
            return True
    return False


def _why_missing(figure: str, current: StageToJudge) -> str:
    if current.why_unusable:
        return current.why_unusable
    cause = "the baseline has a value, and this run has none"
    stage, latency = current.stage, latency_of(figure)
    if not stage or not latency:
        return cause
    if measured := stage.latency(latency.key):
        return f"{measured.count:,} samples from {stage.requests.planned:,} requests are too few; lengthen the stage"
    for problem in stage.problems:
        if problem.kind in latency.unmeasured_by or (latency.needs_answer and problem.kind == ProblemKind.NO_ANSWER):
            return f"{cause}; {problem.message}"
    return cause


def _describe_changed(
    review: Review, metrics: StageMetrics, old_run: RunRecord, old: StageMetrics, changed: list[str]
) -> str:
    details = [
        f"{name} from {old.comparison_key.get(name, 'unknown')} to {metrics.comparison_key.get(name, 'unknown')}"
        for name in changed
        if name not in SPEC_CONDITIONS
    ]
    if old_run.spec and {"workload", "load"}.intersection(changed):
        details += differing_fields(review.spec, metrics.target, metrics.stage, old_run.spec) or ["the file's content"]
    named = f" ({listed(details)})" if details else ""
    return f"the {' and '.join(changed)} changed{named}"


def _is_worse_than_before(review: Review, metrics: StageMetrics, old: StageMetrics) -> bool:
    """Whether the stage would have regressed if its conditions had not changed."""
    under_old_conditions = metrics.model_copy(update={"comparison_key": old.comparison_key})
    as_before = review.run.model_copy(update={"stages": [under_old_conditions]})
    return any(finding.outcome == "Regressed" for finding in findings_of(as_before, review.history, review.settings))


def _cause_of_new_conditions(
    review: Review, current: StageToJudge, old_run: RunRecord, old: StageMetrics, changed: list[str]
) -> Cause:
    """The stage has a baseline, but under other conditions."""
    text = _describe_changed(review, current.metrics, old_run, old, changed)
    if review.required:
        # New objectives leave a stage's other figures to be compared, but a search has no other.
        return Cause(text, blocks_pass=changed != ["objectives"] or current.target.capacity is not None)
    target = current.metrics.target
    # Another release can record the same spec differently, so across one a change may not be an edit.
    is_edit = SPEC_CONDITIONS.intersection(changed) and method_of(old_run, target) == method_of(review.run, target)
    if is_edit or changed == ["objectives"] or spec_names_another_server(target, old_run, review.run):
        return Cause(text, blocks_pass=False)
    if current.why_unusable:
        return Cause(current.why_unusable, blocks_pass=True)
    if _is_worse_than_before(review, current.metrics, old):
        return Cause(f"{text}, and the stage is worse than it was before that", blocks_pass=True)
    return Cause(text, blocks_pass=False)


def _cause_of_no_baseline(review: Review, current: StageToJudge, earlier: StageHistory) -> Cause:
    metrics = current.metrics
    if review.required and not earlier:
        if any(metrics.stage in run.unjudged.get(metrics.target, {}) for run in review.history.runs):
            return Cause(
                "the baseline's own measurement of it cannot be compared; measure that again", blocks_pass=True
            )
        if dropped := review.dropped_stages():
            return Cause(f"the baseline has {listed(dropped)} in its place", blocks_pass=True)
    return Cause(_NO_EARLIER_FIGURE if review.judged_figures(metrics) else _NO_EARLIER_RUN, blocks_pass=False)


def _known_figures(current: StageToJudge, earlier: StageHistory) -> list[str]:
    """The figures that this run or an earlier one has."""
    figures = [*current.metrics.values, *(figure for _, old in earlier for figure in old.values)]
    stage = current.stage
    for metric, latency in LATENCIES.items():
        # Earlier runs stored nothing for a metric that only repeated another.
        if stage and stage.latency(metric) and not stage.is_repeat(metric):
            figures += [with_metric(figure, metric) for figure in figures if metric_of(figure) == latency.repeats]
    return list(dict.fromkeys(figures))


def _figures_by_cause(review: Review, current: StageToJudge) -> dict[Cause, list[str]]:
    metrics = current.metrics
    earlier = review.history.of_stage(metrics)
    judged = review.judged_figures(metrics)
    figures_by_cause: dict[Cause, list[str]] = defaultdict(list)
    causes_by_change: dict[tuple[str, ...], Cause] = {}
    for figure in _known_figures(current, earlier):
        if figure in judged or not is_gated(figure, review.settings):
            continue
        if figure not in metrics.values and _was_waived(figure, metrics, review.history):
            continue
        usable = [(run, old) for run, old in earlier if figure in old.values and run.may_be_baseline(old, figure)]
        changed = differences(usable[-1][1], metrics, figure) if usable else []
        if baseline_of(figure, metrics, earlier).level:
            cause = Cause(
                METHOD_CHANGED if figure in metrics.values else _why_missing(figure, current), blocks_pass=True
            )
        elif changed and (current.why_unusable or figure in metrics.values):
            if tuple(changed) not in causes_by_change:
                causes_by_change[tuple(changed)] = _cause_of_new_conditions(review, current, *usable[-1], changed)
            cause = causes_by_change[tuple(changed)]
        elif metrics.values.get(figure) is not None:
            cause = _cause_of_no_baseline(review, current, earlier)
        else:
            continue
        figures_by_cause[cause].append(figure)
    return figures_by_cause


def _which_figures(figures: list[str], judged: list[str]) -> str:
    """To follow the stage's name. Empty where no figure of the stage was judged."""
    if judged == ["errorRate"] and len(figures) > MAX_LISTED:
        return " (all but the error rate)"
    return f" ({', '.join(map(label, figures))})" if judged else ""


def _largest_move_across_methods(review: Review) -> str:
    """For whoever must decide whether to accept the run."""
    judged = {(finding.target, finding.stage, finding.figure) for finding in review.findings}
    worse = [
        finding
        for finding in findings_of(review.run, review.history, review.settings)
        if finding.outcome == "Regressed" and (finding.target, finding.stage, finding.figure) not in judged
    ]
    if not worse:
        return "None of them reads worse than that baseline."
    worst = largest_first(worse)[0]
    return f"Against that baseline, the worst is {describe_finding(worst)} on {worst.target}/{worst.stage}."


def _advice(review: Review, unjudged: list[Unjudged]) -> str:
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


def _notes_on_unusable_stages(review: Review, unjudged: list[Unjudged]) -> Iterator[str]:
    explained = {(each.target, each.stage) for each in unjudged}
    for current in review.to_judge:
        target, stage = current.metrics.place
        if current.why_unusable and (target, stage) not in explained:
            yield f"{target}/{stage} is neither compared nor added to the baseline: {current.why_unusable}"


def _stages_without_latency(review: Review, unjudged: list[Unjudged]) -> Iterator[Place]:
    """Those that were judged by their throughput and errors alone, and for no cause that is given already."""
    explained = {(each.target, each.stage) for each in unjudged}
    for current in review.to_judge:
        judged, place = review.judged_figures(current.metrics), current.metrics.place
        if judged and not current.target.capacity and place not in explained and lacks_latency(judged, review.settings):
            yield place


def explain_unjudged(review: Review) -> Explanation:
    unjudged = []
    places_by_cause, new_stages = defaultdict(list), defaultdict(list)
    for current in review.to_judge:
        target, stage = current.metrics.place
        for cause, figures in _figures_by_cause(review, current).items():
            described = stage + _which_figures(figures, review.judged_figures(current.metrics))
            if cause.blocks_pass:
                unjudged.append(Unjudged(target=target, stage=stage, figures=figures, cause=cause.text))
                places_by_cause[cause.text].append(f"{target}/{described}")
            elif not current.why_unusable:
                new_stages[target, cause.text].append(described)
    notes = list(_notes_on_unusable_stages(review, unjudged))
    for target, stage in list(_stages_without_latency(review, unjudged)):
        if review.required:
            unjudged.append(Unjudged(target=target, stage=stage, figures=[], cause=NO_LATENCY))
            places_by_cause[NO_LATENCY].append(f"{target}/{stage}")
        else:
            notes.append(f"No latency of {target}/{stage} was compared: {NO_LATENCY}.")
    reasons = [f"Could not tell whether {listed(places)} regressed: {text}" for text, places in places_by_cause.items()]
    if unjudged:
        reasons.append(_advice(review, unjudged))
    lead = "Not compared" if review.required else NEW_BASELINE
    notes += [f"{lead} on {target}, as {text}: {', '.join(stages)}." for (target, text), stages in new_stages.items()]
    if dropped := review.dropped_stages():
        notes.append(f"The baseline has stages that this run's spec does not judge: {listed(dropped)}.")
    return Explanation(unjudged, reasons, notes)
