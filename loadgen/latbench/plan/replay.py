"""Turns a trace into what workers replay."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.datasets.traces import Trace
from latbench.plan.commands import TraceColumns

_PIECE, _PARTS = 1 << 20, 16


def _shared_starts(blocks: NDArray[Any], offsets: NDArray[Any], fits: NDArray[np.bool_]) -> tuple[NDArray[Any], ...]:
    """The blocks and offsets of the rows that fit, up to each row's first block that no other row has.

    The rest needs no ids, and is most of a trace. The work goes in pieces so that the whole is never copied.
    """
    pieces = [blocks[start : start + _PIECE] for start in range(0, len(blocks) + 1, _PIECE)]
    found = []
    for part in range(_PARTS):
        ids = np.sort(np.concatenate([piece[piece & (_PARTS - 1) == part] for piece in pieces]))
        found.append(np.unique(ids[1:][ids[1:] == ids[:-1]]))
    shared = np.concatenate(found)
    places = np.concatenate([np.flatnonzero(np.isin(piece, shared)) + n * _PIECE for n, piece in enumerate(pieces)])
    rows = np.searchsorted(offsets, places, "right") - 1
    leading = places - offsets[rows] == np.arange(len(places)) - np.searchsorted(rows, rows)
    kept = leading & fits[rows]
    sizes = np.bincount(rows[kept], minlength=len(fits))[fits]
    return blocks[places[kept]], np.concatenate([[0], np.cumsum(sizes)])


def trace_columns_of(trace: Trace, fits: NDArray[np.bool_], speed: float) -> TraceColumns:
    prompt_tokens = trace.prompt_tokens[fits]
    recording = TraceColumns(
        (trace.at_s[fits] / speed).tobytes(), _packed(prompt_tokens), _packed(trace.output_tokens[fits])
    )
    if trace.blocks is not None and trace.block_offsets is not None:
        blocks, offsets = _shared_starts(trace.blocks, trace.block_offsets, fits)
        _, firsts, numbers = np.unique(blocks, return_index=True, return_inverse=True)
        repeated = np.ones(len(blocks), bool)
        repeated[firsts] = False
        reusable = np.diff(np.concatenate([[0], np.cumsum(repeated)])[offsets]) * trace.block_tokens
        recording.reusable_tokens = _packed(np.minimum(reusable, prompt_tokens))
        recording.blocks, recording.block_offsets = _packed(numbers), _packed(offsets)
        recording.block_tokens = trace.block_tokens
    return recording


def _packed(column: NDArray[Any]) -> bytes:
    return column.astype("i4").tobytes()
