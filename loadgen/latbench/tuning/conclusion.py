"""Says what the trials have established."""

import math
from collections.abc import Sequence

from latbench.result.tuning import CandidateResult, Gain, Setting, Trial, Tuning
from latbench.spec.managed import ManagedServer
from latbench.spec.search import Search
from latbench.tuning.candidates import BASELINE, candidates_of
from latbench.tuning.choice import next_trial, with_other_answers
from latbench.tuning.standing import Standing, standings


def _gain(candidate: int, own: Standing, baseline: Standing) -> Gain:
    ratio, factor = own.rate / baseline.rate, math.exp(math.hypot(own.error, baseline.error))
    return Gain(
        candidate=candidate,
        share=ratio - 1,
        low=ratio / factor - 1,
        high=ratio * factor - 1,
        lower_bound=own.is_lower_bound or None,
    )


def _candidate_results(server: ManagedServer, known: dict[int, Standing]) -> list[CandidateResult]:
    axes, results = server.tune_axes, []
    for index, settings in enumerate(candidates_of(server)):
        choices = [axis.values.index(value) if value else -1 for axis, value in zip(axes, settings, strict=True)]
        own = known.get(index)
        if own and own.evidence != "Failed":
            results.append(CandidateResult(choices=choices, evidence=own.evidence, rate=own.rate, e2e_ms=own.e2e_ms))
        else:
            results.append(CandidateResult(choices=choices, evidence="Failed" if own else "NotTried"))
    return results


def _last_confirmation(trials: Sequence[Trial], candidate: int) -> int:
    return max(at for at, trial in enumerate(trials) if (trial.candidate, trial.kind) == (candidate, "Confirmation"))


def _message(tuning: Tuning, has_barred: bool) -> str:
    gain = tuning.gain
    amount = f"{gain.share:+.1%} capacity ({gain.low:+.1%} to {gain.high:+.1%})" if gain else ""
    if gain and gain.lower_bound:
        amount = f"at least {gain.share:+.1%} capacity (their limit was not found)"
    message = {
        "Improved": f"the best settings give {amount} over the baseline",
        "Tie": f"a tie, which the baseline wins: the best other settings give {amount}",
        "BaselineBest": "no settings were confirmed to beat the baseline",
        "BaselineFailed": "the baseline has no capacity, and other settings have",
        "LimitNotFound": "nothing was tuned, as the baseline's limit was not found; its search says why",
        "NoWinner": "no settings were confirmed to meet the objectives",
    }[tuning.outcome]
    if has_barred:
        message += "; settings that changed the answers were left out"
    return message if tuning.finished else f"{message}; the tuner did not finish, so better settings may exist"


def conclude(server: ManagedServer, search: Search, trials: Sequence[Trial]) -> Tuning:
    """It may be called after any trial. Only a confirmed candidate can win."""
    known, barred = standings(trials), with_other_answers(server, trials)
    confirmed = {
        index: own for index, own in known.items() if own.evidence == "Confirmed" and own.rate and index not in barred
    }
    baseline = confirmed.pop(BASELINE, None)
    rival = max(confirmed, key=lambda index: confirmed[index].rate, default=None)
    tuning = Tuning(
        outcome="BaselineBest" if baseline else "NoWinner",
        finished=next_trial(server, search, trials) is None,
        message="",
        winner=BASELINE if baseline else None,
        settings=[Setting(kind=axis.kind, name=axis.name, values=list(axis.values)) for axis in server.tune_axes],
        candidates=_candidate_results(server, known),
        trials=list(trials),
    )
    if baseline and baseline.is_lower_bound:
        tuning.outcome = "LimitNotFound"
    elif rival is not None:
        tuning.agreement = trials[_last_confirmation(trials, rival)].agreement
        tuning.gain = gain = _gain(rival, confirmed[rival], baseline) if baseline else None
        if not gain or gain.low > 0:
            tuning.outcome, tuning.winner = "Improved" if gain else "BaselineFailed", rival
        elif gain.high >= 0:
            tuning.outcome = "Tie"
    if tuning.winner is not None:
        tuning.winning_trial = _last_confirmation(trials, tuning.winner)
    tuning.message = _message(tuning, bool(barred))
    return tuning
