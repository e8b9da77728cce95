"""Makes each request's body from the plan, by request number alone, so that any worker makes the same one."""

from dataclasses import dataclass, field, replace
from hashlib import blake2b
from struct import Struct
from typing import Any

import msgspec

from latbench.datasets.rows import BYTES_PER_TOKEN, Message, Row, Turn
from latbench.datasets.rows import plain_text as plain_text
from latbench.plan.commands import Period, Quantiles, RequestTemplate, StageGroup, TraceColumns, WorkerConfig
from latbench.plan.prompts import TAG_WORDS, passage, question, tag
from latbench.protocol.apis import CHAT, COMPLETIONS, Api
from latbench.protocol.events import Delta

DEFAULT_OUTPUT_TOKENS = 100
# Forcing such a reply to a length would run it past its closing bracket.
_SELF_ENDING = frozenset({"tools", "functions", "response_format", "structured_outputs", "guided_json"})
_KEY = Struct("<QQQ").pack
_DRAWS = Struct("<4I").unpack


@dataclass(slots=True)
class Request:
    template: RequestTemplate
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
        chosen = {**self.row.body, **self.template.body} if self.row else self.template.body
        fields = {**self.template.calibration.fields, **chosen}
        if "ignore_eos" not in chosen and not _SELF_ENDING.isdisjoint(chosen):
            fields.pop("ignore_eos", None)
        self.fields = {name: value for name, value in fields.items() if value is not None}

    @property
    def ends_by_itself(self) -> bool:
        """Whether the workload lets the model choose the reply's length."""
        return not self.fields.get("ignore_eos") and (
            "ignore_eos" in self.template.body or not _SELF_ENDING.isdisjoint(self.fields)
        )

    def body(self, api: Api | bool) -> bytes:
        if isinstance(api, bool):
            api = CHAT if api else COMPLETIONS
        output_limit = {self.template.calibration.limit_field: self.output_tokens}
        return msgspec.json.encode(self.fields | api.request_body(self.messages, output_limit))


def _draws(seed: int, number: int, turn: int) -> tuple[int, ...]:
    return _DRAWS(blake2b(_KEY(seed, number, turn), digest_size=16).digest())


def _pick(table: Quantiles, draw: int) -> int:
    return table[draw % len(table)]


def _words(template: RequestTemplate, tokens: float) -> int:
    return max(1, round(tokens / template.calibration.tokens_per_word))


def _output_tokens(template: RequestTemplate, draw: int, recorded: Row | Turn | None) -> int:
    if template.output_tokens:
        return _pick(template.output_tokens, draw)
    return (recorded.output_tokens if recorded else None) or DEFAULT_OUTPUT_TOKENS


def _ints(column: bytes) -> "memoryview[int]":
    return memoryview(column).cast("i")


def _recorded_text(recording: TraceColumns, index: int, words: int, block_words: int, salt: int) -> str:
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


def _synthetic_text(request: Request, words: int, group: int, prefix_salt: int) -> str:
    """Notes in the call which shared prefix it starts with, if any."""
    template = request.template
    if not template.prefix_tokens or words <= TAG_WORDS:
        return question(request.number, words)
    shared = min(_words(template, template.prefix_tokens), words - TAG_WORDS)
    request.group = group
    request.reusable_tokens = round(shared * template.calibration.tokens_per_word)
    return f"{passage(prefix_salt + request.group, shared)} {question(request.number, words - shared)}"


def _from_row(request: Request, row: Row, output_draw: int, verbatim: bool) -> Request:
    messages, shared = (row.messages, 0) if verbatim else _tagged(row.messages, request.number)
    return replace(
        request,
        messages=messages,
        output_tokens=_output_tokens(request.template, output_draw, row),
        reusable_tokens=shared,
        turns=min(request.turns, 1 + len(row.follow_ups)),
        row=row,
    )


def first_request(stage_group: StageGroup, period: Period, index: int, worker_config: WorkerConfig) -> Request:
    kind_draw, prompt_draw, output_draw, group_draw = _draws(period.seed, index, 0)
    kind = _pick(period.class_table, kind_draw)
    template, recording = period.templates[kind], period.recording
    request = Request(
        template, [], 0, kind=kind, number=period.salt + index, seed=period.seed + index, turns=template.turns
    )
    if recording:
        request.prompt_tokens = _ints(recording.prompt_tokens)[index]
        request.output_tokens = _ints(recording.output_tokens)[index]
    elif template.prompt_tokens:
        request.prompt_tokens = _pick(template.prompt_tokens, prompt_draw)
        request.output_tokens = _output_tokens(template, output_draw, None)
    else:
        return _from_row(
            request, worker_config.rows[request.seed % len(worker_config.rows)], output_draw, worker_config.verbatim
        )
    words = _words(template, request.prompt_tokens - template.calibration.overhead_tokens)
    if recording and recording.block_offsets:
        text = _recorded_text(recording, index, words, _words(template, recording.block_tokens), period.salt)
        request.reusable_tokens = _ints(recording.reusable_tokens)[index]
    else:
        group = group_draw % template.prefix_groups * len(period.templates) + kind  # Classes share no prefix.
        text = _synthetic_text(request, words, group, stage_group.prefix_salt)
    request.messages = [{"role": "user", "content": text}]
    return request


def next_request(request: Request, api: Api, deltas: list[Delta], tokens_so_far: int) -> Request:
    """The turn after `request`, carrying the server's real answer."""
    turn = request.turn + 1
    _, length_draw, output_draw, _ = _draws(request.seed, 0, turn)
    recorded = request.row.follow_ups[request.turn] if request.row else None
    words = _words(request.template, _pick(request.template.turn_tokens, length_draw))
    content = recorded.content if recorded else question(request.number + (turn << 32), words)
    return replace(
        request,
        messages=[*request.messages, *api.next_turn(deltas, content)],
        output_tokens=_output_tokens(request.template, output_draw, recorded),
        prompt_tokens=0,
        reusable_tokens=tokens_so_far,
        group=-1,
        turn=turn,
    )
