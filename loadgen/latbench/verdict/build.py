"""Builds the result from the measurements. `latbench run` and the operator both use this."""

from datetime import UTC, datetime

from latbench.reasons import ProblemKind
from latbench.result.run import Result, TargetResult
from latbench.result.stage import StageResult
from latbench.server_metrics.findings import server_problems
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.inconclusive import inconclusive_problem
from latbench.verdict.pricing import reprice
from latbench.verdict.rules import stage_failures, target_passes, verdict_of


def _judge_stage(spec: BenchmarkSpec, target: TargetResult, stage: StageResult) -> None:
    """Sets the stage's problems and `passed`. Judging a stage again changes nothing."""
    new_problems = [problem for problem in server_problems(stage, target) if problem not in stage.problems]
    stage.problems = [problem for problem in stage.problems + new_problems if problem.kind != ProblemKind.INCONCLUSIVE]
    stage.passed = stage.valid and not any(stage_failures(stage, spec.max_error_rate))
    if stage.passed and stage.judged and (problem := inconclusive_problem(stage)):
        stage.problems.append(problem)
        stage.passed = False


def _judged(spec: BenchmarkSpec, target: TargetResult, cancelled: bool) -> TargetResult:
    # A local run builds a result after each stage, so only the levels that change are copied.
    target = target.model_copy(update={"stages": [stage.model_copy() for stage in target.stages]})
    for stage in target.stages:
        _judge_stage(spec, target, stage)
    target.passed = target_passes(target, spec) and not cancelled
    if target.confirmation:
        target.confirmation = _judged(spec, target.confirmation, cancelled)
    return target


def build_result(name: str, spec: BenchmarkSpec, targets: list[TargetResult], cancelled: bool = False) -> Result:
    targets = [_judged(spec, target, cancelled) for target in targets]
    result = Result(
        name=name,
        finished_at=datetime.now(UTC).replace(microsecond=0),
        verdict=verdict_of(spec, targets, cancelled),
        targets=targets,
        spec=spec.model_dump(mode="json", exclude_none=True),
    )
    # A comparison quotes its targets' errors, so it is made from the result's own, in which secrets are hidden.
    return reprice(result, spec)
