"""What a pod needs in order to write to a run's archive. The operator itself never touches the store or its Secret."""

from datetime import datetime
from posixpath import normpath

from latbench.archive import FOLDER_VARIABLE, SECRET_VARIABLE, run_folder
from latbench.kube.api import Object
from latbench.spec.archive import Archive
from latbench.spec.benchmark import GROUP
from latbench_operator.names import digest, name_of, run_id

_MOUNT = "/mnt/archive"
_IMAGE_GROUP = 10001


def _folder(benchmark: Object, archive: Archive, mount: str) -> str:
    claimed = archive.persistent_volume_claim
    root = normpath(f"{mount}/{claimed.path}") if claimed else str(archive.url)
    started_at = datetime.fromisoformat(benchmark["status"]["startedAt"])
    return run_folder(root, name_of(benchmark), started_at, run_id(benchmark))


def location(benchmark: Object, archive: Archive) -> str:
    """For people: a URL, or CLAIM:/FOLDER."""
    claimed = archive.persistent_volume_claim
    return _folder(benchmark, archive, f"{claimed.claim_name}:" if claimed else "")


def access(benchmark: Object, archive: Archive, container: str, volume: str = "archive") -> Object:
    """A pod template."""
    variables = {FOLDER_VARIABLE: _folder(benchmark, archive, _MOUNT)}
    labels: dict[str, str] = {}
    spec: Object = {}
    mounts = []
    if claimed := archive.persistent_volume_claim:
        # Most claims attach to one node at a time, so all pods that write to one go to the same node.
        labels = {f"{GROUP}/claim": digest(claimed.claim_name)}
        together = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
        spec = {
            "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [together]}},
            "securityContext": {"fsGroup": _IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"},
            "volumes": [{"name": volume, "persistentVolumeClaim": {"claimName": claimed.claim_name}}],
        }
        mounts = [{"name": volume, "mountPath": _MOUNT}]
    elif secret := archive.secret_ref:
        # Optional, so that a missing one fails the upload and not the measurement.
        spec = {"volumes": [{"name": volume, "secret": {"secretName": secret.name, "optional": True}}]}
        variables[SECRET_VARIABLE] = f"{_MOUNT}/{secret.name}"
        mounts = [{"name": volume, "mountPath": variables[SECRET_VARIABLE]}]
    env = [{"name": name, "value": value} for name, value in variables.items()]
    containers = [{"name": container, "env": env, "volumeMounts": mounts}]
    return {"metadata": {"labels": labels}, "spec": spec | {"containers": containers}}
