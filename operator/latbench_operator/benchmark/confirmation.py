"""Has a target that regressed measured again, and puts its two measurements together."""

from datetime import datetime

from latbench.driver import Repeat
from latbench.kube.api import Api, Object
from latbench.kube.status import TargetStatus
from latbench.regression.confirmation import stages_to_confirm
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.tuning.candidates import BASELINE
from latbench_operator.benchmark.measurements import stored_measurements
from latbench_operator.names import ChildNames
from latbench_operator.state_machine.statuses import repeat_status


def _confirming(
    spec: BenchmarkSpec, ended: TargetStatus, first: TargetResult, stages: list[str], now: datetime
) -> TargetStatus:
    status = repeat_status(ended, Repeat(number=ended.pass_number + 1, kind="Confirmation", stages=stages), now)
    if status.trial and (tuning := first.tuning) and spec.load.search:
        # Only the settings whose capacity regressed are measured again.
        candidate = BASELINE if tuning.winning_trial is None else tuning.trials[tuning.winning_trial].candidate
        search = spec.load.search.model_dump(mode="json", exclude_none=True)
        status.trial = status.trial.model_copy(update={"candidate": candidate, "search": search})
    return status


def start_confirmations(
    spec: BenchmarkSpec, statuses: list[TargetStatus], result: Result, now: datetime
) -> list[TargetStatus] | None:
    """The targets' next statuses, or None if the gated result is final. No target is confirmed twice."""
    needed = stages_to_confirm(result)
    if not any(status.name in needed and not status.repeat for status in statuses):
        return None
    return [
        _confirming(spec, status, first, needed[status.name], now)
        if status.name in needed and not status.repeat
        else status
        for status, first in zip(statuses, result.targets, strict=True)
    ]


def confirmation_of(api: Api, benchmark: Object, spec: BenchmarkSpec, status: TargetStatus) -> TargetResult:
    """What a target that is Done has left of its confirmation. The status's spend covers both measurements."""
    child_names = ChildNames(benchmark, status.name, status.pass_number)
    second = stored_measurements(api, child_names, status.error, spec.cancel).target
    return second.model_copy(update={"spend": None})
