"""A schedule's runs: their names, which say what each was started for, and how they are found."""

import re
from datetime import UTC, datetime

from latbench.kube.api import Api, Object
from latbench.kube.status import status_of
from latbench.spec.benchmark import KIND
from latbench_operator.names import RELEASE, SCHEDULE, annotation, name_of, reference

_SLOT_FORMAT = "%Y%m%d-%H%M"
_NEEDED_FIELDS = {
    "metadata": ("name", "namespace", "uid", "resourceVersion", "ownerReferences"),
    "spec": ("run",),
    "status": ("run", "phase", "message", "conditions", "startedAt", "finishedAt", "resultConfigMaps"),
}


def name_for_slot(schedule: Object, slot: datetime) -> str:
    return f"{name_of(schedule)}-{slot.strftime(_SLOT_FORMAT)}"


def slot_of(schedule: Object, name: str) -> datetime | None:
    try:
        slot = datetime.strptime(name.removeprefix(f"{name_of(schedule)}-"), _SLOT_FORMAT).replace(tzinfo=UTC)
    except ValueError:
        return None
    return slot if name == name_for_slot(schedule, slot) else None


def is_run_of(schedule: Object, name: str) -> bool:
    """The name decides. A user's copy of a run has the same label and owner, and a real run may have no owner."""
    return bool(slot_of(schedule, name) or re.fullmatch(f"{re.escape(name_of(schedule))}-now-[0-9a-f]{{8}}", name))


def is_active(run: Object) -> bool:
    return status_of(run).finished_at is None


def new_run(schedule: Object, name: str) -> Object:
    metadata = {
        "name": name,
        "namespace": schedule["metadata"]["namespace"],
        "labels": {SCHEDULE: name_of(schedule)},
    }
    # Uninstalling a chart deletes its schedule, and must keep the results.
    if release := annotation(schedule, RELEASE):
        metadata["annotations"] = {RELEASE: release}
    else:
        metadata["ownerReferences"] = [{**reference(schedule), "controller": True}]
    spec = {**schedule["spec"]["template"], "baseline": {"schedule": name_of(schedule)}}
    return {"kind": KIND, "metadata": metadata, "spec": spec}


def _needed_fields(run: Object) -> Object:
    """The run without its figures, of which 800 runs hold 50 MB."""
    trimmed: Object = {"kind": KIND}
    for section, keys in _NEEDED_FIELDS.items():
        trimmed[section] = {key: value for key, value in run.get(section, {}).items() if key in keys}
    return trimmed


def find_runs(api: Api, schedule: Object, known: list[Object]) -> list[Object]:
    """The schedule's runs. Those that are `known` and unchanged are not read again."""
    namespace = schedule["metadata"]["namespace"]
    known_by_version = {run["metadata"]["resourceVersion"]: run for run in known}
    runs = []
    for listed in api.find(KIND, namespace, f"{SCHEDULE}={name_of(schedule)}", metadata_only=True):
        if not is_run_of(schedule, name_of(listed)):
            continue
        run = known_by_version.get(listed["metadata"]["resourceVersion"]) or api.get(KIND, namespace, name_of(listed))
        if run:
            runs.append(_needed_fields(run))
    return runs
