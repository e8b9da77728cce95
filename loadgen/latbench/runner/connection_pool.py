"""The connections to one URL. There is no limit on them, so a request never waits for one."""

import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

from latbench.protocol.address import Address, address_of
from latbench.protocol.config import ClientConfig
from latbench.protocol.keys import redact_reply
from latbench.protocol.reply import Reply
from latbench.runner.connection import Connection
from latbench.runner.event_loop import EventLoop

# Common servers close an idle connection after 5 s, unannounced, and a request that meets that is lost.
_MAX_IDLE_S = 4.0
# Spares keep set-up out of nearly all requests. Light loads get none: a server may hold a thread for each.
_BUSY_PER_SPARE = 12
_MAX_SPARES = 64
_MIN_STREAMS_TO_DELAY_ACKS = 48


def _find_peer(address: Address) -> Any:
    """The first of the host's addresses that answers, or the error that requests will then fail with."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError as error:
        return error
    for family, *_, peer in found[:-1]:
        with socket.socket(family) as probe:
            probe.settimeout(1)
            if not probe.connect_ex(peer):
                return family, peer
    family, *_, peer = found[-1]
    return family, peer


class ConnectionPool:
    def __init__(
        self, client_config: ClientConfig, url: str, event_loop: EventLoop, on_reply: Callable[[Reply], None]
    ) -> None:
        self._client_config = client_config
        self._event_loop = event_loop
        self._on_reply = on_reply
        self._address = address_of(client_config, url)
        self._peer = _find_peer(self._address)
        self._reuse = client_config.reuse_connections
        # Used in turn, oldest first, so that none goes stale and a Service's pods all get some.
        self._idle: dict[Connection, None] = {}
        self._opening: set[Connection] = set()
        self._busy: dict[Reply, Connection] = {}
        self._delays_acks = False
        """Whether only every second token is acknowledged, which saves CPU time."""
        self._ack_trial: Reply | None = None
        """A server that uses Nagle's algorithm would then hold tokens back. So one warm-up request tries it first."""

    def send(self, body: bytes, reply: Reply, header_lines: bytes = b"", is_warmup: bool = False) -> None:
        self._busy[reply] = connection = self._take_connection()
        if is_warmup and len(self._busy) >= _MIN_STREAMS_TO_DELAY_ACKS and not self._delays_acks:
            self._ack_trial = self._ack_trial or reply
        connection.set_ack_delay(self._delays_acks or reply is self._ack_trial)
        connection.send(self._address.request(body, header_lines), reply)
        spares = min(len(self._busy) // _BUSY_PER_SPARE, _MAX_SPARES)
        if self._reuse and len(self._idle) + len(self._opening) < spares:
            self._open_spare()

    @property
    def idle(self) -> int:
        return len(self._idle)

    def cut(self, reply: Reply, kind: str, message: str) -> None:
        self._busy[reply].fail(kind, message)

    def retire(self) -> None:
        """Closes each connection as soon as it is idle."""
        self._reuse = False
        for connection in (*self._idle, *self._opening):
            connection.close()
        self._idle.clear()
        self._opening.clear()

    def _new_connection(self) -> Connection:
        return Connection(self._address, self._peer, self._event_loop, self._on_idle)

    def _open_spare(self) -> None:
        spare = self._new_connection()
        self._opening.add(spare)
        spare.open()

    def _take_connection(self) -> Connection:
        while self._idle:
            connection = next(iter(self._idle))
            del self._idle[connection]
            if monotonic() - connection.idle_since_s < _MAX_IDLE_S:
                return connection
            connection.close()
        return self._new_connection()

    def _end_ack_trial(self, reply: Reply) -> None:
        """Nagle's algorithm also lets the first and the closing packet through. Any more show that it is off."""
        self._ack_trial = None
        if not reply.error and 0 < reply.nagle_packets < len(set(reply.times)) - 2:
            self._delays_acks = True
            for connection in self._busy.values():
                connection.set_ack_delay(True)

    def _on_idle(self, connection: Connection) -> None:
        reply, connection.reply = connection.reply, None
        self._opening.discard(connection)
        # A conversation's next turn would take the connection that this one frees, and so always reach the same pod.
        has_next_turn = reply is not None and reply.parts is not None
        renew = self._reuse and self._client_config.balanced_by_connection and has_next_turn
        if renew:
            self._open_spare()
        if connection.closed or not self._reuse or renew:
            connection.close()
            self._idle.pop(connection, None)
        else:
            connection.idle_since_s = monotonic()
            self._idle[connection] = None
        if reply:
            del self._busy[reply]
            if reply is self._ack_trial:
                self._end_ack_trial(reply)
            redact_reply(self._client_config, reply)
            self._on_reply(reply)
