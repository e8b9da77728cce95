"""A decision's effect on the target's status, and on the next pass."""

from datetime import datetime

from latbench.driver import Progress, Repeat
from latbench.kube.api import Object
from latbench.kube.status import RepeatStatus, TargetStatus, TrialStatus
from latbench.result.spend import Spend
from latbench.verdict.budget import time_left_s
from latbench_operator import heartbeat, spending
from latbench_operator.observation import Observation
from latbench_operator.state_machine.decision import (
    Decision,
)
from latbench_operator.state_machine.phases import deadline_of, is_unchanged

_MAX_POLL_INTERVAL_S = 15
_RESYNC_INTERVAL_S = 10 * 60


def first_status(target: str, now: datetime, trial: TrialStatus | None = None) -> TargetStatus:
    return TargetStatus(name=target, phase="Queued", since=now, trial=trial)


def next_trial_status(ended: TargetStatus, trial: TrialStatus) -> TargetStatus:
    """Takes the place of Done. The last trial's error, if it had one, is in the tuner's log."""
    return TargetStatus(name=ended.name, phase="Preparing", since=ended.since, spend=ended.spend, trial=trial)


def repeat_status(ended: TargetStatus, repeat: Repeat, now: datetime) -> TargetStatus:
    """Sends a target that is Done through its phases again, with new pods. What it has used goes on counting."""
    spend, before = ended.spend, ended.repeat
    held_s = spend.held_s if spend else 0
    costs = [before and before.request_cost, ended.progress and ended.progress.request_cost]
    status = RepeatStatus(**dict(repeat), held_seconds=held_s, request_cost=sum(filter(None, costs)))
    return TargetStatus(name=ended.name, phase="Preparing", since=now, spend=spend, trial=ended.trial, repeat=status)


def final_status(figures: Object) -> TargetStatus:
    """The status of a target whose benchmark has finished. `figures` are from its result, with its name."""
    return TargetStatus(phase="Done", **figures)


def _progress_after(observation: Observation, decision: Decision) -> Progress | None:
    # The next pass must not take the pods as observed at this report's time if this pass could not record them.
    latest = (None if observation.error else observation.channel.progress) or observation.status.progress
    if not latest:
        return None
    # The last report of a coordinator that was lost still has live figures.
    return latest.as_of(observation.now.timestamp()) if decision.phase == "Running" else latest.without_live()


def _spend_after(observation: Observation, decision: Decision) -> Spend | None:
    before, spend = observation.status.spend, spending.spend(observation)
    if spend.since is None or (spend.gpu_hours is None and spend.cost is None):
        return None
    # Each change of the status starts a pass, so the figures change only when something else does.
    has_reported = _progress_after(observation, decision) != observation.status.progress
    return spend if not before or has_reported or decision.phase != observation.status.phase else before


def status_after(observation: Observation, decision: Decision) -> TargetStatus:
    before, wait = observation.status, decision.wait
    return TargetStatus(
        name=before.name,
        phase=decision.phase,
        reason=wait.reason if wait else None,
        message=wait.failure().fault().message if wait else None,
        since=before.since if is_unchanged(before, decision) else observation.now,
        deadline=deadline_of(observation, decision),
        progress=_progress_after(observation, decision),
        spend=_spend_after(observation, decision),
        error=before.error or decision.fault,
        trial=before.trial,
        repeat=before.repeat,
    )


def requeue_after_s(observation: Observation, decision: Decision) -> float:
    """When the next pass is due. A change to the operator's own pods or locks starts one sooner."""
    wait = decision.wait
    if decision.phase != observation.status.phase:
        return 0
    if decision.phase in ("Running", "Collecting") or not wait:
        return 1
    waited_s = observation.age_s if wait.reason == observation.status.reason else 0
    interval_s = min(waited_s / 4, _MAX_POLL_INTERVAL_S) if wait.polled else _RESYNC_INTERVAL_S
    if heartbeat.is_needed(observation):
        budget_s = time_left_s(spending.allowance(observation), spending.spend(observation))
        interval_s = min(interval_s, heartbeat.INTERVAL_S, budget_s)
    return max(min(interval_s, wait.timeout_s - waited_s), 1)
