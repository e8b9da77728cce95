"""A schedule's status, from what its history holds and what the pass has decided."""

from datetime import datetime

from latbench.kube.api import Object
from latbench.kube.history import ACCEPT
from latbench.reasons import ScheduleReason, VerdictReason
from latbench.regression.gate import GATE_REASONS
from latbench.regression.history import RunRecord
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.events import conditions
from latbench_operator.names import annotation, name_of
from latbench_operator.schedule.decide import ScheduleDecision
from latbench_operator.schedule.recording import HistorySummary
from latbench_operator.schedule.status import LastRun, ScheduleStatus


def _with_accept_command(schedule: Object, run: RunRecord) -> str:
    where = f"{name_of(schedule)} -n {schedule['metadata']['namespace']}"
    return f"{run.summary[:600]}. To accept it: kubectl annotate lbs {where} --overwrite {ACCEPT}={run.name}"


def _status_from_history(schedule: Object, summary: HistorySummary, now: datetime) -> ScheduleStatus:
    status = ScheduleStatus(history_runs=len(summary.keys), message="No run has finished yet")
    passed = None
    reason: str = ScheduleReason.NO_RUNS
    if last := summary.last:
        status.last_run = LastRun(name=last.name, finished_at=last.finished_at, phase=last.phase, reason=last.reason)
        passed, reason, status.message = last.phase == "Passed", last.reason, last.summary
        if last.accepted and last.reason in GATE_REASONS:
            passed, reason, status.message = True, ScheduleReason.ACCEPTED, f"Accepted as the baseline: {last.summary}"
            status.last_run.phase, status.last_run.reason = "Passed", reason
    status.conditions = conditions(schedule, {"Passed": passed}, reason, status.message or "", now)
    reason, message = VerdictReason.NO_REGRESSION, "No regression is open"
    if regression := summary.unresolved:
        reason, message = VerdictReason.REGRESSED, regression.summary
        status.message = _with_accept_command(schedule, regression)
    elif last and summary.can_accept_last and not passed and last.reason in GATE_REASONS:
        status.message = _with_accept_command(schedule, last)
    status.conditions += conditions(schedule, {"Regressed": regression is not None}, reason, message, now)
    return status


def ready_status(
    schedule: Object,
    spec: ScheduleSpec,
    summary: HistorySummary,
    decision: ScheduleDecision,
    active: str | None,
    now: datetime,
) -> ScheduleStatus:
    status = _status_from_history(schedule, summary, now)
    status.active, status.last_run_now = active, decision.last_run_now
    status.last_schedule_time, status.next_schedule_time = decision.last_schedule_time, decision.next_slot
    if decision.waiting:
        reason, message = ScheduleReason.WAITING, f"A run is due, and waits for {active} to finish"
    elif spec.suspend:
        reason, message = ScheduleReason.SUSPENDED, "No scheduled run starts"
    else:
        reason, message = ScheduleReason.SCHEDULED, "Runs start on time"
    if (name := annotation(schedule, ACCEPT)) and name not in summary.accepted:
        message += f". {ACCEPT} names {name[:63]}, which is no valid run in the history"
    status.conditions += conditions(schedule, {"Ready": True, "Stalled": False}, reason, message, now)
    return status


def stalled_status(schedule: Object, old: ScheduleStatus, reason: str, message: str, now: datetime) -> ScheduleStatus:
    """What was known stays, so that an open regression does not vanish."""
    kept = [condition for condition in old.conditions if condition.type not in ("Ready", "Stalled")]
    made = conditions(schedule, {"Ready": False, "Stalled": True}, reason, message, now)
    return old.model_copy(update={"next_schedule_time": None, "message": message, "conditions": kept + made})
