"""Runs a benchmark whose baseline is one of its targets. Each round takes each target through the usual phases.

The status names a target's current round. Each round's measurements are sealed, and kept until the result is stored.
The state machine lets the targets take turns, and ends those that wait once one of them is Done.
"""

from datetime import datetime

from latbench.driver import Repeat
from latbench.kube.api import Api, Object
from latbench.kube.status import TargetStatus
from latbench.regression.round_result import result_of_rounds
from latbench.regression.rounds import RoundRecord, final_round, has_ended, record_round, round_order
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench_operator.benchmark.measurements import stored_measurements
from latbench_operator.benchmark.tuning import DISRUPTIONS
from latbench_operator.names import ChildNames, name_of
from latbench_operator.observation import Observation
from latbench_operator.state_machine.statuses import repeat_status
from latbench_operator.waits import Reason


def _measured(api: Api, benchmark: Object, spec: BenchmarkSpec, status: TargetStatus, number: int) -> TargetResult:
    assert status.repeat
    error = status.error if number == status.pass_number else (status.repeat.errors or {}).get(str(number))
    return stored_measurements(api, ChildNames(benchmark, status.name, number), error, spec.cancel).target


def _records(api: Api, benchmark: Object, spec: BenchmarkSpec, status: TargetStatus) -> list[RoundRecord]:
    """Of the rounds that have ended. A target that was stopped while it waited for its turn had not begun one."""
    current = ChildNames(benchmark, status.name, status.pass_number)
    has_ended_current = status.phase == "Done" and bool(
        status.error or api.get("ConfigMap", current.namespace, current.name("measurements"))
    )
    records = []
    for number in range(1, status.pass_number + has_ended_current):
        measured = _measured(api, benchmark, spec, status, number)
        was_disrupted = bool(measured.error and measured.error.reason in {*DISRUPTIONS, Reason.MEASUREMENTS_LOST})
        records.append(record_round(spec, number, measured, was_disrupted))
    return records


def after_round(api: Api, spec: BenchmarkSpec, observation: Observation, done: TargetStatus) -> TargetStatus:
    """The status of a target whose round has been collected: its next round, or Done. It can be repeated."""
    benchmark, number = observation.child_names.benchmark, done.pass_number
    others = [status for status in observation.statuses if status.name != done.name]
    if spec.cancel or any(status.phase == "Done" for status in others):
        return done
    records = {done.name: _records(api, benchmark, spec, done)}
    if len(records[done.name]) < number or final_round(records[done.name]):
        return done
    if done.name == round_order(spec, number)[-1]:
        records |= {status.name: _records(api, benchmark, spec, status) for status in others}
        if has_ended(spec, records):
            return done
    return _next_round(done, observation.now)


def _next_round(done: TargetStatus, now: datetime) -> TargetStatus:
    status = repeat_status(done, Repeat(number=done.pass_number + 1, kind="Round"), now)
    assert status.repeat and done.repeat
    status.repeat.errors = done.repeat.errors
    if done.error:
        status.repeat.errors = (done.repeat.errors or {}) | {
            str(done.pass_number): done.error.model_copy(update={"log": None})
        }
    return status


def rounds_result(api: Api, benchmark: Object, spec: BenchmarkSpec, statuses: list[TargetStatus]) -> Result:
    by_name = {status.name: status for status in statuses}

    def measured(target: str, number: int) -> TargetResult:
        status = by_name[target]
        return _measured(api, benchmark, spec, status, number).model_copy(update={"spend": status.spend})

    records = {status.name: _records(api, benchmark, spec, status) for status in statuses}
    return result_of_rounds(name_of(benchmark), spec, records, measured, spec.cancel)
