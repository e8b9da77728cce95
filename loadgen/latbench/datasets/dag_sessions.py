"""Turns AIPerf's dag_jsonl, whose conversations start one another, into steps."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, repeat
from typing import Annotated, Any

from msgspec import Meta, Struct

from latbench.datasets.message_blocks import Block, block_of
from latbench.datasets.rows import DEFAULT_OUTPUT_TOKENS
from latbench.datasets.session_layouts import MAX_SUBAGENT_DEPTH, ParsedSession, Rows, converted
from latbench.datasets.source import quote
from latbench.datasets.steps import Step
from latbench.errors import BadInput
from latbench.spec.workload import MAX_TURNS

DAG_FIELDS = "session_id and turns, each with messages"
_Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]
_Names = Annotated[list[str], Meta(min_length=1)]


class _Fork(Struct):
    child: str


class _Spawn(Struct):
    children: _Names
    join_at: int | None = None


class _Turn(Struct):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Any] | None = None
    delay: _Milliseconds | None = None
    forks: list[str | _Fork] | None = None
    """Conversations that go on from this turn's prompt and reply."""
    spawns: list[str | _Spawn] | None = None
    """Conversations that start afresh. The next turn waits for them, or the turn `join_at` does."""

    @property
    def forked(self) -> list[str]:
        return [fork if isinstance(fork, str) else fork.child for fork in self.forks or ()]

    @property
    def spawned(self) -> list[_Spawn]:
        return [_Spawn([spawn]) if isinstance(spawn, str) else spawn for spawn in self.spawns or ()]


class _Round(Struct):
    spawns: _Names
    think_time_ms: _Milliseconds | None = None


class _Conversation(Struct):
    """One with no turns is an orchestrator. It starts conversations in rounds, and each round waits for the last."""

    session_id: str
    turns: list[_Turn] | None = None
    context_mode: str | None = None
    pre_session_spawns: list[str] | None = None
    spawns: list[str] | None = None
    rounds: Annotated[int, Meta(ge=1)] | list[_Round] | None = None
    think_time_ms: _Milliseconds | None = None

    def each_round(self) -> Iterator[_Round]:
        if isinstance(self.rounds, list):
            return iter(self.rounds)
        return repeat(_Round(self.spawns), min(self.rounds or 1, MAX_TURNS + 1)) if self.spawns else iter(())

    def children(self) -> set[str]:
        names = {*(self.pre_session_spawns or ()), *(self.spawns or ())}
        if isinstance(self.rounds, list):
            names.update(*(each.spawns for each in self.rounds))
        for turn in self.turns or ():
            names.update(turn.forked, *(spawn.children for spawn in turn.spawned))
        return names


class _Played(Struct):
    last_steps: list[int]
    """Those for which no later step of these conversations waits."""
    max_parallel: int
    """An upper limit."""


class _TreeReader:
    """Reads a conversation, and all that it starts, as one session. It stops once that is past the limit of turns."""

    def __init__(self, conversations: dict[str, _Conversation], root: str, line: int) -> None:
        self._conversations = conversations
        self.session = ParsedSession(line, 1, shares_blocks=True, has_estimates=True)
        self.session.max_parallel = max(self._play([root], [], [], 0, depth=0).max_parallel, 1)

    @property
    def _is_full(self) -> bool:
        return len(self.session.steps) > MAX_TURNS

    def _play(self, names: list[str], context: list[Block], after: list[int], pause_ms: float, depth: int) -> _Played:
        """Adds conversations that run in parallel."""
        played = _Played([], 0)
        for name in names:
            if depth > MAX_SUBAGENT_DEPTH:
                raise BadInput(
                    f"line {self.session.line}: {quote(name)} is nested more than {MAX_SUBAGENT_DEPTH} deep;"
                    " do conversations start one another in a circle?"
                )
            if self._is_full:
                break
            conversation = self._conversations[name]
            if conversation.turns:
                one = self._play_turns(conversation, context, after, pause_ms, depth + 1)
            else:
                one = self._play_rounds(conversation, after, depth + 1)
            played.last_steps += one.last_steps
            played.max_parallel += one.max_parallel
        return played

    def _play_rounds(self, conversation: _Conversation, after: list[int], depth: int) -> _Played:
        max_parallel = 0
        for each in conversation.each_round():
            think_ms = conversation.think_time_ms if each.think_time_ms is None else each.think_time_ms
            played = self._play(each.spawns, [], after, (think_ms or 0) if after else 0, depth)
            after, max_parallel = played.last_steps, max(max_parallel, played.max_parallel)
        return _Played(after, max_parallel)

    def _play_turns(
        self, conversation: _Conversation, context: list[Block], after: list[int], pause_ms: float, depth: int
    ) -> _Played:
        early = self._play(conversation.pre_session_spawns or [], [], after, pause_ms, depth)
        unjoined, max_parallel = early.last_steps, early.max_parallel + 1
        joins: defaultdict[int, list[int]] = defaultdict(list)
        for number, turn in enumerate(conversation.turns or ()):
            if self._is_full:
                break
            if conversation.context_mode == "message_array_with_responses":
                context = []
            context = self._add_step(turn, context, after + joins.pop(number, []), pause_ms + (turn.delay or 0))
            after, pause_ms = [len(self.session.steps) - 1], 0
            forked = self._play(turn.forked, context, after, 0, depth)
            unjoined += forked.last_steps
            max_parallel += forked.max_parallel
            for spawn in turn.spawned:
                spawned = self._play(spawn.children, [], after, 0, depth)
                joins[spawn.join_at or number + 1] += spawned.last_steps
                max_parallel += spawned.max_parallel
        return _Played([*after, *unjoined, *(step for steps in joins.values() for step in steps)], max_parallel)

    def _add_step(self, turn: _Turn, context: list[Block], after: list[int], pause_ms: float) -> list[Block]:
        """Returns the context with this turn and its reply."""
        session = self.session
        context = [*context, *map(block_of, turn.messages)]
        blocks = [block_of(turn.tools), *context] if turn.tools else context
        ends = list(accumulate(block.tokens for block in blocks))
        output_tokens = turn.max_tokens or DEFAULT_OUTPUT_TOKENS
        session.steps.append(Step(ends[-1], output_tokens, pause_ms / 1e3, tuple(sorted(set(after)))))
        session.blocks.append([block.text_id for block in blocks])
        session.block_ends.append(ends)
        return [*context, Block(hash((session.line, len(session.steps))), output_tokens)]


def dag_sessions(rows: Rows, max_rows: int) -> Iterator[ParsedSession]:
    """Each row is a conversation. One that no other starts is the root of a session."""
    conversations: dict[str, _Conversation] = {}
    lines: dict[str, int] = {}
    for count, (line, row) in enumerate(rows):
        if count == max_rows:
            raise BadInput(f"line {line}: the file has more than {max_rows:,} conversations; use a part of it")
        conversation: _Conversation = converted(row, _Conversation, line, DAG_FIELDS)
        name = conversation.session_id
        if name in lines:
            raise BadInput(f"line {line}: session_id {quote(name)} is also on line {lines[name]}; make it unique")
        if not (conversation.turns or any(conversation.each_round())):
            raise BadInput(f"line {line}: {quote(name)} has neither turns nor spawns; this layout has {DAG_FIELDS}")
        conversations[name], lines[name] = conversation, line
    started: set[str] = set()
    for name, conversation in conversations.items():
        children = conversation.children()
        if missing := sorted(child for child in children if child not in lines):
            raise BadInput(f"line {lines[name]}: it starts {quote(missing[0])}, and no row has that session_id")
        started |= children
    if len(started) == len(lines):
        raise BadInput("every conversation is started by another, so none can be first; remove the circle")
    for name, line in lines.items():
        if name not in started:
            yield _TreeReader(conversations, name, line).session
