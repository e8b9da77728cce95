"""What a worker sends next: after a refusal, around a replay, and over several addresses."""

from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from latbench.manifest.reader import parse_spec
from latbench.plan.commands import TraceColumns, WorkerConfig
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.plan.scheduler import MAX_PAUSE_S, MIN_PAUSE_S, Backoff, Scheduler, shuffled_rounds
from latbench.plan.sizing import longest_s, workers_for
from latbench.protocol.reply import Reply


def spec_of(load=(), **spec):
    return parse_spec({"targets": [{"name": "t", "url": "http://h"}], "load": dict(load), **spec})


def failed(kind, status=0, retry_after_s=None):
    return SimpleNamespace(error=(kind, "example"), status=status, retry_after_s=retry_after_s)


@pytest.mark.parametrize(
    ("reply", "pause_s"),
    [
        (failed("HTTP 429", 429, retry_after_s=7), 7),
        (failed("HTTP 429", 429, retry_after_s=0), MIN_PAUSE_S),
        (failed("HTTP 503", 503, retry_after_s=86_400), 120),
        (failed("ConnectFailed"), MIN_PAUSE_S),
        (failed("HTTP 400", 400), 0),
        (failed("Timeout"), 0),
        (Reply(True, 1), 0),
    ],
)
def test_a_user_pauses_after_a_refusal_for_as_long_as_it_is_told_to(reply, pause_s):
    assert Backoff(users=4, max_retry_after_s=120).pause_s(reply) == pause_s


def test_the_pause_doubles_up_to_a_limit_and_a_success_resets_it():
    backoff = Backoff(users=2, max_retry_after_s=120)
    pauses_s = [backoff.pause_s(failed("ConnectFailed")) for _ in range(5000)]
    assert (pauses_s[:5], pauses_s[-1]) == ([0.05, 0.05, 0.1, 0.1, 0.2], MAX_PAUSE_S)
    backoff.pause_s(Reply(True, 1))
    assert backoff.pause_s(failed("ConnectFailed")) == MIN_PAUSE_S


def test_a_replay_is_sent_once_between_repeats_of_it_with_other_text():
    lengths = np.array([100, 200, 300], "i4").tobytes()
    input_data = InputData(trace_columns=TraceColumns(np.array([0, 1, 2.0]).tobytes(), lengths, lengths), seconds=3)
    planner = Planner(spec_of({"replay": {"trace": {"path": "t.csv"}}}), input_data)
    scheduler = Scheduler(planner.stage_group(planner.stages(), 10), WorkerConfig(0, 1, [], False))
    scheduler.retime([4.5, 7.5])
    sent = [scheduler.pop() for _ in range(10)]
    assert [due.at_s for due in sent] == [0, 1, 2, 3, 4, 4.5, 5.5, 6.5, 7.5, 8.5]
    assert [due.period for due in sent] == [0] * 5 + [1] * 3 + [2] * 2
    assert [due.request.output_tokens for due in sent[5:8]] == [100, 200, 300]
    assert len({due.request.messages[0]["content"][:40] for due in sent}) == 10


def test_each_address_gets_one_request_a_round_in_no_fixed_order():
    rounds = np.reshape(list(islice(shuffled_rounds([0, 1]), 200)), (100, 2))
    assert (rounds.sum(axis=1) == 1).all() and set(rounds[:, 0]) == {0, 1}


@pytest.mark.parametrize(
    ("load", "tokens", "timeout_s"), [({}, 100, 120), ({}, 3000, 810), ({"timeout": "8s"}, 3000, 8)]
)
def test_the_default_timeout_fits_the_longest_reply(load, tokens, timeout_s):
    planner = Planner(spec_of(load, workload={"outputTokens": tokens}), InputData())
    assert planner.stage_group(planner.stages()[:1], 10).timeout_s == timeout_s


def test_a_search_gets_the_workers_that_its_highest_load_needs():
    assert workers_for(spec_of({"search": {"max": 2000}})) == workers_for(spec_of({"stages": [{"rate": 2000}]})) > 1


@pytest.mark.parametrize(
    ("target", "workers"),
    [
        ({"url": "http://h"}, 1),
        ({"vllm": {"model": "m", "gpus": 2, "replicas": 3}}, 3),
        ({"vllm": {"model": "m", "gpus": 8, "replicas": 32}}, 8),
    ],
)
def test_a_search_without_a_cap_gets_the_workers_that_the_server_s_gpus_can_keep_busy(target, workers):
    assert workers_for(spec_of({"search": {}}, targets=[{"name": "t", **target}])) == workers


def test_the_deadline_allows_for_every_attempt():
    stages = [{"rate": 1, "duration": "10h"}]
    assert longest_s(spec_of({"stages": stages, "maxAttempts": 1})) < 13 * 3600
    assert longest_s(spec_of({"stages": stages})) > 30 * 3600
