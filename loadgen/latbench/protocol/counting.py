"""Reconciles the token counts in a reply's `usage` with its stream. docs/concepts/metrics.md states the rule."""

import re
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from statistics import median

from msgspec import Struct

from latbench.protocol.content import MAX_PIECE_CHARACTERS, MAX_PIECES, ReplyContent
from latbench.protocol.events import MAX_COUNT, Usage

AT_ONCE_NS = 100_000
"""No server makes a token within a tenth of a millisecond of the one before."""
MAX_CONTROL_TOKENS = 2
"""Even a short reply may count this many that have no event, such as the end of the sequence."""
_PACE_TOLERANCE = 0.1
_MAX_TOKENS_PER_FRAGMENT = 1.25
_MIN_REASONING_BYTES_PER_TOKEN = 2
_MAX_WORD_CHARACTERS = 16
_FRAGMENT = re.compile(rb" ?[A-Za-z]{1,4}| ?\S|\s")
_WORD = re.compile(r"[A-Za-z]+|\S")
_SEVERAL_TOKENS = re.compile(r"\w\W+\w|\w[.,\"]|[^\x00-\x7f]")


class Mismatch(IntEnum):
    """Why a reply has no TPOT."""

    NONE = 0
    UNSEEN_TOKENS = 1
    UNCOUNTED_EVENTS = 2
    TOOL_CALL_HELD_BACK = 3


class TokenCount(Struct, gc=False):
    billed: int
    """All output tokens, as the server counts them."""
    hidden: int = 0
    """How many of the billed tokens were never streamed."""
    first_timed: int = 0
    """The index of the token event from which TPOT and ITL are timed."""
    timed: int = 0
    """How many tokens were made after that event. 0 where the reply has no TPOT."""
    mismatch: Mismatch = Mismatch.NONE


class TokenEvents(Struct, gc=False):
    """What a reply's token events showed."""

    times: Sequence[int]
    answer_index: int
    """Where the answer begins in `times`, or their number if it never does."""
    content: ReplyContent
    first_count: int = 0
    last_count: int = 0
    """The server's running count at the first and last token event, or 0."""


def _tolerance_tokens(tokens: int) -> int:
    """How far two counts of one reply may differ and still agree."""
    return max(MAX_CONTROL_TOKENS, tokens // 20)


def _counts_agree(tokens: int, events: int) -> bool:
    return abs(tokens - events) <= _tolerance_tokens(tokens)


def billed_and_reasoning(usage: Usage | None, answer_events: int) -> tuple[int, int]:
    """All output tokens, and the reasoning among them. Some providers leave reasoning out of completion_tokens."""
    if usage is None:
        return 0, 0
    completion, reasoning = usage.completion_tokens or 0, usage.stated_reasoning_tokens
    if usage.total_tokens and usage.prompt_tokens:
        surplus = usage.total_tokens - usage.prompt_tokens - completion
        if surplus > 0 and surplus != usage.cached_tokens:
            return completion + surplus, max(surplus, min(reasoning, completion + surplus))
    tolerance = _tolerance_tokens(completion)
    counts_answer_only = answer_events > 0 and abs(completion - answer_events) <= tolerance and reasoning > tolerance
    if reasoning > completion or (counts_answer_only and not usage.total_tokens):
        return min(completion + reasoning, MAX_COUNT), reasoning
    return completion, reasoning


def hidden_reasoning(billed: int, reasoning: int, stream: TokenEvents) -> int:
    """All the reasoning tokens if none were streamed or only a summary was, and otherwise 0."""
    content = stream.content
    if not content.reasoned:
        came_as_plain_text = len(stream.times) > billed - reasoning / 2
        return 0 if came_as_plain_text else reasoning
    is_streamed = (
        content.inline_thinking
        or stream.answer_index >= reasoning - _tolerance_tokens(reasoning)
        or content.reasoning_bytes >= _MIN_REASONING_BYTES_PER_TOKEN * reasoning
    )
    return 0 if is_streamed else reasoning


def _usual_gap_ns(times: Sequence[int]) -> float:
    """The median gap between the latest events, which are those whose text is kept."""
    if len(times) < 2:
        return 0
    return median(later - earlier for earlier, later in pairwise(times[-MAX_PIECES:]))


def has_time_for(tokens: int, times: Sequence[int]) -> bool:
    """Whether the stream lasted long enough to make that many tokens at the gap_ns of its events."""
    gap_ns = _usual_gap_ns(times)
    if gap_ns <= AT_ONCE_NS:
        return False
    possible_tokens = (times[-1] - times[0]) / gap_ns + 1
    is_nearer_to_tokens_than_to_events = possible_tokens >= (tokens + len(times)) / 2
    return is_nearer_to_tokens_than_to_events and possible_tokens >= (1 - _PACE_TOLERANCE) * tokens


def are_single_tokens(pieces: Sequence[str], called_tool: bool) -> bool:
    """Whether no piece has more than one word. Text with no spaces has no words to go by."""
    has_words = called_tool or any(" " in piece for piece in pieces)
    return has_words and not any(_SEVERAL_TOKENS.search(piece) for piece in pieces)


def _max_tokens_in(pieces: Sequence[str]) -> float:
    """A generous upper bound on the tokens in the text, which needs no tokenizer."""
    if any(len(piece) >= MAX_PIECE_CHARACTERS for piece in pieces):
        return float("inf")  # it was shortened to save memory
    if not any(" " in piece for piece in pieces):
        return sum(len(piece.encode()) for piece in pieces)
    return _MAX_TOKENS_PER_FRAGMENT * sum(len(_FRAGMENT.findall(piece.encode())) for piece in pieces)


def _tokens_in_first_event(first_piece: str, tokens: int, latest_pieces: Sequence[str], events: int) -> int:
    """One for a single word, and otherwise its share of the reply's words."""
    if len(first_piece) <= _MAX_WORD_CHARACTERS and len(first_piece.split()) <= 1:
        return 1
    first_words = len(_WORD.findall(first_piece))
    words = sum(len(_WORD.findall(piece)) for piece in latest_pieces) * events / len(latest_pieces)
    return max(1, round(tokens * first_words / max(words, first_words, 1)))


def count_tokens(usage: Usage | None, stream: TokenEvents) -> TokenCount:
    times, content = stream.times, stream.content
    answer_events = len(times) - stream.answer_index
    billed, reasoning = billed_and_reasoning(usage, answer_events)
    if not billed or not times:
        return TokenCount(billed or len(times), reasoning, timed=max(len(times) - 1, 0))
    count = TokenCount(billed, hidden_reasoning(billed, reasoning, stream))

    # A running count that rose with the events tells exactly how many tokens came after the first one.
    count_increase = stream.last_count - stream.first_count
    has_running_count = 0 < stream.first_count < stream.last_count <= billed
    if has_running_count and count_increase >= len(times) - 1 - _tolerance_tokens(billed):
        count.timed = count_increase
        is_text = content.first_piece and not content.called_tool
        if is_text and stream.first_count > MAX_CONTROL_TOKENS and not count.hidden:
            unseen = stream.first_count - _max_tokens_in([content.first_piece])
            count.hidden = round(unseen) if unseen > MAX_CONTROL_TOKENS else 0
        return count

    tokens = billed - count.hidden
    # Reasoning that is summarised or sent in bundles cannot be timed token by token, but the answer after it can.
    lacks_reasoning_events = content.reasoned and stream.answer_index < reasoning - _tolerance_tokens(reasoning)
    if lacks_reasoning_events and (count.hidden or answer_events > 1):
        count.first_timed, tokens = stream.answer_index, billed - reasoning
    events = len(times) - count.first_timed
    if not events:
        return count
    if _counts_agree(tokens, events):
        count.timed = max(tokens - 1, 0)
    elif tokens > events:
        _account_for_extra_tokens(count, tokens, stream)
    elif content.reasoned and min(tokens, answer_events) > 0 and _counts_agree(tokens, answer_events):
        count.first_timed, count.timed = stream.answer_index, tokens - 1  # usage counts the answer alone
    else:
        count.mismatch = Mismatch.UNCOUNTED_EVENTS
    return count


def _account_for_extra_tokens(count: TokenCount, tokens: int, stream: TokenEvents) -> None:
    """Usage counts more tokens than there were events. They came between events, inside them or before them."""
    times, content = stream.times[count.first_timed :], stream.content
    events = len(times)
    pieces = list(content.pieces)[-events:]
    gap_ns = _usual_gap_ns(times)
    first_piece = pieces[0] if count.first_timed else content.first_piece
    tokens_after_first_event = tokens - _tokens_in_first_event(first_piece, tokens, pieces, events)
    if has_time_for(tokens, times) or not pieces:
        count.timed = tokens_after_first_event
    elif are_single_tokens(pieces, content.called_tool) and gap_ns > AT_ONCE_NS:
        mean_gap_ns = (times[-1] - times[0]) / (events - 1)
        is_even = abs(mean_gap_ns - gap_ns) <= _PACE_TOLERANCE * gap_ns
        if is_even and events > 2:  # the stream has no pause in which the other tokens could have been made
            count.timed = events - 1
            count.hidden += tokens - events
        else:
            count.mismatch = Mismatch.TOOL_CALL_HELD_BACK if content.called_tool else Mismatch.UNSEEN_TOKENS
    elif content.called_tool:
        count.mismatch = Mismatch.TOOL_CALL_HELD_BACK
        if gap_ns <= AT_ONCE_NS:
            count.first_timed = len(stream.times)  # whole calls that came together have no gaps to time
    elif tokens <= _max_tokens_in(pieces) * events / len(pieces):
        count.timed = tokens_after_first_event
    else:
        count.mismatch = Mismatch.UNSEEN_TOKENS
