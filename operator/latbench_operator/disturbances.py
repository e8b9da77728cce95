"""Marks the stages that the fate of a target's pods has touched. The coordinator may have heard late, or never."""

import math

from latbench.assignment import Eviction
from latbench.cluster.api import Object
from latbench.result.run import Fault, TargetResult
from latbench.result.stage import Problem
from latbench_operator import trouble
from latbench_operator.children import moment, name_of
from latbench_operator.pods import termination, true_since


def _mark(target: TargetResult, problem: Problem, start: float, end: float = math.inf) -> None:
    for stage in target.stages:
        if stage.window.drained > start and stage.window.start < end and problem not in stage.problems:
            stage.problems.append(problem)
            stage.valid &= problem.effect != "Invalid"


def mark_eviction(target: TargetResult, eviction: Eviction) -> None:
    if eviction.after < (target.ended or math.inf):
        problem = eviction.problem()
        _mark(target, problem, eviction.after)
        target.error = Fault(reason=problem.kind, message=problem.message)
        if target.capacity and not any(one.valid for one in target.stages if one.name == target.capacity.stage):
            target.capacity = None


def mark_crash(target: TargetResult, pod: Object) -> None:
    """Other replicas may hide a crash from the error rate, but the figures are then not the whole target's."""
    end = termination(pod) or termination(pod, "lastState")
    if (crashed := moment(end.get("finishedAt"))) and "deletionTimestamp" not in pod["metadata"]:
        how = end.get("reason") if end.get("reason") == "OOMKilled" else f"exit code {end['exitCode']}"
        problem = Problem(kind="ServerCrashed", effect="Failed", message=f"pod {name_of(pod)} crashed ({how})")
        ready = true_since(pod, "Ready")
        back = ready.timestamp() if ready and ready >= crashed else math.inf
        _mark(target, problem, crashed.timestamp() + 1, back)  # Kubernetes rounds its times down to the second.


def note_end(target: TargetResult, server: Object) -> None:
    """We delete no managed server before its target is collected, so one that has ended did so under load."""
    if not (end := trouble.ending(server)) or end.reason not in ("ServerCrashed", "ServerOutOfMemory"):
        return
    if not target.stages:
        target.error = end.fault()
    else:
        message = f"{end.message[:300]}. Its last log lines: {' | '.join(end.log or [])[-600:]}"
        target.problems.append(Problem(kind=end.reason, effect="Failed", message=message))
