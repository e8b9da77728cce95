"""What a reply's events mean: which are tokens, when they came, and how sure those times are."""

import contextlib
from array import array

from latbench.wire.events import UNREADABLE, Choice, Delta, Usage, complaint_in, decode_event, decode_identity

ERROR_BYTES = 64 << 10
_LAST_TOKENS = 6
_HARMLESS_NS = 1_000_000


class Tokens:
    """The base of Reply, which feeds it. Times are nanoseconds on the wall clock, as the kernel's stamps are."""

    __slots__ = (
        "_last_tokens _late _most_tokens _pending_ns _running _thinking _token_event answer_doubt_ns answer_ns"
        " blurred done error events finish_reason first_doubt_ns id inline_thinking now_ns parts reasoned sampled"
        " times usage"
    ).split()

    def __init__(self, most_tokens: int, keep_parts: bool, keep_id: bool) -> None:
        self._most_tokens = most_tokens
        self._last_tokens = _LAST_TOKENS  # how near its end a stream that is read late becomes urgent
        self._running = -1  # the server's running token count, where it sends one
        self._pending_ns = 0  # when a finish event came that may or may not hold a token
        self._token_event = 0  # which event held the latest token
        self._late = 0, 0  # the stamp of the latest late read, and the doubt about its last token
        self._thinking: str | None = None
        self.sampled = False
        """Whether this is one of the streams whose every gap is timed even when the worker is at its limit."""
        self.now_ns = self.answer_ns = self.events = 0
        self.times = array("q")
        """When each token event arrived."""
        self.first_doubt_ns = self.answer_doubt_ns = 0
        """How much of the first token's and the answer's times may be the worker's own delay."""
        self.blurred = array("q")
        """Token events whose gap from the one before is in doubt."""
        self.done = self.reasoned = self.inline_thinking = False
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.error: tuple[str, str] | None = None
        self.parts: list[Delta] | None = [] if keep_parts else None
        self.id: str | None = None if keep_id else ""

    def fail(self, kind: str, message: str) -> None:
        if not self.done:
            self.error, self.done = self.error or (kind, message), True

    def blur(self, first: int, doubt_ns: int, stamped: bool = True) -> bool:
        """The last read came late. Doubts its tokens, from `first` on, but for one that the kernel's stamp is for."""
        followed = self.done or self._token_event != self.events or not stamped
        tokens = len(self.times)
        if tokens - first < (1 if followed else 2):
            return False
        shortest_gap_ns = self.times[-1] - self.times[-2] if tokens > 1 else 0
        if doubt_ns > max(_HARMLESS_NS, shortest_gap_ns // 100):
            self.blurred.extend(range(first or 1, tokens))
            # The next late read will bring about as many tokens as this one, and must not bring the last.
            self._last_tokens = max(self._last_tokens, (tokens - first) * 3 // 2)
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
        return bool(self.blurred) and max(len(self.times), self._running) + self._last_tokens >= self._most_tokens

    @property
    def last_doubt_ns(self) -> int:
        return self._late[1] if self.times and self.times[-1] == self._late[0] else 0

    @property
    def output_tokens(self) -> int:
        return (self.usage.completion_tokens if self.usage else None) or len(self.times)

    def _read_lines(self, lines: list[bytes]) -> None:
        """One loop with no call for the usual token, since a worker at its limit spends much of its time here."""
        for line in filter(None, lines):
            if self.done:
                return
            if line[:5] != b"data:":
                if line.startswith(b"error:"):
                    self.fail("ErrorEvent", complaint_in(line[6:]))
                continue
            self.events += 1
            try:
                event = decode_event(data := line[5:])
            except UNREADABLE as error:
                if data.strip() not in (b"[DONE]", b""):
                    self.fail("BadReply", f"{error}: {data[:ERROR_BYTES].decode(errors='replace')}")
                continue
            if usage := event.usage:
                self.usage = usage
            if not event.choices or event.error:
                if complaint := event.complaint:
                    self.fail("ErrorEvent", complaint)
                continue
            choice = event.choices[0]
            delta = choice.delta
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason
            # Nearly every event is one more piece of an answer that has begun.
            if self.answer_ns and (delta.content if delta else choice.text) and self.parts is None:
                if usage:
                    self._running = usage.completion_tokens or 0
            elif not self._holds_token(choice, usage, data):
                continue
            self.times.append(self.now_ns)
            self._token_event = self.events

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

    def _finish(self, cut: bool) -> None:
        # An empty finish event holds the end-of-sequence token on some servers and none on others. The count tells.
        if self._pending_ns and (self.output_tokens == len(self.times) + 1 or (self.output_tokens and not self.times)):
            self.times.append(self._pending_ns)
            self._token_event = self.events - 1
        self.error, self.done = self.error or self._shortfall(cut), True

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
