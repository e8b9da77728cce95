"""Reduces recorded messages to what a replay needs: how long each is, and which are alike."""

from typing import Any, NamedTuple

from latbench.datasets.rows import BYTES_PER_TOKEN

# Clients move cache_control from turn to turn. The others hold labels and images.
_NOT_TEXT = frozenset({"cache_control", "type", "role", "finish_reason", "signature", "image_url", "source"})


class Block(NamedTuple):
    """One message of a prompt, or its tools."""

    text_id: int
    """Equal for equal text."""
    tokens: int
    """An estimate."""


def block_of(message: Any) -> Block:
    """Takes a message in the form of any API."""
    texts, unread = [], [message]
    while unread:
        match unread.pop():
            case str(text):
                texts.append(text)
            case list(parts):
                unread += parts
            case dict(fields):
                unread += [value for name, value in fields.items() if name not in _NOT_TEXT]
    size = sum(len(text.encode(errors="replace")) for text in texts)
    return Block(hash(tuple(sorted(texts))), max(round(size / BYTES_PER_TOKEN), 1))
