"""What a reply's events mean: which are tokens, when they came, and how sure those times are."""

import contextlib
from array import array
from bisect import bisect_left
from codecs import BOM_UTF8

from latbench.protocol.apis import Api
from latbench.protocol.content import MAX_PIECE_CHARACTERS, Content
from latbench.protocol.counting import (
    MAX_CONTROL_TOKENS,
    Stream,
    TokenCount,
    billed_and_reasoning,
    count_tokens,
    hidden_reasoning,
)
from latbench.protocol.empty_events import empty_tokens
from latbench.protocol.events import (
    DECODE_ERRORS,
    Choice,
    Delta,
    Event,
    Usage,
    decode_identity,
    error_message_in,
    is_truncated,
)
from latbench.protocol.finish_reasons import ABORTED, FILTERED

ERROR_BYTES = 64 << 10
_MAX_DATA_LINES = 256
_LAST_TOKENS = 6
DEFAULT_TOLERANCE = 1_000_000, 0.01
"""The timing error that does no harm: nanoseconds, or a share of what is timed if that is more."""


class TokenTimer:
    """The base of Reply, which feeds it. Times are nanoseconds on the wall clock, as the kernel's stamps are."""

    __slots__ = (
        "_added_before _answer_index _data_lines _empty_uncertainties_ns _empty_finish_ns _empty_times _first_count"
        " _is_plain _last_tokens _late _most_tokens _pieces _saw_done _token_usage _tokens_before_other"
        " _tolerance answer_uncertainty_ns answer_ns untimed_gaps content done empty_events error events finish_reason"
        " _decode_event api first_uncertainty_ns id now_ns parts sampled times usage"
    ).split()

    def __init__(
        self, most_tokens: int, keep_parts: bool, keep_id: bool, tolerance: tuple[int, float], api: Api
    ) -> None:
        self.api = api
        self._decode_event = api.decode_event
        self._most_tokens, self._tolerance = most_tokens, tolerance
        self._last_tokens = _LAST_TOKENS  # how near its end a stream that is read late becomes urgent
        self.content = Content()
        self._pieces = self.content.pieces
        self._is_plain = False  # whether more text needs no closer look
        self._saw_done = False
        self._data_lines: list[bytes] = []  # the start of an event that spans several lines
        self._answer_index = 0
        self._first_count = 0  # the server's running count at the first token event, where it sends one
        self._token_usage: Usage | None = None  # the usage that came with the latest token event
        self._empty_times = array("q")  # events with no text, which may be tokens or keep-alives
        self._empty_finish_ns = 0
        self._empty_uncertainties_ns: dict[int, int] = {}  # by the stamp of a late read that held one
        self._added_before = 0  # how many of them proved to be tokens from before the last read
        self._tokens_before_other = -1  # how many token events there were when the latest other event came
        self._late = 0, 0  # the stamp of the latest late read, and the uncertainty about its last token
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
        self.parts: list[Delta] | None = [] if keep_parts else None
        self.id: str | None = None if keep_id else ""

    def fail(self, kind: str, message: str) -> None:
        if not self.done:
            self.error, self.done = self.error or (kind, message), True

    def mark_late_read(self, first: int, uncertainty_ns: int, stamped: bool = True) -> bool:
        """The last read came late. Doubts its tokens, from `first` on, but for one that the kernel's stamp is for."""
        if self.now_ns == self._empty_finish_ns or self.now_ns in self._empty_times[-1:]:
            self._empty_uncertainties_ns[self.now_ns] = uncertainty_ns
        first += self._added_before
        tokens = len(self.times)
        followed = self.done or self._tokens_before_other == tokens or not stamped
        if tokens - first < (1 if followed else 2):
            return False
        shortest_gap_ns = self.times[-1] - self.times[-2] if tokens > 1 else 0
        harmless_ns, harmless_share = self._tolerance
        if uncertainty_ns > max(harmless_ns, shortest_gap_ns * harmless_share):
            self.untimed_gaps.extend(range(first or 1, tokens))
            # The next late read will bring about as many tokens as this one, and must not bring the last.
            self._last_tokens = max(self._last_tokens, (tokens - first) * 3 // 2)
        self._late = self.now_ns, uncertainty_ns if followed else 0
        if not first:
            self.first_uncertainty_ns = uncertainty_ns
        if self.answer_ns == self.now_ns:
            self.answer_uncertainty_ns = uncertainty_ns
        return True

    @property
    def is_urgent(self) -> bool:
        """Whether the next token's own time matters. Those in mid-stream can be read late, several at once."""
        if self.done or self.sampled or not self.answer_ns:
            return not self.done
        if not self.untimed_gaps:
            return False
        return max(len(self.times), _completion_tokens(self.usage)) + self._last_tokens >= self._most_tokens

    @property
    def last_uncertainty_ns(self) -> int:
        return self._late[1] if self.times and self.times[-1] == self._late[0] else 0

    @property
    def output_tokens(self) -> int:
        """As billed, or one for each token event if the server did not say."""
        return self._billed_and_reasoning()[0] or len(self.times)

    def count(self) -> TokenCount:
        return count_tokens(self.usage, self._stream())

    def _billed_and_reasoning(self) -> tuple[int, int]:
        return billed_and_reasoning(self.usage, len(self.times) - self._answer_index if self.answer_ns else 0)

    def _stream(self) -> Stream:
        answer_index = self._answer_index if self.answer_ns else len(self.times)
        return Stream(self.times, answer_index, self.content, self._first_count, _completion_tokens(self._token_usage))

    def _read_lines(self, lines: list[bytes]) -> None:
        """One loop with no call for the usual token, since a worker at its limit spends much of its time here."""
        decode_event = self._decode_event
        for line in lines:
            if not line:
                continue
            if self.done:
                return
            data = line.removeprefix(b"data:")
            if data == line:
                self._read_other_line(line)
                continue
            self.events += 1
            try:
                event = decode_event(data)
            except DECODE_ERRORS:
                self._read_data_line(data)
                continue
            # Nearly every event is one more piece of an answer that has begun. A ">" may end a thinking tag.
            if self._is_plain and event.choices and event.error is None:
                choice = event.choices[0]
                text = choice.delta.content if choice.delta is not None else choice.text
                if type(text) is str and text and ">" not in text and len(text) < MAX_PIECE_CHARACTERS:
                    if event.usage is not None:
                        self.usage = self._token_usage = event.usage
                    if choice.finish_reason is not None:
                        self._note_finish(choice.finish_reason)
                    self._pieces.append(text)
                    self.times.append(self.now_ns)
                    continue
            if self._data_lines:
                self._read_data_line(data)
            else:
                self._read_event(event, data)

    def _read_other_line(self, line: bytes) -> None:
        """Comments, event names and ids say nothing that is needed."""
        if line.startswith(b"error:"):
            self.fail("ErrorEvent", error_message_in(line[6:]))
        elif line.startswith(BOM_UTF8 + b"data:"):
            self._read_lines([line.removeprefix(BOM_UTF8)])

    def _read_data_line(self, data: bytes) -> None:
        """A line that is no event by itself: the end marker, or one of the several lines of an event."""
        self._tokens_before_other = len(self.times)
        if not self._data_lines and data.strip() in (b"[DONE]", b""):
            self._saw_done |= bool(data.strip())
            return
        self._data_lines.append(data)
        joined = b"\n".join(self._data_lines)
        try:
            event = self._decode_event(joined)
        except DECODE_ERRORS as error:
            self._is_plain = False
            if not is_truncated(error) or len(self._data_lines) > _MAX_DATA_LINES or len(joined) > ERROR_BYTES:
                self._data_lines.clear()
                self.fail("BadReply", f"{error}: {joined[:ERROR_BYTES].decode(errors='replace')}")
            return
        self._data_lines.clear()
        self._read_event(event, joined)

    def _read_event(self, event: Event, data: bytes) -> None:
        usage, count_before = event.stated_usage, _completion_tokens(self.usage)
        if usage:
            self.usage = usage.completed_from(self.usage)
        if not event.choices or event.error or (event.x_groq and event.x_groq.error):
            self._tokens_before_other = len(self.times)
            if error_message := event.error_message:
                self.fail("ErrorEvent", error_message)
            return
        if self.id is None:
            self.id = ""
            with contextlib.suppress(*DECODE_ERRORS):
                self.id = decode_identity(data).id[:256]
        choice = event.choices[0]
        delta = choice.delta or choice.message or Delta(content=choice.text)
        if self.parts is not None:
            self.parts.append(delta)
        if self._holds_text(delta) or self._holds_empty_token(choice, delta, usage, count_before):
            if not self.times:
                self._first_count = _completion_tokens(usage)
            self._token_usage = usage
            self.times.append(self.now_ns)
        else:
            self._tokens_before_other = len(self.times)
        if choice.finish_reason is not None:
            self._note_finish(choice.finish_reason)
        self._is_plain = self.content.is_answering and self.parts is None

    def _note_finish(self, reason: str) -> None:
        """Some servers send an empty reason with every event."""
        self.finish_reason = reason.lower() or self.finish_reason

    def _holds_text(self, delta: Delta) -> bool:
        content = self.content
        had_inline_thinking = content.inline_thinking
        if not content.add(delta):
            return False
        if content.inline_thinking and not had_inline_thinking:
            self.answer_ns = self.answer_uncertainty_ns = 0  # what seemed to be the answer was thinking
        if content.is_answering and not self.answer_ns:
            self.answer_ns, self._answer_index = self.now_ns, len(self.times)
        return True

    def _holds_empty_token(self, choice: Choice, delta: Delta, usage: Usage | None, count_before: int) -> bool:
        """True if the event itself proves it. Otherwise the event is noted, and the final count decides."""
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
        billed, reasoning = self._billed_and_reasoning()
        stream = self._stream()
        hidden = hidden_reasoning(billed, reasoning, stream)
        summary_events = stream.answer_index if hidden and self.content.reasoned else 0
        missing = billed - hidden - (len(self.times) - summary_events)
        if missing <= 0:
            return
        added = empty_tokens(missing, self.times, self._empty_times, self._empty_finish_ns, self.content)
        if not added:
            return

        def new_index(index: int) -> int:
            return index + bisect_left(added, self.times[index])

        self.empty_events -= len(added) - (added[-1] == self._empty_finish_ns)
        untimed_gaps = {new_index(index) for index in self.untimed_gaps}
        if self.answer_ns:
            self._answer_index = new_index(self._answer_index)
        self.times = array("q", sorted([*self.times, *added]))
        self._added_before = bisect_left(added, self.now_ns)
        for at_ns in self._empty_uncertainties_ns.keys() & added:
            uncertainty_ns = self._empty_uncertainties_ns[at_ns]
            if uncertainty_ns > self._tolerance[0]:
                untimed_gaps.update(range(bisect_left(self.times, at_ns) or 1, bisect_left(self.times, at_ns + 1)))
            if at_ns == self.times[0]:
                self.first_uncertainty_ns = uncertainty_ns
            if at_ns == self.times[-1]:
                self._late = at_ns, uncertainty_ns
        self.untimed_gaps = array("q", sorted(untimed_gaps))

    def _finish(self, cut: bool) -> None:
        if self._empty_times or self._empty_finish_ns:
            self._add_empty_tokens()
        if not self.finish_reason and self._saw_done and self.output_tokens >= self._most_tokens:
            self.finish_reason = "length"  # some gateways send none, but this reply has all that was asked for
        self.error, self.done = self.error or self._completion_error(cut), True

    def _completion_error(self, cut: bool) -> tuple[str, str] | None:
        if self.finish_reason in ABORTED:
            return "Aborted", f"the server ended the reply with finish_reason {self.finish_reason}"
        if self.finish_reason in FILTERED:
            return "ContentFiltered", f"a content filter ended the reply (finish_reason {self.finish_reason})"
        if cut and not self.finish_reason:
            return "Disconnected", f"the connection closed after {len(self.times)} token events"
        if self._data_lines:
            return "BadReply", f"an event is incomplete: {self._data_lines[0].decode(errors='replace')}"
        if not self._pieces and self.finish_reason:
            billed = self._billed_and_reasoning()[0]
            if billed and (not self.times or (len(self.times) == 1 and billed > MAX_CONTROL_TOKENS)):
                return "NoAnswer", (
                    f"the server counted {billed} tokens and showed none, as when hidden reasoning uses them all;"
                    " raise outputTokens, or lower the reasoning effort in extraBody"
                )
        if not self.times:
            return "EmptyReply", "the reply held no token"
        if not self.finish_reason:
            return "Unfinished", f"the reply ended after {len(self.times)} token events with no finish reason"
        return None


def _completion_tokens(usage: Usage | None) -> int:
    return (usage.completion_tokens or 0) if usage else 0
