"""The `latbench` command. Each command imports what it needs when it runs, so that help is quick."""

import gc
import os
import shlex
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from latbench import __version__
from latbench.cli import apply, archiver, compare, doctor, history, pods, report, run, show, validate, worker
from latbench.cli.kube import Context, Kubeconfig, Namespace
from latbench.cli.streams import GuardedStreams
from latbench.errors import BadInput, CannotMeasure
from latbench.simulator.command import simulate

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _latbench(
    ctx: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Measure LLM serving latency. Exit codes: 0 passed, 1 failed, 2 bad input, 3 could not measure."""
    # As with kubectl, these options may also come before the command.
    given = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    ctx.default_map = {
        ctx.invoked_subcommand or "": given | dict.fromkeys(("show", "export", "import", "accept"), given)
    }


for command in (run.run, apply.apply, show.show, report.report, compare.compare, validate.validate, doctor.doctor):
    app.command()(command)
app.command()(simulate)
app.add_typer(history.history, name="history")
for hidden in (worker.worker, pods.coordinator, pods.pod_worker, archiver.archiver):
    app.command(hidden=True)(hidden)


def _run_command() -> int | str | None:
    """Returns what sys.exit takes."""
    try:
        app(prog_name="kubectl latbench" if Path(sys.argv[0]).name == "kubectl-latbench" else "latbench")
    except SystemExit as ending:
        return ending.code
    except (BadInput, CannotMeasure) as error:
        typer.echo(f"latbench: {error}", err=True)
        return 2 if isinstance(error, BadInput) else 3
    except Exception:  # Python would exit with 1, which means a missed objective.
        traceback.print_exc()
        return 3
    return 0


def main() -> None:
    # Files and results are millions of small objects with no cycles, which the collector would trace again and again.
    gc.set_threshold(100_000)
    # numpy would start a thread for each of the node's cores, whatever the pod's limit. None is used.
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
