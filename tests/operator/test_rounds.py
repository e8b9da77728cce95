"""A baseline that is one of the targets, and a canary, on a real API server. The test plays the pods."""

import pytest

from latbench.spec.benchmark import KIND
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import Namespace, until
from support.nightly import SPEC, latency
from support.scheduled import Scheduled
from support.stage_hand import SLOW_TO_STOP, Coordinator, add_server, new_pods, place, remove, set_status, stage, start

LOAD = {"stages": [{"name": "steady", "rate": 5, "duration": "20s"}], "workers": 1}


def await_turn(ns, name, target, number):
    """The pods of earlier turns are removed, as a kubelet would."""

    def has_begun():
        for pod in ns.find("Pod"):
            if "deletionTimestamp" in pod["metadata"]:
                remove(ns, pod)
        own = f"latbench.dev/target={target},latbench.dev/tuning-trial={number}"
        return ns.find("Pod", f"latbench.dev/benchmark={name},{own}")

    until(has_begun, explain=lambda: ns.status(name))


def measure(ns, name, target, number, ttft_ms):
    coordinator = Coordinator(ns, name)
    assert (coordinator.run_config.target, coordinator.run_config.spec.load.seed) == (target, number - 1)
    coordinator.finish(stage(ttftMs=latency(ttft_ms, 100)))


def test_managed_servers_take_turns_on_one_gpu_past_an_eviction_and_a_restart(plane, bare):
    ns = Namespace(plane.api, security="baseline")
    shared = {"model": "Qwen/Qwen3-4B", **SLOW_TO_STOP}
    targets = [{"name": name, "vllm": shared | {"image": f"vllm:{name}"}} for name in ("new", "old")]
    turns = [(name, number) for number in range(1, 6) for name in (["old", "new"] if number % 2 else ["new", "old"])]

    def take(target, number):
        await_turn(ns, "pr", target, number)
        [server] = new_pods(ns, "pr", "server")
        servers = ns.find("Pod", "latbench.dev/component=server")
        assert sum(pod["status"]["phase"] != "Failed" for pod in servers) == 1
        if (target, number) == ("new", 2):
            place(ns, server)
            set_status(ns, server, phase="Failed", reason="Evicted", message="the node is low on disk")
            return
        if (target, number) != ("old", 1):
            assert "gpu-node" in str(server["spec"]["affinity"])
        start(ns, server)
        measure(ns, "pr", target, number, 120 if target == "new" else 100)
        if number == 1:
            start(ns, *new_pods(ns, "pr", "keeper"))

    with plane.operator({}):
        ns.benchmark("pr", targets=targets, baseline={"target": "old", "maxRounds": 5}, load=LOAD)
        for turn in turns[:3]:
            take(*turn)
        await_turn(ns, "pr", "old", 2)
        status = ns.when("pr", lambda status: "new, round 3: waiting for its turn" in status["message"])
        assert status["progress"].startswith("round 2")
    with plane.operator({}):
        for turn in turns[3:]:
            take(*turn)
        status = ns.finished("pr")
        until(lambda: not ns.children("pr", "keeper,server") + ns.children("pr", "measurements", "ConfigMap"))
    assert status["phase"] == "Failed" and "TTFT +20.0%" in status["message"] and "old to new" in status["message"]
    new, old = ns.result("pr").targets
    assert [bool(each.left_out) for each in new.rounds] == [False, True, False, False, False] and len(old.rounds) == 5
    assert "low on disk" in new.rounds[1].left_out and not new.error and "rounds" not in status["targets"][0]


@pytest.fixture(scope="module")
def operator(plane):
    """With the default time limits, for the tests from here on."""
    with plane.operator({}) as process:
        yield process


def test_a_cancel_between_turns_on_one_shared_server_keeps_the_rounds_and_frees_the_queue(ns):
    add_server(ns)
    targets = [{"name": name, "service": {"name": "llm"}, "model": name} for name in ("base", "tuned")]
    ns.benchmark("lora", targets=targets, baseline={"target": "base"}, load=LOAD, parallelism=1)
    for target in ("base", "tuned"):
        await_turn(ns, "lora", target, 1)
        measure(ns, "lora", target, 1, 100)
    await_turn(ns, "lora", "tuned", 2)
    ns.patch(KIND, "lora", spec={"cancel": True})
    assert ns.finished("lora")["phase"] == "Cancelled"
    until(lambda: not ns.children("lora", "ticket,link", "ConfigMap"))
    assert [(target.error, len(target.stages)) for target in ns.result("lora").targets] == [(None, 1), (None, 1)]


def test_a_canary_takes_the_workload_and_load_that_its_schedule_had_when_it_began(ns):
    template = SPEC | {"workload": {"promptTokens": 123}}
    Scheduled(ns, template).after(lambda name: Coordinator(ns, name).finish(stage(ttftMs=latency(180))))
    ns.benchmark("canary", targets=SPEC["targets"], baseline={"schedule": "nightly"})
    assert ns.when("canary", lambda status: "inherited" in status)["inherited"]["load"] == SPEC["load"]
    ns.patch(SCHEDULE_KIND, "nightly", spec={"template": {"workload": {"promptTokens": 999}}})
    coordinator = Coordinator(ns, "canary")
    assert coordinator.run_config.spec.workload.prompt_tokens == 123
    coordinator.finish(stage(ttftMs=latency(180)))
    assert ns.finished("canary")["phase"] == "Passed"
    assert ns.result("canary").regression.outcome == "Unchanged"
