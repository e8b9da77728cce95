"""The next step for one target: a pure function of what was observed."""

from dataclasses import dataclass, field, replace

from latbench.assignment import Eviction
from latbench.cluster.api import Object
from latbench.cluster.link import Link
from latbench.cluster.status import TargetPhase
from latbench.result.run import Fault
from latbench_operator import load_pods, tickets, trouble
from latbench_operator.children import name_of, reference
from latbench_operator.endpoints import Endpoint, missing
from latbench_operator.observe import View
from latbench_operator.pods import is_live, is_placed, is_ready, termination
from latbench_operator.provenance import setup_of
from latbench_operator.replicas import follow
from latbench_operator.servers import server_pods
from latbench_operator.trouble import Wait

QUEUE_S = 24 * 3600
TARGET_READY_S = 30 * 60
LATE_REPLICAS_S = 60
LOAD_POD_START_S = 10 * 60
CLAIM_S = 60
# How long the coordinator gets to save what it has, after a cancel or the loss of a pod.
WIND_DOWN_S = 20
_COORDINATOR_DELETED = Wait("CoordinatorLost", "the coordinator's pod was deleted", 0)
_UNCLAIMED = Wait(
    "ApiUnreachable",
    "the coordinator has not reached the Kubernetes API; allow that hop in any NetworkPolicy or mesh",
    CLAIM_S,
)


@dataclass(frozen=True)
class Step:
    phase: TargetPhase
    wait: Wait | None = None
    fault: Fault | None = None
    create: list[Object] = field(default_factory=list)
    delete: list[Object] = field(default_factory=list)
    tell: Link | None = None
    """A change to the link."""


def fail(wait: Wait) -> Step:
    return Step("Collecting", fault=wait.fault())


def _absent(wanted: list[Object], present: list[Object]) -> list[Object]:
    return [body for body in wanted if name_of(body) not in map(name_of, present)]


def _queue(view: View, things: set[str], purpose: str) -> Step | None:
    """None once it is this target's turn."""
    if not (own := view.family.own(view.tickets, "ticket")):
        return Step("Queued", create=[tickets.ticket(view.family, things)])
    if ahead := tickets.ahead(own[0], view.tickets):
        return Step("Queued", Wait("Queued", f"queued behind {tickets.holder(ahead[0])}, which {purpose}", QUEUE_S))
    return None


def _start_servers(view: View) -> Step | None:
    """None once they are ready."""
    family, vllm = view.family, view.target.vllm
    assert vllm
    pods = family.own(view.pods, "server")
    placed = len(pods) == vllm.replicas and all(map(is_placed, pods))
    # Two groups that each held some GPUs and waited for the rest would deadlock, so one group is placed at a time.
    if vllm.replicas > 1 and not placed and (step := _queue(view, {"*gpus"}, "is waiting for GPUs")):
        return step
    if len(pods) < vllm.replicas:
        if vllm.from_deployment and not view.deployment:
            return Step("Preparing", missing("Deployment", family.namespace, vllm.from_deployment))
        return Step("Preparing", create=_absent(server_pods(family, view.spec, vllm, view.deployment), pods))
    if unready := [pod for pod in pods if not is_ready(pod)]:
        wait = trouble.worst(unready, vllm.scheduling_timeout.seconds, vllm.startup_timeout.seconds)
        return Step("Preparing", wait, delete=family.own(view.tickets, "ticket") if placed else [])
    return None


def _unready(view: View) -> Wait | None:
    """Why the target cannot take the load yet, if it cannot."""
    if isinstance(endpoint := view.endpoint, Wait):
        return endpoint
    live, ready = sum(map(is_live, endpoint.pods)), sum(map(is_ready, endpoint.pods))
    if endpoint.needs_pods and not ready:
        message = f"none of its {live} pods is ready" if live else "it has no pods; check its selector and replicas"
        return Wait("TargetNotReady", message, TARGET_READY_S, polled=True)
    return None


def _await_server(view: View) -> Step | None:
    """None once the server is ready and no one else is measuring it."""
    if wait := _unready(view):
        return Step("Preparing", wait)
    assert isinstance(view.endpoint, Endpoint)
    return _queue(view, view.endpoint.shared_things(view.family.namespace), "uses the same server")


def _prepare(view: View) -> Step:
    unfinished = [status.name for status in view.statuses if status.phase != "Done"]
    if view.target.name not in unfinished[: view.spec.parallelism]:
        return Step("Queued", Wait("Queued", f"waiting for its turn, as parallelism is {view.spec.parallelism}", None))
    if step := _start_servers(view) if view.target.vllm else _await_server(view):
        return step
    # One target's load pods are placed at a time, for the same reason as groups of servers.
    if other := next((status.name for status in view.statuses if status.phase == "Starting"), None):
        return Step("Preparing", Wait("TakingTurns", f"waiting for the load pods of {other} to start", None))
    return Step("Starting", delete=view.family.own(view.tickets, "ticket") if view.target.vllm else [])


def _start(view: View) -> Step:
    family, settings = view.family, view.settings
    # Built anew each time: the coordinator can write to the link, so no pod is made from what the link says.
    assignment = load_pods.assign(view.spec, view.target, settings)
    if not view.link_map:
        link = Link(benchmark=reference(family.benchmark), assignment=assignment)
        config_maps = [family.child("ConfigMap", "measurements"), family.child("ConfigMap", "link") | link.content()]
        return Step("Starting", create=config_maps)
    coordinators, workers = family.own(view.pods, "coordinator"), family.own(view.pods, "worker")
    if not coordinators:
        if workers:
            return fail(_COORDINATOR_DELETED)
        return Step("Starting", create=load_pods.coordinator(family, assignment, settings, view.link_map))
    if (address := coordinators[0]["status"].get("podIP")) and len(workers) < assignment.workers:
        wanted = [load_pods.worker(family, assignment, settings, index, address) for index in range(assignment.workers)]
        return Step("Starting", create=_absent(wanted, workers))
    if unready := [pod for pod in coordinators + workers if not is_ready(pod)]:
        return Step("Starting", trouble.worst(unready, settings.scheduling_timeout.seconds, LOAD_POD_START_S))
    return Step("Running")


def _lost_coordinator(view: View) -> Wait | None:
    coordinators = view.family.own(view.pods, "coordinator")
    return trouble.ending(coordinators[0]) if coordinators else _COORDINATOR_DELETED


def _lost_worker(view: View) -> Wait | None:
    workers = view.family.own(view.pods, "worker")
    for pod in workers:
        if (end := trouble.ending(pod)) and termination(pod).get("exitCode") != 0:
            return end
    if view.link.assignment and len(workers) < view.link.assignment.workers:
        if (reason := view.status.reason or "").startswith("Worker"):  # Its pod told more while it was there.
            return Wait(reason, view.status.message or "", 0)
        return Wait("WorkerLost", "a worker's pod was deleted", 0)
    return None


def _lost_server(view: View) -> Wait | None:
    """Of a managed server, before the load. From then on the stages tell of it."""
    servers = view.family.own(view.pods, "server")
    if view.target.vllm and len(servers) < view.target.vllm.replicas:
        return Wait("ServerLost", "a server's pod was deleted", 0)
    return next(filter(None, map(trouble.ending, servers)), None)


def _news(view: View) -> Link:
    """What the coordinator should know now, and our notes."""
    endpoint = view.endpoint if isinstance(view.endpoint, Endpoint) else Endpoint()
    # The status holds the report that the last pass read, just before it looked at the pods.
    news = follow(endpoint, view.wanted_replicas, view.link, view.status.progress.at if view.status.progress else 0)
    if news.surroundings:
        news.surroundings.cancel = view.spec.cancel
    if not view.link.setup:
        news.setup = setup_of(list(filter(is_ready, endpoint.pods)), view.nodes, bool(view.target.vllm))
    return news


def _supervise(view: View, eviction: Eviction | None) -> Step:
    lost = _lost_worker(view)
    if eviction and not lost:
        lost = Wait(eviction.problem().kind, eviction.problem().message, 0)
    if view.link.finished:
        return Step("Collecting", fault=lost.fault() if lost else None)
    if end := _lost_coordinator(view):
        return Step("Collecting") if view.spec.cancel else fail(end)
    if view.spec.cancel:
        return Step("Running", Wait("Cancelling", "waiting for the load to stop", WIND_DOWN_S))
    if lost:
        return Step("Running", replace(lost, patience_s=WIND_DOWN_S))
    # A claim takes a moment in any run, so the wait is named only once it is odd.
    is_odd = view.status.reason == _UNCLAIMED.reason or (not view.status.reason and view.age_s > CLAIM_S / 4)
    if view.link.surroundings and not view.link.claim and is_odd:
        return Step("Running", _UNCLAIMED)
    return Step("Running")


def _hold(view: View) -> Step | None:
    """The last look before the first request. None lets the load begin."""
    if view.spec.cancel:
        return Step("Collecting")
    if end := _lost_server(view) or _lost_coordinator(view) or _lost_worker(view):
        return fail(end)
    if wait := _unready(view):
        return Step("Running", wait)
    live, ready = sum(map(is_live, view.target_pods)), sum(map(is_ready, view.target_pods))
    if ready < live and not (view.status.reason == "LateReplicas" and view.age_s > LATE_REPLICAS_S):
        return Step("Running", Wait("LateReplicas", f"{ready} of its {live} pods are ready", TARGET_READY_S))
    return None


def _run(view: View) -> Step:
    if not view.link_map:
        return fail(Wait("LinkLost", f"ConfigMap {view.family.name('link')} was deleted", 0))
    if not view.link.surroundings and (step := _hold(view)):
        return step
    news = _news(view)
    step = _supervise(view, news.surroundings.eviction if news.surroundings else None)
    changed = any(getattr(news, key) != getattr(view.link, key) for key in news.model_fields_set)
    return replace(step, tell=news) if changed else step


def decide(view: View) -> Step:
    if view.status.phase == "Running":
        return _run(view)
    if view.spec.cancel:
        return Step("Collecting")
    if view.status.phase != "Starting":
        return _prepare(view)
    return fail(end) if (end := _lost_server(view)) else _start(view)
