"""A socket that never blocks: connecting, a proxy's tunnel, TLS, and what the kernel knows about it."""

import _socket  # not patched by gevent: nothing here may block
import errno
import os
import socket
import ssl
import sys
from collections.abc import Generator, Iterator
from contextlib import suppress
from struct import Struct
from time import time_ns
from typing import Any

from latbench.protocol.address import Address
from latbench.runner.event_loop import READ, WRITE

READ_BYTES = 1 << 16
_RECEIVE_BUFFER_BYTES = 4 << 20
_LINUX = sys.platform == "linux"
_SO_TIMESTAMPNS = 35
# tcpi_snd_mss, tcpi_bytes_received, tcpi_segs_out, tcpi_min_rtt, tcpi_data_segs_in, tcpi_data_segs_out
_TCP_INFO = Struct("=16xI108xQI8xIII")
Steps = Iterator[int]
"""Work that yields what it waits for: a readable or a writable socket."""


class Transport:
    """TLS runs through memory buffers, so that the socket is still read with the kernel's stamps."""

    __slots__ = "_incoming _nagle_packets _outgoing delays_acks reads socket tls tls_ns".split()

    def __init__(self) -> None:
        self.socket: Any = None
        self.tls: ssl.SSLObject | None = None
        self.tls_ns = self._nagle_packets = 0
        self.delays_acks = False
        self.reads = 0
        """Whoever reads the socket counts it here, for `has_merged`."""

    def open(self, address: Address, family: int, peer: Any) -> Steps:
        self.socket = _socket.socket(family, socket.SOCK_STREAM)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if _LINUX:
            self.socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            self._enlarge_receive_buffer()
        while (code := self.socket.connect_ex(peer)) not in (0, errno.EISCONN):
            if code == errno.EALREADY:
                yield WRITE
            elif code != errno.EINPROGRESS:
                raise OSError(code, os.strerror(code))
        if address.tunnel:
            yield from self._tunnel(address.tunnel)
        if address.tls:
            began_ns = time_ns()
            yield from self._handshake(address.tls, address.server_name)
            self.tls_ns = time_ns() - began_ns

    def write(self, data: bytes) -> Steps:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                yield WRITE

    def encrypt(self, plain: bytes) -> bytes:
        if not self.tls:
            return plain
        self.tls.write(plain)
        return self._outgoing.read()

    def decrypt(self, tls: ssl.SSLObject, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending:
                if not (record := tls.read(READ_BYTES)):
                    raise ssl.SSLZeroReturnError
                plain += record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            # The server has closed TLS, and may wait for us before it closes TCP. This makes the next read the last.
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RD)
        return plain

    def has_merged(self) -> bool:
        """Whether more packets came than there were reads, since the last time of asking."""
        _, _, _, _, packets, _ = self._tcp_info()
        has_merged = packets != self.reads
        self.reads = packets
        return has_merged

    def renew_ack_delay(self) -> None:
        """Acknowledging a packet costs more than reading it. The kernel ends the delay after a pause of 40 ms."""
        if self.delays_acks and _LINUX:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def end_reply(self) -> tuple[int, int]:
        """Forgets the merged reads so far. Returns the least round trip in microseconds, and `Reply.nagle_packets`."""
        full_packet_bytes, received_bytes, sent, round_trip_us, self.reads, sent_with_data = self._tcp_info()
        acks, full_packets = sent - sent_with_data, received_bytes // (full_packet_bytes or 1)
        before, self._nagle_packets = self._nagle_packets, acks + full_packets
        return round_trip_us, self._nagle_packets - before

    def _enlarge_receive_buffer(self) -> None:
        """Lets a large reply arrive whole, and so get its true time, while the worker is busy with another.

        Linux grows the buffer to fit a low-water mark, and keeps that size. SO_RCVBUF is usually capped at 208 KiB.
        """
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _RECEIVE_BUFFER_BYTES)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    def _tcp_info(self) -> tuple[int, ...]:
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size) if _LINUX else b""
        return _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))

    def _receive(self) -> Generator[int, None, bytes]:
        while True:
            try:
                data: bytes = self.socket.recv(READ_BYTES)
                break
            except BlockingIOError:
                yield READ
        self.reads += 1
        if not data:
            raise ConnectionError("closed before the connection was set up")
        return data

    def _tunnel(self, request: bytes) -> Steps:
        yield from self.write(request)
        answer = b""
        while b"\r\n\r\n" not in answer and len(answer) < READ_BYTES:
            answer += yield from self._receive()
        after_version = answer[len(b"HTTP/1.1") :]
        if not after_version.startswith(b" 2"):
            raise ConnectionError(f"the proxy answered {answer.splitlines()[0].decode(errors='replace')}")

    def _handshake(self, context: ssl.SSLContext, server_name: str) -> Steps:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        while True:
            try:
                self.tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                yield from self.write(self._outgoing.read())
            self._incoming.write((yield from self._receive()))
        yield from self.write(self._outgoing.read())
