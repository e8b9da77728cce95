"""One pass over one schedule: record its finished runs, start one if due, and write the status once."""

import math
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from latbench.cluster.api import Api, ApiError, Object
from latbench.cluster.status import status_of
from latbench.cluster.storage import read_result
from latbench.errors import BadInput, CannotMeasure
from latbench.manifest import parse_schedule
from latbench.regression.history import MOST_RUNS, Entry, History
from latbench.regression.record import entry_of, unresolved
from latbench.regression.store import ACCEPT, change_history
from latbench.spec.benchmark import KIND
from latbench.spec.schedule import SCHEDULE_KIND, ScheduleSpec
from latbench_operator.children import name_of
from latbench_operator.conditions import announce, conditions
from latbench_operator.monitoring import Metrics, schedule_samples
from latbench_operator.schedules.decide import SCHEDULE, annotation, decide, is_active, surplus
from latbench_operator.schedules.status import LastRun, ScheduleStatus

_RETRY_S = 30


class Notice(NamedTuple):
    reason: str
    message: str
    warning: bool = False


def _entry(api: Api, run: Object) -> Entry:
    status, cause = status_of(run), None
    try:
        if result := read_result(api, run):
            # The status's time tells later passes that the run is recorded.
            return entry_of(result).model_copy(update={"finished_at": status.finished_at})
    except CannotMeasure as error:
        cause = {"reason": error.reason, "summary": str(error)}
    reason = next((condition.reason for condition in status.conditions if condition.type == "Passed"), "NoResult")
    ending = {"name": name_of(run), "finishedAt": status.finished_at, "phase": "Error", "reason": reason}
    return Entry.model_validate(ending | (cause or {"summary": status.message or ""}))


def _record(api: Api, schedule: Object, runs: list[Object], notices: list[Notice]) -> History:
    def change(history: History) -> History:
        notices.clear()
        known = {(entry.name, entry.finished_at) for entry in history.runs}
        # A kept run can be older than anything that a full history still has.
        oldest = history.runs[-MOST_RUNS].finished_at if len(history.runs) >= MOST_RUNS else None
        entries = [
            _entry(api, run)
            for run in runs
            if (at := status_of(run).finished_at) and (name_of(run), at) not in known and not (oldest and at < oldest)
        ]
        history = history.merged(entries)
        for entry in entries:
            reason = "Regressed" if entry.regressed else f"Run{entry.phase}"
            notices.append(Notice(reason, f"{entry.name}: {entry.summary}", entry.phase in ("Failed", "Error")))
        name = annotation(schedule, ACCEPT)
        if any(entry.name == name and entry.readings for entry in history.runs):
            before, history = history, history.accepting(str(name))
            if history != before:
                notices.append(Notice("Accepted", f"{name} is the new baseline"))
        return history

    return change_history(api, schedule["metadata"]["namespace"], name_of(schedule), change)


def _findings(schedule: Object, spec: ScheduleSpec, history: History, now: datetime) -> ScheduleStatus:
    """The part of the status that follows from the history."""
    status = ScheduleStatus(history_runs=len(history.runs), message="No run has finished yet")
    passed, reason = None, "NoRuns"
    for last in history.runs[-1:]:
        status.last_run = LastRun(name=last.name, finished_at=last.finished_at, phase=last.phase, reason=last.reason)
        passed, reason, status.message = last.phase == "Passed", last.reason, last.summary
        if last.accepted and last.reason == "Regressed":
            passed, reason, status.message = True, "Accepted", f"Accepted as the baseline: {last.summary}"
            status.last_run.phase, status.last_run.reason = "Passed", reason
    status.conditions = conditions(schedule, {"Passed": passed}, reason, status.message or "", now)
    reason, message = "NoRegression", "No regression is open"
    if red := unresolved(history, spec.template):
        where = f"{name_of(schedule)} -n {schedule['metadata']['namespace']}"
        reason, message = "Regressed", red.summary
        status.message = (
            f"{red.summary[:600]}. To accept it: kubectl annotate lbs {where} --overwrite {ACCEPT}={red.name}"
        )
    status.conditions += conditions(schedule, {"Regressed": red is not None}, reason, message, now)
    return status


def _advance(
    api: Api, metrics: Metrics, schedule: Object, old: ScheduleStatus, notices: list[Notice], now: datetime
) -> tuple[ScheduleStatus, datetime | None]:
    metadata, spec = schedule["metadata"], parse_schedule(schedule["spec"])
    labelled = api.find(KIND, metadata["namespace"], f"{SCHEDULE}={name_of(schedule)}")
    # Someone's copy of a run has the label too, and must be neither recorded nor pruned.
    runs = [run for run in labelled if run["metadata"].get("ownerReferences")]
    # Recording comes first: the next run is judged by this history, and pruning removes the results.
    history = _record(api, schedule, runs, notices)
    created = datetime.fromisoformat(metadata["creationTimestamp"])
    metrics.schedules[metadata["namespace"], name_of(schedule)] = list(schedule_samples(spec, history, created))
    step = decide(schedule, spec, old, runs, now)
    if step.start and api.create(step.start):
        notices.append(Notice("RunStarted", name_of(step.start)))
    if step.missed:
        cause = "the operator was away, the schedule was suspended or edited, or an earlier run was still going"
        notices.append(Notice("SlotMissed", f"no run started for {step.missed:%Y-%m-%d %H:%M} UTC: {cause}", True))
    for run in surplus(spec, runs):
        api.delete(run)
    status = _findings(schedule, spec, history, now)
    status.active = next((name_of(run) for run in (*filter(is_active, runs), step.start) if run), None)
    status.last_schedule_time, status.last_run_now = step.last_schedule_time, step.last_run_now
    status.next_schedule_time = step.next_slot
    reason, message = ("Suspended", "No scheduled run starts") if spec.suspend else ("Scheduled", "Runs start on time")
    if step.waiting:
        reason, message = "Waiting", f"A run is due, and waits for {status.active} to finish"
    if (name := annotation(schedule, ACCEPT)) and not any(run.accepted for run in history.runs if run.name == name):
        message += f". {ACCEPT} names {name[:63]}, which is no valid run in the history"
    status.conditions += conditions(schedule, {"Ready": True, "Stalled": False}, reason, message, now)
    return status, step.next_slot


def reconcile_schedule(api: Api, metrics: Metrics, namespace: str, name: str) -> float:
    """Returns the seconds until the next pass is due if nothing changes; infinity for never."""
    now = datetime.now(UTC).replace(microsecond=0)
    schedule = api.get(SCHEDULE_KIND, namespace, name)
    if not schedule or "deletionTimestamp" in schedule["metadata"]:
        metrics.schedules.pop((namespace, name), None)
        return math.inf
    old, notices = ScheduleStatus.model_validate(schedule.get("status", {})), list[Notice]()
    try:
        status, due = _advance(api, metrics, schedule, old, notices, now)
    except (BadInput, ApiError) as error:
        if isinstance(error, ApiError) and error.status not in (400, 403, 422):
            raise
        reason = "InvalidInput" if isinstance(error, BadInput) else "Refused"
        status, due = old.model_copy(update={"next_schedule_time": None}), now + timedelta(seconds=_RETRY_S)
        status.message = str(error)[:900]
        status.conditions = [each for each in old.conditions if each.type not in ("Ready", "Stalled")]
        status.conditions += conditions(schedule, {"Ready": False, "Stalled": True}, reason, status.message, now)
        kept = [each for each in metrics.schedules.get((namespace, name), []) if each[0] != "schedule_stalled"]
        metrics.schedules[namespace, name] = [*kept, ("schedule_stalled", {}, 1)]
        notices += [Notice(reason, status.message, True)] * (status.conditions != old.conditions)
    status.observed_generation = schedule["metadata"]["generation"]
    try:
        if status.stored() != schedule.get("status"):
            api.replace(schedule | {"status": status.stored()}, "status")
    finally:
        for notice in notices:
            announce(api, schedule, notice.reason, notice.message, now, notice.warning)
    return (due - datetime.now(UTC)).total_seconds() if due else math.inf
