"""Which kind of run meets which fault in each trial."""

import random

from chaos import faults
from chaos.scenarios import Archive, Comparison, Confirmation, Failure, Rerun, Rounds, Search, Tuning
from chaos.trial import Trial

# With how many of a hundred trials have each.
SCENARIOS = {
    Trial: 19,
    Search: 20,
    Archive: 20,
    Failure: 10,
    Comparison: 12,
    Confirmation: 7,
    Rerun: 5,
    Tuning: 5,
    Rounds: 2,
}
# A fault of a shared thing also hits the trials that run beside it.
FAULTS = {
    faults.coordinator_killed: 11,
    faults.worker_killed: 11,
    faults.target_killed: 14,
    faults.archiver_killed: 4,
    faults.node_lost: 5,
    faults.partition: 17,
    faults.operator_killed: 7,
    faults.two_operators: 3,
    faults.api_server_away: 1,
    faults.prometheus_away: 1,
    faults.webhook_away: 2,
    faults.permissions_withdrawn: 4,
    faults.quota_full: 3,
    faults.image_cannot_be_pulled: 2,
    faults.sidecar_never_exits: 2,
    faults.secret_missing: 2,
    faults.cancelled: 5,
    faults.deleted_and_made_again: 4,
    faults.namespace_deleted_with_no_operator: 2,
}
_AFTER_THE_LOAD = {
    faults.operator_killed,
    faults.two_operators,
    faults.api_server_away,
    faults.webhook_away,
    faults.permissions_withdrawn,
    faults.deleted_and_made_again,
    faults.namespace_deleted_with_no_operator,
}
"""These can still hit a run whose load has ended."""
_OF_THE_SPEC = {faults.quota_full, faults.image_cannot_be_pulled, faults.secret_missing, faults.deleted_and_made_again}
"""These would hit the undisturbed run that some kinds begin with."""


def _suits(scenario, fault):
    if fault is faults.archiver_killed:
        return issubclass(scenario, Archive)
    if fault is faults.webhook_away:
        return scenario is Failure
    if scenario is Failure:
        return fault in _AFTER_THE_LOAD
    return not (fault in _OF_THE_SPEC and scenario in (Rerun, Tuning, Confirmation))


def _shuffled(draw, counts):
    cards = [card for card, count in counts.items() for _ in range(count)]
    return draw.sample(cards, len(cards))


def deal(seed, trials):
    """Each hundred trials hold every kind of run and every fault, paired in a seeded order."""
    draw, pairs = random.Random(seed), []
    while len(pairs) < trials:
        hand = list(zip(_shuffled(draw, SCENARIOS), _shuffled(draw, FAULTS), strict=True))
        while unsuited := [index for index, pair in enumerate(hand) if not _suits(*pair)]:
            one, other = unsuited[0], draw.randrange(len(hand))
            hand[one], hand[other] = (hand[other][0], hand[one][1]), (hand[one][0], hand[other][1])
        pairs += hand
    return pairs[:trials]
