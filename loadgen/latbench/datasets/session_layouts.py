"""Turns the layouts of session traces that give lengths and no text, Weka's and Mooncake's, into steps."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from latbench.datasets.source import quote
from latbench.datasets.steps import Step
from latbench.errors import BadInput

Rows = Iterable[tuple[int, dict[str, Any]]]
_MOONCAKE_BLOCK_TOKENS = 512
_ROUNDING_S = 1e-3
MAX_SUBAGENT_DEPTH = 8
WEKA_FIELDS = "block_size and requests, each with t, in and out"
MOONCAKE_FIELDS = "session_id, input_length, output_length and delay"


class ParsedSession(Struct):
    line: int
    block_tokens: int
    shares_blocks: bool
    """Whether a block id stands for the same text in other sessions."""
    steps: list[Step] = []
    blocks: list[list[int]] = []
    """The block ids of each step's prompt."""
    max_parallel: int = 1
    pauses_include_replies: bool = False
    """Whether a pause had to be taken from the start of one request to the start of the next."""
    block_ends: list[list[int]] = []
    """Where blocks are messages of any size: the tokens up to the end of each, for each step."""
    has_estimates: bool = False
    """Whether a length had to be estimated from text."""


class WekaEntry(Struct):
    """A request, or a subagent with requests of its own. Times are in seconds."""

    t: float
    prompt_tokens: int | None = field(default=None, name="in")
    output_tokens: int | None = field(default=None, name="out")
    hash_ids: list[int] | None = None
    api_time: float | None = None
    think_time: float | None = None
    duration_ms: float | None = None
    requests: "list[WekaEntry] | None" = None


class WekaTrace(Struct):
    block_size: int
    requests: list[WekaEntry]
    hash_id_scope: str | None = None


class _MooncakeRow(Struct):
    """Times are in milliseconds."""

    input_length: int
    output_length: int
    session_id: str | int | None = None
    delay: float | None = None
    timestamp: float | None = None
    hash_ids: list[int] | None = None


class _Ended(NamedTuple):
    """When a step ended in the recording."""

    at_s: float
    step: int


def converted(row: Any, layout: Any, line: int, fields: str) -> Any:
    try:
        return msgspec.convert(row, layout, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise BadInput(f"line {line}: {str(error)[:200]}; this layout has {fields}") from None


def check_not_negative(line: int, values: dict[str, float | None]) -> None:
    for name, value in values.items():
        if value is not None and not 0 <= value < math.inf:
            raise BadInput(f"line {line}: {name} is {quote(value)}; write a number, 0 or more")


class WekaReader:
    """A request waits for those of its own agent, and for the subagents, that had ended when it was recorded."""

    def __init__(self, trace: WekaTrace, line: int) -> None:
        if trace.block_size < 1:
            raise BadInput(f"line {line}: block_size is {trace.block_size}; write the tokens of a block, such as 64")
        self.session = ParsedSession(line, trace.block_size, shares_blocks=trace.hash_id_scope == "global")
        self._changes: list[tuple[float, int]] = []
        start_s = min((entry.t for entry in trace.requests), default=0)
        self._read_agent(trace.requests, 0, [], start_s, depth=0)
        self.session.max_parallel = max([1, *accumulate(change for _, change in sorted(self._changes))])

    def _read_agent(
        self, entries: list[WekaEntry], origin_s: float, awaited: list[_Ended], since_s: float, depth: int
    ) -> list[_Ended]:
        """Returns the steps for which no later one of this agent waits."""
        unjoined: list[_Ended] = []
        for entry in sorted(entries, key=lambda entry: entry.t):
            times = {"t": entry.t, "api_time": entry.api_time, "duration_ms": entry.duration_ms}
            check_not_negative(self.session.line, times | {"in": entry.prompt_tokens, "out": entry.output_tokens})
            at_s = origin_s + entry.t
            if ended := [each for each in unjoined if each.at_s <= at_s + _ROUNDING_S]:
                awaited, since_s = ended, max(each.at_s for each in ended)
                unjoined = [each for each in unjoined if each.at_s > at_s + _ROUNDING_S]
            if entry.requests is None:
                unjoined.append(self._read_request(entry, at_s, awaited, since_s))
            else:
                unjoined += self._read_subagent(entry, at_s, awaited, since_s, depth + 1)
        return unjoined

    def _read_subagent(
        self, entry: WekaEntry, at_s: float, awaited: list[_Ended], since_s: float, depth: int
    ) -> list[_Ended]:
        if depth > MAX_SUBAGENT_DEPTH:
            raise BadInput(f"line {self.session.line}: subagents are nested more than {MAX_SUBAGENT_DEPTH} deep")
        requests = entry.requests or []
        # Some recorders count a subagent's times from its own start, and others from that of the session.
        is_relative = any(request.t < at_s - _ROUNDING_S for request in requests)
        ends = self._read_agent(requests, at_s if is_relative else 0, awaited, since_s, depth)
        if all(request.api_time is not None for request in requests):
            return ends
        return [_Ended(max(end.at_s, at_s + (entry.duration_ms or 0) / 1e3), end.step) for end in ends]

    def _read_request(self, entry: WekaEntry, at_s: float, awaited: list[_Ended], since_s: float) -> _Ended:
        session = self.session
        if entry.prompt_tokens is None or entry.output_tokens is None:
            raise BadInput(f"line {session.line}: the request at t {entry.t:g} lacks in or out; write its tokens")
        pause_s = at_s - since_s
        if awaited and entry.api_time is None:
            if entry.think_time is not None and 0 <= entry.think_time < math.inf:
                pause_s = entry.think_time
            else:
                session.pauses_include_replies = True
        after = tuple(each.step for each in awaited)
        session.steps.append(Step(max(entry.prompt_tokens, 1), max(entry.output_tokens, 1), max(pause_s, 0), after))
        session.blocks.append(entry.hash_ids or [])
        end_s = at_s + (entry.api_time or 0)
        self._changes += [(at_s, 1), (max(end_s - _ROUNDING_S, at_s + _ROUNDING_S / 2), -1)]
        return _Ended(end_s, len(session.steps) - 1)


def weka_sessions(rows: Rows) -> Iterator[ParsedSession]:
    """Each row is a session, and each request states its whole prompt."""
    for line, row in rows:
        yield WekaReader(converted(row, WekaTrace, line, WEKA_FIELDS), line).session


def _add_mooncake_turn(session: ParsedSession, turn: _MooncakeRow, previous: _MooncakeRow) -> None:
    pause_ms = turn.delay or 0
    if turn.delay is None and turn.timestamp is not None and previous.timestamp is not None:
        pause_ms = max(turn.timestamp - previous.timestamp, 0)
        session.pauses_include_replies = True
    last, added = session.steps[-1], max(turn.input_length, 1)
    prompt_tokens = last.prompt_tokens + last.output_tokens + added
    after = (len(session.steps) - 1,)
    session.steps.append(Step(prompt_tokens, max(turn.output_length, 1), pause_ms / 1e3, after, added))
    session.blocks.append([])


def mooncake_sessions(rows: Rows, max_rows: int) -> Iterator[ParsedSession]:
    """Each row is a turn, and states only the tokens that it adds. A row with no session_id is a session by itself."""
    sessions: dict[str | int, tuple[ParsedSession, _MooncakeRow]] = {}
    for count, (line, row) in enumerate(rows):
        if count == max_rows:
            raise BadInput(f"line {line}: the file has more than {max_rows:,} requests; use a part of it")
        turn: _MooncakeRow = converted(row, _MooncakeRow, line, MOONCAKE_FIELDS)
        names = ("input_length", "output_length", "delay", "timestamp")
        check_not_negative(line, {name: getattr(turn, name) for name in names})
        key = line if turn.session_id is None else str(turn.session_id)
        if key in sessions:
            session, previous = sessions[key]
            _add_mooncake_turn(session, turn, previous)
        else:
            first = Step(max(turn.input_length, 1), max(turn.output_length, 1))
            session = ParsedSession(line, _MOONCAKE_BLOCK_TOKENS, True, [first], [turn.hash_ids or []])
        sessions[key] = session, turn
    for session, _ in sessions.values():
        yield session
