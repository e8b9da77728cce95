"""Reads the rows of a trace, in any of its formats, into columns of numbers."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.datasets.objects import is_json, read_objects
from latbench.datasets.parquet import Parquet
from latbench.datasets.source import Text, quote
from latbench.datasets.tables import embedded_json, find_header, plain_name, read_table, token_count
from latbench.datasets.times import DateColumn, NumberColumn, is_date
from latbench.datasets.trace_formats import MOONCAKE, TraceFormat, format_of, unknown_format_error
from latbench.errors import BadInput
from latbench.spec.workload import MAX_TOKENS, TimeUnit

BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024)  # Mooncake's own comes first.
_ROWS_PER_STEP = 4096
Indices = NDArray[np.int64]
Blocks = NDArray[np.uint32 | np.uint64]
_Rows = Iterator[tuple[int, Sequence[Any]]]
"""Each row's line, with its time, its lengths and any block ids."""
_TOTAL_LABELS = {"Total", "TOTAL", "total", "Totals", "Sum", "Grand Total"}
_UNIT_ADVICE = "set load.replay.trace.timeUnit to Seconds, Milliseconds, Microseconds or Nanoseconds"


def _table_rows(text: Text) -> tuple[TraceFormat, str, _Rows]:
    header = find_header(text, lambda names: bool(format_of(names)))
    trace_format = format_of(header.names) if header else None
    if not header or not trace_format:
        raise unknown_format_error(1, text.head.partition("\n")[0])
    used = list(map(plain_name, trace_format.columns[:3]))
    if "hashids" in header.names:
        used.append("hashids")
    pick = itemgetter(*map(header.names.index, used))
    rows = ((line, pick(cells)) for line, cells in read_table(text, header, used) if cells[0] not in _TOTAL_LABELS)
    return trace_format, header.separator, rows


def _format_and_keys(keys: list[str], line: int) -> tuple[TraceFormat, list[str]]:
    keys_by_name = {plain_name(key): key for key in keys}
    trace_format = format_of(list(keys_by_name))
    if not trace_format:
        raise unknown_format_error(line, keys)
    used_keys = [keys_by_name[plain_name(name)] for name in trace_format.columns[:3]]
    return trace_format, [*used_keys, keys_by_name.get("hashids", "hash_ids")]


def _rows(file: Text | Parquet) -> tuple[TraceFormat, str, _Rows]:
    """The format, a CSV file's separator, and the rows."""
    if isinstance(file, Parquet):
        trace_format, keys = _format_and_keys(file.columns, 1)
        objects = file.rows([key for key in keys if key in file.columns])
    elif is_json(file):
        rest = read_objects(file)
        line, first = next(rest, (1, {}))
        trace_format, keys = _format_and_keys(list(first), line)
        objects = chain([(line, first)], rest)
    else:
        return _table_rows(file)
    return trace_format, "", ((line, [*map(row.get, keys)]) for line, row in objects)


def _block_number(block: float | str) -> int:
    """Equal ids give one number, however they are spelled."""
    if isinstance(block, str) and len(block) < 40 and block.isdecimal():
        block = int(block)
    if not isinstance(block, str) and block % 1 == 0:
        return int(block) % 2**64
    return int.from_bytes(hashlib.blake2b(ascii(block).encode(), digest_size=8).digest())


class ParsedTrace:
    """A whole file, in a few bytes a row. Rows may be out of order, so all are read before a window is chosen."""

    def __init__(self, file: Text | Parquet) -> None:
        self.trace_format, separator, rows = _rows(file)
        first = next(rows, None)
        if first is None:
            raise BadInput("the trace has no rows")
        _, (first_time, *_) = first
        self.times = DateColumn() if is_date(first_time) else NumberColumn(separator)
        self.lines, self.prompt_tokens, self.output_tokens = array("I"), array("i"), array("i")
        self.blocks, self.offsets = array("I"), array("q", [0])
        for line, values in chain([first], rows):
            self.times.add(values[0], line)
            self.prompt_tokens.append(self._tokens(values, 1, line))
            self.output_tokens.append(self._tokens(values, 2, line))
            self.lines.append(line)
            if len(values) > 3:
                self._add_blocks(values[3], line)

    def seconds(self, stated_unit: TimeUnit | None, block_tokens: int) -> tuple[NDArray[np.float64], list[str]]:
        """Each row's time, and a note where its unit was assumed."""
        if isinstance(self.times, DateColumn):
            return self.times.seconds(), []
        if unit := stated_unit or self.trace_format.unit:
            return self.times.seconds(unit), []
        if self.trace_format != MOONCAKE:
            time_column = self.trace_format.columns[0]
            raise BadInput(f"{time_column} holds numbers, which may be seconds or milliseconds; {_UNIT_ADVICE}")
        has_mooncake_blocks = bool(self.blocks) and block_tokens == BLOCK_SIZES[0]
        if evidence := self.times.why_not_milliseconds(has_mooncake_blocks):
            raise BadInput(f"the unit of the times is in doubt: {evidence}; {_UNIT_ADVICE}")
        note = (
            "Times are read as milliseconds, as in Mooncake's traces. If they are not, set load.replay.trace.timeUnit."
        )
        return self.times.seconds("Milliseconds"), [] if has_mooncake_blocks else [note]

    def _tokens(self, values: Sequence[Any], column: int, line: int) -> int:
        value = values[column]
        if type(value) is str and len(value) < 7 and value.isdecimal():
            return int(value)
        tokens = token_count(value, self.trace_format.columns[column], line)
        if tokens is None:
            raise BadInput(f"line {line}: {self.trace_format.columns[column]} is missing; write a number of tokens")
        return min(tokens, MAX_TOKENS + 1)  # fits the array, and still marks the row as too long

    def _add_blocks(self, ids: Any, line: int) -> None:
        if isinstance(ids, str):
            ids = embedded_json(ids) if ids.strip() else None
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
        """The block size at which every row has as many ids as its prompt needs."""
        blocks, prompt_tokens = np.diff(self.offsets).astype(np.int32), np.asarray(self.prompt_tokens)
        is_checked = (blocks > 0) & (prompt_tokens > 0) & (prompt_tokens <= MAX_TOKENS)
        first_misfits = []
        for size in BLOCK_SIZES:
            misfits = is_checked & (abs(blocks * size - prompt_tokens) >= size)
            if not misfits.any():
                return size
            first_misfits.append(int(misfits.argmax()))
        row = max(first_misfits)
        found = f"{blocks[row]} hash_ids for {prompt_tokens[row]} tokens"
        raise BadInput(f"line {self.lines[row]}: {found}; every row needs one id for each block, such as 512 tokens")

    def blocks_of(self, rows: Indices) -> tuple[Blocks, Indices]:
        """The block ids of these rows, and their offsets.

        The ids can fill most of the memory, so they are moved in place if the rows are in the file's order.
        """
        blocks, offsets = np.asarray(self.blocks), np.asarray(self.offsets)
        starts = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(np.diff(offsets).astype(np.int32)[rows], out=starts[1:])
        is_in_order = (rows[1:] > rows[:-1]).all()
        kept = blocks[: starts[-1]] if is_in_order else np.empty(starts[-1], blocks.dtype)
        for first in range(0, len(rows), _ROWS_PER_STEP):
            part = rows[first : first + _ROWS_PER_STEP]
            bounds = starts[first : first + _ROWS_PER_STEP + 1]
            shifts = np.repeat(offsets[part] - bounds[:-1], np.diff(bounds))
            kept[bounds[0] : bounds[-1]] = blocks[np.arange(bounds[0], bounds[-1]) + shifts]
        return kept.copy() if len(kept) < len(blocks) // 4 else kept, starts
