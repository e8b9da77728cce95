"""Spreads a worker's requests over a target's addresses."""

import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def shuffled_rounds(choices: Sequence[T]) -> Iterator[T]:
    """Each choice once a round. In a fixed order, users that take turns would each meet the same pod every time."""
    while True:
        yield from random.sample(choices, len(choices))
