"""Decides what one worker sends next: scheduled arrivals, closed-loop users' next requests, and later turns."""

import heapq
import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from latbench.planning.arrivals import deal
from latbench.planning.calls import Call, first_call, next_call
from latbench.planning.orders import Briefing, Leg
from latbench.wire.events import join_answer
from latbench.wire.reply import Reply


class Due(NamedTuple):
    at_s: float
    order: int
    segment: int
    number: int | None = None
    """The request's number in a rate stage's schedule."""
    call: Call | None = None
    """A later turn. With neither this nor a number, a closed-loop user starts anew."""


class Agenda:
    def __init__(self, leg: Leg, briefing: Briefing) -> None:
        self._leg, self._briefing = leg, briefing
        self._starts_s = [segment.start_s for segment in leg.segments]
        self._heap: list[Due] = []
        self._order = itertools.count()
        self._open = True
        self._schedule = self._scheduled()
        self._pull()
        worker, workers = briefing.worker, briefing.workers
        self._users = users = leg.segments[-1].concurrency
        # Users join over the first half of the warm-up. All at once, equal lengths would keep them in step for ever.
        for user in range(worker, users, workers):
            self._push(self._starts_s[-1] / 2 * user / users)
        shares = [len(range(other, users, workers)) for other in range(workers)]
        self._numbers = [
            itertools.count(worker, workers)
            if segment.count is None or not users
            else iter(range(*(segment.count * sum(shares[:upto]) // users for upto in (worker, worker + 1))))
            for segment in leg.segments
        ]

    @property
    def next_s(self) -> float:
        return self._heap[0].at_s if self._heap else math.inf

    def segment_at(self, at_s: float) -> int:
        return max(0, bisect_right(self._starts_s, at_s) - 1)

    def close(self) -> None:
        self._open = False
        self._heap.clear()

    def pop(self) -> tuple[Due, Call | None]:
        """The earliest entry, and its request unless the stage has had enough."""
        due = heapq.heappop(self._heap)
        if due.call:
            return due, due.call
        if due.number is None:
            index = next(self._numbers[due.segment], None)
        else:
            index = due.number
            self._pull()
        if index is None:
            return due, None
        return due, first_call(self._leg, self._leg.segments[due.segment], index, self._briefing)

    def follow(self, call: Call, reply: Reply, ended_s: float) -> None:
        if reply.parts is not None and not reply.error:
            tokens = (reply.usage.prompt_tokens or 0) + reply.output_tokens - 1 if reply.usage else 0
            self._push(ended_s + call.mold.think_s, next_call(call, join_answer(reply.parts), tokens))
        elif self._users:
            self._push(ended_s)

    def _push(self, at_s: float, call: Call | None = None) -> None:
        last = self._leg.segments[-1]
        if self._open and (at_s < last.end_s or (call and last.finish_conversations)):
            heapq.heappush(self._heap, Due(at_s, next(self._order), self.segment_at(at_s), call=call))

    def _pull(self) -> None:
        if due := next(self._schedule, None):
            heapq.heappush(self._heap, due)

    def _scheduled(self) -> Iterator[Due]:
        for number, segment in enumerate(self._leg.segments):
            if not segment.concurrency:
                for at_s, index in deal(segment, self._briefing.worker, self._briefing.workers):
                    yield Due(at_s, next(self._order), number, index)
