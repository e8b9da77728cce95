"""Runs the tuner's trials. Each trial takes its target through the usual phases, with a candidate's settings.

The status names the current trial. When a trial ends, a new ConfigMap gets the log of all trials so far.
"""

from latbench.kube.api import Api, Object
from latbench.kube.status import TargetStatus, TrialStatus
from latbench.kube.storage import TuningLog, pack_tuning_log, unpack_tuning_log
from latbench.reasons import FaultReason, ProblemKind, VerdictReason
from latbench.result.run import Fault, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.search import Search
from latbench.spec.target import Target
from latbench.tuning.agreement import agreement
from latbench.tuning.candidates import BASELINE, candidates_of, describe, with_settings
from latbench.tuning.choice import next_trial
from latbench.tuning.conclusion import conclude
from latbench.tuning.trials import PlannedTrial, record_trial
from latbench_operator import spending
from latbench_operator.benchmark.measurements import stored_measurements
from latbench_operator.names import ChildNames
from latbench_operator.observation import Observation
from latbench_operator.waits import OUT_OF_MEMORY_REASONS, POD_REASONS, Failure, Reason

_CRASH_PROBLEMS = (ProblemKind.SERVER_OUT_OF_MEMORY, ProblemKind.SERVER_CRASHED)
_CRASHES = {*OUT_OF_MEMORY_REASONS, *_CRASH_PROBLEMS, Reason.SERVER_CRASHED, FaultReason.SERVER_UNAVAILABLE}
# In the baseline these are mistakes that no candidate would mend.
_WRONG_SETTINGS = {
    Reason.BAD_SERVER_ARGUMENT,
    Reason.CONTEXT_TOO_LONG,
    Reason.MODEL_UNAVAILABLE,
    Reason.INVALID_SPEC,
    FaultReason.BAD_INPUT,
    FaultReason.PREFLIGHT_FAILED,
}
_NO_ROOM = {Reason.UNSCHEDULABLE, Reason.QUOTA_EXCEEDED}
DISRUPTIONS = {
    *(POD_REASONS[pod].evicted for pod in ("server", "coordinator", "worker")),
    *(POD_REASONS[pod].lost for pod in ("server", "coordinator", "worker")),
    Reason.PRECHECK_FAILED,
    Reason.TARGET_EVICTED,
    Reason.SERVER_LEFT_IDLE,
    Reason.INTERRUPTED,
    VerdictReason.INVALID_MEASUREMENT,
}
"""These say nothing about a candidate, and may not happen again."""
_SILENCES = {
    FaultReason.SERVER_UNAVAILABLE,
    FaultReason.PREFLIGHT_FAILED,
    FaultReason.UNREACHABLE,
    FaultReason.COORDINATOR_UNREACHABLE,
}
"""The network can cause these too, so they count only if they happen twice in a row."""
MAX_REPEATS = 3
_LOG_LOST = Failure(Reason.MEASUREMENTS_LOST, "the ConfigMap with its earlier trials was deleted")


def plan_trial(spec: BenchmarkSpec, target: Target, log: TuningLog) -> TrialStatus | None:
    """The trial that follows those of the log. None if the tuner has finished, or the target is not tuned."""
    server, search = target.managed, spec.load.search
    if not (server and server.tune and search and (planned := next_trial(server, search, log.trials))):
        return None
    return TrialStatus(
        number=log.numbers[-1],
        kind=planned.kind,
        candidate=planned.candidate,
        settings=describe(server, candidates_of(server)[planned.candidate]),
        search=planned.search.model_dump(mode="json", exclude_none=True),
        held_seconds=sum(trial.seconds for trial in log.trials) + sum(log.repeated.values()),
        confirmations=[log.numbers[at] for at, trial in enumerate(log.trials) if trial.kind == "Confirmation"],
    )


def as_trial(spec: BenchmarkSpec, target: Target, trial: TrialStatus) -> tuple[BenchmarkSpec, Target]:
    """The spec and the target of an ordinary benchmark that measures the trial's candidate."""
    assert target.managed
    server = with_settings(target.managed, candidates_of(target.managed)[trial.candidate])
    # A variant is served under its own name.
    model = server.model if target.model and target.model == target.managed.model else target.model
    candidate = target.model_copy(update={server.launch.container: server, "model": model})
    targets = [candidate if each.name == target.name else each for each in spec.targets]
    load = spec.load.model_copy(update={"search": Search.model_validate(trial.search)})
    return spec.model_copy(update={"targets": targets, "load": load}), candidate


def _read_log(api: Api, benchmark: Object, target: str, number: int) -> TuningLog | None:
    """The log as it was after the trial with this number."""
    if not number:
        return TuningLog()
    child_names = ChildNames(benchmark, target, number)
    config_map = api.get("ConfigMap", child_names.namespace, child_names.name("tuning"))
    return unpack_tuning_log(config_map) if config_map else None


def _failure(measured: TargetResult) -> Fault | None:
    """A crash under load comes first, as any error then follows from it. An evicted server looks crashed too."""
    crashes = [problem for problem in measured.problems if problem.kind in _CRASH_PROBLEMS]
    if not crashes or (measured.error and measured.error.reason == Reason.TARGET_EVICTED):
        return measured.error
    first = min(crashes, key=lambda problem: problem.kind != ProblemKind.SERVER_OUT_OF_MEMORY)
    return Fault(reason=first.kind, message=first.message)


def _why_unmeasured(measured: TargetResult) -> Fault | None:
    """Set if the load generator could measure no load validly, which says nothing about the candidate."""
    capacity = measured.capacity
    if capacity and capacity.limited_by == "Client" and not capacity.rate:
        return Fault(reason=VerdictReason.INVALID_MEASUREMENT, message=capacity.message)
    return None


def _is_finding(failure: Fault, observation: Observation) -> bool:
    """Whether the candidate's settings caused it. Any other failure says nothing about them."""
    trial, own, tuned = observation.status.trial, observation.target.managed, observation.tuned
    assert trial and own and tuned and tuned.managed
    if failure.reason in _CRASHES:
        return True
    if trial.candidate == BASELINE:
        return False
    # The load pods are created only after the control channel.
    is_servers = not observation.channel_config_map
    lacks_room = failure.reason in _NO_ROOM and own.replicas != tuned.managed.replicas
    return failure.reason in _WRONG_SETTINGS or (is_servers and (lacks_room or failure.reason == Reason.NOT_READY))


def _is_worth_repeating(failure: Fault, number: int, log: TuningLog) -> bool:
    if len(log.repeated) >= MAX_REPEATS:
        return False
    # Where no load has got through yet, the cause is more likely a mistake in the spec or in a NetworkPolicy.
    has_worked = bool(log.trials) or failure.reason == FaultReason.SERVER_UNAVAILABLE
    is_first_silence = failure.reason in _SILENCES and has_worked and number - 1 not in log.repeated
    return failure.reason in DISRUPTIONS or is_first_silence


def _with_this_trial(api: Api, observation: Observation, log: TuningLog) -> TuningLog | None:
    """None if the trial was cut short by something other than its candidate, and is not to be repeated."""
    status, spec, tuned = observation.status, observation.spec, observation.tuned
    assert status.trial and spec.load.search and tuned and tuned.managed
    saved = stored_measurements(api, observation.child_names, status.error, spec.cancel)
    seconds = max(spending.held_s(observation) - status.trial.held_seconds, 0)
    if failure := _failure(saved.target) or _why_unmeasured(saved.target):
        if _is_worth_repeating(failure, status.trial.number, log) and not spec.cancel:
            return log.model_copy(update={"repeated": log.repeated | {status.trial.number: round(seconds, 1)}})
        if not _is_finding(failure, observation):
            return None
        planned = PlannedTrial(status.trial.candidate, status.trial.kind, spec.load.search)
        trial = record_trial(tuned.managed, planned, TargetResult(name=status.name, error=failure), seconds)
        first_failure = log.first_failure if log.trials else failure
        return log.model_copy(update={"trials": [*log.trials, trial], "first_failure": first_failure})
    if not saved.trial:
        return None
    replies = log.baseline_replies
    # The coordinator has made the predictions, which take too long for a reconcile.
    trial = saved.trial.model_copy(update={"candidate": status.trial.candidate, "seconds": round(seconds, 1)})
    if trial.candidate == BASELINE:
        replies = replies or saved.replies or {}
    else:
        trial.agreement = agreement(replies, saved.replies or {})
    return log.model_copy(update={"trials": [*log.trials, trial], "baseline_replies": replies})


def end_trial(api: Api, observation: Observation, user_spec: BenchmarkSpec) -> TrialStatus | None:
    """Logs the trial that has just been collected, and returns the next one if there is one. It can be repeated."""
    child_names, tuned = observation.child_names, observation.tuned
    assert tuned
    benchmark, number = child_names.benchmark, child_names.trial
    if not (log := _read_log(api, benchmark, tuned.name, number)):
        before = _read_log(api, benchmark, tuned.name, number - 1)
        if not (before and (log := _with_this_trial(api, observation, before))):
            return None
        if not api.create(child_names.child("ConfigMap", "tuning") | pack_tuning_log(log) | {"immutable": True}):
            return end_trial(api, observation, user_spec)  # Another operator was quicker.
    return None if user_spec.cancel else plan_trial(user_spec, tuned, log)


def tuned_result(
    api: Api, benchmark: Object, spec: BenchmarkSpec, target: Target, status: TargetStatus
) -> TargetResult:
    """The winner's measurements, or else the baseline's, with all that the trials found."""
    assert status.trial and target.managed and spec.load.search
    last = status.trial.number

    def measured(number: int, error: Fault | None) -> TargetResult:
        return stored_measurements(api, ChildNames(benchmark, target.name, number), error, spec.cancel).target

    log, why_stopped = _read_log(api, benchmark, target.name, last), None
    if not log:
        unfinished = measured(last, status.error)
        log = _read_log(api, benchmark, target.name, last - 1)
        why_stopped = unfinished.error or _why_unmeasured(unfinished)
    if not log:
        log, why_stopped = TuningLog(), _LOG_LOST.fault()
    tuning = conclude(target.managed, spec.load.search, log.trials)
    if tuning.winning_trial is None:
        result = measured(log.numbers[0], log.first_failure if log.trials else status.error)
    else:
        result = measured(log.numbers[tuning.winning_trial], None)
    if why_stopped and last > 1:
        message = f"the tuner stopped in trial {last} ({status.trial.settings}): {why_stopped.message}"
        result.error = Fault(reason=why_stopped.reason, message=message, log=why_stopped.log)
    elif not (tuning.finished or spec.cancel):
        result.error = result.error or status.error
    return result.model_copy(update={"tuning": tuning})
