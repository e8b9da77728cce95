"""Reads from the cluster what the state machine needs. Nothing is cached, so nothing is stale after a restart."""

from latbench.kube.api import Api, ApiError, Object
from latbench.kube.channel import ControlChannel
from latbench.server_metrics.prometheus import has_caught_up
from latbench.spec.target import InCluster, Target
from latbench_operator import locks
from latbench_operator.benchmark.measurements import read_measurements
from latbench_operator.benchmark.workloads import find_pods, nodes_of, pods_of, read_original, with_whole_groups
from latbench_operator.names import COMPONENT
from latbench_operator.observation import Observation
from latbench_operator.pods.endpoints import Endpoint, not_found
from latbench_operator.pods.roles import without_routers
from latbench_operator.pods.state import DEFAULT_PORT, api_port, is_ready, workload
from latbench_operator.state_machine.collecting import awaits_load_pods
from latbench_operator.waits import Failure, Reason, Wait


def _service_endpoint(api: Api, namespace: str, target: Target, wanted: InCluster) -> Endpoint | Wait | Failure:
    service = api.get("Service", namespace, wanted.name)
    if not service:
        return not_found("Service", namespace, wanted.name)
    spec = service["spec"]
    ports = spec.get("ports") or [{"port": wanted.port or DEFAULT_PORT}]
    port = api_port([port for port in ports if wanted.port in (None, port["port"])], "port")
    if not port:
        offered = ", ".join(str(port["port"]) for port in ports)
        message = f"Service {wanted.name} has ports {offered}; set service.port to one of them"
        return Failure(Reason.TARGET_NOT_FOUND, message)
    selector = spec.get("selector") if spec["type"] != "ExternalName" else None
    host = f"{wanted.name}.{namespace}.svc"
    # A headless Service neither balances requests nor maps its port, so its pods are addressed directly.
    is_headless = selector and spec.get("clusterIP") == "None"
    pod_port = port.get("targetPort", port["port"])
    if target.pod_selector or target.roles:
        number = pod_port if is_headless and isinstance(pod_port, int) else port["port"]
        return _behind_gateway(api, namespace, target, f"{wanted.scheme}://{host}:{number}")
    return Endpoint(
        pods=with_whole_groups(api, namespace, find_pods(api, namespace, selector)) if selector else [],
        url=None if is_headless else f"{wanted.scheme}://{host}:{port['port']}",
        needs_pods=bool(selector),
        scheme=wanted.scheme,
        port=pod_port,
        server_name=host,
    )


def _deployment_endpoint(api: Api, namespace: str, wanted: InCluster) -> Endpoint | Wait:
    deployment = api.get("Deployment", namespace, wanted.name)
    if not deployment:
        return not_found("Deployment", namespace, wanted.name)
    own = pods_of(api, "Deployment", deployment)
    return Endpoint(own, scheme=wanted.scheme, port=wanted.port, server_name=f"{wanted.name}.{namespace}.svc")


def _behind_gateway(api: Api, namespace: str, target: Target, url: str) -> Endpoint | Failure:
    """Requests go to the URL, and figures come from the pods that the target selects."""
    selectors = [target.roles.prefill, target.roles.decode] if target.roles else []
    if target.pod_selector:
        selectors = [target.pod_selector]
    try:
        pods = [pod for labels in selectors for pod in find_pods(api, namespace, labels)]
    except ApiError as error:
        if error.status != 400:
            raise
        return Failure(Reason.INVALID_SPEC, f"{'podSelector' if target.pod_selector else 'roles'}: {error}")
    pods = without_routers(with_whole_groups(api, namespace, pods))
    return Endpoint(pods, url, needs_pods=False, roles=target.roles)


def _endpoint(api: Api, namespace: str, target: Target, servers: list[Object]) -> Endpoint | Wait | Failure:
    if target.service:
        return _service_endpoint(api, namespace, target, target.service)
    if target.deployment:
        return _deployment_endpoint(api, namespace, target.deployment)
    return _behind_gateway(api, namespace, target, target.url) if target.url else Endpoint(servers)


def _wanted_replicas(api: Api, namespace: str, pods: list[Object]) -> int | None:
    workloads = set(map(workload, pods))
    if not all(kind in ("Deployment", "StatefulSet") for kind, _ in workloads):
        return None
    replicas = 0
    for kind, name in workloads:
        body = api.get(kind, namespace, name)
        if not body:
            return None
        replicas += body["spec"]["replicas"]
    return replicas


def _observe_measurements(api: Api, observation: Observation) -> None:
    child_names, prometheus = observation.child_names, observation.settings.prometheus
    config_map = api.get("ConfigMap", child_names.namespace, child_names.name("measurements"))
    if not config_map or config_map.get("immutable"):
        return
    observation.measurements_config_map = config_map
    observation.measurements = read_measurements(config_map, child_names.target)
    if observation.measurements and prometheus:
        target, pods = observation.measurements.target, list(observation.channel.seen)
        observation.prometheus_is_behind = not has_caught_up(target, prometheus, child_names.namespace, pods)


def observe(api: Api, observation: Observation) -> None:
    """Fills in the fields that the target's phase needs."""
    child_names, phase = observation.child_names, observation.status.phase
    namespace, managed = child_names.namespace, observation.target.managed
    if phase in ("Queued", "Preparing"):
        observation.locks = api.find("ConfigMap", namespace, locks.SELECTOR, metadata_only=True)
        if managed:
            observation.servers = api.find("Pod", namespace, f"{COMPONENT}=server")
        if managed and managed.original:
            observation.original = read_original(api, namespace, managed.original)
    else:
        observation.channel_config_map = api.get("ConfigMap", namespace, child_names.name("link"))
        observation.channel = ControlChannel.read(observation.channel_config_map or {})
    servers = observation.own_pods("server")
    if managed and phase == "Running":
        # The pods must be newer than the channel. Otherwise a load could be seen to finish, and a lost pod not be seen.
        servers = find_pods(api, namespace, child_names.labels("server"))
    observation.endpoint = _endpoint(api, namespace, observation.target, servers)
    if phase == "Running":
        observation.wanted_replicas = _wanted_replicas(api, namespace, observation.target_pods)
        if not observation.channel.setup:
            observation.nodes = list(nodes_of(api, list(filter(is_ready, observation.target_pods))).values())
    if phase == "Collecting" and not awaits_load_pods(observation):
        _observe_measurements(api, observation)
