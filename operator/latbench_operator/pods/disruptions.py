"""Marks the stages that the fate of a target's pods has touched. The coordinator may have heard late, or never."""

import math

from latbench.driver import Eviction
from latbench.kube.api import Object
from latbench.kube.channel import Downtime
from latbench.result.run import Fault, TargetResult
from latbench.result.stage import Problem, StageResult
from latbench_operator.names import parse_time
from latbench_operator.pods import diagnosis
from latbench_operator.pods.state import termination

# Kubernetes gives a crash's time to the second. Failed requests tell on which side of a stage's end it lay.
_CRASH_UNCERTAINTY_S = 2


def _mark(stages: list[StageResult], problem: Problem) -> None:
    for stage in stages:
        stage.problems += [] if problem in stage.problems else [problem]
        stage.valid &= problem.effect != "Invalid"


def mark_eviction(target: TargetResult, eviction: Eviction) -> None:
    if eviction.after < (target.ended or math.inf):
        problem = eviction.problem()
        _mark([stage for stage in target.stages if stage.window.drained > eviction.after], problem)
        target.error = Fault(reason=problem.kind, message=problem.message)
        if target.capacity and not any(one.valid for one in target.stages if one.name == target.capacity.stage):
            target.capacity = None


def mark_crash(target: TargetResult, pod: str, downtime: Downtime) -> None:
    """Other replicas may hide a crash from the error rate, but the figures are then not the whole target's."""
    problem = Problem(kind="ServerCrashed", effect="Failed", message=f"pod {pod} crashed ({downtime.how})")
    touched = [
        stage
        for stage in target.stages
        if stage.window.drained > downtime.start - (_CRASH_UNCERTAINTY_S if stage.requests.failed else 0)
        and stage.window.start < (downtime.end or math.inf)
    ]
    _mark(touched, problem)
    if touched and target.capacity:
        target.problems.append(problem)  # A search expects probes to fail.


def note_end(target: TargetResult, server: Object) -> None:
    """A managed server that crashed before the last reply adds its log."""
    stopped = parse_time(termination(server).get("finishedAt"))
    if stopped and stopped.timestamp() > (target.ended or math.inf):
        return
    if not (end := diagnosis.pod_failure(server)) or end.reason not in ("ServerCrashed", "ServerOutOfMemory"):
        return
    if not target.stages:
        target.error = end.fault()
    else:
        message = f"{end.message[:300]}. Its last log lines: {' | '.join(end.log or [])[-600:]}"
        target.problems.append(Problem(kind=end.reason, effect="Failed", message=message))
