"""Makes each request's body from the plan, by request number alone, so that any worker makes the same one."""

from dataclasses import dataclass, field, replace
from hashlib import blake2b
from struct import Struct
from typing import Any

import msgspec

from latbench.datasets.rows import BYTES_PER_TOKEN, Message, Row, Turn
from latbench.plan.commands import Briefing, Leg, Mold, Recording, Segment, Table
from latbench.plan.prompts import TAG_WORDS, passage, question, tag

DEFAULT_OUTPUT_TOKENS = 100
# Forcing such a reply to a length would run it past its closing bracket.
_SELF_ENDING = frozenset({"tools", "functions", "response_format", "structured_outputs", "guided_json"})
_KEY = Struct("<QQQ").pack
_DRAWS = Struct("<4I").unpack


@dataclass(slots=True)
class Call:
    mold: Mold
    messages: list[Message]
    output_tokens: int
    prompt_tokens: int = 0
    """As planned; 0 where a file gave the text."""
    reusable_tokens: int = 0
    """How much of the prompt repeats an earlier one on purpose."""
    group: int = -1
    kind: int = 0
    number: int = 0
    seed: int = 0
    turn: int = 0
    turns: int = 1
    row: Row | None = None
    fields: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        chosen = {**self.row.body, **self.mold.body} if self.row else self.mold.body
        fields = {**self.mold.fit.fields, **chosen}
        if "ignore_eos" not in chosen and not _SELF_ENDING.isdisjoint(chosen):
            fields.pop("ignore_eos", None)
        self.fields = {name: value for name, value in fields.items() if value is not None}

    @property
    def ends_by_itself(self) -> bool:
        """Whether the workload lets the model choose the reply's length."""
        return not self.fields.get("ignore_eos") and (
            "ignore_eos" in self.mold.body or not _SELF_ENDING.isdisjoint(self.fields)
        )

    def body(self, chat: bool) -> bytes:
        prompt = {"messages": self.messages} if chat else {"prompt": plain_text(self.messages)}
        return msgspec.json.encode({**self.fields, self.mold.fit.limit_field: self.output_tokens, **prompt})


def plain_text(messages: list[Message]) -> str:
    """The messages' text, without any image parts."""
    contents = [message.get("content") or "" for message in messages]
    return "\n".join(
        content if isinstance(content, str) else "".join(str(part.get("text", "")) for part in content)
        for content in contents
    )


def _draws(seed: int, number: int, turn: int) -> tuple[int, ...]:
    return _DRAWS(blake2b(_KEY(seed, number, turn), digest_size=16).digest())


def _pick(table: Table, draw: int) -> int:
    return table[draw % len(table)]


def _words(mold: Mold, tokens: float) -> int:
    return max(1, round(tokens / mold.fit.tokens_per_word))


def _output_tokens(mold: Mold, draw: int, recorded: Row | Turn | None) -> int:
    if mold.output_tokens:
        return _pick(mold.output_tokens, draw)
    return (recorded.output_tokens if recorded else None) or DEFAULT_OUTPUT_TOKENS


def _ints(column: bytes) -> "memoryview[int]":
    return memoryview(column).cast("i")


def _recorded_text(recording: Recording, index: int, words: int, block_words: int, salt: int) -> str:
    """Equal block ids give equal text, which rebuilds the trace's prefix structure."""
    offsets = _ints(recording.block_offsets)
    blocks = _ints(recording.blocks)[offsets[index] : offsets[index + 1]]
    lefts = range(words, 0, -block_words)
    parts = [passage(salt + block, min(left, block_words)) for block, left in zip(blocks, lefts, strict=False)]
    if (own := words - len(blocks) * block_words) > 0:
        parts.append(passage(salt + index + (1 << 40), own))
    return " ".join(parts)


def _tagged(messages: list[Message], number: int) -> tuple[list[Message], int]:
    """Leads the first user turn with unique words. A system prompt before it stays shared, as in production."""
    place = next((place for place, message in enumerate(messages) if message.get("role") == "user"), 0)
    content, lead = messages[place].get("content") or "", tag(number) + "\n"
    content = lead + content if isinstance(content, str) else [{"type": "text", "text": lead}, *content]
    shared = len(plain_text(messages[:place]).encode()) // BYTES_PER_TOKEN
    return [*messages[:place], {**messages[place], "content": content}, *messages[place + 1 :]], shared


def _synthetic_text(call: Call, words: int, group: int, prefix_salt: int) -> str:
    """Notes in the call which shared prefix it starts with, if any."""
    mold = call.mold
    if not mold.prefix_tokens or words <= TAG_WORDS:
        return question(call.number, words)
    shared = min(_words(mold, mold.prefix_tokens), words - TAG_WORDS)
    call.group = group
    call.reusable_tokens = round(shared * mold.fit.tokens_per_word)
    return f"{passage(prefix_salt + call.group, shared)} {question(call.number, words - shared)}"


def _from_row(call: Call, row: Row, output_draw: int, verbatim: bool) -> Call:
    messages, shared = (row.messages, 0) if verbatim else _tagged(row.messages, call.number)
    return replace(
        call,
        messages=messages,
        output_tokens=_output_tokens(call.mold, output_draw, row),
        reusable_tokens=shared,
        turns=min(call.turns, 1 + len(row.follow_ups)),
        row=row,
    )


def first_call(leg: Leg, segment: Segment, index: int, briefing: Briefing) -> Call:
    kind_draw, prompt_draw, output_draw, group_draw = _draws(segment.seed, index, 0)
    kind = _pick(segment.picks, kind_draw)
    mold, recording = segment.molds[kind], segment.recording
    call = Call(mold, [], 0, kind=kind, number=segment.salt + index, seed=segment.seed + index, turns=mold.turns)
    if recording:
        call.prompt_tokens = _ints(recording.prompt_tokens)[index]
        call.output_tokens = _ints(recording.output_tokens)[index]
    elif mold.prompt_tokens:
        call.prompt_tokens = _pick(mold.prompt_tokens, prompt_draw)
        call.output_tokens = _output_tokens(mold, output_draw, None)
    else:
        return _from_row(call, briefing.rows[call.seed % len(briefing.rows)], output_draw, briefing.verbatim)
    words = _words(mold, call.prompt_tokens - mold.fit.overhead_tokens)
    if recording and recording.block_offsets:
        text = _recorded_text(recording, index, words, _words(mold, recording.block_tokens), segment.salt)
        call.reusable_tokens = _ints(recording.reusable_tokens)[index]
    else:
        group = group_draw % mold.prefix_groups * len(segment.molds) + kind  # Classes share no prefix.
        text = _synthetic_text(call, words, group, leg.prefix_salt)
    call.messages = [{"role": "user", "content": text}]
    return call


def next_call(call: Call, answer: Message, tokens_so_far: int) -> Call:
    """The turn after `call`, carrying the server's real answer. Each tool call gets a made-up result."""
    turn = call.turn + 1
    _, length_draw, output_draw, _ = _draws(call.seed, 0, turn)
    recorded = call.row.follow_ups[call.turn] if call.row else None
    words = _words(call.mold, _pick(call.mold.turn_tokens, length_draw))
    content = recorded.content if recorded else question(call.number + (turn << 32), words)
    results = [
        {"role": "tool", "tool_call_id": tool["id"], "content": content} for tool in answer.get("tool_calls", [])
    ]
    return replace(
        call,
        messages=[*call.messages, answer, *(results or [{"role": "user", "content": content}])],
        output_tokens=_output_tokens(call.mold, output_draw, recorded),
        prompt_tokens=0,
        reusable_tokens=tokens_so_far,
        group=-1,
        turn=turn,
    )
