"""With default settings a stage measures a full server, in virtual time against the simulator's scheduler."""

from types import SimpleNamespace

import numpy as np
import pytest

from latbench.analysis.abort import QueueGauge
from latbench.result.run import Setup, TargetResult
from latbench.simulator.batching import Hardware
from latbench.verdict.build import build_result
from support.steady_grid import Case, errors, is_within_stated_error, true_figures
from support.virtual_stage_group import VirtualStageGroup

SHORT = {"promptTokens": 16, "outputTokens": 10}
PRICED = [{"name": "t", "url": "http://h", "price": {"perRequest": 0.01}}]


def flat_server(reply_s, **limits):
    """Takes the same time over ten tokens however full it is."""
    return Hardware(step_ms=reply_s * 100, sequence_ms=0, prefill_token_ms=0, **limits)


def stage_group_of(stage, hardware, load=(), workload=(), silent_s=0, **spec):
    spec = {"workload": SHORT | dict(workload), "load": {"stages": [stage], **dict(load)}, **spec}
    return VirtualStageGroup(spec, hardware, silent_s)


def result_of(stage_group):
    target = TargetResult(name="t", setup=Setup(latbench_version="test"), stages=[stage_group.run()])
    return build_result("run", stage_group.spec, [target])


def effects(stage):
    return {problem.kind: problem.effect for problem in stage.problems}


@pytest.mark.parametrize(
    "case",
    [
        Case(0.1, 4, 0.3, "Closed"),
        Case(5, 16, 0.3, "Poisson"),
        Case(25, 64, 0.6, "Constant"),
        Case(60, 16, 0.75, "Constant"),
        Case(60, 16, 0, "Poisson"),
        Case(60, 16, 0.6, "Closed"),
    ],
    ids=str,
)
def test_throughput_and_median_tpot_are_within_3_percent_of_a_long_run(case):
    stage = VirtualStageGroup(case.spec, case.hardware).run()
    assert errors(stage, true_figures(case, 3000)) == pytest.approx([0, 0, 0], abs=0.03)
    assert not stage.problems


def test_a_window_goes_on_past_its_usual_limit_while_it_may_be_over_3_percent_off():
    case = Case(5, 4, 0.3, "Poisson", seed=1)
    stage = VirtualStageGroup(case.spec, case.hardware).run()
    assert stage.window.seconds > 150 * case.reply_s
    assert (stage.problems, stage.sampling_error) == ([], None)


@pytest.mark.parametrize("seed", [0, 3, 5])
def test_a_load_that_swings_too_slowly_for_an_hour_states_an_error_that_covers_the_truth(seed):
    case = Case(25, 4, 0.75, "Poisson", seed)
    stage = VirtualStageGroup(case.spec, case.hardware).run()
    assert 3550 < stage.window.seconds <= 3600
    assert effects(stage) == {"Imprecise": "Note"}
    assert is_within_stated_error(stage, true_figures(case, 5000))


@pytest.mark.parametrize(("max_tpot", "passes"), [("1800ms", False), ("3s", True)])
def test_an_objective_within_the_stated_error_is_inconclusive(max_tpot, passes):
    case = Case(60, 4, 0.6, "Poisson", seed=4)
    objectives = [{"metric": "tpot", "percentile": 50, "max": max_tpot}]
    result = result_of(VirtualStageGroup(case.spec | {"objectives": objectives}, case.hardware))
    stage = result.targets[0].stages[0]
    assert stage.objectives[0].met
    assert (result.verdict.passed, "Inconclusive" in effects(stage)) == (passes, not passes)


@pytest.mark.parametrize(("reply_s", "warmup_s"), [(0.1, (10, 10)), (60, (60, 150))])
def test_the_warm_up_is_its_setting_or_as_long_as_the_replies_need(reply_s, warmup_s):
    stage = stage_group_of({"rate": 1, "duration": "30s"}, flat_server(reply_s)).run()
    assert warmup_s[0] <= stage.window.warmup_seconds <= warmup_s[1]


def test_a_warm_up_outlasts_a_conversation_and_a_rare_class_of_long_replies():
    talk = {"conversation": {"turns": 4, "thinkTime": "20s"}}
    stage = stage_group_of({"rate": 1, "duration": "30s"}, flat_server(1), workload=talk).run()
    assert stage.window.warmup_seconds > 64 and stage.requests_per_second == pytest.approx(4)
    assert [turn.requests.sent for turn in stage.turns] == [30] * 4
    mix = {"mix": [{"name": "short", "weight": 50}, {"name": "long", "outputTokens": 600}]}
    assert stage_group_of({"rate": 5, "duration": "10s"}, flat_server(1), workload=mix).run().window.warmup_seconds > 60


@pytest.mark.parametrize("stage", [{"rate": 2, "requests": 9}, {"concurrency": 6, "requests": 9}, {"concurrency": 6}])
def test_load_goes_on_until_the_last_measured_request_has_ended(stage):
    stage_group = stage_group_of(stage, flat_server(25))
    stage_group.run()
    records = stage_group.record_store.records
    measured = records[records["period"] == 1]
    last_end_s = (measured["start_s"] + measured["took_ms"] / 1e3).max()
    assert records["start_s"][records["period"] == 2].max() == pytest.approx(last_end_s, abs=5)


@pytest.mark.parametrize("stage", [{"rate": 2, "requests": 9}, {"concurrency": 6, "requests": 9}])
def test_with_no_warm_up_the_server_gets_exactly_the_planned_requests(stage):
    stage_group = stage_group_of(stage, flat_server(25), load={"warmup": "0s"})
    assert (
        stage_group.run().window.cooldown_seconds is None
        and stage_group.record_store.records["period"].tolist() == [1] * 9
    )


def test_with_no_warm_up_a_half_empty_server_neither_passes_nor_ranks():
    case, load = Case(25, 64, 0.6, "Constant"), {"warmup": "0s"}
    stage, workload = {"rate": case.rate, "arrivals": "Constant"}, case.spec["workload"]
    objectives = [{"metric": "tpot", "percentile": 50, "max": "600ms"}]  # A full server takes 625 ms.
    result = result_of(stage_group_of(stage, case.hardware, load, workload, objectives=objectives, targets=PRICED))
    measured = result.targets[0].stages[0]
    assert measured.objectives[0].met
    assert effects(measured) == {"ShortWarmup": "NotComparable", "Inconclusive": "NotComparable"}
    assert not result.verdict.passed
    assert (result.comparison.winner, result.comparison.ranking[0].rank) == (None, None)


def test_slow_and_fast_targets_get_the_same_measured_arrivals():
    def arrivals_s(reply_s):
        stage_group = stage_group_of({"rate": 2}, flat_server(reply_s))
        start_s, records = stage_group.run().window.warmup_seconds, stage_group.record_store.records
        return np.sort(records["start_s"][records["period"] == 1]) - start_s

    fast, slow = arrivals_s(1), arrivals_s(60)
    assert len(fast) == 60 < len(slow) and slow[:60] == pytest.approx(fast, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_throughput_of_a_server_that_keeps_up_is_its_rate(seed):
    stage = stage_group_of({"rate": 1, "duration": "30s"}, flat_server(25), load={"seed": seed}).run()
    assert (stage.requests_per_second, stage.output_tokens_per_second) == pytest.approx((1, 10))


@pytest.mark.parametrize("stage", [{"rate": 0.5}, {"concurrency": 2}])
def test_a_stage_with_no_size_runs_until_each_objective_has_its_samples(stage):
    mix = [{"name": "common", "weight": 9}, {"name": "rare", "objectives": [{"metric": "ttft", "max": "1s"}]}]
    objectives = [{"metric": "e2e", "percentile": 99, "max": "5s"}]
    found = stage_group_of(stage, flat_server(1), workload={"mix": mix}, objectives=objectives).run()
    assert found.enough_samples and found.requests.sent < 1000


def test_a_stage_with_no_size_ends_within_an_hour_whatever_its_objectives_need():
    objectives = [{"metric": "e2e", "percentile": 99.9, "max": "5m"}]
    stage = stage_group_of({"concurrency": 1}, flat_server(60), objectives=objectives).run()
    assert stage.window.seconds == pytest.approx(3600, abs=1) and not stage.enough_samples


@pytest.mark.parametrize("silent_s", [26, 45])
def test_a_long_wait_that_does_not_grow_is_no_overload(silent_s):
    stage = stage_group_of({"rate": 2, "duration": "30s"}, flat_server(1), silent_s=silent_s).run()
    assert (stage.requests.succeeded, stage.problems) == (60, [])


@pytest.mark.parametrize(("reply_s", "silent_s"), [(0.1, 0), (5, 0), (60, 0), (5, 26)])
@pytest.mark.parametrize("overload", [1.3, 3])
def test_an_overloaded_server_ends_as_overloaded_in_bounded_time(reply_s, silent_s, overload):
    stage = {"rate": overload * 16 / reply_s if reply_s > 1 else overload * 20, "arrivals": "Constant"}
    server = flat_server(reply_s, max_num_seqs=16 if reply_s > 1 else 2)
    stage_group = stage_group_of(
        stage, server, silent_s=silent_s, objectives=[{"metric": "ttft", "percentile": 50, "max": "5m"}]
    )
    assert effects(stage_group.run())["Overloaded"] == "Failed"
    assert stage_group.record_store.records["start_s"].max() < 60 + 2 * silent_s + 5 * reply_s


def test_the_throughput_of_a_server_that_falls_behind_is_what_it_finishes():
    stage = stage_group_of({"rate": 11.5, "duration": "30s"}, flat_server(1, max_num_seqs=10)).run()
    assert stage.requests_per_second == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_a_burst_in_a_queue_is_told_from_a_slight_overload(seed):
    server, objectives = flat_server(1, max_num_seqs=2), [{"metric": "ttft", "percentile": 50, "max": "1m"}]
    keeping_up, overloaded = (
        stage_group_of({"rate": rate}, server, load={"seed": seed}, objectives=objectives).run() for rate in (1.6, 2.4)
    )
    assert (keeping_up.requests_per_second, keeping_up.problems) == (pytest.approx(1.6), [])
    assert (overloaded.requests_per_second, effects(overloaded)) == (
        pytest.approx(2, rel=0.03),
        {"Overloaded": "Failed"},
    )


def test_a_ramp_from_nothing_rightly_starts_on_an_empty_server():
    stage = stage_group_of({"rate": 0, "rampTo": 2}, flat_server(25)).run()
    assert (stage.problems, stage.requests_per_second) == ([], pytest.approx(1))


def test_a_ramp_past_the_server_s_limit_counts_only_what_was_finished():
    stage = stage_group_of({"rate": 0, "rampTo": 20, "arrivals": "Constant"}, flat_server(1, max_num_seqs=10)).run()
    # Completions lag by a second, rise to 10 a second over 15 s, and stay there for 14 s.
    assert stage.requests_per_second == pytest.approx((75 + 140) / 30, rel=0.03)


@pytest.mark.parametrize(("answered_class", "stuck"), [(0, 0), (1, 1)])
def test_a_request_is_queued_only_while_no_later_one_of_its_class_has_been_answered(answered_class, stuck):
    def sent_request(class_index, start_s, times):
        return SimpleNamespace(
            request=SimpleNamespace(class_index=class_index),
            start_s=start_s,
            reply=SimpleNamespace(times=times, start_ns=0),
        )

    in_flight = [sent_request(0, 1, []), sent_request(answered_class, 25, [10**9])]
    assert QueueGauge(queue_timeout_s=20).count_stuck([sent_request(0, 0, [10**9])], in_flight, now_s=30) == stuck
