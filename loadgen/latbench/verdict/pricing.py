"""Sets all that depends on prices in a result, so that new prices need no new measurement."""

from latbench.reasons import ProblemKind
from latbench.result.run import Result, TargetResult
from latbench.result.stage import Problem
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.pricing import with_pricing
from latbench.spec.target import Price
from latbench.verdict.budget import priced_spend, total_spend
from latbench.verdict.cost import cost_in
from latbench.verdict.ranking import compare_targets


def _priced_target(spec: BenchmarkSpec, target: TargetResult, price: Price | None) -> TargetResult:
    problems = [problem for problem in target.problems if problem.kind != ProblemKind.GPU_COUNT_UNKNOWN]
    if target.gpu_count_unknown and price and price.per_gpu_hour and not price.gpus:
        message = "its pods do not show how many GPUs it uses, so its cost is not known; set price.gpus"
        problems.append(Problem.of(ProblemKind.GPU_COUNT_UNKNOWN, message))
    target = target.model_copy(update={"problems": problems, "spend": priced_spend(target, price)})
    costs = [None if target.is_burst(stage) else cost_in(spec, target, stage, price) for stage in target.stages]
    target.stages = [stage.model_copy(update={"cost": cost}) for stage, cost in zip(target.stages, costs, strict=True)]
    return target


def reprice(result: Result, spec: BenchmarkSpec) -> Result:
    """The result at this spec's prices, demand and currency. Its measurements and its verdict stay."""
    prices = {target.name: target.price for target in spec.targets}
    targets = [_priced_target(spec, target, prices.get(target.name)) for target in result.targets]
    changes = {
        "targets": targets,
        "spend": total_spend(target.spend for target in targets if not target.kept_from),
        "comparison": compare_targets(spec, targets, cancelled=result.verdict.phase == "Cancelled"),
        "spec": with_pricing(result.spec, spec.model_dump(mode="json", exclude_none=True)),
    }
    return result.model_copy(update=changes)


def has_other_prices(result: Result, spec: BenchmarkSpec) -> bool:
    return with_pricing(result.spec, spec.model_dump(mode="json", exclude_none=True)) != result.spec
