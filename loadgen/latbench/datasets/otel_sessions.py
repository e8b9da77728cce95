"""Turns OpenTelemetry traces, as inference-perf reads them, into steps."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct, field

from latbench.datasets.message_blocks import block_of
from latbench.datasets.session_layouts import ParsedSession, Rows, WekaEntry, WekaReader, WekaTrace, converted
from latbench.errors import BadInput

OTEL_FIELDS = "spans, each with start_time, end_time and gen_ai attributes"


class _Attributes(Struct):
    """Messages and tools are lists, or the JSON of those."""

    messages: str | list[Any] = field(name="gen_ai.input.messages")
    system: Any = field(default=None, name="gen_ai.system_instructions")
    tools: Any = field(default=None, name="gen_ai.tool.definitions")
    output_messages: Any = field(default=None, name="gen_ai.output.messages")
    output_text: Any = field(default=None, name="gen_ai.output.text")
    completion: Any = field(default=None, name="gen_ai.completion")
    output: Any = field(default=None, name="gen_ai.output")
    input_tokens: int | None = field(default=None, name="gen_ai.usage.input_tokens")
    prompt_tokens: int | None = field(default=None, name="gen_ai.usage.prompt_tokens")
    output_tokens: int | None = field(default=None, name="gen_ai.usage.output_tokens")
    completion_tokens: int | None = field(default=None, name="gen_ai.usage.completion_tokens")


class _ChatSpan(Struct):
    start_time: datetime
    attributes: _Attributes
    end_time: datetime | None = None


class _AnySpan(Struct):
    name: str | None = None
    attributes: dict[str, Any] | None = None

    @property
    def is_chat(self) -> bool:
        attributes = self.attributes or {}
        is_named = attributes.get("gen_ai.operation.name") == "chat" or (self.name or "").startswith("chat ")
        return is_named and bool(attributes.get("gen_ai.input.messages"))


def _seconds(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _decoded(value: Any) -> Any:
    """Text that is not JSON stays text."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (ValueError, msgspec.DecodeError, RecursionError):
        return value


def _chat_spans(row: dict[str, Any], line: int) -> list[_ChatSpan]:
    """In the order of their starts. Some recorders write a span twice."""
    spans = converted(row.get("spans"), list[dict[str, Any]], line, OTEL_FIELDS)
    chats = [span for span in spans if converted(span, _AnySpan, line, OTEL_FIELDS).is_chat]
    distinct = {repr(span): span for span in converted(chats, list[_ChatSpan], line, OTEL_FIELDS)}
    return sorted(distinct.values(), key=lambda span: _seconds(span.start_time))


def _request(span: _ChatSpan, origin_s: float, line: int) -> tuple[WekaEntry, list[int]]:
    """Also returns the tokens up to the end of each message."""
    given = span.attributes
    messages = _decoded(given.messages)
    if not isinstance(messages, list):
        raise BadInput(
            f"line {line}: gen_ai.input.messages of the span at {span.start_time.isoformat()} is not a JSON list;"
            " was it cut short by the recorder's limit on attributes?"
        )
    blocks = [block_of(part) for part in (_decoded(given.tools), _decoded(given.system), *messages) if part]
    ends = list(accumulate(block.tokens for block in blocks)) or [1]
    reply = given.output_text or given.completion or given.output or _decoded(given.output_messages)
    prompt_tokens = given.prompt_tokens or given.input_tokens or ends[-1]
    output_tokens = given.completion_tokens or given.output_tokens or block_of(reply).tokens
    start_s, end_s = _seconds(span.start_time), _seconds(span.end_time or span.start_time)
    if end_s < start_s:
        raise BadInput(f"line {line}: the span at {span.start_time.isoformat()} ends before it starts")
    text_ids = [block.text_id for block in blocks]
    entry = WekaEntry(start_s - origin_s, prompt_tokens, output_tokens, text_ids, end_s - start_s)
    return entry, [end * prompt_tokens // ends[-1] for end in ends]


def otel_sessions(rows: Rows) -> Iterator[ParsedSession]:
    """Each row is a session. Its chat spans wait for one another as the requests of a Weka trace do."""
    for line, row in rows:
        spans = _chat_spans(row, line)
        requests = [_request(span, _seconds(spans[0].start_time), line) for span in spans]
        session = WekaReader(WekaTrace(1, [entry for entry, _ in requests], "global"), line).session
        session.block_ends = [ends for _, ends in requests]
        session.has_estimates = not all(span.attributes.prompt_tokens or span.attributes.input_tokens for span in spans)
        yield session
