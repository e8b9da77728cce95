"""Request bodies and their tokens: one a word, plus a chat template."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1)]


class Function(Struct):
    name: str
    arguments: str = ""


class Tool(Struct):
    function: Function


class Part(Struct):
    text: str = ""


class Message(Struct):
    role: str
    content: str | list[Part] | None = None
    tool_calls: list[Tool] | None = None

    def tokens(self) -> list[str]:
        texts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content or ()]
        texts += [call.function.arguments for call in self.tool_calls or ()]
        return ["<|start|>", self.role, *" ".join(texts).split(), "<|end|>"]


class StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Struct):
    """Unknown keys are accepted, as in vLLM."""

    model: str | None = None
    prompt: str | list[int] | None = None
    messages: list[Message] | None = None
    tools: list[Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None

    def tokens(self, chat: bool) -> list[str]:
        if not chat:
            return self.prompt.split() if isinstance(self.prompt, str) else [str(each) for each in self.prompt or ()]
        if not self.messages:
            return []
        tools = [tool.function.name for tool in self.tools or ()]
        # The prompt ends as an assistant's message starts, so the next turn's prompt extends this one and its reply.
        return [*tools, *(token for message in self.messages for token in message.tokens()), "<|start|>", "assistant"]
