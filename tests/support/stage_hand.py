"""Plays the scheduler, the kubelet and the coordinator on a control plane that has none of them."""

import itertools

from latbench.driver import Measurements
from latbench.kube.api import ApiError
from latbench.kube.driver import ConfigMapDriver
from latbench.result.live import LiveFigures
from latbench.result.run import Setup, TargetResult
from latbench.result.stage import StageResult
from support.cluster import until

GPU_NODE = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.memory": "81559"}
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "runAsNonRoot": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# For a server that the operator must wait for until the test removes it.
SLOW_TO_STOP = {"podTemplate": {"spec": {"terminationGracePeriodSeconds": 600}}}
LIVE = LiveFigures(
    requests={"succeeded": 9, "failed": 1},
    requests_per_second=4.5,
    output_tokens_per_second=450,
    ttft_ms={"p50": 41, "p95": 52, "p99": 63},
)
_addresses = (f"10.244.{n // 250}.{n % 250 + 1}" for n in itertools.count())


def stage(name="steady", **fields):
    latency = {"count": 100, "mean": 50, "min": 40, "p50": 48, "p90": 60, "p95": 70, "p99": 120, "max": 130}
    figures = {
        "name": name,
        "valid": True,
        "passed": True,
        "requests": {"planned": 100, "sent": 100, "succeeded": 100, "failed": 0},
        "load": {"rate": 5},
        "window": {"start": 1000, "seconds": 20, "warmupSeconds": 0, "drained": 1021, "after": 999},
        "client": {"workers": 1},
        "requestsPerSecond": 5,
        "outputTokensPerSecond": 500,
    }
    return StageResult.model_validate(figures | dict.fromkeys(["ttftMs", "tpotMs", "e2eMs"], latency) | fields)


def between(name, start, end):
    return stage(name, window={"start": start, "seconds": end - start, "warmupSeconds": 0, "drained": end, "after": 0})


def remove(ns, pod):
    """At once, as a kubelet does when the containers have ended. The API server may have removed an ended pod first."""
    path = f"/api/v1/namespaces/{ns.name}/pods/{pod['metadata']['name']}"
    try:
        ns.api.call("DELETE", path, {"gracePeriodSeconds": 0})
    except ApiError as error:
        if error.status != 404:
            raise


def set_status(ns, pod, **status):
    ns.api.patch("Pod", ns.name, f"{pod['metadata']['name']}/status", {"status": status})


def set_state(ns, pod, state, **status):
    main = pod["spec"]["containers"][0]
    container = {"name": main["name"], "image": main["image"], "imageID": "registry/image@sha256:abc", "state": state}
    set_status(ns, pod, containerStatuses=[container | {"ready": "running" in state, "restartCount": 0}], **status)


def place(ns, pod):
    name = pod["metadata"]["name"]
    binding = {"metadata": {"name": name}, "target": {"name": "gpu-node"}}
    ns.api.call("POST", f"/api/v1/namespaces/{ns.name}/pods/{name}/binding", binding)


def start(ns, pod):
    place(ns, pod)
    ready = [{"type": "Ready", "status": "True"}]
    set_state(ns, pod, {"running": {}}, phase="Running", podIP=next(_addresses), conditions=ready)


def stop(ns, pod, **terminated):
    phase = "Failed" if terminated["exitCode"] else "Succeeded"
    set_state(ns, pod, {"terminated": terminated}, phase=phase, conditions=[])


def add_replica(ns, name, /, app="llm", owner=None, **container):
    """A ready pod, as the Deployment named `app` would make it."""
    container = {"name": "vllm", "image": "vllm:1", "securityContext": RESTRICTED, **container}
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-abc", "uid": "1"} | (owner or {})
    metadata = {"namespace": ns.name, "labels": {"app": app, "pod-template-hash": "abc"}, "ownerReferences": [owner]}
    pod = ns.api.create({"kind": "Pod", "metadata": metadata | {"name": name}, "spec": {"containers": [container]}})
    start(ns, pod)
    return pod


def add_server(ns, app="llm", **container):
    """A Deployment with one ready pod and a Service, all named `app`."""
    pod = add_replica(ns, f"{app}-0", app, **container)
    template = {"metadata": {"labels": {"app": app}}, "spec": {"containers": pod["spec"]["containers"]}}
    template["spec"]["containers"][0].pop("volumeMounts")
    ns.create("Deployment", app, spec={"selector": {"matchLabels": {"app": app}}, "template": template})
    ns.create("Service", app, spec={"selector": {"app": app}, "ports": [{"port": 80, "targetPort": 8000}]})
    return pod


def add_stateful_server(ns, app="shard"):
    """A StatefulSet with two ready pods and a Service, all named `app`."""
    pods = [add_replica(ns, f"{app}-{n}", app, {"kind": "StatefulSet", "name": app}) for n in range(2)]
    template = {"metadata": {"labels": {"app": app}}, "spec": {"containers": [{"name": "vllm", "image": "vllm:1"}]}}
    ns.create("StatefulSet", app, spec={"replicas": 2, "selector": {"matchLabels": {"app": app}}, "template": template})
    ns.create("Service", app, spec={"selector": {"app": app}, "ports": [{"port": 8000}]})
    return pods


def pass_prechecks(ns, name):
    for pod in ns.children(name, "precheck"):
        if pod["status"]["phase"] == "Pending":
            stop(ns, pod, exitCode=0)


def new_pods(ns, name, component, count=1):
    def unplaced():
        if component == "server":
            pass_prechecks(ns, name)
        pods = [pod for pod in ns.children(name, component) if "nodeName" not in pod["spec"]]
        return pods if len(pods) >= count else None

    return until(unplaced, explain=lambda: ns.status(name))


class Coordinator(ConfigMapDriver):
    """Starts the next target's load pods, and claims its run."""

    def __init__(self, ns, name, workers=1, api=None, claim=True):
        self.ns = ns
        [self.pod] = new_pods(ns, name, "coordinator")
        start(ns, self.pod)
        self.workers = new_pods(ns, name, "worker", workers)
        for worker in self.workers:
            start(ns, worker)
        self.arguments = self.pod["spec"]["containers"][0]["args"][1:]
        super().__init__(api(self.pod) if api else ns.api, *self.arguments)
        self.run_config = self.claim() if claim else None

    def report(self, *stages, **ending):
        target = TargetResult(name=self.run_config.target, setup=Setup(simulated=True), stages=list(stages))
        if stages and ending.get("finished"):
            target.started, target.ended = stages[0].window.start, stages[-1].window.drained
        self.save(Measurements(target=target, **ending))

    def finish(self, *stages):
        for worker in self.workers:
            stop(self.ns, worker, exitCode=0)
        self.report(*stages or [stage()], finished=True)
