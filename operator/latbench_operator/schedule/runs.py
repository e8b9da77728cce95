"""A schedule's runs: their names, which say what each was started for, and how they are found."""

import re
from datetime import UTC, datetime

from latbench.kube.api import Api, Object
from latbench.kube.status import status_of
from latbench.spec.benchmark import GROUP, KIND
from latbench_operator.benchmark.cancel import RELEASE
from latbench_operator.names import digest, name_of, reference

SCHEDULE = f"{GROUP}/schedule"
_SLOT = "%Y%m%d-%H%M"
_NEEDED = {
    "metadata": ("name", "namespace", "uid", "resourceVersion", "ownerReferences"),
    "spec": ("run",),
    "status": ("run", "phase", "message", "conditions", "startedAt", "finishedAt", "resultConfigMaps"),
}


def name_for_slot(schedule: Object, slot: datetime) -> str:
    return f"{name_of(schedule)}-{slot.strftime(_SLOT)}"


def name_for_request(schedule: Object, token: str) -> str:
    return f"{name_of(schedule)}-now-{digest(schedule['metadata']['uid'], token)}"


def slot_of(schedule: Object, name: str) -> datetime | None:
    try:
        slot = datetime.strptime(name.removeprefix(f"{name_of(schedule)}-"), _SLOT).replace(tzinfo=UTC)
    except ValueError:
        return None
    return slot if name == name_for_slot(schedule, slot) else None


def _is_own(schedule: Object, name: str) -> bool:
    """By name: someone's copy of a run has its label and owner too, and an earlier schedule's run may have no owner."""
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
    if release := schedule["metadata"].get("annotations", {}).get(RELEASE):
        metadata["annotations"] = {RELEASE: release}
    else:
        metadata["ownerReferences"] = [{**reference(schedule), "controller": True}]
    spec = {**schedule["spec"]["template"], "baseline": {"schedule": name_of(schedule)}}
    return {"kind": KIND, "metadata": metadata, "spec": spec}


def find_runs(api: Api, schedule: Object, known: list[Object]) -> list[Object]:
    """Without their figures, of which 800 runs hold 50 MB. Those that are `known` and unchanged are not read again."""
    namespace, by_version = (
        schedule["metadata"]["namespace"],
        {run["metadata"]["resourceVersion"]: run for run in known},
    )

    def read(listed: Object) -> Object | None:
        if not (
            run := by_version.get(listed["metadata"]["resourceVersion"]) or api.get(KIND, namespace, name_of(listed))
        ):
            return None
        parts = {
            part: {key: run[part][key] for key in keys if key in run.get(part, {})} for part, keys in _NEEDED.items()
        }
        return {"kind": KIND, **parts}

    labelled = api.find(KIND, namespace, f"{SCHEDULE}={name_of(schedule)}", metadata_only=True)
    return [run for listed in labelled if _is_own(schedule, name_of(listed)) and (run := read(listed))]
