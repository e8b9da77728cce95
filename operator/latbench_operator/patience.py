"""How long a target may wait, and when it is looked at again."""

import math
from dataclasses import replace
from datetime import datetime, timedelta

from latbench.kube.status import TargetPhase
from latbench.plan import sizing
from latbench_operator import locks
from latbench_operator.benchmark.observe import Observation
from latbench_operator.decide import LOAD_POD_START_S, QUEUE_S
from latbench_operator.names import RUN, TARGET, label
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.pods.endpoints import TARGET_READY_S
from latbench_operator.pods.state import is_placed
from latbench_operator.step import Decision, fail

_SLACK_S = 15 * 60
# In case an event was missed.
_LONGEST_PAUSE_S = 10 * 60


def _longest_s(observation: Observation, phase: TargetPhase) -> float:
    """The waits of a phase, one after another. Those that alternate would otherwise never run out."""
    vllm = observation.target.vllm
    match phase:
        case "Queued":
            return QUEUE_S
        case "Preparing":
            return vllm.scheduling_timeout.seconds + 2 * vllm.startup_timeout.seconds if vllm else TARGET_READY_S
        case "Starting":
            return 2 * (observation.settings.scheduling_timeout.seconds + LOAD_POD_START_S)
        case "Running":
            return sizing.longest_s(observation.spec)
    return 0


def deadline(observation: Observation, decision: Decision) -> datetime | None:
    if decision.phase == "Done" or (decision.wait and decision.wait.timeout_s is None):
        return None
    if decision.phase == observation.status.phase and observation.status.deadline:
        return observation.status.deadline
    return observation.now + timedelta(seconds=round(_longest_s(observation, decision.phase) + _SLACK_S))


def _in_turn(observation: Observation, phase: TargetPhase, wait: Wait) -> Wait:
    """A pod that only lacks room waits as long as other targets hold that room."""
    if phase == "Starting":
        rivals = {status.name for status in observation.statuses if status.phase in ("Running", "Collecting")}
    else:
        own = (observation.child_names.labels("server")[RUN], observation.target.name)
        placed = (
            pod for pod in observation.servers if is_placed(pod) and pod["status"]["phase"] in ("Pending", "Running")
        )
        rivals = {locks.holder(pod) for pod in placed if (label(pod, RUN), label(pod, TARGET)) != own}
    if not (wait.lacks_capacity and rivals):
        return wait
    message = f"taking turns with {', '.join(sorted(rivals))}: {wait.message}"
    return replace(wait, reason="TakingTurns", message=message, timeout_s=None)


def within_patience(observation: Observation, decision: Decision, recovering: bool) -> Decision:
    """Turns a wait that has lasted too long into the target's fault, unless the cluster is still `recovering`."""
    before = observation.status
    wait = decision.wait and _in_turn(observation, decision.phase, decision.wait)
    if wait and wait.timeout_s is not None:
        waited_s = observation.age_s if (decision.phase, wait.reason) == (before.phase, before.reason) else 0
        if waited_s >= wait.timeout_s and not (recovering and wait.timeout_s):
            return Decision("Collecting") if wait.reason == "Cancelling" else fail(wait)
    decision = replace(decision, wait=wait)
    if observation.now > (deadline(observation, decision) or observation.now):
        why = f": {wait.message}" if wait else ""
        return fail(Wait("DeadlineExceeded", f"it was still {decision.phase} at its deadline{why}", 0))
    return decision


def pause_s(observation: Observation, decision: Decision) -> float:
    """Our own pods and tickets are watched. The target's pods and the link are not, so they are polled."""
    if decision.phase != observation.status.phase:
        return 0
    if decision.phase in ("Running", "Collecting") or not decision.wait:
        return 1
    if (timeout_s := decision.wait.timeout_s) is None:
        timeout_s = math.inf
    age_s = observation.age_s if decision.wait.reason == observation.status.reason else 0
    return max(min(min(age_s / 4, 15) if decision.wait.polled else _LONGEST_PAUSE_S, timeout_s - age_s), 1)
