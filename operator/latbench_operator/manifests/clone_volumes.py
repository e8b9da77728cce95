"""What a copy of a workload mounts in place of a claim that only one node can attach.

With the original's claim, the copy would take a GPU on another node, and then wait there for a volume that never comes.
"""

from pathlib import PurePosixPath

from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.spec.managed import ManagedServer
from latbench_operator.manifests.overlay import on_node, overlay
from latbench_operator.pods.original import Original, claim_of, claims_of, kserve_claim
from latbench_operator.pods.state import main_container
from latbench_operator.pods.variables import command_words, is_switched_on, literal_values

_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "VLLM_CACHE_ROOT")
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def is_offline(container: Object) -> bool:
    return any(is_switched_on(container, name) for name in _OFFLINE_VARIABLES)


def makes_and_deletes_volumes(storage_class: Object) -> bool:
    is_dynamic = storage_class.get("provisioner") != "kubernetes.io/no-provisioner"
    return is_dynamic and storage_class.get("reclaimPolicy") == "Delete"


def is_download_cache(template: Object, volume: Object) -> bool:
    """Whether the server fills the volume by itself, so that an empty one will do."""
    container = main_container(template)
    values, command = literal_values(container), " ".join(command_words(container))
    if is_offline(container):
        return False
    caches = [PurePosixPath(values[name]) for name in _CACHE_VARIABLES if name in values]
    mounts = [mount for mount in container.get("volumeMounts", []) if mount["name"] == volume["name"]]

    def is_cache(mount: Object) -> bool:
        path = PurePosixPath(mount["mountPath"])
        is_named = ".cache" in path.parts or any(cache.is_relative_to(path) for cache in caches)
        return is_named and not mount.get("readOnly") and str(path) not in command

    return bool(mounts) and all(map(is_cache, mounts))


def _own_volume(original: Original, claim_name: str, with_content: bool) -> Object | None:
    """A volume like the claim, which is deleted with the pod. None unless its class makes and removes such volumes."""
    claim = original.claims[claim_name]
    storage_class = original.storage_classes.get(claim["spec"].get("storageClassName", ""), {})
    if not makes_and_deletes_volumes(storage_class):
        return None
    # Only CSI drivers copy a volume, and their names have no slash. Other provisioners would make an empty one.
    if with_content and "/" in storage_class.get("provisioner", ""):
        return None
    spec = {key: claim["spec"][key] for key in ("accessModes", "storageClassName", "volumeMode")}
    size = claim.get("status", {}).get("capacity") or claim["spec"]["resources"]["requests"]
    spec["resources"] = {"requests": size}
    if with_content:
        spec["dataSource"] = {"kind": "PersistentVolumeClaim", "name": claim_name}
    return {"ephemeral": {"volumeClaimTemplate": {"spec": spec}}}


def _beside_original(server: ManagedServer, original: Original, claim_name: str) -> Object:
    """Pods on one node can share a ReadWriteOnce claim. So the copy runs there, or waits without a GPU."""
    nodes = [pod["spec"]["nodeName"] for pod in original.pods if claim_name in claims_of(pod)]
    if not nodes:
        return {}
    labels = original.nodes.get(nodes[0], {}).get("metadata", {}).get("labels")
    is_sent_elsewhere = labels is not None and not (server.node_selector or {}).items() <= labels.items()
    if is_sent_elsewhere or "ReadWriteOncePod" in original.claims[claim_name]["spec"]["accessModes"]:
        raise BadInput(
            f"{original.workload} holds the claim {claim_name} on node {nodes[0]}, and the copy can neither share nor"
            f" copy it; use a ReadWriteMany claim, or replace the volume in {server.launch.name}.podTemplate"
        )
    return on_node(nodes[0], is_required=True)


def volume_changes(server: ManagedServer, original: Original, template: Object) -> Object:
    """A partial template. Raises BadInput if the copy cannot get a volume's content."""

    def is_exclusive(claim_name: str) -> bool:
        claim = original.claims.get(claim_name)
        return claim is not None and not _SHARED_MODES & set(claim["spec"]["accessModes"])

    users_volumes = ((server.pod_template or {}).get("spec") or {}).get("volumes") or []
    replaced = {volume.get("name") for volume in users_volumes if isinstance(volume, dict)}
    changes = []
    for volume in template["spec"].get("volumes", []):
        claim_name = claim_of(volume)
        if not claim_name or volume["name"] in replaced or not is_exclusive(claim_name):
            continue
        is_cache = is_download_cache(template, volume)
        source = _own_volume(original, claim_name, with_content=not is_cache)
        if source or is_cache:
            changes.append({"spec": {"volumes": [{"name": volume["name"], **(source or {"emptyDir": {}})}]}})
        else:
            changes.append(_beside_original(server, original, claim_name))
    claim_name = kserve_claim(overlay(template, server.pod_template))
    if claim_name and is_exclusive(claim_name):
        changes.append(_beside_original(server, original, claim_name))
    return overlay(*changes)
