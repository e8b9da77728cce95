"""Runs a stage against the simulator's scheduler in virtual time, through the real planning, pacing and analysis."""

import math
from array import array
from collections import Counter

from latbench.analysis.abort import Lookout
from latbench.analysis.group_run import Course
from latbench.analysis.pacing import Pacer
from latbench.analysis.queueing import QueueGauge, open_age_s
from latbench.analysis.record_store import Ledger
from latbench.analysis.records import Flight, pack
from latbench.analysis.stage import analyse
from latbench.manifest.reader import parse_spec
from latbench.plan.commands import Briefing
from latbench.plan.input_data import Material
from latbench.plan.planner import Planner
from latbench.plan.scheduler import Agenda
from latbench.protocol.events import Usage
from latbench.protocol.reply import Reply
from latbench.simulator.batching import Engine, Request

EPOCH_NS = 10**18
CHECK_S = 0.25


class VirtualLeg:
    """Stands in for the coordinator's loop and one worker. `silent_s` delays every token, as unseen reasoning does."""

    def __init__(self, spec, hardware, silent_s=0, material=None):
        self.spec = parse_spec({"targets": [{"name": "t", "url": "http://h"}], **spec})
        planner = Planner(self.spec, material or Material())
        stages = planner.stages()[:1]
        self.course = Course(self.spec, stages, planner.leg(stages, self.spec.load.warmup.seconds), Ledger(1))
        self.leg, self.ledger = self.course.leg, self.course.ledger
        self.agenda = Agenda(self.leg, Briefing(0, 1, [], False))
        self.pacer, self.lookout = Pacer(self.course), Lookout(self.spec.load.abort_when, self.ledger)
        self.gauge, self.engine = QueueGauge(self.leg.patience_s), Engine(hardware)
        self.silent_s, self.silent = silent_s, []
        self.flights, self.ended, self.open, self.problems = {}, [], Counter(), []
        self.settled = 0

    def run(self):
        step_ends_s, check_s = math.inf, CHECK_S
        while self.settled < self.leg.segment_count:
            admit_s = self.silent[0].arrived_s if self.silent else math.inf
            now_s = min(step_ends_s, self.agenda.next_s, admit_s, check_s)
            if now_s == step_ends_s:
                self._deliver(self.engine.end_step(), now_s)
                step_ends_s = math.inf
            elif now_s == admit_s:
                self.engine.waiting.append(self.silent.pop(0))
            elif now_s == check_s:
                self._check(now_s)
                check_s += CHECK_S
            elif due := self.agenda.pop():
                self._send(due)
            if step_ends_s == math.inf and self.engine.busy:
                step_ends_s = self.engine.begin_step()
        return analyse(self.course, 1, self.problems)

    def _send(self, due):
        call = due.call
        reply = Reply(True, call.output_tokens, call.turn + 1 < call.turns)
        reply.start_ns, reply.times = EPOCH_NS + round(due.at_s * 1e9), array("q")
        request = Request(due.at_s + self.silent_s, call.prompt_tokens or 16, call.output_tokens)
        self.flights[request] = Flight(call, reply, due.segment, due.at_s, 0)
        self.open[due.segment] += 1
        self.silent.append(request)

    def _deliver(self, requests, now_s):
        for request in requests:
            flight = self.flights[request]
            reply = flight.reply
            reply.times.append(EPOCH_NS + round(now_s * 1e9))
            if request.finished:
                reply.answer_ns, reply.usage = reply.times[0], Usage(request.prompt_tokens, request.output_tokens)
                flight.took_s = now_s - flight.start_s
                self.ended.append(self.flights.pop(request))
                self.open[flight.segment] -= 1
                self.agenda.follow(flight.call, reply, flight.segment, now_s)

    def _check(self, now_s):
        batch, flights = pack(self.ended), self.flights.values()
        batch.in_flight, batch.open_age_s = len(flights), open_age_s(flights, now_s)
        batch.stuck = self.gauge.count_stuck(self.ended, flights, now_s)
        self.ended = []
        self.ledger.add(0, batch)
        while self.settled < self.leg.segment_count and self._is_settled(self.settled, now_s):
            self.settled += 1
        if self.settled >= len(self.leg.segments):
            self.agenda.close()
        elif not self.problems:
            if self.pacer.update(now_s):
                self.agenda.retime(self.leg.ends_s)
            if problem := self.lookout.check(now_s, open_ended=False):
                self.problems, self.course.stopped_s = [problem], now_s
                self.agenda.close()

    def _is_settled(self, number, now_s):
        return not self.open[number] and self.agenda.has_sent_all(number, now_s)
