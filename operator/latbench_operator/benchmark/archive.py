"""Archives a stored result through one pod. The benchmark finishes once that has worked or failed."""

from dataclasses import replace
from datetime import datetime, timedelta

from latbench.kube.api import Api, Object
from latbench.kube.status import ArchiveStatus, BenchmarkStatus
from latbench.kube.storage import read_result
from latbench.reasons import ProblemKind
from latbench.spec.archive import Archive
from latbench.spec.benchmark import BenchmarkSpec
from latbench_operator.benchmark.children import create_child
from latbench_operator.benchmark.status import finished_status, unfinished_status, with_figures
from latbench_operator.events import conditions, emit_event
from latbench_operator.manifests.archive_access import archive_location
from latbench_operator.manifests.load_pods import MAX_ARCHIVING_S, archiver
from latbench_operator.names import ChildNames, created_at, parse_time
from latbench_operator.pods.diagnosis import most_severe
from latbench_operator.pods.state import termination
from latbench_operator.settings import Settings
from latbench_operator.waits import EventReason, Failure, Reason, Wait

_POLL_S = 2
_MAX_OVERDUE = timedelta(seconds=30)


def start_archiving(benchmark: Object, archive: Archive, status: BenchmarkStatus, now: datetime) -> BenchmarkStatus:
    archive_status = ArchiveStatus(location=archive_location(benchmark, archive), since=now)
    return unfinished_status(
        benchmark, status.model_copy(update={"archive": archive_status}), now, "archiving the result"
    )


def _advance_upload(
    api: Api, wanted: Object, pods: list[Object], settings: Settings, since: datetime, now: datetime
) -> Wait | Failure | None:
    """None once the files are in the archive. An upload is safe to repeat, so a lost pod is created again."""
    if not pods:
        return create_child(api, wanted) or Wait(Reason.SCHEDULING, "its pod is starting", MAX_ARCHIVING_S)
    if termination(pods[0]).get("exitCode") == 0:
        return None
    obstacle = most_severe(pods, settings.scheduling_timeout.seconds, MAX_ARCHIVING_S)
    if isinstance(obstacle, Wait):
        # A pod that replaces a lost one gets as long as the first, as it may need a new node.
        return replace(obstacle, custom_timeout_s=obstacle.timeout_s + (created_at(pods[0]) - since).total_seconds())
    if obstacle.reason in (Reason.ARCHIVER_LOST, Reason.ARCHIVER_EVICTED):
        # On a node that is lost, it would keep its name from its successor for good.
        gone_by = parse_time(pods[0]["metadata"].get("deletionTimestamp")) or now
        api.delete(pods[0], force=now - gone_by > _MAX_OVERDUE)
        return obstacle.after(MAX_ARCHIVING_S)
    if obstacle.reason == Reason.UPLOAD_FAILED and obstacle.log:
        return Failure(obstacle.reason, obstacle.log[-1])  # The archiver's last line says what went wrong.
    return obstacle


def continue_archiving(
    api: Api, settings: Settings, benchmark: Object, spec: BenchmarkSpec, pods: list[Object], now: datetime
) -> tuple[BenchmarkStatus, float]:
    """Returns the status, and the seconds until the next pass."""
    child_names, status = ChildNames(benchmark), BenchmarkStatus.model_validate(benchmark["status"])
    assert status.archive and status.result_config_maps
    wanted = archiver(child_names, spec, settings, status.result_config_maps)
    obstacle = _advance_upload(api, wanted, child_names.own(pods, "archiver"), settings, status.archive.since, now)
    if isinstance(obstacle, Wait) and (now - status.archive.since).total_seconds() < obstacle.timeout_s:
        return unfinished_status(benchmark, status, now, f"archiving the result: {obstacle.message}"), _POLL_S

    result = read_result(api, benchmark)
    assert result
    problems = [problem for target in result.targets for problem in target.problems]
    lost_records = [problem for problem in problems if problem.kind == ProblemKind.RECORDS_NOT_ARCHIVED]
    reason: str
    if obstacle:
        reason, message = obstacle.reason, f"failed, and the result is still in the cluster: {obstacle.message}"
    elif lost_records:
        reason = ProblemKind.RECORDS_NOT_ARCHIVED
        message = f"the result is in {status.archive.location}, but {lost_records[0].message}"
    else:
        reason, message = EventReason.ARCHIVED, f"written to {status.archive.location}"
    is_archived = reason == EventReason.ARCHIVED
    event_reason = EventReason.ARCHIVED if is_archived else EventReason.ARCHIVE_FAILED
    emit_event(api, benchmark, event_reason, message, now, warning=not is_archived)
    status = finished_status(benchmark, status, result.verdict, now)
    status.conditions += conditions(benchmark, {"Archived": is_archived}, reason, message, now)
    return with_figures(status, result), 0
