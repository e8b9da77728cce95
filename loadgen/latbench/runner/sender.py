"""Runs one worker's part of a stage group: sends what is due, ends what is late, and reports in batches."""

import heapq
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from random import random
from time import monotonic, time_ns

from latbench.analysis.abort import QueueGauge
from latbench.analysis.group_run import WARMUP
from latbench.analysis.records import ITL_SAMPLE, Batch, SentRequest, open_age_s, pack, pack_token_times
from latbench.plan.commands import StageGroup, WorkerConfig
from latbench.plan.scheduler import ScheduledRequest, Scheduler, shuffled_rounds
from latbench.protocol.config import ClientConfig
from latbench.protocol.pooling_reply import PoolingReply
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind
from latbench.runner.connection_pool import ConnectionPool
from latbench.runner.event_loop import EventLoop
from latbench.runner.health import HealthRecorder

_GEVENT_INTERVAL_S = 0.02
_CUT_OFF = ErrorKind.CUT_OFF, "latbench ended the stage early and closed the request; the server was not at fault"
_GAVE_UP = ErrorKind.GAVE_UP, "the client gave up, as workload.giveUp asks"


class Sender:
    def __init__(
        self,
        stage_group: StageGroup,
        worker_config: WorkerConfig,
        client_config: ClientConfig,
        on_end: Callable[[SentRequest], None],
    ) -> None:
        self.event_loop = EventLoop(_GEVENT_INTERVAL_S)
        self._stage_group, self._on_end = stage_group, on_end
        self._scheduler = Scheduler(stage_group, worker_config)
        self._in_flight: dict[Reply, SentRequest] = {}
        self._pool_of: dict[Reply, ConnectionPool] = {}
        self._give_ups: list[tuple[float, int, Reply]] = []
        """A heap of when each impatient client gives up. The number keeps equal times from comparing replies."""
        self._queue_gauge = QueueGauge(stage_group.queue_timeout_s)
        self._open_by_period: Counter[int] = Counter()
        self._pools: list[ConnectionPool] = []
        self._settled = 0
        self._api = client_config.api
        self.update_target(client_config)

    def update_target(self, client_config: ClientConfig) -> None:
        """Fresh connections also let a Service bring its new pods into the load."""
        old_pools = self._pools
        self._pools = [ConnectionPool(client_config, url, self.event_loop, self._end) for url in client_config.urls]
        self._next_pools = shuffled_rounds(self._pools)
        for pool in old_pools:
            pool.retire()

    def start(self) -> None:
        self._health_recorder = HealthRecorder(self._stage_group.period_count, self.event_loop)
        self._origin_s, self._origin_ns = monotonic(), time_ns()
        self.event_loop.send_due = self._send_due

    def retime(self, ends_s: list[float]) -> None:
        self._scheduler.retime(ends_s)

    def stop(self, cut: bool) -> None:
        self._scheduler.close()
        if cut:
            for reply, pool in list(self._pool_of.items()):
                pool.cut(reply, *_CUT_OFF)

    def close(self) -> None:
        for pool in self._pools:
            pool.retire()
        self.event_loop.close()

    def _now_s(self) -> float:
        return monotonic() - self._origin_s

    def _send_due(self, limit: int) -> float:
        """Sends at most `limit` requests, and returns the seconds until the next one is due."""
        while self._give_ups and self._give_ups[0][0] <= self._now_s():
            *_, reply = heapq.heappop(self._give_ups)
            if pool := self._pool_of.get(reply):
                pool.cut(reply, *_GAVE_UP)
        for _ in range(limit):
            if (wait_s := self._scheduler.next_s - self._now_s()) > 0:
                return wait_s
            if due := self._scheduler.pop():
                self._send(due)
        return 0

    def _send(self, due: ScheduledRequest) -> None:
        request = due.request
        body = request.body(self._api)
        stage_group, has_next_turn = self._stage_group, request.turn + 1 < request.turns
        if request.inputs:
            reply: Reply = PoolingReply(self._api, request.inputs, request.fields)
        else:
            reply = Reply(
                request.fields["stream"],
                request.output_tokens,
                has_next_turn,
                stage_group.keep_ids,
                stage_group.timing_tolerance,
                api=self._api,
            )
        reply.sampled = random() * ITL_SAMPLE < 1
        self._open_by_period[due.period] += 1
        pool = next(self._next_pools)
        now_s = self._now_s()
        # With no warm-up, closed-loop users all start at once, and none of them is late.
        lag_s = now_s - due.at_s if due.at_s or due.scheduled else 0
        self._in_flight[reply] = SentRequest(request, reply, due.period, now_s, lag_s)
        self._pool_of[reply] = pool
        if reply.parts is None:
            request.messages = []  # thousands of open streams would otherwise each hold their prompt
        if request.give_up_s:
            heapq.heappush(self._give_ups, (now_s + request.give_up_s, id(reply), reply))
        header_lines = request.session.header_lines if request.session else b""
        pool.send(body, reply, header_lines, is_warmup=due.period == WARMUP)

    def _end(self, reply: Reply) -> None:
        sent = self._in_flight.pop(reply)
        del self._pool_of[reply]
        self._open_by_period[sent.period] -= 1
        until_now_s = self._now_s() - sent.start_s
        ended_ns = time_ns() if reply.error else reply.now_ns
        # These stamps are wall-clock times, so they are held within what the monotonic clock allows.
        sent.took_s = min(max((ended_ns - reply.start_ns) / 1e9, 0), until_now_s)
        if sent.took_s > self._stage_group.timeout_s and not reply.error:
            reply.error = self._timeout_error
        self._health_recorder.note_round_trip(reply.round_trip_us)
        self._scheduler.follow(sent.request, reply, sent.period, sent.start_s + sent.took_s, sent.took_s)
        self._on_end(sent)

    @property
    def _timeout_error(self) -> tuple[str, str]:
        return ErrorKind.TIMEOUT, f"no complete reply within {self._stage_group.timeout_s:g} s (load.timeout)"

    def expire(self) -> None:
        """Fails the requests that have been open for longer than load.timeout."""
        before_s = self._now_s() - self._stage_group.timeout_s
        for sent in list(takewhile(lambda sent: sent.start_s <= before_s, self._in_flight.values())):
            self._pool_of[sent.reply].cut(sent.reply, *self._timeout_error)

    def report(self, ended: list[SentRequest]) -> Batch:
        now_s, in_flight = self._now_s(), self._in_flight.values()
        batch = pack(ended, self._stage_group.keep_ids)
        if self._stage_group.keep_token_times:
            batch.token_times = pack_token_times(ended, self._origin_ns)
        batch.in_flight = len(in_flight)
        batch.open_age_s = open_age_s(in_flight, now_s)
        batch.stuck = self._queue_gauge.count_stuck(ended, in_flight, now_s)
        batch.behind_s = max(0, now_s - self._scheduler.next_s)
        # Until the last measured request has ended, a stall in the cool-down is a stall in its stage.
        last = len(self._stage_group.periods) - 1
        is_measuring = self._settled <= last or not self._stage_group.cooldown
        period = min(self._scheduler.period_at(now_s), last) if is_measuring else last + 1
        batch.health = self._health_recorder.update(period)
        while self._settled < self._stage_group.period_count and self._is_settled(self._settled, now_s):
            self._settled += 1
        batch.settled = self._settled
        return batch

    def _is_settled(self, number: int, now_s: float) -> bool:
        return not self._open_by_period[number] and self._scheduler.has_sent_all(number, now_s)
