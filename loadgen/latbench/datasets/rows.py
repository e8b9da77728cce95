"""The rows of a prompt file, and the count of those that were skipped. Workers import this, so it stays light."""

from collections import Counter, defaultdict
from typing import Any

from msgspec import Struct

MAX_LINES_SHOWN = 5
DEFAULT_OUTPUT_TOKENS = 100
BYTES_PER_TOKEN = 4
"""The estimate, where text has to be counted without a tokenizer."""
Message = dict[str, Any]
Content = str | list[dict[str, Any]]


def content_text(content: Content | None) -> str:
    """A message's text, without any image parts."""
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content)
    return content or ""


def plain_text(messages: list[Message]) -> str:
    return "\n".join(content_text(message.get("content")) for message in messages)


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
        lines = ", ".join(map(str, self.first_lines))
        if self.count > len(self.first_lines):
            lines += ", ..."
        if self.count > 1:
            return f"{self.count:,} rows skipped: {self.reason} (lines {lines})"
        return f"{self.count} row skipped: {self.reason} (line {lines})"


class Unsendable(Exception):
    """A well-formed row that makes no request. The message is the reason, and never quotes the row."""


class SkipCounter:
    """Counts the rows that cannot be sent, by reason."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lines: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, reason: str, line: int) -> None:
        self._counts[reason] += 1
        if self._counts[reason] <= MAX_LINES_SHOWN:
            self._lines[reason].append(line)

    def summary(self) -> list[Skipped]:
        return [Skipped(reason, count, self._lines[reason]) for reason, count in self._counts.most_common()]


class Prompts(Struct, frozen=True):
    """What was read from a prompt file."""

    rows: list[Row]
    """A uniform sample of the rows that can be sent, in shuffled order. Never empty."""
    total: int
    """The rows in the file, skipped ones included."""
    format: str
    digest: str
    skipped: list[Skipped]
    notes: list[str] = []
    """What the user should know about how the file was read."""
