"""Merges pod templates, and builds a pod from them."""

from functools import reduce
from typing import Any

from latbench.kube.api import Object

# The key that identifies an item in each list that is merged item by item. Other lists are replaced whole.
_ITEM_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_ANNOTATIONS = {
    SAFE_TO_EVICT: "false",
    "karpenter.sh/do-not-disrupt": "true",
    # A server downloads its model, and the archiver uploads, as soon as it starts, and neither is started again.
    "proxy.istio.io/config": '{"holdApplicationUntilProxyStarts": true}',
    "config.linkerd.io/proxy-await": "enabled",
}


def _merge_items(items: list[Object], field: str) -> list[Object]:
    merged: dict[str, Object] = {}
    for item in items:
        key = str(item.get(_ITEM_KEYS[field]))
        if field in ("containers", "initContainers"):
            merged[key] = _merge(merged.get(key), item)
        else:
            # A variable's value and a volume's source each have one of several forms, which must not mix.
            merged[key] = item
    return list(merged.values())


def _merge(base: Any, override: Any, field: str = "") -> Any:
    if isinstance(override, dict):
        base = base if isinstance(base, dict) else {}
        merged = base | {key: _merge(base.get(key), value, key) for key, value in override.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(override, list):
        if field == "tolerations":
            return base + override
        if field in _ITEM_KEYS and all(isinstance(item, dict) for item in base + override):
            return _merge_items(base + override, field)
    return override


def overlay(*templates: Object | None) -> Object:
    """Later templates win: maps merge, named list items merge by name, tolerations add up, and null removes."""
    merged: Object = reduce(_merge, filter(None, templates), {})
    return merged


def make_pod(child: Object, deadline_s: float, *templates: Object | None) -> Object:
    """No template can change whose pod it is, make it restart, or let it outlive its deadline."""
    template = overlay({"metadata": {"annotations": _ANNOTATIONS}}, *templates)
    metadata = {key: template.get("metadata", {}).get(key) for key in ("labels", "annotations")}
    fixed = {"restartPolicy": "Never", "activeDeadlineSeconds": round(deadline_s)}
    return overlay({"metadata": metadata, "spec": template["spec"]}, child, {"spec": fixed})


def on_node(node: str, is_required: bool) -> Object:
    """The overlay that sends a pod to a node, or else makes it prefer that node."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    affinity: Object = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}
    if is_required:
        affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"spec": {"affinity": {"nodeAffinity": affinity}}}
