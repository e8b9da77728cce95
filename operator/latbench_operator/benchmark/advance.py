"""Takes one target one step on: observe, decide and apply."""

import logging
import math
import time
from dataclasses import replace

from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import TargetStatus
from latbench.result.run import Fault
from latbench_operator import patience
from latbench_operator.benchmark.collect import collect
from latbench_operator.benchmark.observe import View, observe
from latbench_operator.decide import decide
from latbench_operator.names import name_of
from latbench_operator.pods import diagnosis
from latbench_operator.step import Step

# After an outage, what we wait for needs time to reach the API server too.
_RECOVERY_S = 30
log = logging.getLogger(__name__)


def defect(benchmark: Object, error: Exception) -> Fault:
    """A defect of ours must end the run, with its pods removed, and not leave it unfinished for ever."""
    log.exception("%s/%s: internal error", benchmark["metadata"]["namespace"], name_of(benchmark))
    return Fault(reason="InternalError", message=f"{type(error).__name__} in the operator; its log has more")


def _apply(api: Api, view: View, step: Step) -> Step:
    for body in step.create:
        if refusal := diagnosis.create(api, body):
            return replace(step, wait=refusal)
    for change in step.patch:
        api.patch("ConfigMap", view.family.namespace, name_of(change), change)
    for body in step.delete:
        api.delete(body)
    if step.tell:
        api.patch("ConfigMap", view.family.namespace, view.family.name("link"), step.tell.content())
    return step


def _refused(view: View, error: ApiError) -> Step:
    """A load that is under way needs no operator, so a refusal that may pass does not end it."""
    wait, phase = diagnosis.refusal(error.status, str(error)), view.status.phase
    return Step(phase, replace(wait, patience_s=math.inf) if phase == "Running" and wait.patience_s else wait)


def advance(api: Api, view: View, denial: ApiError | None) -> tuple[TargetStatus, float]:
    """Returns the target's status, and the seconds until its next pass. `denial` is why view.pods is not known."""
    before = view.status
    progress = before.progress
    try:
        if denial:
            raise denial
        observe(api, view)
        step = collect(api, view) if before.phase == "Collecting" else _apply(api, view, decide(view))
        progress = view.link.progress or progress
    except ApiError as error:
        if error.is_outage or error.status in (401, 404, 409):  # The next pass will see how things stand.
            raise
        step = _refused(view, error)
    except Exception as error:
        step = Step("Collecting", fault=defect(view.family.benchmark, error))
    step = patience.within_patience(view, step, time.monotonic() - api.unreachable_at < _RECOVERY_S)
    if step.fault and before.phase == "Collecting":
        step = replace(step, phase="Done")
    reason = step.wait.reason if step.wait else None
    after = TargetStatus(
        name=before.name,
        phase=step.phase,
        reason=reason,
        message=step.wait.fault().message if step.wait else None,
        since=before.since if (step.phase, reason) == (before.phase, before.reason) else view.now,
        deadline=patience.deadline(view, step),
        progress=progress,
        error=before.error or step.fault,
    )
    return after, patience.pause_s(view, step)
