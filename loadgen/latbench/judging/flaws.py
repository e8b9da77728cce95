"""What keeps figures out of rankings and baselines."""

from latbench.result.run import TargetResult
from latbench.result.stage import StageResult


def flaw_of(target: TargetResult, stage: StageResult | None) -> str | None:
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
