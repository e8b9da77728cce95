"""A running stage's figures: how they compare with its result, what they cost, and when they go."""

from datetime import UTC, datetime

import numpy as np
import pytest

from latbench.analysis import live
from latbench.analysis.group_run import GroupRun
from latbench.analysis.live import LiveMeter
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import RECORD, Batch
from latbench.cli.progress import describe_progress
from latbench.driver import Progress
from latbench.manifest.reader import parse_spec
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.result.live import MAX_LIVE_AGE_S
from latbench.simulator.batching import Hardware
from latbench_operator import metrics
from latbench_operator.benchmark.monitoring import update_series
from support.stage_hand import LIVE
from support.virtual_stage_group import VirtualStageGroup

RAMPS = [{"rate": 1, "rampTo": 5, "duration": "10s"}, {"rate": 5, "rampTo": 1, "duration": "10s"}]


class Watched(VirtualStageGroup):
    def run(self):
        self.meter, self.seen = LiveMeter(self.group_run), {}
        return super().run()

    def _check(self, now_s):
        super()._check(now_s)
        self.seen[now_s] = self.meter.update(int(now_s >= self.stage_group.periods[1].start_s), now_s)


def two_stages(**workload):
    """With a warm-up of 10 s, so the stages begin at 10 s and 20 s."""
    load = {"warmup": "10s", "stages": RAMPS}
    spec = parse_spec({"targets": [{"name": "t", "url": "http://h"}], "workload": workload, "load": load})
    planner = Planner(spec, InputData())
    stage_group = planner.stage_group(planner.stages(), 10)
    assert [period.start_s for period in stage_group.periods] == [0, 10, 20]
    group_run = GroupRun(spec, planner.stages(), stage_group, RecordStore(1))
    return group_run, LiveMeter(group_run)


def add(group_run, count, **columns):
    records = np.zeros(count, RECORD)
    for name, value in ({"ok": True, "ttft_ms": np.nan, "tpot_ms": np.nan, "e2e_ms": np.nan} | columns).items():
        records[name] = value
    group_run.record_store.add(0, Batch(records=records.tobytes()))


@pytest.mark.parametrize("level", [{"rate": 10}, {"concurrency": 8}])
def test_live_figures_start_after_the_warm_up_and_end_close_to_the_results(level):
    workload = {"promptTokens": 200, "outputTokens": {"distribution": "Uniform", "min": 10, "max": 40}}
    watched = Watched({"workload": workload, "load": {"stages": [level | {"duration": "40s"}]}}, Hardware())
    stage = watched.run()
    assert all((figures is None) == (at_s < stage.window.warmup_seconds) for at_s, figures in watched.seen.items())
    *_, last = watched.seen.values()
    assert (last.requests.succeeded, last.requests.failed) == (stage.requests.succeeded, 0)
    for field in ("ttft_ms", "tpot_ms", "e2e_ms"):
        exact = getattr(stage, field).model_dump(include={"p50", "p95", "p99"})
        assert dict(getattr(last, field)) == pytest.approx(exact, rel=0.001)
    rates = last.requests_per_second, last.output_tokens_per_second
    assert rates == pytest.approx((stage.requests_per_second, stage.output_tokens_per_second), rel=0.03)


def test_a_stage_counts_only_its_own_requests_and_none_that_latbench_cut_off():
    group_run, meter = two_stages()
    add(group_run, 6, period=1, start_s=11, e2e_ms=100)
    add(group_run, 2, period=1, start_s=11, ok=False)
    add(group_run, 5, period=1, start_s=11, ok=False, cut_off=True)
    add(group_run, 9, period=0, start_s=5, e2e_ms=900)
    first = meter.update(1, 12)
    assert (first.requests.succeeded, first.requests.failed, first.requests_per_second) == (6, 2, 3)
    assert (first.e2e_ms.p99, first.ttft_ms) == (pytest.approx(100, rel=0.001), None)

    add(group_run, 4, period=1, start_s=19, took_ms=2000, e2e_ms=2000)
    second = meter.update(2, 22)
    assert (second.requests.succeeded, second.e2e_ms, second.requests_per_second) == (0, None, 2)


def test_a_stopped_stage_and_a_searchs_checks_have_no_live_figures():
    group_run, meter = two_stages()
    group_run.discarded_periods = {1}
    assert meter.update(1, 12) is None and meter.update(2, 22)
    group_run.stopped_s = 23
    assert meter.update(2, 23) is None


def test_embeddings_have_inputs_in_place_of_tokens_and_extreme_times_are_held():
    group_run, meter = two_stages(api="Embeddings")
    add(group_run, 2, period=1, start_s=10, inputs=8, e2e_ms=[0, 1e12])
    figures = meter.update(1, 12)
    assert (figures.inputs_per_second, figures.output_tokens_per_second) == (8, None)
    assert figures.e2e_ms.p50 < 0.001 and figures.e2e_ms.p99 > 24 * 3600e3


def test_each_record_is_read_once_however_long_the_stage(monkeypatch):
    read = []
    monkeypatch.setattr(live, "ends_s", lambda records: read.append(len(records)) or records["start_s"])
    group_run, meter = two_stages()
    for _ in range(20):
        add(group_run, 100, period=1, start_s=11, e2e_ms=5)
        figures = meter.update(1, 12)
    assert read == [100] * 20 and figures.requests.succeeded == 2000


def test_the_terminal_says_that_the_figures_are_so_far_until_they_are_too_old():
    progress = Progress(stage="s", step="Measuring", live=LIVE, at=100)
    shown = describe_progress("t", progress.as_of(101))
    assert (
        shown.text.splitlines()[1] == "  so far: 4.5 requests/s, 450 tokens/s, 10% failed, p50/95/99 TTFT 41/52/63 ms"
    )
    later = describe_progress("t", progress.as_of(100 + MAX_LIVE_AGE_S))
    assert later.text == later.state == shown.state


def series(served):
    samples = [sample for family in served.collect() for sample in family.samples]
    return {(sample.name, sample.labels["benchmark"]) for sample in samples if "benchmark" in sample.labels}


def resource(name, labels=None, **status):
    return {"metadata": {"namespace": "n", "name": name, "labels": labels or {}}, "status": status}


def test_live_series_expire_even_if_the_operator_hears_nothing_more():
    served, now = metrics.Metrics(), datetime.now(UTC).timestamp()
    for name, at in {"fresh": now + 3600, "stale": now - MAX_LIVE_AGE_S}.items():
        target = {"name": "t", "progress": Progress(stage="s", live=LIVE, at=at).stored()}
        update_series(served, resource(name, phase="Running", targets=[target]))
    assert {benchmark for name, benchmark in series(served) if "_live_" in name} == {"fresh"}


def test_beyond_the_limit_on_series_the_oldest_benchmarks_lose_theirs_and_running_ones_do_not(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_BENCHMARK_SERIES", 5)
    served = metrics.Metrics()
    update_series(served, resource("running", phase="Running"))
    for day in (3, 1, 4, 2):
        update_series(served, resource(f"day-{day}", phase="Passed", finishedAt=f"2030-01-0{day}T00:00:00Z"))
    scheduled = {"latbench.dev/schedule": "nightly"}
    update_series(served, resource("night", scheduled, phase="Passed", finishedAt="2030-01-09T00:00:00Z"))
    assert {benchmark for _, benchmark in series(served)} == {"running", "day-3", "day-4"}


def test_an_invalid_stage_and_an_undecided_ranking_have_no_series():
    served = metrics.Metrics()
    targets = [{"name": "t", "stages": [LIVE.stored() | {"name": "s", "valid": False}]}]
    comparison = {"ranking": [{"name": "t", "rank": 1}], "undecided": ["other"]}
    ending = {"phase": "Error", "finishedAt": "2030-01-01T00:00:00Z"}
    update_series(served, resource("void", targets=targets, comparison=comparison, **ending))
    names = {name.removeprefix("latbench_benchmark_") for name, _ in series(served)}
    assert names == {"info", "finished_timestamp_seconds"}
