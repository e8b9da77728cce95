"""A regression is measured a second time, and stands only if it repeats. This chooses the stages, and judges them."""

from collections.abc import Iterator, Mapping

from latbench.regression.band import Band
from latbench.regression.baseline import LEVEL_RUNS, differences
from latbench.regression.conditions import SEARCH
from latbench.regression.findings import largest_first, narrowed, outcome_of
from latbench.regression.formatting import describe_finding, listed
from latbench.regression.history import StageMetrics
from latbench.regression.stage_metrics import StageToJudge
from latbench.result.regression import Finding, Unjudged
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages, first_stage_group

# Once the level is fixed, a second value repeats a regression from this share of the way to the band's limit.
REPEAT_SHARE = 0.75


def _groups(stages: list[Stage]) -> Iterator[list[Stage]]:
    while stages:
        yield (group := first_stage_group(stages))
        stages = stages[len(group) :]


def _with_earlier_stages(stages: list[Stage], regressed: set[str]) -> list[Stage]:
    """Up to the last regressed stage and any that a ramp joins to it. Earlier ones may be the cause, as with a leak."""
    groups = list(_groups(stages))
    while groups and not any(stage.name in regressed for stage in groups[-1]):
        groups.pop()
    return [stage for group in groups for stage in group]


def stages_to_confirm(result: Result) -> dict[str, list[str]]:
    """By target, the stages of a gated result to measure again."""
    spec = BenchmarkSpec.model_validate(result.spec)
    if not (result.regression and spec.gate_settings.confirm):
        return {}
    wanted = {}
    for target in result.targets:
        findings = [each for each in result.regression.findings if each.target == target.name]
        regressed = {each.stage for each in findings if each.outcome == "Regressed"}
        if regressed and not (target.confirmation or target.kept_from or target.rounds):
            stages = _with_earlier_stages(expand_stages(spec.load), regressed)
            wanted[target.name] = [str(stage.name) for stage in stages] or sorted(regressed)
    return wanted


def with_second_value(finding: Finding, second: StageMetrics) -> Finding:
    """With fewer runs the baseline itself may be off, for both runs alike, so the whole band applies."""
    band = Band(finding.low, finding.baseline, finding.high, from_history=finding.method == "History")
    if finding.runs >= LEVEL_RUNS:
        band = narrowed(finding.figure, band, REPEAT_SHARE)
    value = second.values[finding.figure]
    confirmed = outcome_of(finding.figure, value, band) == "Regressed"
    update = {"confirmed": confirmed, "second_value": value, "outcome": "Regressed" if confirmed else "Unchanged"}
    return finding.model_copy(update=update)


def _why_not_confirmable(figure: str, first: StageToJudge, second: StageToJudge) -> str | None:
    if second.target.error:
        return second.target.error.message
    if second.why_unusable:
        return second.why_unusable
    if changed := differences(first.metrics, second.metrics, figure):
        return f"its {' and '.join(changed)} differed from the first run's"
    if figure not in second.metrics.values:
        return "it had too few samples of that figure"
    return None


def _why_not_dismissable(first: StageToJudge, second: StageToJudge, failure: str | None) -> str | None:
    """A second run that failed, or had another image or driver, says nothing in favour of the first one's server."""
    if failure:
        return f"it was usual in that figure, but failed: {failure}"
    fields = [field for field in first.setup if field in second.setup]
    fields += sorted(field for field in first.setup.keys() ^ second.setup.keys() if field.startswith("--"))
    changed = [field for field in fields if first.setup.get(field) != second.setup.get(field)]
    return f"it was usual, but its {listed(changed)} differed from the first run's" if changed else None


def _was_to_be_measured(second: TargetResult, stage: str) -> bool:
    """It may have been made for other stages, where the result is now compared with another baseline."""
    return bool(second.error or second.stage(stage) or stage == SEARCH)


def apply_confirmations(
    findings: list[Finding], firsts: list[StageToJudge], seconds: list[StageToJudge], failures: Mapping[str, str]
) -> tuple[list[Finding], list[Unjudged]]:
    """The findings after the confirmation runs, less those that could be neither confirmed nor dismissed.

    `failures` has, by target, what went wrong with the server in its second run.
    """
    first_at, second_at = ({each.metrics.place: each for each in run} for run in (firsts, seconds))
    kept: list[Finding] = []
    undecided: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        place = finding.target, finding.stage
        second, why = second_at.get(place), None
        if finding.outcome == "Regressed" and second and _was_to_be_measured(second.target, finding.stage):
            why = _why_not_confirmable(finding.figure, first_at[place], second)
            if not why:
                judged = with_second_value(finding, second.metrics)
                if not judged.confirmed:
                    why = _why_not_dismissable(first_at[place], second, failures.get(finding.target))
                finding = finding if why else judged
        if why:
            undecided.setdefault((*place, why), []).append(finding)
        else:
            kept.append(finding)
    return kept, [
        Unjudged(
            target=target,
            stage=stage,
            figures=[finding.figure for finding in open_findings],
            cause=f"{describe_finding(largest_first(open_findings)[0])}, and a second run could not confirm it: {why}",
        )
        for (target, stage, why), open_findings in undecided.items()
    ]


def with_second_values(metrics: StageMetrics, findings: list[Finding]) -> StageMetrics:
    """What a history keeps of a stage: a figure that did not repeat its regression has the second run's value."""
    seconds = {
        finding.figure: finding.second_value
        for finding in findings
        if finding.confirmed is False and (finding.target, finding.stage) == metrics.place
        if finding.figure in metrics.values
    }
    dismissed = {figure: metrics.values[figure] for figure in seconds}
    return metrics.model_copy(update={"values": metrics.values | seconds, "dismissed": dismissed})
