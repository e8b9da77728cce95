"""The hidden commands that the operator runs in its pods. A local run starts the same worker."""

import gzip
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from latbench.errors import CannotMeasure
from latbench.reasons import FaultReason

if TYPE_CHECKING:
    from latbench.driver import RunConfig


def _exit_on_sigterm() -> None:
    # As PID 1, a process ignores every signal that it has no handler for. Finished stages are already saved.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))


def _missing_reference(config: "RunConfig") -> str | None:
    """Names the Secret, ConfigMap or volume that should have supplied a mounted file, and did not."""
    for file in (config.ca_file, config.data_file):
        if file and file.startswith("/") and not Path(file).is_file():
            kind, name, *key = Path(file).parts[3:]  # The operator's mounts end in KIND/NAME/KEY.
            return f"{kind} {name} does not exist or does not hold {'/'.join(key)}"
    return None


def coordinator(namespace: str, channel: str, measurements: str) -> None:
    """Run one target's load. CHANNEL and MEASUREMENTS name the ConfigMaps that the operator made for it."""
    _exit_on_sigterm()
    # Locust patches the process when the runner is imported. That must happen before anything imports ssl.
    from latbench.runner.coordinator import Coordinator
    from latbench.runner.worker_pool import WorkerPool

    # isort: split
    from latbench.driver import Measurements
    from latbench.kube.api import Api
    from latbench.kube.channel import COORDINATOR_PORT
    from latbench.kube.records import RecordArchivingDriver
    from latbench.result.run import Fault, TargetResult

    driver = RecordArchivingDriver(Api.connect(), namespace, channel, measurements)
    try:
        config = driver.claim()
        if message := _missing_reference(config):
            target = TargetResult(
                name=config.target, error=Fault(reason=FaultReason.MISSING_REFERENCE, message=message)
            )
            driver.save(Measurements(target=target, finished=True))
            return
        archive = config.spec.archive
        name = f"{config.target}-trial-{config.trial.number}" if config.trial else config.target
        if config.repeat:
            name += f"-{config.repeat.kind.lower()}-{config.repeat.number}"
        on_group_run = partial(driver.keep_records, name) if archive and archive.records else None
        workers = WorkerPool(config.workers, "*", COORDINATOR_PORT)  # Every address, of IPv4 and IPv6.
        Coordinator(config, driver, workers, on_group_run).run()
    except CannotMeasure as error:
        sys.exit(str(error))


def _exit_when_stdin_closes() -> None:
    """The parent holds the pipe's other end, which the kernel closes even after a SIGKILL."""
    select.select([sys.stdin], [], [])
    os._exit(0)


def _wait_until_listening(address: str, port: int) -> None:
    while True:
        try:
            socket.create_connection((address, port), timeout=2).close()
            return
        except OSError:
            time.sleep(0.2)


def worker(
    coordinator_address: str,
    port: int,
    until_stdin_closes: Annotated[bool, Option("--until-stdin-closes", help="Exit with the parent process.")] = False,
) -> None:
    """Send the load that the coordinator at this address asks for."""
    _exit_on_sigterm()
    from latbench.runner.worker import work

    # The thread must start after the import, which makes it a greenlet and deadlocks if a real thread is running.
    if until_stdin_closes:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    # In a cluster, the coordinator can start to listen long after this pod has started.
    _wait_until_listening(coordinator_address, port)
    work(coordinator_address, port)


def archiver(parts: list[Path]) -> None:
    """Upload a result and its report. PARTS are the mounted ConfigMaps that hold the compressed result."""
    from latbench.archive import FOLDER_VARIABLE, SECRET_VARIABLE, UploadFailed, upload
    from latbench.cli.output import write_files
    from latbench.result.run import Result

    compressed = b"".join(part.read_bytes() for part in parts)
    result = Result.model_validate_json(gzip.decompress(compressed))
    with tempfile.TemporaryDirectory() as folder:
        try:
            files = write_files(result, Path(folder), "json", "html")
            upload(files, os.environ[FOLDER_VARIABLE], os.environ.get(SECRET_VARIABLE))
        except UploadFailed as error:
            sys.exit(str(error))
