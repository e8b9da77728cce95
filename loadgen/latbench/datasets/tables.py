"""Reads CSV as spreadsheets save it: any common separator, under a title, with blank rows and formatted numbers."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from latbench.datasets.source import MAX_ROW_CHARS, Text, quote
from latbench.errors import BadInput

MAX_TITLE_LINES = 20
_ONE_COLUMN = "\0"  # Never in the text, so that a lone column may hold commas.


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Makes "Request tokens", "request_tokens" and "RequestTokens" one name."""
    return re.sub(r"[\W_]", "", name[:100].lower())


def find_header(text: Text, suits: Callable[[list[str]], bool]) -> Header | None:
    """The first line whose column names suit. A lone name counts last, as it may be a title."""
    csv.field_size_limit(MAX_ROW_CHARS)
    top = text.head.split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1]
    for separators in (",;\t|", _ONE_COLUMN):
        for line, written in enumerate(top, 1):
            for separator in (separator for separator in separators if separator in written + _ONE_COLUMN):
                names = list(map(plain_name, next(csv.reader([written], delimiter=separator), [])))
                if suits(names) and (len(names) > 1 or separator == _ONE_COLUMN):
                    return Header(line, separator, names)
    return None


def read_table(text: Text, header: Header, used: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with its first line and a cell for every name that is used."""
    times = Counter(header.names)
    for name in used:
        if times[name] > 1:
            raise BadInput(f"line {header.line}: two columns are named {name}; keep one")
    lines = islice(text.lines(), header.line - 1, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    width = max(index for index, name in enumerate(header.names, 1) if name)
    needed = max(map(header.names.index, used)) + 1
    line = header.line
    try:
        titles = next(reader)
        line += 1
        for cells in reader:
            if len(cells) > width and "".join(cells[width:]).strip():
                cure = f"put quotes around a value that holds {header.separator!r}"
                raise BadInput(f"line {line}: {len(cells)} values under {width} column names; {cure}")
            if "".join(cells).strip() and cells != titles:  # Joined files repeat their header.
                yield line, cells if len(cells) >= needed else cells + [""] * (needed - len(cells))
            line = header.line + reader.line_num
    except csv.Error as error:
        raise BadInput(
            f"line {line}: not valid CSV ({error}); close each quote, and double one inside a value"
        ) from None


def embedded_json(value: Any) -> Any:
    """The list or object in a text that holds one as JSON, as a CSV cell must. Any other value is left as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def count(value: Any, name: str, line: int) -> int | None:
    """A whole number of tokens, or None for an empty value."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and value >= 0:
        return value
    if value is None or value != value or (isinstance(value, str) and not value.strip()):  # pandas writes NaN.
        return None
    text = re.sub(r"[\s'\u2019]", "", value) if isinstance(value, str) and len(value) < 32 else ""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise BadInput(
            f"line {line}: {name} is {quote(value)}, which may mean {text[:-4]} or {text[:-4]}000; write one"
        )
    # A fraction would be no count, so three digits after a point or a comma are thousands.
    if whole := re.fullmatch(r"\+?([1-9]\d{0,2}(?:[.,]\d{3})+|\d+)(?:[.,]0*)?", text):
        return int(re.sub("[.,]", "", whole[1]))
    # With an exponent, every digit must be there: 4.81E+03 is how a narrow column rounds 4808.
    if (parts := re.fullmatch(r"\d\.(\d+)[eE]\+?(\d\d?)", text)) and len(parts[1]) >= int(parts[2]):
        return count(float(text), name, line)
    raise BadInput(f"line {line}: {name} is {quote(value)}; write a whole number of tokens, 0 or more")
