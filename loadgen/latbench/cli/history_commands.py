"""The `latbench history` commands, which work on the stored runs of a schedule."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Typer, echo

from latbench.cli.cluster import Cluster, with_cluster_options
from latbench.cli.source import is_file
from latbench.errors import BadInput

if TYPE_CHECKING:
    from latbench.kube.api import Api
    from latbench.regression.history import History

app = Typer(help="Show, export, import or accept a schedule's runs.", no_args_is_help=True)
Schedule = Annotated[str, Argument(help="The name of the LatencyBenchmarkSchedule.")]
ScheduleOrFile = Annotated[
    str, Argument(metavar="SCHEDULE|FILE", help="A LatencyBenchmarkSchedule, or the file of `latbench run --history`.")
]


def _existing_history(api: "Api", namespace: str, schedule: str) -> "History":
    from latbench.kube.history import load_history

    history = load_history(api, namespace, schedule)
    if not history.runs:
        raise BadInput(f"namespace {namespace} has no history for {schedule}; `kubectl get lbs` lists the schedules")
    return history


@app.command()
@with_cluster_options
def show(cluster: Cluster, schedule: ScheduleOrFile) -> None:
    """Print each run's verdict, oldest first."""
    from latbench.cli.display import aligned_columns
    from latbench.regression.files import read_history

    if is_file(schedule):
        runs = read_history([Path(schedule)]).runs
    else:
        with cluster.connect() as (api, namespace):
            runs = _existing_history(api, namespace, schedule).runs
    rows = [["FINISHED (UTC)", "RUN", "VERDICT", "SUMMARY"]]
    for run in runs:
        reason = "Accepted" if run.accepted else run.reason
        rows.append([f"{run.finished_at:%Y-%m-%d %H:%M}", run.name, f"{run.phase} ({reason})", run.summary])
    echo("\n".join(aligned_columns(rows)))


@app.command()
@with_cluster_options
def export(cluster: Cluster, schedule: Schedule) -> None:
    """Print the history as JSON.

    `latbench history import` and `latbench compare` read this format.
    """
    with cluster.connect() as (api, namespace):
        echo(_existing_history(api, namespace, schedule).exported(), nl=False)


@app.command("import")
@with_cluster_options
def import_(
    cluster: Cluster, schedule: Schedule, files: Annotated[list[Path], Argument(help="Exported histories or results.")]
) -> None:
    """Add runs to a schedule's history.

    The runs that it already has are kept. The schedule need not exist yet.
    """
    from latbench.kube.history import import_history
    from latbench.regression.files import read_history

    runs = read_history(files).runs
    with cluster.connect() as (api, namespace):
        history = import_history(api, namespace, schedule, runs)
    echo(f"The history of {schedule} now has {len(history.runs)} runs.")


def _run_to_accept(history: "History", name: str | None) -> str:
    """Raises BadInput if the run cannot be a baseline."""
    if not history.runs:
        raise BadInput("the history has no runs; run the benchmark first")
    acceptable = [record for record in history.runs if record.can_be_accepted]
    name = name or (acceptable or history.runs)[-1].name
    history.accepting(name)
    return name


@app.command()
@with_cluster_options
def accept(
    cluster: Cluster,
    schedule: ScheduleOrFile,
    run: Annotated[str | None, Argument(help="The run's name. Default: the latest valid run.")] = None,
) -> None:
    """Make a run the new baseline.

    Later runs are compared with it. This clears a regression, or a comparison that could not be made.
    """
    from latbench.kube.history import ACCEPT, annotate
    from latbench.regression.files import change_history_file, read_history

    if is_file(schedule):
        run = chosen = _run_to_accept(read_history([Path(schedule)]), run)
        change_history_file(Path(schedule), lambda history: history.accepting(chosen))
    else:
        with cluster.connect() as (api, namespace):
            run = _run_to_accept(_existing_history(api, namespace, schedule), run)
            annotate(api, namespace, schedule, ACCEPT, run)
    echo(f"Accepted {run} as the baseline of {schedule}.")
