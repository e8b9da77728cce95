"""Nodes as small as the clouds' default ones, and OpenShift's random user, with real kubelets."""

import os

from kubernetes.utils import parse_quantity

from latbench.plan.sizing import COORDINATOR_REQUESTS, WORKER_REQUESTS
from support.cluster import until
from support.deployed import SHORT

H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
LOAD = {"warmup": "0s", "stages": [{"concurrency": 1, "requests": 3}]}
RANDOM_USER = {"runAsUser": 1000650000, "runAsGroup": 0}
# An e2-medium offers 940m. About 250m goes to the pods that GKE runs on every node.
FREE_ON_GKE = "690m"


def leave_free(ns, node, resource, free):
    """Takes the rest of a node's resource with a pod that does nothing."""
    name = node["metadata"]["name"]
    pods = [pod for pod in ns.api.find("Pod", None) if pod["spec"].get("nodeName") == name]
    containers = [container for pod in pods for container in pod["spec"]["containers"]]
    taken = sum(parse_quantity(one["resources"].get("requests", {}).get(resource, 0)) for one in containers)
    rest = parse_quantity(node["status"]["allocatable"][resource]) - taken - parse_quantity(free)
    filler = {"name": "filler", "image": os.environ["E2E_IMAGE"], "command": ["sleep", "600"]}
    filler["resources"] = {"requests": {resource: str(max(rest, 0))}}
    spec = {"nodeName": name, "containers": [filler], "terminationGracePeriodSeconds": 0}
    ns.create("Pod", f"filler-{name}", spec=spec)
    until(lambda: ns.get("Pod", f"filler-{name}")["status"]["phase"] == "Running")


def simulated(script, requests):
    container = {
        "name": "vllm",
        "command": ["sh", "-c", f"{script} && exec latbench simulate --host=0.0.0.0 --step-ms=200", "--"],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi", **requests}},
        "securityContext": RANDOM_USER | {"readOnlyRootFilesystem": True},
    }
    vllm = {"model": "m", "image": os.environ["E2E_IMAGE"], "nodeSelector": H100}
    return {"name": "h100", "vllm": vllm | {"podTemplate": {"spec": {"containers": [container]}}}}


def test_a_run_needs_no_more_than_gkes_default_node_and_works_as_a_random_user(ns, gpu_pools):
    for node in ns.api.find("Node", None, "!nvidia.com/gpu.product"):
        leave_free(ns, node, "cpu", FREE_ON_GKE)
    # The test cluster's values lower the requests. The coordinator's stays low, as GKE has two more such nodes for it.
    assert parse_quantity(COORDINATOR_REQUESTS["cpu"]) <= parse_quantity(FREE_ON_GKE)
    worker = {"name": "worker", "resources": {"requests": WORKER_REQUESTS}}
    template = {"spec": {"securityContext": RANDOM_USER, "containers": [worker]}}
    target = simulated('mkdir "$HOME/.cache"', {"ephemeral-storage": "10Mi"})
    ns.benchmark("small", targets=[target], workload=SHORT, load=LOAD, podTemplate=template)
    status = ns.finished("small", timeout_s=200)
    [measured] = ns.result("small").targets
    assert [stage.requests.succeeded for stage in measured.stages] == [3], status["message"]
    assert measured.setup.node_cpus


def test_no_server_starts_on_a_disk_as_small_as_karpenters_default(ns, gpu_pools):
    [node] = ns.api.find("Node", None, ",".join(f"{key}={value}" for key, value in H100.items()))
    leave_free(ns, node, "ephemeral-storage", "17Gi")
    target = simulated("true", {})
    target["vllm"]["schedulingTimeout"] = "5s"
    ns.benchmark("disk", targets=[target], workload=SHORT, load=LOAD)
    assert "Insufficient ephemeral-storage" in ns.finished("disk")["message"]
