"""Completes a target's measurements with what only the operator knows."""

from collections.abc import Iterator

from latbench.driver import Measurements
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.storage import pack_measurements, unpack_measurements
from latbench.result.run import Fault, Setup, TargetResult
from latbench.result.stage import Problem
from latbench.server_metrics.prometheus import add_prometheus, caught_up
from latbench_operator.benchmark.observe import View
from latbench_operator.names import name_of
from latbench_operator.pods.disruptions import mark_crash, mark_eviction, note_end
from latbench_operator.pods.replicas import with_crashes
from latbench_operator.pods.state import may_run
from latbench_operator.step import Step

_PROMETHEUS_S = 70
_STOPPING_S = 30


def saved_in(config_map: Object | None, target: str) -> Measurements | None:
    try:
        return unpack_measurements(config_map)
    except CannotMeasure as error:
        return Measurements(target=TargetResult(name=target, error=Fault(reason=error.reason, message=str(error))))


def _unknowns(view: View, target: TargetResult) -> Iterator[Problem]:
    """What the operator was meant to see of the target's pods, and could not."""
    price = view.target.price
    if view.target.pod_selector and not view.link.seen:
        message = (
            "podSelector matched no ready pod, so restarts, evictions and the number of GPUs went unseen;"
            f" check it against `kubectl get pods -n {view.family.namespace} --show-labels`"
        )
        yield Problem(kind="PodsNotFound", effect="Note", message=message)
    expects_pods = bool(view.link.seen or view.target.pod_selector)
    if price and price.per_gpu_hour and not price.gpus and expects_pods and not target.setup.gpus_per_replica:
        message = "its pods do not show how many GPUs it uses, so its cost is not known; set price.gpus"
        yield Problem(kind="GpuCountUnknown", effect="Note", message=message)


def _add_pods(view: View, target: TargetResult) -> None:
    known = {key: value for key, value in view.link.setup or () if value != Setup.model_fields[key].default}
    target.setup = setup = target.setup.model_copy(update=known)
    if setup.cold_start and setup.first_request_ms is not None:
        setup.cold_start.first_request_seconds = round(setup.first_request_ms / 1000, 3)
    for server in view.family.own(view.pods, "server"):
        note_end(target, server)
    pods = {pod["metadata"]["uid"]: pod for pod in view.target_pods}
    for name, replica in view.link.seen.items():
        # A kubelet may report a crash only after the coordinator has finished.
        latest = with_crashes(replica, pods[replica.uid], view.looked_at) if replica.uid in pods else replica
        if latest.downtime:
            mark_crash(target, name, latest.downtime)
    if view.link.surroundings and view.link.surroundings.eviction:
        mark_eviction(target, view.link.surroundings.eviction)


def collect(api: Api, view: View) -> Step:
    """A managed server lives until this is done, so that Prometheus gets its last sample."""
    family, prometheus = view.family, view.settings.prometheus
    load_pods = family.own(view.pods, "coordinator") + family.own(view.pods, "worker")
    if not view.link.finished and view.age_s < _STOPPING_S and any(may_run(pod, view.now) for pod in load_pods):
        return Step("Collecting")
    config_map = api.get("ConfigMap", family.namespace, family.name("measurements"))
    if not config_map or config_map.get("immutable") or not (saved := saved_in(config_map, family.target)):
        return Step("Done")
    _add_pods(view, saved.target)
    if saved.target.stages:
        saved.target.problems += _unknowns(view, saved.target)
    if prometheus:
        scope = (prometheus, family.namespace, list(view.link.seen))
        if view.age_s < _PROMETHEUS_S and not caught_up(saved.target, *scope):
            return Step("Collecting")
        saved.target = add_prometheus(saved.target, *scope)
    # Sealed, so that neither a second operator nor a coordinator's late save undoes this.
    sealed = {"immutable": True, "metadata": {"resourceVersion": config_map["metadata"]["resourceVersion"]}}
    api.patch("ConfigMap", family.namespace, name_of(config_map), pack_measurements(saved) | sealed)
    return Step("Done")
