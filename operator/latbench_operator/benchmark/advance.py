"""Takes one target one step further: observes the cluster, asks the state machine, and applies its decision."""

import logging
import time

from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import TargetStatus
from latbench.spec.benchmark import BenchmarkSpec
from latbench_operator.benchmark.children import create_child, refusal
from latbench_operator.benchmark.keeping import keep_nodes
from latbench_operator.benchmark.measurements import seal_measurements
from latbench_operator.benchmark.observe import observe
from latbench_operator.benchmark.precheck import precheck
from latbench_operator.benchmark.rounds import after_round
from latbench_operator.benchmark.server_logs import add_server_logs
from latbench_operator.benchmark.tuning import end_trial
from latbench_operator.names import name_of
from latbench_operator.observation import Observation
from latbench_operator.state_machine.decision import Decision
from latbench_operator.state_machine.phases import next_step
from latbench_operator.state_machine.statuses import next_trial_status, requeue_after_s, status_after
from latbench_operator.waits import Failure, Reason, Wait

# After an outage, the pods that a target waits for need time to reach the API server too.
_OUTAGE_RECOVERY_S = 30
log = logging.getLogger(__name__)


def internal_error(benchmark: Object, error: Exception) -> Failure:
    """Logs a defect in the operator. It must end the run and remove its pods, or the run would never finish."""
    log.exception("%s/%s: internal error", benchmark["metadata"]["namespace"], name_of(benchmark))
    return Failure(Reason.INTERNAL_ERROR, f"{type(error).__name__} in the operator; its log has more")


def _apply(api: Api, observation: Observation, decision: Decision) -> Wait | Failure | None:
    """Stops at a check that fails, or at the first object that the API server refuses to create, and returns why."""
    child_names = observation.child_names
    if refused := precheck(api, observation, decision.planned_servers):
        return refused
    for body in decision.create:
        if refused := create_child(api, body):
            return refused
    for change in decision.patch:
        api.patch("ConfigMap", child_names.namespace, name_of(change), change)
    for body in decision.delete:
        api.delete(body)
    if decision.channel_patch:
        api.patch("ConfigMap", child_names.namespace, child_names.name("link"), decision.channel_patch.content())
    if decision.seal_measurements:
        seal_measurements(api, observation)
    starts_again = observation.tuned or (observation.spec.baseline_target and observation.target.managed)
    if starts_again and (observation.status.phase, decision.phase) == ("Starting", "Running"):
        keep_nodes(api, observation)
    return None


def _is_just_after_outage(api: Api) -> bool:
    return time.monotonic() - api.unreachable_at < _OUTAGE_RECOVERY_S


def advance(
    api: Api, spec: BenchmarkSpec, observation: Observation, listing_error: ApiError | None
) -> tuple[TargetStatus, float]:
    """Returns the target's status, and the seconds until its next pass.

    `spec` is as the user wrote it. `listing_error` is set if the benchmark's pods and ConfigMaps could not be listed.
    """
    try:
        if listing_error:
            raise listing_error
        observe(api, observation)
        add_server_logs(api, observation)
        observation.just_after_outage = _is_just_after_outage(api)
        decision = next_step(observation)
        observation.refused_creation = _apply(api, observation, decision)
        has_ended_trial = observation.tuned and decision.phase == "Done" and not decision.fault
        if has_ended_trial and (trial := end_trial(api, observation, spec)):
            return next_trial_status(status_after(observation, decision), trial), 0
        if spec.baseline_target and decision.phase == "Done" and not decision.fault:
            return after_round(api, spec, observation, status_after(observation, decision)), 0
    except ApiError as error:
        if error.is_outage or error.status in (401, 404, 409):  # The work queue tries the whole pass again.
            raise
        observation.error = refusal(error.status, str(error))
    except Exception as error:
        observation.error = internal_error(observation.child_names.benchmark, error)
    if observation.error or observation.refused_creation:
        observation.just_after_outage = _is_just_after_outage(api)
        decision = next_step(observation)
    return status_after(observation, decision), requeue_after_s(observation, decision)
