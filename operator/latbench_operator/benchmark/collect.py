"""Completes a target's measurements with what only the operator knows."""

from collections.abc import Iterator

from latbench.driver import Measurements
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.storage import pack_measurements, unpack_measurements
from latbench.result.run import Fault, Setup, TargetResult
from latbench.result.stage import Problem
from latbench.server_metrics.prometheus import add_prometheus, caught_up
from latbench_operator.benchmark.observe import Observation
from latbench_operator.names import name_of
from latbench_operator.pods.disruptions import mark_crash, mark_eviction, note_end
from latbench_operator.pods.replicas import with_crashes
from latbench_operator.pods.state import may_run
from latbench_operator.step import Decision

_PROMETHEUS_S = 70
_STOPPING_S = 30


def saved_in(config_map: Object | None, target: str) -> Measurements | None:
    try:
        return unpack_measurements(config_map)
    except CannotMeasure as error:
        return Measurements(target=TargetResult(name=target, error=Fault(reason=error.reason, message=str(error))))


def _unknowns(observation: Observation, target: TargetResult) -> Iterator[Problem]:
    """What the operator was meant to see of the target's pods, and could not."""
    price = observation.target.price
    if observation.target.pod_selector and not observation.link.seen:
        message = (
            "podSelector matched no ready pod, so restarts, evictions and the number of GPUs went unseen;"
            f" check it against `kubectl get pods -n {observation.child_names.namespace} --show-labels`"
        )
        yield Problem(kind="PodsNotFound", effect="Note", message=message)
    expects_pods = bool(observation.link.seen or observation.target.pod_selector)
    if price and price.per_gpu_hour and not price.gpus and expects_pods and not target.setup.gpus_per_replica:
        message = "its pods do not show how many GPUs it uses, so its cost is not known; set price.gpus"
        yield Problem(kind="GpuCountUnknown", effect="Note", message=message)


def _add_pods(observation: Observation, target: TargetResult) -> None:
    known = {key: value for key, value in observation.link.setup or () if value != Setup.model_fields[key].default}
    target.setup = setup = target.setup.model_copy(update=known)
    if setup.cold_start and setup.first_request_ms is not None:
        setup.cold_start.first_request_seconds = round(setup.first_request_ms / 1000, 3)
    for server in observation.child_names.own(observation.pods, "server"):
        note_end(target, server)
    pods = {pod["metadata"]["uid"]: pod for pod in observation.target_pods}
    for name, replica in observation.link.seen.items():
        # A kubelet may report a crash only after the coordinator has finished.
        latest = with_crashes(replica, pods[replica.uid], observation.looked_at) if replica.uid in pods else replica
        if latest.downtime:
            mark_crash(target, name, latest.downtime)
    if observation.link.surroundings and observation.link.surroundings.eviction:
        mark_eviction(target, observation.link.surroundings.eviction)


def collect(api: Api, observation: Observation) -> Decision:
    """A managed server lives until this is done, so that Prometheus gets its last sample."""
    child_names, prometheus = observation.child_names, observation.settings.prometheus
    load_pods = child_names.own(observation.pods, "coordinator") + child_names.own(observation.pods, "worker")
    if (
        not observation.link.finished
        and observation.age_s < _STOPPING_S
        and any(may_run(pod, observation.now) for pod in load_pods)
    ):
        return Decision("Collecting")
    config_map = api.get("ConfigMap", child_names.namespace, child_names.name("measurements"))
    if not config_map or config_map.get("immutable") or not (saved := saved_in(config_map, child_names.target)):
        return Decision("Done")
    _add_pods(observation, saved.target)
    if saved.target.stages:
        saved.target.problems += _unknowns(observation, saved.target)
    if prometheus:
        scope = (prometheus, child_names.namespace, list(observation.link.seen))
        if observation.age_s < _PROMETHEUS_S and not caught_up(saved.target, *scope):
            return Decision("Collecting")
        saved.target = add_prometheus(saved.target, *scope)
    # Sealed, so that neither a second operator nor a coordinator's late save undoes this.
    sealed = {"immutable": True, "metadata": {"resourceVersion": config_map["metadata"]["resourceVersion"]}}
    api.patch("ConfigMap", child_names.namespace, name_of(config_map), pack_measurements(saved) | sealed)
    return Decision("Done")
