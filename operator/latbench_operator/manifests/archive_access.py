"""What a pod needs in order to write to a run's archive. The operator itself never touches the store or its Secret."""

from datetime import datetime
from posixpath import normpath

from latbench.archive import FOLDER_VARIABLE, SECRET_VARIABLE, run_folder
from latbench.kube.api import Object
from latbench.spec.archive import Archive
from latbench.spec.benchmark import GROUP
from latbench_operator.names import digest, name_of, run_id
from latbench_operator.pods.state import LATBENCH_CONTAINER

_MOUNT = "/mnt/archive"
IMAGE_GROUP_ID = 10001
CLAIM = f"{GROUP}/claim"
"""This label draws the pods that write to one claim to one node."""


def _folder(benchmark: Object, archive: Archive, mount: str) -> str:
    claim = archive.persistent_volume_claim
    root = normpath(f"{mount}/{claim.path}") if claim else str(archive.url)
    started_at = datetime.fromisoformat(benchmark["status"]["startedAt"])
    return run_folder(root, name_of(benchmark), started_at, run_id(benchmark))


def archive_location(benchmark: Object, archive: Archive) -> str:
    """The run's folder as users are shown it: a URL, or CLAIM:/FOLDER."""
    claim = archive.persistent_volume_claim
    return _folder(benchmark, archive, f"{claim.claim_name}:" if claim else "")


def archive_template(benchmark: Object, archive: Archive, volume: str = "archive") -> Object:
    """The pod template that gives a container its archive folder, and the claim or Secret to reach it."""
    variables = {FOLDER_VARIABLE: _folder(benchmark, archive, _MOUNT)}
    labels: dict[str, str] = {}
    spec: Object = {}
    mounts = []
    if claim := archive.persistent_volume_claim:
        # Most claims attach to one node at a time, so all pods that write to one go to the same node.
        labels = {CLAIM: digest(claim.claim_name)}
        same_node = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
        spec = {
            "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [same_node]}},
            "securityContext": {"fsGroup": IMAGE_GROUP_ID, "fsGroupChangePolicy": "OnRootMismatch"},
            "volumes": [{"name": volume, "persistentVolumeClaim": {"claimName": claim.claim_name}}],
        }
        mounts = [{"name": volume, "mountPath": _MOUNT}]
    elif secret := archive.secret_ref:
        # Optional, so that a missing one fails the upload and not the measurement.
        spec = {"volumes": [{"name": volume, "secret": {"secretName": secret.name, "optional": True}}]}
        variables[SECRET_VARIABLE] = f"{_MOUNT}/{secret.name}"
        mounts = [{"name": volume, "mountPath": variables[SECRET_VARIABLE]}]
    env = [{"name": name, "value": value} for name, value in variables.items()]
    containers = [{"name": LATBENCH_CONTAINER, "env": env, "volumeMounts": mounts}]
    return {"metadata": {"labels": labels}, "spec": spec | {"containers": containers}}
