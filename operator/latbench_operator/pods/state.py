"""Reads a pod: its main container, its port and GPUs, its owner and its state."""

import re
from datetime import datetime

from latbench.engines import LAUNCHES
from latbench.kube.api import Object
from latbench.kube.gpus import gpu_counts
from latbench.spec.managed import Workload
from latbench_operator.names import label, parse_time
from latbench_operator.pods.original import KSERVE_LABEL

DEFAULT_PORT = 8000
_KSERVE_PORT = 8080
_PORT_FLAG = re.compile(r"(?<!\S)--(?:http_)?port[=\s]+(\d{1,5})\b")
IDLE_STOP_MESSAGE = "latbench: no sign of the operator or of any load"
"""What a managed server's liveness probe leaves as the termination message."""
LATBENCH_CONTAINER = "latbench"
"""The name of the main container in the coordinator, the workers and the archiver."""


def gpu_limits(container: Object, gpu_resource: str | None = None) -> dict[str, int]:
    return gpu_counts(container.get("resources", {}).get("limits", {}), gpu_resource)


def gpu_count(container: Object, gpu_resource: str | None) -> int:
    return sum(gpu_limits(container, gpu_resource).values())


def all_containers(pod: Object) -> list[Object]:
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def main_container(pod: Object) -> Object:
    """The container that does the work, in a pod or a pod template. A service mesh may have put its sidecar first."""

    def likelihood(container: Object) -> tuple[bool, bool, bool]:
        has_gpus = bool(gpu_limits(container))
        has_known_name = container["name"] in (LATBENCH_CONTAINER, *LAUNCHES)
        return has_gpus, has_known_name, "proxy" not in container["name"]

    containers: list[Object] = pod["spec"]["containers"]
    return max(containers, key=likelihood)


def main_status(pod: Object) -> Object:
    statuses: list[Object] = pod["status"].get("containerStatuses", [])
    return next((status for status in statuses if status["name"] == main_container(pod)["name"]), {})


def api_port(ports: list[Object], number_key: str) -> Object | None:
    """The only port, or else the one named http, or else port 8000."""
    if len(ports) == 1:
        return ports[0]
    named = [port for port in ports if port.get("name") == "http"]
    usual = [port for port in ports if port[number_key] == DEFAULT_PORT]
    return next(iter(named + usual), None)


def _undeclared_port(pod: Object) -> int:
    """From the server's flags, or else from its readiness probe."""
    main = main_container(pod)
    in_flags = _PORT_FLAG.findall(" ".join([*main.get("command", []), *main.get("args", [])]))
    probe = main.get("readinessProbe") or {}
    probed = (probe.get("httpGet") or probe.get("tcpSocket") or {}).get("port")
    if in_flags:
        return int(in_flags[-1])
    if probed and isinstance(probed, int):
        return probed
    return _KSERVE_PORT if label(pod, KSERVE_LABEL) else DEFAULT_PORT


def container_port(pod: Object) -> int:
    ports = main_container(pod).get("ports", [])
    # A Dynamo worker has no API. Its metrics are on the port named system.
    port = api_port(ports, "containerPort") or next((port for port in ports if port.get("name") == "system"), None)
    return int(port["containerPort"]) if port else _undeclared_port(pod)


def base_url(scheme: str, address: str, port: int) -> str:
    return f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"


def workload(pod: Object) -> Workload:
    """What keeps the pod running, or the pod itself if it has no owner."""
    owners = pod["metadata"].get("ownerReferences")
    if not owners:
        return Workload("Pod", pod["metadata"]["name"])
    kind, name, template_hash = owners[0]["kind"], owners[0]["name"], label(pod, "pod-template-hash")
    if kind == "ReplicaSet" and template_hash:
        return Workload("Deployment", name.removesuffix(f"-{template_hash}"))
    return Workload(kind, name)


def condition(pod: Object, condition_type: str) -> Object:
    conditions: list[Object] = pod["status"].get("conditions", [])
    return next((found for found in conditions if found["type"] == condition_type), {})


def true_since(pod: Object, condition_type: str) -> datetime | None:
    found = condition(pod, condition_type)
    return parse_time(found.get("lastTransitionTime")) if found.get("status") == "True" else None


def is_live(pod: Object) -> bool:
    return pod["status"]["phase"] not in ("Succeeded", "Failed") and "deletionTimestamp" not in pod["metadata"]


def is_ready(pod: Object) -> bool:
    return is_live(pod) and condition(pod, "Ready").get("status") == "True" and "podIP" in pod["status"]


def node_silent_since(pod: Object) -> datetime | None:
    """When Kubernetes found that the pod's node no longer reports. It then sets Ready alone, and gives no reason."""
    ready = condition(pod, "Ready")
    is_marked = ready.get("status") == "False" and not ready.get("reason") and true_since(pod, "ContainersReady")
    return parse_time(ready.get("lastTransitionTime")) if is_marked else None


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


def eviction_cause(pod: Object) -> str | None:
    """Why Kubernetes is removing the pod, if it is. The text may be empty."""
    disruption = condition(pod, "DisruptionTarget")
    if disruption.get("status") == "True":
        return f"{disruption.get('reason')}: {disruption.get('message', '')}"
    if pod["status"].get("reason") == "Evicted":
        return str(pod["status"].get("message", ""))
    return None
