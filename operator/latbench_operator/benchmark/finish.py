"""Builds the result from the measurements of all targets, and stores it."""

from datetime import datetime

from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import BenchmarkStatus, TargetStatus
from latbench.kube.storage import pack_result
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Target
from latbench.verdict.build import build_result
from latbench_operator.benchmark.archive import start_archiving
from latbench_operator.benchmark.baseline import apply_gate
from latbench_operator.benchmark.confirmation import confirmation_of, start_confirmations
from latbench_operator.benchmark.measurements import stored_measurements
from latbench_operator.benchmark.rerun import rerun_advice
from latbench_operator.benchmark.rounds import rounds_result
from latbench_operator.benchmark.status import failed_status, finished_status, unfinished_status, with_figures
from latbench_operator.benchmark.tuning import tuned_result
from latbench_operator.names import ChildNames, digest, name_of
from latbench_operator.waits import Failure, Reason

_RETRY_S = 5


def _target_result(
    api: Api, benchmark: Object, spec: BenchmarkSpec, target: Target, status: TargetStatus
) -> TargetResult:
    if status.is_confirming:
        first = _target_result(api, benchmark, spec, target, status.model_copy(update={"repeat": None, "error": None}))
        return first.model_copy(update={"confirmation": confirmation_of(api, benchmark, spec, status)})
    if status.trial:
        result = tuned_result(api, benchmark, spec, target, status)
    else:
        result = stored_measurements(api, ChildNames(benchmark, status.name), status.error, spec.cancel).target
    # The operator's count goes on until a managed server is removed.
    return result.model_copy(update={"spend": status.spend or result.spend})


def _measured_result(api: Api, benchmark: Object, spec: BenchmarkSpec, statuses: list[TargetStatus]) -> Result:
    if spec.baseline_target:
        return rounds_result(api, benchmark, spec, statuses)
    targets = [_target_result(api, benchmark, spec, *pair) for pair in zip(spec.targets, statuses, strict=True)]
    return build_result(name_of(benchmark), spec, targets, cancelled=spec.cancel)


def store_result(api: Api, benchmark: Object, result: Result) -> list[str]:
    """Returns the ConfigMaps' names. They carry a digest, so two operators never mix their parts."""
    contents = pack_result(result)
    unique = digest(contents)[:5]
    names = []
    for index, content in enumerate(contents):
        part = ChildNames(benchmark).child("ConfigMap", "result", f"result-{unique}-{index}")
        api.create(part | content | {"immutable": True})
        names.append(name_of(part))
    return names


def _retry_or_fail(
    benchmark: Object, status: BenchmarkStatus, result: Result | None, message: str, now: datetime
) -> tuple[BenchmarkStatus, float]:
    """The benchmark has no field for the start of a wait, so this one is recorded on its first target."""
    reason, first = Reason.RESULT_NOT_STORED, status.targets[0]
    if first.reason != reason or not first.since:
        first.reason, first.since = reason.value, now
    if (now - first.since).total_seconds() < reason.timeout_s:
        first.message = first.message or message[:500]
        return unfinished_status(benchmark, status, now, first.message), _RETRY_S
    status = failed_status(benchmark, status, Failure(reason, message), now)
    if result:
        status = with_figures(status, result)
    return status, 0


def finish(
    api: Api, benchmark: Object, spec: BenchmarkSpec, status: BenchmarkStatus, now: datetime
) -> tuple[BenchmarkStatus, float]:
    """Returns the status, and the seconds until the next pass."""
    result = None
    try:
        result = _measured_result(api, benchmark, spec, status.targets)
        # With a time that is already recorded, a second try or a second operator makes the same ConfigMaps.
        result.finished_at = max(target.since or now for target in status.targets)
        result = apply_gate(api, benchmark, result)
        if confirming := start_confirmations(spec, status.targets, result, now):
            return unfinished_status(benchmark, status.model_copy(update={"targets": confirming}), now), 0
        if status.cancelled_because:
            result.verdict.reasons.insert(0, status.cancelled_because)
        result.verdict.notes += rerun_advice(benchmark, result)
        status.result_config_maps = store_result(api, benchmark, result)
    except ApiError as error:
        if error.is_outage:
            raise
        return _retry_or_fail(benchmark, status, result, f"cannot store the result: {error}", now)
    if spec.archive:
        return start_archiving(benchmark, spec.archive, status, now), 0
    return with_figures(finished_status(benchmark, status, result.verdict, now), result), 0
