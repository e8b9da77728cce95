"""One HTTP/1.1 connection: opens it, writes each request, and decides whether it can be used again."""

import errno
import ssl
from collections.abc import Callable
from time import time_ns
from typing import Any

from latbench.protocol.address import Address
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind
from latbench.runner.event_loop import NEGLIGIBLE_NS, READ, EventLoop
from latbench.runner.reader import Reader
from latbench.runner.transport import Steps, Transport

_CLIENT_LIMIT_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}


class Connection:
    """`on_idle` is called whenever it has no request: it has just opened, its reply has ended, or it has closed."""

    __slots__ = (
        "_address _descriptor _event_loop _on_idle _peer _reader _steps _transport closed idle_since_s reply".split()
    )

    def __init__(
        self, address: Address, peer: Any, event_loop: EventLoop, on_idle: Callable[["Connection"], None]
    ) -> None:
        self.reply: Reply | None = None
        self.closed = False
        self.idle_since_s = 0.0
        self._address = address
        self._peer = peer
        self._event_loop = event_loop
        self._on_idle = on_idle
        self._transport = Transport()
        self._descriptor = -1
        self._steps: Steps | None = None
        """What is left of connecting or writing, while that waits for the socket."""
        self._reader: Reader | None = None
        """None unless it is open."""

    def open(self) -> None:
        self._run(self._open())

    def send(self, request: bytes, reply: Reply) -> None:
        self.reply = reply
        self._run(self._write_request(request, reply))

    def set_ack_delay(self, is_on: bool) -> None:
        self._transport.delays_acks = is_on

    def fail(self, kind: str, message: str) -> None:
        if self.reply:
            if self._reader:
                self._reader.parse_deferred(self.reply)
            self.reply.fail(kind, message)
        self.close()
        self._on_idle(self)

    def close(self) -> None:
        self._event_loop.unwatch(self._descriptor)
        if self._transport.socket is not None:
            self._transport.socket.close()
        self._descriptor, self._steps, self._reader = -1, None, None
        self.closed = True

    def _run(self, steps: Steps) -> None:
        """Takes the steps until one must wait for the socket, and has the event loop resume them then."""
        try:
            wanted = next(steps, None)
        except OSError as error:
            self._on_socket_error(error)
            return
        if wanted:
            self._steps = steps
            # A server may refuse a request before it has read all of it.
            self._watch(wanted | READ, self._resume)
            return
        if self._steps and self._reader:
            self._steps = None
            self._watch(READ, self._reader.read)
        if not self.reply:
            self._on_idle(self)

    def _watch(self, events: int, handler: Callable[[], None]) -> None:
        self._descriptor = self._transport.socket.fileno()
        self._event_loop.watch(self._descriptor, events, handler)

    def _resume(self) -> None:
        unpolled_ns = self._event_loop.unpolled_ns(self._descriptor, time_ns())
        if self.reply and unpolled_ns > NEGLIGIBLE_NS:
            self.reply.setup_uncertainty_ns += unpolled_ns
        if self._reader:
            self._reader.read()
        if self._steps:
            self._run(self._steps)

    def _on_socket_error(self, error: OSError) -> None:
        if isinstance(error, ssl.SSLCertVerificationError):
            self.fail(ErrorKind.TLS, f"the certificate is not trusted: {error.verify_message}")
        elif isinstance(error, ssl.SSLError):
            self.fail(ErrorKind.TLS, str(error))
        else:
            if error.errno in _CLIENT_LIMIT_ERRNOS:
                kind = ErrorKind.CLIENT_LIMIT
            elif self._reader:
                kind = ErrorKind.DISCONNECTED
            else:
                kind = ErrorKind.CONNECT_FAILED
            self.fail(kind, f"{self._address.host}:{self._address.port}: {error.strerror or error}")

    def _open(self) -> Steps:
        if isinstance(self._peer, OSError):
            raise self._peer.with_traceback(None)
        yield from self._transport.open(self._address, *self._peer)
        self._reader = Reader(self._transport, self._event_loop, self._on_reply_end, self._on_socket_error)
        self._watch(READ, self._reader.read)

    def _write_request(self, request: bytes, reply: Reply) -> Steps:
        transport = self._transport
        if transport.socket is None:
            reply.start_ns = time_ns()
            yield from self._open()
            reply.tls_ns, reply.connect_ns = transport.tls_ns, time_ns() - reply.start_ns
        assert self._reader
        self._reader.reply = reply
        writing = transport.write(transport.encrypt(request))
        reply.start_ns = reply.start_ns or time_ns()
        yield from writing

    def _on_reply_end(self) -> None:
        if reply := self.reply:
            reply.round_trip_us, reply.nagle_packets = self._transport.end_reply()
        is_still_writing = self._steps is not None
        if is_still_writing or not (reply and reply.keep_alive):
            self.close()
        elif self._reader:
            self._reader.reply = None
        self._on_idle(self)
