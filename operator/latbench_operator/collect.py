"""Completes a target's measurements with what only the operator knows, and makes the result of them all."""

from latbench.assignment import Measurements
from latbench.cluster.api import Api, Object
from latbench.cluster.status import TargetStatus
from latbench.cluster.storage import pack_measurements, pack_result, unpack_measurements
from latbench.errors import CannotMeasure
from latbench.metrics.prometheus import add_prometheus, caught_up
from latbench.result.run import Fault, Result, Setup, TargetResult
from latbench.result.stage import Problem
from latbench_operator import trouble
from latbench_operator.children import Family, digest, name_of
from latbench_operator.decide import Step
from latbench_operator.observe import View

_PROMETHEUS_S = 70


def _saved(api: Api, family: Family) -> Measurements | None:
    try:
        return unpack_measurements(api.get("ConfigMap", family.namespace, family.name("measurements")))
    except CannotMeasure as error:
        return Measurements(
            target=TargetResult(name=family.target, error=Fault(reason=error.reason, message=str(error)))
        )


def _with_pods(view: View, target: TargetResult) -> TargetResult:
    known = {key: value for key, value in view.link.setup or () if value != Setup.model_fields[key].default}
    setup = target.setup.model_copy(update=known)
    if setup.cold_start and setup.first_request_ms is not None:
        setup.cold_start.first_request_seconds = round(setup.first_request_ms / 1000, 3)
    problems, error = [*target.problems], target.error
    # We delete no server before this point, so one that has ended did so under load.
    for end in filter(None, map(trouble.ending, view.family.own(view.pods, "server"))):
        if end.reason in ("ServerCrashed", "ServerOutOfMemory") and not target.stages:
            error = end.fault()
        elif end.reason in ("ServerCrashed", "ServerOutOfMemory"):
            log = " | ".join(end.log or [])[-600:]
            problem = Problem(
                kind=end.reason, effect="Failed", message=f"{end.message[:300]}. Its last log lines: {log}"
            )
            problems += [] if problem in problems else [problem]
    return target.model_copy(update={"setup": setup, "problems": problems, "error": error})


def collect(api: Api, view: View) -> Step:
    """Safe to repeat. A managed server lives until this is done, so that Prometheus gets its last sample."""
    family, prometheus = view.family, view.settings.prometheus
    if not (saved := _saved(api, family)):
        return Step("Done")
    target = _with_pods(view, saved.target)
    if prometheus:
        scope = (prometheus, family.namespace, list(view.link.seen))
        if view.age_s < _PROMETHEUS_S and not caught_up(target, *scope):
            return Step("Collecting")
        target = add_prometheus(target, *scope)
    content = pack_measurements(Measurements(target=target, finished=saved.finished))
    api.patch("ConfigMap", family.namespace, family.name("measurements"), content)
    return Step("Done")


def target_result(api: Api, benchmark: Object, status: TargetStatus, cancelled: bool) -> TargetResult:
    """A run that was measured to its end stands, whatever became of its pods. Otherwise their fate is the cause."""
    saved = _saved(api, Family(benchmark, status.name)) or Measurements(target=TargetResult(name=status.name))
    error = saved.target.error
    if error or not saved.finished:
        error = status.error or error
    if not (error or saved.finished or cancelled):
        error = Fault(reason="MeasurementsLost", message="the ConfigMap with its measurements was deleted or emptied")
    return saved.target.model_copy(update={"name": status.name, "error": error})


def store_result(api: Api, benchmark: Object, result: Result) -> list[str]:
    """The names carry a digest, so two operators that finish at once never mix their parts."""
    contents = pack_result(result)
    names = []
    for index, content in enumerate(contents):
        part = Family(benchmark).child("ConfigMap", "result", f"result-{digest(contents)[:5]}-{index}")
        api.create(part | content | {"immutable": True})
        names.append(name_of(part))
    return names
