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
from latbench_operator.names import ChildNames, name_of
from latbench_operator.observation import Observation
from latbench_operator.pods.disruptions import mark_crash, mark_eviction, mark_server_exit
from latbench_operator.pods.replicas import with_crashes
from latbench_operator.waits import Failure, Reason

_LOST = Failure(Reason.MEASUREMENTS_LOST, "the ConfigMap with its measurements was deleted or emptied")
_INTERRUPTED = Failure(
    Reason.INTERRUPTED, "the load stopped early, on a cancel that was taken back or with no API server"
)


def read_measurements(config_map: Object | None, target: str) -> Measurements | None:
    """Content that cannot be read becomes the target's error."""
    try:
        return unpack_measurements(config_map)
    except CannotMeasure as error:
        return Measurements(target=TargetResult(name=target, error=Fault(reason=error.reason, message=str(error))))


def _target_error(saved: Measurements, is_sealed: bool, known: Fault | None, cancelled: bool) -> Fault | None:
    """A target that was measured to its end and sealed has no error, whatever became of its pods afterwards."""
    if saved.finished and is_sealed and not saved.cancelled and not saved.target.error:
        return None
    if error := known or saved.target.error:
        return error
    if cancelled:
        return None
    return _INTERRUPTED.fault() if saved.cancelled else _LOST.fault()


def stored_measurements(api: Api, child_names: ChildNames, error: Fault | None, cancelled: bool) -> Measurements:
    """What a target that is Done has left, with its final error. `error` is the one in its status."""
    name = child_names.target
    config_map = api.get("ConfigMap", child_names.namespace, child_names.name("measurements")) or {}
    saved = read_measurements(config_map, name) or Measurements(target=TargetResult(name=name))
    error = _target_error(saved, config_map.get("immutable", False), error, cancelled)
    saved.target = saved.target.model_copy(update={"name": name, "error": error})
    return saved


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
