"""Decides what one worker sends next: scheduled arrivals, closed-loop users' next requests, and later turns."""

import heapq
import itertools
import math
from bisect import bisect_right
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from latbench.plan.arrivals import shard
from latbench.plan.backoff import Backoff
from latbench.plan.commands import Period, StageGroup, WorkerConfig
from latbench.plan.requests import Request, first_request, next_request
from latbench.protocol.reply import Reply

_ROUNDING_S = 1e-6
_SALT_PER_REPEAT = 0x9E3779B97F4B  # far from every offset that a request or a block adds to its salt


class ScheduledRequest(NamedTuple):
    at_s: float
    period: int
    request: Request
    scheduled: bool = False
    """Whether it is an arrival of a rate stage's schedule."""


class _FollowUp(NamedTuple):
    at_s: float
    order: int
    request: Request | None
    """A later turn. Without one, a closed-loop user starts anew."""
    period: int | None
    """Set where it does not depend on the time."""


class Scheduler:
    def __init__(self, stage_group: StageGroup, worker_config: WorkerConfig) -> None:
        self._stage_group, self._worker_config = stage_group, worker_config
        self._last = len(stage_group.periods) - 1
        recording = stage_group.periods[-1].recording
        # A trace is sent to the workers once, with its stage.
        self._periods = [
            replace(period, recording=recording)
            for period in (*stage_group.periods, stage_group.cooldown)
            if period is not None
        ]
        self._ends_s = stage_group.ends_s
        self._open = True
        self._follow_ups: list[_FollowUp] = []
        self._turns_waiting: Counter[int | None] = Counter()
        self._order = itertools.count()

        worker, workers = worker_config.worker, worker_config.workers
        self._schedules = [iter(()) if each.concurrency else shard(each, worker, workers) for each in self._periods]
        self._heads = [next(schedule, None) for schedule in self._schedules]
        self._find_arrival(0)

        self._users = stage_group.periods[-1].concurrency
        own_users = range(worker, self._users, workers)
        self._backoff = Backoff(len(own_users), stage_group.timeout_s)
        # Users join over the first half of the warm-up. All at once, equal lengths would keep them in step for ever.
        self._joining_s = stage_group.periods[0].end_s / 2
        self._users_to_spread = iter(own_users)
        for user in own_users:
            self._push(self._joining_s * user / self._users)
        self._numbers = [self._own_numbers(period) for period in self._periods]

    @property
    def next_s(self) -> float:
        return min(self._arrival_s, self._follow_ups[0].at_s) if self._follow_ups else self._arrival_s

    def period_at(self, at_s: float) -> int:
        return min(bisect_right(self._ends_s, at_s), len(self._periods) - 1)

    def retime(self, ends_s: list[float]) -> None:
        self._ends_s = ends_s
        if self._open:
            self._find_arrival(0)
            self._follow_ups = sorted(each for each in self._follow_ups if self._is_in_time(each.at_s, each.request))

    def close(self) -> None:
        self._open = False
        self._arrival_s = math.inf
        self._follow_ups.clear()

    def has_sent_all(self, number: int, now_s: float) -> bool:
        """Whether period `number` will start no more requests, if none of its own is in flight."""
        if not self._open:
            return True
        if number > self._last or self._turns_waiting[number]:
            return False
        period, end_s = self._periods[number], self._ends_s[number]
        if number == self._last and period.concurrency and period.count:
            return not self._numbers[number] and bool(self._stage_group.cooldown or not self._follow_ups)
        if number == len(self._periods) - 1:
            return now_s >= end_s and self.next_s == math.inf
        return now_s >= end_s and self.next_s >= end_s and self._arrival_segment > number

    def pop(self) -> ScheduledRequest | None:
        """The earliest entry, unless its stage has had enough requests."""
        if self._follow_ups and self._follow_ups[0].at_s < self._arrival_s:
            return self._pop_follow_up()
        at_s, number = self._arrival_s, self._arrival_segment
        head = self._heads[number]
        assert head is not None
        self._heads[number] = next(self._schedules[number], None)
        self._find_arrival(number)
        return ScheduledRequest(at_s, number, self._first_call(number, head[1]), scheduled=True)

    def follow(self, request: Request, reply: Reply, period: int, ended_s: float) -> None:
        """Plans what comes after a request of `period`: its conversation's next turn, or its user's next request."""
        pause_s = self._backoff.pause_s(reply) if self._users else 0
        if reply.parts is not None and not reply.error:
            tokens = (reply.usage.prompt_tokens or 0) + reply.output_tokens - 1 if reply.usage else 0
            turn = next_request(request, reply.api, reply.parts, tokens)
            self._push(
                ended_s + request.template.think_s, turn, period if self._stage_group.whole_conversations else None
            )
        elif self._users:
            self._push(ended_s + (pause_s if reply.error else self._spreading_pause_s(ended_s)))

    def _own_numbers(self, period: Period) -> range:
        """The numbers of the closed-loop requests that this worker may start."""
        worker, workers = self._worker_config.worker, self._worker_config.workers
        if period.count is None or not self._users:
            return range(worker, 1 << 62, workers)
        shares = [len(range(other, self._users, workers)) for other in range(workers)]
        return range(*(period.count * sum(shares[:upto]) // self._users for upto in (worker, worker + 1)))

    def _spreading_pause_s(self, ended_s: float) -> float:
        """Users whose replies take far longer than their joining are nearly in step, so each pauses once."""
        if not self._stage_group.periods[0].provisional or self._ends_s[0] < math.inf:
            return 0
        user = next(self._users_to_spread, 0)
        return max(0, ended_s - 2 * self._joining_s) * user / self._users

    def _find_arrival(self, first: int) -> None:
        """Finds the next scheduled arrival, in period `first` or a later one."""
        starts_s, ends_s = [0, *self._ends_s], [*self._ends_s, math.inf]
        for number in range(first, len(self._periods)):
            if head := self._heads[number]:
                at_s = starts_s[number] + head[0]
                if not self._periods[number].block_s or at_s < ends_s[number] - _ROUNDING_S:
                    self._arrival_s, self._arrival_segment = at_s, number
                    return
        self._arrival_s, self._arrival_segment = math.inf, len(self._periods)

    def _first_call(self, number: int, index: int) -> Request:
        period = self._periods[number]
        if period.recording and period.block_s:
            repeat, row = divmod(index, period.block_count)
            # Other text each time round, or the prefix cache would answer the repeats.
            period, index = replace(period, salt=period.salt + repeat * _SALT_PER_REPEAT), period.first_row + row
        return first_request(self._stage_group, period, index, self._worker_config)

    def _pop_follow_up(self) -> ScheduledRequest | None:
        at_s, _, request, fixed_segment = heapq.heappop(self._follow_ups)
        self._turns_waiting[fixed_segment] -= 1
        number = self.period_at(at_s) if fixed_segment is None else fixed_segment
        if request:
            return ScheduledRequest(at_s, number, request)
        if not self._numbers[number]:
            if not self._stage_group.cooldown:
                return None
            number = self._last + 1
        index, self._numbers[number] = self._numbers[number][0], self._numbers[number][1:]
        return ScheduledRequest(at_s, number, self._first_call(number, index))

    def _is_in_time(self, at_s: float, request: Request | None) -> bool:
        finishes = request is not None and self._stage_group.periods[-1].finish_conversations
        return at_s < self._ends_s[-1] or finishes or self._stage_group.cooldown is not None

    def _push(self, at_s: float, request: Request | None = None, period: int | None = None) -> None:
        if self._open and self._is_in_time(at_s, request):
            heapq.heappush(self._follow_ups, _FollowUp(at_s, next(self._order), request, period))
            self._turns_waiting[period] += 1
