"""Parses one HTTP reply into lines, however its bytes are split, with limits on its size. It runs for every token."""

from typing import ClassVar

import httptools

from latbench.protocol.apis import CHAT, Api
from latbench.protocol.error_replies import RETRY_HEADERS, error_message_in, retry_after_s
from latbench.protocol.tokens import DEFAULT_TOLERANCE, MAX_ERROR_BYTES, NO_TIMES, TokenTimer
from latbench.reasons import ErrorKind, http_error_kind

_MAX_EVENT_BYTES = 8 << 20
_MAX_BYTES_PER_TOKEN = 8 << 10  # enough even for 20 log probabilities a token
_MAX_HEAD_BYTES = 64 << 10
_MAX_ALL_BUFFERED_BYTES = 128 << 20
_LINE_FEED = ord("\n")


class Reply(TokenTimer):
    """One reply. The connection feeds it bytes, and the HTTP parser calls its `on_` methods."""

    __slots__ = (
        "_buffer _bytes_left _chunks _expects_stream _is_one_piece _may_be_stream _min_bytes_left _parser"
        " _retry_headers connect_ns cookies keep_alive nagle_packets on_body round_trip_us setup_uncertainty_ns"
        " start_ns status tls_ns"
    ).split()

    _all_buffered_bytes: ClassVar[int] = 0
    """Counted over the whole process, because a limit for each reply alone would grow with the number of streams."""

    def __init__(
        self,
        streamed: bool,
        max_tokens: int,
        keep_parts: bool = False,
        keep_id: bool = False,
        tolerance: tuple[int, float] = DEFAULT_TOLERANCE,
        api: Api = CHAT,
    ) -> None:
        super().__init__(max_tokens, keep_parts, keep_id, tolerance, api)
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # as the parser's callback, this runs no Python code for a chunk
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._bytes_left = _MAX_EVENT_BYTES + _MAX_BYTES_PER_TOKEN * max_tokens
        # How low _bytes_left may fall before the next byte of the body. This limits headers and framing.
        self._min_bytes_left = self._bytes_left - _MAX_HEAD_BYTES
        self._expects_stream = self._may_be_stream = streamed
        self._is_one_piece = True  # until the body proves to be a stream
        self._buffer = bytearray()
        self._retry_headers: dict[bytes, bytes] = {}
        self.cookies: list[bytes] = []
        """The values of its Set-Cookie headers."""
        self.status, self.keep_alive = 0, False
        self.start_ns = self.connect_ns = self.tls_ns = self.setup_uncertainty_ns = self.round_trip_us = 0
        """The connection fills these in. The uncertainty is how much of its set-up may be the worker's own delay."""
        self.nagle_packets = 0
        """How many packets Nagle's algorithm allows: one for each ACK, and all full ones. 0 if that is not known."""

    @property
    def retry_after_s(self) -> float | None:
        """How long the server asked the client to wait, if it did."""
        return retry_after_s(self._retry_headers, self.now_ns / 1e9)

    def feed(self, data: bytes, now_ns: int) -> None:
        if self._parser is None:
            self.keep_alive = False
            return
        self.now_ns = now_ns
        self._bytes_left -= len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._read_body()
            self.fail(ErrorKind.BAD_REPLY, f"not a valid HTTP/1.1 reply: {error}")
        if self._chunks:
            self._read_body()
        if self._bytes_left < 0:
            self.fail(ErrorKind.BAD_REPLY, "the reply is far larger than the tokens that were asked for")
        elif self._bytes_left < self._min_bytes_left:
            self.fail(ErrorKind.BAD_REPLY, "the reply's headers are over 64 KiB long")

    def feed_events(self, reads: list[bytes], times_ns: list[int]) -> None:
        """Like `feed` for each read, but faster. Each must have one blank line, at the end of its HTTP chunk."""
        joined = b"".join(reads)
        # A chunk's framing has two carriage returns. Any more could be blank lines, which would shift the times.
        if len(reads) < 2 or joined.count(b"\r") != 2 * len(reads):
            for data, now_ns in zip(reads, times_ns, strict=True):
                self.feed(data, now_ns)
            return
        self._times_of_next_events = times = iter(times_ns)
        self.feed(joined, next(times))
        self.now_ns, self._times_of_next_events = times_ns[-1], NO_TIMES

    def fail(self, kind: str, message: str) -> None:
        super().fail(kind, message)
        self.keep_alive = False
        self._free_memory()

    def closed(self) -> None:
        """Call this when the server closes the connection. Some servers end a reply that way."""
        self._end(disconnected=True)

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-encoding" and value != b"identity":
            self.fail(ErrorKind.BAD_REPLY, "the reply is compressed, though that was not asked for")
        elif name in RETRY_HEADERS:
            self._retry_headers[name] = value
        elif name == b"set-cookie":
            self.cookies.append(value)

    def on_headers_complete(self) -> None:
        if self._parser:
            self.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self._chunks:
            self._read_body()
        if self._parser and self.status >= 200:
            self.keep_alive = self._parser.should_keep_alive()
            self._end()

    def _read_body(self) -> None:
        chunks = self._chunks
        body = chunks[0] if len(chunks) == 1 else b"".join(chunks)
        chunks.clear()
        self._min_bytes_left = self._bytes_left - _MAX_HEAD_BYTES
        if self._is_one_piece and not self._is_stream(body):
            self._add_to_buffer(body)
            if self.status > 200 and len(self._buffer) > MAX_ERROR_BYTES:
                self._end()
        elif body and body[-1] == _LINE_FEED and not self._buffer:
            self._read_lines(body.splitlines())
        else:
            self._read_lines(self._complete_lines(body).splitlines())

    def _is_stream(self, body: bytes) -> bool:
        """The body's first character decides, since proxies label streams application/json."""
        if self._may_be_stream and self.status == 200 and body.strip():
            self._may_be_stream = False
            self._is_one_piece = body.lstrip().startswith((b"{", b"["))
        return not self._is_one_piece

    def _complete_lines(self, chunk: bytes) -> bytes:
        """The lines that this chunk completes. What follows the last line ending is buffered."""
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if not end:
            self._add_to_buffer(chunk)
            if len(self._buffer) > _MAX_EVENT_BYTES:
                self.fail(ErrorKind.BAD_REPLY, "an event is over 8 MiB long")
            return b""
        lines = self._take_buffer() + chunk[:end]
        self._add_to_buffer(chunk[end:])
        return lines

    def _add_to_buffer(self, data: bytes) -> None:
        if not self.done:
            self._buffer += data
            Reply._all_buffered_bytes += len(data)
            # A reply that holds little is not the one at fault.
            if Reply._all_buffered_bytes > _MAX_ALL_BUFFERED_BYTES and len(self._buffer) > _MAX_HEAD_BYTES:
                self.fail(ErrorKind.BAD_REPLY, "this worker's replies hold over 128 MiB of unfinished events")

    def _take_buffer(self) -> bytes:
        buffered = bytes(self._buffer)
        self._buffer = bytearray()
        Reply._all_buffered_bytes -= len(buffered)
        return buffered

    def _end(self, disconnected: bool = False) -> None:
        if self.done:
            return
        if self.status > 200:
            message = error_message_in(self._buffer) or "the reply has no body"
            self.error = http_error_kind(self.status), message
        elif self._buffer and self._is_one_piece:
            self._read_whole(self._take_buffer())
            if self._expects_stream and self.finish_reason:
                self.error = (
                    ErrorKind.NOT_STREAMED,
                    "the server sent the reply in one piece; set workload.stream to false",
                )
        elif self._buffer and not disconnected:
            self._read_lines([self._take_buffer()])
        self._finish(disconnected)
        self._free_memory()

    def _read_whole(self, body: bytes) -> None:
        self._read_lines([b"data:" + body])

    def _free_memory(self) -> None:
        self._parser = None  # it points back here, and a cycle would wait for the garbage collector
        self._take_buffer()
