"""Judges each figure of a run against its baseline."""

import math
from collections.abc import Iterable, Iterator

from latbench.regression.band import HIGHER_IS_BETTER, Band, band_of
from latbench.regression.baseline import Baseline, baseline_of
from latbench.regression.history import History, RunRecord, StageMetrics, latency_of, metric_of
from latbench.result.regression import BaselineRuns, Finding, FindingOutcome
from latbench.spec.gate import Gate


def is_gated(figure: str, settings: Gate) -> bool:
    metric, percentile = metric_of(figure), figure.partition(".p")[2]
    return metric in settings.metrics and (not percentile or percentile in map(str, settings.percentiles))


def lacks_latency(figures: Iterable[str], settings: Gate) -> bool:
    """Whether a latency is gated, and none is among these figures."""
    return any(map(latency_of, settings.metrics)) and not any(map(latency_of, figures))


def _size(finding: Finding) -> float:
    return math.inf if finding.change is None else abs(finding.change)


def largest_first(findings: list[Finding]) -> list[Finding]:
    """A change of the error rate comes before all others."""
    return sorted(findings, key=lambda finding: (finding.figure == "errorRate", _size(finding)), reverse=True)


def narrowed(figure: str, band: Band, share: float) -> Band:
    """The band with its worse limit at this share of its distance from the centre."""
    if figure in HIGHER_IS_BETTER:
        return band._replace(low=band.centre - share * (band.centre - band.low))
    return band._replace(high=band.centre + share * (band.high - band.centre))


def outcome_of(figure: str, value: float | None, band: Band) -> FindingOutcome:
    value = math.inf if value is None else value
    if band.low <= value <= band.high:
        return "Unchanged"
    is_better = value > band.high if figure in HIGHER_IS_BETTER else value < band.low
    return "Improved" if is_better else "Regressed"


def _with_hysteresis(metrics: StageMetrics, bands: dict[str, Band], regressed: list[str]) -> dict[str, Band]:
    """Regressed figures must come halfway back, or one near the limit would pass on lucky runs.

    Once most of them have, the cause is gone, and the others are judged as usual.
    """
    halved = {figure: narrowed(figure, bands[figure], 0.5) for figure in regressed}
    still_regressed = sum(
        outcome_of(figure, metrics.values[figure], band) == "Regressed" for figure, band in halved.items()
    )
    return bands | halved if 2 * still_regressed >= len(halved) else bands


def _findings(
    metrics: StageMetrics, baselines: dict[str, Baseline], figure_count: int, settings: Gate
) -> Iterator[Finding]:
    bands = {
        figure: band_of(figure, baseline, metrics.errors.get(figure, 0), figure_count, settings.min_change)
        for figure, baseline in baselines.items()
    }
    regressed = [figure for figure, baseline in baselines.items() if baseline.regressed]
    for figure, band in _with_hysteresis(metrics, bands, regressed).items():
        value = metrics.values[figure]
        yield Finding(
            target=metrics.target,
            stage=metrics.stage,
            figure=figure,
            outcome=outcome_of(figure, value, band),
            value=value,
            baseline=band.centre,
            change=value / band.centre - 1 if value is not None and band.centre else None,
            low=band.low,
            high=band.high,
            method="History" if band.from_history else "Intervals",
            runs=len(baselines[figure].level),
        )


def _baselines(run: RunRecord, metrics: StageMetrics, history: History, settings: Gate) -> dict[str, Baseline]:
    earlier = history.of_stage(metrics)
    gated = [each for each in metrics.values if is_gated(each, settings) and each not in run.unjudged_figures(metrics)]
    baselines = {figure: baseline_of(figure, metrics, earlier) for figure in gated}
    return {figure: baseline for figure, baseline in baselines.items() if baseline.level}


def baseline_runs_of(run: RunRecord, history: History, settings: Gate) -> BaselineRuns | None:
    baselines = [each for metrics in run.stages for each in _baselines(run, metrics, history, settings).values()]
    runs = sorted({earlier.run.key for baseline in baselines for earlier in baseline.level})
    if not runs:
        return None
    (first_at, first), (last_at, last) = runs[0], runs[-1]
    return BaselineRuns(count=len(runs), first=first, first_finished_at=first_at, last=last, last_finished_at=last_at)


def findings_of(run: RunRecord, history: History, settings: Gate) -> list[Finding]:
    """One finding for each gated figure that has a baseline."""
    baselines = [_baselines(run, metrics, history, settings) for metrics in run.stages]
    figure_count = sum(map(len, baselines))
    return [
        finding
        for metrics, own in zip(run.stages, baselines, strict=True)
        for finding in _findings(metrics, own, figure_count, settings)
    ]
