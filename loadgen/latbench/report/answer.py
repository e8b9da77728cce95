"""The top of the report: the answer, its key figures, and any reason to doubt them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from latbench.report.views import Outline, TargetView
from latbench.result.formatting import (
    INCONCLUSIVE,
    USUAL_METRICS,
    ObjectiveView,
    counted,
    describe_load,
    describe_unmeasured,
    is_inconclusive,
    number,
    objective_views,
    percentile_name,
)
from latbench.result.stage import StageResult
from latbench.verdict.diagnosis import explain
from latbench.verdict.error_advice import failed_throughout_warmup
from latbench.verdict.headline import mean_in_flight
from latbench.verdict.recommendation import SIMULATED_PREFIX
from latbench.verdict.rules import SIMULATED

MAX_OBJECTIVE_TILES = 8


class Tile(NamedTuple):
    label: str
    value: str
    unit: str = ""
    remark: str = ""
    tone: str = ""


def _alone(target_view: TargetView, stage: StageResult) -> str:
    target, name = target_view.target, target_view.name
    if capacity := target.capacity:
        if not capacity.stage:
            return f"No load was found at which {name} meets the objectives."
        bound = "up to" if capacity.limited_by == "Server" else "at least"
        load = f"{capacity.concurrency:,} users at once" if capacity.concurrency else describe_load(stage)
        return f"{name} serves {bound} {load} within the objectives."
    goals = [goal for _, goal in stage.goals()]
    if not target.passed:
        if stage.passed:
            return f"{name} failed during the run."
        if (stage.requests.failed and not stage.requests.succeeded) or failed_throughout_warmup(target):
            return f"Every request to {name} failed at {describe_load(stage)}."
        missed = any(view.state == "missed" and view.value for view in objective_views(stage))
        return f"{name} {'misses the objectives' if missed else 'fails'} at {describe_load(stage)}."
    if goals and stage.judged:
        return f"{name} meets the objectives at {describe_load(stage)}."
    what, latency = ("first token", stage.ttft_ms) if stage.ttft_ms else ("reply", stage.e2e_ms)
    within = f", and 95% got their {what} within {number(latency.p95)} ms" if latency else ""
    return f"{name} served {stage.requests.succeeded:,} requests at {describe_load(stage)}{within}."


def _measured(run: Outline) -> tuple[str, str]:
    comparison = run.result.comparison
    if not run.several and run.key_stages:
        target_view, key = run.key_stages[0]
        held = [
            stage
            for stage in run.stages
            if stage.judged and stage.passed and mean_in_flight(stage) < mean_in_flight(key)
        ]
        backing = f"It passes at {describe_load(max(held, key=mean_in_flight))}." if held and not key.passed else ""
        if capacity := target_view.target.capacity:
            backing = capacity.message[:1].upper() + capacity.message[1:] + "."
        return _alone(target_view, key), backing
    if comparison:
        # The page has its own label for a simulation.
        claim, _, terms = comparison.recommendation.removeprefix(SIMULATED_PREFIX).partition(": ")
        return claim.rstrip(".") + ".", re.sub("^at ", "At ", terms)
    passed, count = (
        [target_view.name for target_view in run.target_views if target_view.target.passed],
        len(run.target_views),
    )
    if len(passed) < count:
        return f"{len(passed) or 'None'} of {count} targets passed.", f"Passed: {', '.join(passed)}." * bool(passed)
    if run.result.verdict.reason == "Measured":
        return f"{count} targets were measured, with no objectives to judge them by.", ""
    return f"All {count} targets meet the objectives.", ""


def headline(run: Outline) -> tuple[str, str]:
    """The answer in a sentence, and a line that backs it."""
    verdict, regression = run.result.verdict, run.result.regression
    if verdict.phase == "Cancelled":
        return "The run was cancelled, so there is no verdict.", "The stages that had finished are below."
    if verdict.phase == "Error":
        if not run.key_stages:
            return "Nothing could be measured.", ""
        if verdict.reason == "InvalidMeasurement":
            void, count = sum(not stage.valid for stage in run.stages), len(run.stages)
            which = "Some of these" if void < count else "These"
            where = f" in {void} of {count} stages" * (count > 1)
            return (
                f"{which} numbers cannot be trusted.",
                f"The load generator or its surroundings were at fault{where}.",
            )
        if verdict.reason == INCONCLUSIVE:
            return "This run cannot tell whether the objectives hold.", "The server had less to do than was asked for."
        if regression and verdict.reason == "NothingCompared":
            return "This run could not be compared with its baseline.", regression.summary
        if regression and verdict.reason == "ComparisonIncomplete":
            return "This run could be compared with its baseline only in part.", regression.summary
        return "The run ended with an error, so there is no verdict.", "What was measured is below."
    if regression and regression.outcome == "Regressed" and verdict.reason == "Regressed":
        return "This run is worse than its baseline.", regression.summary
    claim, backing = _measured(run)
    return claim, backing or (regression.summary if regression else "")


def reasons(run: Outline) -> list[str]:
    """In a comparison that passed, the losers' misses are no news: the tables have them."""
    verdict = run.result.verdict
    return [] if verdict.passed else [reason for reason in verdict.reasons if reason != headline(run)[1]]


def _uncertainties(run: Outline) -> Iterator[str]:
    result = run.result
    elsewhere = {SIMULATED, *(result.regression.notes if result.regression else [])}
    if result.comparison:
        yield from result.comparison.notes
        yield from result.comparison.differences
    for target_view in run.target_views:
        target, key = target_view.target, target_view.key_stage
        yield from (f"{target.name}: {problem.message}" for problem in target.problems if problem.effect != "Failed")
        for stage in target.stages:
            for problem in stage.problems:
                # A preemption is a finding about the server, and takes nothing from the figures.
                bears = problem.effect == "Note" and stage is key and problem.kind != "Preemptions"
                if bears or problem.misleads:
                    yield f"{target.name}/{stage.name}: {problem.message}"
    yield from (note for note in result.verdict.notes if note not in elsewhere)


def uncertainties(run: Outline) -> list[str]:
    told = set(reasons(run))
    return [uncertainty for uncertainty in dict.fromkeys(_uncertainties(run)) if uncertainty not in told]


def fold(lines: list[str], most: int) -> tuple[list[str], list[str]]:
    """What to show and what to fold away. Lines that differ only by their subject and numbers show once."""
    kinds: dict[str, str] = {}
    for line in lines:
        kinds.setdefault(re.sub(r"^\S+|[\d.,]+", "", line), line)
    shown = lines if len(lines) <= 2 else list(kinds.values())[:most]
    return shown, [line for line in lines if line not in shown]


def diagnosis(run: Outline) -> list[str]:
    target_views = (
        [run.lead] if run.lead else [target_view for target_view in run.target_views if not target_view.target.passed]
    )
    return [
        f"{target_view.name}/" * run.several + line
        for target_view in target_views
        for line in explain(target_view.target)
    ]


def tiles(run: Outline) -> Iterator[Tile]:
    if not (run.lead and (stage := run.lead.key_stage) and stage.valid):
        return
    standing = run.lead.standing
    if standing and standing.monthly_cost is not None:
        sign, words = ("≤ ", "at most ") if standing.may_need_fewer_replicas else ("", "")
        replicas = words + counted(standing.replicas, "replica") if standing.replicas else "billed by use"
        yield Tile("Cost a month", sign + number(standing.monthly_cost), "", replicas)
    elif standing and standing.cost and (per_million := standing.cost.per_million_output_tokens) is not None:
        sign = "≤ " if run.costs_less_if_faster(run.lead) else ""
        yield Tile("Cost at capacity", sign + number(per_million), "", "per million output tokens")
    if standing and standing.capacity_per_second:
        capacity = "≥ " * bool(standing.lower_bound) + number(standing.capacity_per_second)
        yield Tile("Capacity", capacity, "requests/s", "within the objectives")
    elif stage.requests_per_second:
        tokens = f"{number(stage.output_tokens_per_second or 0)} output tokens/s"
        yield Tile("Throughput", number(stage.requests_per_second), "requests/s", tokens)
    views = sorted(objective_views(stage), key=lambda view: view.state != "missed")[:MAX_OBJECTIVE_TILES]
    yield from (_objective_tile(stage, view) for view in views)
    if not views:
        for metric in USUAL_METRICS:
            if latency := stage.latency(metric):
                yield Tile(percentile_name(metric, 95), number(latency.p95), "ms", f"median {number(latency.p50)} ms")
    yield _failures_tile(stage, run.spec.max_error_rate)


def _objective_tile(stage: StageResult, view: ObjectiveView) -> Tile:
    limit = f"{number(view.goal.max_ms, 8)} ms"
    if not view.value:
        return Tile(view.name, "none", "", f"the limit is {limit}", "bad" if view.state == "missed" else "warn")
    stopped = ", stopped early" if stage.stopped_early else ""
    if view.state == "missed":
        return Tile(view.name, view.value, "ms", f"misses {limit}{stopped}", "bad")
    sure = view.state == "met" and not is_inconclusive(stage)
    return Tile(view.name, view.value, "ms", f"within {limit}{stopped}", "good" if sure else "warn")


def _failures_tile(stage: StageResult, max_error_rate: float) -> Tile:
    requests = stage.requests
    if not requests.sent:
        return Tile("Measured requests", "none", "", f"{stage.name} ended before its first measured reply", "bad")
    remark = ", ".join(filter(None, [f"of {requests.sent:,} in {stage.name}", describe_unmeasured(requests)]))
    tone = "bad" if requests.too_many_failed(max_error_rate) else ""
    return Tile("Failed requests", f"{requests.failed:,}", "", remark, tone)
