"""A Locust worker. Its one user carries out the coordinator's commands."""

import gc
import socket
import time
from typing import Any

import gevent
import msgspec
from gevent.queue import Queue
from locust import User, runners, task

from latbench.analysis.records import Batch, SentRequest
from latbench.plan.commands import (
    CheckConnectivity,
    Command,
    Retime,
    StageGroup,
    Start,
    Stop,
    UpdateTarget,
    WorkerConfig,
)
from latbench.runner import new_environment
from latbench.runner.connectivity import connectivity_fault
from latbench.runner.sender import Sender

COMMAND_MESSAGE = "order"
REPORT_MESSAGE = "report"
"""The types of the Locust messages to and from a worker."""
_REPORT_S = 0.1
_COORDINATOR_TIMEOUT_S = 8
_decode_command = msgspec.msgpack.Decoder(Command).decode


class LoadUser(User):
    """All of a worker's streams belong to one user, since a greenlet switch for each token would cost too much."""

    def on_start(self) -> None:
        # From now on, stop soon if the coordinator falls silent. Before, it may have been busy with a large file.
        self.environment.runner.last_heartbeat_timestamp = time.time()
        runners.MASTER_HEARTBEAT_TIMEOUT = _COORDINATOR_TIMEOUT_S
        self._commands = Queue()
        self._ended: list[SentRequest] = []
        self.environment.runner.register_message(
            COMMAND_MESSAGE, lambda msg, **_: self._commands.put(_decode_command(msg.data))
        )
        self.environment.events.request.add_listener(self._collect_ended)
        self._report(None)

    @task
    def serve(self) -> None:
        match self._commands.get():
            case WorkerConfig() as worker_config:
                self._worker_config = worker_config
                gc.freeze()  # what lives this long needs no tracing, and a collection would stall the loop
            case CheckConnectivity() as check:
                blocked = connectivity_fault(check, f"the worker on {socket.gethostname()}")
                self._report(Batch(errors=[(0, blocked.reason, 1, str(blocked))] if blocked else []))
            case UpdateTarget(client_config):
                self._client_config = client_config
            case StageGroup() as stage_group:
                sender = Sender(stage_group, self._worker_config, self._client_config, self._fire_request_event)
                self._report(None)
                while not isinstance(command := self._commands.get(), Start):
                    self._apply(command, sender)
                try:
                    self._run(sender, stage_group.period_count)
                finally:
                    sender.close()

    def _run(self, sender: Sender, periods: int) -> None:
        sender.start()
        settled = 0
        while settled < periods:
            if sender.event_loop.run(_REPORT_S, is_done=lambda: not self._commands.empty()):
                self._apply(self._commands.get(), sender)
            else:
                sender.expire()
                batch = sender.report(self._ended)
                self._ended, settled = [], batch.settled
                self._report(batch)

    def _apply(self, command: Command, sender: Sender) -> None:
        if isinstance(command, Stop):
            sender.stop(command.cut)
        elif isinstance(command, Retime):
            sender.retime(command.ends_s)
        elif isinstance(command, UpdateTarget):
            self._client_config = command.client_config
            sender.update_target(command.client_config)

    def _fire_request_event(self, sent_request: SentRequest) -> None:
        self.environment.events.request.fire(
            request_type="POST",
            name=sent_request.request.template.name,
            response_time=sent_request.took_s * 1e3,
            response_length=sent_request.reply.output_tokens,
            exception=sent_request.reply.error and sent_request.reply.error[0],
            sent_request=sent_request,
        )

    def _collect_ended(self, sent_request: SentRequest, **_: Any) -> None:
        self._ended.append(sent_request)

    def _report(self, batch: Batch | None) -> None:
        """None says that the worker is ready."""
        self.environment.runner.send_message(REPORT_MESSAGE, msgspec.msgpack.encode(batch))


def work(coordinator: str, port: int) -> None:
    # A fault in a callback must end the worker, which voids the stage, and not lose one request unnoticed.
    gevent.get_hub().SYSTEM_ERROR = (BaseException,)
    gc.set_threshold(100_000)
    runners.MASTER_HEARTBEAT_TIMEOUT = runners.CONNECT_TIMEOUT * runners.CONNECT_RETRY_COUNT
    new_environment(LoadUser).create_worker_runner(coordinator, port).greenlet.join()
