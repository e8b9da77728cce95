"""The Locust master: the coordinator's line to its workers."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec
from gevent.queue import Empty, Queue
from locust.runners import STATE_MISSING

from latbench.analysis.records import Batch
from latbench.errors import CannotMeasure
from latbench.plan.commands import Command, WorkerConfig
from latbench.runner import new_environment
from latbench.runner.worker import LoadUser

_JOIN_S = 90
_decode_report = msgspec.msgpack.Decoder(Batch | None).decode


class WorkerPool:
    def __init__(self, size: int, bind: str, port: int) -> None:
        self.size = size
        self.lost: set[int] = set()
        self.has_died: Callable[[], bool] = lambda: False
        """For a driver that can see its workers' processes."""
        self._reports = Queue()
        self._numbers: dict[str, int] = {}
        self._runner: Any = new_environment(LoadUser).create_master_runner(bind, port)
        self._runner.register_message("report", lambda msg, **_: self._reports.put((msg.node_id, msg.data)))
        self.port: int = self._runner.server.port

    def wait_for_workers(self, worker_config: WorkerConfig) -> None:
        deadline = monotonic() + _JOIN_S
        while (joined := len(self._runner.clients.ready)) < self.size:
            if self.has_died():
                raise CannotMeasure("WorkerLost", "a worker ended before it had joined the run")
            if monotonic() > deadline:
                raise CannotMeasure(
                    "CoordinatorUnreachable",
                    f"{self.size - joined} of {self.size} workers did not reach the coordinator on TCP port {self.port}"
                    f" in {_JOIN_S} s; allow that hop in any NetworkPolicy or mesh",
                )
            self.receive(0.005)
        self._numbers = {client.id: number for number, client in enumerate(self._runner.clients.ready[: self.size])}
        self._runner.greenlet.spawn(self._runner.start, joined, joined)
        self.wait_until_ready()
        for client, number in self._numbers.items():
            self._send(msgspec.msgpack.encode(msgspec.structs.replace(worker_config, worker=number)), client)

    def order(self, order: Command) -> None:
        data = msgspec.msgpack.encode(order)
        for client in self._numbers:
            self._send(data, client)

    def _send(self, data: bytes, client: str) -> None:
        self._runner.send_message("order", data, client_id=client)

    def receive(self, timeout_s: float) -> tuple[int, Batch | None] | None:
        """The next report of a worker in this fleet, with its number, if one comes in time."""
        try:
            client, data = self._reports.get(timeout=timeout_s)
        except Empty:
            return None
        return (self._numbers[client], _decode_report(data)) if client in self._numbers else None

    def wait_until_ready(self) -> None:
        waiting = set(range(self.size))
        while waiting:
            if (report := self.receive(0.1)) and report[1] is None:
                waiting.discard(report[0])
            self.raise_if_lost()

    def find_lost(self) -> set[int]:
        clients = self._runner.clients
        self.lost |= {n for id, n in self._numbers.items() if id not in clients or clients[id].state == STATE_MISSING}
        return self.lost

    def raise_if_lost(self) -> None:
        if lost := self.find_lost():
            raise CannotMeasure("WorkerLost", lost_message(len(lost), self.size))

    def shutdown(self) -> None:
        """Locust's own quit waits half a second for last reports, and all of ours are in by now."""
        self._runner.send_message("quit")
        self._runner.greenlet.kill()
        self._runner.server.close(linger=1000)


def lost_message(lost: int, size: int) -> str:
    return f"{lost} of {size} workers stopped answering: killed, evicted, out of memory or paused. Run it again."
