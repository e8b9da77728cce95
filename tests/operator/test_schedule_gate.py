"""The gate and `latbench show` on a schedule, with a real API server."""

import subprocess

from latbench.kube.history import RUN_NOW, annotate, history_name
from support.cluster import conditions
from support.confirming import is_confirming, measure_and_confirm
from support.nightly import SPEC, latency
from support.runs import LATBENCH
from support.scheduled import Scheduled
from support.stage_hand import Coordinator, stage

BUFFERED = [{"kind": "StreamBuffered", "effect": "NotComparable", "message": "something buffers the stream"}]


def night(schedule, ttft=180, **fields):
    return schedule.after(lambda name: Coordinator(schedule.ns, name).finish(stage(ttftMs=latency(ttft), **fields)))


def start(plane, ns, *words):
    command = [*LATBENCH, "-n", ns.name, *words]
    return subprocess.Popen(command, env=plane.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def end(process):
    output = process.communicate(timeout=90)[0]
    return process.returncode, output


def test_a_night_that_cannot_be_compared_fails_until_accepted_and_an_unlike_canary_is_refused(plane, ns):
    schedule = Scheduled(ns, SPEC)
    night(schedule)
    ns.benchmark("canary", **SPEC, workload={"promptTokens": 4000}, baseline={"schedule": "nightly"})
    assert "workload.promptTokens from the default to 4000" in ns.finished("canary")["message"]
    assert not ns.children("canary", "coordinator")

    status = night(schedule, 2000, problems=BUFFERED)
    assert (status["lastRun"]["phase"], conditions(status)["Passed"]["status"]) == ("Error", "False")
    assert "something buffers" in status["message"]
    assert "To accept it: kubectl" in status["message"]
    assert status["lastRun"]["name"] in end(start(plane, ns, "history", "accept", "nightly"))[1]
    schedule.when(lambda status: conditions(status)["Passed"]["reason"] == "Accepted")

    def lose_history_and_finish(name):
        first, slow = Coordinator(ns, name), stage(ttftMs=latency(2000))
        ns.api.delete(ns.get("ConfigMap", history_name("nightly")))
        first.finish(slow)
        # A pass over the schedule rebuilds the history from its runs. If one comes first, this run has regressed.
        if is_confirming(ns, name, first):
            Coordinator(ns, name).finish(slow)

    assert conditions(schedule.after(lose_history_and_finish))["Passed"]["status"] == "False"


def test_show_follows_the_run_that_was_asked_for_and_not_an_earlier_one(plane, ns):
    schedule = Scheduled(ns, SPEC)
    night(schedule)
    annotate(ns.api, ns.name, "nightly", RUN_NOW, "before the change")
    earlier = schedule.when(lambda status: status.get("lastRunNow") == "before the change")["active"]
    assert end(start(plane, ns, "show", "nightly"))[0] == 3

    annotate(ns.api, ns.name, "nightly", RUN_NOW, "after the change")
    waiting = start(plane, ns, "show", "nightly", "--wait")
    assert f"waits for {earlier}" in waiting.stdout.readline()
    Coordinator(ns, earlier).finish(stage(ttftMs=latency(180)))
    requested = schedule.when(lambda status: status.get("lastRunNow") == "after the change")["active"]
    measure_and_confirm(ns, requested, stage(ttftMs=latency(400)))
    code, output = end(waiting)
    assert (code, requested in output, "Regressed" in output) == (1, True, True), output


def test_show_finds_the_benchmark_of_a_helm_release(plane, bare):
    for name in ("gpus-a", "gpus-b"):
        bare.benchmark(name, **SPEC)
    bare.api.patch("LatencyBenchmark", bare.name, "gpus-b", {"metadata": {"labels": {"latbench.dev/series": "gpus"}}})
    assert "release gpus is gpus-b" in end(start(plane, bare, "show", "gpus"))[1]
    bare.create("ConfigMap", "latbench-release-gpus", data={"benchmark": "gpus-a"})
    assert "release gpus is gpus-a" in end(start(plane, bare, "show", "gpus"))[1]
