"""What the trials so far show of each candidate. Errors are natural logarithms, for about 95% of cases."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from latbench.result.tuning import Trial, TrialKind

_UNSTATED_TOLERANCE = 0.25
_EVIDENCE: dict[TrialKind, Literal["Confirmed", "Screened"]] = {"Screening": "Screened", "Confirmation": "Confirmed"}


class Standing(NamedTuple):
    evidence: Literal["Confirmed", "Screened", "Predicted", "Failed"]
    rate: float
    error: float
    e2e_ms: float | None
    is_from_screening: bool = False
    is_lower_bound: bool = False


def error_of(trial: Trial) -> float:
    return max(math.log1p(_UNSTATED_TOLERANCE if trial.tolerance is None else trial.tolerance), 1e-3)


def _measured(evidence: Literal["Confirmed", "Screened"], trials: Sequence[Trial]) -> Standing:
    """Each trial counts by its precision. The last one's measurements are those that the result keeps."""
    if not trials[-1].rate:
        return Standing(evidence, 0, 0, None)
    weighted = [(error_of(trial) ** -2, math.log(trial.rate)) for trial in trials if trial.rate]
    total = sum(weight for weight, _ in weighted)
    rate = math.exp(sum(weight * log_rate for weight, log_rate in weighted) / total)
    return Standing(
        evidence,
        rate,
        error=total**-0.5,
        e2e_ms=trials[-1].e2e_ms,
        is_from_screening=evidence == "Screened",
        is_lower_bound=bool(trials[-1].lower_bound),
    )


def _overrates(trial: Trial, trials: Sequence[Trial]) -> bool:
    """Whether its model predicts more for some candidate than another trial measured, beyond both their errors."""
    predicted = {each.candidate: each.rate for each in trial.predicted or []}
    return any(
        predicted.get(other.candidate, 0) > other.rate * math.exp(error_of(trial) + error_of(other))
        for other in trials
        if other.rate and not other.lower_bound
    )


def standings(trials: Sequence[Trial]) -> dict[int, Standing]:
    """By candidate. One that nothing is known of is absent.

    What a confirmation shows replaces what a screening did. Within each kind, a measurement replaces a prediction.
    A model fitted to small batches can be far off for large ones. One that is seen to overrate raises no standing.
    """
    found: dict[int, Standing] = {}
    for kind, evidence in _EVIDENCE.items():
        of_kind = [trial for trial in trials if trial.kind == kind]
        for trial in of_kind:
            overrates = _overrates(trial, trials)
            for each in trial.predicted or []:
                if overrates and each.candidate in found and each.rate > found[each.candidate].rate:
                    continue
                found[each.candidate] = Standing(
                    "Predicted", each.rate, error_of(trial), each.e2e_ms, is_from_screening=kind == "Screening"
                )
        for candidate in {trial.candidate for trial in of_kind}:
            found[candidate] = _measured(evidence, [trial for trial in of_kind if trial.candidate == candidate])
    found |= {trial.candidate: Standing("Failed", 0, 0, None) for trial in trials if trial.failure}
    return dict(sorted(found.items()))
