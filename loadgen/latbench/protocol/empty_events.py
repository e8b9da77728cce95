"""Decides which events with no text were tokens.

A real token can have no text: part of a character, a special token, or text that the server holds back. A keep-alive
looks the same, so only the server's count tells them apart.
"""

from collections.abc import Sequence
from itertools import product

from latbench.protocol.content import ReplyContent
from latbench.protocol.counting import are_single_tokens, has_time_for

_MAX_GAPS_AHEAD = 4
"""How many usual gaps an empty first token may lie before the next. A keep-alive comes while the prompt is read."""
_MIN_FINISH_GAP_SHARE = 0.25


def empty_token_times(
    missing: int, times: Sequence[int], empty_times: Sequence[int], finish_ns: int, content: ReplyContent
) -> list[int]:
    """The times of the empty events that hold the `missing` tokens. finish_ns is an empty finish event's, or 0."""
    finish = [finish_ns] if finish_ns else []
    if not times:
        candidates = [*empty_times, *finish]
        if len(empty_times) == missing:
            return list(empty_times)
        return candidates[-missing:] if len(candidates) >= missing else []
    mean_gap_ns = (times[-1] - times[0]) / max(len(times) - 1, 1)
    inner = [at_ns for at_ns in empty_times if at_ns >= times[0]]
    leading = _leading_times(times[0], empty_times, mean_gap_ns)
    if leading and finish_ns - max([times[-1], *inner]) < _MIN_FINISH_GAP_SHARE * mean_gap_ns:
        finish = []  # it came with the token before it, so it is the less likely to hold one
    # The first combination of these events that makes the count come out right is taken.
    for with_inner, with_finish in product((inner, []), (finish, [])):
        still_missing = missing - len(with_inner) - len(with_finish)
        if 0 <= still_missing <= len(leading):
            return [*leading[len(leading) - still_missing :], *with_inner, *with_finish]
    # Some tokens had no event at all. If events hold several tokens each, the empty ones need not hold any.
    if len(inner) > missing or not are_single_tokens(content.pieces, content.called_tool):
        return []
    with_all = sorted([*times, *inner, *finish])
    return [*inner, *finish] if has_time_for(len(times) + missing, with_all) else []


def _leading_times(first_ns: int, empty_times: Sequence[int], mean_gap_ns: float) -> list[int]:
    """The empty events that lead up to the first token with text at about the stream's own pace."""
    leading = []
    next_ns = first_ns
    for at_ns in reversed(empty_times):
        if at_ns < first_ns and next_ns - at_ns <= _MAX_GAPS_AHEAD * mean_gap_ns:
            leading.append(at_ns)
            next_ns = at_ns
    return leading[::-1]
