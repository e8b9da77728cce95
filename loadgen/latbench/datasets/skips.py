"""Counts the rows that cannot be sent."""

from collections import Counter, defaultdict

from latbench.datasets.rows import Skipped

LINES_SHOWN = 5


class Unsendable(Exception):
    """A well-formed row that makes no request. The message is the reason, and never quotes the row."""


class Skips:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lines: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, reason: str, line: int) -> None:
        self._counts[reason] += 1
        if self._counts[reason] <= LINES_SHOWN:
            self._lines[reason].append(line)

    def summary(self) -> list[Skipped]:
        return [Skipped(reason, count, self._lines[reason]) for reason, count in self._counts.most_common()]
