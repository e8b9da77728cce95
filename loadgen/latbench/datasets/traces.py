"""Reads a window of a trace: when each request arrived, its lengths, and which prompts start alike."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latbench.datasets.parquet import Parquet
from latbench.datasets.rows import MAX_LINES_SHOWN, Skipped
from latbench.datasets.source import Text, open_file
from latbench.datasets.trace_columns import BLOCK_SIZES, Blocks, Indices, ParsedTrace
from latbench.errors import BadInput
from latbench.spec.workload import MAX_TOKENS, TimeUnit

MAX_TICK_S = 5.0
Floats = NDArray[np.float64]
Counts = NDArray[np.int32]


@dataclass(frozen=True)
class Trace:
    """The rows of the window that can be sent, in order of time. Never empty."""

    at_s: Floats
    """Trace time since the window's start."""
    prompt_tokens: Counts
    output_tokens: Counts
    blocks: Blocks | None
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
    """A hash of the window's rows."""
    skipped: list[Skipped]
    """The rows of the window that cannot be sent."""
    notes: list[str]


def _spread_equal_times(at_s: Floats) -> tuple[float, list[str]]:
    """Spreads sorted rows that share a time evenly over the clock's tick, in place. Returns the tick and a note."""
    first_rows = np.flatnonzero(np.diff(at_s, prepend=-1))
    if len(first_rows) > 0.95 * len(at_s):
        return 0.0, []
    sharing = f"The trace's {len(at_s):,} rows have only {len(first_rows):,} different times."
    gaps_s = np.diff(at_s[first_rows])
    # Nearly the shortest gap: a quiet trace leaves ticks out, and Mooncake's vary by a millisecond.
    tick_s = float(f"{np.quantile(gaps_s, 0.05, method='lower'):.3g}") if len(gaps_s) else np.inf
    if tick_s > MAX_TICK_S:
        return 0.0, [f"{sharing} Rows with one time are sent at once; if that is not meant, record finer times."]
    sizes = np.diff(first_rows, append=len(at_s))
    steps_s = np.repeat(np.minimum(np.append(gaps_s, tick_s), tick_s) / sizes, sizes)
    ranks = np.arange(len(at_s))
    ranks -= np.repeat(first_rows, sizes)
    steps_s *= ranks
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


def _sendable_rows(columns: ParsedTrace, rows: Indices) -> tuple[NDArray[np.bool_], list[Skipped]]:
    prompt_tokens, output_tokens = np.asarray(columns.prompt_tokens)[rows], np.asarray(columns.output_tokens)[rows]
    keep = np.ones(len(rows), bool)
    skipped = []
    rows_by_reason = {
        "no prompt tokens": prompt_tokens == 0,
        "no output tokens, which marks a failed request": output_tokens == 0,
        f"more than {MAX_TOKENS:,} tokens": np.maximum(prompt_tokens, output_tokens) > MAX_TOKENS,
    }
    for reason, applies in rows_by_reason.items():
        lines = np.asarray(columns.lines)[rows[applies & keep]]
        if len(lines):
            skipped.append(Skipped(reason, len(lines), np.sort(lines)[:MAX_LINES_SHOWN].tolist()))
        keep &= ~applies
    if not keep.any():
        raise BadInput("no row of the window can be sent: " + "; ".join(map(str, skipped)))
    return keep, skipped


def _read(file: Text | Parquet, start_s: float, duration_s: float | None, unit: TimeUnit | None) -> Trace:
    columns = ParsedTrace(file)
    block_tokens = columns.block_tokens() if columns.blocks else BLOCK_SIZES[0]
    at_s, unit_notes = columns.seconds(unit, block_tokens)
    del columns.times  # frees memory
    rows = np.argsort(at_s, kind="stable")
    at_s = np.round(at_s[rows] - at_s.min(), 6)
    tick_s, notes = _spread_equal_times(at_s)
    if block_tokens != BLOCK_SIZES[0]:
        notes.append(f"The hash_ids fit blocks of {block_tokens} tokens.")
    notes += unit_notes
    window = _window(at_s, start_s, duration_s)
    keep, skipped = _sendable_rows(columns, rows[window])
    rows = rows[window][keep]
    at_s = at_s[window][keep]
    at_s -= start_s
    at_s.clip(0, None, out=at_s).round(6, out=at_s)
    prompt_tokens = np.asarray(columns.prompt_tokens)[rows]
    output_tokens = np.asarray(columns.output_tokens)[rows]
    blocks, offsets = columns.blocks_of(rows) if columns.blocks else (None, None)
    digest = hashlib.sha256()
    for part in (at_s, prompt_tokens, output_tokens, blocks, offsets):
        digest.update(b"" if part is None else part.data)
    return Trace(
        at_s=at_s,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        blocks=blocks,
        block_offsets=offsets,
        block_tokens=block_tokens,
        tick_s=tick_s,
        total=len(columns.lines),
        format=columns.trace_format.name,
        digest=digest.hexdigest(),
        skipped=skipped,
        notes=notes,
    )


def read_trace(
    location: str, start_s: float = 0, duration_s: float | None = None, unit: TimeUnit | None = None
) -> Trace:
    """The rows from start_s after the earliest one, for duration_s or to the end."""
    with open_file(location) as file:
        return _read(file, start_s, duration_s, unit)
