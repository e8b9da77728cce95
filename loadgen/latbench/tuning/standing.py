"""What the trials so far show of each candidate. Errors are natural logarithms, for about 95% of cases."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from latbench.result.tuning import Trial

_UNSTATED_TOLERANCE = 0.25


class Standing(NamedTuple):
    evidence: Literal["Confirmed", "Looked", "Predicted", "Failed"]
    rate: float
    error: float
    e2e_ms: float | None
    is_from_a_look: bool = False


def error_of(trial: Trial) -> float:
    return max(math.log1p(_UNSTATED_TOLERANCE if trial.tolerance is None else trial.tolerance), 1e-3)


def _measured(evidence: Literal["Confirmed", "Looked"], trials: Sequence[Trial]) -> Standing:
    """Each trial counts by its precision. The last one's measurements are those that the result keeps."""
    if not trials[-1].rate:
        return Standing(evidence, 0, 0, None)
    weighted = [(error_of(trial) ** -2, math.log(trial.rate)) for trial in trials if trial.rate]
    total = sum(weight for weight, _ in weighted)
    rate = math.exp(sum(weight * log_rate for weight, log_rate in weighted) / total)
    return Standing(evidence, rate, total**-0.5, trials[-1].e2e_ms, evidence == "Looked")


def standings(trials: Sequence[Trial]) -> dict[int, Standing]:
    """By candidate. One that nothing is known of is absent."""
    found: dict[int, Standing] = {}
    # A later prediction replaces an earlier one, unless it is a look's and the earlier one is a confirmation's.
    for trial in sorted(trials, key=lambda trial: trial.kind == "Confirmation"):
        for each in trial.predicted or []:
            found[each.candidate] = Standing("Predicted", each.rate, error_of(trial), each.e2e_ms, trial.kind == "Look")
    for candidate in {trial.candidate for trial in trials}:
        own = [trial for trial in trials if trial.candidate == candidate]
        if any(trial.failure for trial in own):
            found[candidate] = Standing("Failed", 0, 0, None)
        elif confirmations := [trial for trial in own if trial.kind == "Confirmation"]:
            found[candidate] = _measured("Confirmed", confirmations)
        else:
            found[candidate] = _measured("Looked", own)
    return dict(sorted(found.items()))
