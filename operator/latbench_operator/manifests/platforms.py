"""Changes a pod that a platform's admission has refused for a setting which that platform makes needless."""

from latbench.kube.api import Object
from latbench_operator.manifests.archive_access import IMAGE_GROUP_ID
from latbench_operator.manifests.load_pods import OFF_GPU_NODES
from latbench_operator.manifests.overlay import SAFE_TO_EVICT, overlay

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_OPENSHIFT_REGISTRIES = ("image-registry.openshift-image-registry.", "default-route-openshift-image-registry.")


def _needless_settings(pod: Object, refusal: str) -> Object | None:
    """A template that removes them. What a user's podTemplate has set is never removed."""
    spec = pod["spec"]
    if "autogke-" in refusal:
        # Autopilot admits few keys in an affinity, and keeps pods without GPUs off GPU nodes itself.
        if spec.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED) == OFF_GPU_NODES:
            return {"spec": {"affinity": {"nodeAffinity": {_REQUIRED: None}}}}
        if "safe-to-evict" in refusal and SAFE_TO_EVICT in pod["metadata"].get("annotations", {}):
            return {"metadata": {"annotations": {SAFE_TO_EVICT: None}}}
    # OpenShift gives the pod a group from the namespace's own range.
    if "fsGroup" in refusal and spec.get("securityContext", {}).get("fsGroup") == IMAGE_GROUP_ID:
        return {"spec": {"securityContext": {"fsGroup": None}}}
    return None


def adapted(body: Object, refusal: str) -> Object | None:
    """The object to try in place of one that was refused with this message, if there is one."""
    removal = _needless_settings(body, refusal) if body["kind"] == "Pod" else None
    return overlay(body, removal) if removal else None


def needs_account_pull_secret(body: Object) -> bool:
    """Whether it is a pod that pulls from OpenShift's own registry, with its ServiceAccount's secret."""
    if body["kind"] != "Pod" or body["spec"].get("imagePullSecrets"):
        return False
    images = [str(container.get("image")) for container in body["spec"]["containers"]]
    return any(image.startswith(_OPENSHIFT_REGISTRIES) for image in images)
