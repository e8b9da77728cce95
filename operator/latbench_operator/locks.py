"""The queue for resources that only one target may use at a time: a shared server, or the namespace's free GPUs.

A lock is a ConfigMap with the component label `ticket`. Its first resourceVersion is its position in the queue.
A target's control channel, whose label is `link`, names the same resources, so they stay held if the lock is deleted.
"""

from latbench.kube.api import Object
from latbench.spec.benchmark import GROUP
from latbench_operator.names import BENCHMARK, COMPONENT, TARGET, ChildNames, annotation, label, name_of, owning_target

SELECTOR = f"{COMPONENT} in (ticket, link)"
GPUS = "*gpus"
_RESOURCES = f"{GROUP}/for"
_POSITION = f"{GROUP}/place"


def with_resources(config_map: Object, resources: set[str]) -> Object:
    annotations = {_RESOURCES: " ".join(sorted(resources))}
    return config_map | {"metadata": config_map["metadata"] | {"annotations": annotations}}


def new_lock(child_names: ChildNames, resources: set[str]) -> Object:
    return with_resources(child_names.child("ConfigMap", "ticket"), resources)


def has_position(lock: Object) -> bool:
    return annotation(lock, _POSITION).isdecimal()


def position_patch(lock: Object) -> Object:
    """The patch that records a lock's position. Without it, any later write would move the lock to the back."""
    version = lock["metadata"]["resourceVersion"]
    return {"metadata": {"name": name_of(lock), "resourceVersion": version, "annotations": {_POSITION: version}}}


def _position(lock: Object) -> int:
    return int(annotation(lock, _POSITION) if has_position(lock) else lock["metadata"]["resourceVersion"])


def _resources(lock: Object) -> set[str]:
    return set(annotation(lock, _RESOURCES).split())


def is_channel(config_map: Object) -> bool:
    return label(config_map, COMPONENT) == "link"


def holder(child: Object) -> str:
    """BENCHMARK/TARGET, for a message."""
    return f"{label(child, BENCHMARK)}/{label(child, TARGET)}"


def ahead_of(own: Object, locks_and_channels: list[Object]) -> list[Object]:
    """Those that name any of the same resources, and are earlier or belong to a started target. Locks come first."""
    started = {owning_target(channel) for channel in filter(is_channel, locks_and_channels)}
    ahead = []
    for other in locks_and_channels:
        competes = owning_target(other) != owning_target(own) and _resources(other) & _resources(own)
        if competes and (owning_target(other) in started or _position(other) < _position(own)):
            ahead.append(other)
    return sorted(ahead, key=lambda other: (is_channel(other), _position(other)))
