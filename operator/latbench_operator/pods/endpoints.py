"""Finds the pods and addresses behind a target."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from latbench.kube.api import Api, ApiError, Object
from latbench.spec.target import InCluster, Target
from latbench_operator.pods.diagnosis import MISSING_S, Wait
from latbench_operator.pods.state import api_port, base_url, container_port, is_live, is_ready, workload

TARGET_READY_S = 30 * 60


@dataclass(frozen=True)
class Endpoint:
    pods: list[Object] = field(default_factory=list)
    url: str | None = None
    """None where the pods are addressed directly."""
    needs_pods: bool = True
    scheme: str = "http"
    port: int | str | None = None
    """The pods' port or its name. Default: what each pod declares."""
    server_name: str | None = None

    def pod_url(self, pod: Object) -> str:
        named = {p.get("name"): p["containerPort"] for c in pod["spec"]["containers"] for p in c.get("ports", [])}
        port = named.get(self.port) if isinstance(self.port, str) else self.port
        return base_url(self.scheme, pod["status"]["podIP"], port or container_port(pod))

    def shared_resources(self, namespace: str) -> set[str]:
        """Two targets share a server if these overlap: its host, and the workloads that own its pods."""
        resources = {workload(pod)[1] for pod in self.pods}
        if self.url:
            parts = urlsplit(self.url)
            host = re.sub(rf"\.{namespace}(\.svc(\..*)?)?$", "", parts.hostname or "")
            resources.add(f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}")
        return resources


def missing(kind: str, namespace: str, name: str) -> Wait:
    message = f"{kind} {name} does not exist in namespace {namespace}; check its name"
    return Wait("TargetNotFound", message, MISSING_S, polled=True)


def unready(endpoint: Endpoint | Wait) -> Wait | None:
    """Why the target cannot take the load yet, if it cannot."""
    if isinstance(endpoint, Wait):
        return endpoint
    live, ready = sum(map(is_live, endpoint.pods)), sum(map(is_ready, endpoint.pods))
    if endpoint.needs_pods and not ready:
        message = f"none of its {live} pods is ready" if live else "it has no pods; check its selector and replicas"
        return Wait("TargetNotReady", message, TARGET_READY_S, polled=True)
    return None


def _selector(labels: dict[str, str], expressions: list[Object] | None = None) -> str:
    forms = {"In": "{0} in ({1})", "NotIn": "{0} notin ({1})", "Exists": "{0}", "DoesNotExist": "!{0}"}
    terms = [forms[e["operator"]].format(e["key"], ",".join(e.get("values", []))) for e in expressions or []]
    return ",".join([*(f"{key}={value}" for key, value in labels.items()), *terms])


def _service(api: Api, namespace: str, wanted: InCluster) -> Endpoint | Wait:
    if not (service := api.get("Service", namespace, wanted.name)):
        return missing("Service", namespace, wanted.name)
    spec = service["spec"]
    ports = spec.get("ports") or [{"port": wanted.port or 8000}]
    if not (port := api_port([port for port in ports if wanted.port in (None, port["port"])], "port")):
        offered = ", ".join(str(port["port"]) for port in ports)
        return Wait("TargetNotFound", f"Service {wanted.name} has ports {offered}; set service.port to one of them", 0)
    pod_port = port.get("targetPort", port["port"])
    selector = spec.get("selector") if spec["type"] != "ExternalName" else None
    pods = api.find("Pod", namespace, _selector(selector)) if selector else []
    host = f"{wanted.name}.{namespace}.svc"
    if selector and spec.get("clusterIP") == "None":
        # Nothing balances a headless Service or maps its port.
        return Endpoint(pods, scheme=wanted.scheme, port=pod_port, server_name=host)
    return Endpoint(pods, f"{wanted.scheme}://{host}:{port['port']}", bool(selector), wanted.scheme, pod_port, host)


def _deployment(api: Api, namespace: str, wanted: InCluster) -> Endpoint | Wait:
    if not (deployment := api.get("Deployment", namespace, wanted.name)):
        return missing("Deployment", namespace, wanted.name)
    selector = deployment["spec"]["selector"]
    pods = api.find("Pod", namespace, _selector(selector.get("matchLabels", {}), selector.get("matchExpressions")))
    # Another Deployment's pods, such as a canary's, may match the selector too.
    own = [pod for pod in pods if workload(pod) == ("Deployment", wanted.name)]
    return Endpoint(own, scheme=wanted.scheme, port=wanted.port, server_name=f"{wanted.name}.{namespace}.svc")


def find_endpoint(api: Api, namespace: str, target: Target, servers: list[Object]) -> Endpoint | Wait:
    if target.service:
        return _service(api, namespace, target.service)
    if target.deployment:
        return _deployment(api, namespace, target.deployment)
    if target.vllm:
        return Endpoint(servers)
    try:
        pods = api.find("Pod", namespace, _selector(target.pod_selector)) if target.pod_selector else []
    except ApiError as error:
        if error.status != 400:
            raise
        return Wait("InvalidSpec", f"podSelector: {error}", 0)
    return Endpoint(pods, target.url, needs_pods=False)
