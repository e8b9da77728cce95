"""Streams the objects of a JSON array or of JSON Lines, each with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from latbench.datasets.source import Text, check_row_size, quote
from latbench.errors import BadInput

_SPACE = re.compile(r"[ \t\n]*")
# Narrow enough that prompts such as "[INST] ..." and "{name}, ..." stay plain text.
_OBJECT = r"""\{\s*(?:["'}]|\w+\s*:)"""
_ARRAY = rf"""\[\s*(?:{_OBJECT}|["\[]|\]\s*$)"""


def is_json(text: Text) -> bool:
    """Also true of JSON below a title or a damaged first line, so that such a file is refused, not sent as text."""
    top = text.head.lstrip()[:4096]
    below_a_title = re.match(r'(?:[^\n"]*\n){1,5}\[?\s*\{\s*"\w+"\s*:', top) and text.suffix != ".txt"
    return bool(re.match(f"{_OBJECT}|{_ARRAY}", top) or below_a_title)


def _malformed(line: int, error: Exception) -> BadInput:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
        return BadInput(f"line {line}: not valid JSON: {error.msg.removesuffix(' at')} near {quote(near)}")
    return BadInput(f"line {line}: not usable JSON: nested too deeply, or a number is too long")


def _values_by_line(text: Text) -> Iterator[tuple[int, Any]]:
    decode = msgspec.json.Decoder().decode
    for line, line_text in enumerate(text.lines(), 1):
        if line_text.isspace():
            continue
        try:
            value = decode(line_text)
        except (ValueError, msgspec.DecodeError, RecursionError):
            try:
                value = json.loads(line_text)  # Slower, but takes the NaN that Python writes, and explains better.
            except (ValueError, RecursionError) as error:
                raise _malformed(line, error) from None
        yield line, value


class _Scanner:
    """Reads values that span lines. A streaming parser would lose the line numbers."""

    def __init__(self, text: Text) -> None:
        self.chunks = text.chunks
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.decode = json.JSONDecoder().raw_decode

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.position, to)
        self.position = to

    def _refill(self) -> bool:
        chunk = next(self.chunks, None)
        if chunk is not None:
            self.buffer, self.position = self.buffer[self.position :] + chunk, 0
        return chunk is not None

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            if space := _SPACE.match(self.buffer, self.position):
                self._advance(space.end())
            if self.position < len(self.buffer) or not self._refill():
                return self.buffer[self.position : self.position + 1]

    def take(self, mark: str) -> bool:
        """Skips the next character if it is `mark`, and returns whether it was."""
        if self.peek() != mark:
            return False
        self.position += 1
        return True

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = self.decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self.buffer) - 16 or error.msg.startswith("Unterminated")
                row_end = len(self.buffer) if cut_short else error.pos
                check_row_size(row_end - self.position, self.line)
                if not (cut_short and self._refill()):
                    raise _malformed(self.line + self.buffer.count("\n", self.position, error.pos), error) from None
            except (ValueError, RecursionError) as error:
                raise _malformed(self.line, error) from None
            else:
                line = self.line
                check_row_size(end - self.position, line)
                self._advance(end)
                return line, value


def _values_across_lines(text: Text) -> Iterator[tuple[int, Any]]:
    scanner = _Scanner(text)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
            continue
        while not scanner.take("]"):
            yield scanner.value()
            if not scanner.take(",") and scanner.peek() != "]":
                found = quote(scanner.peek()) if scanner.peek() else "the end of the file; was it cut short?"
                raise BadInput(f"line {scanner.line}: not valid JSON: expected ',' or ']', found {found}")


def read_objects(text: Text) -> Iterator[tuple[int, dict[str, Any]]]:
    spans_lines = re.match(r"\s*(\[|\{[ \t]*\n)", text.head)
    values = _values_across_lines(text) if spans_lines else _values_by_line(text)
    for line, value in values:
        if not isinstance(value, dict):
            raise BadInput(f"line {line}: found {quote(value)}; each row must be a JSON object")
        yield line, value
