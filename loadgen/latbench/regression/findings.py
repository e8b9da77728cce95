"""Judges each figure of a run against its baseline."""

import math

from latbench.regression.band import HIGHER_IS_BETTER, Band, band_of
from latbench.regression.baseline import baseline_of, earlier
from latbench.regression.history import Entry, History
from latbench.result.regression import Finding, Outcome
from latbench.spec.gate import Gate


def is_gated(figure: str, settings: Gate) -> bool:
    metric, _, percentile = figure.partition(".p")
    return metric in settings.metrics and (not percentile or percentile in map(str, settings.percentiles))


def _held(figure: str, band: Band) -> Band:
    """A regressed figure must come halfway back, or one near the limit would turn green on lucky nights."""
    if figure in HIGHER_IS_BETTER:
        return band._replace(low=(band.low + band.centre) / 2)
    return band._replace(high=(band.high + band.centre) / 2)


def _outcome(figure: str, value: float, band: Band) -> Outcome:
    if band.low <= value <= band.high:
        return "Unchanged"
    return "Improved" if (value > band.high) == (figure in HIGHER_IS_BETTER) else "Regressed"


def judge(entry: Entry, history: History, settings: Gate) -> list[Finding]:
    """One finding for each gated figure that has a baseline."""
    tests = [
        (reading, figure, baseline)
        for reading in entry.readings
        for series in [earlier(history, reading)]
        for figure in reading.values
        if is_gated(figure, settings) and (baseline := baseline_of(figure, reading, series)).level
    ]
    findings = []
    for reading, figure, baseline in tests:
        value = reading.values[figure]
        band = band_of(figure, baseline, reading.errors.get(figure, 0), len(tests), settings.min_change)
        band = _held(figure, band) if baseline.regressed else band
        findings.append(
            Finding(
                target=reading.target,
                stage=reading.stage,
                figure=figure,
                outcome=_outcome(figure, math.inf if value is None else value, band),
                value=value,
                baseline=band.centre,
                change=value / band.centre - 1 if value is not None and band.centre else None,
                low=band.low,
                high=band.high,
                method="History" if band.from_history else "Intervals",
                runs=len(baseline.level),
            )
        )
    return findings
