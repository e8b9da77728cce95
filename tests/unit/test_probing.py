"""How a search reads the records of its probes, on servers that serve in any order."""

import heapq
import math
from array import array

import numpy as np
import pytest

from latbench.analysis.group_run import GroupRun
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import SentRequest, pack
from latbench.analysis.stage import analyse
from latbench.capacity.evidence import QUEUE
from latbench.capacity.probing import find_capacity, has_failed
from latbench.driver import RunConfig
from latbench.errors import CannotMeasure
from latbench.manifest.reader import parse_spec
from latbench.plan.commands import WorkerConfig
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.plan.requests import first_request
from latbench.protocol.events import Usage
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind, ProblemKind
from latbench.result.stage import Problem
from latbench.spec.load import Stage
from latbench.spec.search import Search
from support.virtual_search import poisson_arrivals_s

CAPACITY, PROMPT_TOKENS = 10, [20] * 9 + [820]
SPEC = parse_spec(
    {"targets": [{"name": "t", "url": "http://h"}], "workload": {"stream": False}, "load": {"search": {}}}
)
# What orders the queue, and how many requests are served together.
SCHEDULERS = {
    "oldest first": (lambda number, tokens: number, 1),
    "newest first": (lambda number, tokens: -number, 1),
    "shortest first": (lambda number, tokens: (tokens, number), 1),
    "shortest and newest first": (lambda number, tokens: (tokens, -number), 1),
    "a tenth has low priority": (lambda number, tokens: (number % 10 == 0, number), 1),
    "static batches": (lambda number, tokens: number, 16),
}


def serve(sent_s, prompt_tokens, scheduler):
    """When each request ends. Its time is in proportion to its prompt."""
    rank, batch_size = SCHEDULERS[scheduler]
    ended_s, waiting, now_s, arrived = np.empty(len(sent_s)), [], 0, 0
    while waiting or arrived < len(sent_s):
        now_s = now_s if waiting else max(now_s, sent_s[arrived])
        while arrived < len(sent_s) and sent_s[arrived] <= now_s:
            heapq.heappush(waiting, (rank(arrived, prompt_tokens[arrived]), arrived))
            arrived += 1
        batch = [heapq.heappop(waiting)[1] for _ in range(min(batch_size, len(waiting)))]
        ended_s[batch] = now_s = now_s + sum(prompt_tokens[number] for number in batch) / 100 / CAPACITY
    return ended_s


def run_stage(stage, warmup_s, scheduler="oldest first", stop=None, stopped_s=math.inf):
    """`stop` is the kind of problem with which it ends at `stopped_s`, where its open requests are cut off."""
    rng, stage_group = np.random.default_rng(0), Planner(SPEC, InputData()).stage_group([stage], warmup_s)
    if stage.rate:
        warmup_s = stage_group.periods[0].end_s
        sent_s = poisson_arrivals_s(rng, round(stage.rate * warmup_s) + stage.requests, stage.rate)
    else:
        warmup_s, sent_s = 0, np.arange(stage.requests, dtype=float)
    sent_s = sent_s[sent_s < stopped_s]
    prompt_tokens = rng.permutation(np.resize(PROMPT_TOKENS, len(sent_s))).tolist()
    request, sent = first_request(stage_group, stage_group.periods[1], 0, WorkerConfig(0, 1, [], False)), []
    for at_s, tokens, ended_s in zip(sent_s, prompt_tokens, serve(sent_s, prompt_tokens, scheduler), strict=True):
        reply, took_s = Reply(False, 1), min(ended_s, stopped_s - 1e-4) - at_s
        reply.start_ns, reply.times, reply.usage = 0, array("q", [round(took_s * 1e9)]), Usage(tokens, 1)
        reply.error = (ErrorKind.CUT_OFF, "cut off") if ended_s > stopped_s else None
        sent.append(SentRequest(request, reply, int(at_s >= warmup_s), at_s, 0, took_s))
    group_run = GroupRun(SPEC, [stage], stage_group, RecordStore(1), stopped_s=stopped_s)
    group_run.record_store.add(0, pack(sent))
    return group_run, analyse(group_run, 1, [Problem.of(stop, "stopped")] if stop else [])


def search(run, **settings):
    return find_capacity(Search(**settings), RunConfig(spec=SPEC, target="t", workers=1), run)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(("load", "fails"), [(0.8, False), (1.2, True)])
def test_a_probe_fails_if_it_overloads_the_server_whatever_the_scheduler(scheduler, load, fails):
    probe = Stage(name="probe", rate=load * CAPACITY, requests=2000)
    assert has_failed(*run_stage(probe, 10, scheduler)) == fails


@pytest.mark.parametrize("scheduler", ["oldest first", "newest first", "static batches"])
@pytest.mark.parametrize(("load", "fails"), [(0.5, False), (8, True)])
def test_a_burst_fails_if_it_overloads_the_server_whichever_requests_wait(scheduler, load, fails):
    burst = Stage(name="ramp", rate=load * CAPACITY, requests=200)
    assert has_failed(*run_stage(burst, 0, scheduler)) == fails


@pytest.mark.parametrize("scheduler", ["newest first", "shortest and newest first"])
def test_a_search_finds_the_capacity_of_a_server_that_starves_requests(scheduler):
    *_, found = search(lambda stage, warmup_s, _: run_stage(stage, warmup_s, scheduler), tolerance=0.15)
    assert (found.limited_by, found.binding) == ("Server", QUEUE)
    assert found.rate == pytest.approx(CAPACITY, rel=min(0.1, found.tolerance))


@pytest.mark.parametrize(("load", "binding"), [(0.8, ProblemKind.ABANDONED), (3, QUEUE)])
def test_an_abandoned_probe_does_not_fail_on_the_requests_that_were_cut_off(load, binding):
    def run(stage, warmup_s, _early_stop):
        if not stage.rate:
            return run_stage(stage, warmup_s)
        stage = stage.model_copy(update={"rate": load * CAPACITY, "requests": 600})
        group_run, result = run_stage(stage, 0, "static batches", ProblemKind.ABANDONED, stopped_s=15)
        assert result.requests.failed == 0 < group_run.record_store.cut_off
        return group_run, result

    found = next(found for found in search(run) if found.binding)
    assert found.binding == binding and "error rate" not in found.message


def test_a_search_that_is_cancelled_or_stopped_by_its_time_limit_reports_the_bounds_that_it_has():
    if_cancelled = search(lambda stage, warmup_s, _: run_stage(stage, warmup_s))
    bounds = next(each for each in if_cancelled if each.rate and each.first_failing)
    stops = iter([None] * bounds.probes + [ProblemKind.TIME_LIMIT])
    *_, found = search(lambda stage, warmup_s, _: run_stage(stage, warmup_s, stop=next(stops)))
    assert (bounds.limited_by, found.limited_by, found.probes) == ("Interrupted", "Budget", bounds.probes + 1)
    assert found.rate == bounds.rate < found.first_failing == bounds.first_failing
    assert f"at least {found.rate:g} requests/s" in bounds.message
    for each in (bounds, found):
        assert f"{found.first_failing:g} requests/s fails on {QUEUE}" in each.message
    assert found.rate / (1 + found.tolerance) < CAPACITY < found.rate * (1 + found.tolerance)


@pytest.mark.parametrize("limit_s", [150, 400])
def test_every_probe_is_planned_to_end_within_the_time_limit(limit_s):
    *_, found = search(lambda stage, warmup_s, _: run_stage(stage, warmup_s), time_limit=f"{limit_s}s")
    assert limit_s / 3 < found.load_seconds <= limit_s


@pytest.mark.parametrize("budget_s", [150, 400])
def test_no_probe_starts_that_the_budget_would_cut_off(budget_s):
    used_s = []

    def run(stage, warmup_s, _early_stop):
        group_run, result = run_stage(stage, warmup_s)
        used_s.append(result.window.drained - group_run.origin)
        return group_run, result

    config = RunConfig(spec=SPEC, target="t", workers=1)
    with pytest.raises(CannotMeasure, match="too little for the search's next probe"):
        list(find_capacity(Search(), config, run, budget_left_s=lambda: budget_s - sum(used_s)))
    assert budget_s / 3 < sum(used_s) <= budget_s
