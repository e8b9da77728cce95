"""Nothing here enforces a policy. These tests read the objects, as the API server stores them, by the API's rules."""

from ipaddress import ip_address, ip_network
from itertools import permutations
from typing import NamedTuple

import pytest
import yaml

from latbench_operator.manifests import security
from latbench_operator.names import ChildNames
from support.control_plane import render

PORTS = {53, 443, 5557, 6443, 8000, 9090}
NAMESPACE = "kubernetes.io/metadata.name"
VALUES = {
    "defaultDenyNamespaces": ["default", "latbench"],
    "apiServerCidrs": ["192.0.2.1/32"],
    "targetSelector": {"matchLabels": {"app": "llm"}},
    "extraEgress": [{"to": [{"ipBlock": {"cidr": "198.51.100.0/24"}}], "ports": [{"port": 443}]}],
    "prometheus": {"namespaceSelector": {"matchLabels": {NAMESPACE: "monitoring"}}},
}


class Party(NamedTuple):
    namespace: str | None = None
    labels: dict = {}
    address: str = "10.0.0.1"


def selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def is_peer(peer, home, party):
    if "ipBlock" in peer:
        return ip_address(party.address) in ip_network(peer["ipBlock"]["cidr"])
    namespaces = peer.get("namespaceSelector", {"matchLabels": {NAMESPACE: home}})
    return selects(namespaces, {NAMESPACE: party.namespace}) and selects(peer.get("podSelector", {}), party.labels)


def open_ports(policies, pod, direction, peers, other):
    if pod.namespace not in VALUES["defaultDenyNamespaces"]:
        return PORTS
    return {
        9090 if port == "metrics" else port
        for policy in policies
        if policy["metadata"]["namespace"] == pod.namespace and direction in policy["spec"]["policyTypes"]
        if selects(policy["spec"]["podSelector"], pod.labels)
        for rule in policy["spec"].get(direction.lower(), [])
        if peers not in rule or any(is_peer(peer, pod.namespace, other) for peer in rule[peers])
        for port in [one["port"] for one in rule.get("ports", [])] or PORTS
    }


def a_run(uid):
    metadata = {"name": "run", "namespace": "default", "uid": uid}
    return ChildNames({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "spec": {"run": 1}}, "a")


@pytest.mark.parametrize("fence", [True, False])
def test_the_policies_for_a_default_deny_namespace_open_each_hop_of_a_run_and_no_other(plane, fence):
    family = a_run("1")
    bodies = render("latbench-operator", {"networkPolicy": VALUES | {"fence": fence}})
    [operator] = [body["spec"]["template"] for body in bodies if body["kind"] == "Deployment"]
    bodies += [security.network_policy(family, family.benchmark)] * fence
    wanted = [body | {"apiVersion": "networking.k8s.io/v1"} for body in bodies if body["kind"] == "NetworkPolicy"]
    stored = plane.kubectl("create", "--dry-run=server", "-o", "yaml", "-f", "-", text=yaml.safe_dump_all(wanted))
    policies = list(yaml.safe_load_all(stored))
    parties = {
        **{kind: Party("default", family.labels(kind)) for kind in ("coordinator", "worker", "server", "archiver")},
        "target": Party("default", {"app": "llm"}),
        "neighbour": Party("default", {"app": "other"}),
        "stranger": Party("elsewhere", family.labels("worker") | {"app": "llm", "k8s-app": "kube-dns"}),
        "operator": Party("latbench", operator["metadata"]["labels"]),
        "dns": Party("kube-system", {"k8s-app": "kube-dns"}),
        "prometheus": Party("monitoring"),
        "api": Party(address="192.0.2.1"),
        "extra": Party(address="198.51.100.1"),
        "internet": Party(address="203.0.113.1"),
    }

    def between(one, other):
        return open_ports(policies, one, "Egress", "to", other) & open_ports(policies, other, "Ingress", "from", one)

    hops = {
        (source, sink): ports
        for (source, one), (sink, other) in permutations(parties.items(), 2)
        if {one.namespace, other.namespace} & {"default", "latbench"} and (ports := between(one, other))
    }
    ours = ("coordinator", "worker", "server", "archiver", "operator")
    assert hops == {
        **{(pod, "dns"): {53} for pod in ours},
        **{(pod, "extra"): {443} for pod in ours},
        **{(pod, "api"): {443, 6443} for pod in ("coordinator", "operator")},
        **{(pod, server): PORTS for pod in ("coordinator", "worker") for server in ("server", "target")},
        ("worker", "coordinator"): {5557},
        ("operator", "prometheus"): PORTS,
        ("prometheus", "server"): PORTS,
        ("prometheus", "operator"): {9090},
    }
    assert bool(between(Party("default", a_run("2").labels("worker")), parties["coordinator"])) is not fence
