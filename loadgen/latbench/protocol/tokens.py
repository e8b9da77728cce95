"""Decides which events of a reply are tokens, and records when each arrived and how uncertain that time is."""

import contextlib
from array import array
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Iterator

from latbench.protocol.apis import Api
from latbench.protocol.content import MAX_PIECE_CHARACTERS, ReplyContent
from latbench.protocol.counting import (
    MAX_CONTROL_TOKENS,
    TokenCount,
    TokenEvents,
    billed_and_reasoning,
    count_tokens,
    hidden_reasoning,
)
from latbench.protocol.empty_events import empty_token_times
from latbench.protocol.error_replies import error_message_in
from latbench.protocol.events import (
    DECODE_ERRORS,
    FINISHED_BY_ABORT,
    FINISHED_BY_FILTER,
    Choice,
    Delta,
    Event,
    Usage,
    is_truncated,
)
from latbench.reasons import ErrorKind

MAX_ERROR_BYTES = 64 << 10
NO_TIMES: Iterator[int] = iter(())
_MAX_DATA_LINES = 256
_MIN_URGENT_TOKENS = 6
DEFAULT_TOLERANCE = 1_000_000, 0.01
"""The timing error that is accepted: nanoseconds, or a share of what is timed if that is more."""


class TokenTimer:
    """The base class of Reply, which passes it lines. Times are wall-clock nanoseconds, like kernel timestamps."""

    __slots__ = (
        "_answer_index _can_take_fast_path _data_lines _decode_event _empty_finish_ns _empty_times"
        " _empty_tokens_before_read _empty_uncertainties_ns _first_count _late_read_ns _late_read_uncertainty_ns"
        " _max_tokens _pieces _saw_done _times_of_next_events _token_usage _tokens_at_other_event _tolerance"
        " _urgent_tokens answer_ns answer_uncertainty_ns api content done empty_events error events finish_reason"
        " first_uncertainty_ns id now_ns parts sampled times untimed_gaps usage"
    ).split()

    def __init__(
        self, max_tokens: int, keep_parts: bool, keep_id: bool, tolerance: tuple[int, float], api: Api
    ) -> None:
        self.api = api
        self._decode_event = api.decode_event
        self._max_tokens, self._tolerance = max_tokens, tolerance
        self._urgent_tokens = _MIN_URGENT_TOKENS  # how near its end a stream that is read late becomes urgent
        self.content = ReplyContent()
        self._pieces = self.content.pieces
        self._can_take_fast_path = False  # whether further text can only be more of the answer
        self._saw_done = False
        self._data_lines: list[bytes] = []  # the start of an event that spans several lines
        self._times_of_next_events = NO_TIMES  # while several reads are parsed at once
        self._answer_index = 0
        self._first_count = 0  # the server's running count at the first token event, where it sends one
        self._token_usage: Usage | None = None  # the usage that came with the latest token event
        self._empty_times = array("q")  # events with no text, which may be tokens or keep-alives
        self._empty_finish_ns = 0
        self._empty_uncertainties_ns: dict[int, int] = {}  # by the timestamp of a late read that held one
        self._empty_tokens_before_read = 0  # how many of them, from before the last read, proved to be tokens
        self._tokens_at_other_event = -1  # how many token events there were when the latest other event came
        self._late_read_ns = 0  # the timestamp of the latest late read
        self._late_read_uncertainty_ns = 0  # that of its last token
        self.sampled = False
        """Whether this is one of the streams whose every gap is timed even when the worker is at its limit."""
        self.now_ns = self.answer_ns = self.events = 0
        self.empty_events = 0
        """How many events had a choice and no token, the opening and the finish event aside."""
        self.times = array("q")
        """When each token event arrived."""
        self.first_uncertainty_ns = self.answer_uncertainty_ns = 0
        """How much of the first token's and the answer's times may be the worker's own delay."""
        self.untimed_gaps = array("q")
        """Token events whose gap from the one before is uncertain."""
        self.done = False
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.error: tuple[str, str] | None = None
        """The kind of error, and its message."""
        self.parts: list[Delta] | None = [] if keep_parts else None
        """Every delta, where the conversation has a next turn."""
        self.id: str | None = None if keep_id else ""
        """The server's id for the reply. None while it is wanted and has not come."""

    def fail(self, kind: str, message: str) -> None:
        if not self.done:
            self.error = self.error or (kind, message)
            self.done = True

    @property
    def error_kind(self) -> str | None:
        return self.error[0] if self.error else None

    def mark_late_read(self, first: int, uncertainty_ns: int, stamped: bool = True) -> bool:
        """Marks the tokens of the last read, from index `first` on, as uncertain. Returns whether any was marked.

        The kernel's timestamp, if the read is `stamped`, is that of the last packet. So the last token's time is
        exact, unless something else followed it in the same read.
        """
        if self.now_ns == self._empty_finish_ns or self.now_ns in self._empty_times[-1:]:
            self._empty_uncertainties_ns[self.now_ns] = uncertainty_ns
        first += self._empty_tokens_before_read
        tokens = len(self.times)
        is_last_uncertain = self.done or self._tokens_at_other_event == tokens or not stamped
        if tokens - first < (1 if is_last_uncertain else 2):
            return False
        last_gap_ns = self.times[-1] - self.times[-2] if tokens > 1 else 0
        tolerance_ns, tolerance_share = self._tolerance
        if uncertainty_ns > max(tolerance_ns, last_gap_ns * tolerance_share):
            self.untimed_gaps.extend(range(first or 1, tokens))
            # The next late read will bring about as many tokens as this one, and must not bring the last.
            self._urgent_tokens = max(self._urgent_tokens, (tokens - first) * 3 // 2)
        self._late_read_ns = self.now_ns
        self._late_read_uncertainty_ns = uncertainty_ns if is_last_uncertain else 0
        if not first:
            self.first_uncertainty_ns = uncertainty_ns
        if self.answer_ns == self.now_ns:
            self.answer_uncertainty_ns = uncertainty_ns
        return True

    @property
    def tokens_until_urgent(self) -> int:
        """How many more tokens may be read late. The first, the answer's first and the last are urgent."""
        if self.done or not self.answer_ns:
            return 0
        received = max(len(self.times) + self.empty_events, _completion_tokens(self.usage))
        return max(0, self._max_tokens - received - (self._urgent_tokens if self.untimed_gaps else 1))

    @property
    def last_uncertainty_ns(self) -> int:
        return self._late_read_uncertainty_ns if self.times and self.times[-1] == self._late_read_ns else 0

    @property
    def output_tokens(self) -> int:
        """The server's count, or one for each token event if it gave none."""
        billed, _ = self._billed_and_reasoning()
        return billed or len(self.times)

    def count(self) -> TokenCount:
        return count_tokens(self.usage, self._token_events())

    def _billed_and_reasoning(self) -> tuple[int, int]:
        answer_events = len(self.times) - self._answer_index if self.answer_ns else 0
        return billed_and_reasoning(self.usage, answer_events)

    def _token_events(self) -> TokenEvents:
        answer_index = self._answer_index if self.answer_ns else len(self.times)
        return TokenEvents(
            self.times, answer_index, self.content, self._first_count, _completion_tokens(self._token_usage)
        )

    def _read_lines(self, lines: list[bytes]) -> None:
        """A busy worker spends much of its time in this loop, so the usual token is handled without a method call."""
        decode_event, add_piece, add_time = self._decode_event, self._pieces.append, self.times.append
        for line in lines:
            if not line:
                self.now_ns = next(self._times_of_next_events, self.now_ns)
                continue
            if self.done:
                return
            data = line.removeprefix(b"data:")
            if data == line:
                if not line.startswith(b"event:"):  # some APIs name every event
                    self._read_other_line(line)
                continue
            self.events += 1
            try:
                event = decode_event(data)
            except DECODE_ERRORS:
                self._read_data_line(data)
                continue
            # The fast path: nearly every event is one more piece of the answer. A ">" may end a thinking tag.
            if self._can_take_fast_path and event.choices and event.error is None:
                choice = event.choices[0]
                text = choice.delta.content if choice.delta is not None else choice.text
                if type(text) is str and text and ">" not in text and len(text) < MAX_PIECE_CHARACTERS:
                    if event.usage is not None:
                        self.usage = self._token_usage = event.usage
                    if choice.finish_reason is not None:
                        self._note_finish(choice.finish_reason)
                    add_piece(text)
                    add_time(self.now_ns)
                    continue
            if self._data_lines:
                self._read_data_line(data)
            else:
                self._read_event(event, data)

    def _read_other_line(self, line: bytes) -> None:
        """A line that does not start with `data:`. Ids are ignored."""
        if line.startswith(b":"):  # A comment is no token, but a read's stamp may be that of its packet.
            self.events += 1
            self._tokens_at_other_event = len(self.times)
        elif line.startswith(b"error:"):
            self.fail(ErrorKind.ERROR_EVENT, error_message_in(line.removeprefix(b"error:")))
        elif line.startswith(BOM_UTF8 + b"data:"):
            self._read_lines([line.removeprefix(BOM_UTF8)])

    def _read_data_line(self, data: bytes) -> None:
        """A line that is not an event by itself: the end marker, or one of the several lines of an event."""
        self._tokens_at_other_event = len(self.times)
        if not self._data_lines and data.strip() in (b"[DONE]", b""):
            self._saw_done |= bool(data.strip())
            return
        self._data_lines.append(data)
        joined = b"\n".join(self._data_lines)
        try:
            event = self._decode_event(joined)
        except DECODE_ERRORS as error:
            self._can_take_fast_path = False
            if not is_truncated(error) or len(self._data_lines) > _MAX_DATA_LINES or len(joined) > MAX_ERROR_BYTES:
                self._data_lines.clear()
                self.fail(ErrorKind.BAD_REPLY, f"{error}: {joined[:MAX_ERROR_BYTES].decode(errors='replace')}")
            return
        self._data_lines.clear()
        self._read_event(event, joined)

    def _read_event(self, event: Event, data: bytes) -> None:
        usage = event.stated_usage
        count_before = _completion_tokens(self.usage)
        if usage:
            self.usage = usage.completed_from(self.usage)
        if not event.choices or event.error or (event.x_groq and event.x_groq.error):
            self._tokens_at_other_event = len(self.times)
            if error_message := event.error_message:
                self.fail(ErrorKind.ERROR_EVENT, error_message)
            return
        if self.id is None:
            self.id = ""
            with contextlib.suppress(*DECODE_ERRORS):
                self.id = self.api.reply_id(data)[:256]
        choice = event.choices[0]
        delta = choice.delta or choice.message or Delta(content=choice.text)
        if self.parts is not None:
            self.parts.append(delta)
        if self._add_text(delta) or self._add_empty_event(choice, delta, usage, count_before):
            if not self.times:
                self._first_count = _completion_tokens(usage)
            self._token_usage = usage
            self.times.append(self.now_ns)
        else:
            self._tokens_at_other_event = len(self.times)
        if choice.finish_reason is not None:
            self._note_finish(choice.finish_reason)
        self._can_take_fast_path = self.content.is_answering and self.parts is None

    def _note_finish(self, reason: str) -> None:
        """Some servers send an empty reason with every event."""
        self.finish_reason = reason.lower() or self.finish_reason

    def _add_text(self, delta: Delta) -> bool:
        """Returns whether the delta holds any text, reasoning or tool call."""
        content = self.content
        had_inline_thinking = content.inline_thinking
        if not content.add(delta):
            return False
        if content.inline_thinking and not had_inline_thinking:
            self.answer_ns = self.answer_uncertainty_ns = 0  # what seemed to be the answer was thinking
        if content.is_answering and not self.answer_ns:
            self.answer_ns, self._answer_index = self.now_ns, len(self.times)
        return True

    def _add_empty_event(self, choice: Choice, delta: Delta, usage: Usage | None, count_before: int) -> bool:
        """Returns whether the event itself shows that it is a token. If it may be one, the final count decides."""
        if self.finish_reason:
            self.empty_events += 1
            return False
        if choice.token_ids is not None:
            return bool(choice.token_ids)
        # A count that first comes on the opening or the finish event is no running count.
        opens_or_ends = delta.role or choice.finish_reason
        if usage and (self._first_count or not (self.times or opens_or_ends)):
            return _completion_tokens(usage) > count_before
        if choice.finish_reason:
            self._empty_finish_ns = self.now_ns
        # TGI names the role in every event, so only an event before the first token is taken to open the reply.
        elif (self.times or not delta.role) and not _completion_tokens(usage):
            self._empty_times.append(self.now_ns)
            self.empty_events += 1
        return False

    def _add_empty_tokens(self) -> None:
        """Adds the empty events that the server's final count shows to have been tokens."""
        billed, reasoning = self._billed_and_reasoning()
        stream = self._token_events()
        hidden = hidden_reasoning(billed, reasoning, stream)
        summary_events = stream.answer_index if hidden and self.content.reasoned else 0
        missing = billed - hidden - (len(self.times) - summary_events)
        if missing <= 0:
            return
        added = empty_token_times(missing, self.times, self._empty_times, self._empty_finish_ns, self.content)
        if not added:
            return

        def new_index(index: int) -> int:
            return index + bisect_left(added, self.times[index])

        includes_finish = added[-1] == self._empty_finish_ns
        self.empty_events -= len(added) - 1 if includes_finish else len(added)
        untimed_gaps = {new_index(index) for index in self.untimed_gaps}
        if self.answer_ns:
            self._answer_index = new_index(self._answer_index)
        self.times = array("q", sorted([*self.times, *added]))
        self._empty_tokens_before_read = bisect_left(added, self.now_ns)
        tolerance_ns, _ = self._tolerance
        for at_ns in self._empty_uncertainties_ns.keys() & added:
            uncertainty_ns = self._empty_uncertainties_ns[at_ns]
            if uncertainty_ns > tolerance_ns:
                untimed_gaps.update(range(bisect_left(self.times, at_ns) or 1, bisect_left(self.times, at_ns + 1)))
            if at_ns == self.times[0]:
                self.first_uncertainty_ns = uncertainty_ns
            if at_ns == self.times[-1]:
                self._late_read_ns, self._late_read_uncertainty_ns = at_ns, uncertainty_ns
        self.untimed_gaps = array("q", sorted(untimed_gaps))

    def _finish(self, disconnected: bool) -> None:
        if self._empty_times or self._empty_finish_ns:
            self._add_empty_tokens()
        if not self.finish_reason and self._saw_done and self.output_tokens >= self._max_tokens:
            self.finish_reason = "length"  # some gateways send none, but this reply has all that was asked for
        self.error = self.error or self._completion_error(disconnected)
        self.done = True

    def _completion_error(self, disconnected: bool) -> tuple[str, str] | None:
        if self.finish_reason in FINISHED_BY_ABORT:
            return ErrorKind.ABORTED, f"the server ended the reply with finish_reason {self.finish_reason}"
        if self.finish_reason in FINISHED_BY_FILTER:
            return ErrorKind.CONTENT_FILTERED, f"a content filter ended the reply (finish_reason {self.finish_reason})"
        if disconnected and not self.finish_reason:
            return ErrorKind.DISCONNECTED, f"the connection closed after {len(self.times)} token events"
        if self._data_lines:
            return ErrorKind.BAD_REPLY, f"an event is incomplete: {self._data_lines[0].decode(errors='replace')}"
        if not self._pieces and self.finish_reason:
            billed, _ = self._billed_and_reasoning()
            if billed and (not self.times or (len(self.times) == 1 and billed > MAX_CONTROL_TOKENS)):
                return ErrorKind.NO_ANSWER, (
                    f"the server counted {billed} tokens and showed none, as when hidden reasoning uses them all;"
                    " raise outputTokens, or lower the reasoning effort in extraBody"
                )
        if not self.times:
            return ErrorKind.EMPTY_REPLY, "the reply held no token"
        if not self.finish_reason:
            return ErrorKind.UNFINISHED, f"the reply ended after {len(self.times)} token events with no finish reason"
        return None


def _completion_tokens(usage: Usage | None) -> int:
    return (usage.completion_tokens or 0) if usage else 0
