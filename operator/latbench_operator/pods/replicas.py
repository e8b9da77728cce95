"""Follows a target's pods through a run: which of them serve, and whether one was taken away."""

from latbench.driver import Eviction, TargetState
from latbench.kube.api import Object
from latbench.kube.channel import ControlChannel, Downtime, Replica
from latbench_operator.names import name_of, parse_time
from latbench_operator.pods.endpoints import Endpoint
from latbench_operator.pods.state import eviction, is_ready, main_status, termination, true_since

# A deleted pod's address can go to anyone's pod, which must get no key. Nothing listens here.
_NOWHERE = "http://127.0.0.1:9"


def _is_leaving(pod: Object) -> bool:
    """A pod has a reason only when its node has stopped it, as for a shutdown."""
    return "deletionTimestamp" in pod["metadata"] or eviction(pod) is not None or "reason" in pod["status"]


def _left_after(pod: Object | None, looked_at: float) -> float:
    """A pod that is still there tells, to the second, when it was told to go."""
    if not pod:
        return looked_at
    if disrupted := true_since(pod, "DisruptionTarget"):
        return disrupted.timestamp()
    gone_by = parse_time(pod["metadata"].get("deletionTimestamp"))
    return gone_by.timestamp() - pod["metadata"].get("deletionGracePeriodSeconds", 0) if gone_by else looked_at


def _deaths(pod: Object) -> int:
    status = main_status(pod)
    return int(status.get("restartCount", 0)) + ("running" not in status.get("state", {}))


def with_crashes(replica: Replica, pod: Object, looked_at: float) -> Replica:
    """A pod's status keeps only its last crash, so any before it may have come right after the last look."""
    downtime, deaths = replica.downtime, _deaths(pod)
    if _is_leaving(pod):
        return replica
    if deaths > replica.deaths and (end := termination(pod) or termination(pod, "lastState")):
        crashed = parse_time(end.get("finishedAt")) if deaths == replica.deaths + 1 else None
        start = crashed.timestamp() + 1 if crashed else looked_at  # Kubernetes rounds down to the second.
        how = "out of memory" if end.get("reason") == "OOMKilled" else f"exit code {end['exitCode']}"
        downtime = Downtime(how=how, start=downtime.start if downtime else start)
    if downtime and not downtime.end and not termination(pod) and (ready := true_since(pod, "Ready")):
        downtime = downtime.model_copy(update={"end": max(ready.timestamp(), downtime.start)})
    return Replica(uid=replica.uid, deaths=max(deaths, replica.deaths), downtime=downtime)


def _urls(endpoint: Endpoint, ready: dict[str, str], before: list[str]) -> list[str]:
    """With no pod ready, requests go on to the last ones, and fail as a user's would."""
    if endpoint.url or ready or not before:
        return [endpoint.url] if endpoint.url else list(ready.values())
    running = (pod for pod in endpoint.pods if pod["status"]["phase"] == "Running" and "podIP" in pod["status"])
    held = set(map(endpoint.pod_url, running))
    return [url for url in before if url in held] or [_NOWHERE]


def follow(endpoint: Endpoint, wanted: int | None, link: ControlChannel, looked_at: float) -> ControlChannel:
    """`wanted` is the replicas that the pods' workloads ask for, if known. The link describes the time `looked_at`."""
    before = link.surroundings or TargetState(urls=[])
    pods = {pod["metadata"]["uid"]: pod for pod in sorted(endpoint.pods, key=name_of)}
    serving = [pod for pod in pods.values() if is_ready(pod) and not _is_leaving(pod)]
    counted = {name: replica.uid for name, replica in link.seen.items() if replica.uid}
    gone = {name: pods.get(uid) for name, uid in counted.items() if uid not in pods or _is_leaving(pods[uid])}
    scaled_in = (
        wanted is not None
        and 0 < wanted <= min(link.replicas, len(counted)) - len(gone)
        and all(eviction(pod) is None for pod in gone.values() if pod)
    )
    evictions = [Eviction(pod=name, after=_left_after(pod, looked_at)) for name, pod in gone.items() if not scaled_in]
    ready = {name_of(pod): endpoint.pod_url(pod) for pod in serving}
    surroundings = TargetState(
        urls=_urls(endpoint, ready, before.urls),
        server_name=None if endpoint.url else endpoint.server_name,
        pods=ready,
        eviction=before.eviction or min(evictions, key=lambda one: one.after, default=None),
    )
    seen = link.seen | {name: link.seen[name].model_copy(update={"uid": None}) for name in gone}
    seen |= {name: with_crashes(seen[name], pods[uid], looked_at) for name, uid in counted.items() if name not in gone}
    for pod in serving:
        if not (known := seen.get(name_of(pod), Replica())).uid:
            seen[name_of(pod)] = Replica(uid=pod["metadata"]["uid"], deaths=_deaths(pod), downtime=known.downtime)
    return ControlChannel(surroundings=surroundings, seen=seen, replicas=max(link.replicas - len(gone), wanted or 0))
