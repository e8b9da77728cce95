"""What a target's nodes and sidecars say about its result."""

from latbench.kube.api import Object
from latbench.reasons import ProblemKind
from latbench.result.base import MAX_TEXT, clip
from latbench.result.run import TargetResult
from latbench.result.stage import Problem
from latbench_operator.manifests.server_node import busy_cores, min_node_cpus
from latbench_operator.pods.disruptions import CONNECTION_FAULTS
from latbench_operator.pods.state import all_containers

_MESH_ADVICE = "allow plain text on the server's port with a PeerAuthentication (portLevelMtls, mode PERMISSIVE)"


def note_small_node(target: TargetResult) -> None:
    setup = target.setup
    gpus, cpus = setup.gpus_per_replica, setup.node_cpus
    if gpus and cpus and cpus < min_node_cpus(gpus) and not setup.simulated:
        machine = f" ({setup.instance_type})" if setup.instance_type else ""
        message = (
            f"its node{machine} has {cpus} CPUs, and the server keeps {busy_cores(gpus)} cores busy, so the CPUs and"
            f" not the GPU may set its speed; use a node with {min_node_cpus(gpus)} CPUs or more"
        )
        target.problems.append(Problem.of(ProblemKind.FEW_CPUS, message))


def _has_istio_sidecar(pod: Object) -> bool:
    return any(container["name"] == "istio-proxy" for container in all_containers(pod))


def name_mesh(target: TargetResult, pods: list[Object], is_sent_to_pods: bool) -> None:
    """Istio sends to a pod's address in plain text, which a sidecar with strict mutual TLS refuses."""
    if not any(map(_has_istio_sidecar, pods)):
        return
    cause = "its pods have Istio's sidecar, which under STRICT mutual TLS refuses requests to a pod's address"
    if target.error and target.error.reason in CONNECTION_FAULTS and is_sent_to_pods:
        advice = f"; {cause}: use a `service` target, or {_MESH_ADVICE}"
        target.error.message = clip(target.error.message, MAX_TEXT - len(advice)) + advice
    elif target.server and target.server.missing:
        message = f"its metrics could not be read, and {cause}; set the Helm value prometheus.url, or {_MESH_ADVICE}"
        target.problems.append(Problem.of(ProblemKind.MESH_SIDECAR, message))
