"""A schedule's history in the cluster: one ConfigMap that nothing owns, so that it outlives the schedule."""

import base64
import hashlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from latbench.errors import BadInput
from latbench.kube.api import Api, ApiError, Object
from latbench.regression.history import History, RunRecord
from latbench.regression.packing import pack_history, unpack_history
from latbench.regression.record import retained_history
from latbench.spec.benchmark import GROUP
from latbench.spec.schedule import SCHEDULE_KIND

ACCEPT = f"{GROUP}/accept"
RUN_NOW = f"{GROUP}/run-now"
_MAX_REQUEST_CHARACTERS = 100
_KEY = "history.json.xz"
_MAX_TRIES = 5
HISTORY_THREAD = ThreadPoolExecutor(1)
"""The operator does all work on a whole history here. The largest takes 50 MB, which malloc keeps for each thread."""


def history_name(schedule: str) -> str:
    if not re.fullmatch("[-.a-z0-9]{1,253}", schedule):
        raise BadInput(f"{schedule!r} is not a schedule's name; `kubectl get lbs` lists them")
    return f"latbench-history-{schedule}"


def _unpacked(config_map: Object | None) -> History:
    if config_map is None:
        return History()
    packed = base64.b64decode(config_map.get("binaryData", {}).get(_KEY, ""))
    return unpack_history(packed, f"ConfigMap {config_map['metadata']['name']}")


def _version(config_map: Object | None) -> str | None:
    return config_map["metadata"]["resourceVersion"] if config_map else None


def history_version(api: Api, namespace: str, schedule: str) -> str | None:
    """Differs whenever the history does, and costs far less than loading it."""
    return _version(api.get("ConfigMap", namespace, history_name(schedule)))


def load_history(api: Api, namespace: str, schedule: str) -> History:
    """Empty if there is none. Raises BadInput if it cannot be read, as it must then not be written over either."""
    return _unpacked(api.get("ConfigMap", namespace, history_name(schedule)))


def change_history(
    api: Api, namespace: str, schedule: str, change: Callable[[History], History]
) -> tuple[History, str | None]:
    """Stores the changed history, starting again if someone else wrote it meanwhile. Returns it with its version."""
    metadata = {"name": history_name(schedule), "namespace": namespace, "labels": {f"{GROUP}/history": schedule}}
    for _ in range(_MAX_TRIES):
        stored = api.get("ConfigMap", namespace, history_name(schedule))
        old = _unpacked(stored)
        new = change(old)
        if new == old:
            return old, _version(stored)
        new = retained_history(new)
        packed = pack_history(new)
        if not packed:
            raise BadInput(f"the history of {schedule} would outgrow its ConfigMap; export it, then delete that")
        content = {"binaryData": {_KEY: base64.b64encode(packed).decode()}}
        try:
            if stored:
                unchanged = {"metadata": {"resourceVersion": _version(stored)}}
                return new, _version(api.patch("ConfigMap", namespace, history_name(schedule), unchanged | content))
            if created := api.create({"kind": "ConfigMap", "metadata": metadata, **content}):
                return new, _version(created)
        except ApiError as error:
            if error.status != 409:
                raise
    raise ApiError(409, f"the history of {schedule} kept changing; try again")


def run_request(schedule: Object) -> str | None:
    """The run-now annotation, as the status gives it once the run has been started."""
    return schedule["metadata"].get("annotations", {}).get(RUN_NOW, "")[:_MAX_REQUEST_CHARACTERS] or None


def name_for_request(schedule: Object, request: str) -> str:
    """The name of the run that this value of the run-now annotation starts."""
    metadata = schedule["metadata"]
    return f"{metadata['name']}-now-{hashlib.sha256(repr((metadata['uid'], request)).encode()).hexdigest()[:8]}"


def annotate(api: Api, namespace: str, schedule: str, key: str, value: str) -> Object:
    return api.patch(SCHEDULE_KIND, namespace, schedule, {"metadata": {"annotations": {key: value}}})


def import_history(api: Api, namespace: str, schedule: str, runs: list[RunRecord]) -> History:
    history, _ = change_history(api, namespace, schedule, lambda old: old.merged(runs))
    if api.get(SCHEDULE_KIND, namespace, schedule):
        # The operator watches schedules, not their histories.
        annotate(api, namespace, schedule, f"{GROUP}/imported-at", datetime.now(UTC).isoformat())
    return history
