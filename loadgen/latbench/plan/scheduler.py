"""Decides what one worker sends next: scheduled arrivals, closed-loop users' next requests, and later turns."""

import heapq
import itertools
import math
from bisect import bisect_right
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from latbench.plan.arrivals import deal
from latbench.plan.backoff import Backoff
from latbench.plan.commands import Briefing, Leg, Segment
from latbench.plan.requests import Call, first_call, next_call
from latbench.protocol.events import join_answer
from latbench.protocol.reply import Reply

_ROUNDING_S = 1e-6
_SALT_PER_REPEAT = 0x9E3779B97F4B  # far from every offset that a request or a block adds to its salt


class Due(NamedTuple):
    at_s: float
    segment: int
    call: Call
    scheduled: bool = False
    """Whether it is an arrival of a rate stage's schedule."""


class _FollowUp(NamedTuple):
    at_s: float
    order: int
    call: Call | None
    """A later turn. Without one, a closed-loop user starts anew."""
    segment: int | None
    """Set where it does not depend on the time."""


class Agenda:
    def __init__(self, leg: Leg, briefing: Briefing) -> None:
        self._leg, self._briefing = leg, briefing
        self._last = len(leg.segments) - 1
        recording = leg.segments[-1].recording
        # A trace is sent to the workers once, with its stage.
        self._segments = [
            replace(segment, recording=recording) for segment in (*leg.segments, leg.cooldown) if segment is not None
        ]
        self._ends_s = leg.ends_s
        self._open = True
        self._follow_ups: list[_FollowUp] = []
        self._turns_waiting: Counter[int | None] = Counter()
        self._order = itertools.count()

        worker, workers = briefing.worker, briefing.workers
        self._schedules = [iter(()) if each.concurrency else deal(each, worker, workers) for each in self._segments]
        self._heads = [next(schedule, None) for schedule in self._schedules]
        self._find_arrival(0)

        self._users = leg.segments[-1].concurrency
        own_users = range(worker, self._users, workers)
        self._backoff = Backoff(len(own_users), leg.timeout_s)
        # Users join over the first half of the warm-up. All at once, equal lengths would keep them in step for ever.
        self._joining_s = leg.segments[0].end_s / 2
        self._users_to_spread = iter(own_users)
        for user in own_users:
            self._push(self._joining_s * user / self._users)
        self._numbers = [self._own_numbers(segment) for segment in self._segments]

    @property
    def next_s(self) -> float:
        return min(self._arrival_s, self._follow_ups[0].at_s) if self._follow_ups else self._arrival_s

    def segment_at(self, at_s: float) -> int:
        return min(bisect_right(self._ends_s, at_s), len(self._segments) - 1)

    def retime(self, ends_s: list[float]) -> None:
        self._ends_s = ends_s
        if self._open:
            self._find_arrival(0)
            self._follow_ups = sorted(each for each in self._follow_ups if self._is_in_time(each.at_s, each.call))

    def close(self) -> None:
        self._open = False
        self._arrival_s = math.inf
        self._follow_ups.clear()

    def has_sent_all(self, number: int, now_s: float) -> bool:
        """Whether segment `number` will start no more requests, if none of its own is in flight."""
        if not self._open:
            return True
        if number > self._last or self._turns_waiting[number]:
            return False
        segment, end_s = self._segments[number], self._ends_s[number]
        if number == self._last and segment.concurrency and segment.count:
            return not self._numbers[number] and bool(self._leg.cooldown or not self._follow_ups)
        if number == len(self._segments) - 1:
            return now_s >= end_s and self.next_s == math.inf
        return now_s >= end_s and self.next_s >= end_s and self._arrival_segment > number

    def pop(self) -> Due | None:
        """The earliest entry, unless its stage has had enough requests."""
        if self._follow_ups and self._follow_ups[0].at_s < self._arrival_s:
            return self._pop_follow_up()
        at_s, number = self._arrival_s, self._arrival_segment
        head = self._heads[number]
        assert head is not None
        self._heads[number] = next(self._schedules[number], None)
        self._find_arrival(number)
        return Due(at_s, number, self._first_call(number, head[1]), scheduled=True)

    def follow(self, call: Call, reply: Reply, segment: int, ended_s: float) -> None:
        """Plans what comes after a request of `segment`: its conversation's next turn, or its user's next request."""
        pause_s = self._backoff.pause_s(reply) if self._users else 0
        if reply.parts is not None and not reply.error:
            tokens = (reply.usage.prompt_tokens or 0) + reply.output_tokens - 1 if reply.usage else 0
            turn = next_call(call, join_answer(reply.parts), tokens)
            self._push(ended_s + call.mold.think_s, turn, segment if self._leg.whole_conversations else None)
        elif self._users:
            self._push(ended_s + (pause_s if reply.error else self._spreading_pause_s(ended_s)))

    def _own_numbers(self, segment: Segment) -> range:
        """The numbers of the closed-loop requests that this worker may start."""
        worker, workers = self._briefing.worker, self._briefing.workers
        if segment.count is None or not self._users:
            return range(worker, 1 << 62, workers)
        shares = [len(range(other, self._users, workers)) for other in range(workers)]
        return range(*(segment.count * sum(shares[:upto]) // self._users for upto in (worker, worker + 1)))

    def _spreading_pause_s(self, ended_s: float) -> float:
        """Users whose replies take far longer than their joining are nearly in step, so each pauses once."""
        if not self._leg.segments[0].provisional or self._ends_s[0] < math.inf:
            return 0
        user = next(self._users_to_spread, 0)
        return max(0, ended_s - 2 * self._joining_s) * user / self._users

    def _find_arrival(self, first: int) -> None:
        """Finds the next scheduled arrival, in segment `first` or a later one."""
        starts_s, ends_s = [0, *self._ends_s], [*self._ends_s, math.inf]
        for number in range(first, len(self._segments)):
            if head := self._heads[number]:
                at_s = starts_s[number] + head[0]
                if not self._segments[number].block_s or at_s < ends_s[number] - _ROUNDING_S:
                    self._arrival_s, self._arrival_segment = at_s, number
                    return
        self._arrival_s, self._arrival_segment = math.inf, len(self._segments)

    def _first_call(self, number: int, index: int) -> Call:
        segment = self._segments[number]
        if segment.recording and segment.block_s:
            repeat, row = divmod(index, segment.block_count)
            # Other text each time round, or the prefix cache would answer the repeats.
            segment, index = replace(segment, salt=segment.salt + repeat * _SALT_PER_REPEAT), segment.first_row + row
        return first_call(self._leg, segment, index, self._briefing)

    def _pop_follow_up(self) -> Due | None:
        at_s, _, call, fixed_segment = heapq.heappop(self._follow_ups)
        self._turns_waiting[fixed_segment] -= 1
        number = self.segment_at(at_s) if fixed_segment is None else fixed_segment
        if call:
            return Due(at_s, number, call)
        if not self._numbers[number]:
            if not self._leg.cooldown:
                return None
            number = self._last + 1
        index, self._numbers[number] = self._numbers[number][0], self._numbers[number][1:]
        return Due(at_s, number, self._first_call(number, index))

    def _is_in_time(self, at_s: float, call: Call | None) -> bool:
        finishes = call is not None and self._leg.segments[-1].finish_conversations
        return at_s < self._ends_s[-1] or finishes or self._leg.cooldown is not None

    def _push(self, at_s: float, call: Call | None = None, segment: int | None = None) -> None:
        if self._open and self._is_in_time(at_s, call):
            heapq.heappush(self._follow_ups, _FollowUp(at_s, next(self._order), call, segment))
            self._turns_waiting[segment] += 1
