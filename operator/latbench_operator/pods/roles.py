"""What each pod does where several serve one request: prefill and decode pods, and groups on several nodes."""

from collections.abc import Mapping

from latbench.kube.api import Object
from latbench.result.server import Role
from latbench.spec.benchmark import GROUP
from latbench.spec.target import Roles
from latbench_operator.names import label, name_of
from latbench_operator.pods.state import gpu_limits

GROUP_INDEX = f"{GROUP}/group-index"
"""Which replica a managed server's pod belongs to, where each replica is a group of pods."""
GROUP_SIZE = f"{GROUP}/group-size"
WORKER_INDEX = f"{GROUP}/worker-index"
"""This label is on the pods of such a group that take no requests."""
LWS_NAME = "leaderworkerset.sigs.k8s.io/name"
LWS_GROUP_INDEX = "leaderworkerset.sigs.k8s.io/group-index"
LWS_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
LLM_D_ROLE = "llm-d.ai/role"
DYNAMO_COMPONENT = "nvidia.com/dynamo-component-type"
# The last is production-stack's, whose values are the user's own, such as llama-prefill.
_ROLE_LABELS = (LLM_D_ROLE, "nvidia.com/dynamo-sub-component-type", DYNAMO_COMPONENT, "model")


def has_labels(pod: Object, labels: Mapping[str, str]) -> bool:
    return labels.items() <= dict(pod["metadata"].get("labels", {})).items()


def role_of(pod: Object, roles: Roles | None) -> Role | None:
    """None for a pod that does both, or does not say."""
    if roles:
        if has_labels(pod, roles.prefill):
            return "Prefill"
        return "Decode" if has_labels(pod, roles.decode) else None
    for key in _ROLE_LABELS:
        words = label(pod, key).lower().split("-")
        if ("prefill" in words) != ("decode" in words):
            return "Prefill" if "prefill" in words else "Decode"
    return None


def group_of(pod: Object) -> str:
    """The same for the pods that hold one copy of the model together. Most pods are a group of their own."""
    if label(pod, LWS_NAME):
        return f"{label(pod, LWS_NAME)}/{label(pod, LWS_GROUP_INDEX)}"
    return label(pod, GROUP_INDEX) or name_of(pod)


def has_api(pod: Object) -> bool:
    """A group's workers only lend their GPUs to its leader, unless llm-d routes requests to them too."""
    is_worker = label(pod, LWS_WORKER_INDEX) not in ("", "0") and not label(pod, LLM_D_ROLE)
    return not (is_worker or label(pod, WORKER_INDEX))


def has_gpus(pod: Object) -> bool:
    return bool(pod["spec"].get("resourceClaims")) or any(map(gpu_limits, pod["spec"]["containers"]))


def without_routers(pods: list[Object]) -> list[Object]:
    """A stack's labels are often on its router too, which has no GPU and is no replica."""
    groups_with_gpus = {group_of(pod) for pod in pods if has_gpus(pod)}
    return [pod for pod in pods if group_of(pod) in groups_with_gpus] or pods
