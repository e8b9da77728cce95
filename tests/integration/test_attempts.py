"""A disturbed stage or probe is measured again."""

import time
from collections import Counter

import psutil

from support.runs import finish, start, wait_for_line, write_manifest
from support.simulator import scrape, simulator

WORKLOAD = {"promptTokens": 50, "outputTokens": 3}
FAST = ("--step-ms", 20, "--sequence-ms", 0, "--prefill-token-ms", 0)
# Wide enough that only the test's own fault voids a stage.
LOAD = {"maxAttempts": None, "timingTolerance": {"absolute": "500ms"}}


def test_a_paused_worker_costs_an_attempt_and_a_valid_ramp_before_it_is_kept(tmp_path):
    stages = [
        {"name": "up", "rate": 5, "rampTo": 10, "duration": "500ms"},
        {"name": "on", "rate": 10, "duration": "2s"},
    ]
    with simulator(*FAST) as url:
        manifest = write_manifest(tmp_path, url, stages, load=LOAD, workload=WORKLOAD)
        process = start(manifest)
        wait_for_line(process, "on: measuring")
        [worker] = psutil.Process(process.pid).children()
        worker.suspend()
        time.sleep(0.8)  # the fault itself
        worker.resume()
        found, served = finish(process, manifest), scrape(url)["request_success_total"]
    up, on = found.target["stages"]
    assert (found.code, up["valid"], on["valid"], "discardedAttempts" in up) == (0, True, True, False)
    assert [attempt["problems"][0]["kind"] for attempt in on["discardedAttempts"]] == ["ClientBehind"]
    totals = {part: tally["requests"] for part, tally in found.target["totals"].items()}
    assert totals["measured"] == totals["discarded"] == up["requests"]["sent"] + on["requests"]["sent"]
    assert (sum(totals.values()), found.target["server"]["otherRequests"]) == (served, 0)
    assert Counter(row["phase"] for row in found.records) == {part: totals[part] for part in ("measured", "discarded")}
    assert found.target["setup"]["timingToleranceMs"] == 500


def disturbed_search(folder, disturb, **settings):
    """`disturb` is given the server's process during the second probe."""
    search = {"by": "Concurrency", "max": 2, "tolerance": 0.5, "allowOtherTraffic": True, **settings}
    with simulator(*FAST) as url:
        [server] = [child for child in psutil.Process().children() if "simulate" in child.cmdline()][-1:]
        load = {**LOAD, "search": search, "timeout": "400ms"}
        manifest = write_manifest(folder, url, None, load=load, workload=WORKLOAD)
        process = start(manifest)
        wait_for_line(process, "probe-2")
        try:
            disturb(server)
            return finish(process, manifest)
        finally:
            server.kill()


def test_a_probe_that_met_a_hang_is_repeated_and_does_not_lower_the_capacity(tmp_path):
    def hang(server):
        server.suspend()
        time.sleep(1.2)  # the fault itself
        server.resume()

    found = disturbed_search(tmp_path, hang)
    assert (found.code, found.target["capacity"]["concurrency"], found.target["capacity"]["limitedBy"]) == (0, 2, "Cap")
    [attempt] = found.target["stages"][1]["discardedAttempts"]
    assert attempt["problems"][-1]["kind"] == "ServerUnavailable"


def test_a_server_that_stays_down_interrupts_the_search(tmp_path):
    found = disturbed_search(tmp_path, psutil.Process.kill, recoveryTimeout="0s")
    assert (found.code, found.result["verdict"]["reason"]) == (3, "ServerUnavailable")
    assert (found.target["capacity"]["limitedBy"], len(found.target["stages"])) == ("Interrupted", 2)
    assert "firstFailing" not in found.target["capacity"]
