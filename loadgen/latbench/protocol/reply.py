"""Reads one HTTP reply into events, however its bytes are split, and within limits. This is the hot path."""

from typing import ClassVar

import httptools

from latbench.protocol.apis import CHAT, Api
from latbench.protocol.events import error_message_in
from latbench.protocol.retry_after import RETRY_HEADERS, retry_after_s
from latbench.protocol.tokens import DEFAULT_TOLERANCE, ERROR_BYTES, TokenTimer

# Generous even for 20 log probabilities a token. No server can make a reply hold more than this.
_SPARE_BYTES = 8 << 20
_BYTES_PER_TOKEN = 8 << 10
_HEAD_BYTES = 64 << 10
_ALL_HELD_BYTES = 128 << 20
_LINE_FEED = ord("\n")


class Reply(TokenTimer):
    __slots__ = (
        "_budget _chunks _head_end _held _may_be_stream _parser _retry_headers _streamed _whole connect_ns keep_alive"
        " on_body round_trip_us setup_uncertainty_ns start_ns status tls_ns"
    ).split()

    _all_held_bytes: ClassVar[int] = 0
    """Over the whole process: a limit for each reply alone would grow with the number of streams."""

    def __init__(
        self,
        streamed: bool,
        most_tokens: int,
        keep_parts: bool = False,
        keep_id: bool = False,
        tolerance: tuple[int, float] = DEFAULT_TOLERANCE,
        api: Api = CHAT,
    ) -> None:
        super().__init__(most_tokens, keep_parts, keep_id, tolerance, api)
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # the parser's callback, which so runs no Python for each chunk
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._budget = _SPARE_BYTES + _BYTES_PER_TOKEN * most_tokens
        self._head_end = self._budget - _HEAD_BYTES  # how low the budget may fall before the next byte of the body
        self._streamed = self._may_be_stream = streamed
        self._whole = True  # until the body proves to be a stream
        self._held = bytearray()
        self._retry_headers: dict[bytes, bytes] = {}
        self.status, self.keep_alive = 0, False
        self.start_ns = self.connect_ns = self.tls_ns = self.setup_uncertainty_ns = self.round_trip_us = 0
        """The connection fills these in. The uncertainty is how much of its set-up may be the worker's own delay."""

    @property
    def retry_after_s(self) -> float | None:
        """How long the server asked to be left alone, if it did."""
        return retry_after_s(self._retry_headers, self.now_ns / 1e9)

    def feed(self, data: bytes, now_ns: int) -> None:
        if self._parser is None:
            self.keep_alive = False
            return
        self.now_ns = now_ns
        self._budget -= len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._read_body()
            self.fail("BadReply", f"not a valid HTTP/1.1 reply: {error}")
        if self._chunks:
            self._read_body()
        if self._budget < 0:
            self.fail("BadReply", "the reply is far larger than the tokens that were asked for")
        elif self._budget < self._head_end:
            self.fail("BadReply", "the reply's headers are over 64 KiB long")

    def fail(self, kind: str, message: str) -> None:
        super().fail(kind, message)
        self.keep_alive = False
        self._let_go()

    def closed(self) -> None:
        """The server hung up, which is how some end a reply."""
        self._conclude(cut=True)

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-encoding" and value != b"identity":
            self.fail("BadReply", "the reply is compressed, though that was not asked for")
        elif name in RETRY_HEADERS:
            self._retry_headers[name] = value

    def on_headers_complete(self) -> None:
        if self._parser:
            self.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self._chunks:
            self._read_body()
        if self._parser and self.status >= 200:
            self.keep_alive = self._parser.should_keep_alive()
            self._conclude()

    def _read_body(self) -> None:
        chunks = self._chunks
        body = chunks[0] if len(chunks) == 1 else b"".join(chunks)
        chunks.clear()
        self._head_end = self._budget - _HEAD_BYTES
        if self._whole and not self._opens_stream(body):
            self._hold(body)
            if self.status > 200 and len(self._held) > ERROR_BYTES:
                self._conclude()
        elif body and body[-1] == _LINE_FEED and not self._held:
            self._read_lines(body.splitlines())
        else:
            self._read_lines(self._whole_lines(body).splitlines())

    def _opens_stream(self, body: bytes) -> bool:
        """The body's first character decides, since proxies label streams application/json."""
        if self._may_be_stream and self.status == 200 and body.strip():
            self._may_be_stream = False
            self._whole = body.lstrip().startswith((b"{", b"["))
        return not self._whole

    def _whole_lines(self, chunk: bytes) -> bytes:
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if not end:
            self._hold(chunk)
            if len(self._held) > _SPARE_BYTES:
                self.fail("BadReply", "an event is over 8 MiB long")
            return b""
        lines = self._release() + chunk[:end]
        self._hold(chunk[end:])
        return lines

    def _hold(self, data: bytes) -> None:
        if not self.done:
            self._held += data
            Reply._all_held_bytes += len(data)
            # A reply that holds little is not the one at fault.
            if Reply._all_held_bytes > _ALL_HELD_BYTES and len(self._held) > _HEAD_BYTES:
                self.fail("BadReply", "this worker's replies hold over 128 MiB of unfinished events")

    def _release(self) -> bytes:
        held, self._held = bytes(self._held), bytearray()
        Reply._all_held_bytes -= len(held)
        return held

    def _conclude(self, cut: bool = False) -> None:
        if self.done:
            return
        if self.status > 200:
            self.error = f"HTTP {self.status}", error_message_in(self._held) or "the reply has no body"
        elif self._held and self._whole:
            self._read_lines([b"data:" + self._release()])
            if self._streamed and self.finish_reason:
                self.error = "NotStreamed", "the server sent the reply in one piece; set workload.stream to false"
        elif self._held and not cut:
            self._read_lines([self._release()])
        self._finish(cut)
        self._let_go()

    def _let_go(self) -> None:
        self._parser = None  # it points back here, and a cycle would wait for the garbage collector
        self._release()
