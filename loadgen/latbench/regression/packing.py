"""A history as a ConfigMap holds it: xz of JSON lines.

The first line has each figure's values side by side, which compresses far better. Each further line is a run with
zeros in their place, so that no more than one run is ever held twice.
"""

import io
import json
import lzma
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from latbench.errors import BadInput
from latbench.regression.history import Amount, History, RunRecord, StageMetrics, check_format
from latbench.result.base import Data

_MAX_PACKED_BYTES = 1_000_000  # A ConfigMap holds 1 MiB.
# These bound the operator's memory. A schedule's full history has 12 MB, a first line of 3 MB and 65,000 objects.
_MAX_BYTES = 32 << 20
_MAX_LINE_BYTES = 6 << 20
_MAX_OBJECTS = 100_000


class _Columns(Data):
    format_version: int
    columns: dict[str, list[Amount | None]] = {}


def _column(metrics: StageMetrics, figure: str) -> str:
    return f"{metrics.target}/{metrics.stage}/{figure}"


def _lines(history: History) -> Iterator[bytes]:
    def line(content: object) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode() + b"\n"

    columns: dict[str, list[float | None]] = defaultdict(list)
    for run in history.runs:
        for metrics in run.stages:
            for figure, value in metrics.values.items():
                columns[_column(metrics, figure)].append(value)
    yield line({"formatVersion": history.format_version, "columns": columns})
    for run in history.runs:
        stored = run.model_dump(mode="json", exclude_defaults=True)
        for stage in stored.get("readings", []):
            stage["values"] = dict.fromkeys(stage["values"], 0)
        yield line(stored)


def _within_limits(lines: Iterable[bytes]) -> Iterator[bytes]:
    """The same for writing as for reading, so that no history is stored that could not be read again."""
    size = objects = 0
    for line in lines:
        size += len(line)
        objects += line.count(b"{")
        if size > _MAX_BYTES or len(line) > _MAX_LINE_BYTES or objects > _MAX_OBJECTS:
            raise OverflowError
        yield line


def pack_history(history: History) -> bytes | None:
    """None if it is too large."""
    packer = lzma.LZMACompressor(filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 20, "pb": 0, "lc": 4}])
    try:
        packed = b"".join([*map(packer.compress, _within_limits(_lines(history))), packer.flush()])
    except OverflowError:
        return None
    return packed if len(packed) <= _MAX_PACKED_BYTES else None


def unpack_history(packed: bytes, source: str) -> History:
    try:
        unpacker = lzma.LZMADecompressor(memlimit=_MAX_BYTES)
        lines = _within_limits(io.BytesIO(unpacker.decompress(packed, _MAX_BYTES)))
        if not unpacker.eof:
            raise ValueError
        # To save memory, equal numbers share one object, and so do equal comparison keys.
        head = _Columns.model_validate(json.loads(next(lines), parse_float=cache(float)))
        check_format(head.format_version, source)
        columns = {name: iter(values) for name, values in head.columns.items()}
        runs = []
        shared_keys: dict[object, dict[str, str]] = {}
        for line in lines:
            run = RunRecord.model_validate_json(line)
            runs.append(run)
            for metrics in run.stages:
                key = metrics.comparison_key
                metrics.comparison_key = shared_keys.setdefault(tuple(key.items()), key)
                for figure in metrics.values:
                    metrics.values[figure] = next(columns[_column(metrics, figure)])
    except (lzma.LZMAError, ValueError, KeyError, StopIteration, RecursionError, OverflowError):
        raise BadInput(f"{source}: the history is damaged; delete it, and import an exported one") from None
    return History().merged(runs)
