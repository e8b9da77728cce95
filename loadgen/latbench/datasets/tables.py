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


def find_header(text: Text, is_header: Callable[[list[str]], bool]) -> Header | None:
    """The first line whose names `is_header` accepts. Lines with one name are tried last, as they may be titles."""
    csv.field_size_limit(MAX_ROW_CHARS)
    top = text.head.split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1]
    for separators in (",;\t|", _ONE_COLUMN):
        for line, line_text in enumerate(top, 1):
            for separator in separators:
                is_one_column = separator == _ONE_COLUMN
                if separator not in line_text and not is_one_column:
                    continue
                names = list(map(plain_name, next(csv.reader([line_text], delimiter=separator), [])))
                if is_header(names) and (len(names) > 1 or is_one_column):
                    return Header(line, separator, names)
    return None


def read_table(text: Text, header: Header, used: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with its first line and a cell for every name that is used."""
    name_counts = Counter(header.names)
    for name in used:
        if name_counts[name] > 1:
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
                advice = f"put quotes around a value that holds {header.separator!r}"
                raise BadInput(f"line {line}: {len(cells)} values under {width} column names; {advice}")
            if "".join(cells).strip() and cells != titles:  # Joined files repeat their header.
                if len(cells) < needed:
                    cells += [""] * (needed - len(cells))
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise BadInput(
            f"line {line}: not valid CSV ({error}); close each quote, and double one inside a value"
        ) from None


def is_null(value: Any) -> bool:
    """pandas writes a missing value as NaN, which alone is unequal to itself."""
    return value is None or value != value


def embedded_json(value: Any) -> Any:
    """The list or object in a text that holds one as JSON, as a CSV cell must. Any other value is left as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def token_count(value: Any, name: str, line: int) -> int | None:
    """A whole number of tokens, or None for an empty value."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and value >= 0:
        return value
    if is_null(value) or (isinstance(value, str) and not value.strip()):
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
    scientific = re.fullmatch(r"\d\.(?P<decimals>\d+)[eE]\+?(?P<exponent>\d\d?)", text)
    if scientific and len(scientific["decimals"]) >= int(scientific["exponent"]):
        return token_count(float(text), name, line)
    raise BadInput(f"line {line}: {name} is {quote(value)}; write a whole number of tokens, 0 or more")
