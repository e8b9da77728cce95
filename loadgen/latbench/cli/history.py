"""`latbench history`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Typer, echo

from latbench.cli.kube import Context, Kubeconfig, Namespace, cluster
from latbench.errors import BadInput

if TYPE_CHECKING:
    from latbench.kube.api import Api
    from latbench.regression.history import History

history = Typer(help="Show, export, import and accept the runs of a LatencyBenchmarkSchedule.", no_args_is_help=True)
Schedule = Annotated[str, Argument(help="The schedule's name.")]

# The commands import what they need, so that `latbench --help` stays fast.


def _existing(api: "Api", namespace: str, schedule: str) -> "History":
    from latbench.kube.history import load_history

    found = load_history(api, namespace, schedule)
    if not found.runs:
        raise BadInput(f"namespace {namespace} has no history for {schedule}; `kubectl get lbs` lists the schedules")
    return found


@history.command()
def show(
    schedule: Schedule, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Print each run's verdict, oldest first."""
    with cluster(namespace, context, kubeconfig) as (api, namespace):
        runs = _existing(api, namespace, schedule).runs
    rows = [("FINISHED (UTC)", "RUN", "VERDICT", "SUMMARY")]
    for run in runs:
        verdict = f"{run.phase} ({'Accepted' if run.accepted else run.reason})"
        rows.append((f"{run.finished_at:%Y-%m-%d %H:%M}", run.name, verdict, run.summary))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        echo("   ".join(map(str.ljust, row, widths)).rstrip())


@history.command()
def export(
    schedule: Schedule, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Print the history as JSON, for `latbench history import` or `latbench compare`."""
    with cluster(namespace, context, kubeconfig) as (api, namespace):
        echo(_existing(api, namespace, schedule).exported(), nl=False)


@history.command("import")
def import_(
    schedule: Schedule,
    files: Annotated[list[Path], Argument(help="Exported histories or results.")],
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Add runs to a schedule's history, which keeps what it has. The schedule need not exist yet."""
    from latbench.kube.history import import_history
    from latbench.regression.files import read_history

    runs = read_history(files).runs
    with cluster(namespace, context, kubeconfig) as (api, namespace):
        echo(f"The history of {schedule} now has {len(import_history(api, namespace, schedule, runs).runs)} runs.")


@history.command()
def accept(
    schedule: Schedule,
    run: Annotated[str | None, Argument(help="The run's name. Default: the latest valid run.")] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Make a run the new baseline, which clears a regression or a comparison that could not be made."""
    from latbench.kube.history import ACCEPT, annotate

    with cluster(namespace, context, kubeconfig) as (api, namespace):
        found = _existing(api, namespace, schedule)
        run = run or next((each for each in reversed(found.runs) if each.can_be_accepted), found.runs[-1]).name
        found.accepting(run)
        annotate(api, namespace, schedule, ACCEPT, run)
    echo(f"Accepted {run} as the baseline of {schedule}.")
