"""Does for the copy of a LeaderWorkerSet what its controller does: tells each pod its place, and its leader's address.

The copy is made of plain pods, so the operator needs no permission to create a LeaderWorkerSet or a Service.
"""

from latbench.kube.api import Object
from latbench_operator.names import label, name_of
from latbench_operator.pods.roles import GROUP_INDEX, GROUP_SIZE, LLM_D_ROLE, WORKER_INDEX

_LEADER_ADDRESS = "LWS_LEADER_ADDRESS"


def _with_first_variables(pod: Object, variables: list[Object]) -> Object:
    """They go first in every container, as a variable can refer only to those before it."""
    names = {variable["name"] for variable in variables}
    spec = dict(pod["spec"])
    for kind in {"initContainers", "containers"} & spec.keys():
        spec[kind] = [
            container
            | {"env": [*variables, *(own for own in container.get("env", []) if own.get("name") not in names)]}
            for container in spec[kind]
        ]
    return pod | {"spec": spec}


def as_group_member(pod: Object, templates: list[Object], group: int, member: int) -> Object:
    """The leader's address is the pod's own for now. `creatable` gives a worker the right one."""
    labels = {GROUP_INDEX: str(group), GROUP_SIZE: str(len(templates))}
    if member and not label(templates[member], LLM_D_ROLE):
        labels[WORKER_INDEX] = str(member)
    variables: list[Object] = [
        {"name": _LEADER_ADDRESS, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "LWS_GROUP_SIZE", "value": str(len(templates))},
        {"name": "LWS_WORKER_INDEX", "value": str(member)},
    ]
    metadata = pod["metadata"] | {"labels": pod["metadata"]["labels"] | labels}
    return _with_first_variables(pod | {"metadata": metadata}, variables)


def group_size(pods: list[Object]) -> int:
    """How many pods each replica of a managed server has, as those that exist say."""
    return max((int(label(pod, GROUP_SIZE) or 1) for pod in pods), default=1)


def creatable(wanted: list[Object], present: list[Object]) -> list[Object]:
    """Those of a server's pods that are missing, but for workers whose leader has no address yet.

    In `wanted`, a leader comes before its workers.
    """
    addresses = {name_of(pod): pod["status"].get("podIP") for pod in present}
    leaders: dict[str, str] = {}
    pods = []
    for pod in wanted:
        name = name_of(pod)
        leader = leaders.setdefault(label(pod, GROUP_INDEX) or name, name)
        if name in addresses:
            continue
        if name == leader:
            pods.append(pod)
        elif address := addresses.get(leader):
            pods.append(_with_first_variables(pod, [{"name": _LEADER_ADDRESS, "value": address}]))
    return pods
