"""A baseline that is one of the targets: the statistics of the pairs, and the result of the rounds."""

import math
import random
from pathlib import Path
from xml.etree.ElementTree import fromstring

import numpy as np
import pytest

from latbench.analysis.percentiles import Sample
from latbench.cli.local_rounds import LocalRounds
from latbench.driver import RunConfig
from latbench.errors import BadInput
from latbench.estimate import estimate_lines
from latbench.manifest.reader import parse_spec
from latbench.regression.pairs import Pair, exact_student_quantile, judge_pairs
from latbench.regression.rounds import final_round, record_round
from latbench.report import html
from latbench.report.junit import render_junit
from latbench.report.markdown import render_markdown
from latbench.result.run import Result, TargetResult
from latbench.result.spend import Spend
from latbench.spec.stages import expand_stages
from support.nightly import latency, stage

SPEC = {
    "targets": [{"name": name, "url": "http://127.0.0.1:1"} for name in ("change", "main")],
    "baseline": {"target": "main"},
    "load": {"stages": [{"name": "steady", "rate": 10, "duration": "100s"}]},
}
INVALID = {"valid": False, "problems": [{"kind": "ClientLate", "effect": "Invalid", "message": "it was late"}]}


def run(fields_of, cancel_after=None, **spec_fields):
    """`fields_of` gives the stage's fields for a target's name and a round. Returns the result and the turns."""
    spec = parse_spec(SPEC | spec_fields)
    rounds, turns = LocalRounds(spec), []
    for config in rounds.turns([RunConfig(spec=spec, target=each.name, workers=1) for each in spec.targets]):
        turns.append((config.target, config.spec.load.seed))
        measured = {"name": config.target, "setup": {"image": f"vllm:{config.target}"}}
        measured["totals"] = {"measured": {"requests": 1000}}
        rounds.save(TargetResult(**measured, stages=[stage(**fields_of(config.target, rounds.number))]))
        if len(turns) == cancel_after:
            break
    return Result.model_validate(rounds.result("pr", cancelled=bool(cancel_after)).stored()), turns


def slower(by, noise=0.002):
    rng = random.Random(1)
    return lambda name, _: {"ttft": 180 * (1 + by * (name == "change")) * math.exp(rng.gauss(0, noise))}


@pytest.mark.parametrize(
    ("tail", "freedom", "tabulated"), [(0.025, 1, 12.706), (0.025, 2, 4.303), (0.0005, 3, 12.924), (0.005, 20, 2.845)]
)
def test_the_quantiles_of_students_t_are_those_of_the_tables(tail, freedom, tabulated):
    assert exact_student_quantile(tail, freedom) == pytest.approx(tabulated, abs=0.001)


def test_swapping_the_targets_turns_a_regression_into_an_improvement():
    for seed in range(20):
        rng = random.Random(seed)
        values = [(level := rng.uniform(50, 500), level * rng.gauss(1.2, 0.01)) for _ in range(rng.randint(6, 24))]
        for figure, first, second in (("e2e.p50", "Regressed", "Improved"), ("throughput", "Improved", "Regressed")):
            there = judge_pairs(("a", "b"), figure, [Pair(old, new, 0) for old, new in values], 0.05, 100)
            back = judge_pairs(("a", "b"), figure, [Pair(new, old, 0) for old, new in values], 0.05, 100)
            assert (there.outcome, back.outcome) == (first, second)
            assert there.change_low < there.change < there.change_high
            assert (1 + there.change) * (1 + back.change) == pytest.approx(1, abs=1e-5)


def test_a_slowdown_of_5_percent_is_caught_at_2_percent_noise_and_equal_targets_pass(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from bench.paired_study import CASES, outcomes

    assert outcomes(CASES["2% noise"], 0.05, range(40))[0]["regressed"] >= 0.95
    assert outcomes(CASES["2% noise"], 0, range(40))[0]["passed"] == 1


def test_equal_targets_take_turns_on_the_same_arrivals_and_pass():
    result, turns = run(slower(0))
    assert turns[:4] == [("main", 0), ("change", 0), ("change", 1), ("main", 1)] and len(turns) == 8
    assert (result.verdict.phase, result.regression.outcome) == ("Passed", "Unchanged")
    assert result.regression.summary == "No regression against main in 12 figures over 4 rounds"
    assert [target.totals.everything.requests for target in result.targets] == [4000, 4000]


def test_a_slower_target_fails_in_every_format_with_its_range_and_what_differs():
    result, _ = run(slower(0.05), passWhen="AnyTarget")
    assert (result.verdict.phase, result.verdict.reason) == ("Failed", "Regressed")
    for words in ("TTFT +", "likely range +", "on change/steady against main", "image main to change"):
        assert words in result.verdict.reasons[0]
    assert "Likely range" in render_markdown(result) and "Likely range" in html.render(result)
    assert fromstring(render_junit(result)).get("failures") == "4"


def test_a_stage_too_short_for_any_latency_does_not_pass_and_a_missing_percentile_is_named():
    def few(count):
        figures = Sample(np.linspace(100, 101, count)).summary().stored()
        return lambda *_: {"planned": count, "objectives": [], **dict.fromkeys(("ttftMs", "tpotMs", "e2eMs"), figures)}

    verdict = run(few(4))[0].verdict
    assert verdict.reason == "ComparisonIncomplete" and "too few samples for any gated latency" in verdict.reasons[0]
    verdict = run(few(100))[0].verdict
    assert verdict.passed and "The stage steady has too few requests to compare their p99." in verdict.notes


def test_a_run_that_cannot_tell_is_an_error_and_says_what_to_change():
    result, turns = run(slower(0, noise=0.2), baseline={"target": "main", "maxRounds": 5})
    assert (result.verdict.phase, result.verdict.reason, len(turns)) == ("Error", "ComparisonIncomplete", 10)
    assert "raise baseline.maxRounds" in result.verdict.reasons[0] and "Undecided" in render_markdown(result)
    assert fromstring(render_junit(result)).get("errors") == "2"


def test_a_figure_that_only_the_baseline_has_is_no_pass():
    result, _ = run(
        lambda name, _: {"tpotMs": None} if name == "change" else {}, baseline=SPEC["baseline"] | {"maxRounds": 4}
    )
    assert result.verdict.phase == "Error" and "p50 TPOT" in result.verdict.reasons[0]


def test_a_tail_that_rests_on_few_requests_has_a_wider_limit_and_says_so():
    rough = latency(1500)
    for point in rough["curve"]:
        point["low"], point["high"] = point["value"] / 1.1, point["value"] * 1.1
    result, _ = run(lambda *_: {"e2eMs": rough})
    limits = {
        each.figure: round(each.high / each.baseline - 1, 2) for each in result.regression.findings if each.baseline
    }
    assert (limits["e2e.p50"], limits["e2e.p95"]) == (0.05, 0.16)
    assert any("up to +16%, for p95 E2E" in note for note in result.verdict.notes)


def test_an_invalid_round_is_left_out_and_a_third_ends_the_run():
    result, turns = run(lambda name, number: INVALID if (name, number) == ("main", 2) else {})
    assert (result.verdict.phase, len(turns)) == ("Passed", 12)
    assert "Round 2 of main is left out: it was late" in result.verdict.notes
    result, turns = run(lambda name, _: INVALID if name == "change" else {})
    assert (result.verdict.phase, result.verdict.reason, len(turns)) == ("Error", "InvalidMeasurement", 6)


@pytest.mark.parametrize(("pass_when", "phase"), [("AllTargets", "Failed"), ("AnyTarget", "Error")])
def test_too_many_errors_in_one_round_end_the_run_without_a_pass(pass_when, phase):
    result, turns = run(lambda name, number: {"failed": 50 * ((name, number) == ("change", 3))}, passWhen=pass_when)
    assert (result.verdict.phase, len(turns)) == (phase, 6)
    assert result.targets[0].stages[0].requests.failed == 50


@pytest.mark.parametrize(("missed_in", "phase"), [({2}, "Passed"), ({1, 4}, "Failed")])
def test_objectives_fail_a_run_if_half_its_rounds_miss_them(missed_in, phase):
    missed = {"metric": "ttft", "percentile": 95, "maxMs": 100, "met": False, "samples": 1000, "enoughSamples": True}
    result, _ = run(lambda _, number: {"objectives": [missed | {"observedMs": 180}]} if number in missed_in else {})
    assert result.verdict.phase == phase
    assert f"main did not meet the objectives in {len(missed_in)} of 4 rounds." in result.verdict.notes


@pytest.mark.parametrize(("reason", "ends_the_run"), [("WorkerLost", False), ("Unreachable", True)])
def test_only_a_fault_that_may_not_happen_again_lets_the_rounds_go_on(reason, ends_the_run):
    record = record_round(parse_spec(SPEC), 1, TargetResult(name="main", error={"reason": reason, "message": "gone"}))
    assert (record.left_out, bool(final_round([record]))) == ("gone", ends_the_run)


def test_a_cancelled_run_keeps_its_rounds_and_passes_nothing():
    result, _ = run(slower(0), cancel_after=5)
    assert (result.verdict.phase, result.regression.outcome) == ("Cancelled", "NotCompared")
    assert [len(target.rounds) for target in result.targets] == [2, 3]


def test_a_targets_budget_goes_on_from_its_last_round():
    spec = parse_spec(SPEC | {"budget": {"gpuHours": 4}})
    rounds = LocalRounds(spec)
    config = next(rounds.turns([RunConfig(spec=spec, target=each.name, workers=1) for each in spec.targets]))
    first = rounds.allowance(config)
    rounds.save(TargetResult(name="main", stages=[stage()], spend=Spend(gpus=1, gpu_hours=0.5)))
    later = rounds.allowance(config)
    assert (first.gpu_hours, later.gpu_hours) == (2, 2) and first.since - later.since == pytest.approx(1800, abs=100)


def test_the_estimate_counts_the_rounds_and_their_restarts():
    targets = [{"name": name, "vllm": {"model": "m"}} for name in ("change", "main")]
    spec = parse_spec(SPEC | {"targets": targets, "baseline": {"target": "main", "maxRounds": 6}})
    rounds, hours = estimate_lines(spec, expand_stages(spec.load))
    assert "4 to 6 times" in rounds and "47 minutes" in rounds and hours.startswith("GPU hours: about 0.78,")


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"baseline": {"target": "mian"}}, "must be the name of one of"),
        ({"targets": SPEC["targets"][1:]}, "there must be another"),
        ({"baseline": {"schedule": "nightly", "maxRounds": 6}}, "maxRounds goes only with target"),
        ({"load": {"search": {}}}, "replace load.search with load.stages"),
        ({"load": {"stages": [{"rate": 1, "judge": False}]}}, "remove judge: false"),
        ({"rerun": {"targets": ["main"]}}, "remove rerun"),
    ],
)
def test_a_spec_that_cannot_be_run_in_rounds_is_refused(change, advice):
    with pytest.raises(BadInput, match=advice):
        parse_spec(SPEC | change)


@pytest.mark.parametrize(
    ("by", "claim"), [(0.1, "change is worse than main."), (0, "There is no regression against main.")]
)
def test_the_report_opens_with_how_the_candidate_compares(by, claim):
    result, _ = run(slower(by))
    assert f"<h1>{claim}</h1>" in html.render(result)
