"""Reads a pod: which container serves, on what port and GPUs, and in what state."""

from datetime import datetime

from latbench.kube.api import Object
from latbench.kube.gpus import gpu_counts
from latbench_operator.names import label, parse_time

DEFAULT_PORT = 8000


def gpu_limits(container: Object, gpu_resource: str | None = None) -> dict[str, int]:
    return gpu_counts(container.get("resources", {}).get("limits", {}), gpu_resource)


def main_container(pod: Object) -> Object:
    """Of a pod or a pod template. A mesh may have put its sidecar first."""
    containers: list[Object] = pod["spec"]["containers"]
    return max(
        containers, key=lambda c: (bool(gpu_limits(c)), c["name"] in ("latbench", "vllm"), "proxy" not in c["name"])
    )


def main_status(pod: Object) -> Object:
    statuses: list[Object] = pod["status"].get("containerStatuses", [])
    return next((status for status in statuses if status["name"] == main_container(pod)["name"]), {})


def api_port(ports: list[Object], key: str) -> Object | None:
    """The only port, or the one named http, or else port 8000."""
    named = [port for port in ports if port.get("name") == "http"]
    usual = [port for port in ports if port[key] == DEFAULT_PORT]
    return ports[0] if len(ports) == 1 else next(iter(named + usual), None)


def container_port(pod: Object) -> int:
    port = api_port(main_container(pod).get("ports", []), "containerPort")
    return int(port["containerPort"]) if port else DEFAULT_PORT


def base_url(scheme: str, address: str, port: int) -> str:
    return f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"


def workload(pod: Object) -> tuple[str, str]:
    """The kind and name of what keeps the pod running, or the pod's own."""
    owner = next(iter(pod["metadata"].get("ownerReferences", [])), {"kind": "Pod", **pod["metadata"]})
    if owner["kind"] == "ReplicaSet" and (suffix := label(pod, "pod-template-hash")):
        return "Deployment", owner["name"].removesuffix(f"-{suffix}")
    return owner["kind"], owner["name"]


def condition(pod: Object, kind: str) -> Object:
    conditions: list[Object] = pod["status"].get("conditions", [])
    return next((found for found in conditions if found["type"] == kind), {})


def true_since(pod: Object, kind: str) -> datetime | None:
    found = condition(pod, kind)
    return parse_time(found.get("lastTransitionTime")) if found.get("status") == "True" else None


def is_live(pod: Object) -> bool:
    return pod["status"]["phase"] not in ("Succeeded", "Failed") and "deletionTimestamp" not in pod["metadata"]


def is_ready(pod: Object) -> bool:
    return is_live(pod) and condition(pod, "Ready").get("status") == "True" and "podIP" in pod["status"]


def may_run(pod: Object, now: datetime) -> bool:
    """Whether its main container may still be running. A node kills it by the time in deletionTimestamp."""
    gone_by = parse_time(pod["metadata"].get("deletionTimestamp")) or now
    return pod["status"]["phase"] == "Running" and not termination(pod) and now <= gone_by


def termination(pod: Object, which: str = "state") -> Object:
    """How the main container ended, if it has. `lastState` gives the end before a restart."""
    ended: Object = main_status(pod).get(which, {}).get("terminated", {})
    return ended


def is_placed(pod: Object) -> bool:
    return "nodeName" in pod["spec"]


def eviction(pod: Object) -> str | None:
    """Why Kubernetes is removing the pod, if it is."""
    if (found := condition(pod, "DisruptionTarget")).get("status") == "True":
        return f"{found.get('reason')}: {found.get('message', '')}"
    return str(pod["status"].get("message", "")) if pod["status"].get("reason") == "Evicted" else None
