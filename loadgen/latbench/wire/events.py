"""The parts of an OpenAI-style reply that latbench reads. The decoder skips all else."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from latbench.wire.error_page import text_of_page

Count = Annotated[int, Meta(ge=0, lt=2**31)]


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(Struct, gc=False):
    content: str | None = None
    role: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct, gc=False):
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class PromptDetails(Struct, gc=False):
    cached_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None


class Event(Struct, gc=False):
    """One streamed event, or the whole of a reply that is not streamed."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    message: Any = None
    detail: Any = None

    @property
    def complaint(self) -> str | None:
        """The error's text, in any of the places where servers put it."""
        found = self.error or self.message or self.detail
        if isinstance(found, dict):
            metadata = found.get("metadata")
            # OpenRouter's own message is only "Provider returned error".
            upstream = metadata.get("raw") if isinstance(metadata, dict) else None
            found = found.get("message") or found
            if upstream and isinstance(found, str):
                return f"{found}: {upstream}"
        return str(found) if found else None


class Identity(Struct):
    id: str = ""


UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
decode_event = msgspec.json.Decoder(Event).decode
decode_identity = msgspec.json.Decoder(Identity).decode


def complaint_in(body: bytes | bytearray) -> str:
    """What an error reply says."""
    text = body.decode(errors="replace").strip()
    if text.startswith("<"):
        return text_of_page(text)
    try:
        return decode_event(body).complaint or text
    except UNREADABLE:
        return text


def join_answer(parts: list[Delta]) -> dict[str, Any]:
    """The assistant's message as a client would send it back in the next turn."""
    tools: dict[int, dict[str, Any]] = {}
    for part in parts:
        for place, call in enumerate(part.tool_calls or []):
            blank = {
                "id": call.id or f"call{len(tools)}",
                "type": "function",
                "function": {"name": "", "arguments": ""},
            }
            function = tools.setdefault(place if call.index is None else call.index, blank)["function"]
            for name in function:
                function[name] += getattr(call.function, name, None) or ""
    answer = {"role": "assistant", "content": "".join(part.content or "" for part in parts)}
    return {**answer, "tool_calls": list(tools.values())} if tools else answer
