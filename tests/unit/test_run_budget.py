import json
import os
import random
import shutil
import subprocess
import time

import pytest

from latbench.cli.local_commands import validate
from latbench.estimate import estimate_lines
from latbench.manifest.reader import parse_spec
from latbench.result.run import Fault, TargetResult
from latbench.result.spend import Spend
from latbench.spec.target import Price
from latbench.verdict.budget import allowance_for, priced_spend, spend_until, time_left_s, why_exhausted
from latbench.verdict.build import build_result
from latbench_operator.manifests.idle_stop import MAX_SILENCE_S, probe_script
from latbench_operator.pods.state import IDLE_STOP_MESSAGE
from support.tuned import tuned_result

HOSTED = {"name": "api", "url": "https://llm.example.com", "price": {"perRequest": 0.01}}


def pool(name, gpus=1, price=2.0):
    return {"name": name, "vllm": {"model": "m", "gpus": gpus}, "price": {"perGpuHour": price}}


def seconds_of(spec, index, finished=None):
    allowance = allowance_for(spec, spec.targets[index], 1, finished or {}, {})
    return time_left_s(allowance, spend_until(1, allowance))


@pytest.mark.parametrize("budget", [{"gpuHours": 5}, {"cost": 42}])
def test_a_budget_gives_each_pool_the_same_time(budget):
    spec = parse_spec({"targets": [pool("small"), pool("large", gpus=4, price=10)], "budget": budget})
    assert [seconds_of(spec, 0), seconds_of(spec, 1)] == pytest.approx([3600, 3600])


def test_what_a_finished_pool_left_goes_to_the_others():
    spec = parse_spec({"targets": [pool("a"), pool("b")], "budget": {"gpuHours": 2}})
    assert seconds_of(spec, 1, {"a": Spend(gpu_hours=0.5)}) == pytest.approx(1.5 * 3600)


def test_pools_that_use_all_they_may_never_pass_the_budget_together():
    rng = random.Random(1)
    for _ in range(50):
        pools = [pool(f"p{n}", rng.choice([1, 2, 8]), rng.uniform(0, 9)) for n in range(rng.randint(1, 6))]
        spec = parse_spec({"targets": pools, "budget": {"gpuHours": 7, "cost": 20}})
        finished = {}
        for target in spec.targets:
            allowance = allowance_for(spec, target, 1, finished, {})
            left_s = time_left_s(allowance, spend_until(1, allowance))
            assert why_exhausted(allowance, spend_until(2 + left_s, allowance))
            finished[target.name] = spend_until(1 + left_s * rng.choice([0.3, 1]), allowance)
        assert sum(spend.gpu_hours for spend in finished.values()) <= 7.0001
        assert sum(spend.cost for spend in finished.values()) <= 20.0001


def test_a_hosted_api_stops_at_the_cost_of_its_requests_and_uses_no_gpu_hours():
    spec = parse_spec({"targets": [pool("a"), HOSTED], "budget": {"gpuHours": 1, "cost": 10}})
    allowance = allowance_for(spec, spec.targets[1], 1, {}, {})
    assert not why_exhausted(allowance, spend_until(1e6, allowance, for_requests=4.9))
    assert "budget.cost, which was 5" in why_exhausted(allowance, spend_until(2, allowance, for_requests=5))


def test_the_estimate_of_a_search_counts_the_start_and_every_gpu():
    spec = parse_spec({"targets": [pool("a", gpus=2, price=3)], "load": {"search": {}}, "currency": "USD"})
    assert list(estimate_lines(spec, [])) == [
        "GPU hours: about 0.57, and up to 18.00 at the time limits.",
        "Cost of the GPUs: about 1.70 USD, and up to 54.00 USD at the time limits.",
    ]


@pytest.mark.parametrize(
    ("is_scheduled", "fields", "most"),
    [
        (False, {}, "9.00"),
        (False, {"baseline": {"benchmark": "earlier"}}, "18.00"),
        (False, {"baseline": {"benchmark": "earlier"}, "gate": {"confirm": False}}, "9.00"),
        (True, {}, "18.00"),
        (True, {"gate": {"confirm": False}}, "9.00"),
    ],
)
def test_the_most_gpu_hours_include_a_regressions_confirmation(tmp_path, capsys, is_scheduled, fields, most):
    spec = {"targets": [pool("a")], "load": {"search": {}}, **fields}
    manifest = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark", "metadata": {"name": "b"}}
    if is_scheduled:
        manifest["kind"], spec = "LatencyBenchmarkSchedule", {"schedule": "0 2 * * *", "template": spec}
    (path := tmp_path / "m.yaml").write_text(json.dumps({**manifest, "spec": spec}))
    validate(path)
    assert f"GPU hours: about 0.28, and up to {most} at the time limits." in capsys.readouterr().out


def test_a_servers_probe_fails_only_after_a_long_silence_and_says_so(tmp_path):
    log = tmp_path / "termination-log"
    log.touch()

    def probe():
        return subprocess.run(["sh", "-c", probe_script(tmp_path, log)], capture_output=True).returncode

    def changed(seconds_ago):
        os.utime(tmp_path / "..2027", (time.time() - seconds_ago,) * 2)

    assert probe() == 0, "an unknown age passes"
    (tmp_path / "..2027").mkdir()
    (tmp_path / "..data").symlink_to("..2027")
    changed(MAX_SILENCE_S + 5)
    assert (probe(), log.read_text().strip()) == (1, IDLE_STOP_MESSAGE)
    changed(MAX_SILENCE_S - 60)
    assert (probe(), log.read_text()) == (0, "")


@pytest.mark.parametrize("tools", [[], ["stat"], ["stat", "date"], ["stat", "date", "expr"]])
def test_a_servers_probe_passes_in_an_image_that_lacks_its_tools_and_its_termination_log(tmp_path, tools):
    (tmp_path / "..data").mkdir()
    for tool in tools:
        (tmp_path / tool).symlink_to(shutil.which(tool))
    command = [shutil.which("sh"), "-c", probe_script(tmp_path, tmp_path / "absent" / "log")]
    assert subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True).returncode == 0


@pytest.mark.parametrize("error", [Fault(reason="BudgetExhausted", message="the tuner stopped in trial 9"), None])
def test_a_pool_whose_tuning_was_cut_short_is_ranked_at_its_best_so_far_and_no_winner_is_named(error):
    result = tuned_result()
    [target], spec = result.targets, parse_spec(result.spec)
    assert result.comparison.winner == "h100"
    target.tuning.finished, target.error = False, error
    comparison = build_result("cut-short", spec, [target], cancelled=not error).comparison
    assert (comparison.ranking, comparison.winner) == (result.comparison.ranking, None)
    assert comparison.undecided == ["h100"] and "So far" in comparison.recommendation


@pytest.mark.parametrize(
    ("before", "after", "gpu_hours", "cost"),
    [(None, {"perGpuHour": 3}, None, None), ({"perGpuHour": 3}, {"perGpuHour": 3, "gpus": 8}, 8, 24)],
)
def test_the_spend_follows_a_corrected_gpu_count_and_is_not_zero_when_unknown(before, after, gpu_hours, cost):
    spec = parse_spec({"targets": [{"name": "a", "url": "http://h", "price": before}]})
    target = TargetResult(name="a", spend=spend_until(4600, allowance_for(spec, spec.targets[0], 1000, {}, {})))
    spend = priced_spend(target, Price.model_validate(after))
    assert (spend.gpu_hours, spend.cost) == (gpu_hours, cost)
