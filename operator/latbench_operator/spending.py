"""What a target has used of the budget, and what it may use. The status holds the start, so a restart loses nothing."""

from latbench.driver import Allowance
from latbench.result.spend import Spend
from latbench.verdict.budget import allowance_for, spend_until
from latbench_operator.names import parse_time
from latbench_operator.observation import Observation
from latbench_operator.pods.state import gpu_count, is_live, is_placed, main_container, termination, true_since


def _since(observation: Observation) -> float | None:
    status, now = observation.status, observation.now
    later_pass = status.repeat or status.trial
    held_before_s = later_pass.held_seconds if later_pass else 0
    # A later trial or a repeat goes on from what the earlier ones used. Its wait for GPUs does not count.
    waiting = ("Queued", "Preparing") if observation.target.managed else ("Queued", "Preparing", "Starting")
    if status.spend and not (held_before_s and status.phase in waiting):
        return status.spend.since
    if observation.target.managed:
        placed = filter(is_placed, observation.own_pods("server"))
        starts = [true_since(pod, "PodScheduled") or now for pod in placed]
        return min(starts, default=now).timestamp() - held_before_s if starts or held_before_s else None
    return now.timestamp() - held_before_s if status.phase == "Running" or held_before_s else None


def _until(observation: Observation) -> float:
    """Earlier than now if the servers or the load ended while the operator was away."""
    now, channel = observation.now, observation.channel
    if not observation.target.managed:
        return channel.progress.at if channel.finished and channel.progress and channel.progress.at else now.timestamp()
    pods = observation.own_pods("server")
    ends = [now if is_live(pod) else parse_time(termination(pod).get("finishedAt")) or now for pod in pods]
    return max(ends, default=now).timestamp()


def held_s(observation: Observation) -> float:
    """How long the target has had its GPUs, over all its trials."""
    since = _since(observation)
    return _until(observation) - since if since else 0


def allowance(observation: Observation) -> Allowance:
    target, statuses = observation.target, observation.statuses
    seen = {status.name: status.spend.gpus or 0 for status in statuses if status.spend}
    pods = observation.own_pods("server") or filter(is_live, observation.target_pods)
    resource = target.managed.gpu_resource if target.managed else None
    gpus = sum(gpu_count(main_container(pod), resource) for pod in pods)
    seen[target.name] = max(gpus, seen.get(target.name, 0))
    finished = {each.name: each.spend for each in statuses if each.phase == "Done" and each.name != target.name}
    share = allowance_for(observation.spec, target, _since(observation), finished, seen)
    share.earlier_request_cost = observation.status.repeat.request_cost if observation.status.repeat else 0
    return share


def spend(observation: Observation) -> Spend:
    progress = observation.channel.progress or observation.status.progress
    return spend_until(_until(observation), allowance(observation), (progress and progress.request_cost) or 0)
