"""The top of the HTML report: the answer, its key figures, and any reason to doubt them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from latbench.latency import HEADLINE_METRICS, METRICS
from latbench.reasons import FaultReason, ProblemKind, VerdictReason
from latbench.regression.formatting import finding_cells, label
from latbench.report import ranking
from latbench.report.remarks import P95_SPELLED_OUT, Remark, comparison_remarks, spelled_out, target_remarks
from latbench.report.tables import ordered_findings
from latbench.report.views import RunView, TargetView
from latbench.result.formatting import (
    ObjectiveView,
    describe_load,
    describe_range,
    describe_unmeasured,
    is_inconclusive,
    listed,
    number,
    objective_views,
    percentile_name,
    priced_tokens,
    rate_unit,
    work_rates,
)
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult
from latbench.verdict.diagnosis import explain
from latbench.verdict.error_advice import failed_throughout_warmup
from latbench.verdict.headline import mean_in_flight
from latbench.verdict.recommendation import conclusion
from latbench.verdict.rules import SIMULATED

MAX_OBJECTIVE_TILES = 8


class Headline(NamedTuple):
    claim: str
    """The answer, in one sentence."""
    detail: str = ""


class Tile(NamedTuple):
    """A box with one key figure."""

    label: str
    value: str
    unit: str = ""
    remark: str = ""
    css_class: str = ""


def _failure_claim(target: TargetResult, stage: StageResult) -> str:
    load = describe_load(stage)
    if stage.passed:
        return f"{target.name} failed during the run."
    if (stage.requests.failed and not stage.requests.succeeded) or failed_throughout_warmup(target):
        return f"Every request to {target.name} failed at {load}."
    if any(view.state == "missed" and view.value for view in objective_views(stage)):
        return f"{target.name} misses the objectives at {load}."
    return f"{target.name} fails at {load}."


def _one_target_headline(target: TargetResult, stage: StageResult) -> Headline:
    name = target.name
    load = describe_load(stage)
    if capacity := target.capacity:
        messages = [target.tuning.message, capacity.message] if target.tuning else [capacity.message]
        detail = " ".join(f"{message[:1].upper()}{message[1:]}." for message in messages)
        if not capacity.stage:
            return Headline(f"No load was found at which {name} meets the objectives.", detail)
        bound = "up to" if capacity.limited_by == "Server" else "at least"
        if capacity.concurrency:
            load = f"{capacity.concurrency:,} users at once"
        return Headline(f"{name} serves {bound} {load} within the objectives.", detail)
    detail = ""
    lighter = [each for each in target.stages if mean_in_flight(each) < mean_in_flight(stage)]
    lighter_passes = [each for each in lighter if each.judged and each.passed]
    if lighter_passes and not stage.passed:
        detail = f"It passes at {describe_load(max(lighter_passes, key=mean_in_flight))}."
    if not target.passed:
        return Headline(_failure_claim(target, stage), detail)
    if stage.judged and any(stage.goals()):
        return Headline(f"{name} meets the objectives at {load}.", detail)
    claim = f"{name} served {stage.requests.succeeded:,} requests at {load}"
    if stage.ttft_ms:
        claim += f", and 95% got their first token within {number(stage.ttft_ms.p95)} ms"
    elif stage.e2e_ms:
        claim += f", and 95% got their reply within {number(stage.e2e_ms.p95)} ms"
    return Headline(f"{claim}.", detail)


def _measured_headline(run: RunView) -> Headline:
    result = run.result
    if not run.has_several_targets and run.key_stages:
        target_view, stage = run.key_stages[0]
        return _one_target_headline(target_view.target, stage)
    if result.comparison:
        return Headline(*conclusion(run.spec, result.targets, result.comparison))
    count = len(result.targets)
    passed = [target.name for target in result.targets if target.passed]
    if len(passed) < count:
        detail = f"Passed: {', '.join(passed)}." if passed else ""
        return Headline(f"{len(passed) or 'None'} of {count} targets passed.", detail)
    if result.verdict.reason == VerdictReason.MEASURED:
        return Headline(f"{count} targets were measured, with no objectives to judge them by.")
    return Headline(f"All {count} targets meet the objectives.")


def _error_headline(run: RunView) -> Headline:
    reason = run.result.verdict.reason
    regression = run.result.regression
    if not run.key_stages:
        return Headline("Nothing could be measured.")
    if reason == VerdictReason.INVALID_MEASUREMENT:
        invalid = sum(not stage.valid for stage in run.stages)
        which = "Some of these" if invalid < len(run.stages) else "These"
        where = f" in {invalid} of {len(run.stages)} stages" if len(run.stages) > 1 else ""
        detail = f"The load generator or its environment was at fault{where}."
        return Headline(f"{which} numbers cannot be trusted.", detail)
    if reason == VerdictReason.INCONCLUSIVE:
        detail = "The figures meet them, but may be lower than they would be under the load that was asked for."
        return Headline("This run cannot tell whether the objectives hold.", detail)
    if regression and reason == VerdictReason.NOTHING_COMPARED:
        return Headline("This run could not be compared with its baseline.", regression.summary)
    if regression and reason == VerdictReason.COMPARISON_INCOMPLETE:
        return Headline("This run could be compared with its baseline only in part.", regression.summary)
    if regression and reason == VerdictReason.UNCONFIRMED:
        return Headline("This run looks worse than its baseline, but a second run could not tell.", regression.summary)
    comparison = run.result.comparison
    if comparison and comparison.undecided and any(standing.rank for standing in comparison.ranking):
        return Headline(*conclusion(run.spec, run.result.targets, comparison))
    if reason == FaultReason.BUDGET_EXHAUSTED:
        return Headline("The run was stopped by its budget, so there is no verdict.", "What was measured is below.")
    return Headline("The run ended with an error, so there is no verdict.", "What was measured is below.")


def _paired_headline(run: RunView) -> Headline | None:
    """Where one target is the baseline for the others, and their comparison decides the verdict."""
    baseline, regression, verdict = run.spec.baseline_target, run.result.regression, run.result.verdict
    if not (baseline and regression):
        return None
    if verdict.reason == VerdictReason.REGRESSED:
        worse = list(dict.fromkeys(each.target for each in regression.findings if each.outcome == "Regressed"))
        claim = f"{listed(worse)} {'is' if len(worse) == 1 else 'are'} worse than {baseline}."
    elif verdict.reason in (VerdictReason.NOTHING_COMPARED, VerdictReason.COMPARISON_INCOMPLETE):
        claim = f"This run cannot tell whether there is a regression against {baseline}."
    elif verdict.passed:
        claim = f"There is no regression against {baseline}."
    else:
        return None
    return Headline(claim, regression.summary)


def headline(run: RunView) -> Headline:
    verdict = run.result.verdict
    regression = run.result.regression
    if verdict.phase == "Cancelled":
        return Headline("The run was cancelled, so there is no verdict.", "The stages that had finished are below.")
    if paired := _paired_headline(run):
        return paired
    if verdict.phase == "Error":
        return _error_headline(run)
    if regression and regression.outcome == "Regressed" and verdict.reason == VerdictReason.REGRESSED:
        twice = ", and a second run confirms it" if any(each.confirmed for each in regression.findings) else ""
        return Headline(f"This run is worse than its baseline{twice}.", regression.summary)
    measured = _measured_headline(run)
    if regression and any(each.confirmed is False for each in regression.findings):
        return Headline(measured.claim, f"{measured.detail} A regression did not repeat in a second run.".lstrip())
    if regression and not measured.detail:
        return Headline(measured.claim, regression.summary)
    return measured


def reasons(run: RunView) -> list[str]:
    """Why the run did not pass. If it passed although some targets missed, only the tables show those misses."""
    verdict = run.result.verdict
    if verdict.passed:
        return []
    detail = headline(run).detail
    excess_by_start = {
        f"{target.name}/{stage.name}: {view.name} is {view.value} ms": _excess(view)
        for target in run.result.targets
        for stage in target.stages
        for view in objective_views(stage)
        if view.state == "missed"
    }
    lines = [reason for reason in verdict.reasons if reason != detail]
    misses = {line: excess for line in lines if (excess := excess_by_start.get(line.partition(";")[0]))}
    # The misses change places among themselves, so that the worst is never the one that is folded away.
    worst_first = iter(sorted(misses, key=misses.__getitem__, reverse=True))
    return [next(worst_first, line) if line in misses else line for line in lines]


def _excess(view: ObjectiveView) -> float:
    """A missed objective's figure as a multiple of its limit, and 0 for any other."""
    return (view.value_ms or math.inf) / view.objective.max_ms if view.state == "missed" else 0


def caveats(run: RunView) -> str:
    """What the recommendation adds to the headline."""
    comparison = run.result.comparison
    if not comparison:
        return ""
    _, shown, rest = comparison.recommendation.partition(headline(run).detail or "\n")
    return rest.strip() if shown else comparison.recommendation


def _casts_doubt(remark: Remark, key_stage: StageResult | None) -> bool:
    problem = remark.problem
    if not problem or problem.effect == "Failed":
        return False
    if problem.misleads or not remark.stage:
        return True
    # A preemption is a finding about the server, and does not make the figures less sure.
    return remark.stage is key_stage and problem.kind != ProblemKind.PREEMPTIONS


def uncertainties(run: RunView) -> list[str]:
    result = run.result
    lines = comparison_remarks(result.comparison) if result.comparison else []
    for target_view in run.target_views:
        for remark in target_remarks(target_view.target):
            if _casts_doubt(remark, target_view.key_stage):
                place = f"{target_view.name}/{remark.stage.name}" if remark.stage else target_view.name
                lines.append(f"{place}: {remark.text}")
    lines += result.verdict.notes
    shown_elsewhere = {SIMULATED, *reasons(run), *(result.regression.notes if result.regression else [])}
    return [line for line in dict.fromkeys(lines) if line not in shown_elsewhere]


def diagnosis(run: RunView) -> list[str]:
    """Of the featured target, or else of each target that did not pass."""
    failed = [target_view for target_view in run.target_views if not target_view.target.passed]
    lines = []
    for target_view in [run.featured] if run.featured else failed:
        prefix = f"{target_view.name}/" if run.has_several_targets else ""
        lines += [prefix + line for line in explain(target_view.target)]
    return lines


def tiles(run: RunView) -> Iterator[Tile]:
    yield from _regression_tiles(run)
    stage = run.featured.key_stage if run.featured else None
    if not (run.featured and stage and stage.valid):
        return
    yield from _cost_tile(run, run.featured)
    standing = run.featured.standing
    capacity = run.featured.target.capacity
    if standing and standing.capacity_per_second:
        cell = ranking.capacity_cell(standing)
        yield Tile("Capacity", cell.text, "requests/s", _range(cell.subtext) or "within the objectives")
    elif capacity and (load := capacity.rate or capacity.concurrency):
        error = capacity.tolerance if capacity.limited_by == "Server" else None
        spread = describe_range(max(0, load * (1 - error)), load * (1 + error)) if error else ""
        bound = "" if capacity.limited_by == "Server" else "≥ "
        unit = rate_unit(bool(stage.turns)) if capacity.rate else "users"
        yield Tile("Capacity", bound + number(load), unit, _range(spread) or "within the objectives")
    elif stage.requests_per_second:
        rates = work_rates(stage, run.spec.workload.is_pooling)
        work = ", ".join(f"{rate} {unit.lower()}" for unit, rate in rates.items() if rate)
        yield Tile("Throughput", number(stage.requests_per_second), "requests/s", work)
    missed_first = sorted(objective_views(stage), key=_excess, reverse=True)
    for view in missed_first[:MAX_OBJECTIVE_TILES]:
        yield _objective_tile(stage, view)
    if not missed_first:
        for metric in HEADLINE_METRICS:
            if latency := stage.latency(metric):
                yield Tile(percentile_name(metric, 95), number(latency.p95), "ms", f"median {number(latency.p50)} ms")
    yield _failures_tile(stage, run.spec.max_error_rate)


def abbreviations(run: RunView) -> str:
    """Spells out the names that the tiles and notes use."""
    named = {objective.metric for stage in run.stages for _, objective in stage.goals()}
    metrics = [metric for metric in METRICS if metric in HEADLINE_METRICS or metric in named]
    return f"{spelled_out(metrics)} {P95_SPELLED_OUT}"


def _regression_tiles(run: RunView) -> Iterator[Tile]:
    findings = ordered_findings(run.result.regression) if run.result.regression else []
    for finding in findings[:1]:
        if finding.outcome == "Regressed":
            baseline, value, change, *_ = finding_cells(finding).values()
            name = f"{label(finding.figure)}, against the baseline"
            yield Tile(name, change or "worse", "", f"{baseline} to {value}", "bad wide")


def _range(spread: str) -> str:
    return f"range {spread}" if spread[:1].isdigit() else spread


def _cost_tile(run: RunView, target_view: TargetView) -> Iterator[Tile]:
    standing, currency = target_view.standing, run.spec.currency or ""
    if standing and standing.monthly_cost is not None:
        cell = ranking.monthly_cost_cell(standing)
        name = f"Cost a month, {ranking.describe_replicas(standing)}"
        yield Tile(name, cell.text, currency, _range(cell.subtext), "wide")
    elif standing and standing.cost and standing.cost.per_million_tokens is not None:
        cell = ranking.unit_cost_cell(run.spec, standing, standing.cost.per_million_tokens)
        name = f"Cost {priced_tokens(run.spec.workload.is_pooling)}"
        yield Tile(name, cell.text, currency, _range(cell.subtext) or "at capacity", "wide")


def _objective_tile(stage: StageResult, view: ObjectiveView) -> Tile:
    limit = f"{number(view.objective.max_ms, 8)} ms"
    if not view.value:
        return Tile(view.name, "none", "", f"the limit is {limit}", "bad" if view.state == "missed" else "warn")
    stopped = ", stopped early" if stage.stopped_early else ""
    if view.state == "missed":
        return Tile(view.name, view.value, "ms", f"misses {limit}{stopped}", "bad")
    is_sure = view.state == "met" and not is_inconclusive(stage)
    return Tile(view.name, view.value, "ms", f"within {limit}{stopped}", "good" if is_sure else "warn")


def _failures_tile(stage: StageResult, max_error_rate: float) -> Tile:
    requests = stage.requests
    if not requests.sent:
        return Tile("Measured requests", "none", "", f"{stage.name} ended before its first measured reply", "bad")
    remark = f"of {requests.sent:,} in {stage.name}"
    if unmeasured := describe_unmeasured(requests):
        remark += f", {unmeasured}"
    css_class = "bad" if requests.too_many_failed(max_error_rate) else ""
    return Tile("Failed requests", f"{requests.failed:,}", "", remark, css_class)
