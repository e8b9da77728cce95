"""What a schedule does next. Pure: it all follows from the schedule, its runs and the time."""

from datetime import datetime, timedelta
from typing import NamedTuple

from latbench.cluster.api import Object
from latbench.cluster.status import status_of
from latbench.spec.benchmark import GROUP, KIND
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.children import digest, name_of, reference
from latbench_operator.schedules.status import ScheduleStatus

SCHEDULE = f"{GROUP}/schedule"
RUN_NOW = f"{GROUP}/run-now"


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


def is_active(run: Object) -> bool:
    return status_of(run).finished_at is None


def _run(schedule: Object, suffix: str) -> Object:
    name = name_of(schedule)
    metadata = {
        "name": f"{name}-{suffix}",
        "namespace": schedule["metadata"]["namespace"],
        "labels": {SCHEDULE: name},
        "ownerReferences": [{**reference(schedule), "controller": True}],
    }
    return {
        "kind": KIND,
        "metadata": metadata,
        "spec": {**schedule["spec"]["template"], "baseline": {"schedule": name}},
    }


def decide(schedule: Object, spec: ScheduleSpec, status: ScheduleStatus, runs: list[Object], now: datetime) -> Decision:
    last, token = status.last_schedule_time, status.last_run_now
    after = last or datetime.fromisoformat(schedule["metadata"]["creationTimestamp"])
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
    names = {name_of(run) for run in runs}
    busy, start, waiting = any(map(is_active, runs)), None, False

    def begin(suffix: str) -> bool:
        """Whether the run exists by the end of this step."""
        nonlocal start, waiting
        run = _run(schedule, suffix)
        if name_of(run) not in names:
            if busy or start:
                waiting = True
                return False
            start = run
        return True

    if due and begin(f"{due:%Y%m%d-%H%M}"):
        last = due
    asked = annotation(schedule, RUN_NOW)
    if asked and asked[:100] != token and begin(f"now-{digest(schedule['metadata']['uid'], asked)}"):
        token = asked[:100]
    return Decision(start, missed, waiting, last, token, next_slot)


def surplus(spec: ScheduleSpec, runs: list[Object]) -> list[Object]:
    """The finished runs beyond the history limits."""
    ended = [(status.finished_at, status.phase, run) for run in runs if (status := status_of(run)).finished_at]
    ended.sort(key=lambda each: each[0], reverse=True)
    passed = [run for _, phase, run in ended if phase == "Passed"]
    others = [run for _, phase, run in ended if phase != "Passed"]
    return passed[spec.successful_runs_history_limit :] + others[spec.failed_runs_history_limit :]
