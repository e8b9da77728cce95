"""Follows a target's pods through a run: which of them serve, which have crashed, and whether one was taken away."""

from latbench.driver import Eviction, TargetState
from latbench.kube.api import Object
from latbench.kube.channel import ControlChannel, Downtime, Replica
from latbench_operator.names import name_of, parse_time
from latbench_operator.pods.endpoints import Endpoint
from latbench_operator.pods.roles import has_api, role_of
from latbench_operator.pods.state import (
    eviction_cause,
    is_ready,
    main_status,
    node_silent_since,
    termination,
    true_since,
)

# Nothing listens here. A deleted pod's address can be given to anyone's pod, which must not get the API key.
_UNREACHABLE_URL = "http://127.0.0.1:9"
# Kubernetes notices a silent node within this time. After an outage of the API server, a sound node reports within it.
_NODE_GRACE_S = 60


def _is_leaving(pod: Object) -> bool:
    """A pod's status has a reason only when its node has stopped it, as for a shutdown."""
    return "deletionTimestamp" in pod["metadata"] or eviction_cause(pod) is not None or "reason" in pod["status"]


def _is_lost_with_its_node(pod: Object, endpoint: Endpoint, last_observed_at: float) -> bool:
    """Kubernetes evicts it only minutes later. Until then, the other replicas would pass for the whole target."""
    if not (silent_since := node_silent_since(pod)):
        return False
    is_bypassed = endpoint.url and any(map(is_ready, endpoint.pods))
    return bool(is_bypassed) or last_observed_at > silent_since.timestamp() + _NODE_GRACE_S


def _last_in_place_at(pod: Object | None, last_observed_at: float) -> float:
    """A pod that still exists shows, to the second, when it was told to stop."""
    if not pod:
        return last_observed_at
    if silent_since := node_silent_since(pod):
        return silent_since.timestamp() - _NODE_GRACE_S
    if disrupted_at := true_since(pod, "DisruptionTarget"):
        return disrupted_at.timestamp()
    if gone_by := parse_time(pod["metadata"].get("deletionTimestamp")):
        return gone_by.timestamp() - int(pod["metadata"].get("deletionGracePeriodSeconds", 0))
    return last_observed_at


def _exit_count(pod: Object) -> int:
    """How often the main container has stopped."""
    status = main_status(pod)
    restarts = int(status.get("restartCount", 0))
    return restarts if "running" in status.get("state", {}) else restarts + 1


def with_crashes(replica: Replica, pod: Object, last_observed_at: float) -> Replica:
    """The replica, with the downtime that its pod now shows."""
    if _is_leaving(pod):
        return replica
    downtime, exits = replica.downtime, _exit_count(pod)
    terminated = termination(pod) or termination(pod, "lastState")
    if exits > replica.crashes and terminated:
        crashed_at = parse_time(terminated.get("finishedAt"))
        if downtime:
            start = downtime.start
        elif crashed_at and exits == replica.crashes + 1:
            start = crashed_at.timestamp() + 1  # Kubernetes rounds down to the second.
        else:
            # The status keeps only the last crash. An earlier one may have come right after the last observation.
            start = last_observed_at
        how = "out of memory" if terminated.get("reason") == "OOMKilled" else f"exit code {terminated['exitCode']}"
        downtime = Downtime(how=how, start=start)
    ready_at = true_since(pod, "Ready")
    if downtime and not downtime.end and ready_at and not termination(pod):
        downtime = downtime.model_copy(update={"end": max(ready_at.timestamp(), downtime.start)})
    return replica.model_copy(update={"crashes": max(exits, replica.crashes), "downtime": downtime})


def _urls(endpoint: Endpoint, ready_urls: list[str], previous_urls: list[str]) -> list[str]:
    """With no pod ready, requests go on to the last ones, and fail as a user's would."""
    if endpoint.url:
        return [endpoint.url]
    if ready_urls or not previous_urls:
        return ready_urls
    running = [pod for pod in endpoint.pods if pod["status"]["phase"] == "Running" and "podIP" in pod["status"]]
    still_held = set(map(endpoint.pod_url, running))
    return [url for url in previous_urls if url in still_held] or [_UNREACHABLE_URL]


def _is_scale_in(gone: list[Object | None], replicas_before: int, wanted_replicas: int | None) -> bool:
    """Whether the pods went because their workload asks for fewer, which is no eviction."""
    if not wanted_replicas or any(pod and (eviction_cause(pod) is not None or node_silent_since(pod)) for pod in gone):
        return False
    return wanted_replicas <= replicas_before - len(gone)


def follow_replicas(
    endpoint: Endpoint, wanted_replicas: int | None, channel: ControlChannel, last_observed_at: float
) -> ControlChannel:
    """The update that brings the channel, which describes the pods at `last_observed_at`, up to the present."""
    before = channel.target_state or TargetState(urls=[])
    pods = {pod["metadata"]["uid"]: pod for pod in sorted(endpoint.pods, key=name_of)}
    serving = [pod for pod in pods.values() if is_ready(pod) and not _is_leaving(pod)]
    counted = {name: replica for name, replica in channel.seen.items() if replica.uid}

    seen = dict(channel.seen)
    gone: dict[str, Object | None] = {}
    for name, replica in counted.items():
        pod = pods.get(replica.uid)
        if pod and not _is_leaving(pod) and not _is_lost_with_its_node(pod, endpoint, last_observed_at):
            seen[name] = with_crashes(replica, pod, last_observed_at)
            if node_silent_since(pod):  # It keeps its share of the load, as it may only have lost the API server.
                serving.append(pod)
        else:
            seen[name] = replica.model_copy(update={"uid": None})
            gone[name] = pod
    for pod in serving:
        known = seen.get(name_of(pod), Replica())
        if not known.uid:
            seen[name_of(pod)] = Replica(
                uid=pod["metadata"]["uid"], crashes=_exit_count(pod), downtime=known.downtime, has_api=has_api(pod)
            )

    evictions = []
    if not _is_scale_in(list(gone.values()), min(channel.replicas, len(counted)), wanted_replicas):
        evictions = [Eviction(pod=name, after=_last_in_place_at(pod, last_observed_at)) for name, pod in gone.items()]
    pod_urls = {name_of(pod): endpoint.pod_url(pod) for pod in sorted(serving, key=name_of) if has_api(pod)}
    roles = {name_of(pod): role for pod in serving if (role := role_of(pod, endpoint.roles))}
    state = TargetState(
        urls=_urls(endpoint, list(pod_urls.values()), before.urls),
        server_name=None if endpoint.url else endpoint.server_name,
        pods=pod_urls,
        roles=before.roles | roles,
        eviction=before.eviction or min(evictions, key=lambda eviction: eviction.after, default=None),
    )
    replicas = max(channel.replicas - len(gone), wanted_replicas or 0)
    return ControlChannel(target_state=state, seen=seen, replicas=replicas)
