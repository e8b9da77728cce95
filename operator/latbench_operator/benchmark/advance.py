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
from latbench_operator.benchmark.observe import Observation, observe
from latbench_operator.decide import decide
from latbench_operator.names import name_of
from latbench_operator.pods import diagnosis
from latbench_operator.step import Decision

# After an outage, what we wait for needs time to reach the API server too.
_RECOVERY_S = 30
log = logging.getLogger(__name__)


def internal_error(benchmark: Object, error: Exception) -> Fault:
    """A defect of ours must end the run, with its pods removed, and not leave it unfinished for ever."""
    log.exception("%s/%s: internal error", benchmark["metadata"]["namespace"], name_of(benchmark))
    return Fault(reason="InternalError", message=f"{type(error).__name__} in the operator; its log has more")


def _apply(api: Api, observation: Observation, decision: Decision) -> Decision:
    for body in decision.create:
        if refusal := diagnosis.create(api, body):
            return replace(decision, wait=refusal)
    for change in decision.patch:
        api.patch("ConfigMap", observation.child_names.namespace, name_of(change), change)
    for body in decision.delete:
        api.delete(body)
    if decision.channel_patch:
        api.patch(
            "ConfigMap",
            observation.child_names.namespace,
            observation.child_names.name("link"),
            decision.channel_patch.content(),
        )
    return decision


def _refused(observation: Observation, error: ApiError) -> Decision:
    """A load that is under way needs no operator, so a refusal that may pass does not end it."""
    wait, phase = diagnosis.refusal(error.status, str(error)), observation.status.phase
    return Decision(phase, replace(wait, timeout_s=math.inf) if phase == "Running" and wait.timeout_s else wait)


def advance(api: Api, observation: Observation, denial: ApiError | None) -> tuple[TargetStatus, float]:
    """Returns the target's status, and the seconds until its next pass. `denial` is why view.pods is not known."""
    before = observation.status
    progress = before.progress
    try:
        if denial:
            raise denial
        observe(api, observation)
        decision = (
            collect(api, observation) if before.phase == "Collecting" else _apply(api, observation, decide(observation))
        )
        progress = observation.link.progress or progress
    except ApiError as error:
        if error.is_outage or error.status in (401, 404, 409):  # The next pass will see how things stand.
            raise
        decision = _refused(observation, error)
    except Exception as error:
        decision = Decision("Collecting", fault=internal_error(observation.child_names.benchmark, error))
    decision = patience.within_patience(observation, decision, time.monotonic() - api.unreachable_at < _RECOVERY_S)
    if decision.fault and before.phase == "Collecting":
        decision = replace(decision, phase="Done")
    reason = decision.wait.reason if decision.wait else None
    after = TargetStatus(
        name=before.name,
        phase=decision.phase,
        reason=reason,
        message=decision.wait.fault().message if decision.wait else None,
        since=before.since if (decision.phase, reason) == (before.phase, before.reason) else observation.now,
        deadline=patience.deadline(observation, decision),
        progress=progress,
        error=before.error or decision.fault,
    )
    return after, patience.pause_s(observation, decision)
