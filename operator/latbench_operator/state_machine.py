"""The phases of a target, and every transition between them. `next_step` is the way in.

All functions here are pure. They take an Observation of the cluster and return a Decision, which benchmark/advance.py
applies. No other module chooses a target's phase.

    Queued <-> Preparing -> Starting -> Running -> Collecting -> Done

A cancel, a failure, a wait that times out or a missed deadline takes a target from any earlier phase to Collecting.
A tuned target goes from Collecting back to Preparing for each further trial.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from latbench.driver import Eviction, TrialConfig
from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.kube.channel import ControlChannel
from latbench.kube.status import TargetPhase, TargetStatus, TrialStatus
from latbench.plan import sizing
from latbench.result.run import Fault
from latbench.result.spend import Spend
from latbench.spec.managed import ManagedServer
from latbench.verdict.budget import time_left_s, why_exhausted
from latbench_operator import heartbeat, locks, spending
from latbench_operator.caps import over_other_cap
from latbench_operator.manifests import groups, keepers, load_pods
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import TUNING_TRIAL, Component, label, name_of, owning_target, reference
from latbench_operator.observation import Observation
from latbench_operator.pods.diagnosis import most_severe, pod_failure
from latbench_operator.pods.endpoints import Endpoint, why_not_ready
from latbench_operator.pods.original import Original
from latbench_operator.pods.replicas import follow_replicas
from latbench_operator.pods.setup import setup_of
from latbench_operator.pods.state import is_live, is_placed, is_ready, main_container, may_run, termination
from latbench_operator.waits import POD_REASONS, POD_START_S, STOP_LOAD_S, Failure, Reason, Wait

_MAX_LATE_REPLICAS_S = 60
_MAX_USUAL_CLAIM_S = 15
_MAX_POD_STOP_S = 30
_MAX_KEPT_NODE_WAIT_S = 60
_MAX_PROMETHEUS_DELAY_S = 70
_DEADLINE_SLACK_S = 15 * 60
_MAX_POLL_INTERVAL_S = 15
_RESYNC_INTERVAL_S = 10 * 60

_COORDINATOR_DELETED = Failure(Reason.COORDINATOR_LOST, "the coordinator's pod was deleted")
_SERVER_DELETED = Failure(Reason.SERVER_LOST, "a server's pod was deleted")


@dataclass(frozen=True)
class Decision:
    """The target's next phase, and the changes to make in the cluster."""

    phase: TargetPhase
    wait: Wait | None = None
    fault: Fault | None = None
    create: list[Object] = field(default_factory=list)
    planned_servers: list[Object] = field(default_factory=list)
    """All of the target's server pods, where some are to be created. They are checked before the first one is."""
    patch: list[Object] = field(default_factory=list)
    """Changes to ConfigMaps. Each has the ConfigMap's name in its metadata."""
    delete: list[Object] = field(default_factory=list)
    channel_patch: ControlChannel | None = None
    seal_measurements: bool = False


def _fail(failure: Failure) -> Decision:
    return Decision("Collecting", fault=failure.fault())


def _wait_or_fail(phase: TargetPhase, obstacle: Wait | Failure) -> Decision:
    return _fail(obstacle) if isinstance(obstacle, Failure) else Decision(phase, obstacle)


def _absent(wanted: list[Object], present: list[Object]) -> list[Object]:
    present_names = set(map(name_of, present))
    return [body for body in wanted if name_of(body) not in present_names]


def _targets_in(observation: Observation, *phases: TargetPhase) -> list[str]:
    return [status.name for status in observation.statuses if status.phase in phases]


# Queued and Preparing. Each step returns None once it is complete.


def _queued_or_preparing(observation: Observation) -> Decision:
    """The two phases share their steps, as a target goes back to Queued whenever it needs a lock."""
    managed = observation.target.managed
    if decision := _await_parallelism(observation) or _await_last_trial(observation):
        return decision
    if decision := _start_servers(observation, managed) if managed else _await_shared_server(observation):
        return decision
    # Two targets that each had some of their load pods could wait for each other's room, so one starts at a time.
    if starting := _targets_in(observation, "Starting"):
        message = f"waiting for the load pods of {starting[0]} to start"
        return Decision("Preparing", Wait(Reason.TAKING_TURNS, message, for_other_target=True))
    # A lock on a shared server is held until the load ends. One on GPUs has done its job.
    return Decision("Starting", delete=observation.own_locks if managed else [])


def _await_parallelism(observation: Observation) -> Decision | None:
    parallelism = observation.spec.parallelism
    unfinished = [status.name for status in observation.statuses if status.phase != "Done"]
    if observation.target.name in unfinished[:parallelism]:
        return None
    message = f"waiting for its turn, as parallelism is {parallelism}"
    return Decision("Queued", Wait(Reason.QUEUED, message, for_other_target=True))


def _await_last_trial(observation: Observation) -> Decision | None:
    """A server that found its GPUs still taken would have an autoscaler add a node."""
    child_names = observation.child_names
    for pod in observation.pods:
        is_earlier = label(pod, TUNING_TRIAL) not in ("", str(child_names.trial))
        if is_earlier and owning_target(pod) == child_names.owning_target and may_run(pod, observation.now):
            message = f"waiting for pod {name_of(pod)} to stop"
            return Decision("Preparing", Wait(Reason.STOPPING_CANDIDATE, message, polled=True))
    return None


def _leave_kept_nodes(observation: Observation) -> Decision | None:
    """Where others have taken a kept node's GPUs, the pods that need its volume are made again for any node."""
    if observation.status.reason != Reason.UNSCHEDULABLE or observation.age_s < _MAX_KEPT_NODE_WAIT_S:
        return None
    stuck = [pod for pod in observation.own_pods("server") if not is_placed(pod) and keepers.has_kept_weights(pod)]
    return Decision("Preparing", delete=observation.own_pods("keeper") + stuck) if stuck else None


def _acquire_lock(observation: Observation, resources: set[str], what_holder_does: str) -> Decision | None:
    if not observation.own_locks:
        return Decision("Queued", create=[locks.new_lock(observation.child_names, resources)])
    own = observation.own_locks[0]
    if not locks.has_position(own):
        return Decision("Queued", patch=[locks.position_patch(own)])
    if ahead := locks.ahead_of(own, observation.locks):
        message = f"queued behind {locks.holder(ahead[0])}, which {what_holder_does}"
        # The operator watches locks, but not control channels.
        return Decision("Queued", Wait(Reason.QUEUED, message, polled=locks.is_channel(ahead[0])))
    return None


def _shared_resources(observation: Observation) -> set[str]:
    if observation.target.managed or not isinstance(observation.endpoint, Endpoint):
        return set()
    return observation.endpoint.shared_resources(observation.child_names.namespace)


def _await_shared_server(observation: Observation) -> Decision | None:
    if obstacle := why_not_ready(observation.endpoint):
        return _wait_or_fail("Preparing", obstacle)
    return _acquire_lock(observation, _shared_resources(observation), "uses the same server")


def _start_servers(observation: Observation, server: ManagedServer) -> Decision | None:
    pods = observation.own_pods("server")
    original = observation.original
    size = len(original.templates) if isinstance(original, Original) and not pods else groups.group_size(pods)
    count = server.replicas * size
    if 0 < len(pods) < count and not observation.own_locks:
        # All had a node once. The rest would now hold their GPUs while the target waits at the back of the queue.
        return _fail(_SERVER_DELETED)
    all_placed = len(pods) == count and all(map(is_placed, pods))
    # Two targets that each held some GPUs and waited for the rest would deadlock, so one is placed at a time.
    needs_lock = count > 1 and not all_placed
    if needs_lock and (decision := _acquire_lock(observation, {locks.GPUS}, "is waiting for GPUs")):
        return decision
    if len(pods) < count and (decision := create_servers(observation, server)):
        return decision
    if decision := _leave_kept_nodes(observation):
        return decision
    if unready := [pod for pod in pods if not is_ready(pod)]:
        obstacle = most_severe(unready, server.scheduling_timeout.seconds, server.startup_timeout.seconds)
        return replace(_wait_or_fail("Preparing", obstacle), delete=observation.own_locks if all_placed else [])
    return None


def create_servers(observation: Observation, server: ManagedServer) -> Decision | None:
    """None while the pods that are missing wait for their leader's address."""
    child_names, original = observation.child_names, observation.original
    if isinstance(original, Wait | Failure):
        return _wait_or_fail("Preparing", original)
    try:
        wanted = server_pods(child_names, observation.spec, server, original, observation.settings.is_ipv6)
    except BadInput as error:
        return _fail(Failure(Reason.INVALID_SPEC, str(error)))
    wanted = keepers.on_kept_nodes(wanted, observation.own_pods("keeper"), server)
    missing = groups.creatable(wanted, observation.own_pods("server"))
    return Decision("Preparing", create=missing, planned_servers=wanted) if missing else None


# Starting


def _starting(observation: Observation) -> Decision:
    if failure := _server_failure(observation):
        return _fail(failure)
    child_names, settings = observation.child_names, observation.settings
    # The coordinator can write to the control channel, so no pod is built from the run config that is stored there.
    config = load_pods.run_config(observation.spec, observation.target, settings)
    if observation.tuned and (trial := observation.status.trial):
        config.trial = TrialConfig(
            number=trial.number, kind=trial.kind, candidate=trial.candidate, target=observation.tuned
        )
    if not observation.channel_config_map:
        channel = ControlChannel(benchmark=reference(child_names.benchmark), run_config=config)
        config_map = locks.with_resources(child_names.child("ConfigMap", "link"), _shared_resources(observation))
        measurements = child_names.child("ConfigMap", "measurements")
        return Decision("Starting", create=[measurements, config_map | channel.content()])

    coordinators, workers = observation.own_pods("coordinator"), observation.own_pods("worker")
    if not coordinators:
        if workers:
            return _fail(_COORDINATOR_DELETED)
        wanted = load_pods.coordinator(child_names, config, settings, observation.channel_config_map)
        return Decision("Starting", create=wanted)

    address = coordinators[0]["status"].get("podIP")
    if address and len(workers) < config.workers:
        # The operator may have been upgraded since it created the coordinator, whose version the workers must have.
        settings = settings.model_copy(update={"image": main_container(coordinators[0])["image"]})
        wanted = [load_pods.worker(child_names, config, settings, index, address) for index in range(config.workers)]
        return Decision("Starting", create=_absent(wanted, workers))

    if unready := [pod for pod in coordinators + workers if not is_ready(pod)]:
        return _wait_or_fail("Starting", most_severe(unready, settings.scheduling_timeout.seconds, POD_START_S))
    return Decision("Running")


def _server_failure(observation: Observation) -> Failure | None:
    """Counts only before the load. Under load, a managed server's crash is a problem of the stages that it touches."""
    managed, servers = observation.target.managed, observation.own_pods("server")
    if managed and len(servers) < managed.replicas * groups.group_size(servers):
        return _SERVER_DELETED
    return next(filter(None, map(pod_failure, servers)), None)


# Running has four steps: await the replicas, await the claim, watch the load, and stop the load.


def _running(observation: Observation) -> Decision:
    child_names, channel = observation.child_names, observation.channel
    if not observation.channel_config_map:
        return _fail(Failure(Reason.LINK_LOST, f"ConfigMap {child_names.name('link')} was deleted"))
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
    if failure := _server_failure(observation) or _coordinator_failure(observation) or _worker_failure(observation):
        return _fail(failure)
    if obstacle := why_not_ready(observation.endpoint):
        return _wait_or_fail("Running", obstacle)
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
        return _fail(failure) if failure else Decision("Collecting")
    if coordinator_failure := _coordinator_failure(observation):
        return Decision("Collecting") if observation.spec.cancel else _fail(coordinator_failure)
    if observation.spec.cancel:
        return Decision("Running", Wait(Reason.CANCELLING, "waiting for the load to stop"))
    if failure:
        return Decision("Running", failure.after(STOP_LOAD_S))
    return None


def _coordinator_failure(observation: Observation) -> Failure | None:
    coordinators = observation.own_pods("coordinator")
    return pod_failure(coordinators[0]) if coordinators else _COORDINATOR_DELETED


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


# Collecting and Done


def awaits_load_pods(observation: Observation) -> bool:
    """Whether a coordinator that is being deleted may still save, so that it is too early to read the measurements."""
    if observation.channel.finished or observation.age_s >= _MAX_POD_STOP_S:
        return False
    pods = observation.own_pods("coordinator") + observation.own_pods("worker")
    return any(may_run(pod, observation.now) for pod in pods)


def _collecting(observation: Observation) -> Decision:
    """A managed server is kept through this phase, so that Prometheus gets its last sample."""
    if awaits_load_pods(observation):
        return Decision("Collecting")
    if not observation.measurements:
        return Decision("Done")
    prometheus = observation.settings.prometheus
    max_delay_s = _MAX_PROMETHEUS_DELAY_S + (prometheus.ingest_delay_s if prometheus else 0)
    if observation.prometheus_is_behind and observation.age_s < max_delay_s:
        return Decision("Collecting")
    return Decision("Done", seal_measurements=True)


def _done(_: Observation) -> Decision:
    """Once all targets are Done, benchmark/finish.py stores the result."""
    return Decision("Done")


# The table of phases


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
    "Queued": PhaseRules(_queued_or_preparing, lambda _: Reason.QUEUED.timeout_s),
    "Preparing": PhaseRules(_queued_or_preparing, _max_preparing_s),
    "Starting": PhaseRules(_starting, _max_starting_s),
    "Running": PhaseRules(_running, lambda observation: sizing.longest_s(observation.spec)),
    "Collecting": PhaseRules(
        _collecting,
        lambda _: 0,
        children_kept={"ticket", "server", "heartbeat", "link", "measurements", "tuning", "keeper"},
    ),
    "Done": PhaseRules(_done, lambda _: 0, children_kept={"measurements", "tuning", "archiver"}),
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
        return _wait_or_fail(phase, error)
    if observation.spec.cancel and phase in ("Queued", "Preparing", "Starting"):
        return Decision("Collecting")
    decision = PHASES[phase].step(observation)
    if observation.refused_creation:
        return _wait_or_fail(decision.phase, observation.refused_creation)
    return decision


def _taking_turns(observation: Observation, phase: TargetPhase, wait: Wait) -> Wait:
    """A pod that only lacks room waits for as long as other targets hold that room."""
    if not wait.lacks_capacity:
        return wait
    if phase == "Starting":
        holders = set(_targets_in(observation, "Running", "Collecting"))
    else:
        holders = {
            locks.holder(pod)
            for pod in observation.servers
            if is_placed(pod)
            and pod["status"]["phase"] in ("Pending", "Running")
            and owning_target(pod) != observation.child_names.owning_target
        }
        if wait is observation.refused_creation:  # A check before the server's start needs room for load pods too.
            holders |= set(_targets_in(observation, "Starting", "Running", "Collecting"))
    if not holders:
        return wait
    message = f"taking turns with {', '.join(sorted(holders))}: {wait.message}"
    return replace(wait, reason=Reason.TAKING_TURNS, message=message, for_other_target=True)


def _is_unchanged(status: TargetStatus, decision: Decision) -> bool:
    reason = decision.wait.reason if decision.wait else None
    return decision.phase == status.phase and reason == status.reason


def _give_up(decision: Decision, failure: Failure | None) -> Decision:
    """The decision's changes are still made, as its patch to the channel records what became of the target's pods."""
    return replace(decision, phase="Collecting", wait=None, fault=failure.fault() if failure else None)


def _apply_timeout(observation: Observation, decision: Decision) -> Decision:
    wait = decision.wait
    waited_s = observation.age_s if _is_unchanged(observation.status, decision) else 0
    if not wait or waited_s < wait.timeout_s or observation.just_after_outage:
        return decision
    return _give_up(decision, None if wait.reason == Reason.CANCELLING else wait.failure())


def _deadline(observation: Observation, decision: Decision) -> datetime | None:
    if decision.phase == "Done" or (decision.wait and decision.wait.for_other_target):
        return None
    if decision.phase == observation.status.phase and observation.status.deadline:
        return observation.status.deadline
    duration_s = PHASES[decision.phase].max_duration_s(observation) + _DEADLINE_SLACK_S
    return observation.now + timedelta(seconds=round(duration_s))


def _apply_deadline(observation: Observation, decision: Decision) -> Decision:
    deadline = _deadline(observation, decision)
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
    return _fail(Failure(Reason.BUDGET_EXHAUSTED, f"before its load began, {why}")) if why else decision


# A decision's effect on the status, and on the next pass


def first_status(target: str, now: datetime, trial: TrialStatus | None = None) -> TargetStatus:
    return TargetStatus(name=target, phase="Queued", since=now, trial=trial)


def next_trial_status(ended: TargetStatus, trial: TrialStatus) -> TargetStatus:
    """Takes the place of Done. The last trial's error, if it had one, is in the tuner's log."""
    return TargetStatus(name=ended.name, phase="Preparing", since=ended.since, spend=ended.spend, trial=trial)


def final_status(figures: Object) -> TargetStatus:
    """The status of a target whose benchmark has finished. `figures` are from its result, with its name."""
    return TargetStatus(phase="Done", **figures)


def _spend_after(observation: Observation, decision: Decision) -> Spend | None:
    before, spend = observation.status.spend, spending.spend(observation)
    if spend.since is None or (spend.gpu_hours is None and spend.cost is None):
        return None
    # Each change of the status starts a pass, so the figures change only when something else does.
    has_reported = observation.channel.progress not in (None, observation.status.progress)
    return spend if not before or has_reported or decision.phase != observation.status.phase else before


def status_after(observation: Observation, decision: Decision) -> TargetStatus:
    before, wait = observation.status, decision.wait
    # The next pass must not take the pods as observed at this report's time if this pass could not record them.
    progress = None if observation.error else observation.channel.progress
    return TargetStatus(
        name=before.name,
        phase=decision.phase,
        reason=wait.reason if wait else None,
        message=wait.failure().fault().message if wait else None,
        since=before.since if _is_unchanged(before, decision) else observation.now,
        deadline=_deadline(observation, decision),
        progress=progress or before.progress,
        spend=_spend_after(observation, decision),
        error=before.error or decision.fault,
        trial=before.trial,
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
