"""Decides what one worker sends next: scheduled arrivals, closed-loop users' next requests, and later turns."""

import heapq
import itertools
import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from latbench.plan.arrivals import shard
from latbench.plan.commands import Period, StageGroup, WorkerConfig
from latbench.plan.images import prepare_tiles
from latbench.plan.requests import Request, first_request
from latbench.plan.turns import Turn, TurnMaker
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind

MIN_PAUSE_S = 0.05
MAX_PAUSE_S = 1.0
_MAX_DOUBLINGS = 8
# These statuses are about the one request, so the next may follow at once.
_REQUEST_FAULTS = (400, 413, 422, 500)
_ROUNDING_S = 1e-6
_SALT_PER_REPEAT = 0x9E3779B97F4B  # far from every offset that a request or a block adds to its salt
T = TypeVar("T")


class ScheduledRequest(NamedTuple):
    at_s: float
    period: int
    request: Request
    scheduled: bool = False
    """Whether it is an arrival of a rate stage's schedule."""


class _FollowUp(NamedTuple):
    at_s: float
    sequence: int
    """Keeps follow-ups with equal times in the order in which they were planned."""
    request: Request | None
    """A later turn. Without one, a closed-loop user starts anew."""
    period: int | None
    """Set where it does not depend on the time."""


def shuffled_rounds(choices: Sequence[T]) -> Iterator[T]:
    """Each choice once a round. In a fixed order, users that take turns would each meet the same pod every time."""
    while True:
        yield from choices if len(choices) == 1 else random.sample(choices, len(choices))


def _is_refusal(reply: Reply) -> bool:
    if reply.error is None:
        return False
    if not reply.status:
        kind, _ = reply.error
        return kind not in (ErrorKind.TIMEOUT, ErrorKind.GAVE_UP)
    return reply.retry_after_s is not None or (reply.status > 200 and reply.status not in _REQUEST_FAULTS)


class Backoff:
    """How long a closed-loop user pauses after the server has refused its request."""

    def __init__(self, users: int, max_retry_after_s: float) -> None:
        self._users, self._max_retry_after_s = users, max_retry_after_s
        self._refusals_in_a_row = 0

    def pause_s(self, reply: Reply) -> float:
        """Doubles each time that all users have been refused, and is never shorter than the server asks."""
        if not _is_refusal(reply):
            self._refusals_in_a_row = 0
            return 0
        doublings = min(self._refusals_in_a_row // self._users, _MAX_DOUBLINGS)
        self._refusals_in_a_row += 1
        own_pause_s = min(MIN_PAUSE_S * 2.0**doublings, MAX_PAUSE_S)
        return max(own_pause_s, min(reply.retry_after_s or 0, self._max_retry_after_s))


class Scheduler:
    """Times are seconds from the start of the stage group. Periods go by their number in it."""

    def __init__(self, stage_group: StageGroup, worker_config: WorkerConfig) -> None:
        self._stage_group, self._worker_config = stage_group, worker_config
        self._turn_maker = TurnMaker(worker_config.recording, stage_group.prefix_salt)
        self._last_stage = len(stage_group.periods) - 1
        trace_columns = stage_group.periods[-1].trace_columns
        # A trace is sent to the workers once, with its stage.
        self._periods = [
            replace(period, trace_columns=trace_columns)
            for period in (*stage_group.periods, stage_group.cooldown)
            if period is not None
        ]
        if any(template.images for period in self._periods for template in period.templates):
            prepare_tiles()
        self._ends_s = stage_group.ends_s
        self._is_open = True
        self._follow_ups: list[_FollowUp] = []
        self._turns_waiting: Counter[int | None] = Counter()
        self._sequence = itertools.count()

        worker, workers = worker_config.worker, worker_config.workers
        self._schedules = [iter(()) if each.concurrency else shard(each, worker, workers) for each in self._periods]
        self._next_arrivals = [next(schedule, None) for schedule in self._schedules]
        self._find_arrival(0)

        self._users = stage_group.periods[-1].concurrency
        own_users = range(worker, self._users, workers)
        self._backoff = Backoff(len(own_users), stage_group.timeout_s)
        # Users join over the first half of the warm-up. If they began together, equal lengths would keep them so.
        self._joining_s = stage_group.periods[0].end_s / 2
        self._users_to_spread = iter(own_users)
        for user in own_users:
            self._push(self._joining_s * user / self._users)
        self._unused_indices = [self._own_indices(period) for period in self._periods]

    @property
    def next_s(self) -> float:
        """When the next request is due, or infinity."""
        return min(self._arrival_s, self._follow_ups[0].at_s) if self._follow_ups else self._arrival_s

    def period_at(self, at_s: float) -> int:
        return min(bisect_right(self._ends_s, at_s), len(self._periods) - 1)

    def retime(self, ends_s: list[float]) -> None:
        self._ends_s = ends_s
        if self._is_open:
            self._find_arrival(0)
            self._follow_ups = sorted(each for each in self._follow_ups if self._is_in_time(each.at_s, each.request))

    def close(self) -> None:
        """Sends nothing more."""
        self._is_open = False
        self._arrival_s = math.inf
        self._follow_ups.clear()

    def has_sent_all(self, number: int, now_s: float) -> bool:
        """Whether period `number` will start no more requests, if none of its own is in flight."""
        if not self._is_open:
            return True
        if number > self._last_stage or self._turns_waiting[number]:
            return False
        period, end_s = self._periods[number], self._ends_s[number]
        if number == self._last_stage and period.concurrency and period.count:
            if self._unused_indices[number]:
                return False
            return self._stage_group.cooldown is not None or not self._follow_ups
        if number == len(self._periods) - 1:
            return now_s >= end_s and self.next_s == math.inf
        return now_s >= end_s and self.next_s >= end_s and self._arrival_period > number

    def pop(self) -> ScheduledRequest | None:
        """The request that is due first, or None if its stage has had enough requests."""
        if self._follow_ups and self._follow_ups[0].at_s < self._arrival_s:
            return self._pop_follow_up()
        at_s, number = self._arrival_s, self._arrival_period
        arrival = self._next_arrivals[number]
        assert arrival is not None
        self._next_arrivals[number] = next(self._schedules[number], None)
        self._find_arrival(number)
        _, index = arrival
        return ScheduledRequest(at_s, number, self._first_request(number, index, at_s), scheduled=True)

    def follow(self, request: Request, reply: Reply, period: int, ended_s: float, took_s: float) -> None:
        """Plans what comes after a request of `period`: its conversation's next turn, or its user's next request."""
        pause_s = self._backoff.pause_s(reply) if self._users else 0
        if request.session:
            self._push_turns(self._turn_maker.follow(request, request.session, reply, took_s), period, ended_s)
        if self._users and (request.ends_session or not request.session):
            if not reply.error:
                pause_s = self._spreading_pause_s(ended_s)
            self._push(ended_s + pause_s)

    def _push_turns(self, turns: list[Turn], period: int, from_s: float) -> None:
        for pause_s, request in turns:
            self._push(from_s + pause_s, request, period if self._stage_group.whole_conversations else None)

    def _own_indices(self, period: Period) -> range:
        """The indices of the closed-loop requests that this worker may start."""
        worker, workers = self._worker_config.worker, self._worker_config.workers
        if period.count is None or not self._users:
            return range(worker, 1 << 62, workers)
        # Each worker takes a share of the count that is in proportion to its users.
        users_by_worker = [len(range(other, self._users, workers)) for other in range(workers)]
        first = period.count * sum(users_by_worker[:worker]) // self._users
        end = period.count * sum(users_by_worker[: worker + 1]) // self._users
        return range(first, end)

    def _spreading_pause_s(self, ended_s: float) -> float:
        """If replies take far longer than the users took to join, all end together. So each user pauses once."""
        if not self._stage_group.periods[0].provisional or self._ends_s[0] < math.inf:
            return 0
        user = next(self._users_to_spread, 0)
        return max(0, ended_s - 2 * self._joining_s) * user / self._users

    def _find_arrival(self, first: int) -> None:
        """Finds the next scheduled arrival, in period `first` or a later one."""
        starts_s, ends_s = [0, *self._ends_s], [*self._ends_s, math.inf]
        for number in range(first, len(self._periods)):
            if arrival := self._next_arrivals[number]:
                at_s = starts_s[number] + arrival[0]
                if not self._periods[number].block_s or at_s < ends_s[number] - _ROUNDING_S:
                    self._arrival_s, self._arrival_period = at_s, number
                    return
        self._arrival_s, self._arrival_period = math.inf, len(self._periods)

    def _first_request(self, number: int, index: int, at_s: float) -> Request:
        period = self._periods[number]
        if period.trace_columns and period.block_s:
            repeat, row = divmod(index, period.block_count)
            # Other text each time round, or the prefix cache would answer the repeats.
            period = replace(period, salt=period.salt + repeat * _SALT_PER_REPEAT)
            index = period.first_row + row
        request = first_request(self._stage_group, period, index, self._worker_config)
        if not (request.template.turn_counts or request.template.give_up_share):
            return request
        first, *parallel = self._turn_maker.start(request)
        self._push_turns(parallel, number, at_s)
        return first.request

    def _pop_follow_up(self) -> ScheduledRequest | None:
        at_s, _, request, fixed_period = heapq.heappop(self._follow_ups)
        self._turns_waiting[fixed_period] -= 1
        number = self.period_at(at_s) if fixed_period is None else fixed_period
        if request:
            return ScheduledRequest(at_s, number, request)
        if not self._unused_indices[number]:
            if not self._stage_group.cooldown:
                return None
            number = self._last_stage + 1
        index = self._unused_indices[number][0]
        self._unused_indices[number] = self._unused_indices[number][1:]
        return ScheduledRequest(at_s, number, self._first_request(number, index, at_s))

    def _is_in_time(self, at_s: float, request: Request | None) -> bool:
        must_finish = request is not None and self._stage_group.periods[-1].finish_conversations
        return at_s < self._ends_s[-1] or must_finish or self._stage_group.cooldown is not None

    def _push(self, at_s: float, request: Request | None = None, period: int | None = None) -> None:
        if self._is_open and self._is_in_time(at_s, request):
            heapq.heappush(self._follow_ups, _FollowUp(at_s, next(self._sequence), request, period))
            self._turns_waiting[period] += 1
