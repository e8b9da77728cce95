"""The table of phases, and what holds in all of them: cancels, errors, timeouts, deadlines and the budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from latbench.kube.status import TargetPhase, TargetStatus
from latbench.plan import sizing
from latbench.verdict.budget import why_exhausted
from latbench_operator import heartbeat, locks, spending
from latbench_operator.names import Component, owning_target
from latbench_operator.observation import Observation
from latbench_operator.pods.state import is_placed
from latbench_operator.state_machine.collecting import collecting_step, done_step
from latbench_operator.state_machine.decision import (
    Decision,
    fail,
    targets_in,
    wait_or_fail,
)
from latbench_operator.state_machine.preparing import preparing_step
from latbench_operator.state_machine.running import running_step
from latbench_operator.state_machine.starting import starting_step
from latbench_operator.waits import POD_START_S, Failure, Reason, Wait

_DEADLINE_SLACK_S = 15 * 60


def _max_preparing_s(observation: Observation) -> float:
    if managed := observation.target.managed:
        return managed.scheduling_timeout.seconds + 2 * managed.startup_timeout.seconds
    return Reason.TARGET_NOT_READY.timeout_s


def _max_starting_s(observation: Observation) -> float:
    """The coordinator starts first, and then the workers."""
    return 2 * (observation.settings.scheduling_timeout.seconds + POD_START_S)


@dataclass(frozen=True)
class PhaseRules:
    step: Callable[[Observation], Decision]
    max_duration_s: Callable[[Observation], float]
    """The phase's waits added up. It sets the deadline, without which waits that alternate would never time out."""
    children_kept: set[Component] | None = None
    """The components that the target keeps in this phase, or None for all. The rest are deleted."""


PHASES: dict[TargetPhase, PhaseRules] = {
    "Queued": PhaseRules(preparing_step, lambda _: Reason.QUEUED.timeout_s),
    "Preparing": PhaseRules(preparing_step, _max_preparing_s),
    "Starting": PhaseRules(starting_step, _max_starting_s),
    "Running": PhaseRules(running_step, lambda observation: sizing.longest_s(observation.spec)),
    "Collecting": PhaseRules(
        collecting_step,
        lambda _: 0,
        children_kept={"ticket", "server", "heartbeat", "link", "measurements", "tuning", "keeper"},
    ),
    "Done": PhaseRules(done_step, lambda _: 0, children_kept={"measurements", "tuning", "archiver"}),
}


def keeps_child(phase: TargetPhase, component: str) -> bool:
    kept = PHASES[phase].children_kept
    return kept is None or component in kept


# What holds in every phase


def next_step(observation: Observation) -> Decision:
    """What the target's phase calls for, unless a cancel, an error, a timeout or the deadline overrules it."""
    decision = _phase_step(observation)
    if decision.wait:
        decision = replace(decision, wait=_taking_turns(observation, decision.phase, decision.wait))
    decision = _apply_timeout(observation, decision)
    decision = _apply_deadline(observation, decision)
    decision = _apply_budget(observation, decision)
    create, patch = heartbeat.heartbeat_changes(observation)
    decision = replace(decision, create=decision.create + create, patch=decision.patch + patch)
    if decision.fault and observation.status.phase == "Collecting":
        return replace(decision, phase="Done")
    return decision


def _phase_step(observation: Observation) -> Decision:
    phase, error = observation.status.phase, observation.error
    if isinstance(error, Wait) and phase == "Running":
        # The load needs no operator, so an error that may pass does not end it before the deadline.
        return Decision(phase, replace(error, custom_timeout_s=math.inf))
    if error:
        return wait_or_fail(phase, error)
    if observation.spec.cancel and phase in ("Queued", "Preparing", "Starting"):
        return Decision("Collecting")
    decision = PHASES[phase].step(observation)
    if observation.refused_creation:
        return wait_or_fail(decision.phase, observation.refused_creation)
    return decision


def _taking_turns(observation: Observation, phase: TargetPhase, wait: Wait) -> Wait:
    """A pod that only lacks room waits for as long as other targets hold that room."""
    if not wait.lacks_capacity:
        return wait
    if phase == "Starting":
        holders = set(targets_in(observation, "Running", "Collecting"))
    else:
        holders = {
            locks.holder(pod)
            for pod in observation.servers
            if is_placed(pod)
            and pod["status"]["phase"] in ("Pending", "Running")
            and owning_target(pod) != observation.child_names.owning_target
        }
        if wait is observation.refused_creation:  # A check before the server's start needs room for load pods too.
            holders |= set(targets_in(observation, "Starting", "Running", "Collecting"))
    if not holders:
        return wait
    message = f"taking turns with {', '.join(sorted(holders))}: {wait.message}"
    return replace(wait, reason=Reason.TAKING_TURNS, message=message, for_other_target=True)


def is_unchanged(status: TargetStatus, decision: Decision) -> bool:
    reason = decision.wait.reason if decision.wait else None
    return decision.phase == status.phase and reason == status.reason


def _give_up(decision: Decision, failure: Failure | None) -> Decision:
    """The decision's changes are still made, as its patch to the channel records what became of the target's pods."""
    return replace(decision, phase="Collecting", wait=None, fault=failure.fault() if failure else None)


def _apply_timeout(observation: Observation, decision: Decision) -> Decision:
    wait = decision.wait
    waited_s = observation.age_s if is_unchanged(observation.status, decision) else 0
    if not wait or waited_s < wait.timeout_s or observation.just_after_outage:
        return decision
    return _give_up(decision, None if wait.reason == Reason.CANCELLING else wait.failure())


def deadline_of(observation: Observation, decision: Decision) -> datetime | None:
    if decision.phase == "Done" or (decision.wait and decision.wait.for_other_target):
        return None
    if decision.phase == observation.status.phase and observation.status.deadline:
        return observation.status.deadline
    duration_s = PHASES[decision.phase].max_duration_s(observation) + _DEADLINE_SLACK_S
    return observation.now + timedelta(seconds=round(duration_s))


def _apply_deadline(observation: Observation, decision: Decision) -> Decision:
    deadline = deadline_of(observation, decision)
    if decision.fault or not deadline or observation.now <= deadline:
        return decision
    message = f"it was still {decision.phase} at its deadline"
    if decision.wait:
        message += f": {decision.wait.message}"
    return _give_up(decision, Failure(Reason.DEADLINE_EXCEEDED, message))


def _apply_budget(observation: Observation, decision: Decision) -> Decision:
    """Once a coordinator has the run, it keeps to the allowance by itself, with or without the operator."""
    if decision.phase in ("Collecting", "Done") or observation.channel.claim or observation.error:
        return decision
    why = why_exhausted(spending.allowance(observation), spending.spend(observation))
    return fail(Failure(Reason.BUDGET_EXHAUSTED, f"before its load began, {why}")) if why else decision
