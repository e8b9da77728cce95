"""The Locust master, through which the coordinator sends commands to its workers and receives their reports."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec
from gevent.queue import Empty, Queue
from locust.runners import STATE_MISSING

from latbench.analysis.records import Batch
from latbench.errors import CannotMeasure
from latbench.plan.commands import Command, WorkerConfig
from latbench.reasons import FaultReason
from latbench.runner import new_environment
from latbench.runner.worker import COMMAND_MESSAGE, REPORT_MESSAGE, LoadUser

_JOIN_TIMEOUT_S = 90
_decode_report = msgspec.msgpack.Decoder(Batch | None).decode


class WorkerPool:
    def __init__(self, size: int, bind: str, port: int) -> None:
        self.size = size
        self.lost: set[int] = set()
        self.has_died: Callable[[], bool] = lambda: False
        """For a driver that can see its workers' processes."""
        self._reports = Queue()
        self._numbers: dict[str, int] = {}
        """Each worker's number, by its Locust client id."""
        self._runner: Any = new_environment(LoadUser).create_master_runner(bind, port)
        self._runner.register_message(REPORT_MESSAGE, lambda msg, **_: self._reports.put((msg.node_id, msg.data)))
        # Locust stops every user once all workers have fallen silent. One that comes back would take no command.
        stopping: Any = self._runner.environment.events.test_stopping
        stopping.add_listener(lambda **_: self.lost.update(self._numbers.values()))
        self.port: int = self._runner.server.port

    def wait_for_workers(self, worker_config: WorkerConfig) -> None:
        deadline = monotonic() + _JOIN_TIMEOUT_S
        while (joined := len(self._runner.clients.ready)) < self.size:
            if self.has_died():
                raise CannotMeasure(FaultReason.WORKER_LOST, "a worker ended before it had joined the run")
            if monotonic() > deadline:
                raise CannotMeasure(
                    FaultReason.COORDINATOR_UNREACHABLE,
                    f"{self.size - joined} of {self.size} workers did not reach the coordinator on TCP port {self.port}"
                    f" in {_JOIN_TIMEOUT_S} s; allow that hop in any NetworkPolicy or mesh",
                )
            self.receive(0.005)
        self._numbers = {client.id: number for number, client in enumerate(self._runner.clients.ready[: self.size])}
        self._runner.greenlet.spawn(self._runner.start, joined, joined)
        self.wait_until_ready()
        for client, number in self._numbers.items():
            self._send(msgspec.msgpack.encode(msgspec.structs.replace(worker_config, worker=number)), client)

    def broadcast(self, command: Command) -> None:
        data = msgspec.msgpack.encode(command)
        for client in self._numbers:
            self._send(data, client)

    def _send(self, data: bytes, client: str) -> None:
        self._runner.send_message(COMMAND_MESSAGE, data, client_id=client)

    def receive(self, timeout_s: float) -> tuple[int, Batch | None] | None:
        """The next report with its worker's number, if one comes in time. No batch means that the worker is ready."""
        try:
            client, data = self._reports.get(timeout=timeout_s)
        except Empty:
            return None
        if client not in self._numbers:
            return None
        return self._numbers[client], _decode_report(data)

    def wait_until_ready(self) -> None:
        waiting = set(range(self.size))
        while waiting:
            if report := self.receive(0.1):
                worker, batch = report
                if batch is None:
                    waiting.discard(worker)
            self.raise_if_lost()

    def find_lost(self) -> set[int]:
        clients = self._runner.clients
        for client, number in self._numbers.items():
            if client not in clients or clients[client].state == STATE_MISSING:
                self.lost.add(number)
        return self.lost

    def raise_if_lost(self) -> None:
        if self.find_lost():
            raise CannotMeasure(FaultReason.WORKER_LOST, self.describe_lost())

    def describe_lost(self) -> str:
        causes = "killed, evicted, out of memory, paused or cut off"
        return f"{len(self.lost)} of {self.size} workers stopped answering: {causes}. Run it again."

    def shutdown(self) -> None:
        """Locust's own quit waits half a second for last reports, and all of ours are in by now."""
        self._runner.send_message("quit")
        self._runner.greenlet.kill()
        self._runner.server.close(linger=1000)
