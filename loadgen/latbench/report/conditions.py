"""The conditions under which a run's answer holds: its workload, objectives, demand and currency."""

from collections.abc import Iterator

from latbench.report.ranking import describe_demand
from latbench.result.cost import Comparison
from latbench.result.formatting import listed, number, percentile_name
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.headline import headline_stage

_ARRIVALS = {
    "Poisson": "arriving at random",
    "Gamma": "arriving at random",
    "Constant": "evenly spaced",
    "Replay": "arriving as in a trace",
}


def _workload_parts(spec: BenchmarkSpec, stage: StageResult) -> Iterator[str]:
    workload = spec.workload
    measured = {
        "inputs": stage.inputs,
        "images": stage.images,
        "prompt tokens": stage.prompt_tokens,
        "output tokens": stage.output_tokens,
    }
    means = [f"{number(each.mean)} {name}" for name, each in measured.items() if each]
    yield f"{workload.api} requests" + (f" that average {listed(means)}" if means else "")
    if workload.dataset or workload.sessions:
        yield "from a file"
    if workload.mix:
        yield f"in a mix of {listed([each.name for each in workload.mix])}"
    if stage.turns:
        yield "in conversations"
    if stage.planned_cache_hit_rate:
        yield f"with {stage.planned_cache_hit_rate:.0%} of prompt tokens repeated"
    if stage.load.arrivals:
        yield _ARRIVALS[stage.load.arrivals]


def _objectives(spec: BenchmarkSpec) -> list[str]:
    by_class = {None: spec.objectives} | {each.name: each.objectives for each in spec.workload.mix or []}
    return [
        f"{percentile_name(objective.metric, objective.percentile, name)} within {number(objective.max.ms, 8)} ms"
        for name, objectives in by_class.items()
        for objective in objectives or []
    ]


def conditions(spec: BenchmarkSpec, targets: list[TargetResult], comparison: Comparison | None) -> dict[str, str]:
    """By heading. The workload is as measured on the first ranked target, or else on the first."""
    best = comparison.ranking[0].name if comparison and comparison.ranking else None
    stages = (headline_stage(target) for target in sorted(targets, key=lambda target: target.name != best))
    stage = next(filter(None, stages), None)
    found = {
        "Workload": ", ".join(_workload_parts(spec, stage)) if stage else "",
        "Objectives": ", ".join(_objectives(spec)),
    }
    if comparison and comparison.basis == "MonthlyCost":
        found["Demand"] = describe_demand(comparison)
    if comparison and comparison.basis != "Capacity" and not comparison.currency:
        found["Currency"] = "that of the prices, which the field currency can name"
    return {heading: text for heading, text in found.items() if text}
