"""Chooses the next trial from those before it.

The baseline is confirmed first, with a full search. Then candidates are screened with short searches, until no untried
one is likely to lead. Then the leaders are confirmed, until no other is likely to beat the best of them.
"""

import math
from collections.abc import Mapping, Sequence

from latbench.result.tuning import Trial
from latbench.spec.base import Duration
from latbench.spec.managed import ManagedServer
from latbench.spec.search import Search
from latbench.tuning.candidates import BASELINE, Settings, candidates_of
from latbench.tuning.prospects import highest_likely_shares
from latbench.tuning.standing import Standing, standings
from latbench.tuning.trials import PlannedTrial, batch_limits, step_settings

MAX_TRIALS = 40
MAX_CONFIRMATIONS = 6
MAX_FAILURES_AT_FIRST = 8
"""If so many trials all fail, the cause is not among the settings."""
SCREENING_TOLERANCE = 0.2
_SCREENING_TIME_LIMIT_S = 1800
_CONFIRMATION_TIME_LIMIT_S = 3600
_WORTH_SCREENING = 1.05
_WORTH_CONFIRMING = 1.025
_ERROR_SHARE_ADDED = 0.1
"""The share of a screening's error that counts in its favour."""
_MAX_SCREENING_ERROR = 0.25
_EQUALLY_GOOD = 0.995


def _groups(server: ManagedServer) -> list[list[int]]:
    """The candidates that have the same step settings."""
    groups: dict[Settings, list[int]] = {}
    for index, settings in enumerate(candidates_of(server)):
        groups.setdefault(step_settings(server, settings), []).append(index)
    return list(groups.values())


def _ruled_out_and_second_tries(server: ManagedServer, known: Mapping[int, Standing]) -> tuple[set[int], list[int]]:
    """The candidates that would end as another with the same step settings did, and those worth a second try.

    A server that failed is tried once more with the lowest batch limits, which need the least memory.
    Where even lone requests miss the objectives, no batch limit helps.
    """
    limits = [batch_limits(server, settings) for settings in candidates_of(server)]
    ruled_out: set[int] = set()
    second_tries = []
    for members in _groups(server):
        tried = [index for index in members if index in known]
        failed = [index for index in tried if known[index].evidence == "Failed"]
        others = [index for index in members if index != BASELINE]
        for index in set(failed) - {BASELINE}:
            ruled_out |= {
                other
                for other in others
                if all(limits[other].get(name, 0) >= limit for name, limit in limits[index].items())
            }
        if tried and not any(known[index].rate for index in tried):
            ruled_out |= set(members)
            lowest = min(others, key=lambda index: math.prod(limits[index].values()), default=BASELINE)
            if failed == tried and lowest not in known:
                second_tries.append(lowest)
    return ruled_out, second_tries


def with_other_answers(server: ManagedServer, trials: Sequence[Trial]) -> set[int]:
    """The candidates that may not win, as the split of the GPUs and the batch limits must leave the answers unchanged.

    What one split shows holds for all its batch limits. A setting that the user added may change the answers.
    """
    candidates, barred = candidates_of(server), set()
    for trial in trials:
        changed = [axis for axis, value in zip(server.tune_axes, candidates[trial.candidate], strict=True) if value]
        if trial.agreement and trial.agreement.differs and all(axis.kind == "Gpus" or axis.limit for axis in changed):
            group = next(members for members in _groups(server) if trial.candidate in members)
            barred |= {trial.candidate} if BASELINE in group else set(group)
    return barred


def _next_screening(server: ManagedServer, known: Mapping[int, Standing], ruled_out: set[int]) -> int | None:
    candidates, shares = candidates_of(server), highest_likely_shares(server, known)
    has_leader = any(own.rate for own in known.values())
    untried = [
        index
        for index, share in enumerate(shares)
        if index not in known and index not in ruled_out and (share > _WORTH_SCREENING or not has_leader)
    ]
    highest = max((shares[index] for index in untried), default=0)
    # A fit covers the batches that its probes reached, so a screening is best made with room for large ones.
    return max(
        (index for index in untried if shares[index] >= _EQUALLY_GOOD * highest),
        key=lambda index: (batch_limits(server, candidates[index]).get("max_sequences", 0), shares[index]),
        default=None,
    )


def _optimistic_rate(own: Standing, search: Search) -> float:
    """The rate for which a candidate is worth confirming. A screening that was cut short gets all of its error."""
    if not own.is_from_screening:
        return own.rate
    is_cut_short = own.is_lower_bound or own.error > _MAX_SCREENING_ERROR
    added_error = own.error if is_cut_short else own.error * _ERROR_SHARE_ADDED
    return min(own.rate * math.exp(added_error), search.max or math.inf)


def _confirmations_of(trials: Sequence[Trial], candidate: int) -> list[Trial]:
    return [trial for trial in trials if (trial.candidate, trial.kind) == (candidate, "Confirmation")]


def _with_time_limit(search: Search, limit_s: float) -> Search:
    if limit_s >= search.time_limit.seconds:
        return search
    return search.model_copy(update={"time_limit": Duration(f"{math.ceil(limit_s)}s")})


def _first_confirmation_search(search: Search, baseline: Trial) -> Search:
    """A search that fits no model can take hours, which only the winner is worth."""
    return _with_time_limit(search, max(_CONFIRMATION_TIME_LIMIT_S, 2 * baseline.seconds))


def _lacked_time(search: Search, trials: Sequence[Trial], candidate: int) -> bool:
    """Whether its only confirmation missed the tolerance, and used most of a time limit that the tuner had lowered."""
    first, *later = _confirmations_of(trials, candidate)
    limit_s = _first_confirmation_search(search, trials[0]).time_limit.seconds
    is_precise = first.tolerance is not None and first.tolerance <= search.tolerance
    return not (later or is_precise) and limit_s < search.time_limit.seconds and first.seconds > limit_s / 2


def _next_confirmation(
    search: Search, trials: Sequence[Trial], known: Mapping[int, Standing], ruled_out: set[int]
) -> int | None:
    confirmed = {index: own for index, own in known.items() if own.evidence == "Confirmed"}
    best_rate = max((own.rate for own in confirmed.values()), default=0)
    decided = {*confirmed, *ruled_out}
    rates = {index: _optimistic_rate(own, search) for index, own in known.items() if index not in decided}
    highest = max(rates.values(), default=0)
    if highest > _WORTH_CONFIRMING * best_rate:
        # Of equal candidates, the first has the lowest limits in the tuner's own lists, and so the shortest stalls.
        return next(index for index, rate in rates.items() if rate >= _EQUALLY_GOOD * highest)
    leader = max(confirmed, key=lambda index: confirmed[index].rate, default=BASELINE)
    if leader != BASELINE and _lacked_time(search, trials, leader):
        return leader
    baseline = confirmed.get(BASELINE)
    if not (baseline and baseline.rate):
        return None
    noise = math.hypot(baseline.error, confirmed[leader].error)
    if not _WORTH_CONFIRMING < best_rate / baseline.rate <= math.exp(noise):
        return None
    # A tie would give away a gain that matters, so each side is measured once more.
    return next((index for index in (leader, BASELINE) if len(_confirmations_of(trials, index)) < 2), None)


def _screening_search(search: Search, baseline: Trial) -> Search:
    """A screening may take as long as the baseline's whole search, since a slow server needs long probes."""
    limited = _with_time_limit(search, max(_SCREENING_TIME_LIMIT_S, baseline.seconds))
    return limited.model_copy(update={"tolerance": max(search.tolerance, SCREENING_TOLERANCE)})


def next_trial(server: ManagedServer, search: Search, trials: Sequence[Trial]) -> PlannedTrial | None:
    """None once the search is over."""
    if not trials:
        return PlannedTrial(BASELINE, "Confirmation", search)
    if len(trials) >= MAX_FAILURES_AT_FIRST and all(trial.failure for trial in trials):
        return None
    if trials[0].lower_bound:
        return None  # No candidate can be shown to beat a baseline whose limit is unknown.
    barred = with_other_answers(server, trials)
    known = {index: own for index, own in standings(trials).items() if index not in barred}
    ruled_out, second_tries = _ruled_out_and_second_tries(server, known)
    ruled_out |= barred
    confirmations = sum(trial.kind == "Confirmation" for trial in trials)
    may_screen = len(trials) - confirmations < MAX_TRIALS - MAX_CONFIRMATIONS
    candidate = second_tries[0] if second_tries else _next_screening(server, known, ruled_out)
    if may_screen and candidate is not None:
        return PlannedTrial(candidate, "Screening", _screening_search(search, trials[0]))
    candidate = _next_confirmation(search, trials, known, ruled_out)
    if confirmations < MAX_CONFIRMATIONS and candidate is not None:
        is_first = not _confirmations_of(trials, candidate)
        own_search = _first_confirmation_search(search, trials[0]) if is_first else search
        return PlannedTrial(candidate, "Confirmation", own_search)
    return None
