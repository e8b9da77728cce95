"""Decides what a schedule does next, from the schedule, its runs and the time. A slot is a scheduled time."""

from datetime import datetime, timedelta
from typing import NamedTuple

from latbench.kube.api import Object
from latbench.kube.history import RUN_NOW, name_for_request, run_request
from latbench.kube.status import status_of
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.names import annotation, created_at, name_of
from latbench_operator.schedule.runs import is_active, name_for_slot, new_run, slot_of
from latbench_operator.schedule.status import ScheduleStatus


class ScheduleDecision(NamedTuple):
    start: Object | None
    """The run to create. Its name follows from its slot, so it cannot be made twice."""
    missed: datetime | None
    """The first of any slots that are past their starting deadline."""
    waiting: bool
    """Whether a run is due, and waits for the one in progress."""
    last_schedule_time: datetime | None
    last_run_now: str | None
    next_slot: datetime | None


def _due_and_next_slot(spec: ScheduleSpec, after: datetime, now: datetime) -> tuple[datetime | None, datetime | None]:
    """Of several slots that have passed only the latest is due, so that downtime causes no burst of runs."""
    due = None
    for slot in spec.slots(after):
        if slot > now:
            return due, slot
        due = slot
    return due, None


def decide(
    schedule: Object, spec: ScheduleSpec, status: ScheduleStatus, runs: list[Object], recorded: set[str], now: datetime
) -> ScheduleDecision:
    """`recorded` names the runs in the history. With `runs` they show what was started, even if the status does not."""
    started = recorded | {name_of(run) for run in runs}
    handled_until = status.last_schedule_time or created_at(schedule)
    started_slots = [slot_of(schedule, name) for name in started]
    newer_slots = [slot for slot in started_slots if slot and handled_until < slot <= now]
    last_schedule_time = max(newer_slots, default=status.last_schedule_time)
    handled_until = last_schedule_time or handled_until

    missed = due = next_slot = None
    if not spec.suspend:
        too_late_until = now - timedelta(seconds=spec.starting_deadline_seconds)
        due, next_slot = _due_and_next_slot(spec, max(handled_until, too_late_until), now)
        first_unhandled = next(spec.slots(handled_until), now)
        if first_unhandled <= too_late_until:
            missed = first_unhandled
            last_schedule_time = too_late_until.replace(microsecond=0)

    wanted = [name_for_slot(schedule, due)] if due else []
    request = annotation(schedule, RUN_NOW)
    if request and run_request(schedule) != status.last_run_now:
        wanted.append(name_for_request(schedule, request))
    pending = [name for name in wanted if name not in started]
    start = None
    if pending and not any(map(is_active, runs)):
        start = new_run(schedule, pending.pop(0))

    if due and name_for_slot(schedule, due) not in pending:
        last_schedule_time = due
    last_run_now = status.last_run_now
    if request and name_for_request(schedule, request) not in pending:
        last_run_now = run_request(schedule)
    return ScheduleDecision(start, missed, bool(pending), last_schedule_time, last_run_now, next_slot)


def runs_to_prune(spec: ScheduleSpec, runs: list[Object]) -> list[Object]:
    """The finished runs beyond the history limits."""
    finished = [run for run in runs if not is_active(run)]
    finished.sort(key=lambda run: status_of(run).finished_at or datetime.min, reverse=True)
    passed = [run for run in finished if status_of(run).phase == "Passed"]
    others = [run for run in finished if status_of(run).phase != "Passed"]
    return passed[spec.successful_runs_history_limit :] + others[spec.failed_runs_history_limit :]
