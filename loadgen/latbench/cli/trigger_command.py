"""`latbench trigger`, which runs a schedule now and exits with that run's verdict."""

import re
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, echo

from latbench.cli.cluster import Cluster, with_cluster_options
from latbench.cli.source import find_resource
from latbench.errors import BadInput, CannotMeasure
from latbench.reasons import FaultReason

if TYPE_CHECKING:
    from latbench.kube.api import Api, Object


class _TimedOut(KeyboardInterrupt):
    """Like Ctrl-C, it ends a request that hangs, and no retry catches it."""


def _seconds(timeout: str | None) -> float:
    from pydantic import TypeAdapter, ValidationError

    from latbench.spec.base import Duration

    try:
        return TypeAdapter(Duration).validate_python(timeout or "0s").seconds
    except ValidationError:
        raise BadInput(f"--timeout is {timeout}; write a duration such as 45m or 1h30m, of at most 24h") from None


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """0 is no limit. SIGTERM, with which CI systems stop a job, counts as Ctrl-C."""

    def time_out(*_: object) -> None:
        raise _TimedOut

    signal.signal(signal.SIGALRM, time_out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _request_run(api: "Api", namespace: str, name: str) -> "Object":
    """Returns the schedule with the request on it."""
    from latbench.cli.follow import refuse_if_stalled
    from latbench.kube.history import RUN_NOW, annotate

    schedule = find_resource(api, namespace, f"lbs/{name}")
    refuse_if_stalled(schedule)  # The request would start a run whenever someone mends the schedule.
    if schedule["spec"].get("suspend"):
        echo(f"{name} is suspended, which stops only its scheduled runs.", err=True)
    return annotate(api, namespace, name, RUN_NOW, f"trigger-{secrets.token_hex(8)}")


def _requested_run(api: "Api", schedule: "Object") -> "Object":
    """Waits for it to start. A later request replaces one that still waits, and its run then serves both."""
    from latbench.cli.follow import wait_for_start
    from latbench.kube.api import ApiError
    from latbench.kube.history import RUN_NOW, name_for_request, run_request
    from latbench.spec.benchmark import KIND

    names: dict[str, None] = {}
    runs: list[Object] = []
    own_name = name_for_request(schedule, schedule["metadata"]["annotations"][RUN_NOW])

    def serves_request(run: "Object") -> bool:
        """A manifest that is applied again can bring back an old request, whose run began before this one."""
        name = run["metadata"]["name"]
        was_active = name == schedule.get("status", {}).get("active")
        return name == own_name or not (was_active or "finishedAt" in run.get("status", {}))

    def is_waiting(latest: "Object") -> bool:
        metadata = latest["metadata"]
        if request := metadata.get("annotations", {}).get(RUN_NOW):
            names[name_for_request(latest, request)] = None
        try:
            found = [run for name in names if (run := api.get(KIND, metadata["namespace"], name))]
        except ApiError as error:
            if error.is_outage or error.status >= 500:  # The wait for the schedule limits how long this may last.
                return True
            raise
        runs.extend(filter(serves_request, found))
        if not runs and run_request(latest) in (None, latest.get("status", {}).get("lastRunNow")):
            message = f"the request for a run of {metadata['name']} was withdrawn, or its run was deleted"
            raise CannotMeasure(FaultReason.DELETED, message)
        return not runs

    wait_for_start(api, schedule, is_waiting)
    return runs[0]


@with_cluster_options
def trigger(
    cluster: Cluster,
    schedule: Annotated[str, Argument(help="The name of the LatencyBenchmarkSchedule.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder to write the result to, in every format.")
    ] = None,
    timeout: Annotated[
        str | None, Option(metavar="DURATION", help="How long to wait for the verdict, such as 45m. Default: no limit.")
    ] = None,
) -> None:
    """Run a schedule now, and follow that run.

    It starts once any run in progress has finished, and joins the schedule's history like any other.

    The exit code is the verdict's, or 3 after the timeout. The timeout and Ctrl-C leave the run going.
    """
    from latbench.cli.follow import INTERRUPTED, cluster_options, follow_and_show, show_how_to_resume
    from latbench.cli.output import OutputFolder
    from latbench.report.formats import FORMATS

    seconds, name = _seconds(timeout), re.sub("^(lbs|latencybenchmarkschedule)/", "", schedule)
    requested = run = None
    with cluster.connect() as (api, namespace):
        if output:
            with OutputFolder(output):  # An earlier result is moved aside now, so that it is never taken for this one.
                pass
        try:
            with _time_limit(seconds):
                requested = _request_run(api, namespace, name)
                run = _requested_run(api, requested)
                echo(f"Started {run['metadata']['name']}.", err=True)
                raise Exit(follow_and_show(api, run, output, tuple(FORMATS)))
        except KeyboardInterrupt as interruption:
            timed_out = isinstance(interruption, _TimedOut)
            if timed_out:
                echo(f"latbench: there is no verdict after {timeout}; raise --timeout", err=True)
            if run:
                show_how_to_resume(run, cluster)
            elif requested:
                options = cluster_options(cluster, namespace)
                echo(f"\nThe run of {name} has not started, and is still requested.", err=True)
                echo(f"To follow it:\n  latbench show lbs/{name} --wait {options}", err=True)
                echo(f"To withdraw it:\n  kubectl annotate lbs/{name} latbench.dev/run-now- {options}", err=True)
            raise Exit(3 if timed_out else INTERRUPTED) from None
