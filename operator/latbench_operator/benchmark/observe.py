"""Reads from the cluster all that a decision rests on. Nothing is cached, so nothing is stale after a restart."""

from dataclasses import dataclass, field
from datetime import datetime

from latbench.kube.api import Api, ApiError, Object
from latbench.kube.channel import ControlChannel
from latbench.kube.status import TargetStatus
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Target
from latbench_operator import locks
from latbench_operator.names import COMPONENT, ChildNames
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.pods.endpoints import Endpoint, find_endpoint
from latbench_operator.pods.state import is_ready, workload
from latbench_operator.settings import Settings


@dataclass
class Observation:
    """One target, as it stands now."""

    child_names: ChildNames
    spec: BenchmarkSpec
    target: Target
    settings: Settings
    now: datetime
    status: TargetStatus
    statuses: list[TargetStatus]
    """Of all the benchmark's targets, this one included."""
    pods: list[Object]
    """Of the whole benchmark, as are config_maps."""
    config_maps: list[Object] = field(default_factory=list)
    """Only their metadata."""
    endpoint: Endpoint | Wait = field(default_factory=Endpoint)
    tickets: list[Object] = field(default_factory=list)
    """Tickets and links of the whole namespace. Servers are of the whole namespace too."""
    servers: list[Object] = field(default_factory=list)
    deployment: Object | None = None
    """The one that a managed server is copied from."""
    channel_config_map: Object | None = None
    link: ControlChannel = field(default_factory=ControlChannel)
    nodes: list[Object] = field(default_factory=list)
    wanted_replicas: int | None = None
    """What the workloads behind the target's pods ask for, where all are of kinds that the operator may read."""

    @property
    def target_pods(self) -> list[Object]:
        return self.endpoint.pods if isinstance(self.endpoint, Endpoint) else []

    @property
    def looked_at(self) -> float:
        """By the coordinator's clock. The status holds the report that the last pass read just before the pods."""
        return self.status.progress.at if self.status.progress else 0

    @property
    def age_s(self) -> float:
        return (self.now - (self.status.since or self.now)).total_seconds()


def _nodes(api: Api, pods: list[Object]) -> list[Object]:
    try:
        return list(filter(None, (api.get("Node", None, name) for name in {pod["spec"]["nodeName"] for pod in pods})))
    except ApiError as error:
        if error.status != 403:  # An install for one namespace may have no right to read nodes.
            raise
        return []


def _wanted_replicas(api: Api, namespace: str, pods: list[Object]) -> int | None:
    workloads = set(map(workload, pods))
    if not all(kind in ("Deployment", "StatefulSet") for kind, _ in workloads):
        return None
    found = [api.get(kind, namespace, name) for kind, name in workloads]
    return sum(body["spec"]["replicas"] for body in found if body) if all(found) else None


def observe(api: Api, observation: Observation) -> None:
    """Fills in what the target's phase calls for."""
    child_names, vllm, namespace = observation.child_names, observation.target.vllm, observation.child_names.namespace
    if observation.status.phase in ("Queued", "Preparing"):
        observation.tickets = api.find("ConfigMap", namespace, locks.SELECTOR, metadata_only=True)
        if vllm:
            observation.servers = api.find("Pod", namespace, f"{COMPONENT}=server")
        if vllm and vllm.from_deployment:
            observation.deployment = api.get("Deployment", namespace, vllm.from_deployment)
    else:
        observation.channel_config_map = api.get("ConfigMap", namespace, child_names.name("link"))
        observation.link = ControlChannel.read(observation.channel_config_map or {})
    observation.endpoint = find_endpoint(
        api, namespace, observation.target, child_names.own(observation.pods, "server")
    )
    if observation.status.phase == "Running":
        observation.wanted_replicas = _wanted_replicas(api, namespace, observation.target_pods)
        if not observation.link.setup:
            observation.nodes = _nodes(api, list(filter(is_ready, observation.target_pods)))
