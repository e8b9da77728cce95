"""The next step for one target: a pure function of what was observed."""

from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.kube.channel import Link
from latbench_operator import locks
from latbench_operator.benchmark.observe import View
from latbench_operator.manifests import load_pods
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import COMPONENT, label, name_of, reference
from latbench_operator.pods import diagnosis
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.pods.endpoints import Endpoint, missing, unready
from latbench_operator.pods.state import is_placed, is_ready, main_container
from latbench_operator.step import Step, fail
from latbench_operator.supervise import COORDINATOR_DELETED, SERVER_DELETED, lost_server, supervise

QUEUE_S = 24 * 3600
LOAD_POD_START_S = 10 * 60


def _absent(wanted: list[Object], present: list[Object]) -> list[Object]:
    return [body for body in wanted if name_of(body) not in map(name_of, present)]


def _queue(view: View, things: set[str], purpose: str) -> Step | None:
    """None once it is this target's turn."""
    if not (own := view.family.own(view.tickets, "ticket")):
        return Step("Queued", create=[locks.ticket(view.family, things)])
    if not locks.has_place(own[0]):
        return Step("Queued", patch=[locks.place_record(own[0])])
    if ahead := locks.ahead(own[0], view.tickets):
        message = f"queued behind {locks.holder(ahead[0])}, which {purpose}"
        # Tickets are watched, and links are not.
        return Step("Queued", Wait("Queued", message, QUEUE_S, polled=label(ahead[0], COMPONENT) == "link"))
    return None


def _start_servers(view: View) -> Step | None:
    """None once they are ready."""
    family, vllm = view.family, view.target.vllm
    assert vllm
    pods = family.own(view.pods, "server")
    placed = len(pods) == vllm.replicas and all(map(is_placed, pods))
    if 0 < len(pods) < vllm.replicas and not family.own(view.tickets, "ticket"):
        return fail(SERVER_DELETED)  # The group was placed, and would now hold GPUs from the back of the queue.
    # Two groups that each held some GPUs and waited for the rest would deadlock, so one group is placed at a time.
    if vllm.replicas > 1 and not placed and (step := _queue(view, {"*gpus"}, "is waiting for GPUs")):
        return step
    if len(pods) < vllm.replicas:
        if vllm.from_deployment and not view.deployment:
            return Step("Preparing", missing("Deployment", family.namespace, vllm.from_deployment))
        try:
            return Step("Preparing", create=_absent(server_pods(family, view.spec, vllm, view.deployment), pods))
        except BadInput as error:
            return fail(Wait("InvalidSpec", str(error), 0))
    if late := [pod for pod in pods if not is_ready(pod)]:
        wait = diagnosis.worst(late, vllm.scheduling_timeout.seconds, vllm.startup_timeout.seconds)
        return Step("Preparing", wait, delete=family.own(view.tickets, "ticket") if placed else [])
    return None


def _shared_things(view: View) -> set[str]:
    if view.target.vllm or not isinstance(view.endpoint, Endpoint):
        return set()
    return view.endpoint.shared_things(view.family.namespace)


def _await_server(view: View) -> Step | None:
    """None once the server is ready and no one else is measuring it."""
    if wait := unready(view.endpoint):
        return Step("Preparing", wait)
    return _queue(view, _shared_things(view), "uses the same server")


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
        link_map = locks.holding(family.child("ConfigMap", "link"), _shared_things(view)) | link.content()
        return Step("Starting", create=[family.child("ConfigMap", "measurements"), link_map])
    coordinators, workers = family.own(view.pods, "coordinator"), family.own(view.pods, "worker")
    if not coordinators:
        if workers:
            return fail(COORDINATOR_DELETED)
        return Step("Starting", create=load_pods.coordinator(family, assignment, settings, view.link_map))
    if (address := coordinators[0]["status"].get("podIP")) and len(workers) < assignment.workers:
        # The operator may have been upgraded since it made the coordinator, and both must be of one version.
        settings = settings.model_copy(update={"image": main_container(coordinators[0])["image"]})
        wanted = [load_pods.worker(family, assignment, settings, index, address) for index in range(assignment.workers)]
        return Step("Starting", create=_absent(wanted, workers))
    if late := [pod for pod in coordinators + workers if not is_ready(pod)]:
        return Step("Starting", diagnosis.worst(late, settings.scheduling_timeout.seconds, LOAD_POD_START_S))
    return Step("Running")


def decide(view: View) -> Step:
    if view.status.phase == "Running":
        return supervise(view)
    if view.spec.cancel:
        return Step("Collecting")
    if view.status.phase != "Starting":
        return _prepare(view)
    return fail(end) if (end := lost_server(view)) else _start(view)
