"""`latbench plan`: a result at other prices, demand, objectives and lengths, and the load at which to scale."""

import json
import re

import pytest
import yaml
from typer.testing import CliRunner

from latbench.cli import app
from latbench.errors import BadInput
from latbench.performance import what_if
from latbench.regression.files import read_result
from latbench.report.charts import load_charts
from latbench.report.formats import FORMATS
from latbench.report.model_charts import model_charts
from latbench.report.views import run_view
from latbench.result.capacity import Capacity
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.objective import Objective
from latbench.verdict.build import build_result
from latbench.verdict.pricing import has_other_prices, reprice
from support.control_plane import ROOT
from support.modelled import modelled_target

PRICES = {"one": {"perGpuHour": 1, "gpus": 1}, "two": {"perGpuHour": 3, "gpus": 1}}


def result_of(targets, prices=PRICES, **fields):
    listed = [{"name": each.name, "url": "http://llm", "price": prices.get(each.name)} for each in targets]
    spec = {"targets": listed, "objectives": [{"metric": "e2e", "max": "1s"}], "load": {"search": {}}}
    return build_result("pools", BenchmarkSpec.model_validate(spec | fields), targets)


@pytest.fixture
def result():
    return result_of([modelled_target("one", 5, step_ms=10), modelled_target("two", 10, step_ms=5)], currency="EUR")


@pytest.fixture
def plan(tmp_path, monkeypatch, result):
    monkeypatch.setattr(what_if, "_REQUESTS", 3000)

    def plan(*words, of=result, code=0):
        (tmp_path / "result.json").write_text(FORMATS["json"].render(of))
        done = CliRunner().invoke(app, ["plan", str(tmp_path), *words], catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done.stdout

    return plan


def ranking(text):
    return {standing["name"]: standing for standing in json.loads(text)["ranking"]}


def test_with_no_option_the_json_is_the_results_own_comparison(plan, result):
    assert json.loads(plan("--format=json")) == result.comparison.stored()


def test_prices_demand_and_headroom_are_exact(plan):
    # 40 requests/s with half kept free take 16 replicas of 5 or 8 of 10.
    found = ranking(plan("--format=json", "--demand=40", "--headroom=0.5", "--price=two=1.5"))
    assert [(name, each["replicas"], each["monthlyCost"]) for name, each in found.items()] == [
        ("two", 8, 8 * 1.5 * 730),
        ("one", 16, 16 * 730),
    ]
    assert "7,300 USD a month on 10 replicas" in plan("--demand=40", "--currency=USD")


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/fixtures/0.1.0/results/*.json")), ids=lambda path: path.name)
def test_an_old_result_takes_new_prices_and_keeps_its_measurements(path):
    old = read_result(path)
    assert not has_other_prices(old, BenchmarkSpec.model_validate(old.spec))

    def at(price):
        targets = [target | {"price": {"perGpuHour": price, "gpus": 1}} for target in old.spec["targets"]]
        return reprice(old, BenchmarkSpec.model_validate(old.spec | {"targets": targets})).targets[0].stages[0]

    assert at(3).cost.per_thousand_requests == pytest.approx(3 * at(1).cost.per_thousand_requests)
    assert at(3).model_copy(update={"cost": None}) == old.targets[0].stages[0].model_copy(update={"cost": None})


def test_a_prediction_is_marked_has_a_range_and_agrees_with_queueing_theory(plan):
    # One request at a time, for 20 steps of 10 ms, saturates at 5 a second.
    text = plan("--format=json", "--objective=e2e:99:10000s", "--output-tokens=20")
    one = ranking(text)["one"]
    assert one["capacityLow"] < one["capacityPerSecond"] == pytest.approx(5, rel=0.03)
    assert one["capacityHigh"] > 5 and "stage" not in one
    assert one["cost"]["perMillionOutputTokens"] == pytest.approx(1e6 / 3600 / 100, rel=0.03)
    comparison = json.loads(text)
    assert comparison["recommendation"].startswith("Predicted, not measured.")
    assert comparison["predictedFor"] == "p99 E2E within 10000s and replies of 20 tokens"


def test_the_range_of_a_predicted_cost_reaches_that_of_the_lowest_predicted_capacity(plan, monkeypatch):
    monkeypatch.setattr(what_if, "_possible_rates", lambda *arguments: [arguments[-1], arguments[-1] / 1.14])
    one = ranking(plan("--format=json", "--prompt-tokens=110"))["one"]
    at_lowest = one["cost"]["perThousandRequests"] * one["capacityPerSecond"] / one["capacityLow"]
    assert one["costHigh"] == pytest.approx(at_lowest, rel=0.001)


def test_an_objective_on_another_metric_leaves_the_benchmarks_own_in_force(plan):
    assert ranking(plan("--format=json", "--objective=ttft:95:100s"))["one"]["binding"] == "p95 E2E within 1s"


def test_an_objective_that_no_load_meets_leaves_no_rank(plan):
    assert "predicted to miss p95 E2E within 1ms at any load" in plan("--objective=e2e:95:1ms", code=1)


def test_there_is_no_winner_while_a_target_has_no_model(plan, result):
    result.targets[1].capacity.model, result.targets[1].capacity.why_no_model = None, "its tokens come in lumps"
    comparison = json.loads(plan("--format=json", "--output-tokens=12"))
    assert "winner" not in comparison and comparison["undecided"] == ["two"]
    assert "its tokens come in lumps" in comparison["ranking"][1]["unranked"]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--price=three=1", "no target 'three'; it has one, two"),
        ("--price=one", "not NAME=PRICE"),
        ("--price=one=$2", "not a number"),
        ("--price=one=nan", "perGpuHour"),
        ("--price=one.perHour=1", "perHour"),
        ("--demand=0", "demand.rate"),
        ("--headroom=20", "demand.headroom"),
        ("--currency=$", "currency"),
        ("--objective=ttft:300ms", "METRIC:PERCENTILE:MAX"),
        ("--objective=ttft:0.95:300ms", "not as a fraction"),
        ("--objective=ttft:95:300", "unit"),
        ("--objective=itl:95:30ms", "predicts only"),
        ("--prompt-tokens=300", "the server takes 256"),
        ("--output-tokens=31", "outside what the probes covered, which is 5 to 30"),
        ("--format=keda", "--namespace, --deployment, --prometheus"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused_with_its_cause(plan, result, option, words):
    result.targets[0].setup.max_model_len = result.targets[1].setup.max_model_len = 256
    with pytest.raises(BadInput, match=re.escape(words)):
        plan(option)


def capacity_with(covered, step_time=None, **limits):
    """Of a server with steps of 10 ms and no objective, probed with prompts of 100 tokens and replies of 10."""
    stored = modelled_target("one", 5, step_ms=10).capacity.stored()
    stored["model"]["server"] |= limits
    stored["model"]["server"]["stepTime"] |= step_time or {}
    stored["model"] |= {"objectives": [], "covered": {"rate": 9} | covered}
    return Capacity.model_validate(stored)


@pytest.mark.parametrize(
    ("limits", "prompt_tokens"),
    [({"maxSequences": None, "kvTokens": 880}, 300), ({"maxSequences": 8, "kvTokens": None}, 50)],
)
def test_a_limit_that_may_be_the_cache_or_the_batch_is_refused_where_the_two_differ(monkeypatch, limits, prompt_tokens):
    monkeypatch.setattr(what_if, "_REQUESTS", 2000)
    capacity = capacity_with({"sequences": 8, "kvTokens": 880}, **limits)
    assert what_if.predict_capacity(capacity, what_if.Question()).rate == pytest.approx(80, rel=0.05)
    with pytest.raises(BadInput, match="whether the KV cache or a batch limit"):
        what_if.predict_capacity(capacity, what_if.Question(prompt_tokens=prompt_tokens))


def test_prompts_of_one_length_do_not_show_that_their_time_grows_with_its_square(monkeypatch):
    monkeypatch.setattr(what_if, "_REQUESTS", 2000)
    capacity = capacity_with({"sequences": 1, "kvTokens": 110}, {"attentionPairMs": 0.01})
    with pytest.raises(BadInput, match="how a prompt's time grows"):
        what_if.predict_capacity(capacity, what_if.Question(prompt_tokens=300))
    # 100 ms of steps, and 50 ms for 100 tokens of prompt, which is 60 or 72 ms for 120.
    near = what_if.predict_capacity(capacity, what_if.Question(prompt_tokens=120))
    assert near.low < 1000 / 172 and near.high > 1000 / 160


def test_a_limit_so_tight_that_an_unseen_front_end_decides_it_is_refused(monkeypatch):
    monkeypatch.setattr(what_if, "_REQUESTS", 2000)
    capacity = capacity_with({"sequences": 1, "kvTokens": 110}, frontEndMs=30)
    loose, tight = (what_if.Question([Objective(metric="ttft", max=limit)]) for limit in ("1s", "35ms"))
    assert what_if.predict_capacity(capacity, loose).rate > 8
    with pytest.raises(BadInput, match="how long requests wait before they reach the engine"):
        what_if.predict_capacity(capacity, tight)


def test_the_range_widens_with_the_distance_from_the_measured_lengths(monkeypatch):
    monkeypatch.setattr(what_if, "_REQUESTS", 2000)
    capacity = capacity_with({"sequences": 1, "kvTokens": 110})
    answers = [what_if.predict_capacity(capacity, what_if.Question(prompt_tokens=each)) for each in (100, 150, 300)]
    same, near, far = (answer.high / answer.low for answer in answers)
    assert same < near < far


def test_the_scaled_object_holds_a_replica_at_the_load_that_queueing_theory_gives(plan):
    words = ["--format=keda", "--headroom=0", "-n", "123", "--deployment=llm.v2", "--prometheus=http://p:9090/#a: b"]
    body = yaml.safe_load(plan(*words, "--target=one"))
    assert (body["metadata"]["namespace"], body["spec"]["scaleTargetRef"]) == ("123", {"name": "llm.v2"})
    [trigger] = body["spec"]["triggers"]
    assert trigger["metadata"]["serverAddress"] == "http://p:9090/#a: b"
    assert r'vllm:num_requests_waiting{namespace="123",pod=~"llm\\.v2-' in trigger["metadata"]["query"]
    busy = 5 * 0.95 * 0.1  # The search's tolerance is kept free.
    assert float(trigger["metadata"]["threshold"]) == pytest.approx(busy + busy**2 / 2 / (1 - busy), rel=0.1)


def test_without_a_model_or_a_price_the_load_to_scale_at_comes_from_a_lighter_stage(plan):
    target = modelled_target("one", 5, step_ms=10)
    target.capacity.model = None
    in_flight = 4 * target.stage("light").e2e_ms.mean / 1e3
    text = plan("--demand=10", of=result_of([target], prices={}))
    assert f"Scale one at {in_flight:.3g} requests in flight" in text and "needs 3 replicas" in text


def test_every_format_names_the_currency(result):
    for name in ("json", "html", "markdown", "csv"):
        assert "EUR" in FORMATS[name].render(result), name


def test_the_report_draws_the_model_and_shows_a_burst_only_against_its_replay(result):
    run = run_view(result)
    by_rate, replayed = model_charts(run)
    assert [dot[3] for dot in by_rate["series"][0]["dots"]] == ["best"]
    assert [dot[2] for dot in replayed["series"][0]["dots"]] == ["burst", "capacity"]
    assert "ramp-" not in json.dumps(load_charts(run)) and result.targets[0].stage("ramp-2-rate-9").cost is None
    markdown = FORMATS["markdown"].render(result)
    assert "a model of the server chose the probes" in markdown and "| ramp-2" not in markdown
    assert "How the capacity was found" in FORMATS["html"].render(result)
