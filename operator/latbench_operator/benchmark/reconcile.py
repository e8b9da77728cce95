"""One pass over one benchmark: advance each target, and write the status once. Any pass can be repeated."""

import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from urllib.parse import quote

from latbench.errors import BadInput
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import BenchmarkStatus, TargetStatus, status_of
from latbench.manifest.reader import parse_spec
from latbench.regression.rounds import round_spec
from latbench.spec.benchmark import KIND, BenchmarkSpec
from latbench_operator.benchmark.admission import admit
from latbench_operator.benchmark.advance import advance, internal_error
from latbench_operator.benchmark.archive import continue_archiving
from latbench_operator.benchmark.baseline import check_baseline
from latbench_operator.benchmark.canary import inherited_fields
from latbench_operator.benchmark.children import clean_up
from latbench_operator.benchmark.finish import finish
from latbench_operator.benchmark.pricing import with_current_prices
from latbench_operator.benchmark.rerun import first_statuses
from latbench_operator.benchmark.status import failed_status, unfinished_status
from latbench_operator.benchmark.tuning import as_trial
from latbench_operator.events import emit_event
from latbench_operator.names import BENCHMARK, RELEASE, RUN, SERIES, ChildNames, annotation, created_at, label, name_of
from latbench_operator.observation import Observation
from latbench_operator.settings import Settings
from latbench_operator.waits import EventReason, Failure, Reason

_REPRICE_RETRY_S = 30
_EVENT_TYPES = {reason.value: reason.event for reason in Reason}


@lru_cache(maxsize=8)
def _running_spec(text: str) -> BenchmarkSpec:
    """Checking a large spec takes longer than all the rest of a pass."""
    return parse_spec(json.loads(text), new=False)


def _cancel_cause(api: Api, benchmark: Object, status: BenchmarkStatus) -> str | None:
    """Why the run should stop, if it should."""
    namespace, is_first_run = benchmark["metadata"]["namespace"], status.run == 1
    if benchmark["spec"].get("cancel"):
        return "spec.cancel was set"
    release = annotation(benchmark, RELEASE)
    if release and is_first_run and not api.get("ConfigMap", namespace, quote(release, safe="")):
        return f"its chart was uninstalled: ConfigMap {release} is gone"
    series = label(benchmark, SERIES)
    requested_at = created_at(benchmark) if is_first_run else status.started_at
    if series and requested_at:
        for other in api.find(KIND, namespace, f"{SERIES}={series}", metadata_only=True):
            if created_at(other) > requested_at:
                return f"{name_of(other)} has taken its place"
    return None


def _after_spec_change(
    api: Api, benchmark: Object, status: BenchmarkStatus, now: datetime
) -> tuple[BenchmarkStatus, float]:
    """Of what can change on a finished run, only prices have an effect."""
    if status.result_config_maps:
        status, try_again = with_current_prices(api, benchmark, status, now)
        if try_again:
            return status, _REPRICE_RETRY_S
    generation = {"observed_generation": benchmark["metadata"]["generation"]}
    conditions = [condition.model_copy(update=generation) for condition in status.conditions]
    return status.model_copy(update=generation | {"conditions": conditions}), math.inf


def _next_status(
    api: Api,
    settings: Settings,
    benchmark: Object,
    children: list[Object],
    listing_error: ApiError | None,
    now: datetime,
) -> tuple[BenchmarkStatus, float]:
    """Returns the status, and the seconds until the next pass."""
    status = status_of(benchmark)
    if status.finished_at:
        return (status, math.inf) if is_settled(benchmark) else _after_spec_change(api, benchmark, status, now)

    new_run = BenchmarkStatus(run=benchmark["spec"]["run"], started_at=now)
    try:
        new_run.inherited = status.inherited if status.run else inherited_fields(api, benchmark)
        benchmark = benchmark | {"spec": (new_run.inherited or {}) | benchmark["spec"]}
        spec = _running_spec(json.dumps(benchmark["spec"])) if status.run else parse_spec(benchmark["spec"])
        if not status.run:
            admit(spec, settings.limits)
            check_baseline(api, benchmark)
            new_run.targets = first_statuses(api, benchmark, spec, now)
            return unfinished_status(benchmark, new_run, now), 0
    except BadInput as error:
        return failed_status(benchmark, new_run, Failure(Reason.INVALID_SPEC, str(error)), now), 0

    can_be_cancelled = not (status.cancelled_because or status.archive or listing_error)
    if can_be_cancelled and (cause := _cancel_cause(api, benchmark, status)):
        return unfinished_status(benchmark, status.model_copy(update={"cancelled_because": cause}), now), 0
    spec = spec.model_copy(update={"cancel": bool(status.cancelled_because)})

    pods = [child for child in children if child["kind"] == "Pod"]
    config_maps = [child for child in children if child["kind"] == "ConfigMap"]
    if all(target.phase == "Done" for target in status.targets):
        try:
            if status.archive:
                status, requeue_s = continue_archiving(api, settings, benchmark, spec, pods, now)
                if status.finished_at and benchmark["metadata"]["generation"] > 1:
                    # Prices may have changed since the result was stored. The next pass looks.
                    status.observed_generation -= 1
                return status, requeue_s
            return finish(api, benchmark, spec, status, now)
        except ApiError:
            raise
        except Exception as error:
            return failed_status(benchmark, status, internal_error(benchmark, error), now), 0

    requeue_s = math.inf
    for index, target in enumerate(spec.targets):
        before = status.targets[index]
        if before.phase != "Done":
            names = ChildNames(benchmark, target.name, before.pass_number)
            observation = Observation(names, spec, target, settings, now, before, status.targets, pods, config_maps)
            if before.trial:
                observation.tuned = None if before.repeat else target
                observation.spec, observation.target = as_trial(spec, target, before.trial)
            if spec.baseline_target:
                observation.spec = round_spec(spec, before.pass_number)
            status.targets[index], target_requeue_s = advance(api, spec, observation, listing_error)
            requeue_s = min(requeue_s, target_requeue_s)
    return unfinished_status(benchmark, status, now), requeue_s


def _write_status(api: Api, benchmark: Object, status: BenchmarkStatus, now: datetime) -> BenchmarkStatus:
    """Returns what was written. A status that the API server will never accept must not leave the run unfinished."""
    try:
        api.replace(benchmark | {"status": status.stored()}, "status")
    except ApiError as error:
        if error.status not in (400, 413, 422):
            raise
        minimal = BenchmarkStatus(
            run=status.run, started_at=status.started_at, result_config_maps=status.result_config_maps
        )
        failure = Failure(Reason.INTERNAL_ERROR, f"its status was refused: {error}")
        status = failed_status(benchmark, minimal, failure, now)
        api.replace(benchmark | {"status": status.stored()}, "status")
    return status


def _emit_target_event(api: Api, benchmark: Object, old: TargetStatus, new: TargetStatus, now: datetime) -> None:
    if new.error and not old.error:
        emit_event(api, benchmark, new.error.reason, f"{new.title}: {new.error.message}", now, warning=True)
    elif new.reason and new.reason != old.reason and (event_type := _EVENT_TYPES[new.reason]):
        emit_event(api, benchmark, new.reason, f"{new.title}: {new.message}", now, warning=event_type == "Warning")
    elif new.phase == "Running" and old.phase != "Running":
        emit_event(api, benchmark, EventReason.STARTED, f"{new.title}: the load pods are ready", now)


def _emit_events(api: Api, benchmark: Object, status: BenchmarkStatus, now: datetime) -> None:
    before = status_of(benchmark)
    if not status.finished_at:
        for old, new in zip(before.targets, status.targets, strict=False):
            _emit_target_event(api, benchmark, old, new, now)
    elif not before.finished_at:
        emit_event(api, benchmark, status.phase, status.message or "", now, warning=status.phase in ("Failed", "Error"))


def is_settled(benchmark: Object) -> bool:
    """Whether the latest spec's run has finished. It parses nothing, as it is asked of thousands at start-up."""
    status = benchmark.get("status", {})
    return "finishedAt" in status and status["observedGeneration"] == benchmark["metadata"]["generation"]


def expires_in_s(benchmark: Object, now: datetime) -> float:
    ttl_s: float | None = benchmark["spec"].get("ttlSecondsAfterFinished")
    if ttl_s is None or not is_settled(benchmark):
        return math.inf
    return ttl_s - (now - datetime.fromisoformat(benchmark["status"]["finishedAt"])).total_seconds()


def reconcile(
    api: Api, settings: Settings, before_write: Callable[[Object, BenchmarkStatus], None], namespace: str, name: str
) -> float:
    """Returns the seconds until the next pass is due if nothing changes; infinity for never."""
    now = datetime.now(UTC).replace(microsecond=0)
    benchmark = api.get(KIND, namespace, name)
    selector = f"{BENCHMARK}={name},{RUN}"
    children, listing_error = [], None
    try:
        children += api.find("Pod", namespace, selector)
        children += api.find("ConfigMap", namespace, selector, metadata_only=True)
    except ApiError as error:
        if error.status != 403:
            raise
        listing_error = error
    # If the benchmark has changed meanwhile, as by another operator, its children may be newer than this status.
    if benchmark != api.get(KIND, namespace, name):
        return 0

    if not benchmark or "deletionTimestamp" in benchmark["metadata"]:
        benchmark, status, requeue_s = None, BenchmarkStatus(), math.inf
    elif expires_in_s(benchmark, now) <= 0:
        api.delete(benchmark)
        return 0
    else:
        status, requeue_s = _next_status(api, settings, benchmark, children, listing_error, now)
        if status.stored() != benchmark.get("status"):
            before_write(benchmark, status)
            status = _write_status(api, benchmark, status, now)
            _emit_events(api, benchmark, status, now)
        requeue_s = min(requeue_s, expires_in_s(benchmark, now))
    if listing_error:
        raise listing_error
    is_clean = clean_up(api, children, benchmark, status, now)
    return requeue_s if is_clean else min(requeue_s, 1)
