"""Keeps a finished benchmark's result and status at the prices, demand and currency of its spec."""

from datetime import datetime

from latbench.errors import BadInput, CannotMeasure
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import BenchmarkStatus, spec_in_effect
from latbench.kube.storage import read_stored_result
from latbench.manifest.reader import parse_spec
from latbench.verdict.pricing import has_other_prices, reprice
from latbench_operator.benchmark.finish import store_result
from latbench_operator.benchmark.status import with_figures
from latbench_operator.events import conditions, emit_event
from latbench_operator.waits import EventReason


def _with_outcome(
    api: Api, benchmark: Object, status: BenchmarkStatus, reason: EventReason, message: str, now: datetime
) -> BenchmarkStatus:
    """An attempt that fails as the last one did gives no further Event."""
    is_repriced = reason == EventReason.REPRICED
    [condition] = conditions(benchmark, {"Repriced": is_repriced}, reason, message, now)
    if condition not in status.conditions:
        emit_event(api, benchmark, reason, message, now, warning=not is_repriced)
    others = [each for each in status.conditions if each.type != condition.type]
    return status.model_copy(update={"conditions": [*others, condition]})


def with_current_prices(
    api: Api, benchmark: Object, status: BenchmarkStatus, now: datetime
) -> tuple[BenchmarkStatus, bool]:
    """Returns the status, and whether to try again. The old result is deleted once the status names the new one."""
    try:
        spec, result = parse_spec(spec_in_effect(benchmark), new=False), read_stored_result(api, benchmark)
        if not (result and has_other_prices(result, spec)):
            current = [each for each in status.conditions if (each.type, each.status) != ("Repriced", "False")]
            return status.model_copy(update={"conditions": current}), False
        result = reprice(result, spec)
        status = status.model_copy(update={"result_config_maps": store_result(api, benchmark, result)})
    except (ApiError, BadInput, CannotMeasure) as error:
        if isinstance(error, ApiError) and error.is_outage:
            raise
        message = f"the ranking keeps its earlier prices: {error}"
        status = _with_outcome(api, benchmark, status, EventReason.REPRICE_FAILED, message, now)
        return status, isinstance(error, ApiError)
    message = result.comparison.recommendation if result.comparison else "no target has a price"
    return with_figures(_with_outcome(api, benchmark, status, EventReason.REPRICED, message, now), result), False
