"""Queued and Preparing: a target waits for its turn and its servers. Each step returns None once it is complete."""

from dataclasses import replace

from latbench.errors import BadInput
from latbench.regression.rounds import round_order
from latbench.spec.managed import ManagedServer
from latbench_operator import locks
from latbench_operator.manifests import groups, keepers
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import COMPONENT, label, name_of, owning_target, pass_number
from latbench_operator.observation import Observation
from latbench_operator.pods.diagnosis import most_severe
from latbench_operator.pods.endpoints import Endpoint, why_not_ready
from latbench_operator.pods.original import Original
from latbench_operator.pods.state import is_placed, is_ready, may_run
from latbench_operator.state_machine.decision import SERVER_DELETED, Decision, fail, targets_in, wait_or_fail
from latbench_operator.waits import Failure, Reason, Wait

_MAX_KEPT_NODE_WAIT_S = 60


def preparing_step(observation: Observation) -> Decision:
    """The two phases share their steps, as a target goes back to Queued whenever it needs a lock."""
    managed = observation.target.managed
    await_turn = _await_round if observation.spec.baseline_target else _await_parallelism
    if decision := await_turn(observation) or _await_last_trial(observation):
        return decision
    if decision := _start_servers(observation, managed) if managed else _await_shared_server(observation):
        return decision
    # Two targets that each had some of their load pods could wait for each other's room, so one starts at a time.
    if starting := targets_in(observation, "Starting"):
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


def _await_round(observation: Observation) -> Decision | None:
    """One target is measured at a time. The first to be Done has found that the rounds are over."""
    if targets_in(observation, "Done"):
        return Decision("Collecting")
    rounds = {status.name: status.pass_number for status in observation.statuses}
    current = min(rounds.values())
    first = next(name for name in round_order(observation.spec, current) if rounds[name] == current)
    if first == observation.target.name:
        return None
    return Decision("Queued", Wait(Reason.TAKING_TURNS, "waiting for its turn", for_other_target=True))


def _await_last_trial(observation: Observation) -> Decision | None:
    """A server that found its GPUs still taken would have an autoscaler add a node."""
    child_names = observation.child_names
    for pod in observation.pods:
        is_earlier = label(pod, COMPONENT) != "keeper" and pass_number(pod) != child_names.trial
        is_own = owning_target(pod) == child_names.owning_target
        had_last_turn = observation.spec.baseline_target and label(pod, COMPONENT) in ("server", "worker")
        if (is_earlier if is_own else had_last_turn) and may_run(pod, observation.now):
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


def shared_resources(observation: Observation) -> set[str]:
    if observation.target.managed or not isinstance(observation.endpoint, Endpoint):
        return set()
    return observation.endpoint.shared_resources(observation.child_names.namespace)


def _await_shared_server(observation: Observation) -> Decision | None:
    if obstacle := why_not_ready(observation.endpoint):
        return wait_or_fail("Preparing", obstacle)
    return _acquire_lock(observation, shared_resources(observation), "uses the same server")


def _start_servers(observation: Observation, server: ManagedServer) -> Decision | None:
    pods = observation.own_pods("server")
    original = observation.original
    size = len(original.templates) if isinstance(original, Original) and not pods else groups.group_size(pods)
    count = server.replicas * size
    if 0 < len(pods) < count and not observation.own_locks:
        # All had a node once. The rest would now hold their GPUs while the target waits at the back of the queue.
        return fail(SERVER_DELETED)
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
        return replace(wait_or_fail("Preparing", obstacle), delete=observation.own_locks if all_placed else [])
    return None


def create_servers(observation: Observation, server: ManagedServer) -> Decision | None:
    """None while the pods that are missing wait for their leader's address."""
    child_names, original = observation.child_names, observation.original
    if isinstance(original, Wait | Failure):
        return wait_or_fail("Preparing", original)
    try:
        wanted = server_pods(child_names, observation.spec, server, original, observation.settings.is_ipv6)
    except BadInput as error:
        return fail(Failure(Reason.INVALID_SPEC, str(error)))
    kept = observation.own_pods("keeper")
    if observation.spec.baseline_target and not kept:  # On the same node, the hardware is no cause of a difference.
        kept = [pod for pod in observation.pods if label(pod, COMPONENT) == "keeper"]
    wanted = keepers.on_kept_nodes(wanted, kept, server)
    missing = groups.creatable(wanted, observation.own_pods("server"))
    return Decision("Preparing", create=missing, planned_servers=wanted) if missing else None
