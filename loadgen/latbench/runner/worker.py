"""A Locust worker. Its one user carries out the coordinator's orders."""

import gc
import socket
import time
from typing import Any

import gevent
import msgspec
from gevent.queue import Empty, Queue
from locust import User, runners, task

from latbench.analysis.records import Batch, Flight
from latbench.plan.commands import Briefing, Go, Leg, Order, Reach, Reroute, Retime, Stop
from latbench.runner import new_environment
from latbench.runner.connectivity import blocked_hop
from latbench.runner.sender import Sender

_REPORT_S = 0.1
_ORPHANED_S = 8
_decode_order = msgspec.msgpack.Decoder(Order).decode


class LoadUser(User):
    """All of a worker's streams belong to one user, since a greenlet switch for each token would cost too much."""

    def on_start(self) -> None:
        # No load may go on that nobody measures. Until now, the coordinator may have been busy with a large file.
        self.environment.runner.last_heartbeat_timestamp = time.time()
        runners.MASTER_HEARTBEAT_TIMEOUT = _ORPHANED_S
        self._orders = Queue()
        self._ended: list[Flight] = []
        self.environment.runner.register_message("order", lambda msg, **_: self._orders.put(_decode_order(msg.data)))
        self.environment.events.request.add_listener(self._keep)
        self._report(None)

    @task
    def serve(self) -> None:
        match self._orders.get():
            case Briefing() as briefing:
                self._briefing = briefing
                gc.freeze()  # what lives this long needs no tracing, and a collection would stall the loop
            case Reach() as reach:
                blocked = blocked_hop(reach, f"the worker on {socket.gethostname()}")
                self._report(Batch(errors=[(0, blocked.reason, 1, str(blocked))] if blocked else []))
            case Reroute(route):
                self._route = route
            case Leg() as leg:
                sender = Sender(leg, self._briefing, self._route, self._announce)
                self._report(None)
                while not isinstance(order := self._orders.get(), Go):
                    self._obey(order, sender)
                try:
                    self._run(sender, leg.segment_count)
                finally:
                    sender.close()

    def _run(self, sender: Sender, segments: int) -> None:
        with sender.pulse:
            sender.start()
            settled = 0
            while settled < segments:
                try:
                    self._obey(self._orders.get(timeout=_REPORT_S), sender)
                except Empty:
                    sender.expire()
                    batch = sender.report(self._ended)
                    self._ended, settled = [], batch.settled
                    self._report(batch)

    def _obey(self, order: Order, sender: Sender) -> None:
        if isinstance(order, Stop):
            sender.stop(order.cut)
        elif isinstance(order, Retime):
            sender.retime(order.ends_s)
        elif isinstance(order, Reroute):
            self._route = order.route
            sender.reroute(order.route)

    def _announce(self, flight: Flight) -> None:
        self.environment.events.request.fire(
            request_type="POST",
            name=flight.call.mold.name,
            response_time=flight.took_s * 1e3,
            response_length=flight.reply.output_tokens,
            exception=flight.reply.error and flight.reply.error[0],
            flight=flight,
        )

    def _keep(self, flight: Flight, **_: Any) -> None:
        self._ended.append(flight)

    def _report(self, batch: Batch | None) -> None:
        """None says that the worker is ready."""
        self.environment.runner.send_message("report", msgspec.msgpack.encode(batch))


def work(coordinator: str, port: int) -> None:
    # A fault in a callback must end the worker, which voids the stage, and not lose one request unnoticed.
    gevent.get_hub().SYSTEM_ERROR = (BaseException,)
    gc.set_threshold(100_000)
    runners.MASTER_HEARTBEAT_TIMEOUT = runners.CONNECT_TIMEOUT * runners.CONNECT_RETRY_COUNT
    new_environment(LoadUser).create_worker_runner(coordinator, port).greenlet.join()
