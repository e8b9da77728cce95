"""A capacity search on the real measuring path."""

import pytest

from support.referee import referee
from support.retries import retry_if_held_up
from support.runs import BUSY_MACHINE, finish, run, start, wait_for_line, write_manifest
from support.simulator import simulator

WORKLOAD = {"promptTokens": 50, "outputTokens": 5}


@pytest.fixture(scope="module")
def url():
    # Eight at a time, each for five steps of 20 ms: 80 requests a second at most, and a queue from the ninth user on.
    with simulator("--max-num-seqs", 8, "--step-ms", 20, "--sequence-ms", 0, "--prefill-token-ms", 0) as url:
        yield url


def was_disturbed(capacity):
    return capacity["limitedBy"] == "Client" or "whyNoModel" in capacity


def search(folder, url, objective, **settings):
    load = BUSY_MACHINE | {"maxAttempts": None, "search": {"tolerance": 0.3, "timeLimit": "90s", **settings}}
    found = retry_if_held_up(
        lambda _: run(folder, url, stages=None, load=load, workload=WORKLOAD, objectives=[objective]),
        lambda found: found.problems.keys() if was_disturbed(found.target["capacity"]) else set(),
    )
    assert found.code == 0 and found.target["capacity"]["message"] in found.output, found.output
    return found.target["capacity"]


def test_a_search_by_rate_fits_a_model_and_finds_the_server_s_limit(tmp_path, url):
    capacity = search(tmp_path, url, {"metric": "ttft", "percentile": 90, "max": "300ms"})
    assert capacity["rate"] == pytest.approx(76, rel=0.3)
    assert capacity["method"] == "Model", capacity["message"]
    assert capacity["model"]["server"]["maxSequences"] == 8


def test_a_search_by_concurrency_stops_at_the_user_s_cap(tmp_path, url):
    capacity = search(tmp_path, url, {"metric": "itl", "percentile": 50, "max": "100ms"}, by="Concurrency", max=2)
    assert (capacity["concurrency"], capacity["limitedBy"]) == (2, "Cap")


def test_a_reply_that_would_outlast_the_time_limit_is_cut_off(tmp_path, url):
    load = {"search": {"timeLimit": "1s", "allowOtherTraffic": True}}
    target = run(tmp_path, url, stages=None, load=load, workload={"promptTokens": 20, "outputTokens": 1500}).target
    assert (target["capacity"]["limitedBy"], target["capacity"]["probes"]) == ("Budget", 1)
    assert target["capacity"]["loadSeconds"] < 15, "one reply takes 30 s"


def test_a_cancelled_search_keeps_the_bound_that_its_probes_support(tmp_path, url):
    manifest = write_manifest(
        tmp_path, url, None, load=BUSY_MACHINE | {"search": {"by": "Concurrency"}}, workload={"outputTokens": 15}
    )

    def cancel_in_the_second_probe(_attempt):
        process = start(manifest)
        try:
            wait_for_line(process, "probe-2")
        finally:
            process.terminate()
        return finish(process, manifest)

    found = retry_if_held_up(cancel_in_the_second_probe, lambda found: found.problems.keys())
    capacity, verdict = found.target["capacity"], found.result["verdict"]
    assert (verdict["phase"], capacity["limitedBy"], found.target["passed"]) == ("Cancelled", "Interrupted", False)
    assert capacity["message"] in verdict["reasons"][-1]
    assert "at least concurrency" in capacity["message"]


def test_a_search_on_a_server_without_metrics_is_refused_and_names_the_setting(tmp_path):
    with referee(ttft_ms=10, itl_ms=1) as server:
        refused = run(tmp_path, server.url, stages=None, load={"search": {}}, workload=WORKLOAD)
    assert (refused.code, refused.target["error"]["reason"], refused.target["stages"]) == (3, "OtherTrafficUnknown", [])
    assert "load.search.allowOtherTraffic" in refused.output


def test_other_traffic_is_pointed_out_and_a_search_beside_it_is_refused(tmp_path, url):
    (tmp_path / "other").mkdir()
    other = write_manifest(tmp_path / "other", url, [{"concurrency": 3, "duration": "2m"}], workload=WORKLOAD)
    process = start(other)
    try:
        wait_for_line(process, "measuring")
        beside = run(tmp_path, url, stages=[{"concurrency": 1, "duration": "1s"}], workload=WORKLOAD).problems
        refused = run(tmp_path, url, stages=None, load={"search": {}}, workload=WORKLOAD)
    finally:
        process.terminate()
        finish(process, other)
    assert beside["OtherTraffic"]["effect"] == "NotComparable"
    assert (refused.code, refused.target["error"]["reason"], refused.target["stages"]) == (3, "OtherTraffic", [])
