"""Request bodies and their tokens: one a word, plus a chat template."""

from itertools import chain
from typing import Annotated, Any

from msgspec import Meta, Struct

from latbench.simulator.images import image_tokens

Positive = Annotated[int, Meta(ge=1)]


class Function(Struct):
    name: str
    arguments: str = ""


class Tool(Struct):
    function: Function


class ImageUrl(Struct):
    url: str


class Part(Struct):
    text: str = ""
    image_url: ImageUrl | None = None

    def tokens(self) -> list[str]:
        return image_tokens(self.image_url.url) if self.image_url else self.text.split()


class Message(Struct):
    role: str
    content: str | list[Part] | None = None
    tool_calls: list[Tool] | None = None

    @property
    def parts(self) -> list[Part]:
        return [Part(self.content)] if isinstance(self.content, str) else self.content or []

    def tokens(self) -> list[str]:
        parts = [*self.parts, *(Part(call.function.arguments) for call in self.tool_calls or ())]
        return ["<|start|>", self.role, *chain.from_iterable(part.tokens() for part in parts), "<|end|>"]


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

    @property
    def image_count(self) -> int:
        return sum(part.image_url is not None for message in self.messages or () for part in message.parts)

    def tokens(self, chat: bool) -> list[str]:
        if not chat:
            return self.prompt.split() if isinstance(self.prompt, str) else [str(each) for each in self.prompt or ()]
        if not self.messages:
            return []
        tools = [tool.function.name for tool in self.tools or ()]
        # The prompt ends as an assistant's message starts, so the next turn's prompt extends this one and its reply.
        return [*tools, *(token for message in self.messages for token in message.tokens()), "<|start|>", "assistant"]
