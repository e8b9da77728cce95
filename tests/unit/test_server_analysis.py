import random

import pytest

from latbench.result.run import Setup, Tally, TargetResult, Totals
from latbench.result.server import Gauge, Replica, ServerFigures
from latbench.result.stage import StageLoad
from latbench.server_metrics.analysis import stage_figures, with_server_figures
from latbench.server_metrics.findings import server_problems
from latbench.server_metrics.gpu import MEMORY, POWER, UTILIZATION, Gpu, with_gpu_figures
from latbench.server_metrics.series import MAX_SAMPLES, Outage, PodSeries, TargetSeries, signals
from support.figures import stage_at, window


def pod(moments, **signals):
    made = PodSeries()
    for at in moments:
        made.add(at, {signal: value(at) for signal, value in signals.items()})
    return made


def figures(pods, span, before=None):
    return stage_figures(TargetSeries(pods), span, "Scrape", before)


def test_engines_are_summed_and_their_cache_use_is_averaged():
    readings = [("vllm:num_requests_running", 2), ("vllm:num_requests_running", 3)]
    readings += [("vllm:kv_cache_usage_perc", 0.25), ("vllm:kv_cache_usage_perc", 0.75)]
    assert signals(readings) == {"running": 5, "kv_cache_usage": 0.5}


def test_a_figure_under_both_its_names_counts_once():
    readings = [("vllm:gpu_prefix_cache_hits_total", 7), ("vllm:prefix_cache_hits_total", 7)]
    assert signals(readings) == {"cache_hits": 7}


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1, 1e300])
def test_an_impossible_value_is_missing_and_not_zero(value):
    assert signals([("vllm:request_success_total", value), ("vllm:num_requests_running", 1)]) == {"running": 1}


def test_a_stage_is_bracketed_by_the_nearest_samples_outside_it():
    found = figures({"a": pod(range(0, 100, 10), requests=float)}, window(25, 30, drain=7, after=15), before=75)
    assert (found.requests, found.seconds, found.incomplete) == (50, 50, None)


def test_samples_with_another_stages_load_between_are_not_used():
    found = figures({"a": pod(range(0, 100, 10), requests=float)}, window(25, 30, drain=7, after=21), before=65)
    assert (found.requests, found.seconds) == (30, 30)


def test_a_sample_just_inside_the_window_is_preferred_to_one_deep_in_the_warm_up():
    assert figures({"a": pod([8, 10.01, 15, 20], requests=float)}, window(10, 10, warmup=5)).requests == 10


def test_stages_joined_by_a_ramp_share_the_sample_at_their_border():
    assert figures({"a": pod([10.01, 20.01, 22], requests=float)}, window(10, 10, after=10), before=20).requests == 10


def test_a_stage_between_two_samples_has_no_figures_and_says_why():
    found = figures({"a": pod([0, 60], requests=float)}, window(20, 10, after=15), before=35)
    assert found.stored() == {"missing": "a has fewer than two samples in this time"}


def test_means_are_weighted_by_each_pods_requests():
    quick = pod([0, 10], ttft_count=lambda at: 9 * at, ttft_sum=lambda at: 0.9 * at)
    slow = pod([0, 10], ttft_count=float, ttft_sum=float)
    found = figures({"quick": quick, "slow": slow}, window(0, 10))
    assert (found.ttft_ms, found.queue_ms, found.requests) == (190, None, None)


def test_counts_survive_any_restarts_that_are_seen():
    for seed in range(50):
        draw, server, counter, started, total = random.Random(seed), PodSeries(), 1000, 0, 0
        server.add(100, {"requests": counter, "started": started})
        for at in range(101, 150):
            if draw.random() < 0.1:
                counter, started = 0, started + 3
            done = draw.randrange(2000)
            counter, total = counter + done, total + done
            server.add(at, {"requests": counter, "started": started})
        found = figures({"a": server}, window(100, 49))
        assert (found.requests, found.incomplete) == (total, "a restarted" if started else None)


def test_a_counter_that_goes_back_resets_all_the_others():
    server = PodSeries()
    server.add(0, {"requests": 50, "output_tokens": 100})
    server.add(10, {"requests": 3, "output_tokens": 300})
    found = figures({"a": server}, window(0, 10))
    assert (found.requests, found.output_tokens) == (3, 300)


def test_a_pod_that_starts_during_the_stage_counts_from_zero_and_one_that_leaves_is_named():
    old = pod(range(100, 151), requests=float, running=lambda at: 4)
    new = pod(range(150, 201), requests=lambda at: at - 145, running=lambda at: 2, started=lambda at: 130)
    found = figures({"old": old, "new": new}, window(100, 100))
    assert {replica.name: replica.requests for replica in found.replicas} == {"old": 50, "new": 55}
    assert found.incomplete == "old has no sample from the end"
    assert (found.timeline[0].running, found.timeline[-1].running) == (4, 2)


def test_a_pod_that_could_not_be_read_marks_only_the_stages_of_that_time():
    series = TargetSeries({"a": pod(range(100), requests=float)}, {"b": Outage(50, 99, "refused")})
    assert stage_figures(series, window(10, 20), "Scrape", 40).incomplete is None
    assert stage_figures(series, window(60, 20), "Scrape", None).incomplete == "b: refused"


def test_gauges_add_up_over_pods_that_are_sampled_at_different_moments():
    a = pod(range(0, 400, 2), waiting=lambda at: 9 if at == 100 else 1, kv_cache_usage=lambda at: 0.2)
    b = pod(range(1, 400, 2), waiting=lambda at: 2, kv_cache_usage=lambda at: 0.4)
    found = figures({"a": a, "b": b}, window(10, 300))
    assert (found.waiting.max, found.kv_cache_usage.mean, len(found.timeline)) == (11, 0.3, 60)
    assert found.waiting.mean == pytest.approx(3 + 8 / 151)


def test_a_day_of_samples_stays_small_and_keeps_its_counts():
    server = pod(range(0, 86_401, 2), requests=float)
    assert len(server.samples) <= MAX_SAMPLES
    assert figures({"a": server}, window(0, 86_400)).requests == 86_400
    assert figures({"a": server}, window(86_300, 100)).requests == 100
    assert figures({"a": server}, window(3600, 3600)).requests == pytest.approx(3600, rel=0.1)


def run(sent, **fields):
    totals = Totals(preflight=Tally(requests=5), measured=Tally(requests=sent - 5))
    return TargetResult(name="t", started=0, ended=100, totals=totals, **fields)


def test_a_run_keeps_the_coordinators_count_of_other_traffic_and_derives_its_own():
    stages = [
        stage_at(window=window(10, 30), server=ServerFigures(other_requests=4)),
        stage_at(window=window(55, 40, warmup=10, after=41)),
    ]
    series = TargetSeries({"a": pod(range(0, 101, 5), requests=float)})
    target = with_server_figures(run(90, stages=stages), series, "Scrape")
    assert (target.server.requests, target.server.other_requests) == (100, 10)
    assert [(stage.server.requests, stage.server.other_requests) for stage in target.stages] == [(30, 4), (40, None)]


def test_pods_that_saw_only_part_of_our_requests_are_said_to():
    target = with_server_figures(run(200), TargetSeries({"a": pod([0, 100], requests=float)}), "Scrape")
    assert target.server.incomplete == "the pods read finished 100 of the 200 requests answered"


def test_samples_that_turn_out_unusable_void_the_earlier_stages_figures():
    stages = [stage_at(server=ServerFigures(source="Scrape", requests=9, other_requests=3))]
    target = with_server_figures(run(90, stages=stages), TargetSeries(unusable="several replicas"), "Scrape")
    assert target.server.stored() == target.stages[0].server.stored() == {"missing": "several replicas"}


def served(*counts, waiting=0, **fields):
    replicas = [Replica(name=f"pod-{index}", requests=count) for index, count in enumerate(counts)]
    return {"server": ServerFigures(replicas=replicas, waiting=Gauge(mean=waiting, max=waiting), **fields)}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        (served(other_requests=3), {"OtherTraffic": "Note"}),
        (served(other_requests=100), {"OtherTraffic": "NotComparable"}),
        (served(520, 480), {}),
        (served(4, 1), {}),
        (served(1000, 0), {"UnevenReplicas": "Note"}),
        (served(1000, 0, waiting=5), {"UnevenReplicas": "NotComparable"}),
        (served(1000, 10, waiting=5, incomplete="pod-1 has no sample from the start"), {}),
        (served(preemptions=2), {"Preemptions": "Note"}),
        ({"prompt": 100, "cache_hit_rate": 0.64}, {}),
        ({"cache_hit_rate": 0.2}, {"UnplannedCacheHits": "Note"}),
        ({"cache_hit_rate": 0.9}, {"UnplannedCacheHits": "NotComparable"}),
        ({"cache_hit_rate": 0.9, "planned_cache_hit_rate": 0.85}, {}),
        (served(prefix_cache_hit_rate=0.9), {"UnplannedCacheHits": "NotComparable"}),
        ({"cache_hit_rate": 0, **served(prefix_cache_hit_rate=0.9)}, {}),
        (served(prefix_cache_hit_rate=0.9, preemptions=1), {"UnplannedCacheHits": "Note", "Preemptions": "Note"}),
    ],
)
def test_a_finding_bars_comparison_only_where_it_would_mislead(fields, expected):
    problems = server_problems(stage_at(**fields), TargetResult(name="t", setup=Setup(api="Chat")))
    assert {problem.kind: problem.effect for problem in problems} == expected


def gpu(pod="a", partition=False):
    """Load begins at 1000, and shows in readings only 30 s later."""
    levels = {UTILIZATION: (0, 80), POWER: (50, 300), MEMORY: (20_000, 21_000)}
    readings = {name: {at: pair[at >= 1030] for at in range(900, 1200, 15)} for name, pair in levels.items()}
    return Gpu(partition, {pod}, readings)


def test_gpu_figures_leave_out_readings_that_may_predate_the_load():
    server = figures({"a": pod(range(1000, 1101, 10), running=lambda at: 1)}, window(1000, 100))
    stage = with_gpu_figures(stage_at(server=server), [gpu(), gpu()], period_s=30)
    expected = {"gpus": 2, "utilization": 0.8, "memoryUsedMib": 21_000, "powerWatts": 600, "joulesPerOutputToken": 0.6}
    assert stage.gpu.stored() == expected
    assert (stage.server.timeline[0].gpu_utilization, stage.server.timeline[-1].gpu_utilization) == (None, 0.8)


def test_a_stage_too_short_for_the_exporters_period_says_how_long_it_must_be():
    assert "at least 50s" in with_gpu_figures(stage_at(window=window(1010, 30, warmup=10)), [gpu()], 30).gpu.missing


def test_energy_is_absent_where_it_cannot_be_put_down_to_our_tokens():
    for fields in ({"load": StageLoad(rate=1, ramp_to=9)}, served(other_requests=500)):
        found = with_gpu_figures(stage_at(**fields), [gpu()], 30).gpu
        assert (found.power_watts, found.joules_per_output_token) == (300, None)
    assert with_gpu_figures(stage_at(), [gpu(partition=True)], 30).gpu.power_watts is None


def test_gpu_figures_are_missing_when_a_serving_pods_gpus_are_not_seen():
    server = ServerFigures(replicas=[Replica(name="a", share=0.5), Replica(name="b", share=0.5)])
    assert "for b" in with_gpu_figures(stage_at(server=server), [gpu()], 30).gpu.missing
