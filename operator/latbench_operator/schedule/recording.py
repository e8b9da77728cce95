"""Adds a schedule's finished runs and acceptances to its history, and summarizes the history."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from latbench.errors import CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.history import ACCEPT, HISTORY_THREAD, change_history, history_version
from latbench.kube.status import BenchmarkStatus, status_of
from latbench.kube.storage import read_stored_result
from latbench.reasons import FaultReason, ScheduleReason, VerdictReason
from latbench.regression.history import MAX_RUNS, History, RunRecord
from latbench.regression.record import run_record_of, unresolved
from latbench.result.run import Result
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.metrics import Gauge
from latbench_operator.names import annotation, created_at, name_of
from latbench_operator.schedule.kept_records import find_kept, records_in
from latbench_operator.schedule.monitoring import schedule_gauges

RunKeys = list[tuple[datetime, str]]
_EVENT_REASONS = {
    "Passed": ScheduleReason.RUN_PASSED,
    "Failed": ScheduleReason.RUN_FAILED,
    "Error": ScheduleReason.RUN_ERROR,
    "Cancelled": ScheduleReason.RUN_CANCELLED,
}


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class HistorySummary:
    """All that a pass needs of a history. It is small enough to keep in memory."""

    source: tuple[object, ...]
    """The versions of the schedule and the history that it was made from."""
    keys: RunKeys
    """Each run's end and name, oldest first."""
    accepted: set[str]
    last: RunRecord | None
    unresolved: RunRecord | None
    can_accept_last: bool
    gauges: list[Gauge]


class _Found(NamedTuple):
    """What a pass has found of a schedule's runs."""

    runs: list[Object]
    kept: list[RunRecord]
    deleted: str | None
    """The run that was in progress, if it is gone."""


def _keys(history: History) -> RunKeys:
    return [record.key for record in history.runs]


def _unrecorded(runs: list[Object], keys: RunKeys) -> list[Object]:
    # A kept run can be older than anything that a full history still has.
    oldest = keys[-MAX_RUNS][0] if len(keys) >= MAX_RUNS else None
    latest = {name: recorded_at for recorded_at, name in keys}

    def is_missing(run: Object) -> bool:
        status, recorded_at = status_of(run), latest.get(name_of(run))
        if not status.finished_at or (oldest and status.finished_at < oldest):
            return False
        # A record has its result's time, not the status's. One from before the start is of an earlier spec.run.
        return not recorded_at or (
            recorded_at != status.finished_at and recorded_at <= (status.started_at or status.finished_at)
        )

    return list(filter(is_missing, runs))


def _error_record(run: Object, status: BenchmarkStatus, reason: str, summary: str) -> RunRecord:
    return RunRecord.model_validate(
        {"name": name_of(run), "finishedAt": status.finished_at, "phase": "Error", "reason": reason, "summary": summary}
    )


def record_of_run(run: Object, status: BenchmarkStatus, result: Result | None) -> RunRecord:
    if result:
        return run_record_of(result)
    reasons = {condition.type: condition.reason for condition in status.conditions}
    return _error_record(run, status, reasons.get("Passed", FaultReason.NO_RESULT), status.message or "")


def _read_record(api: Api, run: Object) -> RunRecord:
    """A run whose result cannot be read is recorded as an error."""
    try:
        return record_of_run(run, status_of(run), read_stored_result(api, run))
    except CannotMeasure as error:
        return _error_record(run, status_of(run), error.reason, str(error))


def _deleted_record(name: str) -> RunRecord:
    return RunRecord(
        name=name,
        finished_at=datetime.now(UTC).replace(microsecond=0),
        phase="Cancelled",
        reason=FaultReason.DELETED,
        summary="the run was deleted before it had a result",
    )


def _missing_records(api: Api, history: History, found: _Found) -> list[RunRecord]:
    records = list(found.kept)
    records += [_read_record(api, run) for run in _unrecorded(found.runs, _keys(history.merged(records)))]
    if found.deleted and all(record.name != found.deleted for record in (*history.runs, *records)):
        records.append(_deleted_record(found.deleted))
    keys = _keys(history)
    return [record for record in records if record.key not in keys]


def _extend_history(api: Api, history: History, found: _Found, accept: str) -> tuple[History, list[Event]]:
    """Adds the runs that the history lacks, and accepts the one named `accept`."""
    records = _missing_records(api, history, found)
    history = history.merged(records)
    events = []
    for record in records:
        reason = VerdictReason.REGRESSED if record.regressed else _EVENT_REASONS[record.phase]
        events.append(Event(reason, f"{record.name}: {record.summary}", warning=record.phase in ("Failed", "Error")))
    named = [record for record in history.runs if record.name == accept and record.can_be_accepted]
    # The annotation stays, and must not also accept what that benchmark measures when it is run again.
    if accept and named and not any(record.accepted for record in named):
        history = history.accepting(accept)
        events.append(Event(ScheduleReason.ACCEPTED, f"{accept} is the new baseline"))
    return history, events


def _without_figures(record: RunRecord | None) -> RunRecord | None:
    return record.model_copy(update={"stages": [], "setups": {}, "unjudged": {}}) if record else None


def _store(api: Api, schedule: Object, spec: ScheduleSpec, found: _Found) -> tuple[HistorySummary, list[Event]]:
    events: list[Event] = []

    def change(history: History) -> History:
        nonlocal events  # A conflict makes this run again, and only the last try is stored.
        history, events = _extend_history(api, history, found, annotation(schedule, ACCEPT))
        return history

    history, version = change_history(api, schedule["metadata"]["namespace"], name_of(schedule), change)
    last = history.runs[-1] if history.runs else None
    summary = HistorySummary(
        source=_source(schedule, version),
        keys=_keys(history),
        accepted={record.name for record in history.runs if record.accepted},
        last=_without_figures(last),
        unresolved=_without_figures(unresolved(history, spec.template)),
        can_accept_last=bool(last and last.can_be_accepted),
        gauges=list(schedule_gauges(spec, history, created_at(schedule))),
    )
    return summary, events


def _source(schedule: Object, version: str | None) -> tuple[object, ...]:
    return schedule["metadata"]["uid"], schedule["metadata"]["generation"], annotation(schedule, ACCEPT), version


def record_runs(
    api: Api, schedule: Object, spec: ScheduleSpec, runs: list[Object], active: str | None, known: HistorySummary | None
) -> tuple[HistorySummary, list[Event]]:
    """The history is loaded only if `known` is out of date. The Events are for what this call has stored.

    `active` is the run that the schedule's status names as in progress.
    """
    source = _source(schedule, history_version(api, schedule["metadata"]["namespace"], name_of(schedule)))
    kept, deleted = find_kept(api, schedule, runs), None if active in [name_of(run) for run in runs] else active
    if known and known.source == source and not (kept or deleted or _unrecorded(runs, known.keys)):
        return known, []
    stored = HISTORY_THREAD.submit(_store, api, schedule, spec, _Found(runs, records_in(kept), deleted)).result()
    for config_map in kept:
        api.delete(config_map)
    return stored
