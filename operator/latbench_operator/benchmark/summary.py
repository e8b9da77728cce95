"""The row of `kubectl get`: one stage's figures, and a few words on whose they are and how the run ended."""

from latbench.kube.status import BenchmarkStatus, Summary
from latbench.result.base import clip
from latbench.result.capacity import Capacity
from latbench.result.cost import Comparison
from latbench.result.formatting import error_share, money, number, percentiles
from latbench.result.live import LiveFigures
from latbench.result.run import Result, TargetResult, Verdict
from latbench.result.stage import StageResult
from latbench.result.tuning import Tuning
from latbench_operator.benchmark.figures import main_stage

_PROVISIONAL = "~"


def _summary(target: str, stage: str, figures: StageResult | LiveFigures) -> Summary:
    mark = _PROVISIONAL if isinstance(figures, LiveFigures) else ""

    def shown(text: str, unit: str = "") -> str | None:
        return f"{mark}{text}{unit}" if text else None

    return Summary(
        target=target,
        stage=clip(stage, 100),
        ttft=shown(percentiles(figures.ttft_ms), "ms"),
        tpot=shown(percentiles(figures.tpot_ms), "ms"),
        e2e=shown(percentiles(figures.e2e_ms), "ms"),
        requests_per_second=shown(number(figures.requests_per_second)),
        output_tokens_per_second=shown(number(figures.output_tokens_per_second)),
        inputs_per_second=shown(number(figures.inputs_per_second)),
        errors=shown(error_share(figures.requests)),
    )


def live_row(status: BenchmarkStatus) -> tuple[Summary | None, str | None]:
    """The figures of the first target that has live ones, and the detail. Without any, what a target waits for."""
    for target in status.targets:
        if target.progress and target.progress.live:
            summary = _summary(target.name, target.progress.stage or "", target.progress.live)
            return summary, f"{target.name}/{summary.stage} so far"
    waiting = [target for target in status.targets if target.reason]
    is_busy = any(target.phase != "Done" and not target.reason for target in status.targets)
    # A target that only waits for its turn says less than the one that holds it up.
    first = min(waiting, key=lambda target: target.deadline is None, default=None)
    return None, f"{first.name}: {first.reason}" if first and (first.deadline or not is_busy) else None


def _shown_stage(result: Result) -> tuple[TargetResult, StageResult] | None:
    """Of a target that regressed; or else of the first in the ranking; or else of one that shares the verdict."""
    findings = result.regression.findings if result.regression else []
    regressed = {finding.target for finding in findings if finding.outcome == "Regressed"}
    leader = next((each.name for each in result.comparison.ranking if each.rank), None) if result.comparison else None

    def order(target: TargetResult) -> tuple[bool, bool, bool]:
        return target.name not in regressed, target.name != leader, target.passed != result.verdict.passed

    for target in sorted(result.targets, key=order):
        if stage := main_stage(result, target):
            return target, stage
    return None


def _describe_comparison(comparison: Comparison) -> str:
    if comparison.tied:
        return f"{len(comparison.tied)} tied"
    if not comparison.winner:
        return "no winner"
    winner = comparison.ranking[0]
    if winner.monthly_cost is None:
        return f"winner {winner.name}"
    bound = "at most " if winner.may_need_fewer_replicas else ""
    return f"winner {winner.name}, {bound}{money(winner.monthly_cost, comparison.currency)} a month"


def _describe_capacity(capacity: Capacity) -> str | None:
    if not (capacity.rate or capacity.concurrency):
        return None
    load = f"{number(capacity.rate)}/s" if capacity.rate else f"{capacity.concurrency:,} concurrent"
    if capacity.limited_by != "Server":
        return f"capacity at least {load}"
    return f"capacity {load} ±{capacity.tolerance:.0%}" if capacity.tolerance else f"capacity {load}"


def _describe_tuning(tuning: Tuning) -> str:
    if tuning.outcome == "Improved" and tuning.gain:
        return f"tuned {'at least ' if tuning.gain.lower_bound else ''}{tuning.gain.share:+.0%}"
    return f"tuning {tuning.outcome}"


def final_row(result: Result, verdict: Verdict) -> tuple[Summary | None, str]:
    """The figures and the detail of a finished run. `verdict` differs from the result's if that was not stored."""
    shown, comparison = _shown_stage(result), result.comparison if len(result.targets) > 1 else None
    findings = [_describe_comparison(comparison) if comparison else None]
    if shown:
        target, _ = shown
        if len(result.targets) > 1 and not (comparison and comparison.winner == target.name):
            findings.append(f"showing {target.name}")
        findings.append(_describe_capacity(target.capacity) if target.capacity else None)
        findings.append(_describe_tuning(target.tuning) if target.tuning else None)
    has_answer = comparison or (shown and shown[0].capacity)
    detail = "; ".join(filter(None, [None if verdict.passed and has_answer else verdict.reason, *findings]))
    if shown and shown[0].setup.simulated:
        detail += " (simulated)"
    return _summary(shown[0].name, shown[1].name, shown[1]) if shown else None, detail
