"""Follows a benchmark in a cluster to its end, and shows how it ended."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic, sleep

from typer import Exit, echo

from latbench.cli.display import ProgressDisplay, progress_words, show_result, show_verdict
from latbench.cli.output import exit_code, prepare_folder, write_files
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.history import run_request
from latbench.kube.status import BenchmarkStatus, TargetStatus, status_of
from latbench.kube.storage import read_result
from latbench.result.run import Verdict
from latbench.spec.benchmark import KIND

_POLL_S = 0.5
_OUTAGE_S = 600
_UNSEEN_HINT_S = 10
_UNSEEN_S = 180
_INTERRUPTED = 130


def _target_line(target: TargetStatus) -> tuple[str, str]:
    if target.phase == "Running" and target.progress and not target.message:
        return progress_words(target.name, target.progress)
    doing = target.error.message if target.error else target.message or target.phase.lower()
    return f"{target.name}: {target.reason or target.phase}", f"{target.name}: {doing}"


def status_words(status: BenchmarkStatus) -> tuple[str, str]:
    """As for Ticker.tell."""
    states, lines = zip(*map(_target_line, status.targets), strict=True) if status.targets else ((), ())
    if all(target.phase == "Done" for target in status.targets):
        return (status.message or "waiting for the operator",) * 2
    return "\n".join(states), "\n".join(lines)


def _poll(api: Api, body: Object, heard_at: float) -> Object | None:
    """The object a moment later, or None while the API is briefly unavailable."""
    sleep(_POLL_S)
    metadata = body["metadata"]
    try:
        found = api.get(body["kind"], metadata["namespace"], metadata["name"])
    except ApiError as error:
        if (0 < error.status < 500 and error.status != 429) or monotonic() - heard_at > _OUTAGE_S:
            raise
        return None
    if not found or found["metadata"]["uid"] != metadata["uid"]:
        by_whom = ", by someone or by its ttlSecondsAfterFinished" if body["kind"] == KIND else ""
        raise CannotMeasure("Deleted", f"{metadata['name']} was deleted{by_whom}")
    return found


def _follow(api: Api, benchmark: Object) -> Object:
    """Returns it once it has finished."""
    name, heard_at, seen_at = benchmark["metadata"]["name"], monotonic(), monotonic()
    with ProgressDisplay() as ticker:
        while not (status := status_of(benchmark)).finished_at:
            state, line = status_words(status)
            if status.run:
                seen_at = monotonic()
            elif monotonic() - seen_at > _UNSEEN_S:
                raise CannotMeasure("NoOperator", f"no operator has taken {name} up; `latbench doctor` says why")
            elif monotonic() - seen_at > _UNSEEN_HINT_S:
                state = line = f"{line}, which is slow; `latbench doctor` checks it"
            if monotonic() - heard_at > _UNSEEN_HINT_S:
                state = line = "the Kubernetes API does not answer; the run goes on without it"
            ticker.tell(state, line)
            if found := _poll(api, benchmark, heard_at):
                benchmark, heard_at = found, monotonic()
            else:
                seen_at = monotonic()
    return benchmark


def awaits_a_run(schedule: Object) -> bool:
    """Whether a run has been asked for or is due, and the status does not name it yet."""
    status = schedule.get("status", {})
    request, slot = run_request(schedule), status.get("nextScheduleTime")
    is_requested = request is not None and request != status.get("lastRunNow")
    return is_requested or (slot is not None and datetime.fromisoformat(slot) <= datetime.now(UTC))


def _refuse_if_stalled(schedule: Object) -> None:
    metadata, status = schedule["metadata"], schedule.get("status", {})
    is_current = status.get("observedGeneration") == metadata["generation"]
    for condition in status.get("conditions", []):
        if is_current and (condition["type"], condition["status"]) == ("Stalled", "True"):
            raise CannotMeasure("Stalled", f"{metadata['name']} cannot start the run: {condition['message']}")


def wait_for_start(api: Api, schedule: Object) -> Object:
    """Returns the schedule once it has started the run that was asked for."""
    name, heard_at, busy_at = schedule["metadata"]["name"], monotonic(), monotonic()
    with ProgressDisplay() as ticker:
        while awaits_a_run(schedule):
            _refuse_if_stalled(schedule)
            line = f"waiting for the operator to start a run of {name}"
            if active := schedule.get("status", {}).get("active"):
                line, busy_at = f"the next run of {name} waits for {active} to finish", monotonic()
            elif monotonic() - busy_at > _UNSEEN_S:
                raise CannotMeasure(
                    "NoOperator", f"no operator has started a run of {name}; `latbench doctor` says why"
                )
            ticker.tell(line, line)
            if found := _poll(api, schedule, heard_at):
                schedule, heard_at = found, monotonic()
            else:
                busy_at = monotonic()
    return schedule


def see_through(api: Api, benchmark: Object, folder: Path | None = None) -> int:
    """Follows it, shows how it ended, and returns the exit code."""
    benchmark = _follow(api, benchmark)
    status, result = status_of(benchmark), read_result(api, benchmark)
    # A benchmark that was refused, or whose result could not be stored, has only a verdict.
    verdict = result.verdict if result else Verdict.model_validate(status.verdict)
    show_result(result) if result else show_verdict(verdict)
    for condition in status.conditions:
        if condition.type == "Archived":
            echo(f"Archive: {condition.message}", err=True)
    if folder and result:
        prepare_folder(folder)
        write_files(result, folder, "json", "html")
        echo(f"Wrote result.json and report.html to {folder}", err=True)
    return exit_code(verdict)


def leave(benchmarks: list[Object], context: str | None, kubeconfig: Path | None) -> Exit:
    """After Ctrl-C."""
    for benchmark in benchmarks:
        name, options = benchmark["metadata"]["name"], ["-n", benchmark["metadata"]["namespace"]]
        options += ["--context", context] if context else []
        options += ["--kubeconfig", str(kubeconfig)] if kubeconfig else []
        where = shlex.join(options)
        echo(f"\n{name} goes on in the cluster.", err=True)
        echo(f"To follow it:\n  latbench show lb/{name} --wait {where}", err=True)
        echo(
            f"""To cancel it:\n  kubectl patch lb/{name} --type merge -p '{{"spec":{{"cancel":true}}}}' {where}""",
            err=True,
        )
    return Exit(_INTERRUPTED)
