"""How much timing error is accepted, which stages are measured again, and what looks like an outage."""

import re
from array import array
from itertools import islice

import pytest

from latbench.analysis.attempts import is_worth_repeating
from latbench.analysis.group_run import GroupRun
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import SentRequest, WorkerHealth, pack
from latbench.analysis.stage import analyse
from latbench.capacity.outage import outage_errors, silence_s
from latbench.capacity.probing import find_capacity
from latbench.driver import RunConfig
from latbench.manifest.reader import parse_spec
from latbench.plan.commands import WorkerConfig
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.plan.requests import first_request
from latbench.protocol.events import Usage
from latbench.protocol.reply import Reply
from latbench.result.stage import Problem
from latbench.spec.load import Stage
from support.figures import stage_at


def spec_of(load=(), **workload):
    targets = [{"name": "t", "url": "http://h"}]
    return parse_spec({"targets": targets, "load": dict(load), "workload": {"outputTokens": 2, **workload}})


def course_of(spec, requests, stage=None, health=None):
    """Each request is a dict with `at_s`, and any of `took_s`, `gap_s`, `error`, `lag_s` and `uncertainty_s`."""
    stage = stage or Stage(name="s", rate=10, requests=len(requests))
    stage_group, record_store = Planner(spec, InputData()).stage_group([stage], 0), RecordStore(1)
    call, sent_requests = first_request(stage_group, stage_group.periods[1], 0, WorkerConfig(0, 1, [], False)), []
    for request in requests:
        reply, took_s = Reply(True, 2), request.get("took_s", 0.1)
        reply.start_ns, reply.usage = 10**18, Usage(800, 2)
        reply.times = array("q", [10**18 + round(at_s * 1e9) for at_s in (took_s - request.get("gap_s", 0.01), took_s)])
        reply.answer_ns, reply.first_uncertainty_ns = reply.times[0], round(request.get("doubt_s", 0) * 1e9)
        if "error" in request:
            reply.error, reply.times = (request["error"], "example"), array("q")
        sent_requests.append(SentRequest(call, reply, 1, request["at_s"], request.get("lag_s", 0), took_s))
    batch = pack(sent_requests)
    batch.health = {1: WorkerHealth(seconds=10, **(health or {}))}
    record_store.add(0, batch)
    return GroupRun(spec, [stage], stage_group, record_store)


@pytest.mark.parametrize(
    ("fault", "health"),
    [({"doubt_s": 0.02}, {}), ({"lag_s": 0.3}, {}), ({}, {"longest_stall_s": 0.7}), ({}, {"clock_step_s": 0.01})],
)
def test_the_tolerance_that_an_invalid_stage_names_makes_it_valid(fault, health):
    requests = [{"at_s": number / 10, **fault} for number in range(100)]
    strict = analyse(course_of(spec_of(), requests, health=health), 1, [])
    assert not strict.valid
    [offered] = re.findall(r"load.timingTolerance.absolute to (\d+ms)", strict.problems[0].message)
    tolerant = spec_of({"timingTolerance": {"absolute": offered}})
    assert analyse(course_of(tolerant, requests, health=health), 1, []).valid


@pytest.mark.parametrize(("relative", "valid"), [(0.01, False), (0.05, True)])
def test_a_relative_tolerance_scales_with_the_figure(relative, valid):
    requests = [{"at_s": number / 10, "took_s": 1, "gap_s": 0.5, "doubt_s": 0.02} for number in range(100)]
    spec = spec_of({"timingTolerance": {"relative": relative}})
    assert analyse(course_of(spec, requests), 1, []).valid == valid


@pytest.mark.parametrize(
    ("problems", "spec", "repeated"),
    [
        ({}, spec_of(), False),
        ({"LateReads": "Invalid"}, spec_of(), True),
        ({"NoRequests": "Invalid"}, spec_of(), False),
        ({"LateReads": "Invalid", "WorkerLost": "Invalid"}, spec_of(), False),
        ({"LateReads": "Invalid", "Overloaded": "Failed"}, spec_of(), False),
        ({"LateReads": "Invalid", "Overloaded": "Failed"}, spec_of({"search": {}}), True),
        ({"LateReads": "Invalid"}, spec_of(dataset={"path": "p.jsonl", "verbatim": True}), False),
    ],
)
def test_a_stage_is_repeated_only_where_that_can_help_and_does_no_harm(problems, spec, repeated):
    stage = stage_at(problems=[Problem(kind=kind, effect=effect, message="") for kind, effect in problems.items()])
    assert is_worth_repeating(stage, spec) == repeated


@pytest.mark.parametrize(
    ("request_at", "errors", "silent_s"),
    [
        (lambda at_s: {"took_s": 0.1 + at_s}, [], None),
        (lambda at_s: {"error": "HTTP 429"} if round(at_s * 10) % 2 else {}, [], None),
        (lambda at_s: {"error": "HTTP 503"} if round(at_s * 10) % 2 else {}, ["HTTP 503"], None),
        (lambda at_s: {"error": "ConnectFailed", "took_s": 0} if 3 <= at_s < 7 else {}, ["ConnectFailed"], 4),
        (lambda at_s: {"took_s": 7 - at_s} if 3 <= at_s < 7 else {}, [], 4),
    ],
    ids=["growing queue", "rate limit", "shedding", "down", "hang"],
)
def test_an_outage_is_silent_and_an_overload_is_not(request_at, errors, silent_s):
    group_run = course_of(spec_of(), [{"at_s": number / 10, **request_at(number / 10)} for number in range(100)])
    assert list(outage_errors(group_run)) == errors
    assert silence_s(group_run, idle_wait_s=0.1) == (silent_s and pytest.approx(silent_s, abs=0.25))


def test_the_pauses_of_a_low_rate_are_no_silence():
    assert silence_s(course_of(spec_of(), [{"at_s": 30 * number} for number in range(5)]), idle_wait_s=0.1) is None


def test_the_administrator_s_cap_on_a_search_s_rate_counts_every_turn():
    spec, rates = spec_of({"search": {"tolerance": 0.5}}, conversation={"turns": 20}), []

    def run(stage, _warmup_s, _early_stop):
        rates.append(stage.rate or 0)
        group_run = course_of(spec, [{"at_s": number} for number in range(stage.requests)], stage)
        return group_run, analyse(group_run, 1, [])

    run_config = RunConfig(spec=spec, target="t", workers=1, max_rate=10)
    *_, found = islice(find_capacity(spec.load.search, run_config, run), 10)
    assert (max(rates), found.rate, found.limited_by) == (0.5, 0.5, "Cap")
