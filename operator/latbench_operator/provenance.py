"""What a target's pods and nodes say about the thing that was measured."""

import re
from collections.abc import Iterable
from datetime import datetime

from latbench.cluster.api import Object
from latbench.cluster.gpus import GPU_PRODUCT_LABELS
from latbench.result.run import ColdStart, Setup
from latbench_operator.children import moment
from latbench_operator.pods import gpu_limits, main_container, main_status, true_since

_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.full", "amd.com/gpu.driver-version")
_SECRET_NAME = r"(?:api[-_]?key|[-_]key|token|secret|password)"
# A flag may take several values, as --api-key does. A name and its value may also sit in a script, JSON or a log line.
_SECRETS = (
    re.compile(rf"(?<![\w-])--[\w-]*?{_SECRET_NAME}((?:[\s\0]+(?!--)[^\s\0]+)+)", re.IGNORECASE),
    re.compile(rf"""{_SECRET_NAME}["']?(?:=|: ?)(\[[^\]\0]*\]|[^\s\0,}}]+)""", re.IGNORECASE),
    re.compile(r"://[^/\s\0:@]*:([^/\s\0@]+)@"),
)
_MOST_ARGS = 128
_MOST_ARG_CHARACTERS = 4096


def _mask(text: str) -> str:
    def hide(match: re.Match[str]) -> str:
        start, end = (at - match.start() for at in match.span(1))
        return match[0][:start] + re.sub(r"[^\s\0]+", "***", match[1]) + match[0][end:]

    for pattern in _SECRETS:
        text = pattern.sub(hide, text)
    return text


def _command_line(pod: Object) -> str:
    container = main_container(pod)
    args = [*container.get("command", []), *container.get("args", [])]
    return "\0".join(arg[:_MOST_ARG_CHARACTERS] for arg in args[:_MOST_ARGS])


def without_secrets(log: str, pod: Object) -> str:
    """Masks what looks like a key, and wherever it stands any key from the pod's command line."""
    line = _command_line(pod)
    keys = [key for pattern in _SECRETS for found in pattern.findall(line) for key in re.findall(r"[^\s\0]{6,}", found)]
    for key in keys:
        log = log.replace(key, "***")
    return "\n".join(map(_mask, log.splitlines()))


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
        args=_mask(line).split("\0") if (line := _command_line(last)) else None,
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
