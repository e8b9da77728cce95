"""From measurements to the result. The command and the operator both end here."""

from datetime import UTC, datetime

from latbench.result.formatting import INCONCLUSIVE
from latbench.result.run import Result, TargetResult
from latbench.server_metrics.findings import server_problems
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.cost import cost_in
from latbench.verdict.inconclusive import inconclusive
from latbench.verdict.ranking import compare_targets
from latbench.verdict.rules import stage_failures, target_passes, verdict_of


def build_result(name: str, spec: BenchmarkSpec, targets: list[TargetResult], cancelled: bool = False) -> Result:
    # Copied only as deep as they are changed, since a local run concludes after each stage.
    targets = [each.model_copy(update={"stages": [stage.model_copy() for stage in each.stages]}) for each in targets]
    prices = {target.name: target.price for target in spec.targets}
    for target in targets:
        for stage in target.stages:
            found = [problem for problem in server_problems(stage, target) if problem not in stage.problems]
            stage.problems = [problem for problem in stage.problems + found if problem.kind != INCONCLUSIVE]
            stage.cost = cost_in(spec, target, stage, prices[target.name])
            stage.passed = stage.valid and not any(stage_failures(stage, spec.max_error_rate))
            if stage.passed and stage.judged and (uncertainty := inconclusive(stage)):
                stage.problems.append(uncertainty)
                stage.passed = False
        target.passed = target_passes(target, spec) and not cancelled
    result = Result(
        name=name,
        finished_at=datetime.now(UTC).replace(microsecond=0),
        verdict=verdict_of(spec, targets, cancelled),
        targets=targets,
        spec=spec.model_dump(mode="json", exclude_none=True),
    )
    # A comparison quotes its targets' errors, so it is made from the result's own, in which secrets are hidden.
    result.comparison = compare_targets(spec, result.targets, cancelled)
    return result
