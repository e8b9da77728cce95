"""Chooses the rows in which a conversation's turns are reported: one for each turn, or ranges where there are many."""

from bisect import bisect_right
from itertools import pairwise

from latbench.spec.workload import MAX_TURNS

MAX_SINGLE_TURNS = 50
_RANGE_EDGES = (0, 1, 2, 5, 10, 20, MAX_SINGLE_TURNS, 100, 200, 500, MAX_TURNS)


def pooled_turn(turn: int) -> int:
    """The turn under which this one's gaps between tokens are counted. Turns count from 0."""
    return turn if turn < MAX_SINGLE_TURNS else _RANGE_EDGES[bisect_right(_RANGE_EDGES, turn) - 1]


def turn_groups(last_turn: int) -> dict[str, range]:
    """The turns of each row, by its name."""
    edges = range(last_turn + 2) if last_turn < MAX_SINGLE_TURNS else _RANGE_EDGES
    groups = [range(first, min(end, last_turn + 1)) for first, end in pairwise(edges) if first <= last_turn]
    return {f"turn-{each.stop}" if len(each) == 1 else f"turns-{each.start + 1}-{each.stop}": each for each in groups}
