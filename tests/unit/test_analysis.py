"""From replies with known times to figures and a verdict."""

import json
import math
from array import array
from itertools import islice

import numpy as np
import pytest

from latbench.analysis.group_run import GroupRun
from latbench.analysis.percentiles import Sample, bounding_ranks
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import SentRequest, WorkerHealth, pack, pack_token_times
from latbench.analysis.stage import analyse
from latbench.capacity.evidence import Probe, ProbeOutcome
from latbench.capacity.model_input import observation_of
from latbench.capacity.probing import find_capacity
from latbench.driver import RunConfig
from latbench.manifest.reader import parse_spec
from latbench.performance.steps import DoesNotFit
from latbench.plan.commands import WorkerConfig
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.plan.requests import first_request
from latbench.protocol.events import Usage
from latbench.protocol.reply import Reply
from latbench.result.run import Fault, TargetResult
from latbench.result.stage import Problem
from latbench.spec.objective import samples_needed
from latbench.verdict.build import build_result

P95 = {"metric": "ttft", "percentile": 95, "max": "300ms"}


def sent_request_of(
    start_s=0.0, ttft_ms=100, gap_ms=10, events=10, tokens=10, error=None, period=1, lag_s=0.0, uncertainty_ms=0
):
    reply = Reply(True, tokens)
    reply.start_ns = 10**18
    reply.times = array("q", [10**18 + round((ttft_ms + gap_ms * place) * 1e6) for place in range(events)])
    reply.answer_ns, reply.error, reply.usage = reply.times[0], error and (error, "example"), Usage(800, tokens)
    reply.first_uncertainty_ns = round(uncertainty_ms * 1e6)
    return reply, period, start_s, lag_s, (reply.times[-1] - 10**18) / 1e9


def spec_of(stage=None, warmup="0s", targets=("t",), **spec):
    load = {"warmup": warmup, "stages": [stage or {"concurrency": 1, "duration": "10s"}]}
    targets = [{"name": name, "url": "http://h"} for name in targets]
    return parse_spec({"targets": targets, "load": load, "workload": {"outputTokens": 10}, **spec})


def measure(*by_worker, health=None, stop=None, **spec):
    spec = spec_of(**spec)
    planner = Planner(spec, InputData())
    stage_group, record_store = (
        planner.stage_group(planner.stages(), spec.load.warmup.seconds),
        RecordStore(len(by_worker)),
    )
    request = first_request(stage_group, stage_group.periods[1], 0, WorkerConfig(0, 1, [], False))
    for worker, requests in enumerate(by_worker):
        batch = pack([SentRequest(request, *one) for one in requests])
        batch.health = {1: health or WorkerHealth(seconds=10)}
        record_store.add(worker, batch)
    group_run = GroupRun(spec, planner.stages(), stage_group, record_store, stopped_s=5 if stop else math.inf)
    stage = analyse(group_run, 1, [Problem(kind=stop, effect="Failed", message="stopped")] if stop else [])
    result = build_result("test", spec, [TargetResult(name="t", stages=[stage])])
    return result.targets[0].stages[0], result.verdict


def misleads(stage):
    return any(problem.misleads for problem in stage.problems)


def kinds(stage):
    return {problem.kind for problem in stage.problems}


def test_tpot_leaves_out_the_wait_for_the_first_token():
    stage, _ = measure([sent_request_of(ttft_ms=1000, gap_ms=20, events=11, tokens=11)])
    assert (stage.ttft_ms.p50, stage.tpot_ms.p50, stage.e2e_ms.p50) == (1000, 20, 1200)
    assert (stage.itl_ms.count, stage.itl_ms.p99) == (10, pytest.approx(20, rel=0.001))


def test_bundled_tokens_give_gaps_by_event_and_rates_by_token():
    stage, _ = measure([sent_request_of(gap_ms=40, events=25, tokens=100)])
    assert (stage.itl_ms.p50, stage.tpot_ms.p50) == (pytest.approx(40, rel=0.001), pytest.approx(960 / 99))
    assert (stage.client.tokens_per_event, stage.output_tokens_per_second) == (4, 10)


def test_a_figure_with_no_samples_is_absent_and_one_token_has_no_tpot():
    stage, verdict = measure([sent_request_of(events=1, tokens=1)], objectives=[{"metric": "tpot", "max": "1s"}])
    assert not {"tpotMs", "itlMs"} & stage.stored().keys()
    assert not verdict.passed
    json.dumps(stage.stored(), allow_nan=False)


def test_a_buffered_stream_is_flagged_and_has_no_decode_speed():
    for events in (200, 1):
        stage, _ = measure([sent_request_of(gap_ms=0, events=events, tokens=200)])
        assert "StreamBuffered" in kinds(stage) and stage.tpot_ms is stage.itl_ms is None and misleads(stage)


def test_bunched_tokens_are_blamed_on_a_worker_too_only_if_it_read_late():
    for merged_reads, names_worker in (0, False), (20, True):
        health = WorkerHealth(seconds=10, merged_reads=merged_reads)
        stage, _ = measure([sent_request_of(gap_ms=0, events=200, tokens=200)], health=health)
        [problem] = [problem for problem in stage.problems if problem.kind == "StreamBuffered"]
        assert ("give the workers more CPU" in problem.message) == names_worker


def test_percentiles_come_from_all_workers_requests_together():
    stage, _ = measure([sent_request_of(ttft_ms=10)] * 989, [sent_request_of(ttft_ms=5000)] * 11)
    assert (stage.ttft_ms.p95, stage.ttft_ms.p99, stage.requests.sent) == (10, 5000, 1000)


def test_throughput_counts_what_arrives_inside_the_window_and_latency_what_was_planned_in_it():
    warm = sent_request_of(start_s=0.005, ttft_ms=500, gap_ms=1000, period=0)
    late = sent_request_of(start_s=10.005, ttft_ms=500, gap_ms=1000)
    stage, _ = measure([warm, late], warmup="2s", stage={"rate": 0.1, "duration": "10s"})
    assert (stage.output_tokens_per_second, stage.requests_per_second) == ((8 + 2) / 10, 0.1)
    assert (stage.requests.sent, stage.e2e_ms.max) == (1, 9500)


def test_a_closed_loop_counts_each_request_by_its_share_of_the_window():
    stage, _ = measure([sent_request_of(start_s, ttft_ms=2910) for start_s in (0, 3, 6, 9)])
    assert stage.requests_per_second == pytest.approx(1 / 3)


@pytest.mark.parametrize(("error", "effect"), [("Timeout", "Failed"), (None, "NotComparable")])
def test_users_who_hang_in_the_warm_up_do_not_vanish(error, effect):
    stuck = sent_request_of(1, ttft_ms=5000, error=error, period=0)
    stage, verdict = measure(
        [stuck, *[sent_request_of(3)] * 50], stage={"concurrency": 2, "duration": "10s"}, warmup="2s"
    )
    assert [problem.effect for problem in stage.problems if problem.kind == "UsersStuck"] == [effect]
    assert verdict.passed == (error is None)


def test_replies_that_outlast_the_stage_are_no_failure_of_the_server():
    stage, verdict = measure([sent_request_of(0, ttft_ms=20_000, period=0)], warmup="1s")
    assert (kinds(stage), verdict.phase) == ({"NoRequests"}, "Error")


@pytest.mark.parametrize("stage", [{"concurrency": 64, "requests": 1}, {"rate": 0.05, "duration": "2s"}])
def test_a_load_that_could_not_be_reached_is_not_comparable(stage):
    assert "LoadDiffers" in kinds(measure([sent_request_of()], stage=stage)[0])


def test_a_warm_up_shorter_than_a_conversation_is_not_comparable():
    workload = {"outputTokens": 10, "conversation": {"turns": 4, "thinkTime": "3s"}}
    stage, _ = measure([sent_request_of(1)], stage={"rate": 0.1, "duration": "10s"}, warmup="1s", workload=workload)
    assert kinds(stage) == {"ShortWarmup"} and misleads(stage)


def test_a_file_s_password_and_signature_stay_out_of_the_result():
    spec = spec_of(workload={"dataset": {"url": "https://me:canary@h/a.jsonl?signature=canary"}})
    assert build_result("test", spec, []).spec["workload"]["dataset"]["url"] == "https://h/a.jsonl"


def test_failures_stay_out_of_percentiles_and_count_against_objectives():
    requests = (
        [sent_request_of()] * 80
        + [sent_request_of(ttft_ms=400)] * 10
        + [sent_request_of(ttft_ms=1, error="HTTP 500")] * 10
    )
    stage, verdict = measure(requests, objectives=[P95], maxErrorRate=0.5)
    [goal] = stage.objectives
    assert (stage.ttft_ms.count, stage.ttft_ms.min, stage.goodput_per_second) == (90, 100, 8)
    assert (goal.attainment, goal.met, goal.observed_ms, verdict.reason) == (0.8, False, None, "ObjectiveMissed")
    assert [(error.kind, error.count) for error in stage.errors] == [("HTTP 500", 10)]


@pytest.mark.parametrize(("slow", "passed"), [(5, True), (6, False)])
def test_an_objective_allows_exactly_its_share(slow, passed):
    stage, verdict = measure(
        [sent_request_of(ttft_ms=300)] * (100 - slow) + [sent_request_of(ttft_ms=301)] * slow, objectives=[P95]
    )
    assert verdict.passed == passed == (stage.ttft_ms.p95 <= 300)


def test_requests_that_were_never_sent_count_against_objectives():
    stage, verdict = measure([sent_request_of()] * 90, stage={"rate": 10, "duration": "10s"}, objectives=[P95])
    assert (stage.requests.planned, stage.objectives[0].attainment, verdict.passed) == (100, 0.9, False)


def test_requests_that_latbench_cut_off_do_not_count_against_the_server():
    requests = [sent_request_of()] * 6 + [sent_request_of(error="CutOff")] * 4
    stage, _ = measure(requests, stage={"rate": 4, "duration": "9s"}, objectives=[P95], stop="Abandoned")
    assert stage.requests.stored() == {"planned": 36, "sent": 6, "succeeded": 6, "failed": 0, "cutOff": 4}
    [goal] = stage.objectives
    assert (goal.met, goal.observed_ms, goal.samples, stage.errors, stage.stopped_early) == (True, 100, 6, [], True)


def test_a_stop_for_errors_gives_the_counts_of_the_stage():
    requests = [sent_request_of(error="HTTP 429")] * 17
    stage, _ = measure(requests, stage={"rate": 4, "duration": "12s"}, objectives=[P95], stop="ErrorsRanAway")
    assert stage.problems[0].message == "stopped; 17 of 17 requests failed (HTTP 429: example)"
    assert stage.objectives[0].samples == stage.requests.sent == 17


def test_timeouts_in_a_warm_up_give_their_kind():
    stage, _ = measure([sent_request_of(0, ttft_ms=20_000, period=0, error="Timeout")], warmup="1s")
    assert all("1 of 1 warm-up requests failed (Timeout: " in problem.message for problem in stage.problems)
    assert kinds(stage) == {"WarmupErrors", "UsersStuck"}


def test_too_few_samples_are_named_beside_the_verdict():
    _, verdict = measure([sent_request_of()] * 58, objectives=[P95])
    assert verdict.passed and "58 samples and needs 59" in verdict.notes[0]
    assert not measure([sent_request_of()] * 59, objectives=[P95])[1].notes


def test_an_unjudged_stage_is_exempt_unless_nothing_succeeded():
    unjudged = {"concurrency": 1, "judge": False}
    assert measure([sent_request_of(ttft_ms=999)], stage=unjudged, objectives=[P95])[1].reason == "Measured"
    assert measure([sent_request_of(error="Timeout")], stage=unjudged, maxErrorRate=1)[1].reason == "NothingSucceeded"
    assert measure([sent_request_of(error="Timeout")], maxErrorRate=1)[1].reason == "NothingSucceeded"


def test_short_replies_keep_a_stage_out_of_comparisons():
    stage, verdict = measure([sent_request_of(events=4, tokens=4)])
    assert verdict.passed and "OutputLength" in kinds(stage) and misleads(stage)


@pytest.mark.parametrize(("ttft_ms", "valid"), [(100, False), (2000, True)])
def test_a_hiccup_voids_a_stage_only_where_it_matters(ttft_ms, valid):
    stage, verdict = measure(
        [sent_request_of(ttft_ms=ttft_ms)] * 95 + [sent_request_of(ttft_ms=ttft_ms + 5, uncertainty_ms=5)] * 5
    )
    assert stage.valid == verdict.valid == verdict.passed == valid


@pytest.mark.parametrize(
    ("health", "cure"),
    [
        ({"throttled_s": 3}, "CPU limit"),
        ({"starved_s": 5, "cpu_s": 4}, "core of its own"),
        ({"cpu_s": 9.9}, "load.workers"),
    ],
)
def test_a_late_worker_is_named_with_its_cure(health, cure):
    stage, verdict = measure([sent_request_of(lag_s=0.5)], health=WorkerHealth(seconds=10, **health))
    assert (verdict.phase, verdict.reason) == ("Error", "InvalidMeasurement")
    assert cure in stage.problems[0].message


@pytest.mark.parametrize(("sampled", "valid"), [(30, True), (29, False)])
def test_when_most_reads_are_late_itl_comes_from_the_streams_that_were_read_promptly(sampled, valid):
    prompt, late = sent_request_of(gap_ms=10), sent_request_of(gap_ms=40)
    prompt[0].sampled = True
    late[0].untimed_gaps.extend([2, 3, 4])
    stage, _ = measure([prompt] * sampled + [late] * 400)
    assert (stage.itl_ms.count, stage.itl_ms.max) == (9 * sampled, pytest.approx(10, rel=0.001))
    assert (stage.valid, kinds(stage)) == (valid, {"ItlSampled" if valid else "LateReads"})


def test_the_verdict_follows_its_precedence():
    good, bad = (measure([sent_request_of(ttft_ms=ttft_ms)], objectives=[P95])[0] for ttft_ms in (1, 999))
    passing, failing = TargetResult(name="a", stages=[good]), TargetResult(name="b", stages=[bad])
    broken = TargetResult(name="c", error=Fault(reason="Unreachable", message="no"))

    def phase(*targets, cancelled=False, **spec):
        return build_result("test", spec_of(targets="abc", **spec), list(targets), cancelled).verdict.phase

    assert [phase(passing), phase(passing, failing), phase(passing, failing, broken)] == ["Passed", "Failed", "Error"]
    assert phase(passing, failing, broken, cancelled=True) == "Cancelled"
    assert [phase(passing, failing, passWhen="AnyTarget"), phase(failing, passWhen="AnyTarget")] == ["Passed", "Failed"]


def test_percentiles_equal_numpy_s_for_raw_values_and_for_histograms():
    rng = np.random.default_rng(0)
    for size in (1, 2, 19, 20, 101, 1000):
        values = rng.lognormal(3, 1, size).round()
        for sample in (Sample(values), Sample(*np.unique(values, return_counts=True))):
            summary = sample.summary()
            assert [summary.p50, summary.p90, summary.p99] == list(
                np.percentile(values, [50, 90, 99], method="inverted_cdf")
            )
            assert summary.mean == pytest.approx(values.mean())


@pytest.mark.parametrize("count", [10, 58, 59, 298, 299, 900])
@pytest.mark.parametrize("percentile", [50, 95, 99])
def test_confidence_bounds_are_the_tightest_that_hold_95_percent_each(percentile, count):
    share = percentile / 100
    chances = [math.comb(count, under) * share**under * (1 - share) ** (count - under) for under in range(count + 1)]
    low, high = bounding_ranks(percentile, count)
    assert sum(chances[:low]) <= 0.05 < sum(chances[: low + 1])
    assert sum(chances[high:]) <= 0.05 < sum(chances[high - 1 :])
    assert (high <= count) == (count >= samples_needed(percentile))


def test_the_rarest_kinds_of_error_are_counted_as_one():
    stage, _ = measure([sent_request_of(error=f"Http{status}") for status in (503, 503, *range(600, 700))])
    assert [(error.kind, error.count) for error in stage.errors[::10]] == [("Http503", 2), ("Other", 91)]


@pytest.mark.parametrize(("failed", "passed"), [(29, True), (30, False)])
def test_an_error_rate_exactly_at_its_limit_passes(failed, passed):
    requests = [sent_request_of(error="Http500" if number < failed else None) for number in range(100)]
    assert measure(requests, maxErrorRate=0.29)[1].passed == passed


def first_steps_of_a_search(**spec):
    """Every request is of the first class, and all fail above 6 a second."""
    spec = parse_spec({"targets": [{"name": "t", "url": "http://h"}], "load": {"search": {}}, **spec})

    def run(stage, _warmup_s, _early_stop):
        stage_group, record_store = Planner(spec, InputData()).stage_group([stage], 0), RecordStore(1)
        request = first_request(stage_group, stage_group.periods[1], 0, WorkerConfig(0, 1, [], False))
        request.class_index = 0
        error = "Timeout" if stage.rate and stage.rate > 6 else None
        record_store.add(
            0, pack([SentRequest(request, *sent_request_of(at / 5, error=error)) for at in range(stage.requests)])
        )
        return (group_run := GroupRun(spec, [stage], stage_group, record_store)), analyse(group_run, 1, [])

    return list(islice(find_capacity(spec.load.search, RunConfig(spec=spec, target="t", workers=1), run), 4))


@pytest.mark.parametrize(("in_one_piece", "keeps_model"), [(1, True), (10, False)])
def test_a_search_keeps_its_model_when_only_a_few_replies_come_in_one_piece(in_one_piece, keeps_model):
    spec = spec_of()
    planner, record_store = Planner(spec, InputData()), RecordStore(1)
    stage_group = planner.stage_group(planner.stages(), 0)
    request = first_request(stage_group, stage_group.periods[1], 0, WorkerConfig(0, 1, [], False))
    replies = [sent_request_of(at / 5, events=1, tokens=2) for at in range(in_one_piece)]
    replies += [sent_request_of(at / 5) for at in range(in_one_piece, 40)]
    sent_requests = [SentRequest(request, *reply) for reply in replies]
    batch = pack(sent_requests)
    batch.token_times = pack_token_times(sent_requests, 10**18)
    record_store.add(0, batch)
    group_run = GroupRun(spec, planner.stages(), stage_group, record_store)
    stage = analyse(group_run, 1, [])
    assert "OnePiece" in kinds(stage)
    outcome = ProbeOutcome(Probe("Rate", 5, 40, 0, purpose="Ramp"), {}, 0.2, 8)
    if keeps_model:
        assert len(observation_of(outcome, group_run, stage).requests.sent_s) == 40
    else:
        with pytest.raises(DoesNotFit, match="as they are made"):
            observation_of(outcome, group_run, stage)


def test_a_search_counts_conversations_and_does_not_fail_a_probe_that_drew_none_of_a_class():
    mix = [{"name": "talk", "conversation": {"turns": 2}}, {"name": "rare", "objectives": [P95]}]
    steps = first_steps_of_a_search(workload={"outputTokens": 10, "mix": mix})
    assert (steps[1].binding, steps[3].binding) == (None, "error rate")
    assert "10.5 conversations/s fails" in steps[3].message


def test_a_search_is_bound_by_its_pooled_gaps():
    steps = first_steps_of_a_search(objectives=[{"metric": "itl", "percentile": 50, "max": "5ms"}])
    assert steps[1].binding == "p50 ITL within 5ms"
