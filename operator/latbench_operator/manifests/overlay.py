"""Lays one pod template over another, and makes a pod of the outcome."""

from functools import reduce
from typing import Any

from latbench.kube.api import Object

# How the items of a list are told apart. Other lists are replaced whole.
_ITEM_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}
_ANNOTATIONS = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
    # A server downloads its model, and the archiver uploads, as soon as it starts, and neither is started again.
    "proxy.istio.io/config": '{"holdApplicationUntilProxyStarts": true}',
    "config.linkerd.io/proxy-await": "enabled",
}


def _merge(under: Any, over: Any, field: str = "") -> Any:
    if isinstance(over, dict):
        under = under if isinstance(under, dict) else {}
        merged = under | {key: _merge(under.get(key), value, key) for key, value in over.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(under, list) and isinstance(over, list):
        if field == "tolerations":
            return under + over
        if field in _ITEM_KEYS and all(isinstance(item, dict) for item in under + over):
            items: Object = {}
            for item in under + over:
                key = str(item.get(_ITEM_KEYS[field]))
                # A variable's value and a volume's source are each one of several forms, which must not mix.
                items[key] = _merge(items.get(key), item) if field.lower().endswith("containers") else item
            return list(items.values())
    return over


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
