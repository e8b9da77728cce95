"""Follows a benchmark in a cluster to its end, and shows how it ended."""

import shlex
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic, sleep, time

from typer import Exit, echo

from latbench.cli.cluster import Cluster
from latbench.cli.display import show_result, show_verdict
from latbench.cli.output import exit_code, prepare_folder, write_files
from latbench.cli.progress import ProgressDisplay, ProgressLine, describe_progress
from latbench.cli.source import last_finished_run, run_of
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.history import run_request
from latbench.kube.status import BenchmarkStatus, TargetStatus, status_of
from latbench.kube.storage import read_result
from latbench.reasons import FaultReason
from latbench.result.formatting import listed
from latbench.result.run import Verdict
from latbench.spec.benchmark import KIND

INTERRUPTED = 130
"""The exit code after Ctrl-C."""
_POLL_S = 0.5
_HINT_AFTER_S = 10
_API_TIMEOUT_S = 600
_OPERATOR_TIMEOUT_S = 180


def _describe_target(target: TargetStatus) -> ProgressLine:
    if target.phase == "Running" and target.progress and not target.message:
        return describe_progress(target.title, target.progress.as_of(time()))
    detail = target.error.message if target.error else target.message or target.phase.lower()
    return ProgressLine(f"{target.title}: {detail}", state=f"{target.title}: {target.reason or target.phase}")


def describe_status(status: BenchmarkStatus) -> ProgressLine:
    if all(target.phase == "Done" for target in status.targets):
        return ProgressLine(status.message or "waiting for the operator")
    lines = [_describe_target(target) for target in status.targets]
    return ProgressLine("\n".join(line.text for line in lines), state="\n".join(line.state for line in lines))


def _poll(api: Api, body: Object, heard_at: float) -> Object | None:
    """The object a moment later, or None while the API is briefly unavailable."""
    sleep(_POLL_S)
    metadata = body["metadata"]
    try:
        found = api.get(body["kind"], metadata["namespace"], metadata["name"])
    except ApiError as error:
        is_temporary = error.is_outage or error.status >= 500
        if not is_temporary or monotonic() - heard_at > _API_TIMEOUT_S:
            raise
        return None
    if not found or found["metadata"]["uid"] != metadata["uid"]:
        by_whom = ", by someone or by its ttlSecondsAfterFinished" if body["kind"] == KIND else ""
        raise CannotMeasure(FaultReason.DELETED, f"{metadata['name']} was deleted{by_whom}")
    return found


def _finished(api: Api, benchmark: Object) -> Object:
    """Shows the benchmark's progress, and returns it once it has finished."""
    name = benchmark["metadata"]["name"]
    heard_at = waiting_since = monotonic()
    status = status_of(benchmark)
    with ProgressDisplay() as display:
        while not status.finished_at:
            line = describe_status(status)
            if status.run:
                waiting_since = monotonic()
            elif monotonic() - waiting_since > _OPERATOR_TIMEOUT_S:
                raise CannotMeasure(
                    FaultReason.NO_OPERATOR, f"no operator has started {name}; `latbench doctor` says why"
                )
            elif monotonic() - waiting_since > _HINT_AFTER_S:
                line = ProgressLine(f"{line.text}, which is slow; `latbench doctor` checks it")
            if monotonic() - heard_at > _HINT_AFTER_S:
                line = ProgressLine("the Kubernetes API does not answer; the run goes on without it")
            display.update(line)
            if found := _poll(api, benchmark, heard_at):
                benchmark = found
                status = status_of(benchmark)
                heard_at = monotonic()
            else:
                waiting_since = monotonic()  # An outage of the API does not count against the operator.
    return benchmark


def _awaits_a_run(schedule: Object) -> bool:
    """Whether a run has been asked for or is due, and the status does not name it yet."""
    status = schedule.get("status", {})
    request = run_request(schedule)
    next_time = status.get("nextScheduleTime")
    is_requested = request is not None and request != status.get("lastRunNow")
    is_due = next_time is not None and datetime.fromisoformat(next_time) <= datetime.now(UTC)
    return is_requested or is_due


def refuse_if_stalled(schedule: Object) -> None:
    metadata, status = schedule["metadata"], schedule.get("status", {})
    is_current = status.get("observedGeneration") == metadata["generation"]
    for condition in status.get("conditions", []):
        if is_current and (condition["type"], condition["status"]) == ("Stalled", "True"):
            raise CannotMeasure(FaultReason.STALLED, f"{metadata['name']} cannot start the run: {condition['message']}")


def wait_for_start(api: Api, schedule: Object, is_waiting: Callable[[Object], bool] = _awaits_a_run) -> Object:
    """Returns the schedule once it has started the run that was asked for."""
    name = schedule["metadata"]["name"]
    heard_at = waiting_since = monotonic()
    with ProgressDisplay() as display:
        while is_waiting(schedule):
            refuse_if_stalled(schedule)
            text = f"waiting for the operator to start a run of {name}"
            if active := schedule.get("status", {}).get("active"):
                text = f"the next run of {name} waits for {active} to finish"
                waiting_since = monotonic()
            elif monotonic() - waiting_since > _OPERATOR_TIMEOUT_S:
                message = f"no operator has started a run of {name}; `latbench doctor` says why"
                raise CannotMeasure(FaultReason.NO_OPERATOR, message)
            display.update(ProgressLine(text))
            if found := _poll(api, schedule, heard_at):
                schedule = found
                heard_at = monotonic()
            else:
                waiting_since = monotonic()
    return schedule


def current_run(api: Api, schedule: Object, wait: bool) -> Object:
    """The run that is in progress or has been asked for. Only if there is none, the last one that finished."""
    name = schedule["metadata"]["name"]
    if _awaits_a_run(schedule) and not wait:
        echo(f"A run of {name} is due and has not started; --wait follows it.", err=True)
        raise Exit(3)
    schedule = wait_for_start(api, schedule)
    active = schedule.get("status", {}).get("active")
    run = run_of(api, schedule, active) if active else last_finished_run(api, schedule)
    echo(f"The latest run of {name} is {run['metadata']['name']}.", err=True)
    return run


def follow_and_show(
    api: Api, benchmark: Object, folder: Path | None = None, formats: tuple[str, ...] = ("json", "html")
) -> int:
    """Waits for the benchmark to end, shows its result, and returns the exit code."""
    benchmark = _finished(api, benchmark)
    status = status_of(benchmark)
    result = read_result(api, benchmark)
    if result:
        verdict = result.verdict
        show_result(result)
    else:
        # A benchmark that was refused, or whose result could not be stored, has only a verdict.
        verdict = Verdict.model_validate(status.verdict)
        show_verdict(verdict)
    for condition in status.conditions:
        if condition.type == "Archived":
            echo(f"Archive: {condition.message}", err=True)
    if folder and result:
        prepare_folder(folder)
        files = write_files(result, folder, *formats)
        echo(f"Wrote {listed([file.name for file in files])} to {folder}", err=True)
    return exit_code(verdict)


def cluster_options(cluster: Cluster, namespace: str) -> str:
    """As kubectl and latbench both take them."""
    words = ["-n", namespace]
    if cluster.context:
        words += ["--context", cluster.context]
    if cluster.kubeconfig:
        words += ["--kubeconfig", str(cluster.kubeconfig)]
    return shlex.join(words)


def show_how_to_resume(benchmark: Object, cluster: Cluster) -> None:
    """After Ctrl-C, prints the commands that follow or cancel a benchmark which is still running."""
    name = benchmark["metadata"]["name"]
    options = cluster_options(cluster, benchmark["metadata"]["namespace"])
    patch = shlex.quote('{"spec":{"cancel":true}}')
    echo(f"\n{name} goes on in the cluster.", err=True)
    echo(f"To follow it:\n  latbench show lb/{name} --wait {options}", err=True)
    echo(f"To cancel it:\n  kubectl patch lb/{name} --type merge -p {patch} {options}", err=True)
