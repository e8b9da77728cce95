"""Copies and split serving on real nodes, with simulated servers."""

import os
import sys
from pathlib import Path

from support.cluster import until
from support.deployed import SHORT, SLOW, shell
from support.stacks import install_kind, template

PRODUCT = "nvidia.com/gpu.product"
LOAD = {"workload": SHORT, "load": {"warmup": "0s", "stages": [{"concurrency": 2, "requests": 12}]}}
# It is ready only once it has reached its leader.
JOIN = """
import time, urllib.request
while True:
    try:
        urllib.request.urlopen("http://$(LWS_LEADER_ADDRESS):8000/health", timeout=5)
        open("/tmp/joined", "w")
    except OSError:
        pass
    time.sleep(1)
"""


def on_gpu(labels, **container):
    body = template(labels, image=os.environ["E2E_IMAGE"], **container)
    body["spec"] |= {
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "terminationGracePeriodSeconds": 1,
    }
    return body


def simulator(labels, *flags, **container):
    probe = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1, "timeoutSeconds": 20}
    return on_gpu(labels, args=["simulate", "--host=0.0.0.0", *SLOW, *flags], readinessProbe=probe, **container)


def test_copies_of_a_statefulset_and_a_leaderworkerset_are_measured_and_production_gets_nothing(api, ns, gpu_pools):
    claim = {"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1Gi"}}}
    volume = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/tmp"}}
    volume["claimRef"] = {"namespace": ns.name, "name": "cache-llm-0"}
    api.create({"kind": "PersistentVolume", "metadata": {"name": ns.name}, "spec": volume})
    stateful = {
        "selector": {"matchLabels": {"app": "llm"}},
        "template": simulator({"app": "llm"}, volumeMounts=[{"name": "cache", "mountPath": "/root/.cache"}]),
        "volumeClaimTemplates": [{"metadata": {"name": "cache"}, "spec": claim}],
    }
    ns.create("StatefulSet", "llm", spec=stateful)
    ns.kubectl("rollout", "status", "statefulset/llm", "--timeout=90s")
    node = api.get("Node", None, ns.get("Pod", "llm-0")["spec"]["nodeName"])

    install_kind(api, "LeaderWorkerSet")
    joined = {"exec": {"command": ["test", "-e", "/tmp/joined"]}, "periodSeconds": 1, "timeoutSeconds": 10}
    worker = on_gpu({}, command=["python", "-c", JOIN], readinessProbe=joined)
    group = {"size": 2, "leaderTemplate": simulator({"app": "llm"}), "workerTemplate": worker}
    ns.create("LeaderWorkerSet", "big", spec={"leaderWorkerTemplate": group})

    targets = [
        {"name": "sts", "vllm": {"fromStatefulSet": "llm"}},
        {"name": "lws", "vllm": {"fromLeaderWorkerSet": "big"}},
    ]
    ns.benchmark("copies", targets=targets, **LOAD)
    [copy] = until(lambda: ns.find("Pod", "latbench.dev/target=sts,latbench.dev/component=server"))
    assert copy["spec"]["nodeSelector"] == {PRODUCT: node["metadata"]["labels"][PRODUCT]}
    assert {"name": "cache", "emptyDir": {}} in copy["spec"]["volumes"]
    assert ns.measured("copies")["phase"] == "Passed"
    sts, lws = ns.result("copies").targets
    assert sts.setup.gpu_product == node["metadata"]["labels"][PRODUCT]
    assert (lws.setup.replicas, lws.setup.gpus_per_replica) == (1, 2)
    assert (lws.stages[0].server.requests, lws.stages[0].server.incomplete) == (12, None)
    assert ns.counted("llm") == [0, 0, 0]
    ns.emptied("copies")


def test_split_serving_counts_each_request_once_and_shows_each_roles_queue(ns, gpu_pools, tmp_path):
    script = Path(__file__).with_name("split_router.py").read_text()
    router = on_gpu({"app": "router"}, command=["python", "-c", script], readinessProbe={"tcpSocket": {"port": 8000}})
    del router["spec"]["containers"][0]["resources"]
    pods = {
        "prefill": simulator({"app": "prefill", "llm-d.ai/role": "prefill"}),
        "decode": simulator({"app": "decode", "llm-d.ai/role": "decode"}, gpus=2),
        "router": router,
    }
    for name, pod in pods.items():
        pod["metadata"]["labels"]["stack"] = "qwen"
        ns.create("Deployment", name, spec={"selector": {"matchLabels": {"app": name}}, "template": pod})
        ns.create("Service", name, spec={"selector": {"app": name}, "ports": [{"port": 8000}]})
    ns.kubectl("wait", "--for=condition=Available", "deployments", "--all", "--timeout=90s")

    target = {"name": "split", "service": {"name": "router"}, "podSelector": {"stack": "qwen"}}
    ns.benchmark("split", targets=[target | {"price": {"perGpuHour": 2}}], **LOAD)
    assert ns.measured("split")["phase"] == "Passed"
    [result] = ns.result("split").targets
    assert (result.setup.replicas, result.setup.gpus_per_replica) == (1, 3)
    server = result.stages[0].server
    assert (server.requests, server.other_requests) == (12, 0)
    assert [(role.role, role.requests) for role in server.roles] == [("Prefill", 12), ("Decode", 12)]

    (tmp_path / "result.json").write_text(ns.result("split").model_dump_json())
    shown = shell(sys.executable, "-m", "latbench", "show", str(tmp_path / "result.json"))
    assert "prefill queue" in shown and "decode queue" in shown
