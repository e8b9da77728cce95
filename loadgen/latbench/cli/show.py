"""`latbench show`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option, echo

from latbench.cli.kube import Context, Kubeconfig, Namespace, cluster
from latbench.cli.source import Source, find, is_file, last_run, run_of

if TYPE_CHECKING:
    from latbench.kube.api import Api, Object


def _current_run(api: "Api", schedule: "Object", wait: bool) -> "Object":
    """An earlier run's verdict must not stand in for that of one which is under way or has been asked for."""
    from latbench.cli.follow import awaits_a_run, wait_for_start

    name = schedule["metadata"]["name"]
    if awaits_a_run(schedule) and not wait:
        echo(f"A run of {name} is due and has not started; --wait follows it.", err=True)
        raise Exit(3)
    schedule = wait_for_start(api, schedule)
    active = schedule.get("status", {}).get("active")
    run = run_of(api, schedule, active) if active else last_run(api, schedule)
    echo(f"The latest run of {name} is {run['metadata']['name']}.", err=True)
    return run


def show(
    source: Source,
    wait: Annotated[bool, Option("--wait", help="Follow a benchmark that has not finished.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print a result as a table.

    For a schedule, this is the run that is under way or has been asked for, or else the last one.
    Exits with the verdict's code, or with 3 if the run has not finished.
    """
    from latbench.cli.display import show_result
    from latbench.cli.output import exit_code
    from latbench.regression.files import read_result

    if is_file(source):
        show_result(result := read_result(Path(source)))
        raise Exit(exit_code(result.verdict))

    from latbench.cli.follow import leave, see_through, status_words
    from latbench.kube.status import status_of
    from latbench.spec.schedule import SCHEDULE_KIND

    with cluster(namespace, context, kubeconfig) as (api, namespace):
        found = find(api, namespace, source)
        benchmark = _current_run(api, found, wait) if found["kind"] == SCHEDULE_KIND else found
        name, status = benchmark["metadata"]["name"], status_of(benchmark)
        if not (status.finished_at or wait):
            echo(f"{status_words(status)[1]}\n{name} has not finished; --wait follows it.", err=True)
            raise Exit(3)
        try:
            raise Exit(see_through(api, benchmark))
        except KeyboardInterrupt:
            raise leave([benchmark], context, kubeconfig) from None
