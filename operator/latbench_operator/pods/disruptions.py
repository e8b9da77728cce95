"""Marks the stages during which a target's pod crashed or was evicted. The coordinator may not have known."""

import math

from latbench.driver import Eviction
from latbench.kube.api import Object
from latbench.kube.channel import Downtime
from latbench.reasons import FaultReason, ProblemKind
from latbench.result.run import Fault, TargetResult
from latbench.result.stage import Problem, StageResult
from latbench_operator.names import parse_time
from latbench_operator.pods.diagnosis import pod_failure
from latbench_operator.pods.start_failure import REASONS
from latbench_operator.pods.state import termination
from latbench_operator.waits import OUT_OF_MEMORY_REASONS, Reason

CONNECTION_FAULTS = (FaultReason.UNREACHABLE, FaultReason.PREFLIGHT_FAILED)
_CRASH_UNCERTAINTY_S = 2
_PROBLEM_OF_EXIT = {
    reason: ProblemKind.SERVER_OUT_OF_MEMORY if reason in OUT_OF_MEMORY_REASONS else ProblemKind.SERVER_CRASHED
    for reason in (Reason.SERVER_CRASHED, *REASONS.values())
}


def _add_problem(stages: list[StageResult], problem: Problem) -> None:
    for stage in stages:
        if problem not in stage.problems:
            stage.problems.append(problem)
        if problem.effect == "Invalid":
            stage.valid = False


def mark_eviction(target: TargetResult, eviction: Eviction) -> None:
    if eviction.after >= (target.ended or math.inf):
        return
    problem = eviction.problem()
    _add_problem([stage for stage in target.stages if stage.window.drained > eviction.after], problem)
    target.error = Fault(reason=problem.kind, message=problem.message)
    if target.capacity and not any(stage.valid for stage in target.stages if stage.name == target.capacity.stage):
        target.capacity = None


def _failed_before_the_load(target: TargetResult) -> bool:
    return bool(not target.stages and target.error and target.error.reason in CONNECTION_FAULTS)


def ended_on_failed_requests(target: TargetResult) -> bool:
    """A crash may be the cause."""
    return _failed_before_the_load(target) or any(stage.requests.failed for stage in target.stages[-1:])


def _overlaps(stage: StageResult, downtime: Downtime) -> bool:
    """A crash's time is known only to the second. Near a stage's end, failed requests show that it was inside."""
    start = downtime.start - _CRASH_UNCERTAINTY_S if stage.requests.failed else downtime.start
    return stage.window.drained > start and stage.window.start < (downtime.end or math.inf)


def mark_crash(target: TargetResult, pod: str, downtime: Downtime) -> None:
    """Other replicas may keep a crash out of the error rate, but the figures are then not those of the whole target."""
    problem = Problem.of(ProblemKind.SERVER_CRASHED, f"pod {pod} crashed ({downtime.how})")
    affected = [stage for stage in target.stages if _overlaps(stage, downtime)]
    _add_problem(affected, problem)
    if target.error and _failed_before_the_load(target):
        target.error = Fault(reason=problem.kind, message=f"{problem.message}, and {target.error.message}")
    if affected and target.capacity:
        target.problems.append(problem)  # A search expects probes to fail, so a stage's problem would not fail it.


def mark_server_exit(target: TargetResult, server: Object) -> None:
    """Adds the log of a managed server that crashed before the last reply."""
    stopped_at = parse_time(termination(server).get("finishedAt"))
    if stopped_at and stopped_at.timestamp() > (target.ended or math.inf):
        return
    failure = pod_failure(server)
    if failure and failure.reason == Reason.SERVER_LEFT_IDLE:  # Its node lost the API server, or the load had died.
        target.error = target.error or failure.fault()
    if not failure or failure.reason not in _PROBLEM_OF_EXIT:
        return
    if target.stages:
        log = " | ".join(failure.log or [])
        message = f"{failure.message[:300]}. Its last log lines: {log[-600:]}"
        target.problems.append(Problem.of(_PROBLEM_OF_EXIT[failure.reason], message))
    else:
        target.error = failure.fault()
