"""Adds a schedule's finished runs and acceptances to its history, and sums the history up."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from latbench.errors import CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.history import ACCEPT, change_history, history_version
from latbench.kube.status import status_of
from latbench.kube.storage import read_result
from latbench.regression.history import MAX_RUNS, History, RunRecord
from latbench.regression.record import run_record_of, unresolved
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.names import name_of
from latbench_operator.schedule.decide import annotation
from latbench_operator.schedule.monitoring import Sample, schedule_samples

HISTORY_THREAD = ThreadPoolExecutor(1)
"""Does all that needs a whole history. The largest takes 50 MB, which malloc keeps for each thread that used it."""
Keys = list[tuple[datetime, str]]


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class HistorySummary:
    """All that a pass needs of a history. It is small enough to keep, and holds for as long as its source does."""

    source: tuple[object, ...]
    keys: Keys
    """Each run's end and name, oldest first."""
    accepted: set[str]
    last: RunRecord | None
    unresolved: RunRecord | None
    can_accept_last: bool
    samples: list[Sample]


def _unrecorded(runs: list[Object], keys: Keys) -> list[Object]:
    # A kept run can be older than anything that a full history still has.
    oldest = keys[-MAX_RUNS][0] if len(keys) >= MAX_RUNS else None
    latest = {name: at for at, name in keys}

    def is_missing(run: Object) -> bool:
        status, at = status_of(run), latest.get(name_of(run))
        if not status.finished_at or (oldest and status.finished_at < oldest):
            return False
        # An entry has its result's time, not the status's. One from before the start is of an earlier spec.run.
        return not at or (at != status.finished_at and at <= (status.started_at or status.finished_at))

    return list(filter(is_missing, runs))


def _entry(api: Api, run: Object) -> RunRecord:
    status, cause = status_of(run), None
    try:
        if result := read_result(api, run):
            return run_record_of(result)
    except CannotMeasure as error:
        cause = {"reason": error.reason, "summary": str(error)}
    reason = next((condition.reason for condition in status.conditions if condition.type == "Passed"), "NoResult")
    pod_failure = {"name": name_of(run), "finishedAt": status.finished_at, "phase": "Error", "reason": reason}
    return RunRecord.model_validate(pod_failure | (cause or {"summary": status.message or ""}))


def _extended(api: Api, history: History, runs: list[Object], accept: str | None) -> tuple[History, list[Event]]:
    keys = [entry.key for entry in history.runs]
    entries = [entry for run in _unrecorded(runs, keys) if (entry := _entry(api, run)).key not in keys]
    history, notices = history.merged(entries), []
    for entry in entries:
        reason = "Regressed" if entry.regressed else f"Run{entry.phase}"
        notices.append(Event(reason, f"{entry.name}: {entry.summary}", entry.phase in ("Failed", "Error")))
    named = [entry for entry in history.runs if entry.name == accept and entry.can_be_accepted]
    # The annotation stays, and must not also accept what that benchmark measures when it is run again.
    if accept and named and not any(entry.accepted for entry in named):
        history = history.accepting(accept)
        notices.append(Event("Accepted", f"{accept} is the new baseline"))
    return history, notices


def _store(api: Api, schedule: Object, spec: ScheduleSpec, runs: list[Object]) -> tuple[HistorySummary, list[Event]]:
    notices: list[Event] = []

    def change(history: History) -> History:
        history, notices[:] = _extended(api, history, runs, annotation(schedule, ACCEPT))
        return history

    history, version = change_history(api, schedule["metadata"]["namespace"], name_of(schedule), change)
    created = datetime.fromisoformat(schedule["metadata"]["creationTimestamp"])
    entries = history.runs[-1] if history.runs else None, unresolved(history, spec.template)
    last, red = (entry and entry.model_copy(update={"readings": [], "setups": {}, "unjudged": {}}) for entry in entries)
    account = HistorySummary(
        source=_source(schedule, version),
        keys=[entry.key for entry in history.runs],
        accepted={entry.name for entry in history.runs if entry.accepted},
        last=last,
        unresolved=red,
        can_accept_last=any(entry.can_be_accepted for entry in history.runs[-1:]),
        samples=list(schedule_samples(spec, history, created)),
    )
    return account, notices


def _source(schedule: Object, version: str | None) -> tuple[object, ...]:
    return schedule["metadata"]["uid"], schedule["metadata"]["generation"], annotation(schedule, ACCEPT), version


def record(
    api: Api, schedule: Object, spec: ScheduleSpec, runs: list[Object], known: HistorySummary | None
) -> tuple[HistorySummary, list[Event]]:
    """The history is loaded only if `known` is out of date. The notices are of what this call has stored."""
    source = _source(schedule, history_version(api, schedule["metadata"]["namespace"], name_of(schedule)))
    if known and known.source == source and not _unrecorded(runs, known.keys):
        return known, []
    return HISTORY_THREAD.submit(_store, api, schedule, spec, runs).result()
