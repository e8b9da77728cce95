"""The tuner's candidates, its choice of trials, its conclusion, and how that is shown."""

import math
import random

import pytest
import yaml
from pydantic import ValidationError

from latbench.cli.display import show_result
from latbench.report.html import render
from latbench.report.markdown import render_markdown
from latbench.report.tuning import tuning_views
from latbench.result.capacity import Curve
from latbench.result.run import Fault, Result, TargetResult
from latbench.result.tuning import Predicted, Trial
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.managed import Sglang, Vllm
from latbench.spec.search import Search
from latbench.tuning.candidates import candidates_of, with_settings
from latbench.tuning.choice import MAX_CONFIRMATIONS, MAX_FAILURES_AT_FIRST, MAX_TRIALS, next_trial
from latbench.tuning.conclusion import conclude
from latbench.tuning.standing import standings
from latbench.tuning.trials import PlannedTrial, record_trial
from latbench.verdict.build import build_result
from support.modelled import modelled_target
from support.reports import HOSTILE
from support.tuned import flags_of, run_trials, server_with, tuned_result

ONE_BATCH = {"--max-num-seqs": [False], "--max-num-batched-tokens": [False]}


def servers_of(server):
    return [with_settings(server, settings) for settings in candidates_of(server)]


def outcome_of(server, rate_of, **options):
    tuning = conclude(server, Search(), run_trials(server, rate_of, **options))
    return tuning, None if tuning.winner is None else servers_of(server)[tuning.winner]


def test_the_default_search_splits_the_same_gpus_and_varies_only_the_batch_limits():
    baseline, *others = servers_of(server_with({}, gpus=4, replicas=2))
    assert (baseline.gpus, baseline.replicas, baseline.args, baseline.tune) == (4, 2, None, None)
    assert {(each.gpus, each.replicas) for each in others} == {(4, 2), (2, 4), (1, 8)}
    assert {flag for each in others for flag in flags_of(each)} == {"--max-num-seqs", "--max-num-batched-tokens"}


def test_sglang_is_tuned_with_its_own_flags():
    server = Sglang.model_validate({"model": "m", "gpus": 4, "tune": {"args": {"--tp": [2]}}})
    last = servers_of(server)[-1]
    assert (last.gpus, last.replicas) == (2, 2)
    assert set(flags_of(last)) == {"--max-running-requests", "--chunked-prefill-size"}


@pytest.mark.parametrize("args", [["-tp", "2"], ["--data_parallel_size=2"], ["--config", "server.yaml"]])
def test_gpus_are_not_split_where_the_arguments_say_how_they_are_used(args):
    assert {each.gpus for each in servers_of(server_with({}, gpus=4, args=args))} == {4}


def test_a_tuned_value_replaces_the_baselines_in_any_spelling():
    args = {"--kv-cache-dtype": ["fp8"], "--enforce-eager": [False], "--new": [True], "--json": [{"a": 1}]}
    server = server_with(
        {"args": args | ONE_BATCH, "env": {"A": [1]}, "models": ["m-fp8"]},
        args=["--kv_cache_dtype", "auto", "--seed", "-1", "--enforce-eager"],
        env=[{"name": "A", "value": "0"}, {"name": "B", "value": "0"}],
    )
    last = servers_of(server)[-1]
    assert last.args == ["--seed", "-1", "--kv-cache-dtype=fp8", "--new", '--json={"a":1}']
    assert (last.model, last.env) == ("m-fp8", [{"name": "B", "value": "0"}, {"name": "A", "value": "1"}])


def test_a_combination_that_is_the_baseline_is_not_tried_twice():
    server = server_with({"args": ONE_BATCH | {"--max-num-seqs": [64, 128]}}, args=["--max-num-seqs", "64"])
    assert [each.args for each in servers_of(server)] == [["--max-num-seqs", "64"], ["--max-num-seqs=128"]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tune": {"args": {f"--f{n}": list(range(200)) for n in range(8)}}}, "the limit is 200"),
        ({"tune": {"args": {"--a": list(range(17))}}}, r"204 candidates \(17 for --a x 3 for --max-num-seqs"),
        ({"tune": {"args": {"--a": []}}}, "at least 1"),
        ({"tune": {"args": {"--a": [None]}}}, "false to leave a flag out"),
        ({"tune": {"args": {"--api-key": ["abcdefgh"]}}}, "set a secret outside tune"),
        ({"tune": {"env": {"HF_TOKEN": ["abcdefgh"]}}}, "set a secret outside tune"),
        ({"tune": {"args": {"-tp": [3]}}, "gpus": 4}, r"use any of \[4, 2, 1\]"),
        ({"tune": {"models": ["x"]}, "model": None, "fromDeployment": "d"}, "goes only with model"),
    ],
)
def test_a_tune_that_cannot_work_is_refused_with_the_reason(fields, message):
    with pytest.raises(ValidationError, match=message):
        Vllm.model_validate({"model": "m"} | fields)


def test_tuning_needs_a_search_by_rate():
    with pytest.raises(ValidationError, match=r"set load\.search, by Rate"):
        BenchmarkSpec.model_validate({"targets": [{"name": "a", "vllm": {"model": "m", "tune": {}}}]})


def test_batch_limits_cost_no_start_until_one_leads():
    tuning, winner = outcome_of(
        server_with({}, gpus=4), lambda server: {4: 10, 2: 14, 1: 8}[server.gpus] * (1 if server.args else 0.99)
    )
    assert [trial.kind for trial in tuning.trials] == ["Confirmation", "Screening", "Screening", "Confirmation"]
    assert (tuning.outcome, winner.gpus, tuning.winning_trial) == ("Improved", 2, 3)
    assert tuning.gain.low < 14 / 9.9 - 1 < tuning.gain.high


def test_a_gain_inside_the_noise_is_measured_again_and_is_then_a_tie_that_the_baseline_wins():
    tuning, _ = outcome_of(server_with({}), lambda server: 10.28 if server.args else 10)
    assert [trial.candidate == 0 for trial in tuning.trials] == [True, False, False, True]
    assert (tuning.outcome, tuning.winner, tuning.winning_trial) == ("Tie", 0, 3)


def test_a_server_that_runs_out_of_memory_is_a_finding_and_lower_limits_are_still_tried():
    def rate_of(server):
        tokens = int(flags_of(server).get("--max-num-batched-tokens", 8192))
        return None if server.gpus == 1 or (server.gpus == 2 and tokens > 1024) else {4: 10, 2: 15}[server.gpus]

    tuning, winner = outcome_of(server_with({}, gpus=4), rate_of)
    assert (winner.gpus, flags_of(winner)["--max-num-batched-tokens"]) == (2, "1024")
    assert sum(servers_of(server_with({}, gpus=4))[trial.candidate].gpus == 1 for trial in tuning.trials) <= 2
    assert any(each.evidence == "Failed" for each in tuning.candidates)


def test_other_settings_win_where_the_baseline_does_not_fit():
    tuning, winner = outcome_of(server_with({"models": ["small"]}), lambda server: {"small": 5}.get(server.model))
    assert (tuning.outcome, winner.model, tuning.gain) == ("BaselineFailed", "small", None)


def test_the_tuner_gives_up_on_a_server_that_never_starts():
    tuning, winner = outcome_of(server_with({"args": {"--a": list(range(16))}}), lambda _: None)
    assert (tuning.outcome, winner, len(tuning.trials)) == ("NoWinner", None, MAX_FAILURES_AT_FIRST)


def test_nothing_is_compared_with_a_baseline_whose_limit_was_not_found():
    capped = Trial(candidate=0, kind="Confirmation", seconds=60, rate=10, lower_bound=True)
    tuning = conclude(server_with({}, gpus=2), Search(max=10), [capped])
    assert (tuning.outcome, tuning.finished, tuning.winner) == ("LimitNotFound", True, 0)


def test_without_a_model_the_batch_limits_are_found_by_screenings():
    def rate_of(server):
        return {"1024": 20, "2048": 14}.get(flags_of(server).get("--max-num-batched-tokens"), 10)

    tuning, winner = outcome_of(server_with({}), rate_of, has_model=False)
    assert rate_of(winner) == 20
    assert len(tuning.trials) < len(tuning.candidates)


def trial_of(candidate, kind, rate, tolerance=0.04, seconds=600, predicted=()):
    predicted = [Predicted(candidate=index, rate=own) for index, own in predicted] or None
    return Trial(candidate=candidate, kind=kind, seconds=seconds, rate=rate, tolerance=tolerance, predicted=predicted)


@pytest.mark.parametrize(("of_screened", "expected"), [(16, [5.6, 7, 7.6]), (6, [6, 12, 7.6])])
def test_a_model_that_overrates_a_measured_candidate_raises_no_standing(of_screened, expected):
    screening = trial_of(1, "Screening", 5.6, tolerance=0.08, predicted=[(2, 7), (3, 10), (4, 10)])
    confirmation = trial_of(4, "Confirmation", 7.6, predicted=[(1, of_screened), (2, 12), (3, 7.6)])
    known = standings([screening, confirmation])
    assert [known[index].rate for index in (1, 2, 3)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("baseline_s", "asked", "limit_s"), [(600, "8h", 3600), (7200, "8h", 14_400), (600, "20m", 1200)]
)
def test_a_first_confirmation_gets_an_hour_or_twice_the_baselines_time(baseline_s, asked, limit_s):
    trials = [trial_of(0, "Confirmation", 10, seconds=baseline_s), trial_of(1, "Screening", 15)]
    planned = next_trial(server_with({"models": ["small"], "args": ONE_BATCH}), Search(time_limit=asked), trials)
    assert (planned.kind, planned.search.time_limit.seconds) == ("Confirmation", limit_s)


@pytest.mark.parametrize(("rate", "planned"), [(15, PlannedTrial(1, "Confirmation", Search())), (9, None)])
def test_a_confirmation_that_ran_out_of_time_is_repeated_in_full_only_if_it_leads(rate, planned):
    server = server_with({"models": ["small"], "args": ONE_BATCH})
    cut_short = trial_of(1, "Confirmation", rate, tolerance=0.2, seconds=3500)
    trials = [trial_of(0, "Confirmation", 10), trial_of(1, "Screening", 15), cut_short]
    assert next_trial(server, Search(), trials) == planned
    gain = conclude(server, Search(), trials).gain
    assert gain.high > 1.2 * rate / 10 - 1
    assert next_trial(server, Search(), [*trials, cut_short]) is None


def test_a_cancel_keeps_the_finished_trials_and_only_a_confirmed_candidate_wins():
    server = server_with({}, gpus=2)
    trials = run_trials(server, lambda each: 30 / each.gpus)
    tuning = conclude(server, Search(), trials[:2])
    assert (tuning.finished, tuning.winner, tuning.trials) == (False, 0, trials[:2])
    assert "did not finish" in tuning.message
    assert conclude(server, Search(), []).outcome == "NoWinner"


@pytest.mark.parametrize("seed", range(4))
def test_of_many_settings_with_effects_of_their_own_the_best_is_found_without_trying_most(seed):
    rng = random.Random(seed)
    values = {"--a": "1234", "--b": "1234", "--c": "123", "--d": "12"}
    effects = {(flag, value): rng.gauss(0, 0.2) for flag, own in values.items() for value in own}
    server = server_with({"args": {flag: list(own) for flag, own in values.items()} | ONE_BATCH})

    def rate_of(each):
        return 10 * math.exp(sum(effects[pair] for pair in flags_of(each).items()))

    tuning, winner = outcome_of(server, rate_of)
    assert rate_of(winner) >= 0.97 * max(map(rate_of, servers_of(server)))
    assert len(tuning.trials) <= MAX_TRIALS
    assert sum(trial.kind == "Confirmation" for trial in tuning.trials) <= MAX_CONFIRMATIONS


def test_a_trials_model_predicts_that_two_requests_at_once_double_a_server_with_even_steps():
    server = server_with({"args": {"--max-num-seqs": [1, 2], "--max-num-batched-tokens": [2048]}})
    trial = record_trial(server, PlannedTrial(0, "Confirmation", Search()), modelled_target("a", 8, 10), 60)
    one, two = trial.predicted
    assert one.rate == pytest.approx(8)
    assert 16 < two.rate < 20


@pytest.mark.parametrize(
    ("steps_ms", "predicted_limits"),
    [([1, 20, 20], [512]), ([0, 10, 20], [512, 4096])],
    ids=["flat up to the largest step", "in proportion"],
)
def test_a_token_limit_is_not_predicted_where_steps_of_an_unseen_size_decide(steps_ms, predicted_limits):
    limits = [512, 4096]
    tune = {"args": {"--max-num-seqs": [1], "--max-num-batched-tokens": limits}}
    server = server_with(tune, args=["--max-num-seqs=1", "--max-num-batched-tokens=1024"])
    target = modelled_target("a", 8, 10)
    model = target.capacity.model
    model.objectives, model.server.max_step_tokens, model.classes[0].prompt_tokens = [], 1024, [4096]
    model.classes[0].output_tokens = [2]
    model.server.step_time.by_tokens = Curve(counts=[0, 512, 1024], ms=steps_ms)
    trial = record_trial(server, PlannedTrial(0, "Confirmation", Search()), target, 60)
    assert [limits[each.candidate - 1] for each in trial.predicted or []] == predicted_limits


def test_a_crash_is_recorded_with_its_cause():
    crashed = TargetResult(name="a", error=Fault(reason="OutOfMemory", message="no room"))
    trial = record_trial(server_with({}), PlannedTrial(3, "Screening", Search()), crashed, 60)
    assert trial == Trial(candidate=3, kind="Screening", seconds=60, failure="OutOfMemory: no room")


def test_show_gives_the_gain_the_agreement_and_settings_that_describe_the_winner(capsys):
    result = Result.model_validate(tuned_result().stored())
    show_result(result)
    shown = capsys.readouterr().out
    assert "+49.5% capacity (+43.4% to +55.9%)" in shown
    assert "h100: its figures need the tuned settings" in shown
    assert "94% of its greedy replies to 32 prompts match the baseline's" in shown
    values, deployment = map(yaml.safe_load, tuning_views(result)["h100"].settings_to_paste().values())
    pool = Vllm.model_validate(values["pools"]["h100"])
    assert (pool.gpus, pool.replicas, pool.args[:3]) == (2, 2, ["--max-model-len", "8192", "--kv-cache-dtype=fp8"])
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert container["args"] == ["Qwen/Qwen3-32B", "--tensor-parallel-size=2", *pool.args]
    assert (container["resources"]["limits"], deployment["spec"]["replicas"]) == ({"nvidia.com/gpu": 2}, 2)


def test_the_settings_for_a_copied_deployment_leave_its_replicas_and_command_alone():
    stored = tuned_result().stored()
    server = stored["spec"]["targets"][0]["vllm"]
    server["fromDeployment"], server["model"] = "qwen", None
    pasted = tuning_views(Result.model_validate(stored))["h100"].settings_to_paste()
    assert yaml.safe_load(pasted["To add to the container of Deployment qwen"]).keys() == {"name", "args", "resources"}


def tuned_pool(rate_of, fields, others=(), **spec):
    """A pool of 4 GPUs, whose set-up is its winner's, and other targets with a capacity of 5."""
    targets = [{"name": "h100", "vllm": {"gpus": 4, "tune": {}} | fields, "price": {"perGpuHour": 2.5}}, *others]
    spec = BenchmarkSpec.model_validate({"targets": targets, "load": {"search": {}}} | spec)
    server = spec.targets[0].vllm
    tuning = conclude(server, Search(), run_trials(server, rate_of))
    winner = with_settings(server, candidates_of(server)[tuning.winner])
    target = modelled_target("h100", rate_of(winner), 3)
    target.tuning = tuning
    target.setup = target.setup.model_copy(update={"gpus_per_replica": winner.gpus, "replicas": winner.replicas})
    return build_result("made-up", spec, [target, *(modelled_target(each["name"], 5, 3) for each in others)])


def test_the_settings_to_paste_are_those_that_were_measured():
    def rate_of(server):
        return 30 if server.gpus == 4 and "--enforce-eager" not in flags_of(server) else 20

    def pasted(setup, **fields):
        tune = {"args": ONE_BATCH | {"--enforce-eager": [True, False]}}
        result = tuned_pool(rate_of, {"args": ["--enforce-eager"], "tune": tune} | fields)
        result.targets[0].setup = result.targets[0].setup.model_copy(update=setup)
        return tuning_views(result)["h100"].settings_to_paste().values()

    values, deployment = pasted({"image": "rocm:1"}, model="m", podTemplate={"spec": {"priorityClassName": "low"}})
    assert values.endswith('all pools share: ["--enforce-eager"]') and deployment.endswith("your podTemplate sets.")
    [container] = yaml.safe_load(deployment)["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["volumeMounts"][0]["mountPath"]) == ("rocm:1", "/dev/shm")
    _, copy = pasted({"args": ["--data-parallel-size=2", "--tensor-parallel-size=2"]}, fromDeployment="prod")
    assert yaml.safe_load(copy)["args"] == ["--tensor-parallel-size=2"]


@pytest.mark.parametrize(("demand", "tied"), [(2, ["l40s", "h100"]), (400, None)])
def test_a_pool_does_not_lose_where_a_smaller_split_may_serve_the_demand_for_less(demand, tied):
    rival = {"name": "l40s", "url": "http://h", "price": {"perGpuHour": 3, "gpus": 1}}
    rates = {4: 40, 2: 50, 1: 47}
    comparison = tuned_pool(lambda s: rates[s.gpus], {"model": "m"}, [rival], demand={"rate": demand}).comparison
    assert comparison.tied == tied
    assert ("h100 may cost as little as 1,825 a month" in comparison.recommendation) == bool(tied)


def test_the_chart_has_every_candidate_with_a_capacity_at_its_cost():
    result = tuned_result()
    [chart] = tuning_views(result)["h100"].charts()
    dots = {series["name"]: series["dots"] for series in chart["series"]}
    assert sum(map(len, dots.values())) == sum(bool(each.rate) for each in result.targets[0].tuning.candidates)
    assert dots["baseline"][0][1] == pytest.approx(1000 * 4 * 2.5 / 3600 / 20)


def test_a_settings_value_stays_text_in_the_report_and_in_markdown():
    result = tuned_result(HOSTILE)
    assert "<img src=x" not in render(result)
    assert all(line.startswith("    ") for line in render_markdown(result).splitlines() if "<img" in line)
