"""Tells requests that wait in a server's queue from those that the server is slow to answer."""

import math
from collections.abc import Collection, Iterable, Reversible
from itertools import islice

from latbench.analysis.records import Flight


def open_age_s(in_flight: Collection[Flight], now_s: float) -> float:
    """The 90th percentile of how long the requests, which are in the order sent, have been open."""
    flight = next(islice(in_flight, len(in_flight) // 10, None), None)
    return now_s - flight.start_s if flight else 0


class QueueGauge:
    """One worker's view of the waits for a first token.

    A model may reason unseen for a long time with no queue. So a wait counts only beyond the shortest of its class,
    and only while no later request has been answered.
    """

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._shortest_wait_s: dict[int, float] = {}
        self._newest_answered_s = -math.inf

    def count_stuck(self, ended: Iterable[Flight], in_flight: Reversible[Flight], now_s: float) -> int:
        """`ended` has those that ended since the last call, and `in_flight` is in the order sent."""
        if self._patience_s == math.inf:
            return 0
        for flight in ended:
            if flight.reply.times:
                self._note_answer(flight)
        stuck = 0
        for flight in reversed(in_flight):
            if flight.start_s <= self._newest_answered_s:
                break
            if flight.reply.times:
                self._note_answer(flight)
                break
            stuck += now_s - flight.start_s > self._patience_s + self._shortest_wait_s.get(flight.call.kind, math.inf)
        return stuck

    def _note_answer(self, flight: Flight) -> None:
        wait_s, kind = (flight.reply.times[0] - flight.reply.start_ns) / 1e9, flight.call.kind
        self._shortest_wait_s[kind] = min(wait_s, self._shortest_wait_s.get(kind, math.inf))
        self._newest_answered_s = max(self._newest_answered_s, flight.start_s)
