"""What `kubectl get` and `kubectl describe` have to show of a benchmark."""

import json
import re
from datetime import UTC, datetime

import pytest

from latbench.driver import Progress
from latbench.kube.status import BenchmarkStatus, TargetStatus
from latbench.result.capacity import Capacity
from latbench_operator.benchmark.status import failed_status, finished_status, unfinished_status, with_figures
from latbench_operator.waits import Failure, Reason
from support.reports import nights, run, unreachable
from support.stage_hand import LIVE

NOW = datetime(2030, 1, 1, tzinfo=UTC)
RESOURCE = {"metadata": {"generation": 1}, "spec": {}}


def status_with(result):
    return with_figures(finished_status(RESOURCE, BenchmarkStatus(), result.verdict, NOW), result)


def status_while(*targets):
    return unfinished_status(RESOURCE, BenchmarkStatus(targets=list(targets)), NOW)


def test_a_comparison_shows_its_winner_at_the_stage_that_it_is_ranked_by():
    result = run((5, 10, 15, 20, 25, 30, 40, 50), 3)
    status, winner = status_with(result), result.comparison.ranking[0]
    assert winner.name == result.comparison.winner != result.targets[0].name
    assert (status.summary.target, status.summary.stage) == (winner.name, winner.stage)
    ranked_by = {standing.name: [standing.stage] for standing in result.comparison.ranking}
    assert {target.name: [stage["name"] for stage in target.stages] for target in status.targets} == ranked_by
    assert (
        status.abridged
        and f"winner {winner.name}, " in status.detail
        and f"{winner.monthly_cost:,.0f} a month" in status.detail
    )


@pytest.mark.parametrize(("change", "words"), [({"tied": ["pool-a", "pool-b"]}, "2 tied"), ({}, "no winner")])
def test_a_comparison_without_a_winner_names_none_and_says_whose_figures_it_shows(change, words):
    result = run(targets=2)
    result.comparison = result.comparison.model_copy(update={"winner": None, "tied": None} | change)
    status = status_with(result)
    assert status.detail == f"{words}; showing {status.summary.target} (simulated)"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"rate": 41.333, "limited_by": "Server", "tolerance": 0.05}, "capacity 41.3/s ±5%"),
        ({"concurrency": 64, "limited_by": "Cap"}, "capacity at least 64 concurrent"),
    ],
)
def test_a_search_shows_its_capacity_and_only_the_stage_there(fields, words):
    result = run((5, 6, 7))
    [target] = result.targets
    target.capacity = Capacity(stage=target.stages[1].name, message="m", probes=3, load_seconds=9, **fields)
    status = status_with(result)
    assert status.detail == f"{words} (simulated)"
    assert [stage["name"] for stage in status.stored()["targets"][0]["stages"]] == [target.capacity.stage]


def test_an_error_shows_its_reason_and_nothing_that_was_provisional():
    assert status_with(unreachable()).detail == "Unreachable"
    progress = Progress(stage="s", stages=1, percent=40, seconds_left=90, capacity_estimate=5, live=LIVE)
    running = status_while(TargetStatus(name="a", phase="Running", progress=progress))
    assert (running.live.ttft, running.summary, running.progress) == ("~41/52/63ms", None, "40%, ~5/s, 90s left")
    ended = failed_status(RESOURCE, running, Failure(Reason.INTERNAL_ERROR, "a fault"), NOW)
    assert (ended.detail, ended.progress, ended.live, ended.targets) == ("InternalError", "40%", None, [])


def test_a_wait_is_shown_unless_it_is_only_for_another_targets_turn():
    queued = TargetStatus(name="b", phase="Queued", reason="Queued")
    stuck = TargetStatus(name="a", phase="Preparing", reason="Unschedulable", deadline=NOW)
    assert status_while(queued).detail == "b: Queued"
    assert status_while(queued, stuck).detail == "a: Unschedulable"
    assert status_while(queued, TargetStatus(name="a", phase="Running")).detail is None


def test_a_regressed_run_keeps_only_the_findings_that_changed():
    result, _ = nights(12)
    status = status_with(result)
    changed = [finding.figure for finding in result.regression.findings if finding.outcome != "Unchanged"]
    assert 0 < len(changed) < len(result.regression.findings)
    assert [finding["figure"] for finding in status.regression["findings"]] == changed
    assert status.detail.startswith("Regressed")


def test_a_status_keeps_a_few_fixed_stages_all_with_rounded_figures():
    result = run((5, 10, 15), 2)
    status = status_with(result).stored()
    assert [len(target["stages"]) for target in status["targets"]] == [3, 3] and "abridged" not in status
    p95 = status["targets"][0]["stages"][0]["ttftMs"]["p95"]
    assert p95 == pytest.approx(result.targets[0].stages[0].ttft_ms.p95, rel=0.0005)
    digits = [text.replace(".", "").strip("0") for text in re.findall(r": (\d+\.\d*[1-9])", json.dumps(status))]
    assert max(map(len, digits)) == 4
