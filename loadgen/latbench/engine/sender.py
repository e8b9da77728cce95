"""Runs one worker's part of a leg: sends what is due, ends what is late, and reports in batches."""

import math
from collections import Counter
from collections.abc import Callable
from random import random
from time import monotonic, time_ns

from latbench.analysis.records import ITL_SAMPLE, Batch, Flight, pack
from latbench.engine.checkup import Checkup
from latbench.engine.pool import Pool
from latbench.engine.pulse import Pulse
from latbench.planning.agenda import Agenda, Due
from latbench.planning.calls import Call
from latbench.planning.orders import Briefing, Leg, Route
from latbench.wire.reply import Reply

_CUT_OFF = "CutOff", "latbench ended the stage early and closed the request; the server was not at fault"


class Sender:
    def __init__(self, leg: Leg, briefing: Briefing, route: Route, on_end: Callable[[Flight], None]) -> None:
        self.pulse = Pulse()
        self._leg, self._on_end = leg, on_end
        self._agenda = Agenda(leg, briefing)
        self._flights: dict[Reply, tuple[Flight, Pool]] = {}
        self._open: Counter[int] = Counter()
        self._pools: list[Pool] = []
        self._sent = briefing.worker
        self._stopped = False
        self.reroute(route)

    def reroute(self, route: Route) -> None:
        """Fresh connections also let a Service bring its new pods into the load."""
        old, self._pools = self._pools, [Pool(route, url, self.pulse, self._end) for url in route.urls]
        for pool in old:
            pool.retire()

    def start(self) -> None:
        self._checkup = Checkup(len(self._leg.segments), self.pulse)
        self._origin_s = monotonic()
        self.pulse.on_turn = self._send_due

    def stop(self, cut: bool) -> None:
        self._stopped = True
        self._agenda.close()
        for reply, (_, pool) in list(self._flights.items()) if cut else []:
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
            due, call = self._agenda.pop()
            if call:
                self._send(due, call)
        return True

    def _send(self, due: Due, call: Call) -> None:
        body = call.body(self._leg.chat)
        reply = Reply(call.fields["stream"], call.output_tokens, call.turn + 1 < call.turns, self._leg.keep_ids)
        reply.sampled = random() * ITL_SAMPLE < 1
        self._sent += 1
        self._open[due.segment] += 1
        pool = self._pools[self._sent % len(self._pools)]
        now_s = self._now_s()
        # With no warm-up, closed-loop users all start at once, and none of them is late.
        lag_s = now_s - due.at_s if due.at_s or due.number is not None else 0
        self._flights[reply] = Flight(call, reply, due.segment, now_s, lag_s), pool
        if reply.parts is None:
            call.messages = []  # thousands of open streams would otherwise each hold their prompt
        pool.send(body, reply)

    def _end(self, reply: Reply) -> None:
        flight, _ = self._flights.pop(reply)
        self._open[flight.segment] -= 1
        until_now_s = self._now_s() - flight.start_s
        until_last_s = ((time_ns() if reply.error else reply.now_ns) - reply.start_ns) / 1e9
        flight.took_s = min(max(until_last_s, 0), until_now_s)
        if flight.took_s > self._leg.timeout_s and not reply.error:
            reply.error = self._timeout
        self._checkup.note_round_trip(reply.round_trip_us)
        self._agenda.follow(flight.call, reply, flight.start_s + flight.took_s)
        self._on_end(flight)

    @property
    def _timeout(self) -> tuple[str, str]:
        return "Timeout", f"no complete reply within {self._leg.timeout_s:g} s (load.timeout)"

    def _older_than(self, age_s: float) -> list[tuple[Flight, Pool]]:
        found, before_s = [], self._now_s() - age_s
        for flight, pool in self._flights.values():
            if flight.start_s > before_s:
                break
            found.append((flight, pool))
        return found

    def expire(self) -> None:
        for flight, pool in self._older_than(self._leg.timeout_s):
            pool.cut(flight.reply, *self._timeout)

    def report(self, ended: list[Flight]) -> Batch:
        now_s = self._now_s()
        batch = pack(ended, self._leg.keep_ids)
        batch.in_flight = len(self._flights)
        batch.stuck = sum(not flight.reply.times for flight, _ in self._older_than(self._leg.patience_s))
        batch.behind_s = max(0, now_s - self._agenda.next_s)
        batch.health = self._checkup.update(self._agenda.segment_at(now_s))
        segments = len(self._leg.segments)
        batch.settled = next((number for number in range(segments) if not self._is_settled(number, now_s)), segments)
        return batch

    def _is_settled(self, number: int, now_s: float) -> bool:
        end_s = self._leg.segments[number].end_s
        more_to_come = self._agenda.next_s < (end_s if number + 1 < len(self._leg.segments) else math.inf)
        return not self._open[number] and not more_to_come and (self._stopped or now_s >= end_s or end_s == math.inf)
