"""Keeps a run's record in a ConfigMap of its schedule until the history has it, as the run may be deleted first."""

from contextlib import suppress

from latbench.errors import CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.storage import pack_run_record, unpack_run_record
from latbench.regression.history import RunRecord
from latbench.spec.benchmark import GROUP
from latbench_operator.names import RUN, label, name_of, reference, run_id
from latbench_operator.schedule.runs import is_active

_RECORD_FOR = f"{GROUP}/record-for"


def keep_record(api: Api, schedule: Object, run: Object, record: RunRecord) -> None:
    namespace, name = run["metadata"]["namespace"], f"latbench-record-{name_of(run)}-{run_id(run)}"
    metadata = {
        "name": name,
        "namespace": namespace,
        "labels": {_RECORD_FOR: name_of(schedule), RUN: run_id(run)},
        "ownerReferences": [reference(schedule)],
    }
    content = pack_run_record(record)
    if not api.create({"kind": "ConfigMap", "metadata": metadata, **content}):
        api.patch("ConfigMap", namespace, name, content)


def find_kept(api: Api, schedule: Object, runs: list[Object]) -> list[Object]:
    """The ConfigMaps of the runs that have finished or are gone."""
    active = {run_id(run) for run in runs if is_active(run)}
    found = api.find("ConfigMap", schedule["metadata"]["namespace"], f"{_RECORD_FOR}={name_of(schedule)}")
    return [config_map for config_map in found if label(config_map, RUN) not in active]


def records_in(kept: list[Object]) -> list[RunRecord]:
    records = []
    for config_map in kept:
        with suppress(CannotMeasure):  # Its run is then recorded as if it had none.
            records.append(unpack_run_record(config_map))
    return records
