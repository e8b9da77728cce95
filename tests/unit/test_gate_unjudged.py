"""A figure that has a baseline and cannot be compared with it never passes."""

import random

import numpy as np
import pytest

from latbench.analysis.percentiles import Sample
from latbench.regression.gate import gate, history_of, without_baseline
from latbench.regression.history import History
from latbench.regression.precheck import why_incomparable
from latbench.regression.record import run_record_of, unresolved
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate
from support.nightly import SPEC, Schedule, latency, night, stage

BUFFERED = [{"kind": "StreamBuffered", "effect": "NotComparable", "message": "something buffers the stream"}]
NO_ANSWER = [{"kind": "NoAnswer", "effect": "Note", "message": "all thinking"}]


def with_stages(*names, **fields):
    return SPEC | {"load": {"stages": [{"name": name, "rate": 10, "duration": "100s"} | fields for name in names]}}


def run_of(number, *stages):
    return night(number, spec=with_stages(*(each["name"] for each in stages)), target={"stages": list(stages)})


def compared(baseline, candidate, settings=None):
    return gate(candidate, history_of([baseline]), settings or Gate(), required=True)


@pytest.mark.parametrize(
    ("fields", "reason", "said"),
    [
        ({"problems": BUFFERED}, "NothingCompared", "h100/steady regressed: something buffers"),
        ({"tpotMs": None}, "ComparisonIncomplete", "(p50 TPOT, p95 TPOT, p99 TPOT) regressed: the baseline has a"),
        ({"outputTokensPerSecond": None}, "ComparisonIncomplete", "(throughput)"),
        ({"e2eMs": latency(1500, 100)}, "ComparisonIncomplete", "(p99 E2E) regressed: 100 samples"),
        ({"target": {"stages": []}}, "NothingCompared", "it was not measured"),
        ({"setup": {"replicas": 2}, "ttft": 400}, "NothingCompared", "replicas from 1 to 2), and the stage is worse"),
        ({"setup": {"gpuProduct": None}, "ttft": 400}, "NothingCompared", "GPU type from H100 to unknown"),
        ({"setup": {"replicas": 2}, "problems": BUFFERED}, "NothingCompared", "something buffers"),
    ],
)
def test_a_night_that_cannot_be_compared_does_not_pass_until_it_is_accepted(fields, reason, said):
    schedule = Schedule(3)
    for _ in range(2):
        result = schedule.run(**fields)
        assert (result.verdict.phase, result.verdict.reason) == ("Error", reason)
        assert said in result.verdict.reasons[0]
    schedule.history = schedule.history.accepting(result.name)
    assert schedule.run(**fields).verdict.passed


def test_a_figure_that_returns_after_its_absence_was_accepted_is_judged_and_expected_again():
    schedule = Schedule(3)
    lacking = schedule.run(tpotMs=None)
    schedule.history = schedule.history.accepting(lacking.name)
    assert schedule.run(tpotMs=latency(24)).verdict.reason == "Regressed"
    assert schedule.run(tpotMs=None).verdict.reason == "ComparisonIncomplete"


def test_a_first_night_passes_and_says_that_it_compared_nothing():
    assert "A new baseline starts" in Schedule().run().verdict.notes[0]
    verdict = Schedule().run(problems=BUFFERED).verdict
    assert (verdict.passed, "neither compared nor added" in verdict.notes[0]) == (True, True)


def test_more_replicas_that_are_no_slower_start_a_baseline():
    verdict = Schedule(3).run(ttft=150, setup={"replicas": 2}).verdict
    assert (verdict.passed, "replicas from 1 to 2" in verdict.notes[0]) == (True, True)


@pytest.mark.parametrize("required", [True, False])
def test_one_stage_that_cannot_be_compared_is_not_hidden_by_another_that_can(required):
    history = history_of([run_of(1, stage("a"), stage("b"))])
    result = gate(run_of(2, stage("a"), stage("b", problems=BUFFERED)), history, Gate(), required=required)
    assert (result.verdict.reason, result.regression.outcome) == ("ComparisonIncomplete", "Incomplete")
    assert [result.regression.stage_outcome("h100", name) for name in "ab"] == [None, "not compared"]


def test_a_regression_leads_and_what_could_not_be_compared_is_named_too():
    result = compared(run_of(1, stage("a"), stage("b")), run_of(2, stage("a", 400), stage("b", problems=BUFFERED)))
    assert (result.verdict.phase, result.regression.stage_outcome("h100", "a")) == ("Failed", "regressed")
    assert "Could not tell whether h100/b" in result.verdict.reasons[1]


@pytest.mark.parametrize(
    ("before", "after", "passes", "said"),
    [
        ([stage("a")], [stage("a"), stage("b")], True, "no earlier valid run: b"),
        ([stage("a", tpotMs=None)], [stage("a")], True, "no earlier valid run has these figures: a (p50 TPOT"),
        ([stage("a"), stage("b")], [stage("a")], True, "does not judge: h100/b"),
        ([stage("a"), stage("b")], [stage("a"), stage("c")], False, "the baseline has h100/b in its place"),
        ([stage("a"), stage("b", problems=BUFFERED)], [stage("a"), stage("b")], False, "the baseline's own"),
    ],
)
def test_a_comparison_of_other_stages_says_what_it_left_out(before, after, passes, said):
    verdict = compared(run_of(1, *before), run_of(2, *after)).verdict
    assert (verdict.passed, said in " ".join(verdict.reasons + verdict.notes)) == (passes, True)


def test_a_target_that_the_result_lacks_does_not_pass():
    spec = SPEC | {"targets": [*SPEC["targets"], {"name": "l4", "url": "http://127.0.0.1:2"}]}
    baseline = night(1, spec=spec)
    baseline.targets.append(baseline.targets[0].model_copy(update={"name": "l4"}))
    assert "l4/steady" in compared(baseline, night(2, spec=spec)).verdict.reasons[0]


def test_a_few_requests_too_few_or_a_stray_failure_leave_a_percentile_judged():
    only_p99 = Gate(metrics=["ttft"], percentiles=[99])
    for fields in ({"planned": 280}, {"failed": 2}):
        assert compared(night(1), night(2, **fields), only_p99).verdict.passed
        assert compared(night(1), night(2, ttft=400, **fields), only_p99).verdict.reason == "Regressed"


def test_a_regression_stays_open_while_its_figure_cannot_be_compared():
    schedule = Schedule(3)
    red = schedule.run(tpotMs=latency(24))
    schedule.run(tpotMs=None)
    assert unresolved(schedule.history, BenchmarkSpec.model_validate(SPEC)).name == red.name


def test_a_run_whose_baseline_could_not_be_read_does_not_join_it():
    result = without_baseline(night(1), "the history is damaged")
    assert (result.verdict.passed, run_record_of(result).stages) == (False, [])


def test_a_run_that_could_not_be_compared_can_be_compared_with_another_baseline_or_be_one():
    undecided = compared(night(1), night(2, tpotMs=None))
    assert compared(night(3, tpotMs=None), undecided).verdict.passed
    assert compared(undecided, night(3, tpotMs=None)).verdict.passed


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"ttfoMs": latency(1800)}, "TTFO +900%"),
        ({"problems": NO_ANSWER}, "TTFO is held by requests that failed or gave no answer"),
        ({"ttfoMs": latency(1800, 490), "problems": NO_ANSWER}, "Could not tell whether h100/steady (p50 TTFO)"),
    ],
)
def test_a_model_that_starts_to_reason_does_not_pass(fields, said):
    schedule = Schedule()
    schedule.history = history_of([night(0, ttfoMs=latency(180))])
    verdict = schedule.run(**fields).verdict
    assert (verdict.passed, said in " ".join(verdict.reasons)) == (False, True)


def test_a_model_that_stops_reasoning_has_improved_and_ttfo_alone_can_be_gated():
    plain, slow = night(2, ttfoMs=latency(180)), night(3, ttft=400, ttfoMs=latency(400))
    assert compared(night(1, ttfoMs=latency(1800)), plain).regression.outcome == "Improved"
    assert compared(plain, slow, Gate(metrics=["ttfo"])).verdict.reason == "Regressed"


def test_whatever_is_taken_from_a_run_it_passes_only_if_every_figure_of_the_baseline_was_judged():
    rng, history = random.Random(0), Schedule(3).history
    damages = [{"tpotMs": None}, {"e2eMs": None}, {"problems": BUFFERED}, {"outputTokensPerSecond": None}, {}, {}, {}]
    passes = 0
    for _ in range(200):
        planned = rng.choice([20, 100, 280, 1000, 1000])
        fields = {"planned": planned, "failed": rng.choice([0, 0, 1, planned // 20]), **rng.choice(damages)}
        result = gate(night(9, **fields), history, Gate(metrics=["ttft", "tpot", "e2e", "throughput"], min_change=1))
        passes += result.verdict.passed
        assert not result.verdict.passed or len(result.regression.findings) == 10
    assert passes > 10


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"workload": {"promptTokens": 4000}}, "workload.promptTokens from the default to 4000"),
        (with_stages("steady", rate=20), "load.stages[steady].rate from 10.0 to 20.0"),
        (with_stages("busy"), "it has h100/steady, and this spec has h100/busy"),
        ({"targets": [SPEC["targets"][0] | {"extraBody": {"top_k": 1}}]}, "targets[h100].extraBody.top_k"),
        ({"targets": [{"name": "canary", "url": "http://127.0.0.1:2"}], "objectives": None}, None),
        ({"load": SPEC["load"] | {"workers": 2, "maxAttempts": 1}}, None),
    ],
)
def test_a_spec_that_could_not_be_compared_is_known_before_it_runs(change, said):
    spec, baseline = BenchmarkSpec.model_validate(SPEC | change), BenchmarkSpec.model_validate(SPEC)
    recorded = Schedule(1).history
    for history in (recorded, History()):
        cause = why_incomparable(spec, history, baseline)
        assert said in cause if said else cause is None
    assert bool(why_incomparable(spec, recorded, None)) == bool(said)


def test_a_spec_like_an_earlier_run_is_comparable_though_the_schedule_was_edited_since():
    edited = BenchmarkSpec.model_validate(SPEC | {"workload": {"promptTokens": 4000}})
    assert why_incomparable(BenchmarkSpec.model_validate(SPEC), Schedule(1).history, edited) is None


def test_a_stage_with_no_latency_to_compare_stops_a_canary_and_is_noted_in_a_schedule():
    figures = Sample(np.linspace(100, 101, 4)).summary().stored()
    short = {"planned": 4, "objectives": [], **dict.fromkeys(("ttftMs", "tpotMs", "e2eMs"), figures)}
    schedule = Schedule(2, **short)
    canary = gate(night(9, **short), schedule.history, Gate(), required=True).verdict
    assert canary.reason == "ComparisonIncomplete" and "too few samples for any gated latency" in canary.reasons[0]
    assert gate(night(9, **short), schedule.history, Gate(metrics=["throughput"]), required=True).verdict.passed
    assert "No latency of h100/steady was compared" in " ".join(schedule.run(**short).verdict.notes)
