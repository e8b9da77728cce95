"""The hidden command that is one load process."""

import os
import select
import sys
import threading
from typing import Annotated

from typer import Option


def _exit_when_stdin_closes() -> None:
    """The parent holds the pipe's other end, which the kernel closes even after a SIGKILL."""
    select.select([sys.stdin], [], [])
    os._exit(0)


def worker(
    coordinator: Annotated[str, Option()],
    port: Annotated[int, Option()],
    until_stdin_closes: Annotated[bool, Option("--until-stdin-closes")] = False,
) -> None:
    """Send load as the coordinator at this address orders."""
    from latbench.runner.worker import work

    # Only now: importing the engine makes this thread a greenlet, and deadlocks if a real one is running.
    if until_stdin_closes:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    work(coordinator, port)
