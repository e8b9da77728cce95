"""Makes the result of all the targets' measurements, and stores it."""

from datetime import datetime

from latbench.driver import Measurements
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import BenchmarkStatus, TargetStatus
from latbench.kube.storage import pack_result
from latbench.result.run import Fault, Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.build import build_result
from latbench_operator.benchmark.archive import start_archiving
from latbench_operator.benchmark.baseline import gated
from latbench_operator.benchmark.collect import saved_in
from latbench_operator.benchmark.status import ended, failed, under_way, with_figures
from latbench_operator.names import ChildNames, digest, name_of
from latbench_operator.pods.diagnosis import FORBIDDEN_S

_NOT_STORED = "ResultNotStored"
_RETRY_S = 5
_LOST = Fault(reason="MeasurementsLost", message="the ConfigMap with its measurements was deleted or emptied")
_INTERRUPTED = Fault(
    reason="Interrupted", message="the load stopped early, on a cancel that was taken back or with no API server"
)


def _target_result(api: Api, benchmark: Object, status: TargetStatus, cancelled: bool) -> TargetResult:
    """A run that was measured to its end and collected stands, whatever became of its pods."""
    child_names = ChildNames(benchmark, status.name)
    config_map = api.get("ConfigMap", child_names.namespace, child_names.name("measurements")) or {}
    saved = saved_in(config_map, status.name) or Measurements(target=TargetResult(name=status.name))
    error = saved.target.error
    if error or saved.cancelled or not (saved.finished and config_map.get("immutable")):
        error = status.error or error or (None if cancelled else _INTERRUPTED if saved.cancelled else _LOST)
    return saved.target.model_copy(update={"name": status.name, "error": error})


def _store(api: Api, benchmark: Object, result: Result) -> list[str]:
    """The names carry a digest, so two operators that finish at once never mix their parts."""
    contents = pack_result(result)
    unique, names = digest(contents)[:5], []
    for index, content in enumerate(contents):
        part = ChildNames(benchmark).child("ConfigMap", "result", f"result-{unique}-{index}")
        api.create(part | content | {"immutable": True})
        names.append(name_of(part))
    return names


def finish(
    api: Api, benchmark: Object, spec: BenchmarkSpec, status: BenchmarkStatus, now: datetime
) -> tuple[BenchmarkStatus, float]:
    """Returns the status, and the seconds until the next pass."""
    result = None
    try:
        targets = [_target_result(api, benchmark, target, spec.cancel) for target in status.targets]
        result = build_result(name_of(benchmark), spec, targets, cancelled=spec.cancel)
        # So that a second try, or a second operator, makes the same ConfigMaps and not another copy.
        result.finished_at = max(target.since or now for target in status.targets)
        result = gated(api, benchmark, result)
        if status.cancelled_because:
            result.verdict.reasons.insert(0, status.cancelled_because)
        status.result_config_maps = _store(api, benchmark, result)
    except ApiError as error:
        if error.is_outage:
            raise
        message, first = f"cannot store the result: {error}", status.targets[0]
        if first.reason != _NOT_STORED or not first.since:
            first.reason, first.since = _NOT_STORED, now
        if (now - first.since).total_seconds() < FORBIDDEN_S:
            first.message = first.message or message[:500]
            return under_way(benchmark, status, now, first.message), _RETRY_S
        status = failed(benchmark, status, _NOT_STORED, message, now)
        return with_figures(status, result) if result else status, 0
    if spec.archive:
        return start_archiving(benchmark, spec.archive, status, now), 0
    return with_figures(ended(benchmark, status, result.verdict, now), result), 0
