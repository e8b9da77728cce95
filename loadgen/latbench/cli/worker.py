"""The hidden command that is one load process."""

from typing import Annotated

from typer import Option


def worker(coordinator: Annotated[str, Option()], port: Annotated[int, Option()]) -> None:
    """Send load as the coordinator at this address orders."""
    from latbench.engine.worker import work

    work(coordinator, port)
