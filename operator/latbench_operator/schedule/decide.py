"""What a schedule does next. Pure: it all follows from the schedule, its runs and the time."""

from datetime import datetime, timedelta
from typing import NamedTuple

from latbench.kube.api import Object
from latbench.kube.history import RUN_NOW, run_request
from latbench.kube.status import status_of
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.names import name_of
from latbench_operator.schedule.runs import is_active, name_for_request, name_for_slot, new_run, slot_of
from latbench_operator.schedule.status import ScheduleStatus


class Decision(NamedTuple):
    start: Object | None
    """The run to create. Its name follows from its slot, so it cannot be made twice."""
    missed: datetime | None
    """The first of any slots that are past their starting deadline."""
    waiting: bool
    """Whether a run is due, and waits for the one in progress."""
    last_schedule_time: datetime | None
    last_run_now: str | None
    next_slot: datetime | None


def annotation(schedule: Object, key: str) -> str | None:
    return schedule["metadata"].get("annotations", {}).get(key) or None


def decide(
    schedule: Object, spec: ScheduleSpec, status: ScheduleStatus, runs: list[Object], recorded: set[str], now: datetime
) -> Decision:
    """`recorded` names the runs in the history. They and `runs` tell what was started when the status could not."""
    names, token = recorded | {name_of(run) for run in runs}, status.last_run_now
    after = status.last_schedule_time or datetime.fromisoformat(schedule["metadata"]["creationTimestamp"])
    slots_run = [slot for name in names if (slot := slot_of(schedule, name)) and after < slot <= now]
    last = max(slots_run, default=status.last_schedule_time)
    after = last or after
    missed = due = next_slot = None
    if not spec.suspend:
        deadline = now - timedelta(seconds=spec.starting_deadline_seconds)
        # Of several slots within the deadline only the latest runs, so that downtime causes no burst.
        for slot in spec.slots(max(after, deadline)):
            if slot > now:
                next_slot = slot
                break
            due = slot
        if (first := next(spec.slots(after), now)) <= deadline:
            missed, last = first, deadline.replace(microsecond=0)
    wanted = [name_for_slot(schedule, due)] if due else []
    asked = annotation(schedule, RUN_NOW)
    if asked and run_request(schedule) != token:
        wanted.append(name_for_request(schedule, asked))
    pending = [name for name in wanted if name not in names]
    start = None if not pending or any(map(is_active, runs)) else new_run(schedule, pending.pop(0))
    if due and name_for_slot(schedule, due) not in pending:
        last = due
    if asked and name_for_request(schedule, asked) not in pending:
        token = run_request(schedule)
    return Decision(start, missed, bool(pending), last, token, next_slot)


def runs_to_prune(spec: ScheduleSpec, runs: list[Object]) -> list[Object]:
    """The finished runs beyond the history limits."""
    ended = [(status.finished_at, status.phase, run) for run in runs if (status := status_of(run)).finished_at]
    ended.sort(key=lambda each: each[0], reverse=True)
    passed = [run for _, phase, run in ended if phase == "Passed"]
    others = [run for _, phase, run in ended if phase != "Passed"]
    return passed[spec.successful_runs_history_limit :] + others[spec.failed_runs_history_limit :]
