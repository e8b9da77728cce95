"""Follows a target's pods through a run: which of them serve, and whether one was taken away."""

from latbench.assignment import Eviction, Surroundings
from latbench.cluster.api import Object
from latbench.cluster.link import Link
from latbench_operator.children import moment, name_of
from latbench_operator.endpoints import Endpoint
from latbench_operator.pods import eviction, is_ready, true_since

# A deleted pod's address can go to anyone's pod, which must get no key. Nothing listens here.
_NOWHERE = "http://127.0.0.1:9"


def _is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"] or eviction(pod) is not None


def _left_after(pod: Object | None, looked_at: float) -> float:
    """A pod that is still there tells, to the second, when it was told to go."""
    if not pod:
        return looked_at
    if disrupted := true_since(pod, "DisruptionTarget"):
        return disrupted.timestamp()
    gone_by = moment(pod["metadata"].get("deletionTimestamp"))
    return gone_by.timestamp() - pod["metadata"].get("deletionGracePeriodSeconds", 0) if gone_by else looked_at


def _urls(endpoint: Endpoint, ready: dict[str, str], before: list[str]) -> list[str]:
    """With no pod ready, requests go on to the last ones, and fail as a user's would."""
    if endpoint.url or ready or not before:
        return [endpoint.url] if endpoint.url else list(ready.values())
    running = (pod for pod in endpoint.pods if pod["status"]["phase"] == "Running" and "podIP" in pod["status"])
    held = set(map(endpoint.pod_url, running))
    return [url for url in before if url in held] or [_NOWHERE]


def follow(endpoint: Endpoint, wanted: int | None, link: Link, looked_at: float) -> Link:
    """`wanted` is the replicas that the pods' workloads ask for, if known. The link describes the time `looked_at`."""
    before = link.surroundings or Surroundings(urls=[])
    pods = {pod["metadata"]["uid"]: pod for pod in sorted(endpoint.pods, key=name_of)}
    serving = [pod for pod in pods.values() if is_ready(pod) and not _is_leaving(pod)]
    counted = {name: uid for name, uid in link.seen.items() if uid}
    gone = {name: pods.get(uid) for name, uid in counted.items() if uid not in pods or _is_leaving(pods[uid])}
    scaled_in = (
        wanted is not None
        and 0 < wanted <= min(link.replicas, len(counted)) - len(gone)
        and all(eviction(pod) is None for pod in gone.values() if pod)
    )
    evictions = [Eviction(pod=name, after=_left_after(pod, looked_at)) for name, pod in gone.items() if not scaled_in]
    ready = {name_of(pod): endpoint.pod_url(pod) for pod in serving}
    surroundings = Surroundings(
        urls=_urls(endpoint, ready, before.urls),
        server_name=None if endpoint.url else endpoint.server_name,
        pods=ready,
        eviction=before.eviction or min(evictions, key=lambda one: one.after, default=None),
    )
    return Link(
        surroundings=surroundings,
        seen=link.seen | dict.fromkeys(gone, "") | {name_of(pod): pod["metadata"]["uid"] for pod in serving},
        replicas=max(link.replicas - len(gone), wanted or 0),
    )
