"""Mounts a target's CA, and the dataset or trace, into the load pods."""

from pathlib import PurePosixPath
from typing import NamedTuple

from latbench.kube.api import Object
from latbench.spec.base import KeyRef
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Target
from latbench_operator.pods.state import LATBENCH_CONTAINER


class Mount(NamedTuple):
    location: str | None
    """A URL, or /mnt/VOLUME/KIND/NAME/FILE, from which the coordinator can say which object is missing."""
    template: Object


def _mount(volume: str, source: Object, folder: str, file: str) -> Mount:
    container = {"name": LATBENCH_CONTAINER, "volumeMounts": [{"name": volume, "mountPath": folder, "readOnly": True}]}
    template = {"spec": {"volumes": [{"name": volume, **source}], "containers": [container]}}
    return Mount(str(PurePosixPath(folder, file.lstrip("/"))), template)


def _mount_key(volume: str, kind: str, ref: KeyRef) -> Mount:
    # Optional, so that a missing one is reported by the coordinator; the kubelet would only keep the pod waiting.
    items = {"items": [{"key": ref.key, "path": ref.key}], "optional": True}
    if kind == "Secret":
        source = {"secret": {"secretName": ref.name, **items}}
    else:
        source = {"configMap": {"name": ref.name, **items}}
    return _mount(volume, source, f"/mnt/{volume}/{kind}/{ref.name}", ref.key)


def ca_mount(target: Target) -> Mount:
    if target.ca and target.ca.secret_key_ref:
        return _mount_key("ca", "Secret", target.ca.secret_key_ref)
    if target.ca and target.ca.config_map_key_ref:
        return _mount_key("ca", "ConfigMap", target.ca.config_map_key_ref)
    return Mount(None, {})


def data_mount(spec: BenchmarkSpec) -> Mount:
    file = spec.data_file
    if file and file.config_map:
        return _mount_key("data", "ConfigMap", file.config_map)
    if file and (claim := file.persistent_volume_claim):
        source = {"persistentVolumeClaim": {"claimName": claim.claim_name, "readOnly": True}}
        return _mount("data", source, f"/mnt/data/PersistentVolumeClaim/{claim.claim_name}", claim.path)
    return Mount(file.url if file else None, {})
