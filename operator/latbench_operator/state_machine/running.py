"""Running has four steps: await the replicas, await the claim, watch the load, and stop the load."""

from dataclasses import replace

from latbench.driver import Eviction
from latbench.kube.channel import ControlChannel
from latbench_operator import spending
from latbench_operator.caps import over_other_cap
from latbench_operator.observation import Observation
from latbench_operator.pods.diagnosis import pod_failure
from latbench_operator.pods.endpoints import Endpoint, why_not_ready
from latbench_operator.pods.replicas import follow_replicas
from latbench_operator.pods.setup import setup_of
from latbench_operator.pods.state import is_live, is_ready, termination
from latbench_operator.state_machine.decision import COORDINATOR_DELETED, Decision, fail, wait_or_fail
from latbench_operator.state_machine.starting import server_failure
from latbench_operator.waits import POD_REASONS, STOP_LOAD_S, Failure, Reason, Wait

_MAX_LATE_REPLICAS_S = 60
_MAX_USUAL_CLAIM_S = 15


def running_step(observation: Observation) -> Decision:
    child_names, channel = observation.child_names, observation.channel
    if not observation.channel_config_map:
        return fail(Failure(Reason.LINK_LOST, f"ConfigMap {child_names.name('link')} was deleted"))
    # The coordinator begins when it first finds the target's state in the channel.
    may_begin = channel.target_state is not None
    if not may_begin and (decision := _await_replicas(observation)):
        return decision

    update = _channel_update(observation)
    eviction = update.target_state.eviction if update.target_state else None
    # Whatever stops the load comes first, as it can happen in any step.
    decision = (
        _stop_load(observation, eviction)
        or _watch_load(observation)
        or _await_claim(observation)
        or Decision("Running")
    )
    if decision.phase == "Running" and not child_names.own(observation.config_maps, "measurements"):
        # The coordinator has no permission to create it again. Its next save holds all that was measured.
        decision = replace(decision, create=[child_names.child("ConfigMap", "measurements")])
    is_changed = any(getattr(update, key) != getattr(channel, key) for key in update.model_fields_set)
    return replace(decision, channel_patch=update) if is_changed else decision


def _await_replicas(observation: Observation) -> Decision | None:
    """The last checks before the first request. None lets the load begin."""
    if observation.spec.cancel:
        return Decision("Collecting")
    if failure := server_failure(observation) or _coordinator_failure(observation) or _worker_failure(observation):
        return fail(failure)
    if obstacle := why_not_ready(observation.endpoint):
        return wait_or_fail("Running", obstacle)
    live, ready = sum(map(is_live, observation.target_pods)), sum(map(is_ready, observation.target_pods))
    has_waited_enough = observation.status.reason == Reason.LATE_REPLICAS and observation.age_s > _MAX_LATE_REPLICAS_S
    if ready < live and not has_waited_enough:
        return Decision("Running", Wait(Reason.LATE_REPLICAS, f"{ready} of its {live} pods are ready"))
    return None


def _await_claim(observation: Observation) -> Decision | None:
    """The coordinator claims the run before it sends anything. That takes a moment, so only a late claim is shown."""
    channel, reason = observation.channel, observation.status.reason
    if channel.claim or not channel.target_state:
        return None
    if reason == Reason.API_UNREACHABLE or (not reason and observation.age_s > _MAX_USUAL_CLAIM_S):
        message = "the coordinator has not reached the Kubernetes API; allow that hop in any NetworkPolicy or mesh"
        return Decision("Running", Wait(Reason.API_UNREACHABLE, message))
    return None


def _watch_load(observation: Observation) -> Decision | None:
    excess = over_other_cap(observation)
    return Decision("Running", excess) if excess else None


def _stop_load(observation: Observation, eviction: Eviction | None) -> Decision | None:
    """None while the load should go on. A coordinator that is still there gets time to save what it has."""
    failure = _worker_failure(observation)
    if eviction and not failure:
        failure = Failure(Reason.TARGET_EVICTED, eviction.problem().message)
    if observation.channel.finished:
        return fail(failure) if failure else Decision("Collecting")
    if coordinator_failure := _coordinator_failure(observation):
        return Decision("Collecting") if observation.spec.cancel else fail(coordinator_failure)
    if observation.spec.cancel:
        return Decision("Running", Wait(Reason.CANCELLING, "waiting for the load to stop"))
    if failure:
        return Decision("Running", failure.after(STOP_LOAD_S))
    return None


def _coordinator_failure(observation: Observation) -> Failure | None:
    coordinators = observation.own_pods("coordinator")
    return pod_failure(coordinators[0]) if coordinators else COORDINATOR_DELETED


def _worker_failure(observation: Observation) -> Failure | None:
    workers, config, status = observation.own_pods("worker"), observation.channel.run_config, observation.status
    for pod in workers:
        failure = pod_failure(pod)
        if failure and termination(pod).get("exitCode") != 0:
            return failure
    if not config or len(workers) >= config.workers:
        return None
    for reason in POD_REASONS["worker"]:
        if reason == status.reason:  # The status keeps what the pod showed before it was deleted.
            return Failure(reason, status.message or "")
    return Failure(Reason.WORKER_LOST, "a worker's pod was deleted")


def _channel_update(observation: Observation) -> ControlChannel:
    """What the coordinator should know now, and what the operator records about the target's pods."""
    endpoint = observation.endpoint if isinstance(observation.endpoint, Endpoint) else Endpoint()
    update = follow_replicas(endpoint, observation.wanted_replicas, observation.channel, observation.last_observed_at)
    if update.target_state:
        update.target_state.cancel = observation.spec.cancel
        update.target_state.allowance = spending.allowance(observation)
    if not observation.channel.setup:
        ready = list(filter(is_ready, endpoint.pods))
        update.setup = setup_of(ready, observation.nodes, observation.target.managed, endpoint.roles)
    return update
