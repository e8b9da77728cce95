"""Decides when a stage group must end early: to spare the server, or because the workers cannot keep up.

Each worker counts its queued requests with a `QueueGauge`. The coordinator's `AbortMonitor` reads all their reports.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable
from itertools import takewhile
from typing import NamedTuple

from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import SentRequest
from latbench.reasons import ErrorKind, ProblemKind
from latbench.result.stage import Problem
from latbench.spec.base import MAX_DURATION_S
from latbench.spec.load import MAX_REQUESTS, AbortWhen

_RECENT_S = 5
_MIN_RECENT_REPLIES = 20
_MIN_STUCK_REQUESTS = 10
_MAX_BEHIND_S = 5


class QueueGauge:
    """Tells one worker's requests that wait in the server's queue from those that the server is slow to answer.

    A model may reason unseen for a long time with no queue. So a wait counts only beyond the shortest of its class,
    and only while no later request of its class has been answered. Classes are kept apart because each may go to a
    model with a queue of its own.
    """

    def __init__(self, queue_timeout_s: float) -> None:
        self._queue_timeout_s = queue_timeout_s
        self._shortest_wait_s: dict[int, float] = {}
        self._newest_answered_s: dict[int, float] = {}

    def count_stuck(self, ended: Iterable[SentRequest], in_flight: Collection[SentRequest], now_s: float) -> int:
        """`ended` has the requests that ended since the last call, and `in_flight` is in the order sent."""
        if self._queue_timeout_s == math.inf:
            return 0
        self._note_answers(ended)
        old = takewhile(lambda sent: now_s - sent.start_s > self._queue_timeout_s, in_flight)
        unanswered = [sent for sent in old if not sent.reply.times]
        if unanswered:
            self._note_answers(in_flight)
        return sum(self._is_stuck(sent, now_s) for sent in unanswered)

    def _is_stuck(self, sent: SentRequest, now_s: float) -> bool:
        class_index = sent.request.class_index
        if class_index not in self._shortest_wait_s or sent.start_s < self._newest_answered_s[class_index]:
            return False
        return now_s - sent.start_s > self._queue_timeout_s + self._shortest_wait_s[class_index]

    def _note_answers(self, sent_requests: Iterable[SentRequest]) -> None:
        for sent in sent_requests:
            if not sent.reply.times:
                continue
            class_index = sent.request.class_index
            wait_s = (sent.reply.times[0] - sent.reply.start_ns) / 1e9
            self._shortest_wait_s[class_index] = min(wait_s, self._shortest_wait_s.get(class_index, math.inf))
            self._newest_answered_s[class_index] = max(sent.start_s, self._newest_answered_s.get(class_index, 0))


class _Counts(NamedTuple):
    at_s: float
    ended: int
    failed: int


class AbortMonitor:
    def __init__(self, limits: AbortWhen, record_store: RecordStore) -> None:
        self._limits = limits
        self._store = record_store
        self._history = deque([_Counts(0, 0, 0)])

    def check(self, at_s: float, open_ended: bool) -> Problem | None:
        """The reason to stop now, if any. `open_ended` is for a closed loop, whose size is not known beforehand."""
        store, limits = self._store, self._limits
        recent_replies, recent_failures = self._count_recent(at_s)

        behind_s = max(batch.behind_s for batch in store.latest)
        if behind_s > _MAX_BEHIND_S:
            message = (
                f"a worker fell {behind_s:.0f} s behind its schedule, so the stage was stopped; raise load.workers"
            )
            return Problem.of(ProblemKind.CLIENT_BEHIND, message)
        if store.has_error(ErrorKind.CLIENT_LIMIT):
            message = (
                f"a worker ran out of sockets with {store.in_flight:,} requests in flight; raise the hard limit on"
                " open files (ulimit -n), or raise load.workers to share the sockets among more processes"
            )
            return Problem.of(ProblemKind.CLIENT_LIMIT, message)
        if recent_replies >= _MIN_RECENT_REPLIES and recent_failures > limits.error_rate * recent_replies:
            # Requests still in flight will change the counts, so they are added when the stage is analysed.
            message = f"stopped early (load.abortWhen): over {limits.error_rate * 100:g}% of the latest requests failed"
            return Problem.of(ProblemKind.ERRORS_RAN_AWAY, message)
        stuck = sum(batch.stuck for batch in store.latest)
        if stuck >= _MIN_STUCK_REQUESTS:
            message = f"stopped early (load.abortWhen): {stuck} requests had queued for over {limits.queue_time}"
            return Problem.of(ProblemKind.OVERLOADED, message)
        if open_ended and (store.count > MAX_REQUESTS or at_s > MAX_DURATION_S):
            message = f"stopped at a stage's limit of {MAX_REQUESTS:,} requests or 24h"
            return Problem.of(ProblemKind.STAGE_LIMIT, message)
        return None

    def _count_recent(self, at_s: float) -> tuple[int, int]:
        """How many requests ended lately, and how many of them failed. It looks further back if there are too few."""
        now = _Counts(at_s, self._store.count, self._store.failed)
        history = self._history
        history.append(now)
        while history[1].at_s < at_s - _RECENT_S and now.ended - history[1].ended >= _MIN_RECENT_REPLIES:
            history.popleft()
        return now.ended - history[0].ended, now.failed - history[0].failed
