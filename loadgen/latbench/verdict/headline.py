"""Chooses one of a target's stages to show or to diagnose."""

from latbench.result.run import TargetResult
from latbench.result.stage import StageResult


def mean_in_flight(stage: StageResult) -> float:
    """Requests in flight by Little's law. Unlike throughput, it keeps rising past the server's limit."""
    if not stage.e2e_ms:
        return float("inf")
    return (stage.client.offered_per_second or 0) * stage.e2e_ms.mean / 1e3


def _heaviest(stages: list[StageResult]) -> StageResult | None:
    return max(reversed(stages), key=mean_in_flight, default=None)


def stage_to_diagnose(target: TargetResult) -> StageResult | None:
    """The lightest load that failed, which shows the first bottleneck. If none failed, the heaviest."""
    valid = [stage for stage in target.stages if stage.valid]
    failed = [stage for stage in valid if stage.judged and not stage.passed]
    steady = [stage for stage in failed if not target.is_burst(stage)]
    return min(steady or failed, key=mean_in_flight) if failed else _heaviest(valid)


def headline_stage(target: TargetResult) -> StageResult | None:
    """The stage that stands for the target: its capacity, or its heaviest judged load, or what it failed at."""
    if target.capacity_stage:
        return target.capacity_stage
    judged = [stage for stage in target.stages if stage.judged and stage.valid]
    if judged and all(stage.passed for stage in judged):
        return _heaviest(judged)
    return stage_to_diagnose(target) or next(iter(target.stages), None)
