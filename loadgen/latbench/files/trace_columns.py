"""Reads the rows of a trace, in any of its formats, into columns of numbers."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latbench.errors import BadInput
from latbench.files.objects import is_json, read_objects
from latbench.files.source import Text, quote
from latbench.files.tables import count, find_header, plain_name, read_table
from latbench.files.times import Dates, Numbers
from latbench.spec.workload import MOST_TOKENS

BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024)  # Mooncake's own comes first.
Indices = NDArray[np.int64]
Blocks = NDArray[np.uint32 | np.uint64]


class _Format(NamedTuple):
    name: str
    columns: tuple[str, str, str]
    unit: str | None


_FORMATS = (
    _Format("Azure", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), None),
    _Format("Mooncake", ("timestamp", "input_length", "output_length"), "milliseconds"),
    _Format("BurstGPT", ("Timestamp", "Request tokens", "Response tokens"), "seconds"),
)


def _format_of(names: list[str]) -> _Format | None:
    return next((form for form in _FORMATS if all(plain_name(name) in names for name in form.columns)), None)


def _unknown(line: int, found: object) -> BadInput:
    known = "; or ".join(f"{', '.join(form.columns)} ({form.name})" for form in _FORMATS)
    return BadInput(f"line {line}: found {quote(found)}; a trace needs the columns {known}")


def _records(text: Text) -> tuple[_Format, str, Iterator[tuple[int, Sequence[Any]]]]:
    """The format, the separator, and each row's line with its time, lengths and any block ids."""
    if not is_json(text):
        header = find_header(text, lambda names: bool(_format_of(names)))
        if not header or not (form := _format_of(header.names)):
            raise _unknown(1, text.head.partition("\n")[0])
        used = list(map(plain_name, form.columns))
        if "hashids" in header.names:
            raise BadInput(f"line {header.line}: hash_ids are read only from JSON; use the JSONL file")
        pick = itemgetter(*map(header.names.index, used))
        return form, header.separator, ((line, pick(cells)) for line, cells in read_table(text, header, used))
    objects = read_objects(text)
    line, first = next(objects, (1, {}))
    spelled = {plain_name(key): key for key in first}
    if not (form := _format_of(list(spelled))):
        raise _unknown(line, list(first))
    keys = [*(spelled[plain_name(name)] for name in form.columns), spelled.get("hashids", "hash_ids")]
    return form, "", ((line, [*map(row.get, keys)]) for line, row in chain([(line, first)], objects))


def _block_number(block: float | str) -> int:
    """Equal ids give one number, however they are spelled."""
    if isinstance(block, str) and len(block) < 40 and block.isdecimal():
        block = int(block)
    if not isinstance(block, str) and block % 1 == 0:
        return int(block) % 2**64
    return int.from_bytes(hashlib.blake2b(ascii(block).encode(), digest_size=8).digest())


class Columns:
    """A whole file in a few bytes a row. All is needed before the window is known, as rows may be out of order."""

    def __init__(self, text: Text) -> None:
        self.form, separator, records = _records(text)
        self.times = Numbers(self.form.unit, separator) if self.form.unit else Dates()
        self.lines, self.prompts, self.outputs = array("I"), array("i"), array("i")
        self.blocks, self.offsets = array("I"), array("q", [0])
        for line, values in records:
            self.times.add(values[0], line)
            self.prompts.append(self._tokens(values, 1, line))
            self.outputs.append(self._tokens(values, 2, line))
            self.lines.append(line)
            if len(values) > 3:
                self._add_blocks(values[3], line)
        if not self.lines:
            raise BadInput("the trace has no rows")

    def _tokens(self, values: Sequence[Any], column: int, line: int) -> int:
        value = values[column]
        if type(value) is str and len(value) < 7 and value.isdecimal():
            return int(value)
        if (tokens := count(value, self.form.columns[column], line)) is None:
            raise BadInput(f"line {line}: {self.form.columns[column]} is missing; write a number of tokens")
        return tokens if tokens <= MOST_TOKENS else MOST_TOKENS + 1

    def _add_blocks(self, ids: Any, line: int) -> None:
        try:
            self.blocks.fromlist([] if ids is None else ids)
        except (TypeError, OverflowError):
            if not isinstance(ids, list) or not all(isinstance(one, int | float | str) for one in ids):
                raise BadInput(f"line {line}: hash_ids is {quote(ids)}; write a list of whole numbers") from None
            numbers = list(map(_block_number, ids))
            if self.blocks.typecode == "I" and max(numbers) >= 2**32:  # Real hashes, which take twice the memory.
                self.blocks = array("Q", self.blocks)
            self.blocks.fromlist(numbers)
        self.offsets.append(len(self.blocks))

    def block_tokens(self) -> int:
        blocks, prompts = np.diff(self.offsets).astype(np.int32), np.asarray(self.prompts)
        first_misfits = []
        for size in BLOCK_SIZES:
            misfits = (blocks > 0) & (prompts > 0) & (abs(blocks * size - prompts) >= size) & (prompts <= MOST_TOKENS)
            if not misfits.any():
                return size
            first_misfits.append(int(misfits.argmax()))
        row = max(first_misfits)
        found = f"{blocks[row]} hash_ids for {prompts[row]} tokens"
        raise BadInput(f"line {self.lines[row]}: {found}; every row needs one id for each block, such as 512 tokens")

    def blocks_of(self, rows: Indices) -> tuple[Blocks, Indices]:
        """Rearranges the ids in place where the rows allow, as they can fill most of the memory."""
        blocks, offsets = np.asarray(self.blocks), np.asarray(self.offsets)
        starts = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(np.diff(offsets).astype(np.int32)[rows], out=starts[1:])
        kept = blocks[: starts[-1]] if (rows[1:] > rows[:-1]).all() else np.empty(starts[-1], blocks.dtype)
        for first in range(0, len(rows), 4096):
            part, bounds = rows[first : first + 4096], starts[first : first + 4097]
            shifts = np.repeat(offsets[part] - bounds[:-1], np.diff(bounds))
            kept[bounds[0] : bounds[-1]] = blocks[np.arange(bounds[0], bounds[-1]) + shifts]
        return kept.copy() if len(kept) < len(blocks) // 4 else kept, starts
