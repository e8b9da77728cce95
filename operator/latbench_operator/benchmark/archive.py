"""Archives a stored result through one pod. The benchmark finishes once that has worked or failed."""

from dataclasses import replace
from datetime import datetime

from latbench.archive import UPLOAD_S
from latbench.kube.api import Api, Object
from latbench.kube.records import NOT_ARCHIVED
from latbench.kube.status import ArchiveStatus, BenchmarkStatus
from latbench.kube.storage import RESULT_KEY, read_result
from latbench.spec.archive import Archive
from latbench.spec.benchmark import BenchmarkSpec
from latbench_operator.benchmark.status import ended, under_way, with_figures
from latbench_operator.events import conditions, emit_event
from latbench_operator.manifests.archive_access import access, location
from latbench_operator.manifests.load_pods import own_pod
from latbench_operator.manifests.mounts import CONTAINER
from latbench_operator.names import ChildNames
from latbench_operator.pods import diagnosis
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.pods.state import termination
from latbench_operator.settings import Settings

_TIMEOUT_S = UPLOAD_S + 300
_POLL_S = 2


def _doing(benchmark: Object, status: BenchmarkStatus, message: str, now: datetime) -> BenchmarkStatus:
    return under_way(benchmark, status, now, f"archiving the result{message and ': '}{message}")


def start_archiving(benchmark: Object, archive: Archive, status: BenchmarkStatus, now: datetime) -> BenchmarkStatus:
    begun = ArchiveStatus(location=location(benchmark, archive), since=now)
    return _doing(benchmark, status.model_copy(update={"archive": begun}), "", now)


def _pod(child_names: ChildNames, spec: BenchmarkSpec, settings: Settings, config_maps: list[str]) -> Object:
    """The result is mounted, so the pod needs no token."""
    assert spec.archive
    parts = [
        {"configMap": {"name": name, "items": [{"key": RESULT_KEY, "path": str(index)}]}}
        for index, name in enumerate(config_maps)
    ]
    container = {
        "name": CONTAINER,
        "args": ["archiver", *(f"/mnt/result/{index}" for index in range(len(parts)))],
        "volumeMounts": [{"name": "result", "mountPath": "/mnt/result"}],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
    }
    volume = {"name": "result", "projected": {"sources": parts}}
    own = {"spec": {"automountServiceAccountToken": False, "containers": [container], "volumes": [volume]}}
    way_in = access(child_names.benchmark, spec.archive, CONTAINER)
    return own_pod(child_names.child("Pod", "archiver"), "archiver", spec, settings, _TIMEOUT_S, own, way_in)


def _upload_wait(api: Api, wanted: Object, pods: list[Object], settings: Settings) -> Wait | None:
    """None once the files are in the archive. An upload is safe to repeat, so a deleted pod is made again."""
    if not pods:
        return diagnosis.create(api, wanted) or Wait("Scheduling", "its pod is starting", _TIMEOUT_S)
    if termination(pods[0]).get("exitCode") == 0:
        return None
    wait = diagnosis.most_severe(pods, settings.scheduling_timeout.seconds, _TIMEOUT_S)
    if wait.reason in ("ArchiverLost", "ArchiverEvicted"):
        api.delete(pods[0])
        return replace(wait, timeout_s=_TIMEOUT_S)
    if wait.reason == "ArchiverCrashed":
        return Wait("UploadFailed", wait.log[-1] if wait.log else wait.message, 0)
    return wait


def go_on_archiving(
    api: Api, settings: Settings, benchmark: Object, spec: BenchmarkSpec, pods: list[Object], now: datetime
) -> tuple[BenchmarkStatus, float]:
    child_names, status = ChildNames(benchmark), BenchmarkStatus.model_validate(benchmark["status"])
    assert status.archive and status.result_config_maps
    wanted = _pod(child_names, spec, settings, status.result_config_maps)
    wait = _upload_wait(api, wanted, child_names.own(pods, "archiver"), settings)
    if wait and (now - status.archive.since).total_seconds() < (wait.timeout_s or 0):
        return _doing(benchmark, status, wait.message, now), _POLL_S
    result = read_result(api, benchmark)
    assert result
    lost = [one.message for target in result.targets for one in target.problems if one.kind == NOT_ARCHIVED]
    if wait:
        reason, message = wait.reason, f"failed, and the result is still in the cluster: {wait.message}"
    elif lost:
        reason, message = NOT_ARCHIVED, f"the result is in {status.archive.location}, but {lost[0]}"
    else:
        reason, message = "Archived", f"written to {status.archive.location}"
    archived = reason == "Archived"
    emit_event(api, benchmark, "Archived" if archived else "ArchiveFailed", message, now, warning=not archived)
    status = ended(benchmark, status, result.verdict, now)
    status.conditions += conditions(benchmark, {"Archived": archived}, reason, message, now)
    return with_figures(status, result), 0
