"""The `latbench` command. Each command imports what it needs when it runs, so that help is quick."""

import gc
import os
import shlex
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from latbench import __version__
from latbench.cli import cluster_commands, history_commands, local_commands, pod_commands, result_commands
from latbench.cli.cluster import Cluster, with_cluster_options
from latbench.cli.plan_command import plan
from latbench.cli.streams import GuardedStreams
from latbench.cli.trigger_command import trigger
from latbench.errors import BadInput, CannotMeasure
from latbench.simulator.command import simulate

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
@with_cluster_options
def _latbench(
    cluster: Cluster,
    ctx: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Measure the latency of servers for large language models (LLMs).

    Exit codes: 0 passed, 1 failed, 2 bad input, 3 could not measure.
    """
    # As with kubectl, the cluster options may come before the command. They are then the command's defaults.
    options = asdict(cluster)
    if ctx.invoked_subcommand == "history":
        ctx.default_map = {"history": dict.fromkeys(("show", "export", "import", "accept"), options)}
    elif ctx.invoked_subcommand:
        ctx.default_map = {ctx.invoked_subcommand: options}


app.command()(local_commands.run)
app.command()(cluster_commands.apply)
app.command()(trigger)
app.command()(result_commands.show)
app.command()(result_commands.report)
app.command()(result_commands.compare)
app.command()(plan)
app.command()(local_commands.validate)
app.command()(cluster_commands.doctor)
app.command()(simulate)
app.add_typer(history_commands.app, name="history")
app.command(hidden=True)(pod_commands.coordinator)
app.command("pod-worker", hidden=True)(pod_commands.worker)
app.command(hidden=True)(pod_commands.archiver)


def _run_command() -> int | str | None:
    """Runs the command, and returns its exit code."""
    try:
        app(prog_name="kubectl latbench" if Path(sys.argv[0]).name == "kubectl-latbench" else "latbench")
    except SystemExit as exit_request:
        return exit_request.code
    except (BadInput, CannotMeasure) as error:
        typer.echo(f"latbench: {error}", err=True)
        return 2 if isinstance(error, BadInput) else 3
    except Exception:  # Python would exit with 1, which means a missed objective.
        traceback.print_exc()
        return 3
    return 0


def main() -> None:
    # Datasets and results hold millions of small objects with no cycles. Frequent garbage collection only wastes time.
    gc.set_threshold(100_000)
    # numpy would start a thread for each of the node's cores, whatever the pod's limit. latbench uses none of them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    streams = GuardedStreams()
    code = _run_command()
    if failure := streams.stdout_failure():
        typer.echo(f"latbench: cannot write to standard output: {failure.strerror}", err=True)
        code = 3
    sys.exit(code)


def complete_for_kubectl() -> None:
    """kubectl passes the words after `kubectl latbench`, and reads a candidate from each line."""
    words = ["latbench", *sys.argv[1:]]
    os.environ.update(_LATBENCH_COMPLETE="complete_bash", COMP_WORDS=shlex.join(words), COMP_CWORD=str(len(words) - 1))
    app(prog_name="latbench")
