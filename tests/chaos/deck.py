"""Which kind of run meets which fault in each trial."""

import random

from chaos import faults
from chaos.scenarios import Archive, Comparison, Rerun, Search, Tuning
from chaos.trial import Trial

# With how many of a hundred trials have each.
SCENARIOS = {Trial: 24, Search: 22, Archive: 22, Comparison: 16, Rerun: 8, Tuning: 8}
# A fault of a shared thing also hits the trials that run beside it.
FAULTS = {
    faults.coordinator_killed: 11,
    faults.worker_killed: 11,
    faults.target_killed: 14,
    faults.archiver_killed: 4,
    faults.node_lost: 6,
    faults.partition: 18,
    faults.operator_killed: 7,
    faults.two_operators: 3,
    faults.api_server_away: 1,
    faults.prometheus_away: 1,
    faults.permissions_withdrawn: 4,
    faults.quota_full: 3,
    faults.image_cannot_be_pulled: 2,
    faults.sidecar_never_exits: 2,
    faults.secret_missing: 2,
    faults.cancelled: 5,
    faults.deleted_and_made_again: 4,
    faults.namespace_deleted_with_no_operator: 2,
}
_OF_THE_SPEC = {faults.quota_full, faults.image_cannot_be_pulled, faults.secret_missing, faults.deleted_and_made_again}
"""These would hit the undisturbed run that some kinds begin with."""


def _suits(scenario, fault):
    if fault is faults.archiver_killed:
        return issubclass(scenario, Archive)
    return not (fault in _OF_THE_SPEC and scenario in (Rerun, Tuning))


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
