"""Makes each request from the plan and the request's index alone, so that any worker makes the same one."""

from dataclasses import dataclass, field, replace
from hashlib import blake2b
from struct import Struct
from typing import Any

import msgspec

from latbench.datasets.rows import BYTES_PER_TOKEN, DEFAULT_OUTPUT_TOKENS, Message, Row, Turn, plain_text
from latbench.plan.batches import batch_of
from latbench.plan.commands import Period, Quantiles, RequestTemplate, StageGroup, TraceColumns, WorkerConfig
from latbench.plan.images import drawn_images, with_images
from latbench.plan.prompts import TAG_WORDS, passage, question, tag
from latbench.plan.session import Session
from latbench.protocol.apis import Api
from latbench.protocol.chat_form import Reuse
from latbench.protocol.events import Delta

FRAMING_TOKENS = 16  # the unique words that begin a prompt, and a turn's part of the chat template
# Forcing such a reply to a length would run it past its closing bracket.
_STRUCTURED_OUTPUT_FIELDS = frozenset({"tools", "functions", "response_format", "structured_outputs", "guided_json"})
_UNSHARED_TEXT_OFFSET = 1 << 40  # above every block id
_pack_key = Struct("<QQQ").pack
_unpack_draws = Struct("<4I").unpack


@dataclass(slots=True)
class Request:
    template: RequestTemplate
    messages: list[Message]
    output_tokens: int
    prompt_tokens: int = 0
    """As planned; 0 where a file gave the text."""
    reusable_tokens: int = 0
    """How much of the prompt repeats an earlier one on purpose."""
    prefix_group: int = -1
    """Which shared prefix the prompt starts with, or -1."""
    prefix_chars: int = 0
    """Where that prefix ends in the first message."""
    class_index: int = 0
    number: int = 0
    """Makes the text unique."""
    seed: int = 0
    """Fixes the lengths of later turns, and the row of a dataset."""
    turn: int = 0
    turns: int = 1
    row: Row | None = None
    session: Session | None = None
    offset_s: float = 0
    """When it starts, on its session's clock."""
    ends_session: bool = False
    added_tokens: int = 0
    """The new text of a later turn."""
    context_tokens: int = 0
    """An estimate of the prompt of a conversation's turn."""
    give_up_s: float = 0
    """How long its client waits for the reply. 0 is for as long as load.timeout."""
    inputs: int = 0
    """How many texts it has to be embedded or ranked. 0 where it asks for tokens."""
    images: int = 0
    """How many synthetic images it has. prompt_tokens leaves them out."""
    fields: dict[str, Any] = field(init=False)
    """The body, without the prompt and the output limit."""

    def __post_init__(self) -> None:
        chosen = {**self.row.body, **self.template.body} if self.row else self.template.body
        fields = {**self.template.calibration.fields, **chosen}
        # False is every engine's default, and a hosted API refuses the field whatever its value.
        if not chosen.get("ignore_eos", not _is_structured(chosen)):
            fields.pop("ignore_eos", None)
        self.fields = {name: value for name, value in fields.items() if value is not None}

    @property
    def ends_by_itself(self) -> bool:
        """Whether the workload lets the model choose the reply's length."""
        if self.fields.get("ignore_eos"):
            return False
        return "ignore_eos" in self.template.body or _is_structured(self.fields)

    def body(self, api: Api) -> bytes:
        output_limit = {self.template.calibration.limit_field: self.output_tokens}
        messages, fields = self.messages, self.fields
        if self.template.stored_history and api.continuation:
            messages, previous = api.continuation(messages)
            fields = fields | previous
        body = api.translate(fields | api.request_body(messages, output_limit))
        if api.mark_for_cache and "cache_control" not in self.template.body:
            api.mark_for_cache(body, Reuse(self.row is not None, self.prefix_chars, self._carries_history))
        return msgspec.json.encode(body)

    @property
    def _carries_history(self) -> bool:
        """Whether each turn of its conversation repeats the messages of the last."""
        steps = self.session.steps if self.session else []
        return self.turns > 1 and (not steps or bool(steps[-1].added_tokens))


def _is_structured(fields: dict[str, Any]) -> bool:
    if any(fields.get(name) is not None for name in _STRUCTURED_OUTPUT_FIELDS):
        return True
    match fields.get("text") or fields.get("output_config"):  # where Responses and Messages have their formats
        case {"format": {"type": kind}}:
            return bool(kind != "text")
    return False


def _draws(seed: int, number: int, turn: int) -> tuple[int, ...]:
    """Four random numbers that depend only on the arguments."""
    return _unpack_draws(blake2b(_pack_key(seed, number, turn), digest_size=16).digest())


def _drawn_value(table: Quantiles, draw: int) -> int:
    return table[draw % len(table)]


def _word_count(template: RequestTemplate, tokens: float) -> int:
    return max(1, round(tokens / template.calibration.tokens_per_word))


def _output_tokens(template: RequestTemplate, draw: int, recorded: Row | Turn | None) -> int:
    if template.output_tokens:
        return _drawn_value(template.output_tokens, draw)
    if recorded and recorded.output_tokens:
        return recorded.output_tokens
    return DEFAULT_OUTPUT_TOKENS


def _ints(column: bytes) -> "memoryview[int]":
    return memoryview(column).cast("i")


def _trace_text(trace_columns: TraceColumns, index: int, words: int, block_words: int, salt: int) -> str:
    """Equal block ids give equal text, which rebuilds the trace's prefix structure."""
    offsets = _ints(trace_columns.block_offsets)
    blocks = _ints(trace_columns.blocks)[offsets[index] : offsets[index + 1]]
    parts = []
    words_left = words
    for block in blocks:
        if words_left <= 0:
            break
        parts.append(passage(salt + block, min(words_left, block_words)))
        words_left -= block_words
    if words_left > 0:
        parts.append(passage(salt + _UNSHARED_TEXT_OFFSET + index, words_left))
    return " ".join(parts)


def _messages_with_tag(messages: list[Message], number: int) -> tuple[list[Message], int]:
    """Starts the first user turn with unique words. Also returns the tokens before that turn.

    A system prompt so stays shared between requests, as in production.
    """
    index = next((index for index, message in enumerate(messages) if message.get("role") == "user"), 0)
    content = messages[index].get("content") or ""
    tag_line = tag(number) + "\n"
    content = tag_line + content if isinstance(content, str) else [{"type": "text", "text": tag_line}, *content]
    shared = len(plain_text(messages[:index]).encode()) // BYTES_PER_TOKEN
    return [*messages[:index], {**messages[index], "content": content}, *messages[index + 1 :]], shared


def _synthetic_text(request: Request, words: int, prefix_group: int, prefix_salt: int) -> str:
    """Also notes in the request which shared prefix it starts with, if any."""
    template = request.template
    if not template.prefix_tokens or words <= TAG_WORDS:
        return question(request.number, words)
    shared = min(_word_count(template, template.prefix_tokens), words - TAG_WORDS)
    request.prefix_group = prefix_group
    request.reusable_tokens = round(shared * template.calibration.tokens_per_word)
    prefix = passage(prefix_salt + request.prefix_group, shared)
    request.prefix_chars = len(prefix)
    return f"{prefix} {question(request.number, words - shared)}"


def _request_from_row(request: Request, row: Row, output_draw: int, verbatim: bool) -> Request:
    messages, shared = (row.messages, 0) if verbatim else _messages_with_tag(row.messages, request.number)
    return replace(
        request,
        messages=messages,
        output_tokens=_output_tokens(request.template, output_draw, row),
        reusable_tokens=shared,
        turns=min(request.turns, 1 + len(row.follow_ups)),
        row=row,
    )


def _add_batch(request: Request, lengths: Quantiles | None, worker_config: WorkerConfig) -> Request:
    template = request.template
    request.messages, request.prompt_tokens = batch_of(template, lengths, request.seed, request.number, worker_config)
    request.inputs, request.output_tokens = len(request.messages) - bool(template.query_tokens), 0
    return request


def _add_images(request: Request, shared_salt: int) -> Request:
    plan, calibration = request.template.images, request.template.calibration
    if plan and (urls := drawn_images(plan, request.seed, request.number, shared_salt)):
        request.messages, request.images = with_images(request.messages, urls), len(urls)
        if request.prompt_tokens:  # The images' tokens are found by subtracting this, so it is what the text came to.
            words = _word_count(request.template, request.prompt_tokens - calibration.overhead_tokens)
            request.prompt_tokens = round(calibration.overhead_tokens + words * calibration.tokens_per_word)
    return request


def first_request(stage_group: StageGroup, period: Period, index: int, worker_config: WorkerConfig) -> Request:
    class_draw, prompt_draw, output_draw, group_draw = _draws(period.seed, index, 0)
    class_index = _drawn_value(period.class_table, class_draw)
    template = period.templates[class_index]
    trace_columns = period.trace_columns
    request = Request(
        template,
        [],
        0,
        class_index=class_index,
        number=period.salt + index,
        seed=period.seed + index,
        turns=template.turns,
    )
    if template.batch_sizes:
        lengths = [_ints(trace_columns.prompt_tokens)[index]] if trace_columns else template.prompt_tokens
        return _add_batch(request, lengths, worker_config)
    if trace_columns:
        request.prompt_tokens = _ints(trace_columns.prompt_tokens)[index]
        request.output_tokens = _ints(trace_columns.output_tokens)[index]
    elif template.prompt_tokens:
        request.prompt_tokens = _drawn_value(template.prompt_tokens, prompt_draw)
        request.output_tokens = _output_tokens(template, output_draw, None)
    else:
        row = worker_config.rows[request.seed % len(worker_config.rows)]
        return _add_images(
            _request_from_row(request, row, output_draw, worker_config.verbatim), stage_group.prefix_salt
        )
    words = _word_count(template, request.prompt_tokens - template.calibration.overhead_tokens)
    if trace_columns and trace_columns.block_offsets:
        text = _trace_text(trace_columns, index, words, _word_count(template, trace_columns.block_tokens), period.salt)
        request.reusable_tokens = _ints(trace_columns.reusable_tokens)[index]
    else:
        # No two classes share a prefix.
        prefix_group = group_draw % template.prefix_groups * len(period.templates) + class_index
        text = _synthetic_text(request, words, prefix_group, stage_group.prefix_salt)
    request.messages = [{"role": "user", "content": text}]
    return _add_images(request, stage_group.prefix_salt)


def next_request(
    request: Request, api: Api, deltas: list[Delta], tokens_so_far: int, added_tokens: int | None = None
) -> Request:
    """The turn after `request`, carrying the server's real answer."""
    turn = request.turn + 1
    _, length_draw, output_draw, _ = _draws(request.seed, 0, turn)
    recorded = request.row.follow_ups[request.turn] if request.row else None
    added_tokens = added_tokens or _drawn_value(request.template.turn_tokens, length_draw)
    words = _word_count(request.template, added_tokens)
    content = recorded.content if recorded else question(request.number + (turn << 32), words)
    return replace(
        request,
        messages=[*request.messages, *api.next_turn(deltas, content)],
        output_tokens=_output_tokens(request.template, output_draw, recorded),
        prompt_tokens=0,
        reusable_tokens=tokens_so_far,
        prefix_group=-1,
        turn=turn,
        added_tokens=added_tokens,
    )
