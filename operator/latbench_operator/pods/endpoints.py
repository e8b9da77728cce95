"""The pods and addresses behind a target."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from latbench.kube.api import Object
from latbench.spec.target import Roles
from latbench_operator.pods.roles import has_api
from latbench_operator.pods.state import base_url, container_port, is_live, is_ready, workload
from latbench_operator.waits import Failure, Reason, Wait


@dataclass(frozen=True)
class Endpoint:
    pods: list[Object] = field(default_factory=list)
    """With the workers of their groups, which have GPUs and no API."""
    url: str | None = None
    """None where the pods are addressed directly."""
    needs_pods: bool = True
    """Whether the load must wait for a ready pod."""
    scheme: str = "http"
    port: int | str | None = None
    """The pods' port or its name. Default: what each pod declares."""
    server_name: str | None = None
    """The name to verify certificates against, where the pods are addressed directly."""
    roles: Roles | None = None

    def pod_url(self, pod: Object) -> str:
        ports = [port for container in pod["spec"]["containers"] for port in container.get("ports", [])]
        by_name = {port.get("name"): port["containerPort"] for port in ports}
        number = by_name.get(self.port) if isinstance(self.port, str) else self.port
        return base_url(self.scheme, pod["status"]["podIP"], number or container_port(pod))

    def shared_resources(self, namespace: str) -> set[str]:
        """The target's host, and the workloads that own its pods. Two targets share a server if these overlap."""
        resources = {workload(pod).name for pod in self.pods}
        if self.url:
            parts = urlsplit(self.url)
            host = re.sub(rf"\.{namespace}(\.svc(\..*)?)?$", "", parts.hostname or "")
            default_port = 443 if parts.scheme == "https" else 80
            resources.add(f"{host}:{parts.port or default_port}")
        return resources


def not_found(kind: str, namespace: str, name: str) -> Wait:
    message = f"{kind} {name} does not exist in namespace {namespace}; check its name"
    return Wait(Reason.TARGET_NOT_FOUND, message, polled=True)


def why_not_ready(endpoint: Endpoint | Wait | Failure) -> Wait | Failure | None:
    """Why the target cannot take the load, if it cannot."""
    if not isinstance(endpoint, Endpoint):
        return endpoint
    if not endpoint.needs_pods or any(is_ready(pod) and has_api(pod) for pod in endpoint.pods):
        return None
    live = sum(is_live(pod) and has_api(pod) for pod in endpoint.pods)
    message = f"none of its {live} pods is ready" if live else "it has no pods; check its selector and replicas"
    return Wait(Reason.TARGET_NOT_READY, message, polled=True)
