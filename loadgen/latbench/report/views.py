"""A result as the HTML report presents it: which targets and stages come first, and in which colours."""

from dataclasses import dataclass
from functools import cached_property

from latbench.latency import LATENCIES, Metric
from latbench.reasons import VerdictReason
from latbench.result.cost import Standing
from latbench.result.formatting import listed_stages
from latbench.result.run import Result, TargetResult
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.headline import headline_stage

COLOURS = 10
"""How many colours report.css has for targets."""


@dataclass(frozen=True)
class TargetView:
    target: TargetResult
    colour: int
    standing: Standing | None

    @property
    def name(self) -> str:
        return self.target.name

    @cached_property
    def capacity_stage(self) -> StageResult | None:
        """The stage that the target is ranked by, or that its search found."""
        return self.target.stage(self.standing.stage if self.standing else None) or self.target.capacity_stage

    @cached_property
    def key_stage(self) -> StageResult | None:
        """The stage that stands for the target."""
        return self.capacity_stage or headline_stage(self.target)


def metrics_of(stages: list[StageResult]) -> list[Metric]:
    """The metrics that were measured. One that only repeats another is left out, unless an objective names it."""

    def is_shown(stage: StageResult, metric: Metric) -> bool:
        has_objective = any(objective.metric == metric for objective in stage.objectives)
        return stage.latency(metric) is not None and (has_objective or not stage.is_repeat(metric))

    return [metric for metric in LATENCIES if any(is_shown(stage, metric) for stage in stages)]


TargetStage = tuple[TargetView, StageResult]


@dataclass(frozen=True)
class RunView:
    result: Result
    spec: BenchmarkSpec
    target_views: list[TargetView]
    """In the ranking's order, where there is one."""

    @property
    def simulated(self) -> list[str]:
        return [target.name for target in self.result.targets if target.setup.simulated]

    @property
    def partly_real(self) -> bool:
        return any(target.stages and not target.setup.simulated for target in self.result.targets)

    @cached_property
    def stages(self) -> list[StageResult]:
        return [stage for target in self.result.targets for stage in target.steady_stages]

    @cached_property
    def metrics(self) -> list[Metric]:
        return metrics_of(self.stages)

    @property
    def has_several_targets(self) -> bool:
        return len(self.target_views) > 1

    @property
    def featured(self) -> TargetView | None:
        """The only target, or the one that the headline recommends."""
        if not self.has_several_targets:
            return next(iter(self.target_views), None)
        comparison = self.result.comparison
        verdict = self.result.verdict
        if not comparison or verdict.phase not in ("Passed", "Failed") or verdict.reason == VerdictReason.REGRESSED:
            return None
        return next((target_view for target_view in self.target_views if target_view.name == comparison.winner), None)

    @cached_property
    def key_stages(self) -> list[TargetStage]:
        return [(target_view, stage) for target_view in self.target_views if (stage := target_view.key_stage)]

    @cached_property
    def by_stage(self) -> dict[str, list[TargetStage]]:
        """The key stages first, and then each stage by its name."""
        named: dict[str, list[TargetStage]] = {}
        for target_view in self.target_views:
            for stage in target_view.target.steady_stages:
                named.setdefault(stage.name, []).append((target_view, stage))
        if not self.key_stages:
            return {}
        name, *other_names = {stage.name for _, stage in self.key_stages}
        if not other_names and len(self.key_stages) == len(named.get(name, [])):
            return {name: self.key_stages} | named
        ranked = any(target_view.capacity_stage for target_view in self.target_views)
        title = "Each at its capacity" if ranked else "Each at its key stage"
        return {title: self.key_stages} | named

    @cached_property
    def side_by_side(self) -> dict[str, list[TargetStage]]:
        """The key stages, and the stages that several targets ran."""
        return {name: own for name, own in self.by_stage.items() if len(own) > 1 or own is self.key_stages}

    @cached_property
    def by_target(self) -> dict[str, list[TargetStage]]:
        return {
            view.name: [(view, stage) for stage in listed_stages(view.target)]
            for view in self.target_views
            if view.target.steady_stages
        }


def run_view(result: Result) -> RunView:
    standings = {standing.name: standing for standing in result.comparison.ranking} if result.comparison else {}
    if len(result.targets) == 1 and not result.targets[0].passed:
        standings = {}  # The report then leads with the stage that failed, not with the cost of one that passed.
    places = {name: place for place, name in enumerate(standings)}
    target_views = [
        TargetView(target, place % COLOURS, standings.get(target.name)) for place, target in enumerate(result.targets)
    ]
    target_views.sort(key=lambda target_view: places.get(target_view.name, len(places)))
    return RunView(result, BenchmarkSpec.model_validate(result.spec), target_views)
