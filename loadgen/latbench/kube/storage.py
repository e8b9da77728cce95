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

from latbench.driver import Measurements, Replies
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.status import status_of
from latbench.latency import METRICS
from latbench.manifest.reader import parse_spec
from latbench.reasons import FaultReason, ProblemKind
from latbench.regression.history import RunRecord
from latbench.result.base import Data, clip
from latbench.result.run import MAX_RESULT_BYTES, Fault, Result
from latbench.result.stage import Problem
from latbench.result.tuning import Trial
from latbench.spec.benchmark import KIND
from latbench.verdict.pricing import has_other_prices, reprice

PART_BYTES = 900_000  # A ConfigMap holds 1 MiB.
MAX_MEASUREMENT_BYTES = 16 << 20
MAX_MEASUREMENT_VALUES = 400_000
_VALUES_PER_OBJECT = 6
"""An object takes about as much memory as this many other values."""
_VALUE = re.compile(rb'(?:"[^"\\]*+":)?("(?:[^"\\]++|\\.)*+"?|[\[{]|[-+.\w]++)', re.DOTALL)
_MEASUREMENTS = "measurements.json.gz"
_TUNING_LOG = "tuning.json.gz"
_RUN_RECORD = "record.json.gz"
RESULT_KEY = "result.json.gz"
_LATENCIES = {f"{metric}Ms" for metric in METRICS}
_LENGTHS = {"promptTokens", "outputTokens", "inputs", "images", "imageTokens"}
D = TypeVar("D", bound=Data)


class TuningLog(Data):
    """What a tuned target's finished trials found."""

    trials: list[Trial] = []
    baseline_replies: Replies = {}
    first_failure: Fault | None = None
    """Why the first trial failed, if it did. It is the target's error unless another candidate wins."""
    repeated: dict[int, float] = {}
    """By number, the seconds of each trial that was disrupted and so run again. These are not among `trials`."""

    @property
    def numbers(self) -> list[int]:
        """The number of each of `trials`, and then that of the next one."""
        return [number for number in range(1, len(self.trials) + len(self.repeated) + 2) if number not in self.repeated]


def _content(key: str, packed: bytes) -> Object:
    return {"binaryData": {key: base64.b64encode(packed).decode()}}


def _fits_measurements(text: bytes) -> bool:
    """Limits the values too, as bytes do not bound memory: 0.5 MiB of empty objects take 470 MB to refuse."""
    counts = accumulate(_VALUES_PER_OBJECT if value[1] == b"{" else 1 for value in _VALUE.finditer(text))
    return len(text) <= MAX_MEASUREMENT_BYTES and all(count <= MAX_MEASUREMENT_VALUES for count in counts)


def _unpack(model: type[D], config_maps: list[Object], key: str, max_bytes: int) -> D:
    packed = b"".join(base64.b64decode(part.get("binaryData", {}).get(key, "")) for part in config_maps)
    try:
        # Text past the limit is cut off, and so fails to parse.
        text = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(max_bytes)
        if model is not Result and not _fits_measurements(text):
            raise ValueError("too many values")
        return model.model_validate_json(text)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        name = config_maps[0]["metadata"]["name"]
        message = f"ConfigMap {name} was altered, is over {max_bytes >> 20} MiB unpacked, or is from a later latbench"
        raise CannotMeasure(FaultReason.UNREADABLE_DATA, f"{message}; run the benchmark again") from error


def pruned(
    value: Any,
    drop: Container[str] = (),
    keep: Container[str] | None = None,
    max_items: int | None = None,
    max_characters: int | None = None,
) -> Any:
    """JSON without the keys in `drop` or outside `keep`, and with shortened lists and texts, at every depth."""

    def prune(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: prune(item[key]) for key in item if key not in drop and (keep is None or key in keep)}
        if isinstance(item, list):
            return [prune(element) for element in item[:max_items]]
        if isinstance(item, str) and max_characters:
            return clip(item, max_characters)
        return item

    return prune(value)


def _without_class_figures(stage: Object) -> Object:
    if "classes" not in stage:
        return stage
    return stage | {"classes": pruned(stage["classes"], drop=_LATENCIES | _LENGTHS)}


def _without_discarded_problems(stage: Object) -> Object:
    if "discardedAttempts" not in stage:
        return stage
    return stage | {"discardedAttempts": [attempt | {"problems": []} for attempt in stage["discardedAttempts"]]}


# The detail that is dropped, in this order, until a target fits one ConfigMap. One write keeps a save atomic.
# All that a verdict rests on stays, such as each class's objectives.
_REDUCTIONS: dict[str, Callable[[Object], Object]] = {
    "the ends of long errors": lambda stage: stage | {"errors": pruned(stage["errors"], max_characters=200)},
    "the reasons for discarded attempts": _without_discarded_problems,
    "the figures for each turn": lambda stage: pruned(stage, drop={"turns"}),
    "the timelines": lambda stage: pruned(stage, drop={"timeline"}),
    "the latencies and lengths of each class": _without_class_figures,
    "the ends of long messages": lambda stage: pruned(stage, max_characters=100),
    "more of long messages": lambda stage: pruned(stage, max_characters=64),
}


def pack_measurements(measurements: Measurements) -> Object:
    """The content of the ConfigMap that holds them."""
    stored = measurements.stored()
    target = stored["target"]
    text = to_json(stored)
    for dropped_detail, reduce_stage in _REDUCTIONS.items():
        packed = gzip.compress(text, 6, mtime=0)
        if len(packed) <= PART_BYTES and _fits_measurements(text):
            return _content(_MEASUREMENTS, packed)
        reduced = [reduce_stage(stage) for stage in target["stages"]]
        if reduced != target["stages"]:
            target["stages"] = reduced
            message = f"{dropped_detail} did not fit a ConfigMap; use fewer stages"
            target["problems"].append(Problem.of(ProblemKind.DETAIL_DROPPED, message).stored())
            text = to_json(stored)
    return _content(_MEASUREMENTS, gzip.compress(text, mtime=0))


def unpack_measurements(config_map: Object | None) -> Measurements | None:
    """None if nothing has been saved."""
    if not config_map or _MEASUREMENTS not in config_map.get("binaryData", {}):
        return None
    return _unpack(Measurements, [config_map], _MEASUREMENTS, MAX_MEASUREMENT_BYTES)


def pack_tuning_log(log: TuningLog) -> Object:
    return _content(_TUNING_LOG, gzip.compress(to_json(log.stored()), 6, mtime=0))


def unpack_tuning_log(config_map: Object) -> TuningLog:
    return _unpack(TuningLog, [config_map], _TUNING_LOG, MAX_MEASUREMENT_BYTES)


def pack_run_record(record: RunRecord) -> Object:
    return _content(_RUN_RECORD, gzip.compress(record.model_dump_json().encode(), 6, mtime=0))


def unpack_run_record(config_map: Object) -> RunRecord:
    return _unpack(RunRecord, [config_map], _RUN_RECORD, MAX_MEASUREMENT_BYTES)


def pack_result(result: Result) -> list[Object]:
    """The contents of the ConfigMaps that hold it."""
    packed = gzip.compress(to_json(result, exclude_none=True), 6, mtime=0)
    return [_content(RESULT_KEY, packed[start : start + PART_BYTES]) for start in range(0, len(packed), PART_BYTES)]


def read_stored_result(api: Api, benchmark: Object) -> Result | None:
    """The result of the run that the spec asks for, or None until it has finished. Raises CannotMeasure if lost."""
    namespace, status = benchmark["metadata"]["namespace"], status_of(benchmark)
    parts = []
    for name in status.result_config_maps or []:
        if not (part := api.get("ConfigMap", namespace, name)):
            # New prices replace the ConfigMaps, which may have happened since the benchmark was read.
            latest = api.get(KIND, namespace, benchmark["metadata"]["name"])
            if latest and latest["metadata"]["uid"] == benchmark["metadata"]["uid"]:
                now = status_of(latest)
                if now.run == status.run and now.result_config_maps != status.result_config_maps:
                    return read_stored_result(api, latest)
            raise CannotMeasure(FaultReason.UNREADABLE_DATA, f"ConfigMap {name}, which held the result, is gone")
        parts.append(part)
    return _unpack(Result, parts, RESULT_KEY, MAX_RESULT_BYTES) if parts else None


def read_result(api: Api, benchmark: Object) -> Result | None:
    """The stored result, at the spec's prices even if the operator has yet to see them."""
    result = read_stored_result(api, benchmark)
    if not result or status_of(benchmark).observed_generation == benchmark["metadata"]["generation"]:
        return result
    spec = parse_spec(benchmark["spec"], new=False)
    return reprice(result, spec) if has_other_prices(result, spec) else result
