"""Reads recorded traffic: when each request arrived, its lengths, and which prompts start alike."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latbench.errors import BadInput
from latbench.files.objects import is_json, read_objects
from latbench.files.rows import Skipped
from latbench.files.skips import LINES_SHOWN
from latbench.files.source import Text, open_text, quote
from latbench.files.tables import count, find_header, plain_name, read_table
from latbench.files.times import Dates, Numbers
from latbench.spec.workload import MOST_TOKENS

LONGEST_TICK_S = 5.0
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024)  # Mooncake's own comes first.
Floats = NDArray[np.float64]
Counts = NDArray[np.int32]
Indices = NDArray[np.int64]


class _Format(NamedTuple):
    name: str
    columns: tuple[str, str, str]
    unit: str | None


_FORMATS = (
    _Format("Azure", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), None),
    _Format("Mooncake", ("timestamp", "input_length", "output_length"), "milliseconds"),
    _Format("BurstGPT", ("Timestamp", "Request tokens", "Response tokens"), "seconds"),
)


@dataclass(frozen=True)
class Trace:
    """The rows of the window that can be sent, in order of time. Never empty."""

    at_s: Floats
    """Trace time since the window's start."""
    prompt_tokens: Counts
    output_tokens: Counts
    blocks: NDArray[np.uint32] | None
    """Row i's prompt is made of blocks[block_offsets[i]:block_offsets[i + 1]]. Equal ids stand for equal text.

    Ids need not be dense. The last block may be cut short, and what the blocks do not cover is the row's own.
    """
    block_offsets: Indices | None
    block_tokens: int
    tick_s: float
    """The step of a coarse clock, over which rows with one time were spread. 0 if none were."""
    total: int
    """The rows in the whole file."""
    format: str
    digest: str
    """Of the window's rows."""
    skipped: list[Skipped]
    """Within the window."""
    notes: list[str]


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


class _Columns:
    """A whole file in a few bytes a row. All is needed before the window is known, as rows may be out of order."""

    def __init__(self, text: Text) -> None:
        self.form, separator, records = _records(text)
        self.times = Numbers(self.form.unit, separator) if self.form.unit else Dates()
        self.lines, self.prompts, self.outputs = array("I"), array("i"), array("i")
        self.blocks, self.offsets = array("I"), array("q", [0])
        self._wide_ids: dict[float | str, int] = {}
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
            self.blocks.extend(map(self._narrow, ids))
        self.offsets.append(len(self.blocks))

    def _narrow(self, block: float | str) -> int:
        """Ids that fit 32 bits stay, which needs no table. Real hashes are numbered from the top downwards."""
        if isinstance(block, str) and len(block) < 40 and block.isdecimal():
            block = int(block)
        if not isinstance(block, str) and 0 <= block < 2**32 and block % 1 == 0:
            return int(block)
        return self._wide_ids.setdefault(block, 2**32 - 1 - len(self._wide_ids))

    def block_tokens(self) -> int:
        blocks, prompts = np.diff(self.offsets).astype(np.int32), np.asarray(self.prompts)
        first_misfits = []
        for size in _BLOCK_SIZES:
            misfits = (blocks > 0) & (prompts > 0) & (abs(blocks * size - prompts) >= size) & (prompts <= MOST_TOKENS)
            if not misfits.any():
                return size
            first_misfits.append(int(misfits.argmax()))
        row = max(first_misfits)
        found = f"{blocks[row]} hash_ids for {prompts[row]} tokens"
        raise BadInput(f"line {self.lines[row]}: {found}; every row needs one id for each block, such as 512 tokens")

    def blocks_of(self, rows: Indices) -> tuple[NDArray[np.uint32], Indices]:
        """Rearranges the ids in place where the rows allow, as they can fill most of the memory."""
        blocks, offsets = np.asarray(self.blocks), np.asarray(self.offsets)
        starts = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(np.diff(offsets).astype(np.int32)[rows], out=starts[1:])
        kept = blocks[: starts[-1]] if (rows[1:] > rows[:-1]).all() else np.empty(starts[-1], np.uint32)
        for first in range(0, len(rows), 4096):
            part, bounds = rows[first : first + 4096], starts[first : first + 4097]
            shifts = np.repeat(offsets[part] - bounds[:-1], np.diff(bounds))
            kept[bounds[0] : bounds[-1]] = blocks[np.arange(bounds[0], bounds[-1]) + shifts]
        return kept.copy() if len(kept) < len(blocks) // 4 else kept, starts


def _spread(at_s: Floats) -> tuple[float, list[str]]:
    """Spreads sorted rows that share a time evenly over the clock's tick, in place. Gives the tick and a note."""
    firsts = np.flatnonzero(np.diff(at_s, prepend=-1))
    if len(firsts) > 0.95 * len(at_s):
        return 0.0, []
    sharing = f"The trace's {len(at_s):,} rows have only {len(firsts):,} different times."
    gaps_s = np.diff(at_s[firsts])
    # Nearly the shortest gap: a quiet trace leaves ticks out, and Mooncake's vary by a millisecond.
    tick_s = float(f"{np.quantile(gaps_s, 0.05, method='lower'):.3g}") if len(gaps_s) else np.inf
    if tick_s > LONGEST_TICK_S:
        return 0.0, [f"{sharing} Rows with one time are sent at once; if that is not meant, record finer times."]
    sizes = np.diff(firsts, append=len(at_s))
    steps_s = np.repeat(np.minimum(np.append(gaps_s, tick_s), tick_s) / sizes, sizes)
    places = np.arange(len(at_s))
    places -= np.repeat(firsts, sizes)
    steps_s *= places
    at_s += steps_s
    return tick_s, [f"{sharing} Rows with one time are spread evenly over the next {tick_s:g} s, not sent in a burst."]


def _window(at_s: Floats, start_s: float, duration_s: float | None) -> slice:
    """Ends are compared to the microsecond, so that a row belongs to exactly one of two adjoining windows."""
    end_s = np.inf if duration_s is None else start_s + duration_s
    first, end = np.searchsorted(at_s, [start_s - 5e-7, end_s - 5e-7])
    if first == end:
        window = f"from {start_s:g} s" + ("" if duration_s is None else f" to {end_s:g} s")
        raise BadInput(f"no row lies {window}; the trace is {at_s[-1]:g} s long, so change startSeconds or duration")
    return slice(first, end)


def _sendable(columns: _Columns, rows: Indices) -> tuple[NDArray[np.bool_], list[Skipped]]:
    prompts, outputs = np.asarray(columns.prompts)[rows], np.asarray(columns.outputs)[rows]
    keep, skipped = np.ones(len(rows), bool), []
    for reason, applies in {
        "no prompt tokens": prompts == 0,
        "no output tokens, which marks a failed request": outputs == 0,
        f"more than {MOST_TOKENS:,} tokens": np.maximum(prompts, outputs) > MOST_TOKENS,
    }.items():
        if len(lines := np.asarray(columns.lines)[rows[applies & keep]]):
            skipped.append(Skipped(reason, len(lines), np.sort(lines)[:LINES_SHOWN].tolist()))
        keep &= ~applies
    if not keep.any():
        raise BadInput("no row of the window can be sent: " + "; ".join(map(str, skipped)))
    return keep, skipped


def _read(text: Text, start_s: float, duration_s: float | None) -> Trace:
    columns = _Columns(text)
    block_tokens = columns.block_tokens() if columns.blocks else _BLOCK_SIZES[0]
    at_s = columns.times.seconds()
    del columns.times
    rows = np.argsort(at_s, kind="stable")
    at_s = np.round(at_s[rows] - at_s.min(), 6)
    tick_s, notes = _spread(at_s)
    if block_tokens != _BLOCK_SIZES[0]:
        notes.append(f"The hash_ids fit blocks of {block_tokens} tokens. Times are still read as {columns.form.unit}.")
    window = _window(at_s, start_s, duration_s)
    keep, skipped = _sendable(columns, rows[window])
    rows = rows[window][keep]
    at_s = at_s[window][keep]
    at_s -= start_s
    at_s.clip(0, None, out=at_s).round(6, out=at_s)
    lengths = np.asarray(columns.prompts)[rows], np.asarray(columns.outputs)[rows]
    blocks, offsets = columns.blocks_of(rows) if columns.blocks else (None, None)
    digest = hashlib.sha256()
    for part in (at_s, *lengths, blocks, offsets):
        digest.update(b"" if part is None else part.data)
    total, name = len(columns.lines), columns.form.name
    return Trace(at_s, *lengths, blocks, offsets, block_tokens, tick_s, total, name, digest.hexdigest(), skipped, notes)


def read_trace(location: str, start_s: float = 0, duration_s: float | None = None) -> Trace:
    """The rows from start_s after the earliest one, for duration_s or to the end."""
    with open_text(location) as text:
        return _read(text, start_s, duration_s)
