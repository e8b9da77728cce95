"""How measurements and results are kept in ConfigMaps: as gzipped JSON, read back as untrusted input."""

import base64
import gzip
import io
import zlib
from typing import TypeVar

from pydantic import ValidationError

from latbench.assignment import Measurements
from latbench.cluster.api import Api, Object
from latbench.cluster.status import status_of
from latbench.errors import CannotMeasure
from latbench.result.base import Data
from latbench.result.run import MOST_RESULT_BYTES, Result
from latbench.result.stage import Problem

PART_BYTES = 900_000  # A ConfigMap holds 1 MiB.
MOST_MEASUREMENT_BYTES = 16 << 20
_MEASUREMENTS = "measurements.json.gz"
RESULT_KEY = "result.json.gz"
# What a target's stages give up, in this order, to fit one ConfigMap. One write is what makes a save atomic.
_DETAIL = {
    "turns": "the figures for each turn",
    "timeline": "the timelines",
    "classes": "the figures for each class",
}
D = TypeVar("D", bound=Data)


def _json(data: Data) -> bytes:
    return data.model_dump_json(exclude_none=True).encode()


def _content(key: str, packed: bytes) -> Object:
    return {"binaryData": {key: base64.b64encode(packed).decode()}}


def _unpack(model: type[D], config_maps: list[Object], key: str, most_bytes: int) -> D:
    packed = b"".join(base64.b64decode(part.get("binaryData", {}).get(key, "")) for part in config_maps)
    try:
        # Text past the limit is cut off, and so fails to parse.
        return model.model_validate_json(gzip.GzipFile(fileobj=io.BytesIO(packed)).read(most_bytes))
    except (OSError, EOFError, zlib.error, ValidationError) as error:
        name = config_maps[0]["metadata"]["name"]
        message = f"ConfigMap {name} was altered, is over {most_bytes >> 20} MiB unpacked, or is from a later latbench"
        raise CannotMeasure("UnreadableData", f"{message}; run the benchmark again") from error


def pack_measurements(measurements: Measurements) -> Object:
    """The content of the ConfigMap that holds them."""
    for field, words in _DETAIL.items():
        text = _json(measurements)
        if len(text) <= MOST_MEASUREMENT_BYTES and len(packed := gzip.compress(text, 6, mtime=0)) <= PART_BYTES:
            return _content(_MEASUREMENTS, packed)
        target = measurements.target
        note = Problem(
            kind="DetailDropped", effect="Note", message=f"{words} did not fit a ConfigMap; use fewer stages"
        )
        stages = [stage.model_copy(update={field: None}) for stage in target.stages]
        target = target.model_copy(update={"stages": stages, "problems": [*target.problems, note]})
        measurements = measurements.model_copy(update={"target": target})
    return _content(_MEASUREMENTS, gzip.compress(_json(measurements), mtime=0))


def unpack_measurements(config_map: Object | None) -> Measurements | None:
    """None if nothing has been saved."""
    if not config_map or _MEASUREMENTS not in config_map.get("binaryData", {}):
        return None
    return _unpack(Measurements, [config_map], _MEASUREMENTS, MOST_MEASUREMENT_BYTES)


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
    return _unpack(Result, parts, RESULT_KEY, MOST_RESULT_BYTES) if parts else None
