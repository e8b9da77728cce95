"""What a target's pods and nodes say about the thing that was measured."""

from collections.abc import Iterable
from datetime import datetime

from latbench.cluster.api import Object
from latbench.cluster.gpus import GPU_PRODUCT_LABELS
from latbench.masking import masked
from latbench.result.run import ColdStart, Setup
from latbench_operator.children import moment
from latbench_operator.pods import gpu_limits, main_container, main_status, true_since

_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.full", "amd.com/gpu.driver-version")
_MOST_ARGS = 128
_MOST_ARG_CHARACTERS = 4096


def _command_line(pod: Object) -> list[str] | None:
    container = main_container(pod)
    args = [*container.get("command", []), *container.get("args", [])]
    return masked([arg[:_MOST_ARG_CHARACTERS] for arg in args[:_MOST_ARGS]]) or None


def _distinct(values: Iterable[str | None]) -> str | None:
    """Replicas that differ, as in a rollout or a mixed pool, show as a list and not as one of them."""
    return ", ".join(sorted(set(filter(None, values)))) or None


def _node_label(nodes: list[Object], keys: Iterable[str]) -> str | None:
    labels = [node["metadata"].get("labels", {}) for node in nodes]
    return _distinct(next((own[key] for key in keys if key in own), None) for own in labels)


def _seconds(start: datetime | None, end: datetime | None) -> float | None:
    return max((end - start).total_seconds(), 0) if start and end else None


def _cold_start(pod: Object) -> ColdStart:
    """Kubernetes keeps these times to the second. Init containers, which often fetch the model, count as its load."""
    statuses = [*pod["status"].get("initContainerStatuses", []), main_status(pod)]
    states = [state for status in statuses for state in status.get("state", {}).values()]
    started = moment(min((state["startedAt"] for state in states if state.get("startedAt")), default=None))
    scheduled = true_since(pod, "PodScheduled")
    return ColdStart(
        scheduling_seconds=_seconds(moment(pod["metadata"]["creationTimestamp"]), scheduled),
        image_pull_seconds=_seconds(scheduled, started),
        model_load_seconds=_seconds(started, true_since(pod, "Ready")),
    )


def setup_of(pods: list[Object], nodes: list[Object], managed: bool) -> Setup:
    """Of the pods that are ready as the load begins."""
    if not pods:
        return Setup()
    memory = _node_label(nodes, ["nvidia.com/gpu.memory"]) or ""
    last = max(pods, key=lambda pod: str(true_since(pod, "Ready")))
    return Setup(
        args=_command_line(last),
        image=_distinct(main_container(pod)["image"] for pod in pods),
        image_digest=_distinct(main_status(pod).get("imageID", "").rpartition("@")[2] for pod in pods),
        replicas=len(pods),
        gpus_per_replica=sum(gpu_limits(main_container(last)).values()) or None,
        gpu_product=_node_label(nodes, GPU_PRODUCT_LABELS),
        gpu_memory_mib=int(memory) if memory.isdigit() else None,
        gpu_driver=_node_label(nodes, _DRIVER_LABELS),
        nodes=sorted({pod["spec"]["nodeName"] for pod in pods}),
        cold_start=_cold_start(last) if managed else None,
    )
