"""How long a target may wait, and when it is looked at again."""

import math
from dataclasses import replace
from datetime import datetime, timedelta

from latbench.kube.status import TargetPhase
from latbench.plan import sizing
from latbench_operator import locks
from latbench_operator.benchmark.observe import View
from latbench_operator.decide import LOAD_POD_START_S, QUEUE_S
from latbench_operator.names import RUN, TARGET, label
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.pods.endpoints import TARGET_READY_S
from latbench_operator.pods.state import is_placed
from latbench_operator.step import Step, fail

_SLACK_S = 15 * 60
# In case an event was missed.
_LONGEST_PAUSE_S = 10 * 60


def _longest_s(view: View, phase: TargetPhase) -> float:
    """The waits of a phase, one after another. Those that alternate would otherwise never run out."""
    vllm = view.target.vllm
    match phase:
        case "Queued":
            return QUEUE_S
        case "Preparing":
            return vllm.scheduling_timeout.seconds + 2 * vllm.startup_timeout.seconds if vllm else TARGET_READY_S
        case "Starting":
            return 2 * (view.settings.scheduling_timeout.seconds + LOAD_POD_START_S)
        case "Running":
            return sizing.longest_s(view.spec)
    return 0


def deadline(view: View, step: Step) -> datetime | None:
    if step.phase == "Done" or (step.wait and step.wait.patience_s is None):
        return None
    if step.phase == view.status.phase and view.status.deadline:
        return view.status.deadline
    return view.now + timedelta(seconds=round(_longest_s(view, step.phase) + _SLACK_S))


def _in_turn(view: View, phase: TargetPhase, wait: Wait) -> Wait:
    """A pod that only lacks room waits as long as other targets hold that room."""
    if phase == "Starting":
        rivals = {status.name for status in view.statuses if status.phase in ("Running", "Collecting")}
    else:
        own = (view.family.labels("server")[RUN], view.target.name)
        placed = (pod for pod in view.servers if is_placed(pod) and pod["status"]["phase"] in ("Pending", "Running"))
        rivals = {locks.holder(pod) for pod in placed if (label(pod, RUN), label(pod, TARGET)) != own}
    if not (wait.crowded and rivals):
        return wait
    message = f"taking turns with {', '.join(sorted(rivals))}: {wait.message}"
    return replace(wait, reason="TakingTurns", message=message, patience_s=None)


def within_patience(view: View, step: Step, recovering: bool) -> Step:
    """Turns a wait that has lasted too long into the target's fault, unless the cluster is still `recovering`."""
    before = view.status
    wait = step.wait and _in_turn(view, step.phase, step.wait)
    if wait and wait.patience_s is not None:
        waited_s = view.age_s if (step.phase, wait.reason) == (before.phase, before.reason) else 0
        if waited_s >= wait.patience_s and not (recovering and wait.patience_s):
            return Step("Collecting") if wait.reason == "Cancelling" else fail(wait)
    step = replace(step, wait=wait)
    if view.now > (deadline(view, step) or view.now):
        why = f": {wait.message}" if wait else ""
        return fail(Wait("DeadlineExceeded", f"it was still {step.phase} at its deadline{why}", 0))
    return step


def pause_s(view: View, step: Step) -> float:
    """Our own pods and tickets are watched. The target's pods and the link are not, so they are polled."""
    if step.phase != view.status.phase:
        return 0
    if step.phase in ("Running", "Collecting") or not step.wait:
        return 1
    if (patience_s := step.wait.patience_s) is None:
        patience_s = math.inf
    age_s = view.age_s if step.wait.reason == view.status.reason else 0
    return max(min(min(age_s / 4, 15) if step.wait.polled else _LONGEST_PAUSE_S, patience_s - age_s), 1)
