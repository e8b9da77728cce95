"""One pass over one benchmark: advance each target, and write the status once. Any pass can be repeated."""

import math
from datetime import UTC, datetime

from latbench.errors import BadInput
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import BenchmarkStatus, TargetStatus, status_of
from latbench.manifest.reader import parse_spec
from latbench.spec.benchmark import KIND
from latbench_operator.benchmark.admission import admit
from latbench_operator.benchmark.advance import advance, internal_error
from latbench_operator.benchmark.archive import go_on_archiving
from latbench_operator.benchmark.baseline import check_baseline
from latbench_operator.benchmark.cancel import cancel_cause
from latbench_operator.benchmark.cleanup import clean_up
from latbench_operator.benchmark.finish import finish
from latbench_operator.benchmark.observe import Observation
from latbench_operator.benchmark.status import failed, under_way
from latbench_operator.events import emit_event
from latbench_operator.names import BENCHMARK, RUN, ChildNames, parse_time
from latbench_operator.settings import Settings

# Waits that are part of any healthy start, which get no Event, and those whose Event is no warning.
_ROUTINE = {"TakingTurns", "NotReady", "ContainerCreating", "LateReplicas", "Cancelling", "Scheduling"}
_NORMAL = {"Queued", "TargetNotReady"}


def _next_status(
    api: Api, settings: Settings, benchmark: Object, children: list[Object], denial: ApiError | None, now: datetime
) -> tuple[BenchmarkStatus, float]:
    status = status_of(benchmark)
    if status.finished_at:
        # Setting cancel on a finished run changes only its generation.
        generation = {"observed_generation": benchmark["metadata"]["generation"]}
        stamped = [condition.model_copy(update=generation) for condition in status.conditions]
        return status.model_copy(update=generation | {"conditions": stamped}), math.inf
    fresh = BenchmarkStatus(run=benchmark["spec"]["run"], started_at=now)
    try:
        spec = parse_spec(benchmark["spec"], new=not status.run)
        if not status.run:
            admit(spec, settings.limits)
            check_baseline(api, benchmark)
            fresh.targets = [TargetStatus(name=target.name, phase="Queued", since=now) for target in spec.targets]
            return under_way(benchmark, fresh, now), 0
    except BadInput as error:
        return failed(benchmark, fresh, "InvalidSpec", str(error), now), 0
    if not (status.cancelled_because or status.archive or denial) and (cause := cancel_cause(api, benchmark, status)):
        return under_way(benchmark, status.model_copy(update={"cancelled_because": cause}), now), 0
    spec = spec.model_copy(update={"cancel": bool(status.cancelled_because)})
    pods = [child for child in children if child["kind"] == "Pod"]
    config_maps = [child for child in children if child["kind"] == "ConfigMap"]
    if all(target.phase == "Done" for target in status.targets):
        try:
            if status.archive:
                return go_on_archiving(api, settings, benchmark, spec, pods, now)
            return finish(api, benchmark, spec, status, now)
        except ApiError:
            raise
        except Exception as error:
            fault = internal_error(benchmark, error)
            return failed(benchmark, status, fault.reason, fault.message, now), 0
    pauses = []
    for index, target in enumerate(spec.targets):
        if (before := status.targets[index]).phase != "Done":
            child_names = ChildNames(benchmark, target.name)
            observation = Observation(
                child_names, spec, target, settings, now, before, status.targets, pods, config_maps
            )
            status.targets[index], pause_s = advance(api, observation, denial)
            pauses.append(pause_s)
    return under_way(benchmark, status, now), min(pauses)


def _write(api: Api, benchmark: Object, status: BenchmarkStatus, now: datetime) -> BenchmarkStatus:
    """A status that the API server will never take must not leave the run unfinished."""
    try:
        api.replace(benchmark | {"status": status.stored()}, "status")
    except ApiError as error:
        if error.status not in (400, 413, 422):
            raise
        bare = BenchmarkStatus(
            run=status.run, started_at=status.started_at, result_config_maps=status.result_config_maps
        )
        status = failed(benchmark, bare, "InternalError", f"its status was refused: {error}", now)
        api.replace(benchmark | {"status": status.stored()}, "status")
    return status


def _announce_changes(api: Api, benchmark: Object, status: BenchmarkStatus, now: datetime) -> None:
    before = status_of(benchmark)
    if status.finished_at and not before.finished_at:
        emit_event(api, benchmark, status.phase, status.message or "", now, warning=status.phase in ("Failed", "Error"))
    for old, new in zip(before.targets, [] if status.finished_at else status.targets, strict=False):
        if new.error and not old.error:
            emit_event(api, benchmark, new.error.reason, f"{new.name}: {new.error.message}", now, warning=True)
        elif new.reason and new.reason != old.reason and new.reason not in _ROUTINE:
            emit_event(api, benchmark, new.reason, f"{new.name}: {new.message}", now, new.reason not in _NORMAL)
        elif new.phase == "Running" != old.phase:
            emit_event(api, benchmark, "Started", f"{new.name}: the load pods are ready", now)


def is_settled(benchmark: Object) -> bool:
    """Whether the status answers the spec for good. It parses nothing, as thousands are asked at start-up."""
    status = benchmark.get("status", {})
    return "finishedAt" in status and status["observedGeneration"] == benchmark["metadata"]["generation"]


def expires_in_s(benchmark: Object, now: datetime) -> float:
    ttl_s = benchmark["spec"].get("ttlSecondsAfterFinished")
    finished_at = parse_time(benchmark["status"]["finishedAt"]) if is_settled(benchmark) else None
    return math.inf if ttl_s is None or not finished_at else ttl_s - (now - finished_at).total_seconds()


def reconcile(api: Api, settings: Settings, namespace: str, name: str) -> float:
    """Returns the seconds until the next pass is due if nothing changes; infinity for never."""
    now = datetime.now(UTC).replace(microsecond=0)
    benchmark = api.get(KIND, namespace, name)
    selector = f"{BENCHMARK}={name},{RUN}"
    pods, config_maps, denial = [], [], None
    try:
        pods = api.find("Pod", namespace, selector)
        config_maps = api.find("ConfigMap", namespace, selector, metadata_only=True)
    except ApiError as error:
        if error.status != 403:
            raise
        denial = error
    # Children that are newer than the status, as another operator's would be, must not be judged by it.
    if benchmark != api.get(KIND, namespace, name):
        return 0
    live, status, pause_s = None, BenchmarkStatus(), math.inf
    if benchmark and "deletionTimestamp" not in benchmark["metadata"]:
        if expires_in_s(benchmark, now) <= 0:
            api.delete(benchmark)
            return 0
        status, pause_s = _next_status(api, settings, benchmark, pods + config_maps, denial, now)
        if status.stored() != benchmark.get("status"):
            status = _write(api, benchmark, status, now)
            _announce_changes(api, benchmark, status, now)
        live, pause_s = benchmark, min(pause_s, expires_in_s(benchmark, now))
    if denial:
        raise denial
    return pause_s if clean_up(api, pods + config_maps, live, status, now) else min(pause_s, 1)
