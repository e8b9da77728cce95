"""What a prompt file holds. The coordinator sends these to its workers, so this module imports only msgspec."""

from typing import Any

from msgspec import Struct

BYTES_PER_TOKEN = 4
"""The estimate, where text has to be counted without a tokenizer."""
Message = dict[str, Any]
Content = str | list[dict[str, Any]]


def plain_text(messages: list[Message]) -> str:
    """The messages' text, without any image parts."""
    contents = [message.get("content") or "" for message in messages]
    return "\n".join(
        content if isinstance(content, str) else "".join(str(part.get("text", "")) for part in content)
        for content in contents
    )


class Turn(Struct, frozen=True, array_like=True):
    """A user turn after the first request."""

    content: Content
    output_tokens: int | None = None


class Row(Struct, frozen=True, array_like=True):
    """One request, or the start of one conversation."""

    messages: list[Message]
    """Chat messages that end in a user turn or a tool's result. A plain prompt is one user message."""
    output_tokens: int | None = None
    """As the file states it, or else estimated from the recorded answer."""
    follow_ups: list[Turn] = []
    body: dict[str, Any] = {}
    """Other request fields, such as tools or temperature. Never model, stream, n or a limit on tokens."""
    line: int = 0


class Skipped(Struct, frozen=True):
    """Rows that cannot be sent, for one reason."""

    reason: str
    count: int
    first_lines: list[int]

    def __str__(self) -> str:
        lines = ", ".join(map(str, self.first_lines)) + (", ..." if self.count > len(self.first_lines) else "")
        plural = "s" * (self.count > 1)
        return f"{self.count:,} row{plural} skipped: {self.reason} (line{plural} {lines})"


class Prompts(Struct, frozen=True):
    rows: list[Row]
    """A uniform sample of the rows that can be sent, in shuffled order. Never empty."""
    total: int
    """The rows in the file, skipped ones included."""
    format: str
    digest: str
    skipped: list[Skipped]
    notes: list[str] = []
    """What the user should know about how the file was read."""
