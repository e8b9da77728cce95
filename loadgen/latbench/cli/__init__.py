"""The `latbench` command. Each command imports what it needs when it runs, so that help is quick."""

import sys
from typing import Annotated

import typer

from latbench import __version__
from latbench.cli import compare, history, pods, report, run, validate, worker
from latbench.errors import BadInput, CannotMeasure
from latbench.simulator.command import simulate

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _latbench(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Measure LLM serving latency. Exit codes: 0 passed, 1 failed, 2 bad input, 3 could not measure."""


for command in (run.run, validate.validate, report.report, compare.compare, simulate):
    app.command()(command)
app.add_typer(history.history, name="history")
for hidden in (worker.worker, pods.coordinator, pods.pod_worker):
    app.command(hidden=True)(hidden)


def main() -> None:
    try:
        app(prog_name="latbench")
    except (BadInput, CannotMeasure) as error:
        print(f"latbench: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 3)
