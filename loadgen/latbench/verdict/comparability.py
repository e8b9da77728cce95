"""Says why a figure is missing, or why it must stay out of rankings and baselines."""

from latbench.latency import LATENCIES
from latbench.reasons import ProblemKind
from latbench.result.run import TargetResult
from latbench.result.stage import ObjectiveOutcome, Problem, StageResult


def why_unmeasured(stage: StageResult, objective: ObjectiveOutcome) -> Problem | None:
    """What kept an objective's figure from being measured, however fast the server was."""
    if objective.observed_ms is not None:
        return None
    kinds = LATENCIES[objective.metric].unmeasured_by
    return next((problem for problem in stage.problems if problem.kind in kinds), None)


def why_not_comparable(target: TargetResult, stage: StageResult | None) -> str | None:
    """Why the stage cannot be compared with others, if it cannot. For a search, give the stage at capacity."""
    if target.error:
        return target.error.message
    if target.capacity and target.interrupted:
        return target.capacity.message
    problems = [*target.problems, *(stage.problems if stage else [])]
    if target.capacity:
        # Other clients can fail any probe, which lowers the capacity. A probe's other problems are expected.
        problems += [
            each for probe in target.stages for each in probe.problems if each.kind == ProblemKind.OTHER_TRAFFIC
        ]
    return next((problem.message for problem in problems if problem.misleads), None)
