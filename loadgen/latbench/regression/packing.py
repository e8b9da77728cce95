"""A history as a ConfigMap holds it. Each figure's values lie together, which compresses far better."""

import json
import lzma
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from latbench.errors import BadInput
from latbench.regression.history import MOST_BYTES, History, parse_history


def _readings(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for run in document["runs"]:
        for reading in run.get("readings", []):
            yield f"{reading['target']}/{reading['stage']}/", reading


def pack_history(history: History) -> bytes:
    runs = [entry.model_dump(mode="json", exclude_defaults=True) for entry in history.runs]
    columns: dict[str, list[float | None]] = defaultdict(list)
    document = {"formatVersion": history.format_version, "runs": runs, "columns": columns}
    for prefix, reading in _readings(document):
        for figure, value in reading["values"].items():
            columns[prefix + figure].append(value)
        reading["values"] = " ".join(reading["values"])
    filters = [{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 20, "pb": 0, "lc": 4}]
    return lzma.compress(json.dumps(document, separators=(",", ":")).encode(), filters=filters)


def unpack_history(packed: bytes, source: str) -> History:
    try:
        # Text past the limit is cut off, and so fails to parse.
        document = json.loads(lzma.LZMADecompressor(memlimit=MOST_BYTES).decompress(packed, MOST_BYTES))
        if document["formatVersion"] == 1:
            columns = {name: iter(values) for name, values in document.pop("columns").items()}
            for prefix, reading in _readings(document):
                reading["values"] = {figure: next(columns[prefix + figure]) for figure in reading["values"].split()}
    except (lzma.LZMAError, ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError):
        raise BadInput(f"{source}: the history is damaged; delete it, and import an exported one") from None
    return parse_history(document, source)
