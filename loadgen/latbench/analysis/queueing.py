"""Tells requests that wait in a server's queue from those that the server is slow to answer."""

import math
from collections.abc import Collection, Iterable
from itertools import islice, takewhile

from latbench.analysis.records import SentRequest


def open_age_s(in_flight: Collection[SentRequest], now_s: float) -> float:
    """The 90th percentile of how long the requests, which are in the order sent, have been open."""
    sent_request = next(islice(in_flight, len(in_flight) // 10, None), None)
    return now_s - sent_request.start_s if sent_request else 0


class QueueGauge:
    """One worker's view of the waits for a first token.

    A model may reason unseen for a long time with no queue. So a wait counts only beyond the shortest of its class,
    and only while no later request of its class has been answered.
    """

    def __init__(self, queue_timeout_s: float) -> None:
        self._patience_s = queue_timeout_s
        self._shortest_wait_s: dict[int, float] = {}
        self._newest_answered_s: dict[int, float] = {}
        """By class, since each may go to a model with a queue of its own."""

    def count_stuck(self, ended: Iterable[SentRequest], in_flight: Collection[SentRequest], now_s: float) -> int:
        """`ended` has those that ended since the last call, and `in_flight` is in the order sent."""
        if self._patience_s == math.inf:
            return 0
        self._note_answers(ended)
        old = takewhile(lambda sent_request: now_s - sent_request.start_s > self._patience_s, in_flight)
        waiting = [sent_request for sent_request in old if not sent_request.reply.times]
        if waiting:
            self._note_answers(in_flight)
        return sum(self._is_stuck(sent_request, now_s) for sent_request in waiting)

    def _is_stuck(self, sent_request: SentRequest, now_s: float) -> bool:
        kind = sent_request.request.kind
        if kind not in self._shortest_wait_s or sent_request.start_s < self._newest_answered_s[kind]:
            return False
        return now_s - sent_request.start_s > self._patience_s + self._shortest_wait_s[kind]

    def _note_answers(self, sent_requests: Iterable[SentRequest]) -> None:
        for sent_request in sent_requests:
            if sent_request.reply.times:
                wait_s, kind = (
                    (sent_request.reply.times[0] - sent_request.reply.start_ns) / 1e9,
                    sent_request.request.kind,
                )
                self._shortest_wait_s[kind] = min(wait_s, self._shortest_wait_s.get(kind, math.inf))
                self._newest_answered_s[kind] = max(sent_request.start_s, self._newest_answered_s.get(kind, 0))
