"""Builds a result's `setup`, which says what was measured, from the target's pods and their nodes."""

import math
from collections.abc import Iterable
from datetime import datetime
from textwrap import TextWrapper

from latbench.kube.api import Object
from latbench.kube.gpus import GPU_PRODUCT_LABELS, INSTANCE_TYPE_LABEL
from latbench.redaction import masked
from latbench.result.base import MAX_TEXT, clip
from latbench.result.run import ColdStart, Setup
from latbench.result.server import Role
from latbench.spec.managed import ManagedServer
from latbench.spec.target import Roles
from latbench_operator.names import created_at, parse_time
from latbench_operator.pods.parallel_sizes import gpus_per_model_copy, sizes_of
from latbench_operator.pods.roles import group_of, has_api, role_of
from latbench_operator.pods.shell import effective_words
from latbench_operator.pods.state import gpu_count, main_container, main_status, true_since
from latbench_operator.pods.variables import command_words, expand, masked_values, shown_environment

_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.full", "amd.com/gpu.driver-version")
_MAX_ARGS = 128
_MAX_ENTRIES = 128
_MAX_NAME_CHARACTERS = 128
_MAX_VALUE_CHARACTERS = 256


def _command_line(container: Object) -> list[str] | None:
    values = masked_values(container)
    words = masked(effective_words([expand(word, values) for word in command_words(container)]))
    # A result cuts each text short, and a script's flags are at its end.
    wrapper = TextWrapper(MAX_TEXT, break_long_words=False, break_on_hyphens=False)
    parts: list[str] = []
    for word in words:
        parts += wrapper.wrap(word) if len(word) > MAX_TEXT else [word]
    return parts[:_MAX_ARGS] or None


def _resources(container: Object) -> dict[str, str]:
    resources = container.get("resources", {})
    return {
        f"{bound}.{name}": str(quantity)
        for bound in ("requests", "limits")
        for name, quantity in resources.get(bound, {}).items()
    }


def _in_common(of_each_pod: list[dict[str, str]]) -> dict[str, str]:
    """The entries that all pods have alike, cut to what a ConfigMap can hold."""
    common = [entry for entry in sorted(of_each_pod[0].items()) if all(entry in own.items() for own in of_each_pod)]
    return {
        clip(name, _MAX_NAME_CHARACTERS): clip(value, _MAX_VALUE_CHARACTERS) for name, value in common[:_MAX_ENTRIES]
    }


def _gpus_of(group: list[Object], gpu_resource: str | None) -> int | None:
    """None for pods with no known GPU, and for those whose model also runs on the GPUs of other pods."""
    containers = [container for pod in group for container in pod["spec"]["containers"]]
    gpus = sum(gpu_count(container, gpu_resource) for container in containers)
    return gpus if gpus >= max(gpus_per_model_copy(sizes_of(main_container(pod))) for pod in group) else None


def _gpus_per_replica(pods: list[Object], replicas: int, gpu_resource: str | None) -> int | None:
    """The cost multiplies this by the replicas. Where they differ it is their mean, if that is a whole number."""
    groups = {group_of(pod) for pod in pods if has_api(pod)}
    counts = [_gpus_of([pod for pod in pods if group_of(pod) == group], gpu_resource) for group in groups]
    if None in counts:
        return None
    mean, remainder = divmod(sum(filter(None, counts)), replicas)
    return None if remainder else mean


def _replicas(pods: list[Object], roles: Roles | None) -> tuple[int, dict[Role, int] | None]:
    """The number of replicas, and with split serving the pods of each role in one.

    A replica is then the smallest set of pods with the measured ratio of prefill to decode, since fewer cannot serve.
    """
    prefill = sum(role_of(pod, roles) == "Prefill" for pod in pods)
    decode = len(pods) - prefill
    if not (prefill and decode):
        return len(pods), None
    replicas = math.gcd(prefill, decode)
    return replicas, {"Prefill": prefill // replicas, "Decode": decode // replicas}


def _distinct(values: Iterable[str | None]) -> str | None:
    """Replicas that differ, as in a rollout or a mixed pool, show as a list and not as one of them."""
    return ", ".join(sorted(set(filter(None, values)))) or None


def _node_label(nodes: list[Object], keys: Iterable[str]) -> str | None:
    labels = [node["metadata"].get("labels", {}) for node in nodes]
    return _distinct(next((own[key] for key in keys if key in own), None) for own in labels)


def _fewest_cpus(nodes: list[Object]) -> int | None:
    counts = [str(node.get("status", {}).get("capacity", {}).get("cpu")) for node in nodes]
    return min((int(count) for count in counts if count.isdecimal()), default=None)


def _seconds(start: datetime | None, end: datetime | None) -> float | None:
    return max((end - start).total_seconds(), 0) if start and end else None


def _cold_start(pod: Object) -> ColdStart:
    """Kubernetes keeps these times to the second. Init containers, which often fetch the model, count as its load."""
    statuses = [*pod["status"].get("initContainerStatuses", []), main_status(pod)]
    states = [state for status in statuses for state in status.get("state", {}).values()]
    started = parse_time(min((state["startedAt"] for state in states if state.get("startedAt")), default=None))
    scheduled = true_since(pod, "PodScheduled")
    return ColdStart(
        scheduling_seconds=_seconds(created_at(pod), scheduled),
        image_pull_seconds=_seconds(scheduled, started),
        model_load_seconds=_seconds(started, true_since(pod, "Ready")),
    )


def setup_of(
    ready: list[Object], nodes: list[Object], managed: ManagedServer | None, roles: Roles | None = None
) -> Setup:
    """`ready` holds the pods that are ready as the load begins. A group's workers count only for GPUs and nodes."""
    pods = list(filter(has_api, ready))
    if not pods:
        return Setup()
    replicas, pods_per_replica = _replicas(pods, roles)
    memory = _node_label(nodes, ["nvidia.com/gpu.memory"]) or ""
    # With split serving, the flags shown are always a decode pod's, so that two runs can be compared.
    last_ready = max(pods, key=lambda pod: (role_of(pod, roles) != "Prefill", str(true_since(pod, "Ready"))))
    return Setup(
        args=_command_line(main_container(last_ready)),
        env=_in_common([shown_environment(main_container(pod)) for pod in pods]),
        resources=_in_common([_resources(main_container(pod)) for pod in pods]),
        image=_distinct(main_container(pod)["image"] for pod in pods),
        image_digest=_distinct(main_status(pod).get("imageID", "").rpartition("@")[2] for pod in pods),
        replicas=replicas,
        pods_per_replica=pods_per_replica,
        gpus_per_replica=_gpus_per_replica(ready, replicas, managed.gpu_resource if managed else None),
        gpu_product=_node_label(nodes, GPU_PRODUCT_LABELS),
        gpu_memory_mib=int(memory) if memory.isdigit() else None,
        gpu_driver=_node_label(nodes, _DRIVER_LABELS),
        nodes=sorted({pod["spec"]["nodeName"] for pod in ready}),
        instance_type=_node_label(nodes, [INSTANCE_TYPE_LABEL]),
        node_cpus=_fewest_cpus(nodes),
        cold_start=_cold_start(last_ready) if managed else None,
    )
