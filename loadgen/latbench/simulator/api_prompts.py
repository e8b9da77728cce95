"""Rewrites requests to the Responses and Messages APIs as chat requests, as vLLM does."""

from typing import Any

import msgspec
from msgspec import Struct

from latbench.simulator.prompts import Body, Positive

Json = dict[str, Any]


class _Source(Struct):
    media_type: str = ""
    data: str = ""
    url: str | None = None


class _Part(Struct):
    """A part of a message, a block or an input item: their fields do not clash."""

    type: str = "message"
    role: str = "user"
    content: "str | list[_Part] | None" = None
    text: str | None = None
    image_url: str | None = None
    source: _Source | None = None
    name: str = ""
    arguments: str = ""
    input: Json | None = None
    output: "str | list[_Part] | None" = None


class _Tool(Struct):
    name: str


class _Common(Struct):
    model: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    stream: bool | None = False
    cache_salt: str | None = None

    def _body(self, messages: list[Json], max_tokens: int | None) -> Body:
        choice = self.tool_choice.get("type") if isinstance(self.tool_choice, dict) else self.tool_choice
        fields = {
            "model": self.model,
            "messages": messages,
            "tools": [{"function": {"name": tool.name}} for tool in self.tools or ()],
            "tool_choice": "required" if choice in ("required", "function", "any", "tool") else None,
            "max_tokens": max_tokens,
            "stream": self.stream,
            "cache_salt": self.cache_salt,
        }
        return msgspec.convert(fields, Body)


def _chat_parts(content: str | list[_Part] | None) -> list[Json]:
    """Thinking is left out, as chat templates leave it out."""
    if not isinstance(content, list):
        return [{"type": "text", "text": content or ""}]
    parts: list[Json] = []
    for part in content:
        url = part.source and (part.source.url or f"data:{part.source.media_type};base64,{part.source.data}")
        if url := url or part.image_url:
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif part.type == "tool_result":
            parts += _chat_parts(part.content)
        elif part.type == "tool_use":
            parts += _chat_parts(msgspec.json.encode(part.input or {}).decode())
        else:
            parts += _chat_parts(part.text)
    return parts


def chat_message(role: str, content: str | list[_Part] | None) -> Json:
    return {"role": role, "content": _chat_parts(content)}


class ResponsesBody(_Common, kw_only=True):
    input: str | list[_Part]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    previous_response_id: str | None = None
    store: bool | None = True

    def new_messages(self) -> list[Json]:
        if isinstance(self.input, str):
            return [chat_message("user", self.input)]
        return [_message_of(item) for item in self.input if item.type != "reasoning"]

    def as_chat(self, messages: list[Json]) -> Body:
        """`messages` has the stored history too. The instructions are not part of that."""
        system = [chat_message("system", self.instructions)] if self.instructions else []
        return self._body([*system, *messages], self.max_output_tokens)


def _message_of(item: _Part) -> Json:
    if item.type == "function_call":
        return chat_message("assistant", item.arguments)
    if item.type == "function_call_output":
        return chat_message("tool", item.output)
    return chat_message(item.role, item.content)


class MessagesBody(_Common, kw_only=True):
    messages: list[_Part]
    max_tokens: Positive
    system: str | list[_Part] | None = None

    def as_chat(self) -> Body:
        system = [chat_message("system", self.system)] if self.system else []
        messages = [chat_message(message.role, message.content) for message in self.messages]
        return self._body([*system, *messages], self.max_tokens)
