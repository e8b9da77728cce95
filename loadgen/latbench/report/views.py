"""Which targets and stages a report puts first."""

from dataclasses import dataclass
from functools import cached_property

from latbench.result.cost import Standing
from latbench.result.run import Result, TargetResult
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.headline import headline_stage

COLOURS = 10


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
        """The one that it is ranked by, or that its search found."""
        return self.target.stage(self.standing.stage if self.standing else None) or self.target.capacity_stage

    @cached_property
    def key_stage(self) -> StageResult | None:
        return self.capacity_stage or headline_stage(self.target)


Pair = tuple[TargetView, StageResult]


@dataclass(frozen=True)
class Outline:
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
        return [stage for target in self.result.targets for stage in target.stages]

    @property
    def several(self) -> bool:
        return len(self.target_views) > 1

    @property
    def lead(self) -> TargetView | None:
        """The only target, or the one that the headline recommends."""
        comparison, verdict = self.result.comparison, self.result.verdict
        stands = verdict.phase in ("Passed", "Failed") and verdict.reason != "Regressed"
        winner = comparison.winner if comparison and stands else None
        return next((one for one in self.target_views if one.name == winner or not self.several), None)

    def costs_less_if_faster(self, target_view: TargetView) -> bool:
        """Whether its cost at capacity is an upper bound: it pays rent, and its limit was not found."""
        rents = any(one.name == target_view.name and one.price and one.price.per_gpu_hour for one in self.spec.targets)
        return bool(rents and target_view.standing and target_view.standing.lower_bound)

    @cached_property
    def key_stages(self) -> list[Pair]:
        return [(target_view, stage) for target_view in self.target_views if (stage := target_view.key_stage)]

    @cached_property
    def by_stage(self) -> dict[str, list[Pair]]:
        """The key stages first, and then each stage by its name."""
        named: dict[str, list[Pair]] = {}
        for target_view in self.target_views:
            for stage in target_view.target.stages:
                named.setdefault(stage.name, []).append((target_view, stage))
        if not (key := self.key_stages):
            return {}
        names = {stage.name for _, stage in key}
        if len(names) == 1 and len(key) == len(named[name := key[0][1].name]):
            return {name: key} | named
        ranked = any(target_view.capacity_stage for target_view in self.target_views)
        return {"Each at its capacity" if ranked else "Each at its key stage": key} | named

    @cached_property
    def by_target(self) -> dict[str, list[Pair]]:
        return {
            one.name: [(one, stage) for stage in one.target.stages] for one in self.target_views if one.target.stages
        }


def outline(result: Result) -> Outline:
    standings = {standing.name: standing for standing in result.comparison.ranking} if result.comparison else {}
    if len(result.targets) == 1 and not result.targets[0].passed:
        standings = {}  # The news is the stage that failed, and not the price of one that passed.
    places = {name: place for place, name in enumerate(standings)}
    target_views = [
        TargetView(target, place % COLOURS, standings.get(target.name)) for place, target in enumerate(result.targets)
    ]
    target_views.sort(key=lambda target_view: places.get(target_view.name, len(places)))
    return Outline(result, BenchmarkSpec.model_validate(result.spec), target_views)
