"""A coordinator's permissions, and the NetworkPolicy that lets only its workers reach it."""

from latbench.kube.api import Object
from latbench.kube.channel import COORDINATOR_PORT
from latbench.spec.benchmark import GROUP
from latbench_operator.names import ChildNames, name_of


def rbac(child_names: ChildNames, account: str, config_maps: list[str], owner: Object) -> list[Object]:
    """`account` gets the Role. A podTemplate may have named its own, as for a cloud identity that reads the dataset."""
    benchmark = [name_of(child_names.benchmark)]
    rules = [
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": config_maps, "verbs": ["get", "patch"]},
        {"apiGroups": [GROUP], "resources": ["latencybenchmarks"], "resourceNames": benchmark, "verbs": ["get"]},
    ]
    binding = {
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": child_names.namespace}],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": child_names.name("coordinator")},
    }
    contents: dict[str, Object] = {"ServiceAccount": {}, "Role": {"rules": rules}, "RoleBinding": binding}
    return [child_names.child(kind, "coordinator", owner=owner) | content for kind, content in contents.items()]


def network_policy(child_names: ChildNames, owner: Object) -> Object:
    """Locust's port has no authentication."""
    workers = {"podSelector": {"matchLabels": child_names.labels("worker")}}
    spec = {
        "podSelector": {"matchLabels": child_names.labels("coordinator")},
        "ingress": [{"from": [workers], "ports": [{"port": COORDINATOR_PORT}]}],
    }
    return child_names.child("NetworkPolicy", "coordinator", owner=owner) | {"spec": spec}
