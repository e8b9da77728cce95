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
from latbench_operator.schedules.recording import ONE_HISTORY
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


def check_baseline(api: Api, benchmark: Object) -> None:
    """Refuses a misspelt baseline before any load is sent."""
    namespace, baseline = benchmark["metadata"]["namespace"], benchmark["spec"].get("baseline", {})
    if (name := baseline.get("benchmark")) and (name == name_of(benchmark) or not api.get(KIND, namespace, name)):
        raise BadInput(f"baseline.benchmark: there is no other benchmark {name}; name one in namespace {namespace}")
    if (name := baseline.get("schedule")) and not _is_scheduled(benchmark):
        with ONE_HISTORY:
            if not load_history(api, namespace, name).last_gated:
                raise BadInput(f"baseline.schedule: {name} has no valid run in namespace {namespace}; run it first")


def gated(api: Api, benchmark: Object, result: Result) -> Result:
    if not benchmark["spec"].get("baseline"):
        return result
    baseline = Baseline.model_validate(benchmark["spec"]["baseline"])
    settings, required = Gate.model_validate(benchmark["spec"].get("gate", {})), not _is_scheduled(benchmark)
    try:
        with ONE_HISTORY:
            return gate(
                result, _history(api, benchmark["metadata"]["namespace"], baseline), settings, required=required
            )
    except (BadInput, CannotMeasure) as error:
        return without_baseline(result, str(error))
