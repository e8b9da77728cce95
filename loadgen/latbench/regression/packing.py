"""A history as a ConfigMap holds it: xz of JSON lines.

The first line has each figure's values side by side, which compresses far better. Each further line is a run with
zeros in their place, so that no more than one run is ever held twice.
"""

import io
import json
import lzma
from collections import defaultdict
from functools import cache

from latbench.errors import BadInput
from latbench.regression.history import MOST_BYTES, Amount, Entry, History, Reading, check_format
from latbench.result.base import Data


class _Columns(Data):
    format_version: int
    columns: dict[str, list[Amount | None]] = {}


def _column(reading: Reading, figure: str) -> str:
    return f"{reading.target}/{reading.stage}/{figure}"


def pack_history(history: History) -> bytes:
    columns: dict[str, list[float | None]] = defaultdict(list)
    for entry in history.runs:
        for reading in entry.readings:
            for figure, value in reading.values.items():
                columns[_column(reading, figure)].append(value)
    packer = lzma.LZMACompressor(filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 20, "pb": 0, "lc": 4}])
    head = {"formatVersion": history.format_version, "columns": columns}
    parts = [packer.compress(json.dumps(head, separators=(",", ":")).encode())]
    for entry in history.runs:
        run = entry.model_dump(mode="json", exclude_defaults=True)
        for fields in run.get("readings", []):
            fields["values"] = dict.fromkeys(fields["values"], 0)
        parts.append(packer.compress(b"\n" + json.dumps(run, separators=(",", ":")).encode()))
    return b"".join([*parts, packer.flush()])


def unpack_history(packed: bytes, source: str) -> History:
    try:
        unpacker = lzma.LZMADecompressor(memlimit=MOST_BYTES)
        lines = io.BytesIO(unpacker.decompress(packed, MOST_BYTES))
        if not unpacker.eof:
            raise ValueError
        # Equal numbers share one object, as do equal likes below: a full history has 400,000 and 18,000.
        head = _Columns.model_validate(json.loads(next(lines), parse_float=cache(float)))
        check_format(head.format_version, source)
        columns = {name: iter(values) for name, values in head.columns.items()}
        runs, likes = [], dict[object, dict[str, str]]()
        for line in lines:
            runs.append(entry := Entry.model_validate_json(line))
            for reading in entry.readings:
                reading.like = likes.setdefault(tuple(reading.like.items()), reading.like)
                for figure in reading.values:
                    reading.values[figure] = next(columns[_column(reading, figure)])
    except (lzma.LZMAError, ValueError, KeyError, StopIteration, RecursionError):
        raise BadInput(f"{source}: the history is damaged; delete it, and import an exported one") from None
    return History().merged(runs)
