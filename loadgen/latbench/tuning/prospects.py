"""How good a candidate that was not tried may be, from the effects that its settings had in other candidates.

This is a Gaussian process over the logarithm of the capacity. Each value of a setting has an effect of its own, and
each combination adds a smaller one. The constants are standard deviations, and are set by bench/tuning_study.py.
"""

import math
from collections.abc import Mapping

import numpy as np

from latbench.spec.managed import ManagedServer
from latbench.tuning.candidates import candidates_of
from latbench.tuning.standing import Standing

_MEAN = 0.5
_STEP_EFFECT, _BATCH_EFFECT = 0.3, 0.08
_STEP_COMBINATION, _ANY_COMBINATION = 0.08, 0.03
_WORST, _WORST_ERROR = -0.7, 0.4
"""What a candidate counts as that failed or is far behind. That says little of its settings in other combinations."""
_DEVIATIONS = 1.5


def highest_likely_shares(server: ManagedServer, known: Mapping[int, Standing]) -> list[float]:
    """For each candidate, as a share of the highest known capacity."""
    axes, candidates = server.tune_axes, np.array(candidates_of(server), dtype=object)
    is_same = candidates[:, None, :] == candidates[None, :, :]
    changes_steps = np.array([not axis.limit for axis in axes])
    covariance = (
        _MEAN**2
        + is_same @ np.where(changes_steps, _STEP_EFFECT, _BATCH_EFFECT) ** 2
        + is_same[:, :, changes_steps].all(axis=2) * _STEP_COMBINATION**2
        + np.eye(len(candidates)) * _ANY_COMBINATION**2
    )
    best = max(own.rate for own in known.values())
    values = np.array([max(math.log(own.rate / best), _WORST) if own.rate else _WORST for own in known.values()])
    errors = np.array([own.error / 2 if own.rate else _WORST_ERROR for own in known.values()])
    with_known = covariance[list(known)]
    weights = np.linalg.solve(with_known[:, list(known)] + np.diag(errors**2), with_known)
    deviations = np.sqrt((np.diag(covariance) - (weights * with_known).sum(axis=0)).clip(min=0))
    shares: list[float] = np.exp(values @ weights + _DEVIATIONS * deviations).tolist()
    return shares
