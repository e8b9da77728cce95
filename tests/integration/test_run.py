"""`latbench run` against the simulator and the referee."""

import os
import signal
import socket

import numpy as np
import pytest
import trustme

from support.referee import referee
from support.runs import Run, finish, run, run_undisturbed, start, wait_for_line, write_manifest
from support.simulator import scrape, simulator

SHORT = {"promptTokens": 200, "outputTokens": 8}


@pytest.fixture(scope="module")
def url():
    with simulator("--step-ms", 25) as url:
        yield url


@pytest.mark.parametrize(
    ("api", "stream"), [("Chat", True), ("Completions", True), ("Chat", False), ("Completions", False)]
)
def test_totals_equal_the_server_s_counters(tmp_path, api, stream):
    stages = [
        {"concurrency": 2, "requests": 7},
        {"rate": 10, "rampTo": 30, "duration": "500ms"},
        {"rate": 30, "requests": 11},
    ]
    with simulator() as url:
        workload = {**SHORT, "api": api, "stream": stream}
        found = run(tmp_path, url, stages=stages, load={"workers": 3, "warmup": "300ms"}, workload=workload)
        counters = scrape(url)
    totals, server = found.target["totals"].values(), found.target["server"]
    for ours, theirs in [
        ("requests", "request_success"),
        ("promptTokens", "prompt_tokens"),
        ("outputTokens", "generation_tokens"),
    ]:
        assert sum(part[ours] for part in totals) == counters[f"{theirs}_total"] == server[ours]
    for stage, count in zip(found.target["stages"], (7, 10, 11), strict=True):
        assert stage["requests"] == {"planned": count, "sent": count, "succeeded": count, "failed": 0}
        assert (stage["promptTokens"]["mean"], stage["outputTokens"]["mean"]) == (200, 8)
        assert ("ttftMs" in stage) == ("itlMs" in stage) == stream
        assert stage["server"]["otherRequests"] == 0
    assert counters["prefix_cache_hits_total"] == 0
    assert found.target["setup"]["simulated"] and "SIMULATED" in found.output


@pytest.mark.parametrize(("api", "tls"), [("Chat", False), ("Chat", True), ("Responses", False), ("Messages", False)])
def test_each_request_is_timed_as_the_referee_timed_it(tmp_path, api, tls):
    with referee(ttft_ms=100, itl_ms=20, jitter=0.3, tls=tls) as server:
        target = {"ca": {"path": str(server.ca_file)}} if tls else {}
        stages, workload = [{"rate": 100, "duration": "2s"}], {"api": api, "outputTokens": 10}
        found = run(tmp_path, server.url, stages=stages, target=target, workload=workload, load={"workers": 2})
    assert len(found.records) == 200 and found.stage["client"]["timestamps"] == "Kernel"
    for figure in ("ttft_ms", "e2e_ms"):
        errors_ms = [
            float(row[figure]) - float(row["connect_ms"] or 0) - getattr(server.truth_of(row["id"]), figure)
            for row in found.records
        ]
        # Far looser than the benchmark's bound, and far tighter than any miscounted token would give.
        assert abs(np.median(errors_ms)) < 2
    assert found.stage["ttftMs"]["max"] == pytest.approx(max(float(row["ttft_ms"]) for row in found.records), abs=0.001)


def test_many_streams_are_timed_as_the_referee_timed_them(tmp_path):
    """With this many, the worker batches its reads and delays its acknowledgements."""
    with referee(ttft_ms=50, itl_ms=20) as server:
        stages, load = [{"rate": 100, "duration": "1s"}], {"warmup": "2s", "timingTolerance": {"absolute": "1s"}}
        found = run(tmp_path, server.url, stages=stages, workload={"outputTokens": 50}, load=load)
    assert (found.stage["requests"]["succeeded"], found.stage["outputTokens"]["total"]) == (100, 100 * 50)
    measured = [row for row in found.records if row["phase"] == "measured"]
    for figure in ("ttft_ms", "e2e_ms"):
        errors_ms = [float(row[figure]) - getattr(server.truth_of(row["id"]), figure) for row in measured]
        assert abs(np.median(errors_ms)) < 5


def test_the_exit_code_is_the_verdict(tmp_path, url):
    def with_limit(limit):
        return run_undisturbed(tmp_path, url, workload=SHORT, objectives=[{"metric": "e2e", "max": limit}])

    assert with_limit("1m").code == 0
    missed = with_limit("1ms")
    assert (missed.code, missed.result["verdict"]["reason"]) == (1, "ObjectiveMissed")
    assert "p95 E2E is" in missed.output and "the limit is 1 ms" in missed.output


def test_concurrency_holds_through_the_warm_up_and_across_workers(tmp_path):
    with referee(ttft_ms=30, itl_ms=10, jitter=0.8) as server:
        stages, load = [{"concurrency": 5, "duration": "1500ms"}], {"workers": 2, "warmup": "500ms"}
        found = run(tmp_path, server.url, stages=stages, load=load, workload=SHORT)
    rows = [row for row in server.truth.values() if row.output_tokens == 8]
    steps = sorted([*[(row.arrived_ns, 1) for row in rows], *[(row.last_token_ns, -1) for row in rows]])
    in_flight = np.cumsum([step for _, step in steps])
    assert in_flight.max() == 5 and len(rows) == len(found.records)
    assert {row["phase"] for row in found.records} == {"warmup", "measured", "cooldown"}


def test_a_rate_is_kept_however_slow_the_server_is(tmp_path):
    with referee(ttft_ms=2500, itl_ms=10) as server:
        found = run(tmp_path, server.url, stages=[{"rate": 300, "duration": "1s"}], workload=SHORT)
    rows = [row for row in server.truth.values() if row.output_tokens == 8]
    assert found.stage["requests"]["succeeded"] == len(rows) == 300
    assert max(row.arrived_ns for row in rows) < min(row.first_token_ns for row in rows)


def test_ctrl_c_keeps_the_finished_stages_and_stops_the_load(tmp_path, url):
    stages = [{"name": "first", "concurrency": 1, "requests": 2}, {"name": "second", "rate": 5, "duration": "1h"}]
    manifest = write_manifest(tmp_path, url, stages, workload=SHORT)
    process = start(manifest, start_new_session=True)
    wait_for_line(process, "second: measuring")
    os.killpg(process.pid, signal.SIGINT)
    found = finish(process, manifest)  # the pipe closes only when the workers have gone too
    assert (found.code, found.result["verdict"]["phase"]) == (3, "Cancelled")
    assert [stage["name"] for stage in found.target["stages"]] == ["first"]


def test_a_closed_pipe_loses_nothing_and_a_short_key_mangles_nothing(tmp_path, url):
    manifest = write_manifest(tmp_path, url, workload=SHORT, target={"apiKey": {"env": "KEY"}})
    process = start(manifest, env={**os.environ, "KEY": "simula"})
    process.stdout.close()
    found = Run(process.wait(), "", tmp_path / "out")
    assert found.stage["requests"]["succeeded"] == 6 and found.target["setup"]["simulated"]
    assert found.code == (0 if found.stage["valid"] else 3)


def test_a_slow_reply_fails_at_the_timeout(tmp_path, url):
    found = run_undisturbed(tmp_path, url, workload={"outputTokens": 1000}, load={"timeout": "300ms"})
    assert (found.code, found.stage["errors"][0]["kind"], found.stage["requests"]["failed"]) == (1, "Timeout", 6)
    assert "e2eMs" not in found.stage


def test_a_runaway_queue_ends_the_stage_as_overloaded_and_later_stages_still_run(tmp_path):
    stages = [{"rate": 60, "duration": "1h"}, {"concurrency": 1, "requests": 2}]
    with simulator("--max-num-seqs", 4, "--step-ms", 25) as url:
        load = {"abortWhen": {"queueTime": "300ms"}}
        found = run_undisturbed(tmp_path, url, stages=stages, load=load, workload=SHORT)
    first, second = found.target["stages"]
    assert (found.code, found.result["verdict"]["reason"], first["valid"]) == (1, "Overloaded", True)
    assert first["requests"]["planned"] == 216_000 > first["requests"]["sent"] == first["requests"]["succeeded"]
    assert second["passed"]


def test_https_is_verified(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    with simulator("--tls-cert", pem, "--tls-key", pem) as url:
        named, trusting = url.replace("127.0.0.1", "localhost"), {"ca": {"path": "ca.pem"}}
        found = run(tmp_path, named, target=trusting, workload={"promptTokens": 3000, "outputTokens": 4})
        assert found.stage["requests"]["succeeded"] == 6 and found.target["setup"]["tlsMs"] > 0
        assert found.stage["server"]["source"] == "Scrape"
        for address, target in [(named, {}), (url, trusting)]:
            refused = run(tmp_path, address, target=target)
            assert (refused.code, refused.target["error"]["reason"]) == (3, "TlsFailed")


def test_each_mistake_is_named_before_any_load(tmp_path):
    with simulator("--api-key", "right", "--max-model-len", 2048) as url, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        env, key = {**os.environ, "GOOD": "right", "BAD": "wrong"}, {"apiKey": {"env": "GOOD"}}
        for code, message, spec in [
            (2, "did you mean promptTokens", {"workload": {"promtTokens": 5}}),
            (2, "such as 300ms", {"load": {"timeout": "8 seconds"}}),
            (2, "$UNSET is empty or not set", {"target": {"apiKey": {"env": "UNSET"}}}),
            (3, "refused the API key", {"target": {"apiKey": {"env": "BAD"}}}),
            (3, "no model 'nope'; it lists: simulated", {"target": {**key, "model": "nope"}}),
            (2, "context of simulated is 2,048", {"target": key, "workload": {"promptTokens": 2000}}),
            (3, "Connection refused", {"target": {"url": f"http://127.0.0.1:{unused.getsockname()[1]}"}}),
        ]:
            found = run(tmp_path, url, env=env, **spec)
            assert (found.code, message in found.output) == (code, True), found.output
        assert scrape(url)["request_success_total"] == 0
