"""Which of the cluster's nodes could hold a pod if they were empty, and whether their driver suits a server's image."""

import re
from decimal import Decimal

from latbench.engines.row import DRIVER_ADVICE, Launch
from latbench.kube.api import Object
from latbench_operator.names import label, name_of
from latbench_operator.pods.state import main_container
from latbench_operator.pods.variables import is_switched_on
from latbench_operator.precheck.resources import Amounts, amounts, resources_of, shown, total

_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")
_MIN_DRIVER_BY_CUDA = {"12": 525, "13": 580}
# These come and go with a node's state.
_TEMPORARY_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")


def _holds(requirement: Object, values: dict[str, str]) -> bool:
    found, listed = values.get(requirement["key"]), requirement.get("values", [])
    match requirement["operator"]:
        case "In":
            return found in listed
        case "NotIn":
            return found not in listed
        case "Exists":
            return found is not None
        case "DoesNotExist":
            return found is None
        case operator:
            if not (found and found.isdecimal() and listed[0].isdecimal()):
                return False
            return int(found) > int(listed[0]) if operator == "Gt" else int(found) < int(listed[0])


def _matches(term: Object, node: Object) -> bool:
    labels, fields = node["metadata"].get("labels", {}), {"metadata.name": name_of(node)}
    by_label = all(_holds(requirement, labels) for requirement in term.get("matchExpressions", []))
    return by_label and all(_holds(requirement, fields) for requirement in term.get("matchFields", []))


def _tolerates(toleration: Object, taint: Object) -> bool:
    applies = all(toleration.get(field) in (None, "", taint[field]) for field in ("key", "effect"))
    return applies and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))


def _may_run_on(pod: Object, node: Object) -> bool:
    spec = pod["spec"]
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    if required and not any(_matches(term, node) for term in required["nodeSelectorTerms"]):
        return False
    if not spec.get("nodeSelector", {}).items() <= node["metadata"].get("labels", {}).items():
        return False
    return all(
        any(_tolerates(toleration, taint) for toleration in spec.get("tolerations", []))
        for taint in node["spec"].get("taints", [])
        if taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith(_TEMPORARY_TAINTS)
    )


def _allowed_nodes(pod: Object, nodes: list[Object]) -> list[Object]:
    return [node for node in nodes if _may_run_on(pod, node)]


def _lacking(pod: Object, node: Object) -> list[str]:
    offered = amounts(node["status"].get("allocatable"))
    return [
        f"{shown(name, needed)} {name}, and node {name_of(node)} has {shown(name, offered.get(name, Decimal(0)))}"
        for name, needed in resources_of(pod).items()
        if needed > offered.get(name, 0)
    ]


def why_no_room(pods: list[Object], nodes: list[Object], subject: str) -> str | None:
    """None does not prove that they fit, as other pods take room too."""
    usable: dict[str, Amounts] = {}
    for pod in pods:
        allowed = _allowed_nodes(pod, nodes)
        if not allowed:
            return f"no node has the labels that {subject} select, without a taint that they do not tolerate"
        if lacking := min((_lacking(pod, node) for node in allowed), key=len):
            return f"no node is large enough for {subject}: one needs {lacking[0]}"
        usable |= {name_of(node): amounts(node["status"].get("allocatable")) for node in allowed}
    offered = total(usable.values())
    for name, needed in total(map(resources_of, pods)).items():
        if needed > offered.get(name, 0):
            return f"{subject} need {shown(name, needed)} {name}, and their nodes have {shown(name, offered[name])}"
    return None


def may_grow(nodes: list[Object]) -> bool:
    """Whether an autoscaler might add nodes. Every autoscaler finds its machines by their provider's id."""
    return any(node["spec"].get("providerID") for node in nodes)


def min_driver(server: Object, launch: Launch) -> int | None:
    """The major version of NVIDIA's driver that a server's image needs. None if that is not known."""
    container = main_container(server)
    if is_switched_on(container, launch.compatibility_variable or ""):
        return None
    name_and_tag = container["image"].partition("@")[0].rpartition("/")[2]
    if cuda := re.search(r":.*\bcu(\d\d)\d\b", name_and_tag):
        return _MIN_DRIVER_BY_CUDA.get(cuda[1])
    return launch.min_driver if name_and_tag == launch.image.rpartition("/")[2] else None


def drivers_for(server: Object, nodes: list[Object]) -> dict[str, int | None]:
    """The driver's major version on each node that could hold the server. None where no label gives it."""
    drivers = {}
    for node in _allowed_nodes(server, nodes):
        if not _lacking(server, node):
            major = next(filter(str.isdecimal, (label(node, key) for key in _DRIVER_LABELS)), None)
            drivers[name_of(node)] = int(major) if major else None
    return drivers


def driver_advice(launch: Launch) -> str:
    variable = launch.compatibility_variable
    return DRIVER_ADVICE + (f"; on data centre GPUs, {variable}=1 in env may also do" if variable else "")
