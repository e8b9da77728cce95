"""How measurements and results are kept in ConfigMaps: as gzipped JSON, read back as untrusted input."""

import base64
import gzip
import io
import re
import zlib
from collections.abc import Callable, Container
from itertools import accumulate
from typing import Any, TypeVar

from pydantic_core import to_json

from latbench.driver import Measurements
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.status import status_of
from latbench.result.base import MAX_TEXT, Data, clip
from latbench.result.run import MAX_RESULT_BYTES, Result
from latbench.result.stage import Problem
from latbench.spec.objective import METRICS

PART_BYTES = 900_000  # A ConfigMap holds 1 MiB.
MAX_MEASUREMENT_BYTES = 16 << 20
MAX_MEASUREMENT_VALUES = 400_000
_OBJECT_VALUES = 6
"""As many values take as much memory as one object does."""
_VALUE = re.compile(rb'(?:"[^"\\]*+":)?("(?:[^"\\]++|\\.)*+"?|[\[{]|[-+.\w]++)', re.DOTALL)
_MEASUREMENTS = "measurements.json.gz"
RESULT_KEY = "result.json.gz"
_LATENCIES = {f"{metric}Ms" for metric in METRICS}
D = TypeVar("D", bound=Data)


def _json(data: Data) -> bytes:
    return data.model_dump_json(exclude_none=True).encode()


def _content(key: str, packed: bytes) -> Object:
    return {"binaryData": {key: base64.b64encode(packed).decode()}}


def _fits_measurements(text: bytes) -> bool:
    """Bytes do not bound what parsing takes: 0.5 MiB of empty objects need 470 MB for their validation errors."""
    counts = accumulate(_OBJECT_VALUES if value[1] == b"{" else 1 for value in _VALUE.finditer(text))
    return len(text) <= MAX_MEASUREMENT_BYTES and all(count <= MAX_MEASUREMENT_VALUES for count in counts)


def _unpack(model: type[D], config_maps: list[Object], key: str, most_bytes: int) -> D:
    packed = b"".join(base64.b64decode(part.get("binaryData", {}).get(key, "")) for part in config_maps)
    try:
        # Text past the limit is cut off, and so fails to parse.
        text = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(most_bytes)
        if model is Measurements and not _fits_measurements(text):
            raise ValueError("too many values")
        return model.model_validate_json(text)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        name = config_maps[0]["metadata"]["name"]
        message = f"ConfigMap {name} was altered, is over {most_bytes >> 20} MiB unpacked, or is from a later latbench"
        raise CannotMeasure("UnreadableData", f"{message}; run the benchmark again") from error


def _lean(value: Any, drop: Container[str] = (), most_text: int = MAX_TEXT) -> Any:
    if isinstance(value, dict):
        return {key: _lean(part, drop, most_text) for key, part in value.items() if key not in drop}
    if isinstance(value, list):
        return [_lean(item, drop, most_text) for item in value]
    return clip(value, most_text) if isinstance(value, str) and len(value) > most_text else value


def _without_discarded_problems(stage: Object) -> Object:
    if "discardedAttempts" not in stage:
        return stage
    return stage | {"discardedAttempts": [attempt | {"problems": []} for attempt in stage["discardedAttempts"]]}


# What a target's stages give up, in this order, to fit one ConfigMap. One write is what makes a save atomic.
# All that a verdict rests on stays, such as each class's objectives.
_DETAIL: dict[str, Callable[[Object], Object]] = {
    "the ends of long errors": lambda stage: stage | {"errors": _lean(stage["errors"], most_text=200)},
    "the reasons for discarded attempts": _without_discarded_problems,
    "the figures for each turn": lambda stage: _lean(stage, {"turns"}),
    "the timelines": lambda stage: _lean(stage, {"timeline"}),
    "the latencies of each class": lambda stage: (
        stage | {key: _lean(stage[key], _LATENCIES) for key in stage.keys() & {"classes"}}
    ),
    "the ends of long messages": lambda stage: _lean(stage, most_text=100),
}


def pack_measurements(measurements: Measurements) -> Object:
    """The content of the ConfigMap that holds them."""
    stored = measurements.stored()
    target, text = stored["target"], to_json(stored)
    for words, leaner in _DETAIL.items():
        if len(packed := gzip.compress(text, 6, mtime=0)) <= PART_BYTES and _fits_measurements(text):
            return _content(_MEASUREMENTS, packed)
        before, target["stages"] = target["stages"], list(map(leaner, target["stages"]))
        if target["stages"] != before:
            message = f"{words} did not fit a ConfigMap; use fewer stages"
            target["problems"].append(Problem(kind="DetailDropped", effect="Note", message=message).stored())
            text = to_json(stored)
    return _content(_MEASUREMENTS, gzip.compress(text, mtime=0))


def unpack_measurements(config_map: Object | None) -> Measurements | None:
    """None if nothing has been saved."""
    if not config_map or _MEASUREMENTS not in config_map.get("binaryData", {}):
        return None
    return _unpack(Measurements, [config_map], _MEASUREMENTS, MAX_MEASUREMENT_BYTES)


def pack_result(result: Result) -> list[Object]:
    """The contents of the ConfigMaps that hold it."""
    packed = gzip.compress(_json(result), 6, mtime=0)
    return [_content(RESULT_KEY, packed[start : start + PART_BYTES]) for start in range(0, len(packed), PART_BYTES)]


def read_result(api: Api, benchmark: Object) -> Result | None:
    """The result of the run that the spec asks for, or None until it has finished. Raises CannotMeasure if lost."""
    parts = []
    for name in status_of(benchmark).result_config_maps or []:
        if not (part := api.get("ConfigMap", benchmark["metadata"]["namespace"], name)):
            raise CannotMeasure("UnreadableData", f"ConfigMap {name}, which held the result, is gone")
        parts.append(part)
    return _unpack(Result, parts, RESULT_KEY, MAX_RESULT_BYTES) if parts else None
