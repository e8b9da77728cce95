"""Chooses the next trial from those before it."""

from collections.abc import Sequence

from latbench.result.tuning import Trial
from latbench.spec.managed import ManagedServer
from latbench.spec.search import Search
from latbench.tuning.candidates import BASELINE, candidates_of
from latbench.tuning.standing import standings
from latbench.tuning.trials import PlannedTrial, step_settings

MAX_TRIALS = 40
MAX_CONFIRMATIONS = 6
_LOOK_TOLERANCE = 0.15


def next_trial(server: ManagedServer, search: Search, trials: Sequence[Trial]) -> PlannedTrial | None:
    """None once the search is over."""
    if not trials:
        return PlannedTrial(BASELINE, "Confirmation", search)
    candidates, known = candidates_of(server), standings(trials)
    tried = {step_settings(server, candidates[index]) for index in known}
    untried = [index for index, settings in enumerate(candidates) if step_settings(server, settings) not in tried]
    if untried and len(trials) < MAX_TRIALS - MAX_CONFIRMATIONS:
        look = search.model_copy(update={"tolerance": max(search.tolerance, _LOOK_TOLERANCE)})
        return PlannedTrial(untried[-1], "Look", look)
    best = max(known, key=lambda index: known[index].rate)
    is_open = known[best].rate and known[best].evidence != "Confirmed"
    if is_open and sum(trial.kind == "Confirmation" for trial in trials) < MAX_CONFIRMATIONS:
        return PlannedTrial(best, "Confirmation", search)
    return None
