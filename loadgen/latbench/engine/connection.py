"""One HTTP/1.1 connection, read in event-loop callbacks with the kernel's arrival time for each packet."""

import _socket  # not patched by gevent: nothing here may block
import errno
import os
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from struct import Struct
from time import time_ns
from typing import Any

from latbench.engine.pulse import Pulse
from latbench.wire.address import Address
from latbench.wire.reply import Reply

_LINUX = sys.platform == "linux"
_SO_TIMESTAMPNS = 35
_read_stamp = Struct("@ll").unpack
_TCP_INFO = Struct("=148xII")  # tcpi_min_rtt, tcpi_data_segs_in
_READ, _WRITE = 1, 2
_READ_BYTES = 1 << 16
_MOST_UNPARSED = 24
_NEGLIGIBLE_NS = 250_000
_OUR_LIMITS = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}
Steps = Iterator[int]
"""Work that yields what it waits for: a readable or a writable socket."""


class Connection:
    """`on_rest` is called whenever it has nothing in hand: it is ready, its reply has ended, or it has closed."""

    __slots__ = (
        "_address _incoming _on_rest _outgoing _packets _peer _pulse _reader _socket _steps _tls _tls_ns _unparsed"
        " _urgent _waiter closed reply rested_s"
    ).split()

    def __init__(self, address: Address, peer: Any, pulse: Pulse, on_rest: Callable[["Connection"], None]) -> None:
        self.reply: Reply | None = None
        self.closed = self._urgent = False
        self.rested_s = 0.0
        self._address, self._peer, self._pulse, self._on_rest = address, peer, pulse, on_rest
        self._socket: Any = None
        self._reader: Any = None
        self._waiter: Any = None
        self._steps: Steps | None = None
        self._tls: ssl.SSLObject | None = None
        self._packets = 0
        self._tls_ns = 0
        self._unparsed: list[tuple[bytes, bytes]] | None = None
        """Reads of one event each, with their stamps. None until the reply's first token."""

    def open(self) -> None:
        self._run(self._open())

    def send(self, request: bytes, reply: Reply) -> None:
        self.reply, self._unparsed = reply, None
        self._run(self._deliver(request, reply))

    def fail(self, kind: str, message: str) -> None:
        if self.reply:
            self._catch_up(self.reply)
            self.reply.fail(kind, message)
        self.close()
        self._on_rest(self)

    def close(self) -> None:
        self._urge(False)
        for part in (self._waiter, self._reader, self._socket):
            if part is not None:
                part.close()
        self._waiter = self._reader = self._socket = self._steps = None
        self.closed = True

    def _urge(self, urgent: bool) -> None:
        if urgent and not self._urgent:
            self._pulse.urgent.register(self._socket.fileno(), _READ, self._read)
        elif self._urgent and not urgent:
            self._pulse.urgent.unregister(self._socket.fileno())
        self._urgent = urgent

    def _run(self, steps: Steps) -> None:
        self._steps = steps
        try:
            wanted = next(steps, None)
        except OSError as error:
            self._broke(error)
            return
        if wanted:
            self._waiter = self._pulse.loop.io(self._socket.fileno(), wanted)
            self._waiter.start(self._resume, steps)
            return
        self._steps = None
        if not self.reply:
            self._on_rest(self)

    def _resume(self, steps: Steps) -> None:
        self._waiter.close()
        self._waiter = None
        if self.reply and (blind_ns := self._pulse.blind_ns(time_ns())) > _NEGLIGIBLE_NS:
            self.reply.setup_doubt_ns += blind_ns
        self._run(steps)

    def _broke(self, error: OSError) -> None:
        if isinstance(error, ssl.SSLCertVerificationError):
            self.fail("TLS", f"the certificate is not trusted: {error.verify_message}")
        elif isinstance(error, ssl.SSLError):
            self.fail("TLS", str(error))
        else:
            kind = "ClientLimit" if error.errno in _OUR_LIMITS else "Disconnected" if self._reader else "ConnectFailed"
            self.fail(kind, f"{self._address.host}:{self._address.port}: {error.strerror or error}")

    def _deliver(self, request: bytes, reply: Reply) -> Steps:
        if self._socket is None:
            reply.start_ns = time_ns()
            yield from self._open()
            reply.tls_ns, reply.connect_ns = self._tls_ns, time_ns() - reply.start_ns
        if self._tls:
            self._tls.write(request)
            request = self._outgoing.read()
        yield from self._write(request, reply)
        self._urge(True)
        reply.round_trip_us = self._tcp_info()[0]

    def _write(self, data: bytes, reply: Reply | None = None) -> Steps:
        rest, send = memoryview(data), self._socket.send
        while rest:
            try:
                if reply and not reply.start_ns:
                    reply.start_ns = time_ns()
                rest = rest[send(rest) :]
            except BlockingIOError:
                yield _WRITE

    def _receive(self) -> bytes:
        self._packets += 1
        if data := self._socket.recv(_READ_BYTES):
            return bytes(data)
        raise ConnectionError("closed before the connection was set up")

    def _open(self) -> Steps:
        if isinstance(self._peer, OSError):
            raise self._peer.with_traceback(None)
        family, peer = self._peer
        self._socket = _socket.socket(family, socket.SOCK_STREAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if _LINUX:
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        while (code := self._socket.connect_ex(peer)) not in (0, errno.EISCONN):
            if code == errno.EALREADY:
                yield _WRITE
            elif code != errno.EINPROGRESS:
                raise OSError(code, os.strerror(code))
        if self._address.tunnel:
            yield from self._tunnel(self._address.tunnel)
        if self._address.tls:
            began_ns = time_ns()
            yield from self._shake_hands(self._address.tls)
            self._tls_ns = time_ns() - began_ns
        self._reader = self._pulse.loop.io(self._socket.fileno(), _READ)
        self._reader.start(self._read)

    def _tunnel(self, request: bytes) -> Steps:
        yield from self._write(request)
        answer = b""
        while b"\r\n\r\n" not in answer and len(answer) < _READ_BYTES:
            yield _READ
            answer += self._receive()
        if answer[8:10] != b" 2":
            raise ConnectionError(f"the proxy answered {answer.splitlines()[0].decode(errors='replace')}")

    def _shake_hands(self, context: ssl.SSLContext) -> Steps:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=self._address.server_name)
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                yield from self._write(self._outgoing.read())
            yield _READ
            self._incoming.write(self._receive())
        yield from self._write(self._outgoing.read())

    def _decrypt(self, tls: ssl.SSLObject, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending and (record := tls.read(_READ_BYTES)):
                plain += record
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        return plain

    def _read(self) -> None:
        pulse = self._pulse
        pulse.reads_to_peek -= 1
        if not pulse.reads_to_peek:
            pulse.peek()
            if self.closed:
                return
        try:
            data, stamps, _, _ = self._socket.recvmsg(_READ_BYTES, 64)
            self._packets += 1
            if data and self._tls and not (data := self._decrypt(self._tls, data)):
                return
        except BlockingIOError:
            return
        except OSError as error:
            self._broke(error)
            return
        # Parsing a stream's events in a row is much cheaper than each on its own, with the processor's cache cold.
        # A read that is one whole event in one HTTP chunk can wait: it has its stamp, and cannot end the reply.
        unparsed = self._unparsed
        if (
            unparsed is not None
            and stamps
            and len(unparsed) < _MOST_UNPARSED
            and data.find(b"\n\n") == len(data) - 4 > 0
        ):
            unparsed.append((data, stamps[0][2]))
            return
        if reply := self.reply:
            self._catch_up(reply)
            self._parse(reply, data, stamps)
            self._urge(reply.is_urgent)
            if not reply.done:
                self._unparsed = [] if reply.times else None
                return
        if self._steps or not (reply and reply.keep_alive):
            self.close()
        self._unparsed = None
        self._on_rest(self)

    def _catch_up(self, reply: Reply) -> None:
        for data, stamp in self._unparsed or ():
            seconds, nanoseconds = _read_stamp(stamp)
            reply.feed(data, seconds * 1_000_000_000 + nanoseconds)

    def _parse(self, reply: Reply, data: bytes, stamps: list[tuple[int, int, bytes]]) -> None:
        tokens, events = len(reply.times), reply.events
        if not data:
            reply.closed()
        elif stamps:
            seconds, nanoseconds = _read_stamp(stamps[0][2])
            reply.feed(data, seconds * 1_000_000_000 + nanoseconds)
            if reply.events - events > 1:
                self._check_for_merging(reply, tokens)
        else:
            reply.feed(data, time_ns())
            self._pulse.unstamped_reads += 1
            if (blind_ns := self._pulse.blind_ns(reply.now_ns, self._urgent)) > _NEGLIGIBLE_NS:
                reply.blur(tokens, blind_ns, stamped=False)

    def _check_for_merging(self, reply: Reply, tokens: int) -> None:
        """A read carries only its last packet's stamp. The kernel's count tells whether there was more than one."""
        if (blind_ns := self._pulse.blind_ns(reply.now_ns, self._urgent)) > _NEGLIGIBLE_NS:
            if self._urgent or not reply.blurred:
                reads, self._packets = self._packets, self._tcp_info()[1]
                if reads == self._packets:
                    return
            self._pulse.merged_reads += reply.blur(tokens, blind_ns)

    def _tcp_info(self) -> tuple[int, ...]:
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size) if _LINUX else b""
        return _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
