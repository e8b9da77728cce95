"""Applies the regression gate to a benchmark that names a baseline, as each run of a schedule does."""

from latbench.errors import BadInput, CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.history import HISTORY_THREAD, load_history
from latbench.kube.status import spec_in_effect, status_of
from latbench.kube.storage import read_result
from latbench.manifest.reader import parse_spec
from latbench.regression.gate import gate, history_of, without_baseline
from latbench.regression.history import History
from latbench.regression.precheck import why_incomparable
from latbench.result.run import Result
from latbench.spec.benchmark import KIND
from latbench.spec.gate import Baseline, Gate
from latbench.spec.schedule import SCHEDULE_KIND
from latbench_operator.names import SCHEDULE, label, name_of


def _schedule_history(api: Api, namespace: str, name: str) -> History:
    history = load_history(api, namespace, name)
    schedule = None if history.runs else api.get(SCHEDULE_KIND, namespace, name)
    if schedule and schedule.get("status", {}).get("historyRuns"):
        raise BadInput(f"the history of {name} is gone; restore it with `latbench history import`, and run again")
    return history


def _history(api: Api, namespace: str, baseline: Baseline) -> History:
    if baseline.schedule:
        return _schedule_history(api, namespace, baseline.schedule)
    other = api.get(KIND, namespace, str(baseline.benchmark))
    result = read_result(api, other) if other else None
    if not result:
        state = "has not finished" if other else "does not exist"
        raise BadInput(f"baseline.benchmark: {baseline.benchmark} {state}; name one that has finished")
    return history_of([result])


def _has_stored_baseline(benchmark: Object) -> bool:
    return bool(benchmark["spec"].get("baseline", {}).keys() & {"benchmark", "schedule"})


def _is_scheduled(benchmark: Object) -> bool:
    """A schedule's own run may be the first of a baseline. Any other run must have something to compare with."""
    return label(benchmark, SCHEDULE) == Baseline.model_validate(benchmark["spec"]["baseline"]).schedule


def _check_comparable(api: Api, benchmark: Object, baseline: Baseline) -> None:
    namespace = benchmark["metadata"]["namespace"]
    if baseline.schedule:
        field, name = "baseline.schedule", baseline.schedule
        history = load_history(api, namespace, name)
        if not history.last_gated:
            raise BadInput(f"{field}: {name} has no valid run in namespace {namespace}; run it first")
        schedule = api.get(SCHEDULE_KIND, namespace, name)
        stored_spec = schedule["spec"]["template"] if schedule else None
    else:
        field, name = "baseline.benchmark", str(baseline.benchmark)
        history, other = History(), api.get(KIND, namespace, name)
        if not other or name == name_of(benchmark):
            raise BadInput(f"{field}: there is no other benchmark {name}; name one in namespace {namespace}")
        status, stored_spec = status_of(other), spec_in_effect(other)
        if status.finished_at and not (status.verdict or {}).get("valid"):
            raise BadInput(f"{field}: {name} ended without a valid measurement; run it again, or name another")
    baseline_spec = parse_spec(stored_spec, new=False) if stored_spec else None
    if cause := why_incomparable(parse_spec(benchmark["spec"], new=False), history, baseline_spec):
        raise BadInput(f"{field}: this run could not be compared with {name}, as {cause}")


def check_baseline(api: Api, benchmark: Object) -> None:
    """Refuses a baseline that is misspelt or cannot be compared, before a server is started or any load is sent."""
    if _has_stored_baseline(benchmark) and not _is_scheduled(benchmark):
        baseline = Baseline.model_validate(benchmark["spec"]["baseline"])
        HISTORY_THREAD.submit(_check_comparable, api, benchmark, baseline).result()


def _compare_with_baseline(api: Api, benchmark: Object, result: Result) -> Result:
    baseline = Baseline.model_validate(benchmark["spec"]["baseline"])
    try:
        history = _history(api, benchmark["metadata"]["namespace"], baseline)
    except (BadInput, CannotMeasure) as error:
        return without_baseline(result, str(error))
    settings = Gate.model_validate(benchmark["spec"].get("gate", {}))
    return gate(result, history, settings, required=not _is_scheduled(benchmark))


def apply_gate(api: Api, benchmark: Object, result: Result) -> Result:
    if not _has_stored_baseline(benchmark):
        return result
    return HISTORY_THREAD.submit(_compare_with_baseline, api, benchmark, result).result()
