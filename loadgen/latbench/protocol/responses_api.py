"""OpenAI's Responses API: rewrites a chat request for it, and reads its events as chat events."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from latbench.datasets.rows import Content, Message, content_text
from latbench.protocol.chat_form import (
    TRANSLATED,
    Fields,
    add_nested,
    already_translated,
    calls_in,
    with_whole_arguments,
    without_server_calls,
)
from latbench.protocol.events import (
    DECODE_ERRORS,
    Choice,
    CompletionDetails,
    Count,
    Delta,
    Event,
    Function,
    Part,
    PromptDetails,
    ReplyId,
    ToolCall,
    Usage,
    assistant_message,
)

_REASONING_EVENTS = frozenset(
    {"response.reasoning_text.delta", "response.reasoning_summary_text.delta", "response.reasoning.delta"}
)
_TOOL_EVENTS = frozenset(
    {
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
        "response.mcp_call_arguments.delta",
        "response.code_interpreter_call_code.delta",
        "response.shell_call_command.delta",
    }
)
_LAST_EVENTS = frozenset({"response.completed", "response.incomplete", "response.failed", "response.cancelled"})
_CALL_ITEMS = frozenset({"function_call", "custom_tool_call"})
_FINISH_REASONS = {"completed": "stop", "incomplete": "length", "failed": "error", "cancelled": "cancelled"}
_NO_ITEMS = Raw(b"[]")


class _Usage(Struct, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    total_tokens: Count | None = None
    input_tokens_details: PromptDetails | None = None
    output_tokens_details: CompletionDetails | None = None

    def as_chat(self) -> Usage:
        return Usage(
            prompt_tokens=self.input_tokens,
            completion_tokens=self.output_tokens,
            total_tokens=self.total_tokens,
            prompt_tokens_details=self.input_tokens_details,
            completion_tokens_details=self.output_tokens_details,
        )


class _ItemPart(Part):
    refusal: str | None = None


class _Item(Struct):
    type: str = ""
    content: list[_ItemPart] | None = None
    summary: list[_ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None

    @property
    def text(self) -> str:
        return "".join(part.text or part.refusal or "" for part in self.content or self.summary or ())

    def call(self, index: int) -> ToolCall:
        return ToolCall(index, self.call_id, Function(self.name, str(self.arguments or self.input or "")))


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    id: str = ""
    status: str | None = None
    incomplete_details: _Incomplete | None = None
    output: Raw = _NO_ITEMS
    """Left as bytes, because a stream's last event repeats all its text."""
    usage: _Usage | None = None
    error: Any = None

    @property
    def finish_reason(self) -> str | None:
        if self.incomplete_details and self.incomplete_details.reason == "content_filter":
            return "content_filter"
        return _FINISH_REASONS.get(self.status or "")


class _Event(Struct, gc=False):
    type: str = ""
    delta: str | Fields | None = None
    output_index: int = 0
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None
    message: Any = None
    detail: Any = None


class _Ending(Delta):
    """What the next turn needs of a finished response."""

    response_id: str = ""
    output: Raw = _NO_ITEMS


class _Opening(ReplyId):
    response: ReplyId | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_response = msgspec.json.Decoder(_Response).decode
_decode_items = msgspec.json.Decoder(list[_Item] | None).decode
_decode_opening = msgspec.json.Decoder(_Opening).decode
_NOTHING = Event()
_OPENING = Event([Choice(Delta(role="assistant"), token_ids=[])])


def decode_event(data: bytes) -> Event:
    """Only a delta can be a token with no text. An empty `token_ids` says that another event is none."""
    event = _decode_event(data)
    kind, text = event.type, event.delta
    if type(text) is str:
        if kind == "response.output_text.delta":
            return Event([Choice(Delta(text))])
        if kind in _REASONING_EVENTS:
            return Event([Choice(Delta(reasoning=text))])
        if kind in _TOOL_EVENTS:
            return Event([Choice(Delta(tool_calls=[ToolCall(event.output_index, None, Function(None, text))]))])
        if kind == "response.refusal.delta":
            return Event([Choice(Delta(refusal=text))])
    if kind == "response.created":
        return _OPENING
    if kind == "response.output_item.added" and event.item and event.item.type in _CALL_ITEMS:
        return Event([Choice(Delta(tool_calls=[event.item.call(event.output_index)]))])
    if kind in _LAST_EVENTS and event.response:
        event.response.status = event.response.status or kind.removeprefix("response.")
        return _last_event(event.response, _Ending())
    if not kind and (response := _decode_response(data)).status:
        return _whole_response(response)
    if kind and kind != "error":
        return _NOTHING
    return Event(error=event.error, message=event.message, detail=event.detail)


def _last_event(response: _Response, ending: _Ending) -> Event:
    ending.response_id, ending.output = response.id, response.output
    usage = response.usage.as_chat() if response.usage else None
    return Event([Choice(ending, finish_reason=response.finish_reason)], usage, response.error)


def _whole_response(response: _Response) -> Event:
    items = _decode_items(response.output) or []
    ending = _Ending(
        content="".join(item.text for item in items if item.type == "message"),
        reasoning="".join(item.text for item in items if item.type == "reasoning"),
        tool_calls=[item.call(index) for index, item in enumerate(items) if item.type in _CALL_ITEMS],
    )
    return _last_event(response, ending)


def reply_id(data: bytes) -> str:
    opening = _decode_opening(data)
    return (opening.response or opening).id


def optional_fields(stream: bool, extra_stream_options: Fields) -> list[Fields]:
    """Without `store: false`, the provider would keep every prompt of the run."""
    return [{"store": False, "ignore_eos": True}, {"store": False}, {}]


def next_turn(deltas: list[Delta], user_content: Content) -> list[Message]:
    """The finished response's own items go back. Where a gateway leaves them out, the stream's text does."""
    answer = assistant_message(without_server_calls(deltas))
    ending = next((delta for delta in reversed(deltas) if isinstance(delta, _Ending)), _Ending())
    items = _items_to_send_back(ending.output) or _input_items(answer)
    items = [with_whole_arguments(item) if item.get("type") == "function_call" else item for item in items]
    outputs = [
        {"type": f"{item['type']}_output", "call_id": item.get("call_id"), "output": _input_content(user_content)}
        for item in items
        if item.get("type") in _CALL_ITEMS
    ]
    return [
        already_translated("assistant", items) | {"response_id": ending.response_id},
        already_translated("user", outputs or _input_items({"role": "user", "content": user_content})),
    ]


def _items_to_send_back(output: Raw) -> list[Fields]:
    """Reasoning goes back only if it needs nothing stored at the server, and something came after it."""
    try:
        items = [item for item in msgspec.json.decode(output, type=list[Fields]) if isinstance(item.get("type"), str)]
        items = _without_nulls(items)
    except DECODE_ERRORS:
        return []
    reasoning = [item for item in items if item["type"] == "reasoning"]
    is_complete = all(item.get("encrypted_content") or item.get("content") for item in reasoning)
    if reasoning and not (is_complete and items[-1]["type"] != "reasoning"):
        # An item with an id must follow the reasoning that led to it.
        items = [_without_id(item) for item in items if item["type"] in _CALL_ITEMS | {"message"}]
    return items


def _without_nulls(value: Any) -> Any:
    """A response may have a null where a request may not."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _without_id(item: Fields) -> Fields:
    match item:
        case {"type": "message", "content": list(parts)}:
            return {"role": "assistant", "content": content_text([part for part in parts if isinstance(part, dict)])}
    return {key: value for key, value in item.items() if key != "id"}


def continuation(messages: list[Message]) -> tuple[list[Message], Fields]:
    """What follows the latest response, and that response's id."""
    for index in reversed(range(len(messages))):
        if response_id := messages[index].get("response_id"):
            return messages[index + 1 :], {"previous_response_id": response_id}
    return messages, {}


def _flat(nested: Any) -> Any:
    """Turns chat's {"type": T, T: {...}} into {"type": T, ...}. Anything else is left as it is."""
    match nested:
        case {"type": str(kind)} if isinstance(nested.get(kind), dict):
            return {"type": kind, **nested[kind]}
    return nested


def _tool(tool: Any) -> Any:
    match tool:
        case {"function": dict(function)}:
            # Unlike chat, this API takes a tool to be strict unless it is told otherwise.
            return {"type": "function", "strict": False, "parameters": {"type": "object", "properties": {}}, **function}
    return _flat(tool)


def _input_part(part: Any) -> Any:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail", "auto")}
    return part


def _input_content(content: Content | None) -> Content:
    return list(map(_input_part, content)) if isinstance(content, list) else content or ""


def _input_items(message: Message) -> list[Fields]:
    role, content = message.get("role"), message.get("content")
    if role == "tool":
        call_id = message.get("tool_call_id")
        return [{"type": "function_call_output", "call_id": call_id, "output": _input_content(content)}]
    if role != "assistant":
        return [{"role": role, "content": _input_content(content)}]
    calls = [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
        for call_id, name, arguments in calls_in(message)
    ]
    text = content_text(content)
    return [{"role": role, "content": text}, *calls] if text else calls


def translate(body: Fields) -> Fields:
    """Rewrites what is in the form of the chat API, and leaves what is already in that of this one."""
    body["input"] = [item for each in body.pop("messages") for item in each.get(TRANSLATED) or _input_items(each)]
    if isinstance(body.get("tools"), list):
        body["tools"] = list(map(_tool, body["tools"]))
    if "tool_choice" in body:
        body["tool_choice"] = _flat(body["tool_choice"])
    if "response_format" in body:
        add_nested(body, "text", "format", _flat(body.pop("response_format")))
    if "reasoning_effort" in body:
        add_nested(body, "reasoning", "effort", body.pop("reasoning_effort"))
    return body
