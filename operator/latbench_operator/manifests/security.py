"""What a coordinator may do, and who may reach it."""

from latbench.kube.api import Object
from latbench.kube.channel import COORDINATOR_PORT
from latbench.spec.benchmark import GROUP
from latbench_operator.names import Family, name_of


def rights(family: Family, account: str, config_maps: list[str], owner: Object) -> list[Object]:
    """A podTemplate may name another account than the one made here, as for a cloud identity that reads the dataset."""
    benchmark = [name_of(family.benchmark)]
    rules = [
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": config_maps, "verbs": ["get", "patch"]},
        {"apiGroups": [GROUP], "resources": ["latencybenchmarks"], "resourceNames": benchmark, "verbs": ["get"]},
    ]
    binding = {
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": family.namespace}],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": family.name("coordinator")},
    }
    contents: dict[str, Object] = {"ServiceAccount": {}, "Role": {"rules": rules}, "RoleBinding": binding}
    return [family.child(kind, "coordinator", owner=owner) | content for kind, content in contents.items()]


def fence(family: Family, owner: Object) -> Object:
    """Locust's port has no authentication."""
    workers = {"podSelector": {"matchLabels": family.labels("worker")}}
    spec = {
        "podSelector": {"matchLabels": family.labels("coordinator")},
        "ingress": [{"from": [workers], "ports": [{"port": COORDINATOR_PORT}]}],
    }
    return family.child("NetworkPolicy", "coordinator", owner=owner) | {"spec": spec}
