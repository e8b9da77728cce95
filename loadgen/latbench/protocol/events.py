"""The parts of a reply that latbench reads, in the form of OpenAI's chat API. The decoder skips all other fields."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

MAX_COUNT = 2**31 - 1
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]

# The words that servers use for why a reply ended, in lower case. Any other word is an ordinary end.
FINISHED_AT_LIMIT = frozenset({"length", "max_tokens", "model_length"})
FINISHED_BY_ABORT = frozenset({"abort", "error", "cancelled", "network_error", "insufficient_system_resource"})
FINISHED_BY_FILTER = frozenset(
    {"content_filter", "content_filtered", "sensitive", "guardrail_intervened", "safety", "recitation"}
)


class Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    """What a custom tool takes in place of arguments."""

    def arguments_text(self) -> str:
        if isinstance(self.arguments, dict):
            return msgspec.json.encode(self.arguments).decode()
        return self.arguments or self.input or ""


class ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    custom: Function | None = None

    @property
    def text(self) -> str:
        called = self.function or self.custom
        return called.arguments_text() if called else ""

    @property
    def is_blank(self) -> bool:
        return not (self.id or self.text or (self.function and self.function.name))


class Part(Struct):
    """One item of content or reasoning that comes as a list."""

    text: str | None = None
    thinking: "str | list[Part] | None" = None
    summary: "str | list[Part] | None" = None


def _text_of(content: str | list[Part] | None) -> str:
    if isinstance(content, list):
        return "".join(part.text or "" for part in content)
    return content or ""


class Delta(Struct, gc=False):
    content: str | list[Part] | None = None
    role: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Part] | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Function | None = None

    def answer_text(self) -> str:
        return _text_of(self.content) or self.refusal or ""

    def reasoning_text(self) -> str:
        """Servers that fill several of these fields put the same text in each."""
        if text := self.reasoning or self.reasoning_content:
            return text
        if self.reasoning_details:
            return "".join(part.text or _text_of(part.summary) for part in self.reasoning_details)
        if isinstance(self.content, list):
            return "".join(_text_of(part.thinking or part.summary) for part in self.content)
        return ""

    def calls(self) -> list[ToolCall]:
        """The tool calls, without the blank ones that some gateways put in every event."""
        if not (self.tool_calls or self.function_call):
            return []
        calls = self.tool_calls or [ToolCall(function=self.function_call)]
        return [call for call in calls if not call.is_blank]


class Choice(Struct, gc=False):
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class PromptDetails(Struct, gc=False):
    cached_tokens: Count | None = None


class CompletionDetails(Struct, gc=False):
    reasoning_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None
    reasoning_tokens: Count | None = None
    """Where SGLang puts it."""

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None

    @property
    def stated_reasoning_tokens(self) -> int:
        details = self.completion_tokens_details
        return (details.reasoning_tokens if details else None) or self.reasoning_tokens or 0

    def completed_from(self, earlier: "Usage | None") -> "Usage":
        """Fills in what only the earlier usage stated.

        Some gateways state the prompt's tokens only at the start, or end with a block of zeros.
        """
        if earlier is None:
            return self
        if not self.completion_tokens and not self.total_tokens:
            return earlier
        if not self.prompt_tokens:
            self.prompt_tokens, self.total_tokens = earlier.prompt_tokens, None
        self.prompt_tokens_details = self.prompt_tokens_details or earlier.prompt_tokens_details
        return self


class GroqFields(Struct, gc=False):
    usage: Usage | None = None
    error: Any = None


class Event(Struct, gc=False):
    """One streamed event, or the whole of a reply that is not streamed."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    message: Any = None
    detail: Any = None
    x_groq: GroqFields | None = None

    @property
    def stated_usage(self) -> Usage | None:
        return self.usage or (self.x_groq.usage if self.x_groq else None)

    @property
    def error_message(self) -> str | None:
        """The error's text, in any of the places where servers put it."""
        found = self.error or (self.x_groq and self.x_groq.error) or self.message or self.detail
        if isinstance(found, dict):
            metadata = found.get("metadata")
            # OpenRouter's own message is only "Provider returned error".
            upstream = metadata.get("raw") if isinstance(metadata, dict) else None
            found = found.get("message") or found
            if upstream and isinstance(found, str):
                return f"{found}: {upstream}"
        return str(found) if found else None


class ReplyId(Struct):
    id: str = ""


DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
decode_openai_event = msgspec.json.Decoder(Event).decode
decode_reply_id = msgspec.json.Decoder(ReplyId).decode


def is_truncated(error: Exception) -> bool:
    """Whether the JSON was valid up to where it ended. msgspec has no class of error for that."""
    return str(error) == "Input data was truncated"


def assistant_message(deltas: list[Delta]) -> dict[str, Any]:
    """The assistant's message as a client would send it back in the next turn."""
    calls_by_index: dict[int, dict[str, Any]] = {}
    for delta in deltas:
        for position, call in enumerate(delta.tool_calls or []):
            index = position if call.index is None else call.index
            if index not in calls_by_index:
                call_id = call.id or f"call{len(calls_by_index)}"
                calls_by_index[index] = {"id": call_id, "type": "function", "function": {"name": "", "arguments": ""}}
            function = calls_by_index[index]["function"]
            if call.function and call.function.name:
                function["name"] += call.function.name
            function["arguments"] += call.text
    message: dict[str, Any] = {"role": "assistant", "content": "".join(_text_of(delta.content) for delta in deltas)}
    if calls_by_index:
        message["tool_calls"] = list(calls_by_index.values())
    return message
