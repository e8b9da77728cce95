from support.cluster import until
from support.deployed import SHORT

LONG = {
    "warmup": "0s",
    "stages": [{"name": "first", "concurrency": 1, "requests": 2}, {"name": "long", "rate": 3, "duration": "10m"}],
}


def service(name, **more):
    return [{"name": name, "service": {"name": name}, **more}]


def key(name):
    return {"secretKeyRef": {"name": name, "key": "token"}}


def test_each_mistake_ends_the_run_with_its_cause_and_no_traceback(ns):
    ns.serve("llm", "--api-key=right")
    for name in ("right", "wrong"):
        ns.create("Secret", name, stringData={"token": name})
    absent = {"dataset": {"configMap": {"name": "prompts", "key": "a.jsonl"}}}
    cases = {
        "Service absent does not exist": {"targets": service("absent")},
        'secret "absent" not found': {"targets": [{"name": "a", "url": "http://a", "apiKey": key("absent")}]},
        "ConfigMap prompts does not exist": {"targets": [{"name": "b", "url": "http://b"}], "workload": absent},
        "has no node": {
            "targets": [{"name": "c", "url": "http://c"}],
            "podTemplate": {"spec": {"nodeSelector": {"a": "b"}}},
        },
        "no-such-model": {"targets": service("llm", model="no-such-model", apiKey=key("right"))},
        "401": {"targets": service("llm", apiKey=key("wrong"))},
    }
    for index, spec in enumerate(cases.values()):
        ns.benchmark(f"wrong-{index}", **spec)
    for index, words in enumerate(cases):
        status = ns.finished(f"wrong-{index}")
        assert (status["phase"], words in status["message"]) == ("Error", True), status["message"]
        assert "Traceback" not in str(status)
        ns.emptied(f"wrong-{index}")


def test_a_cancelled_run_ends_promptly_keeps_its_finished_stage_and_leaves_no_load(ns):
    ns.serve("llm")
    ns.benchmark("halted", targets=service("llm"), workload=SHORT, load=LONG)
    ns.measuring("halted", "long")
    ns.patch("LatencyBenchmark", "halted", spec={"cancel": True})
    status = ns.finished("halted", timeout_s=60)
    assert (status["phase"], "cancel" in status["message"]) == ("Cancelled", True), status
    assert status["targets"][0]["stages"][0]["requests"]["succeeded"] == 2
    ns.emptied("halted")


def test_a_worker_held_back_by_its_cpu_limit_gives_an_invalid_stage(ns):
    ns.serve("llm", "--step-ms=10")
    template = {
        "spec": {"containers": [{"name": "worker", "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "1"}}}]}
    }
    stages = [{"name": "free", "concurrency": 1, "duration": "5s"}, {"name": "held", "rate": 40, "duration": "8s"}]
    workload = {"promptTokens": 50, "outputTokens": 50}
    load = {"warmup": "0s", "maxAttempts": 1, "stages": stages}
    ns.benchmark("held", targets=service("llm"), workload=workload, load=load, podTemplate=template)
    # The limit is lowered in place, as a worker would take minutes to start under it.
    ns.measuring("held", "free")
    resize = '{"spec": {"containers": [{"name": "latbench", "resources": {"limits": {"cpu": "30m"}}}]}}'
    ns.kubectl(
        "patch", "pod", ns.children("held", "worker")[0]["metadata"]["name"], "--subresource=resize", "-p", resize
    )
    status = ns.finished("held")
    stage = ns.result("held").targets[0].stages[-1]
    assert (status["phase"], stage.valid) == ("Error", False)
    assert stage.client.worker_throttled > 0.1
    assert any("limit" in problem.message for problem in stage.problems if problem.effect == "Invalid")


def test_load_pods_run_under_the_restricted_level_and_a_sidecar_that_never_exits_holds_nothing_up(ns):
    ns.serve("llm")
    until(lambda: ns.find("Pod", "app=llm"))
    ns.api.patch(
        "Namespace", None, ns.name, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    )
    sidecar = {
        "name": "proxy",
        "image": ns.find("Pod", "app=llm")[0]["spec"]["containers"][0]["image"],
        "command": ["sleep", "3600"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    load = {"warmup": "0s", "stages": [{"concurrency": 1, "requests": 2}]}
    ns.benchmark(
        "meshed", targets=service("llm"), workload=SHORT, load=load, podTemplate={"spec": {"containers": [sidecar]}}
    )
    status = ns.measured("meshed")
    assert status["phase"] == "Passed", status["message"]
    ns.emptied("meshed")
