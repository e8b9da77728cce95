"""Reads one HTTP reply into token arrival times, however its bytes are split. This is the hot path."""

import contextlib
from array import array
from typing import ClassVar

import httptools

from latbench.wire.events import UNREADABLE, Choice, Delta, Usage, complaint_in, decode_event, decode_identity

# Generous even for 20 log probabilities a token. No server can make a reply hold more than this.
_SPARE_BYTES = 8 << 20
_BYTES_PER_TOKEN = 8 << 10
_ERROR_BYTES = _HEAD_BYTES = 64 << 10
_ALL_HELD_BYTES = 128 << 20
_LAST_TOKENS = 6
_HARMLESS_NS = 1_000_000


class Reply:
    """Times are nanoseconds on the wall clock, as the kernel's packet stamps are."""

    __slots__ = (
        "_budget _head_end _held _late _most_tokens _parser _pending_ns _running _streamed _thinking _whole"
        " answer_doubt_ns answer_ns blurred connect_ns done error events finish_reason first_doubt_ns id"
        " inline_thinking keep_alive now_ns parts reasoned round_trip_us sampled setup_doubt_ns start_ns status times"
        " tls_ns token_event usage"
    ).split()

    _all_held_bytes: ClassVar[int] = 0
    """Over the whole process: a limit for each reply alone would grow with the number of streams."""

    def __init__(self, streamed: bool, most_tokens: int, keep_parts: bool = False, keep_id: bool = False) -> None:
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._budget = _SPARE_BYTES + _BYTES_PER_TOKEN * most_tokens
        self._head_end = self._budget - _HEAD_BYTES  # how low the budget may fall before the next byte of the body
        self._streamed, self._most_tokens = streamed, most_tokens
        self.sampled = False
        """Whether this is one of the streams whose every gap is timed even when the worker is at its limit."""
        self._whole = not streamed
        self._held = bytearray()
        self._running = -1  # the server's running token count, where it sends one
        self._pending_ns = 0
        self._late = 0, 0  # the stamp of the latest late read, and the doubt about its last token
        self._thinking: str | None = None
        self.start_ns = self.now_ns = self.answer_ns = self.connect_ns = self.tls_ns = self.round_trip_us = 0
        self.times = array("q")
        """When each token event arrived."""
        self.events = self.token_event = 0
        """How many events there were of any kind, and which of them held the latest token."""
        self.setup_doubt_ns = self.first_doubt_ns = self.answer_doubt_ns = 0
        """How much of the set-up, and of the first token's and the answer's times, may be the worker's own delay."""
        self.blurred = array("q")
        """Token events whose gap from the one before is in doubt."""
        self.status = 0
        self.done = self.keep_alive = self.reasoned = self.inline_thinking = False
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.error: tuple[str, str] | None = None
        self.parts: list[Delta] | None = [] if keep_parts else None
        self.id: str | None = None if keep_id else ""

    def feed(self, data: bytes, now_ns: int) -> None:
        if self._parser is None:
            self.keep_alive = False
            return
        self.now_ns = now_ns
        self._budget -= len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fail("BadReply", f"not a valid HTTP/1.1 reply: {error}")
        if self._budget < 0:
            self.fail("BadReply", "the reply is far larger than the tokens that were asked for")
        elif self._budget < self._head_end:
            self.fail("BadReply", "the reply's headers are over 64 KiB long")

    def fail(self, kind: str, message: str) -> None:
        self.keep_alive = False
        if not self.done:
            self.error = self.error or (kind, message)
            self._end()

    def closed(self) -> None:
        """The server hung up, which is how some end a reply."""
        self._conclude(cut=True)

    def blur(self, first: int, doubt_ns: int, stamped: bool = True) -> bool:
        """The last read came late. Doubts its tokens, from `first` on, but for one that the kernel's stamp is for."""
        followed = self.done or self.token_event != self.events or not stamped
        tokens = len(self.times)
        if tokens - first < (1 if followed else 2):
            return False
        if doubt_ns > _HARMLESS_NS:
            self.blurred.extend(range(first or 1, tokens))
        self._late = self.now_ns, doubt_ns if followed else 0
        if not first:
            self.first_doubt_ns = doubt_ns
        if self.answer_ns == self.now_ns:
            self.answer_doubt_ns = doubt_ns
        return True

    @property
    def is_urgent(self) -> bool:
        """Whether the next token's own time matters. Those in mid-stream can be read late, several at once."""
        if self.done or self.sampled or not self.answer_ns:
            return not self.done
        return bool(self.blurred) and max(len(self.times), self._running) + _LAST_TOKENS >= self._most_tokens

    @property
    def last_doubt_ns(self) -> int:
        return self._late[1] if self.times and self.times[-1] == self._late[0] else 0

    @property
    def output_tokens(self) -> int:
        return (self.usage.completion_tokens if self.usage else None) or len(self.times)

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type" and b"application/json" in value:
            self._whole = True
        elif name == b"content-encoding" and value != b"identity":
            self.fail("BadReply", "the reply is compressed, though that was not asked for")

    def on_headers_complete(self) -> None:
        if self._parser:
            self.status = self._parser.get_status_code()
            self._whole |= self.status > 200

    def on_body(self, chunk: bytes) -> None:
        self._head_end = self._budget - _HEAD_BYTES
        if self._whole:
            self._hold(chunk)
            if self.status > 200 and len(self._held) > _ERROR_BYTES:
                self._conclude()
            return
        if self._held or not chunk.endswith(b"\n"):
            chunk = self._whole_lines(chunk)
        for line in chunk.splitlines():
            if line.startswith(b"data:"):
                self._read_event(line[5:])
            elif line and line.startswith(b"error:"):
                self.fail("ErrorEvent", complaint_in(line[6:]))

    def on_message_complete(self) -> None:
        if self._parser and self.status >= 200:
            self.keep_alive = self._parser.should_keep_alive()
            self._conclude()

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

    def _read_event(self, data: bytes) -> None:
        if self.done:
            return
        self.events += 1
        try:
            event = decode_event(data)
        except UNREADABLE as error:
            if data.strip() not in (b"[DONE]", b""):
                self.fail("BadReply", f"{error}: {data[:_ERROR_BYTES].decode(errors='replace')}")
            return
        if event.usage:
            self.usage = event.usage
        if event.choices and not event.error:
            choice = event.choices[0]
            delta = choice.delta
            # Nearly every event is one more piece of an answer that has begun.
            if self.answer_ns and (delta.content if delta else choice.text) and self.parts is None:
                if event.usage:
                    self._running = event.usage.completion_tokens or 0
            elif not self._holds_token(choice, event.usage, data):
                self.finish_reason = choice.finish_reason or self.finish_reason
                return
            self.times.append(self.now_ns)
            self.token_event = self.events
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason
        elif complaint := event.complaint:
            self.fail("ErrorEvent", complaint)

    def _holds_token(self, choice: Choice, usage: Usage | None, data: bytes) -> bool:
        delta = choice.delta or choice.message or Delta(content=choice.text)
        if self.id is None:
            self.id = ""
            with contextlib.suppress(*UNREADABLE):
                self.id = decode_identity(data).id[:256]
        if self.parts is not None:
            self.parts.append(delta)
        before = self._running
        # llama.cpp sends its one count on the finish event, which is no running count.
        counted = usage is not None and usage.completion_tokens is not None
        if usage and counted and (before >= 0 or not choice.finish_reason):
            self._running = usage.completion_tokens or 0
        if delta.content or delta.tool_calls or delta.refusal:
            if not self.answer_ns and self._is_answer(delta.content):
                self.answer_ns = self.now_ns
            return True
        if delta.reasoning or delta.reasoning_content:
            self.reasoned = True
            return True
        if choice.token_ids is not None:
            return bool(choice.token_ids)
        if counted and self._running >= 0:
            return self._running > max(before, 0)
        if choice.finish_reason:
            self._pending_ns = self.now_ns
            return False
        # Empty text is a real token: part of a character, a special token, or text that is held back.
        return delta.role is None and (choice.delta is not None or choice.text is not None)

    def _is_answer(self, text: str | None) -> bool:
        """Without a reasoning parser on the server, thinking arrives as text between <think> tags."""
        if text is None:
            return True
        if self._thinking is None:
            if self.inline_thinking:
                return not text.isspace()
            if not text.lstrip().startswith("<think>"):
                return True
            self.reasoned = self.inline_thinking = True
        _, closed, answer = (seen := (self._thinking or "") + text).partition("</think>")
        self._thinking = None if closed else seen[-8:]
        return bool(answer.strip())

    def _conclude(self, cut: bool = False) -> None:
        if self.done:
            return
        if self.status > 200:
            self.error = f"HTTP {self.status}", complaint_in(self._held) or "the reply has no body"
        elif self._held and self._whole:
            self._read_event(self._release())
            if self._streamed and self.finish_reason:
                self.error = "NotStreamed", "the server sent the reply in one piece; set workload.stream to false"
        elif self._held and not cut:
            self.on_body(b"\n")
        # An empty finish event holds the end-of-sequence token on some servers and none on others. The count tells.
        if self._pending_ns and (self.output_tokens == len(self.times) + 1 or (self.output_tokens and not self.times)):
            self.times.append(self._pending_ns)
            self.token_event = self.events - 1
        self.error = self.error or self._shortfall(cut)
        self._end()

    def _shortfall(self, cut: bool) -> tuple[str, str] | None:
        if self.finish_reason in ("abort", "error"):
            return "Aborted", f"the server ended the reply with finish_reason {self.finish_reason}"
        if cut and not self.finish_reason:
            return "Disconnected", f"the connection closed after {len(self.times)} token events"
        if not self.times:
            return "EmptyReply", "the reply held no token"
        if not self.finish_reason:
            return "Unfinished", f"the reply ended after {len(self.times)} token events with no finish reason"
        return None

    def _end(self) -> None:
        self.done = True
        self._parser = None  # it points back here, and a cycle would wait for the garbage collector
        self._release()
