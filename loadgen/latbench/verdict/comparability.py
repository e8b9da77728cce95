"""What keeps figures out of rankings and baselines."""

from latbench.result.run import TargetResult
from latbench.result.stage import ObjectiveOutcome, Problem, StageResult
from latbench.spec.objective import Metric

_WITHHOLDING_KINDS: dict[Metric, tuple[str, ...]] = {
    "tpot": ("StreamBuffered", "UsageTooLow", "UnseenTokens", "ToolCallHeldBack", "OnePiece"),
    "itl": ("StreamBuffered", "OnePiece"),
}
"""By metric, the problems of replies that give no sure figure for it."""


def why_unmeasured(stage: StageResult, goal: ObjectiveOutcome) -> Problem | None:
    """What kept an objective's figure from being measured, however fast the server was."""
    kinds = _WITHHOLDING_KINDS.get(goal.metric, ()) if goal.observed_ms is None else ()
    return next((problem for problem in stage.problems if problem.kind in kinds), None)


def why_not_comparable(target: TargetResult, stage: StageResult | None) -> str | None:
    """Why the stage cannot be compared with others, if it cannot. For a search, give the stage at capacity."""
    if target.error:
        return target.error.message
    if target.capacity and target.interrupted:
        return target.capacity.message
    problems = [*target.problems, *(stage.problems if stage else [])]
    if target.capacity:
        # Others' requests can have failed a probe that would have passed. What else an overload brings is no flaw.
        problems += [each for probe in target.stages for each in probe.problems if each.kind == "OtherTraffic"]
    return next((problem.message for problem in problems if problem.misleads), None)
