"""A regression is measured again before it fails a run, with a real API server."""

import pytest

from latbench.kube.history import load_history
from latbench.kube.storage import read_result
from latbench.spec.benchmark import KIND
from support.cluster import Namespace, conditions, until
from support.confirming import is_confirming
from support.nightly import SPEC, latency
from support.scheduled import Scheduled
from support.stage_hand import SLOW_TO_STOP, Coordinator, new_pods, remove, stage, start

STAGES = [{"name": name, "rate": 10, "duration": "100s"} for name in ("light", "steady")]
MANAGED = {"targets": [{"name": "h100", "vllm": {"model": "m", **SLOW_TO_STOP}}], "load": {"stages": STAGES}}


@pytest.fixture
def ns(plane, ns):
    """vLLM's image runs as root."""
    return Namespace(plane.api, security="baseline")


def steady(ttft):
    return stage(ttftMs=latency(ttft))


def test_a_freak_passes_after_its_stage_is_measured_again_on_a_new_server(ns):
    def measure(name, *stages):
        [server] = new_pods(ns, name, "server")
        start(ns, server)
        (coordinator := Coordinator(ns, name)).finish(*stages)
        return server, coordinator

    def freak_night(name):
        old_server, first = measure(name, stage("light"), steady(400))
        assert is_confirming(ns, name, first)
        # The new server waits for the old one's GPUs.
        until(lambda: ns.status(name)["targets"][0].get("reason") == "StoppingCandidate")
        status = ns.status(name)
        assert status["progress"] == "confirming, 0%"
        assert status["message"].startswith("h100, confirming a regression: waiting for pod")
        remove(ns, old_server)
        new_server, second = measure(name, stage("light"), steady(183))
        assert new_server["metadata"]["name"] != old_server["metadata"]["name"]
        assert second.run_config.repeat.stages == ["light", "steady"]

    schedule = Scheduled(ns, MANAGED)
    schedule.after(lambda name: measure(name, stage("light"), steady(180)))
    status = schedule.after(freak_night)
    assert (status["lastRun"]["phase"], conditions(status)["Regressed"]["status"]) == ("Passed", "False")
    [target] = read_result(ns.api, ns.get(KIND, status["lastRun"]["name"])).targets
    assert [target.stage("steady").ttft_ms.p95, target.confirmation.stage("steady").ttft_ms.p95] == [400, 183]
    kept = load_history(ns.api, ns.name, "nightly").runs[-1].stages[-1]
    assert (kept.values["ttft.p95"], kept.dismissed["ttft.p95"], kept.regressed) == (183, 400, [])
    until(lambda: not ns.children(status["lastRun"]["name"], "measurements"))


@pytest.mark.parametrize(("ending", "reason"), [("lost", "Unconfirmed"), ("cancelled", "Cancelled")])
def test_a_confirmation_that_does_not_end_is_no_pass_and_the_first_run_is_kept(ns, ending, reason):
    ns.benchmark("old", **SPEC)
    Coordinator(ns, "old").finish(steady(180))
    ns.finished("old")
    ns.benchmark("new", **SPEC, baseline={"benchmark": "old"})
    (first := Coordinator(ns, "new")).finish(steady(400))
    assert is_confirming(ns, "new", first)
    if ending == "lost":
        second = Coordinator(ns, "new")
        for pod in (second.pod, *second.workers):
            remove(ns, pod)
    else:
        ns.patch(KIND, "new", spec={"cancel": True})
    status = ns.finished("new")
    assert (conditions(status)["Passed"]["status"], conditions(status)["Passed"]["reason"]) == ("False", reason)
    assert status["targets"][0]["stages"][0]["ttftMs"]["p95"] == 400
    if ending == "lost":
        assert "TTFT +122%" in status["message"] and "a second run could not confirm it" in status["message"]
