"""Runs one worker's part of a leg: sends what is due, ends what is late, and reports in batches."""

from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from random import random
from time import monotonic, time_ns

from latbench.analysis.queueing import QueueGauge, open_age_s
from latbench.analysis.records import ITL_SAMPLE, Batch, Flight, pack
from latbench.plan.commands import Briefing, Leg
from latbench.plan.scheduler import Agenda, Due
from latbench.plan.spreading import shuffled_rounds
from latbench.protocol.config import Route
from latbench.protocol.reply import Reply
from latbench.runner.connection_pool import Pool
from latbench.runner.health import Checkup
from latbench.runner.loop_monitor import Pulse

_CUT_OFF = "CutOff", "latbench ended the stage early and closed the request; the server was not at fault"


class Sender:
    def __init__(self, leg: Leg, briefing: Briefing, route: Route, on_end: Callable[[Flight], None]) -> None:
        self.pulse = Pulse()
        self._leg, self._on_end = leg, on_end
        self._agenda = Agenda(leg, briefing)
        self._flights: dict[Reply, Flight] = {}
        self._pool_of: dict[Reply, Pool] = {}
        self._queue = QueueGauge(leg.patience_s)
        self._open: Counter[int] = Counter()
        self._pools: list[Pool] = []
        self._settled = 0
        self.reroute(route)

    def reroute(self, route: Route) -> None:
        """Fresh connections also let a Service bring its new pods into the load."""
        old, self._pools = self._pools, [Pool(route, url, self.pulse, self._end) for url in route.urls]
        self._next_pools = shuffled_rounds(self._pools)
        for pool in old:
            pool.retire()

    def start(self) -> None:
        self._checkup = Checkup(self._leg.segment_count, self.pulse)
        self._origin_s = monotonic()
        self.pulse.on_turn = self._send_due

    def retime(self, ends_s: list[float]) -> None:
        self._agenda.retime(ends_s)

    def stop(self, cut: bool) -> None:
        self._agenda.close()
        for reply, pool in list(self._pool_of.items()) if cut else []:
            pool.cut(reply, *_CUT_OFF)

    def close(self) -> None:
        for pool in self._pools:
            pool.retire()

    def _now_s(self) -> float:
        return monotonic() - self._origin_s

    def _send_due(self, most: int) -> bool:
        for _ in range(most):
            if self._agenda.next_s > self._now_s():
                return False
            if due := self._agenda.pop():
                self._send(due)
        return True

    def _send(self, due: Due) -> None:
        call = due.call
        body = call.body(self._leg.chat)
        leg, has_next_turn = self._leg, call.turn + 1 < call.turns
        reply = Reply(call.fields["stream"], call.output_tokens, has_next_turn, leg.keep_ids, leg.timing_tolerance)
        reply.sampled = random() * ITL_SAMPLE < 1
        self._open[due.segment] += 1
        pool = next(self._next_pools)
        now_s = self._now_s()
        # With no warm-up, closed-loop users all start at once, and none of them is late.
        lag_s = now_s - due.at_s if due.at_s or due.scheduled else 0
        self._flights[reply] = Flight(call, reply, due.segment, now_s, lag_s)
        self._pool_of[reply] = pool
        if reply.parts is None:
            call.messages = []  # thousands of open streams would otherwise each hold their prompt
        pool.send(body, reply)

    def _end(self, reply: Reply) -> None:
        flight = self._flights.pop(reply)
        del self._pool_of[reply]
        self._open[flight.segment] -= 1
        until_now_s = self._now_s() - flight.start_s
        until_last_s = ((time_ns() if reply.error else reply.now_ns) - reply.start_ns) / 1e9
        flight.took_s = min(max(until_last_s, 0), until_now_s)
        if flight.took_s > self._leg.timeout_s and not reply.error:
            reply.error = self._timeout
        self._checkup.note_round_trip(reply.round_trip_us)
        self._agenda.follow(flight.call, reply, flight.segment, flight.start_s + flight.took_s)
        self._on_end(flight)

    @property
    def _timeout(self) -> tuple[str, str]:
        return "Timeout", f"no complete reply within {self._leg.timeout_s:g} s (load.timeout)"

    def expire(self) -> None:
        before_s = self._now_s() - self._leg.timeout_s
        for flight in list(takewhile(lambda flight: flight.start_s <= before_s, self._flights.values())):
            self._pool_of[flight.reply].cut(flight.reply, *self._timeout)

    def report(self, ended: list[Flight]) -> Batch:
        now_s, flights = self._now_s(), self._flights.values()
        batch = pack(ended, self._leg.keep_ids)
        batch.in_flight = len(flights)
        batch.open_age_s = open_age_s(flights, now_s)
        batch.stuck = self._queue.count_stuck(ended, flights, now_s)
        batch.behind_s = max(0, now_s - self._agenda.next_s)
        # Until the last measured request has ended, a stall in the cool-down is a stall in its stage.
        last = len(self._leg.segments) - 1
        is_measuring = self._settled <= last or not self._leg.cooldown
        batch.health = self._checkup.update(min(self._agenda.segment_at(now_s), last) if is_measuring else last + 1)
        while self._settled < self._leg.segment_count and self._is_settled(self._settled, now_s):
            self._settled += 1
        batch.settled = self._settled
        return batch

    def _is_settled(self, number: int, now_s: float) -> bool:
        return not self._open[number] and self._agenda.has_sent_all(number, now_s)
