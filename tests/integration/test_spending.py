import pytest

from support.retries import retry_if_held_up
from support.runs import BUSY_MACHINE, run
from support.simulator import simulator

STAGES = [{"name": "short", "concurrency": 1, "requests": 3}, {"name": "long", "concurrency": 4, "duration": "5m"}]
WORKLOAD = {"promptTokens": 20, "outputTokens": 4}


def test_a_run_stops_at_the_cost_of_its_requests_keeps_its_stages_and_does_not_pass(tmp_path):
    with simulator() as url:
        price = {"perRequest": 0.01, "perGpuHour": 0.36, "gpus": 2}
        done = run(tmp_path, url, stages=STAGES, workload=WORKLOAD, target={"price": price}, budget={"cost": 1})
    verdict, spend = done.result["verdict"], done.result["spend"]
    assert (done.code, verdict["phase"], verdict["reason"]) == (3, "Error", "BudgetExhausted")
    assert [stage["name"] for stage in done.target["stages"]] == ["short"]
    requests = sum(part["requests"] for part in done.target["totals"].values())
    assert spend["cost"] == pytest.approx(0.01 * requests + 0.36 * spend["gpuHours"]) and spend["cost"] >= 1
    assert "GPU hours and cost" in done.output


def test_a_search_that_uses_up_its_budget_reports_the_bound_that_it_has(tmp_path):
    settings = {"load": BUSY_MACHINE | {"search": {"by": "Concurrency"}}, "target": {"price": {"perRequest": 0.01}}}
    with simulator() as url:
        done = retry_if_held_up(
            lambda _: run(tmp_path, url, stages=None, workload={"outputTokens": 15}, budget={"cost": 0.3}, **settings),
            lambda done: set() if "concurrency" in done.target["capacity"] else done.problems.keys(),
        )
    capacity, verdict = done.target["capacity"], done.result["verdict"]
    assert (done.code, verdict["reason"], capacity["limitedBy"]) == (3, "BudgetExhausted", "Interrupted")
    assert f"at least concurrency {capacity['concurrency']}" in capacity["message"]
    assert capacity["message"] in done.output
