"""Judges each figure of a run against its baseline."""

import math
from collections.abc import Iterator

from latbench.regression.band import HIGHER_IS_BETTER, Band, band_of
from latbench.regression.baseline import Baseline, baseline_of, earlier
from latbench.regression.history import History, RunRecord, StageMetrics
from latbench.result.regression import Finding, Outcome
from latbench.spec.gate import Gate


def is_gated(figure: str, settings: Gate) -> bool:
    metric, _, percentile = figure.partition(".p")
    return metric in settings.metrics and (not percentile or percentile in map(str, settings.percentiles))


def _halved(figure: str, band: Band) -> Band:
    if figure in HIGHER_IS_BETTER:
        return band._replace(low=(band.low + band.centre) / 2)
    return band._replace(high=(band.high + band.centre) / 2)


def _outcome(figure: str, value: float | None, band: Band) -> Outcome:
    value = math.inf if value is None else value
    if band.low <= value <= band.high:
        return "Unchanged"
    return "Improved" if (value > band.high) == (figure in HIGHER_IS_BETTER) else "Regressed"


def _with_hysteresis(reading: StageMetrics, bands: dict[str, Band], regressed: list[str]) -> dict[str, Band]:
    """Regressed figures must come halfway back, or one near the limit would turn green on lucky nights.

    Once most of them have, the cause is gone, and the others are judged as on any night.
    """
    halved = {figure: _halved(figure, bands[figure]) for figure in regressed}
    still = sum(_outcome(figure, reading.values[figure], band) == "Regressed" for figure, band in halved.items())
    return bands | halved if 2 * still >= len(halved) else bands


def _findings(reading: StageMetrics, baselines: dict[str, Baseline], figures: int, settings: Gate) -> Iterator[Finding]:
    bands = {
        figure: band_of(figure, baseline, reading.errors.get(figure, 0), figures, settings.min_change)
        for figure, baseline in baselines.items()
    }
    regressed = [figure for figure, baseline in baselines.items() if baseline.regressed]
    for figure, band in _with_hysteresis(reading, bands, regressed).items():
        value = reading.values[figure]
        yield Finding(
            target=reading.target,
            stage=reading.stage,
            figure=figure,
            outcome=_outcome(figure, value, band),
            value=value,
            baseline=band.centre,
            change=value / band.centre - 1 if value is not None and band.centre else None,
            low=band.low,
            high=band.high,
            method="History" if band.from_history else "Intervals",
            runs=len(baselines[figure].level),
        )


def _baselines(entry: RunRecord, reading: StageMetrics, history: History, settings: Gate) -> dict[str, Baseline]:
    series = earlier(history, reading)
    gated = [each for each in reading.values if is_gated(each, settings) and not entry.left_unjudged(reading, each)]
    return {figure: baseline for figure in gated if (baseline := baseline_of(figure, reading, series)).level}


def judge(entry: RunRecord, history: History, settings: Gate) -> list[Finding]:
    """One finding for each gated figure that has a baseline."""
    baselines = [_baselines(entry, reading, history, settings) for reading in entry.readings]
    figures = sum(map(len, baselines))
    return [
        finding
        for reading, own in zip(entry.readings, baselines, strict=True)
        for finding in _findings(reading, own, figures, settings)
    ]
