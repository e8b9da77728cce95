"""Applies the regression gate to a benchmark that names a baseline, as each run of a schedule does."""

from latbench.cluster.api import Api, Object
from latbench.cluster.storage import read_result
from latbench.errors import BadInput, CannotMeasure
from latbench.regression.gate import gate, history_of, without_baseline
from latbench.regression.history import History
from latbench.regression.store import load_history
from latbench.result.run import Result
from latbench.spec.benchmark import KIND
from latbench.spec.gate import Baseline, Gate
from latbench_operator.children import label, name_of
from latbench_operator.schedules.recording import HISTORY_THREAD
from latbench_operator.schedules.runs import SCHEDULE


def _history(api: Api, namespace: str, baseline: Baseline) -> History:
    if baseline.schedule:
        return load_history(api, namespace, baseline.schedule)
    other = api.get(KIND, namespace, str(baseline.benchmark))
    if not other or not (result := read_result(api, other)):
        state = "has not finished" if other else "does not exist"
        raise BadInput(f"baseline.benchmark: {baseline.benchmark} {state}; name one that has finished")
    return history_of([result])


def _is_scheduled(benchmark: Object) -> bool:
    """A schedule's own run may start a baseline. Anyone else has asked for a comparison."""
    return label(benchmark, SCHEDULE) == Baseline.model_validate(benchmark["spec"]["baseline"]).schedule


def _has_valid_run(api: Api, namespace: str, schedule: str) -> bool:
    return load_history(api, namespace, schedule).last_gated is not None


def check_baseline(api: Api, benchmark: Object) -> None:
    """Refuses a misspelt baseline before any load is sent."""
    namespace, baseline = benchmark["metadata"]["namespace"], benchmark["spec"].get("baseline", {})
    if (name := baseline.get("benchmark")) and (name == name_of(benchmark) or not api.get(KIND, namespace, name)):
        raise BadInput(f"baseline.benchmark: there is no other benchmark {name}; name one in namespace {namespace}")
    name = baseline.get("schedule")
    if (
        name
        and not _is_scheduled(benchmark)
        and not HISTORY_THREAD.submit(_has_valid_run, api, namespace, name).result()
    ):
        raise BadInput(f"baseline.schedule: {name} has no valid run in namespace {namespace}; run it first")


def _gated(api: Api, benchmark: Object, result: Result) -> Result:
    baseline = Baseline.model_validate(benchmark["spec"]["baseline"])
    try:
        history = _history(api, benchmark["metadata"]["namespace"], baseline)
    except (BadInput, CannotMeasure) as error:
        return without_baseline(result, str(error))
    settings = Gate.model_validate(benchmark["spec"].get("gate", {}))
    return gate(result, history, settings, required=not _is_scheduled(benchmark))


def gated(api: Api, benchmark: Object, result: Result) -> Result:
    if not benchmark["spec"].get("baseline"):
        return result
    return HISTORY_THREAD.submit(_gated, api, benchmark, result).result()
