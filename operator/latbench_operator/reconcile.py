"""One pass over one benchmark: observe, decide, apply, and write the status once. Any pass can be repeated."""

import logging
from dataclasses import replace
from datetime import UTC, datetime

from latbench.cluster.api import Api, ApiError, Object
from latbench.cluster.status import BenchmarkStatus, TargetStatus, status_of
from latbench.errors import BadInput
from latbench.judging.conclusion import conclude
from latbench.manifest import parse_spec
from latbench.result.run import Fault, Verdict
from latbench.spec.benchmark import KIND, BenchmarkSpec
from latbench_operator import trouble
from latbench_operator.admission import admit
from latbench_operator.archiving import go_on_archiving, start_archiving
from latbench_operator.cancel import cancel_cause
from latbench_operator.children import BENCHMARK, COMPONENT, RUN, Family, name_of, run_id
from latbench_operator.cleanup import clean_up
from latbench_operator.collect import collect, store_result, target_result
from latbench_operator.conditions import announce
from latbench_operator.decide import Step, decide, within_patience
from latbench_operator.observe import View, observe
from latbench_operator.schedules.baseline import check_baseline, gated
from latbench_operator.settings import Settings
from latbench_operator.status import ended, under_way, with_figures

_STORE_S = 120
# Waits that are part of any healthy start, which get no Event, and those whose Event is no warning.
_ROUTINE = {"TakingTurns", "NotReady", "ContainerCreating", "LateReplicas", "Cancelling", "Scheduling"}
_NORMAL = {"Queued", "TargetNotReady"}
log = logging.getLogger(__name__)


def _defect(benchmark: Object, error: Exception) -> str:
    """A defect of ours must end the run, with its pods removed, and not leave it unfinished for ever."""
    log.exception("%s/%s: internal error", benchmark["metadata"]["namespace"], name_of(benchmark))
    return f"{type(error).__name__} in the operator; its log has more"


def _apply(api: Api, view: View, step: Step) -> Step:
    for body in step.create:
        try:
            api.create(body)
        except ApiError as error:
            if error.status in (0, 429, 503, 504):
                raise
            return replace(step, create=[], wait=trouble.refusal(body, error))
    for body in step.delete:
        api.delete(body)
    if step.tell:
        api.patch("ConfigMap", view.family.namespace, view.family.name("link"), step.tell.content())
    return step


def _pause_s(view: View, step: Step) -> float:
    """Our own pods and tickets are watched. The target's pods and the link are not, so they are polled."""
    if step.create or step.phase != view.status.phase:
        return 0
    if step.phase in ("Running", "Collecting") or not step.wait:
        return 1
    pause_s = 60 if step.wait.reason == "Queued" else min(max(view.age_s / 4, 1), 15)
    return pause_s if step.wait.patience_s is None else min(pause_s, max(step.wait.patience_s - view.age_s, 1))


def _advance(api: Api, view: View) -> tuple[TargetStatus, float]:
    before = view.status
    try:
        observe(api, view)
        step = collect(api, view) if before.phase == "Collecting" else _apply(api, view, decide(view))
        step = within_patience(view, step)
    except ApiError as error:
        if error.status != 403:
            raise
        step = within_patience(view, Step(before.phase, trouble.forbidden(str(error))))
    except Exception as error:
        step = Step("Collecting", fault=Fault(reason="InternalError", message=_defect(view.family.benchmark, error)))
    if step.fault and before.phase == "Collecting":
        step = replace(step, phase="Done")
    reason = step.wait.reason if step.wait else None
    after = TargetStatus(
        name=before.name,
        phase=step.phase,
        reason=reason,
        message=step.wait.fault().message if step.wait else None,
        since=before.since if (step.phase, reason) == (before.phase, before.reason) else view.now,
        progress=view.link.progress or before.progress,
        error=before.error or step.fault,
    )
    return after, _pause_s(view, step)


def _error(reason: str, message: str) -> Verdict:
    return Verdict(passed=False, valid=False, phase="Error", reason=reason, reasons=message.splitlines())


def _finish(
    api: Api, benchmark: Object, spec: BenchmarkSpec, status: BenchmarkStatus, now: datetime
) -> BenchmarkStatus:
    targets = [target_result(api, benchmark, target, spec.cancel) for target in status.targets]
    result = gated(api, benchmark, conclude(name_of(benchmark), spec, targets, cancelled=spec.cancel))
    if status.cancelled_because:
        result.verdict.reasons.insert(0, status.cancelled_because)
    try:
        names = store_result(api, benchmark, result)
    except ApiError as error:
        if all((now - (target.since or now)).total_seconds() > _STORE_S for target in status.targets) and error.status:
            verdict = _error("ResultNotStored", f"cannot store the result: {error}")
            return with_figures(ended(benchmark, status, verdict, now), result)
        raise
    status = status.model_copy(update={"result_config_maps": names})
    if spec.archive:
        return start_archiving(benchmark, spec.archive, status, now)
    return with_figures(ended(benchmark, status, result.verdict, now), result)


def _next_status(
    api: Api, settings: Settings, benchmark: Object, pods: list[Object], now: datetime
) -> tuple[BenchmarkStatus, float]:
    status = status_of(benchmark)
    if status.finished_at:
        # Setting cancel on a finished run changes only its generation.
        generation = {"observed_generation": benchmark["metadata"]["generation"]}
        stamped = [condition.model_copy(update=generation) for condition in status.conditions]
        return status.model_copy(update=generation | {"conditions": stamped}), float("inf")
    fresh = BenchmarkStatus(run=benchmark["spec"]["run"], started_at=now)
    try:
        spec = parse_spec(benchmark["spec"])
        if not status.run:
            admit(spec, settings.limits)
            check_baseline(api, benchmark)
            fresh.targets = [TargetStatus(name=target.name, phase="Queued", since=now) for target in spec.targets]
            return under_way(benchmark, fresh, now), 0
    except BadInput as error:
        return ended(benchmark, fresh, _error("InvalidSpec", str(error)), now), 0
    if not (status.cancelled_because or status.archive) and (cause := cancel_cause(api, benchmark, status)):
        return under_way(benchmark, status.model_copy(update={"cancelled_because": cause}), now), 0
    spec = spec.model_copy(update={"cancel": bool(status.cancelled_because)})
    if all(target.phase == "Done" for target in status.targets):
        try:
            if status.archive:
                return go_on_archiving(api, settings, benchmark, spec, pods, now)
            return _finish(api, benchmark, spec, status, now), 0
        except ApiError:
            raise
        except Exception as error:
            return ended(benchmark, status, _error("InternalError", _defect(benchmark, error)), now), 0
    pauses = []
    for index, target in enumerate(spec.targets):
        if (before := status.targets[index]).phase != "Done":
            view = View(Family(benchmark, target.name), spec, target, settings, now, before, status.targets, pods)
            status.targets[index], pause_s = _advance(api, view)
            pauses.append(pause_s)
    return under_way(benchmark, status, now), min(pauses)


def _announce_changes(api: Api, benchmark: Object, status: BenchmarkStatus, now: datetime) -> None:
    before = status_of(benchmark)
    if status.finished_at and not before.finished_at:
        announce(api, benchmark, status.phase, status.message or "", now, warning=status.phase in ("Failed", "Error"))
    for old, new in zip(before.targets, [] if status.finished_at else status.targets, strict=False):
        if new.error and not old.error:
            announce(api, benchmark, new.error.reason, f"{new.name}: {new.error.message}", now, warning=True)
        elif new.reason and new.reason != old.reason and new.reason not in _ROUTINE:
            announce(api, benchmark, new.reason, f"{new.name}: {new.message}", now, new.reason not in _NORMAL)
        elif new.phase == "Running" != old.phase:
            announce(api, benchmark, "Started", f"{new.name}: the load pods are ready", now)


def expires_in_s(benchmark: Object, now: datetime) -> float:
    finished_at, ttl_s = status_of(benchmark).finished_at, benchmark["spec"].get("ttlSecondsAfterFinished")
    return float("inf") if ttl_s is None or not finished_at else ttl_s - (now - finished_at).total_seconds()


def reconcile(api: Api, settings: Settings, namespace: str, name: str) -> float:
    """Returns the seconds until the next pass is due if nothing changes; infinity for never."""
    now = datetime.now(UTC).replace(microsecond=0)
    benchmark = api.get(KIND, namespace, name)
    selector = f"{BENCHMARK}={name},{RUN},{COMPONENT}!=result"
    pods = api.find("Pod", namespace, selector)
    children = pods + api.find("ConfigMap", namespace, selector, metadata_only=True)
    # Children that are newer than the status, as another operator's would be, must not be judged by it.
    if benchmark != api.get(KIND, namespace, name):
        return 0
    if not benchmark or "deletionTimestamp" in benchmark["metadata"]:
        return float("inf") if clean_up(api, children, None, BenchmarkStatus(), now) else 1
    if expires_in_s(benchmark, now) <= 0:
        api.delete(benchmark)
        return 0
    status, pause_s = _next_status(api, settings, benchmark, pods, now)
    if status.stored() != benchmark.get("status"):
        api.replace(benchmark | {"status": status.stored()}, "status")
        _announce_changes(api, benchmark, status, now)
    through = clean_up(api, children, run_id(benchmark), status, now)
    return min(pause_s, expires_in_s(benchmark, now), float("inf") if through else 1)
