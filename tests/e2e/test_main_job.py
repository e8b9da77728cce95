from operator import sub

from support.cluster import until
from support.control_plane import ROOT
from support.deployed import SHORT, sent, shell, with_image


def test_two_pools_are_measured_and_every_count_agrees_with_the_servers_own(ns, gpu_pools):
    ns.kubectl("apply", "-f", "-", text=with_image((ROOT / "examples/cluster/simulated-servers.yaml").read_text()))
    ns.await_scrapes(pods=2)
    ns.kubectl("apply", "-f", ROOT / "examples/cluster/two-pools.yaml")
    ns.kubectl("wait", "lb/two-pools", "--for=condition=Finished", "--timeout=200s")
    earlier = {"a100": [0, 0, 0], "h100": [0, 0, 0]}
    status = ns.measured("two-pools", lambda: earlier.update({app: ns.counted(app) for app in earlier}))
    assert status["phase"] == "Passed", status["message"]
    targets = ns.result("two-pools").stored()["targets"]
    for target, product in zip(targets, ["NVIDIA-A100-SXM4-80GB", "NVIDIA-H100-80GB-HBM3"], strict=True):
        setup, steady = target["setup"], target["stages"][1]
        assert (setup["gpuProduct"], setup["workers"], setup["simulated"]) == (product, 2, True)
        assert sent(target) == list(map(sub, ns.counted(target["name"]), earlier[target["name"]]))
        assert [target["server"][key] for key in ("requests", "promptTokens", "outputTokens")] == sent(target)
        assert (target["server"]["source"], steady["server"]["source"]) == ("Prometheus", "Prometheus")
        assert steady["requests"]["succeeded"] == steady["requests"]["planned"] > 0
        assert 50 <= steady["gpu"]["powerWatts"] <= 300
    slow, fast = (target["stages"][0]["tpotMs"]["p50"] for target in status["targets"])
    assert slow > fast
    ns.emptied("two-pools")
    until(lambda: not ns.find("Role") and not ns.find("NetworkPolicy"))


def test_killing_the_operator_mid_run_changes_nothing_and_sends_no_load_twice(ns):
    ns.serve("llm", "--api-key=sk-canary")
    ns.create("Secret", "llm", stringData={"token": "sk-canary"})
    ns.create("ConfigMap", "prompts", data={"prompts.jsonl": '{"prompt": "Why is the sky blue?"}\n'})
    target = {"name": "llm", "service": {"name": "llm"}, "apiKey": {"secretKeyRef": {"name": "llm", "key": "token"}}}
    workload = {"dataset": {"configMap": {"name": "prompts", "key": "prompts.jsonl"}}, "outputTokens": 5}
    stages = [{"name": name, "rate": 3, "arrivals": "Constant", "requests": 18} for name in ("one", "two")]
    ns.benchmark(
        "steady", targets=[target], workload=workload, load={"warmup": "0s", "maxAttempts": 1, "stages": stages}
    )
    earlier = [0, 0, 0]

    def note_counts():
        earlier[:] = ns.counted("llm")

    def kill_operator():
        ns.measuring("steady", "one")
        operator = "--selector=app.kubernetes.io/name=latbench-operator"
        shell("kubectl", "delete", "pod", "-n", "latbench", operator, "--grace-period=0", "--force")

    status = ns.measured("steady", before_rerun=note_counts, during_run=kill_operator)
    assert status["phase"] == "Passed", status["message"]
    [target] = ns.result("steady").stored()["targets"]
    assert [stage["requests"]["succeeded"] for stage in target["stages"]] == [18, 18]
    assert sent(target) == list(map(sub, ns.counted("llm"), earlier))
    shown = ns.kubectl("get", "lb,events,configmaps", "-o", "yaml") + ns.result("steady").model_dump_json()
    assert "sk-canary" not in shown


def test_a_pod_that_is_added_during_a_ramp_takes_its_share_and_is_recorded(ns):
    ns.serve("llm")
    stages = [
        {"name": "up", "rate": 1, "rampTo": 7, "duration": "14s"},
        {"name": "down", "rate": 7, "rampTo": 1, "duration": "10s"},
    ]
    target = {"name": "llm", "deployment": {"name": "llm"}}
    ns.benchmark("ramp", targets=[target], workload=SHORT, load={"warmup": "0s", "stages": stages})
    ns.measuring("ramp", "up")
    ns.patch("Deployment", "llm", spec={"replicas": 2})
    ns.finished("ramp")
    up, down = ns.result("ramp").targets[0].stages
    assert (up.timeline[0].replicas, down.timeline[-1].replicas) == (1, 2)
    assert [replica.requests > 0 for replica in down.server.replicas] == [True, True]
    assert sent(ns.result("ramp").stored()["targets"][0]) == ns.counted("llm")
