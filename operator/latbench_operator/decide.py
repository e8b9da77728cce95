"""The next step for one target: a pure function of what was observed."""

from dataclasses import dataclass, field, replace

from latbench.cluster.api import Object
from latbench.cluster.link import Link
from latbench.cluster.status import TargetPhase
from latbench.planning import sizing
from latbench.result.run import Fault
from latbench_operator import load_pods, tickets, trouble
from latbench_operator.children import RUN, TARGET, label, name_of
from latbench_operator.endpoints import Endpoint, follow, missing
from latbench_operator.observe import View
from latbench_operator.pods import is_live, is_placed, is_ready, main_status
from latbench_operator.provenance import setup_of
from latbench_operator.servers import server_pods
from latbench_operator.trouble import Wait

QUEUE_S = 24 * 3600
TARGET_READY_S = 30 * 60
LATE_REPLICAS_S = 60
LOAD_POD_START_S = 10 * 60
OVERRUN_S = 15 * 60
# How long the coordinator gets to save what it has, after a cancel or the loss of a worker.
WIND_DOWN_S = 20


@dataclass(frozen=True)
class Step:
    phase: TargetPhase
    wait: Wait | None = None
    fault: Fault | None = None
    create: list[Object] = field(default_factory=list)
    delete: list[Object] = field(default_factory=list)
    tell: Link | None = None
    """A change to the link."""


def _fail(wait: Wait) -> Step:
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


def _await_server(view: View) -> Step | None:
    """None once the server is ready and no one else is measuring it."""
    if isinstance(endpoint := view.endpoint, Wait):
        return Step("Preparing", endpoint)
    live, ready = sum(map(is_live, endpoint.pods)), sum(map(is_ready, endpoint.pods))
    if endpoint.needs_pods and not ready:
        message = f"none of its {live} pods is ready" if live else "it has no pods; check its selector and replicas"
        return Step("Preparing", Wait("TargetNotReady", message, TARGET_READY_S))
    waited = view.status.reason == "LateReplicas" and view.age_s > LATE_REPLICAS_S
    if ready < live and not waited and not view.family.own(view.tickets, "ticket"):
        return Step("Preparing", Wait("LateReplicas", f"{ready} of its {live} pods are ready", TARGET_READY_S))
    return _queue(view, endpoint.shared_things(view.family.namespace), "uses the same server")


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
        link = Link(benchmark=name_of(family.benchmark), assignment=assignment)
        config_maps = [family.child("ConfigMap", "measurements"), family.child("ConfigMap", "link") | link.content()]
        return Step("Starting", create=config_maps)
    coordinators, workers = family.own(view.pods, "coordinator"), family.own(view.pods, "worker")
    if not coordinators:
        if workers:
            return _fail(Wait("CoordinatorLost", "the coordinator's pod was deleted", 0))
        return Step("Starting", create=load_pods.coordinator(family, assignment, settings, view.link_map))
    if (address := coordinators[0]["status"].get("podIP")) and len(workers) < assignment.workers:
        wanted = [load_pods.worker(family, assignment, settings, index, address) for index in range(assignment.workers)]
        return Step("Starting", create=_absent(wanted, workers))
    if unready := [pod for pod in coordinators + workers if not is_ready(pod)]:
        return Step("Starting", trouble.worst(unready, settings.scheduling_timeout.seconds, LOAD_POD_START_S))
    return Step("Running")


def _lost_worker(view: View) -> Wait | None:
    workers = view.family.own(view.pods, "worker")
    for pod in workers:
        if (end := trouble.ending(pod)) and main_status(pod).get("state", {}).get("terminated", {}).get(
            "exitCode"
        ) != 0:
            return end
    if view.link.assignment and len(workers) < view.link.assignment.workers:
        return Wait("WorkerLost", "a worker's pod was deleted", 0)
    return None


def _news(view: View) -> Link | None:
    """What has changed around the run since the coordinator was last told."""
    link = view.link
    if isinstance(endpoint := view.endpoint, Wait):
        endpoint = Endpoint()
    news = follow(endpoint, link, view.spec.cancel)
    if not link.setup:
        news.setup = setup_of(list(filter(is_ready, endpoint.pods)), view.nodes, bool(view.target.vllm))
    return news if any(getattr(news, key) != getattr(link, key) for key in news.model_fields_set) else None


def _run(view: View) -> Step:
    lost = _lost_worker(view)
    if view.link.finished:
        return Step("Collecting", fault=lost.fault() if lost else None)
    if not view.link_map:
        return _fail(Wait("LinkLost", f"ConfigMap {view.family.name('link')} was deleted", 0))
    coordinators = view.family.own(view.pods, "coordinator")
    if not coordinators:
        return _fail(Wait("CoordinatorLost", "the coordinator's pod was deleted", 0))
    if end := trouble.ending(coordinators[0]):
        return _fail(end)
    news = _news(view)
    if news and news.surroundings and not news.surroundings.urls:
        return Step("Running", Wait("TargetNotReady", "its pods went away before the load began", LATE_REPLICAS_S))
    if view.spec.cancel:
        return Step("Running", Wait("Cancelling", "waiting for the load to stop", WIND_DOWN_S), tell=news)
    if lost:
        return Step("Running", replace(lost, patience_s=WIND_DOWN_S), tell=news)
    if view.age_s > (longest_s := sizing.longest_s(view.spec) + OVERRUN_S):
        return _fail(Wait("DeadlineExceeded", f"the coordinator has not finished after {longest_s:.0f}s", 0))
    return Step("Running", tell=news)


def decide(view: View) -> Step:
    if view.status.phase == "Running":
        return _run(view)
    if view.spec.cancel:
        return Step("Collecting")
    if view.status.phase != "Starting":
        return _prepare(view)
    ends = filter(None, map(trouble.ending, view.family.own(view.pods, "server")))
    return _fail(end) if (end := next(ends, None)) else _start(view)


def within_patience(view: View, step: Step) -> Step:
    """Turns a wait that has lasted too long into the target's fault."""
    if not step.wait:
        return step
    if step.phase == "Starting":
        rivals = [status.name for status in view.statuses if status.phase in ("Running", "Collecting")]
    else:
        own = (view.family.labels("server")[RUN], view.target.name)
        placed = (pod for pod in view.servers if is_placed(pod) and pod["status"]["phase"] in ("Pending", "Running"))
        rivals = [tickets.holder(pod) for pod in placed if (label(pod, RUN), label(pod, TARGET)) != own]
    wait = trouble.in_turn(step.wait, rivals)
    waited_s = view.age_s if (step.phase, wait.reason) == (view.status.phase, view.status.reason) else 0
    if wait.patience_s is None or waited_s < wait.patience_s:
        return replace(step, wait=wait)
    return Step("Collecting") if wait.reason == "Cancelling" else _fail(wait)
