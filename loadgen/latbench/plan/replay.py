"""Packs a trace into the columns that workers replay."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.datasets.traces import Trace
from latbench.plan.commands import TraceColumns

_PIECE_LENGTH = 1 << 20
_PARTITIONS = 16


def _repeated_ids(pieces: list[NDArray[Any]]) -> NDArray[Any]:
    """The ids that occur more than once. They are sorted one partition at a time, to save memory."""
    repeated = []
    for partition in range(_PARTITIONS):
        ids = np.sort(np.concatenate([piece[piece & (_PARTITIONS - 1) == partition] for piece in pieces]))
        repeated.append(np.unique(ids[1:][ids[1:] == ids[:-1]]))
    return np.concatenate(repeated)


def _shared_prefixes(
    blocks: NDArray[Any], offsets: NDArray[Any], fits: NDArray[np.bool_]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The blocks and offsets of the rows that fit, up to each row's first block that no other row has.

    The other blocks need no ids, and are most of a trace. The work goes in pieces so that the whole is never copied.
    """
    pieces = {start: blocks[start : start + _PIECE_LENGTH] for start in range(0, len(blocks) + 1, _PIECE_LENGTH)}
    shared_ids = _repeated_ids(list(pieces.values()))
    positions = np.concatenate([start + np.flatnonzero(np.isin(piece, shared_ids)) for start, piece in pieces.items()])
    rows = np.searchsorted(offsets, positions, "right") - 1
    blocks_before = positions - offsets[rows]
    shared_blocks_before = np.arange(len(positions)) - np.searchsorted(rows, rows)
    is_kept = (blocks_before == shared_blocks_before) & fits[rows]
    kept_per_row = np.bincount(rows[is_kept], minlength=len(fits))[fits]
    return blocks[positions[is_kept]], np.concatenate([[0], np.cumsum(kept_per_row)])


def trace_columns_of(trace: Trace, fits: NDArray[np.bool_], speed: float) -> TraceColumns:
    """The rows for which `fits` is true, with their times divided by `speed`."""
    prompt_tokens = trace.prompt_tokens[fits]
    at_s = trace.at_s[fits] / speed
    columns = TraceColumns(at_s.tobytes(), _int32_bytes(prompt_tokens), _int32_bytes(trace.output_tokens[fits]))
    if trace.blocks is not None and trace.block_offsets is not None:
        blocks, offsets = _shared_prefixes(trace.blocks, trace.block_offsets, fits)
        _, first_positions, dense_ids = np.unique(blocks, return_index=True, return_inverse=True)
        is_repeat = np.ones(len(blocks), bool)
        is_repeat[first_positions] = False
        repeats_before = np.concatenate([[0], np.cumsum(is_repeat)])
        reusable_tokens = np.diff(repeats_before[offsets]) * trace.block_tokens
        columns.reusable_tokens = _int32_bytes(np.minimum(reusable_tokens, prompt_tokens))
        columns.blocks = _int32_bytes(dense_ids)
        columns.block_offsets = _int32_bytes(offsets)
        columns.block_tokens = trace.block_tokens
    return columns


def _int32_bytes(column: NDArray[Any]) -> bytes:
    return column.astype("i4").tobytes()
