"""One HTTP/1.1 connection, read in event-loop callbacks with the kernel's arrival time for each packet."""

import errno
import ssl
from collections.abc import Callable
from mmap import mmap
from struct import Struct
from time import time_ns
from typing import Any

from latbench.protocol.address import Address
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind
from latbench.runner.loop_monitor import LoopMonitor
from latbench.runner.transport import READ, READ_BYTES, Steps, Transport

_read_stamp = Struct("@ll").unpack
# Left to make its own buffer, each read would cut a few bytes from a large block, and the heap would fragment.
_BUFFER = mmap(-1, READ_BYTES)  # a slice of it is bytes, in one step
_BUFFERS = [_BUFFER]
_MAX_UNPARSED_READS = 24
_MAX_UNPARSED_BYTES = 4096
_NEGLIGIBLE_NS = 250_000
_CLIENT_LIMIT_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}


class Connection:
    """`on_idle` is called whenever it has no request: it has just opened, its reply has ended, or it has closed."""

    __slots__ = (
        "_address _on_idle _peer _loop_monitor _reader _transport _unparsed _urgent _waiter closed reply idle_since_s"
    ).split()

    def __init__(
        self, address: Address, peer: Any, loop_monitor: LoopMonitor, on_idle: Callable[["Connection"], None]
    ) -> None:
        self.reply: Reply | None = None
        self.closed = self._urgent = False
        self.idle_since_s = 0.0
        self._address = address
        self._peer = peer
        self._loop_monitor = loop_monitor
        self._on_idle = on_idle
        self._transport = Transport()
        self._reader: Any = None
        self._waiter: Any = None
        self._unparsed: list[tuple[bytes, bytes]] | None = None
        """Reads of one event each, with their stamps. None until the reply's first token."""

    def open(self) -> None:
        self._run(self._open())

    def send(self, request: bytes, reply: Reply) -> None:
        self.reply = reply
        self._run(self._write_request(request, reply))

    def fail(self, kind: str, message: str) -> None:
        if self.reply:
            self._parse_deferred(self.reply)
            self.reply.fail(kind, message)
        self.close()
        self._on_idle(self)

    def close(self) -> None:
        self._set_priority(False)
        for part in (self._waiter, self._reader, self._transport.socket):
            if part is not None:
                part.close()
        self._waiter = self._reader = None
        self.closed = True

    def _set_priority(self, urgent: bool) -> None:
        """An urgent socket is also read in the middle of a long turn of the event loop."""
        if urgent and not self._urgent:
            self._loop_monitor.urgent.register(self._transport.socket.fileno(), READ, self._read)
        elif self._urgent and not urgent:
            self._loop_monitor.urgent.unregister(self._transport.socket.fileno())
        self._urgent = urgent

    def _run(self, steps: Steps) -> None:
        """Takes the steps until one must wait for the socket, and has the event loop resume them then."""
        try:
            wanted = next(steps, None)
        except OSError as error:
            self._on_socket_error(error)
            return
        if wanted:
            self._waiter = self._loop_monitor.loop.io(self._transport.socket.fileno(), wanted)
            self._waiter.start(self._resume, steps)
        elif not self.reply:
            self._on_idle(self)

    def _resume(self, steps: Steps) -> None:
        self._waiter.close()
        self._waiter = None
        if self.reply and (unpolled_ns := self._loop_monitor.unpolled_ns(time_ns())) > _NEGLIGIBLE_NS:
            self.reply.setup_uncertainty_ns += unpolled_ns
        self._run(steps)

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
        self._reader = self._loop_monitor.loop.io(self._transport.socket.fileno(), READ)
        self._reader.start(self._read)

    def _write_request(self, request: bytes, reply: Reply) -> Steps:
        transport = self._transport
        if transport.socket is None:
            reply.start_ns = time_ns()
            yield from self._open()
            reply.tls_ns, reply.connect_ns = transport.tls_ns, time_ns() - reply.start_ns
        writing = transport.write(transport.encrypt(request))
        reply.start_ns = reply.start_ns or time_ns()
        yield from writing
        self._set_priority(True)

    def _read(self) -> None:
        """The hot path: one call for each token."""
        loop_monitor, transport = self._loop_monitor, self._transport
        loop_monitor.reads_until_urgent_poll -= 1
        if not loop_monitor.reads_until_urgent_poll:
            loop_monitor.poll_urgent()
            if self.closed:
                return
        try:
            size, stamps, _, _ = transport.socket.recvmsg_into(_BUFFERS, 64)
            data = _BUFFER[:size]
            transport.reads += 1
            if transport.tls and data and not (data := transport.decrypt(transport.tls, data)):
                return
        except BlockingIOError:
            return
        except OSError as error:
            self._on_socket_error(error)
            return
        # Parsing a stream's events in a row is much cheaper than each on its own, with the processor's cache cold.
        # A read that is one whole event in one HTTP chunk can wait: it has its stamp, and cannot end the reply.
        unparsed = self._unparsed
        # Such a read's first blank line is followed only by the chunk's closing CRLF.
        if (
            unparsed is not None
            and stamps
            and len(unparsed) < _MAX_UNPARSED_READS
            and 0 < data.find(b"\n\n") == len(data) - 4 < _MAX_UNPARSED_BYTES
        ):
            unparsed.append((data, stamps[0][2]))
        else:
            self._handle_read(data, stamps)

    def _handle_read(self, data: bytes, stamps: list[tuple[int, int, bytes]]) -> None:
        if reply := self.reply:
            self._parse_deferred(reply)
            self._parse(reply, data, stamps)
            self._set_priority(reply.is_urgent)
            if not reply.done:
                self._unparsed = [] if reply.times else None
                return
            reply.round_trip_us = self._transport.end_reply()
        is_still_writing = self._waiter is not None
        if is_still_writing or not (reply and reply.keep_alive):
            self.close()
        self._on_idle(self)

    def _parse_deferred(self, reply: Reply) -> None:
        for data, stamp in self._unparsed or ():
            seconds, nanoseconds = _read_stamp(stamp)
            reply.feed(data, seconds * 1_000_000_000 + nanoseconds)
        self._unparsed = None

    def _parse(self, reply: Reply, data: bytes, stamps: list[tuple[int, int, bytes]]) -> None:
        tokens_before, events_before = len(reply.times), reply.events
        if not data:
            reply.closed()
        elif stamps:
            seconds, nanoseconds = _read_stamp(stamps[0][2])
            reply.feed(data, seconds * 1_000_000_000 + nanoseconds)
            if reply.events - events_before > 1:
                self._check_for_merging(reply, tokens_before)
        else:
            reply.feed(data, time_ns())
            self._loop_monitor.unstamped_reads += 1
            if (unpolled_ns := self._loop_monitor.unpolled_ns(reply.now_ns, self._urgent)) > _NEGLIGIBLE_NS:
                reply.mark_late_read(tokens_before, unpolled_ns, stamped=False)

    def _check_for_merging(self, reply: Reply, tokens_before: int) -> None:
        """A read carries only its last packet's stamp. The kernel's count tells whether there was more than one."""
        # A first token that comes with the second is the one sign of a poll that was slow to wake.
        overslept = not tokens_before and len(reply.times) > 1
        unpolled_ns = self._loop_monitor.unpolled_ns(reply.now_ns, self._urgent, overslept)
        if unpolled_ns <= _NEGLIGIBLE_NS:
            return
        # A stream that has been read late before is not worth the system call, unless it is urgent.
        assume_merged = reply.untimed_gaps and not self._urgent
        if assume_merged or self._transport.has_merged():
            self._loop_monitor.merged_reads += reply.mark_late_read(tokens_before, unpolled_ns)
