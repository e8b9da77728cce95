"""Checks what can be known before a target's server takes a GPU. `latbench doctor -f` makes the same checks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from latbench.kube.api import Api, ApiError, Object
from latbench_operator.benchmark.children import create_child, refusal_of_child
from latbench_operator.manifests import load_pods
from latbench_operator.manifests.platforms import adapted
from latbench_operator.names import COMPONENT, label, name_of
from latbench_operator.observation import Observation
from latbench_operator.pods.state import main_container
from latbench_operator.precheck import nodes, quotas
from latbench_operator.precheck.pod import precheck_obstacle, precheck_pod
from latbench_operator.precheck.references import Reference, is_met_by, references
from latbench_operator.waits import Failure, Reason, Wait


@dataclass(frozen=True)
class Check:
    topic: str
    state: Literal["ok", "warn", "fail", "unknown"]
    found: str
    fix: str = ""
    obstacle: Wait | Failure | None = None
    """Set if it failed."""


def failed(topic: str, obstacle: Wait | Failure, fix: str = "") -> Check:
    with_fix = replace(obstacle, message=f"{obstacle.message}; {fix}") if fix else obstacle
    return Check(topic, "fail", obstacle.message, fix, with_fix)


def _unknown(topic: str, error: ApiError) -> Check:
    if error.status != 403:
        raise error
    return Check(topic, "unknown", str(error), "a cluster administrator can run this check")


def _planned_load_pods(observation: Observation) -> list[Object]:
    """The coordinator, and then the workers."""
    child_names, settings = observation.child_names, observation.settings
    config = load_pods.run_config(observation.spec, observation.target, settings)
    coordinator = load_pods.coordinator(child_names, config, settings, child_names.benchmark)[-1]
    if coordinator["spec"].get("serviceAccountName") == child_names.name("coordinator"):
        del coordinator["spec"]["serviceAccountName"]  # Admission refuses an account that does not exist yet.
    return [coordinator, *[load_pods.worker(child_names, config, settings, 0, "192.0.2.1")] * config.workers]


def _dry_run(api: Api, pod: Object) -> Object | Wait | Failure:
    """The pod as admission leaves it, or why it was refused."""
    try:
        return api.dry_run(pod)
    except ApiError as error:
        if error.is_outage:
            raise
        if other_pod := adapted(pod, str(error)):
            return _dry_run(api, other_pod)
        return refusal_of_child(pod, error)


def _shape(pod: Object) -> tuple[str, str]:
    """Pods of one shape are admitted alike, so one dry run serves for all."""
    return label(pod, COMPONENT), str([container.get("resources") for container in pod["spec"]["containers"]])


def _admission(api: Api, pods: list[Object]) -> tuple[Check, list[Object]]:
    """Also returns the pods as admitted, which is none unless all are."""
    admitted = {}
    for shape, pod in {_shape(pod): pod for pod in pods}.items():
        outcome = _dry_run(api, pod)
        if isinstance(outcome, Wait | Failure):
            return failed("Admission", outcome), []
        admitted[shape] = outcome
    return Check("Admission", "ok", "a dry run admits each pod"), [admitted[_shape(pod)] for pod in pods]


def _quotas(api: Api, namespace: str, pods: list[Object]) -> Iterator[Check]:
    try:
        found = api.find("ResourceQuota", namespace)
    except ApiError as error:
        yield _unknown("Quotas", error)
        return
    for quota in found:
        if not (lack := quotas.shortfall(quota, pods)):
            yield Check("Quotas", "ok", f"{name_of(quota)} has room for all the pods at once")
        elif lack.is_permanent:
            fix = "raise the quota, or ask for less in podTemplate"
            yield failed("Quotas", Failure(Reason.QUOTA_EXCEEDED, lack.message), fix)
        else:
            wait = Wait(Reason.QUOTA_EXCEEDED, lack.message, lacks_capacity=True, polled=True)
            yield failed("Quotas", wait, "raise the quota, or stop what uses it")


def _reference(api: Api, namespace: str, reference: Reference) -> Check:
    try:
        body = api.get(reference.kind, namespace, reference.name)
    except ApiError as error:
        return _unknown("References", error)
    if is_met_by(reference, body):
        return Check("References", "ok", f"{reference} exists")
    wait = Wait(Reason.MISSING_REFERENCE, f"namespace {namespace} has no {reference}", polled=True)
    return failed("References", wait, "create it")


def _room_for_load(observation: Observation, pods: list[Object], all_nodes: list[Object]) -> Check:
    if not (why := nodes.why_no_room(pods, all_nodes, "the load pods")):
        return Check("Nodes", "ok", "there are nodes large enough for the load pods")
    fix = "add a node without GPUs, or change the requests, affinity or tolerations in podTemplate"
    if nodes.may_grow(all_nodes):
        return Check("Nodes", "warn", why, f"unless an autoscaler adds one, {fix}")
    wait = Wait(Reason.UNSCHEDULABLE, why, observation.settings.scheduling_timeout.seconds, polled=True)
    return failed("Nodes", wait, fix)


def _room_for_servers(servers: list[Object], all_nodes: list[Object]) -> Check:
    """Never an obstacle: a server that waits for a node holds no GPU, and the scheduler explains it better."""
    if not (why := nodes.why_no_room(servers, all_nodes, "the server's pods")):
        return Check("Nodes", "ok", "there are nodes large enough for the server")
    fix = "check nodeSelector, tolerations and gpus"
    if nodes.may_grow(all_nodes):
        return Check("Nodes", "warn", why, f"unless an autoscaler adds one, {fix}")
    return Check("Nodes", "fail", why, fix)


def _driver(observation: Observation, server: Object, all_nodes: list[Object]) -> Check:
    assert observation.target.managed
    launch, image = observation.target.managed.launch, main_container(server)["image"]
    if not (needed := nodes.min_driver(server, launch)):
        return Check("Driver", "unknown", f"which driver {image} needs, as it is set up, is not known")
    drivers = nodes.drivers_for(server, all_nodes)
    needs = f"{image} needs NVIDIA's driver {needed} or later"
    too_old = [f"node {node} has {major}" for node, major in drivers.items() if major and major < needed]
    if too_old and len(too_old) == len(drivers):
        return failed(
            "Driver", Failure(Reason.DRIVER_TOO_OLD, f"{needs}, and {too_old[0]}"), nodes.driver_advice(launch)
        )
    if too_old:
        return Check("Driver", "warn", f"{needs}, and {too_old[0]}", "keep the server off it with nodeSelector")
    if not drivers or None in drivers.values():
        return Check("Driver", "unknown", f"{needs}, and no label gives the version on each of its nodes")
    return Check("Driver", "ok", f"{needs}, which its nodes have")


def _nodes(api: Api, observation: Observation, pods: list[Object]) -> Iterator[Check]:
    try:
        all_nodes = [node for node in api.find("Node", None) if node["status"].get("allocatable")]
    except ApiError as error:
        yield _unknown("Nodes", error)
        return
    if not all_nodes:
        yield Check("Nodes", "unknown", "no node reports its size")
        return
    servers = [pod for pod in pods if label(pod, COMPONENT) == "server"]
    if servers:
        yield _driver(observation, servers[0], all_nodes)
        yield _room_for_servers(servers, all_nodes)
    yield _room_for_load(observation, [pod for pod in pods if pod not in servers], all_nodes)


def checks(api: Api, observation: Observation, servers: list[Object], *, read_secrets: bool) -> Iterator[Check]:
    """These change nothing in the cluster. `servers` are the pods that the target would create."""
    namespace, pods = observation.child_names.namespace, servers + _planned_load_pods(observation)
    admission, admitted = _admission(api, pods)
    yield admission
    # Admission adds references of its own, such as the cluster's CA, and a webhook may create them with the pod.
    for reference in references(observation.spec, observation.target, pods):
        if read_secrets or reference.kind != "Secret":
            yield _reference(api, namespace, reference)
    if admitted:
        # A precheck pod that a sidecar keeps running is in the quota's use already, and a worker will take its place.
        is_running = any(pod["status"]["phase"] == "Running" for pod in observation.own_pods("precheck"))
        yield from _quotas(api, namespace, admitted[:-1] if is_running else admitted)
        yield from _nodes(api, observation, admitted)


def precheck(api: Api, observation: Observation, servers: list[Object]) -> Wait | Failure | None:
    """Why the target's first servers may not be created yet. Starts the precheck pod, and removes it afterwards."""
    precheck_pods = observation.own_pods("precheck")
    if observation.own_pods("server"):
        for pod in precheck_pods:
            api.delete(pod)
        return None
    if not servers:
        return None
    scheduling_s = observation.settings.scheduling_timeout.seconds
    if precheck_pods and (obstacle := precheck_obstacle(precheck_pods[0], scheduling_s)):
        return obstacle
    # The checks are repeated after the precheck pod, as another target may have taken the quota meanwhile.
    obstacles = [check.obstacle for check in checks(api, observation, servers, read_secrets=False) if check.obstacle]
    if obstacles:
        return min(obstacles, key=lambda found: found.timeout_s if isinstance(found, Wait) else 0)
    if precheck_pods:
        return None
    planned = _planned_load_pods(observation)
    pod = precheck_pod(
        observation.child_names, planned[-1], references(observation.spec, observation.target, servers + planned)
    )
    return create_child(api, pod) or Wait(
        Reason.SCHEDULING, f"precheck pod {name_of(pod)} is waiting for the scheduler"
    )
