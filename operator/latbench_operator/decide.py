"""The next step for one target: a pure function of what was observed."""

from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.kube.channel import ControlChannel
from latbench_operator import locks
from latbench_operator.benchmark.observe import Observation
from latbench_operator.manifests import load_pods
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import COMPONENT, label, name_of, reference
from latbench_operator.pods import diagnosis
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.pods.endpoints import Endpoint, missing, unready
from latbench_operator.pods.state import is_placed, is_ready, main_container
from latbench_operator.step import Decision, fail
from latbench_operator.supervise import COORDINATOR_DELETED, SERVER_DELETED, lost_server, supervise

QUEUE_S = 24 * 3600
LOAD_POD_START_S = 10 * 60


def _absent(wanted: list[Object], present: list[Object]) -> list[Object]:
    return [body for body in wanted if name_of(body) not in map(name_of, present)]


def _queue(observation: Observation, resources: set[str], purpose: str) -> Decision | None:
    """None once it is this target's turn."""
    if not (own := observation.child_names.own(observation.tickets, "ticket")):
        return Decision("Queued", create=[locks.lock(observation.child_names, resources)])
    if not locks.has_place(own[0]):
        return Decision("Queued", patch=[locks.place_record(own[0])])
    if ahead := locks.ahead(own[0], observation.tickets):
        message = f"queued behind {locks.holder(ahead[0])}, which {purpose}"
        # Tickets are watched, and links are not.
        return Decision("Queued", Wait("Queued", message, QUEUE_S, polled=label(ahead[0], COMPONENT) == "link"))
    return None


def _start_servers(observation: Observation) -> Decision | None:
    """None once they are ready."""
    child_names, vllm = observation.child_names, observation.target.vllm
    assert vllm
    pods = child_names.own(observation.pods, "server")
    placed = len(pods) == vllm.replicas and all(map(is_placed, pods))
    if 0 < len(pods) < vllm.replicas and not child_names.own(observation.tickets, "ticket"):
        return fail(SERVER_DELETED)  # The group was placed, and would now hold GPUs from the back of the queue.
    # Two groups that each held some GPUs and waited for the rest would deadlock, so one group is placed at a time.
    if vllm.replicas > 1 and not placed and (decision := _queue(observation, {"*gpus"}, "is waiting for GPUs")):
        return decision
    if len(pods) < vllm.replicas:
        if vllm.from_deployment and not observation.deployment:
            return Decision("Preparing", missing("Deployment", child_names.namespace, vllm.from_deployment))
        try:
            return Decision(
                "Preparing",
                create=_absent(server_pods(child_names, observation.spec, vllm, observation.deployment), pods),
            )
        except BadInput as error:
            return fail(Wait("InvalidSpec", str(error), 0))
    if late := [pod for pod in pods if not is_ready(pod)]:
        wait = diagnosis.most_severe(late, vllm.scheduling_timeout.seconds, vllm.startup_timeout.seconds)
        return Decision("Preparing", wait, delete=child_names.own(observation.tickets, "ticket") if placed else [])
    return None


def _shared_things(observation: Observation) -> set[str]:
    if observation.target.vllm or not isinstance(observation.endpoint, Endpoint):
        return set()
    return observation.endpoint.shared_resources(observation.child_names.namespace)


def _await_server(observation: Observation) -> Decision | None:
    """None once the server is ready and no one else is measuring it."""
    if wait := unready(observation.endpoint):
        return Decision("Preparing", wait)
    return _queue(observation, _shared_things(observation), "uses the same server")


def _prepare(observation: Observation) -> Decision:
    unfinished = [status.name for status in observation.statuses if status.phase != "Done"]
    if observation.target.name not in unfinished[: observation.spec.parallelism]:
        return Decision(
            "Queued", Wait("Queued", f"waiting for its turn, as parallelism is {observation.spec.parallelism}", None)
        )
    if decision := _start_servers(observation) if observation.target.vllm else _await_server(observation):
        return decision
    # One target's load pods are placed at a time, for the same reason as groups of servers.
    if other := next((status.name for status in observation.statuses if status.phase == "Starting"), None):
        return Decision("Preparing", Wait("TakingTurns", f"waiting for the load pods of {other} to start", None))
    return Decision(
        "Starting", delete=observation.child_names.own(observation.tickets, "ticket") if observation.target.vllm else []
    )


def _start(observation: Observation) -> Decision:
    child_names, settings = observation.child_names, observation.settings
    # Built anew each time: the coordinator can write to the link, so no pod is made from what the link says.
    assignment = load_pods.assign(observation.spec, observation.target, settings)
    if not observation.channel_config_map:
        link = ControlChannel(benchmark=reference(child_names.benchmark), assignment=assignment)
        channel_config_map = (
            locks.holding(child_names.child("ConfigMap", "link"), _shared_things(observation)) | link.content()
        )
        return Decision("Starting", create=[child_names.child("ConfigMap", "measurements"), channel_config_map])
    coordinators, workers = (
        child_names.own(observation.pods, "coordinator"),
        child_names.own(observation.pods, "worker"),
    )
    if not coordinators:
        if workers:
            return fail(COORDINATOR_DELETED)
        return Decision(
            "Starting", create=load_pods.coordinator(child_names, assignment, settings, observation.channel_config_map)
        )
    if (address := coordinators[0]["status"].get("podIP")) and len(workers) < assignment.workers:
        # The operator may have been upgraded since it made the coordinator, and both must be of one version.
        settings = settings.model_copy(update={"image": main_container(coordinators[0])["image"]})
        wanted = [
            load_pods.worker(child_names, assignment, settings, index, address) for index in range(assignment.workers)
        ]
        return Decision("Starting", create=_absent(wanted, workers))
    if late := [pod for pod in coordinators + workers if not is_ready(pod)]:
        return Decision("Starting", diagnosis.most_severe(late, settings.scheduling_timeout.seconds, LOAD_POD_START_S))
    return Decision("Running")


def decide(observation: Observation) -> Decision:
    if observation.status.phase == "Running":
        return supervise(observation)
    if observation.spec.cancel:
        return Decision("Collecting")
    if observation.status.phase != "Starting":
        return _prepare(observation)
    return fail(end) if (end := lost_server(observation)) else _start(observation)
