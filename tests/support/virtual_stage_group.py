"""Runs a stage against the simulator's scheduler in virtual time, through the real planning, pacing and analysis."""

import math
from array import array
from collections import Counter

from latbench.analysis.abort import AbortMonitor, QueueGauge
from latbench.analysis.group_run import GroupRun
from latbench.analysis.pacing import Pacer
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import SentRequest, open_age_s, pack, pack_token_times
from latbench.analysis.stage import analyse
from latbench.manifest.reader import parse_spec
from latbench.plan.commands import WorkerConfig
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.plan.scheduler import Scheduler
from latbench.protocol.events import Usage
from latbench.protocol.reply import Reply
from latbench.simulator.batching import Engine, Request

EPOCH_NS = 10**18
CHECK_S = 0.25


class VirtualStageGroup:
    """Stands in for the coordinator's loop and one worker. `silent_s` delays every token, as unseen reasoning does."""

    def __init__(self, spec, hardware, silent_s=0, input_data=None):
        self.spec = parse_spec({"targets": [{"name": "t", "url": "http://h"}], **spec})
        planner = Planner(self.spec, input_data or InputData())
        stages = planner.stages()[:1]
        self.group_run = GroupRun(
            self.spec, stages, planner.stage_group(stages, self.spec.load.warmup.seconds), RecordStore(1)
        )
        self.stage_group, self.record_store = self.group_run.stage_group, self.group_run.record_store
        self.scheduler = Scheduler(self.stage_group, WorkerConfig(0, 1, [], False, planner.input_data.recording))
        self.pacer = Pacer(self.group_run)
        self.abort_monitor = AbortMonitor(self.spec.load.abort_when, self.record_store)
        self.gauge, self.engine = QueueGauge(self.stage_group.queue_timeout_s), Engine(hardware)
        self.silent_s, self.silent = silent_s, []
        self.sent_requests, self.ended, self.open, self.problems = {}, [], Counter(), []
        self.settled = 0

    def run(self):
        step_ends_s, check_s = math.inf, CHECK_S
        while self.settled < self.stage_group.period_count:
            admit_s = self.silent[0].arrived_s if self.silent else math.inf
            now_s = min(step_ends_s, self.scheduler.next_s, admit_s, check_s)
            if now_s == step_ends_s:
                self._deliver(self.engine.end_step(), now_s)
                step_ends_s = math.inf
            elif now_s == admit_s:
                self.engine.waiting.append(self.silent.pop(0))
            elif now_s == check_s:
                self._check(now_s)
                check_s += CHECK_S
            elif due := self.scheduler.pop():
                self._send(due)
            if step_ends_s == math.inf and self.engine.busy:
                step_ends_s = self.engine.begin_step()
        return analyse(self.group_run, 1, self.problems)

    def _send(self, due):
        request = due.request
        reply = Reply(True, request.output_tokens, request.turn + 1 < request.turns)
        reply.start_ns, reply.times = EPOCH_NS + round(due.at_s * 1e9), array("q")
        simulated = Request(due.at_s + self.silent_s, request.prompt_tokens or 16, request.output_tokens)
        self.sent_requests[simulated] = SentRequest(request, reply, due.period, due.at_s, 0)
        self.open[due.period] += 1
        self.silent.append(simulated)

    def _deliver(self, requests, now_s):
        for request in requests:
            sent_request = self.sent_requests[request]
            reply = sent_request.reply
            reply.times.append(EPOCH_NS + round(now_s * 1e9))
            if request.finished:
                reply.answer_ns, reply.usage = reply.times[0], Usage(request.prompt_tokens, request.output_tokens)
                sent_request.took_s = now_s - sent_request.start_s
                self.ended.append(self.sent_requests.pop(request))
                self.open[sent_request.period] -= 1
                self.scheduler.follow(sent_request.request, reply, sent_request.period, now_s, sent_request.took_s)

    def _check(self, now_s):
        batch, sent_requests = pack(self.ended), self.sent_requests.values()
        batch.in_flight, batch.open_age_s = len(sent_requests), open_age_s(sent_requests, now_s)
        batch.stuck = self.gauge.count_stuck(self.ended, sent_requests, now_s)
        if self.stage_group.keep_token_times:
            batch.token_times = pack_token_times(self.ended, EPOCH_NS)
        self.ended = []
        self.record_store.add(0, batch)
        while self.settled < self.stage_group.period_count and self._is_settled(self.settled, now_s):
            self.settled += 1
        if self.settled >= len(self.stage_group.periods):
            self.scheduler.close()
        elif not self.problems:
            if self.pacer.update(now_s):
                self.scheduler.retime(self.stage_group.ends_s)
            if problem := self.abort_monitor.check(now_s, open_ended=False):
                self.problems, self.group_run.stopped_s = [problem], now_s
                self.scheduler.close()

    def _is_settled(self, number, now_s):
        return not self.open[number] and self.scheduler.has_sent_all(number, now_s)
