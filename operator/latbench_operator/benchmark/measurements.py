"""Reads a target's measurements, adds what only the operator knows, and seals them against further writes."""

from collections.abc import Iterator

from latbench.driver import Measurements
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.storage import pack_measurements, unpack_measurements
from latbench.reasons import ProblemKind
from latbench.result.run import Fault, Setup, TargetResult
from latbench.result.stage import Problem
from latbench.server_metrics.prometheus import with_prometheus_figures
from latbench_operator.benchmark.hosts import name_mesh, note_small_node
from latbench_operator.names import name_of
from latbench_operator.observation import Observation
from latbench_operator.pods.disruptions import mark_crash, mark_eviction, mark_server_exit
from latbench_operator.pods.replicas import with_crashes


def read_measurements(config_map: Object | None, target: str) -> Measurements | None:
    """Content that cannot be read becomes the target's error."""
    try:
        return unpack_measurements(config_map)
    except CannotMeasure as error:
        return Measurements(target=TargetResult(name=target, error=Fault(reason=error.reason, message=str(error))))


def _notes_on_unknowns(observation: Observation) -> Iterator[Problem]:
    """What the operator should have learned from the target's pods, and could not."""
    selector = "podSelector" if observation.target.pod_selector else observation.target.roles and "roles"
    if selector and not observation.channel.seen:
        message = (
            f"{selector} matched no ready pod, so restarts, evictions and the number of GPUs went unseen;"
            f" check it against `kubectl get pods -n {observation.child_names.namespace} --show-labels`"
        )
        yield Problem.of(ProblemKind.PODS_NOT_FOUND, message)


def _add_setup(target: TargetResult, from_pods: Setup) -> None:
    known = {key: value for key, value in from_pods if value != Setup.model_fields[key].default}
    target.setup = setup = target.setup.model_copy(update=known)
    if setup.cold_start and setup.first_request_ms is not None:
        setup.cold_start.first_request_seconds = round(setup.first_request_ms / 1000, 3)


def _add_disruptions(observation: Observation, target: TargetResult) -> None:
    channel = observation.channel
    for server in observation.own_pods("server"):
        mark_server_exit(target, server)
    pods = {pod["metadata"]["uid"]: pod for pod in observation.target_pods}
    for name, replica in channel.seen.items():
        if replica.uid in pods:  # A kubelet may report a crash only after the coordinator has finished.
            replica = with_crashes(replica, pods[replica.uid], observation.last_observed_at)
        if replica.downtime:
            mark_crash(target, name, replica.downtime)
    if channel.target_state and channel.target_state.eviction:
        mark_eviction(target, channel.target_state.eviction)


def seal_measurements(api: Api, observation: Observation) -> None:
    """The ConfigMap becomes immutable, so that neither a second operator nor a coordinator's late save undoes this."""
    measurements, config_map = observation.measurements, observation.measurements_config_map
    assert measurements and config_map
    namespace, target = observation.child_names.namespace, measurements.target
    _add_setup(target, observation.channel.setup or Setup())
    _add_disruptions(observation, target)
    if target.stages:
        target.problems += _notes_on_unknowns(observation)
        note_small_node(target)
        has_pods = observation.channel.seen or observation.target.pod_selector or observation.target.roles
        if has_pods and not target.setup.gpus_per_replica:
            target.gpu_count_unknown = True
    if prometheus := observation.settings.prometheus:
        seen, state = observation.channel.seen, observation.channel.target_state
        pods = [name for name, replica in seen.items() if replica.has_api]
        workers, roles = seen.keys() - pods, state.roles if state else None
        measurements.target = with_prometheus_figures(target, prometheus, namespace, pods, workers, roles)
    if not observation.target.managed:  # A managed server's port is kept out of the mesh.
        name_mesh(measurements.target, observation.target_pods, is_sent_to_pods=bool(observation.target.deployment))
    seal = {"immutable": True, "metadata": {"resourceVersion": config_map["metadata"]["resourceVersion"]}}
    api.patch("ConfigMap", namespace, name_of(config_map), pack_measurements(measurements) | seal)
