"""Anthropic's Messages API: rewrites a chat request for it, and reads its events as chat events."""

from typing import Any

import msgspec
from msgspec import Struct

from latbench.datasets.rows import Content, Message, content_text
from latbench.protocol.chat_form import (
    TRANSLATED,
    Fields,
    Reuse,
    add_nested,
    already_translated,
    arguments_object,
    calls_in,
    chat_turn,
    without_server_calls,
)
from latbench.protocol.events import (
    MAX_COUNT,
    Choice,
    CompletionDetails,
    Count,
    Delta,
    Event,
    Function,
    PromptDetails,
    ReplyId,
    ToolCall,
    Usage,
)

_VERSION = "2023-06-01"
_FINISH_REASONS = {
    "end_turn": "stop",
    "tool_use": "tool_calls",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_SYSTEM_ROLES = ("system", "developer")


class _CumulativeUsage(Usage):
    def completed_from(self, earlier: Usage | None) -> Usage:
        """The last event may repeat `input_tokens` and leave out the cached tokens that belong to it."""
        if earlier:
            self.prompt_tokens = max(self.prompt_tokens or 0, earlier.prompt_tokens or 0)
        return super().completed_from(earlier)


class _OutputDetails(Struct, gc=False):
    thinking_tokens: Count | None = None


class _Usage(Struct, gc=False):
    input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    output_tokens: Count | None = None
    output_tokens_details: _OutputDetails | None = None

    def as_chat(self) -> Usage:
        """`input_tokens` counts only what was neither read from the cache nor written to it."""
        cached, details = self.cache_read_input_tokens, self.output_tokens_details
        prompt_tokens = (self.input_tokens or 0) + (self.cache_creation_input_tokens or 0) + (cached or 0)
        return _CumulativeUsage(
            prompt_tokens=min(prompt_tokens, MAX_COUNT),
            completion_tokens=self.output_tokens,
            prompt_tokens_details=None if cached is None else PromptDetails(cached),
            completion_tokens_details=CompletionDetails(details.thinking_tokens) if details else None,
        )


class _Block(Struct):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None


class _BlockDelta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    stop_reason: str | None = None


class _Message(Struct, gc=False):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _BlockDelta | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: _Usage | None = None
    error: Any = None
    detail: Any = None


class _Blocks(Delta):
    """Blocks as they began, or whole. The next turn sends those with thinking back unchanged."""

    blocks: tuple[_Block, ...] = ()


class _Signature(Delta):
    signature: str = ""


class _Opening(ReplyId):
    message: ReplyId | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_message = msgspec.json.Decoder(_Message).decode
_decode_opening = msgspec.json.Decoder(_Opening).decode


def decode_event(data: bytes) -> Event:
    """Only a delta can be a token with no text. An empty `token_ids` says that another event is none."""
    event = _decode_event(data)
    delta = event.delta
    if delta is not None and delta.text is not None:
        return Event([Choice(Delta(delta.text))])
    if delta is not None:
        return _other_delta(event, delta)
    if event.content_block:
        return Event([Choice(_delta_of([event.content_block], event.index), token_ids=[])])
    if isinstance(event.message, _Message):
        usage = event.message.usage.as_chat() if event.message.usage else None
        if usage:
            usage.completion_tokens = None  # it is 1 or so, and must not pass for the count if no other comes
        return Event([Choice(Delta(role="assistant"), token_ids=[])], usage)
    if event.type == "message":
        message = _decode_message(data)
        return _last_event(_delta_of(message.content or [], 0), message.stop_reason, message.usage)
    return Event(error=event.error, message=event.message, detail=event.detail)


def _other_delta(event: _Event, delta: _BlockDelta) -> Event:
    if delta.thinking is not None:
        return Event([Choice(Delta(reasoning=delta.thinking))])
    if delta.partial_json:
        return Event([Choice(Delta(tool_calls=[ToolCall(event.index, None, Function(None, delta.partial_json))]))])
    if delta.signature is not None:
        return Event([Choice(_Signature(signature=delta.signature), token_ids=[])])
    if delta.stop_reason:
        return _last_event(Delta(), delta.stop_reason, event.usage)
    return Event(usage=event.usage.as_chat() if event.usage else None)


def _last_event(delta: Delta, stop_reason: str | None, usage: _Usage | None) -> Event:
    finish_reason = _FINISH_REASONS.get(stop_reason or "", stop_reason)
    return Event([Choice(delta, finish_reason=finish_reason)], usage.as_chat() if usage else None)


def _delta_of(blocks: list[_Block], first_index: int) -> Delta:
    calls = [
        ToolCall(
            index, block.id, Function(block.name, msgspec.json.encode(block.input).decode() if block.input else "")
        )
        for index, block in enumerate(blocks, first_index)
        if block.type == "tool_use"
    ]
    return _Blocks(
        content="".join(block.text or "" for block in blocks),
        reasoning="".join(block.thinking or "" for block in blocks),
        tool_calls=calls,
        blocks=tuple(blocks),
    )


def reply_id(data: bytes) -> str:
    opening = _decode_opening(data)
    return (opening.message or opening).id


def headers(key: str | None) -> dict[str, str]:
    """Anthropic takes the key as x-api-key, and vLLM only as a bearer token."""
    return {"anthropic-version": _VERSION} | ({"x-api-key": key, "authorization": f"Bearer {key}"} if key else {})


def optional_fields(stream: bool, extra_stream_options: Fields) -> list[Fields]:
    return [{"ignore_eos": True}, {}]


def next_turn(deltas: list[Delta], user_content: Content) -> list[Message]:
    """Signed thinking goes back too. Without it, Anthropic refuses a tool's result."""
    answer, *results = chat_turn(without_server_calls(deltas), user_content)
    thinking: list[Fields] = []
    for delta in deltas:
        if isinstance(delta, _Blocks):
            thinking += [_thinking_block(block) for block in delta.blocks if block.type in _THINKING_BLOCKS]
        elif thinking and isinstance(delta, _Signature):
            thinking[-1]["signature"] = delta.signature
        elif thinking and delta.reasoning:
            thinking[-1]["thinking"] = thinking[-1].get("thinking", "") + delta.reasoning
    if signed := [block for block in thinking if block.get("signature") or block.get("data")]:
        answer["thinking_blocks"] = signed
    return [already_translated("assistant", _messages([answer])[0]), already_translated("user", _messages(results)[0])]


def _thinking_block(block: _Block) -> Fields:
    if block.type == "redacted_thinking":
        return {"type": block.type, "data": block.data}
    return {"type": block.type, "thinking": block.thinking or "", "signature": block.signature}


def _block(part: Any) -> Any:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
            label, _, data = url.partition(",")
            media_type = label.removeprefix("data:").partition(";")[0]
            return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"type": "image", "source": {"type": "url", "url": url}}
    return part


def _content(content: Content | None) -> Content:
    return list(map(_block, content)) if isinstance(content, list) else content or ""


def _assistant_content(message: Message) -> Content:
    """Empty where the reply ended before its answer began. Anthropic refuses a text that is blank."""
    text = content_text(message.get("content"))
    text = "" if text.isspace() else text
    calls = [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments_object(arguments) or {}}
        for call_id, name, arguments in calls_in(message)
    ]
    thinking = message.get("thinking_blocks")
    if not calls and not (text and thinking):
        return text
    return [*(thinking or ()), *([{"type": "text", "text": text}] if text else ()), *calls]


def _messages(chat_messages: list[Message]) -> tuple[list[Message], list[str]]:
    """The messages, and the texts of the system prompt, which has a field of its own."""
    messages: list[Message] = []
    system_texts = []
    results: list[Fields] = []  # the results of one reply's calls must share a message
    for message in chat_messages:
        if TRANSLATED in message:
            messages += message[TRANSLATED]
            continue
        role, content = message.get("role"), message.get("content")
        if role == "tool":
            if not results:
                messages.append({"role": "user", "content": results})
            call_id = message.get("tool_call_id")
            results.append({"type": "tool_result", "tool_use_id": call_id, "content": _content(content)})
            continue
        results = []
        if role == "assistant":
            if content := _assistant_content(message):
                messages.append({"role": role, "content": content})
        elif role in _SYSTEM_ROLES:
            system_texts.append(content_text(content))
        else:
            messages.append({"role": role, "content": _content(content)})
    return messages, system_texts


def _tool(tool: Any) -> Any:
    match tool:
        case {"function": dict(function)}:
            described = {key: function[key] for key in ("name", "description", "strict") if function.get(key)}
            return described | {"input_schema": function.get("parameters") or {"type": "object"}}
    return tool


def _tool_choice(choice: Any) -> Any:
    match choice:
        case str():
            return {"type": _TOOL_CHOICES.get(choice, choice)}
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name}
    return choice


def _add_system(body: Fields, texts: list[str]) -> None:
    """A dataset's system prompt follows any from extraBody."""
    given = body.get("system")
    if isinstance(given, list):
        body["system"] = [*given, *({"type": "text", "text": text} for text in texts)]
    else:
        body["system"] = "\n\n".join([str(given), *texts] if given else texts)


def translate(body: Fields) -> Fields:
    """Rewrites what is in the form of the chat API, and leaves what is already in that of this one."""
    body["messages"], system_texts = _messages(body["messages"])
    if system_texts:
        _add_system(body, system_texts)
    if body.get("ignore_eos"):
        body.setdefault("min_tokens", body["max_tokens"])  # on this route vLLM takes ignore_eos and does nothing
    if isinstance(body.get("tools"), list):
        body["tools"] = list(map(_tool, body["tools"]))
    if body.pop("parallel_tool_calls", None) is False and "tools" in body:
        body["tool_choice"] = _tool_choice(body.get("tool_choice", "auto"))
        add_nested(body, "tool_choice", "disable_parallel_tool_use", True)
    elif "tool_choice" in body:
        body["tool_choice"] = _tool_choice(body["tool_choice"])
    if "stop" in body:
        stop = body.pop("stop")
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if "reasoning_effort" in body:
        add_nested(body, "output_config", "effort", body.pop("reasoning_effort"))
    match body.get("response_format"):
        case {"json_schema": {"schema": schema}}:
            del body["response_format"]
            add_nested(body, "output_config", "format", {"type": "json_schema", "schema": schema})
    return body


def _blocks(content: Content) -> list[Fields]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_breakpoint(content: Content) -> Content:
    """A copy, since other requests share the blocks. Anthropic refuses a breakpoint on empty text."""
    if not content:
        return content
    *earlier, last = _blocks(content)
    return [*earlier, {"cache_control": {"type": "ephemeral"}} | last]


def mark_for_cache(body: Fields, reuse: Reuse) -> None:
    """Anthropic caches a prompt up to each breakpoint, and charges extra for that. So only what is reused has one."""
    messages = body["messages"]
    if reuse.system and "system" in body:
        body["system"] = _with_breakpoint(body["system"])
    if reuse.prefix_chars:
        first, *images = _blocks(messages[0]["content"])
        prefix, rest = first["text"][: reuse.prefix_chars], first["text"][reuse.prefix_chars :]
        messages[0] = messages[0] | {"content": [*_with_breakpoint(prefix), *_blocks(rest), *images]}
    if reuse.whole and messages:
        last = msgspec.json.decode(messages[-1]) if isinstance(messages[-1], msgspec.Raw) else messages[-1]
        messages[-1] = last | {"content": _with_breakpoint(last["content"])}
