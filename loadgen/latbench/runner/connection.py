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
from latbench.runner.event_loop import READ, EventLoop, Priority
from latbench.runner.transport import READ_BYTES, Steps, Transport

_read_stamps = Struct("@ll").iter_unpack
# Left to make its own buffer, each read would cut a few bytes from a large block, and the heap would fragment.
_BUFFER = mmap(-1, READ_BYTES)  # a slice of it is bytes, in one step
_BUFFERS = [_BUFFER]
_MAX_DEFERRED_READS = 48
_MAX_DEFERRED_BYTES = 4096
_NEGLIGIBLE_NS = 250_000
_FAST_GAP_NS = 2_000_000
_STAMP_ERROR_NS = 50_000
"""Even a stamped time is off by a few microseconds, which add to those of a late read."""
_CLIENT_LIMIT_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}


def _may_have_overslept(reply: Reply, tokens_before: int) -> bool:
    """Whether the tokens of one read may have come apart, while the poll was slow to wake.

    That matters for a first token, and in a stream so fast that its usual gap fits into one wait of the poll.
    """
    times = reply.times
    if len(times) - tokens_before < 2:
        return False
    return not tokens_before or (times[-1] - times[0]) / (len(times) - 1) < _FAST_GAP_NS


class Connection:
    """`on_idle` is called whenever it has no request: it has just opened, its reply has ended, or it has closed."""

    __slots__ = (
        "_address _deferred_reads _deferred_stamps _descriptor _event_loop _is_open _on_idle _peer _reads_to_defer"
        " _socket _steps _tls _transport closed delays_acks idle_since_s reply"
    ).split()

    def __init__(
        self, address: Address, peer: Any, event_loop: EventLoop, on_idle: Callable[["Connection"], None]
    ) -> None:
        self.reply: Reply | None = None
        self.closed = self.delays_acks = self._is_open = False
        self.idle_since_s = 0.0
        self._address = address
        self._peer = peer
        self._event_loop = event_loop
        self._on_idle = on_idle
        self._transport = Transport()
        self._descriptor = -1
        self._steps: Steps | None = None
        """What is left of connecting or writing, while that waits for the socket."""
        self._deferred_reads: list[bytes] = []
        """Reads of one event each, which are not parsed yet."""
        self._deferred_stamps: list[bytes] = []
        self._reads_to_defer = 0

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
        self._event_loop.unwatch(self._descriptor)
        if self._transport.socket is not None:
            self._transport.socket.close()
        self._descriptor, self._steps = -1, None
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
        if self._steps:
            self._steps = None
            self._watch(READ, self._read)
        if not self.reply:
            self._on_idle(self)

    def _watch(self, events: int, handler: Callable[[], None]) -> None:
        self._descriptor = self._transport.socket.fileno()
        self._event_loop.watch(self._descriptor, events, handler)

    def _resume(self) -> None:
        unpolled_ns = self._event_loop.unpolled_ns(self._descriptor, time_ns())
        if self.reply and unpolled_ns > _NEGLIGIBLE_NS:
            self.reply.setup_uncertainty_ns += unpolled_ns
        if self._is_open:
            self._read()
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
            elif self._is_open:
                kind = ErrorKind.DISCONNECTED
            else:
                kind = ErrorKind.CONNECT_FAILED
            self.fail(kind, f"{self._address.host}:{self._address.port}: {error.strerror or error}")

    def _open(self) -> Steps:
        if isinstance(self._peer, OSError):
            raise self._peer.with_traceback(None)
        yield from self._transport.open(self._address, *self._peer)
        self._is_open = True
        self._socket, self._tls = self._transport.socket, self._transport.tls
        self._watch(READ, self._read)

    def _write_request(self, request: bytes, reply: Reply) -> Steps:
        transport = self._transport
        if transport.socket is None:
            reply.start_ns = time_ns()
            yield from self._open()
            reply.tls_ns, reply.connect_ns = transport.tls_ns, time_ns() - reply.start_ns
        writing = transport.write(transport.encrypt(request))
        reply.start_ns = reply.start_ns or time_ns()
        yield from writing

    def _read(self) -> None:
        """The hot path: one call for each token."""
        try:
            size, stamps, _, _ = self._socket.recvmsg_into(_BUFFERS, 64)
            data = _BUFFER[:size]
            if self._tls and data and not (data := self._transport.decrypt(self._tls, data)):
                self._transport.reads += 1
                return
        except BlockingIOError:
            return
        except OSError as error:
            self._on_socket_error(error)
            return
        # Parsing a stream's events in a row is much cheaper than each on its own, with the processor's cache cold.
        # A read that is one whole event in one HTTP chunk can wait: it has its stamp, and cannot end the reply.
        # Such a read's first blank line is followed only by the chunk's closing CRLF.
        if self._reads_to_defer and stamps and 0 < data.find(b"\n\n") == len(data) - 4 < _MAX_DEFERRED_BYTES:
            self._reads_to_defer -= 1
            self._deferred_reads.append(data)
            self._deferred_stamps.append(stamps[0][2])
        else:
            self._handle_read(data, stamps)

    def _handle_read(self, data: bytes, stamps: list[tuple[int, int, bytes]]) -> None:
        self._transport.reads += 1
        if reply := self.reply:
            self._parse_deferred(reply)
            self._parse(reply, data, stamps)
            self._plan_reads(reply)
            if not reply.done:
                return
            reply.round_trip_us, reply.acks_sent = self._transport.end_reply()
        is_still_writing = self._steps is not None
        if is_still_writing or not (reply and reply.keep_alive):
            self.close()
        self._on_idle(self)

    def _plan_reads(self, reply: Reply) -> None:
        """Sets the socket's priority, and how many reads may wait to be parsed before that is looked at again."""
        if tokens := reply.tokens_until_urgent:
            priority = Priority.SAMPLED if reply.sampled else Priority.ORDINARY
            self._reads_to_defer = min(tokens - 1, _MAX_DEFERRED_READS)
        else:
            priority = Priority.URGENT
            self._reads_to_defer = _MAX_DEFERRED_READS if reply.times and not reply.done else 0
        self._event_loop.set_priority(self._descriptor, priority)
        if self.delays_acks and reply.times and not reply.done:
            self._transport.delay_acks()

    def _parse_deferred(self, reply: Reply) -> None:
        if self._deferred_reads:
            stamps = _read_stamps(b"".join(self._deferred_stamps))
            times_ns = [seconds * 1_000_000_000 + nanoseconds for seconds, nanoseconds in stamps]
            reply.feed_events(self._deferred_reads, times_ns)
            self._transport.reads += len(times_ns)
            self._deferred_reads.clear()
            self._deferred_stamps.clear()

    def _parse(self, reply: Reply, data: bytes, stamps: list[tuple[int, int, bytes]]) -> None:
        tokens_before, events_before = len(reply.times), reply.events
        if not data:
            reply.closed()
        elif stamps:
            [(seconds, nanoseconds)] = _read_stamps(stamps[0][2])
            reply.feed(data, seconds * 1_000_000_000 + nanoseconds)
            if reply.events - events_before > 1:
                self._check_for_merging(reply, tokens_before)
        else:
            reply.feed(data, time_ns())
            self._event_loop.note_unstamped_read()
            if (unpolled_ns := self._event_loop.unpolled_ns(self._descriptor, reply.now_ns)) > _NEGLIGIBLE_NS:
                reply.mark_late_read(tokens_before, unpolled_ns, stamped=False)

    def _check_for_merging(self, reply: Reply, tokens_before: int) -> None:
        """A read carries only its last packet's stamp. The kernel's count tells whether there was more than one."""
        unpolled_ns = self._event_loop.unpolled_ns(
            self._descriptor, reply.now_ns, _may_have_overslept(reply, tokens_before)
        )
        if unpolled_ns <= _NEGLIGIBLE_NS:
            return
        # A stream that has been read late before is not worth the system call, unless it has a priority.
        assume_merged = reply.untimed_gaps and not self._event_loop.priority_of(self._descriptor)
        is_merged = assume_merged or self._transport.has_merged()
        if is_merged and reply.mark_late_read(tokens_before, unpolled_ns + _STAMP_ERROR_NS):
            self._event_loop.note_merged_read(unpolled_ns)
