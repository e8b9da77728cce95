"""The hidden commands that the operator runs in load pods."""

import os
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path


def _exit_on_sigterm() -> None:
    # As PID 1, a process ignores every signal that it has no handler for. Finished stages are already saved.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))


def coordinator(namespace: str, link: str, measurements: str) -> None:
    """Run one target's load, as the operator has described it in a ConfigMap."""
    _exit_on_sigterm()
    # The engine patches the process, which must happen before anything imports ssl.
    from latbench.runner.coordinator import Coordinator
    from latbench.runner.worker_pool import WorkerPool

    # isort: split
    from latbench.driver import Measurements
    from latbench.errors import CannotMeasure
    from latbench.kube.api import Api
    from latbench.kube.channel import COORDINATOR_PORT
    from latbench.kube.records import RecordArchivingDriver
    from latbench.result.run import Fault, TargetResult

    driver = RecordArchivingDriver(Api.connect(), namespace, link, measurements)
    try:
        assignment = driver.claim()
        mounted = (Path(file) for file in (assignment.ca_file, assignment.data_file) if file and file.startswith("/"))
        if absent := next((file for file in mounted if not file.is_file()), None):
            kind, name, *key = absent.parts[3:]
            message = f"{kind} {name} does not exist or does not hold {'/'.join(key)}"
            target = TargetResult(name=assignment.target, error=Fault(reason="MissingReference", message=message))
            driver.save(Measurements(target=target, finished=True))
        else:
            archive = assignment.spec.archive
            on_group_run = partial(driver.keep_records, assignment.target) if archive and archive.records else None
            Coordinator(
                assignment, driver, WorkerPool(assignment.workers, "0.0.0.0", COORDINATOR_PORT), on_group_run
            ).run()
    except CannotMeasure as error:
        sys.exit(str(error))


def pod_worker(coordinator_address: str, port: int) -> None:
    """Be a worker once the coordinator listens, which can be long after this pod has started."""
    _exit_on_sigterm()
    from latbench.runner.worker import work

    while True:
        try:
            socket.create_connection((coordinator_address, port), timeout=2).close()
            break
        except OSError:
            time.sleep(0.2)
    work(coordinator_address, port)
