"""The referee judges latbench, so an ordinary HTTP client checks the referee."""

import json
import time

import pytest
import requests

from support.referee import referee


def post(server, path="chat/completions", **body):
    reply = requests.post(f"{server.url}/v1/{path}", json=body, verify=server.ca_file and str(server.ca_file))
    reply.raise_for_status()
    return reply


def stream(server, **body):
    *events, done = post(server, stream=True, **body).text.strip().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


@pytest.mark.parametrize("tls", [False, True])
def test_the_truth_lies_between_the_schedule_and_what_a_client_sees(tls):
    with referee(ttft_ms=20, itl_ms=2, tls=tls) as server:
        before_ns = time.time_ns()
        events = stream(server, prompt="word " * 50_000, max_tokens=6, stream_options={"include_usage": True})
        after_ns = time.time_ns()
    truth = server.truth_of(events[0]["id"])
    assert before_ns < truth.arrived_ns < truth.first_token_ns < truth.last_token_ns < after_ns
    assert truth.ttft_ms >= 20
    assert truth.e2e_ms >= 30
    assert events[-1]["usage"]["completion_tokens"] == truth.output_tokens == 6
    assert events[-1]["usage"]["prompt_tokens"] == truth.prompt_tokens == pytest.approx(50_000, abs=10)


def test_tokens_after_the_first_come_in_groups():
    with referee(ttft_ms=1, itl_ms=1, tokens_per_event=4) as server:
        choices = [event["choices"][0] for event in stream(server, path="completions", max_tokens=12)]
    assert [len(choice["text"].split()) for choice in choices] == [1, 4, 4, 3]
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "length"]


def test_a_reply_that_is_not_streamed_comes_whole_when_its_last_token_is_due():
    with referee(ttft_ms=5, itl_ms=0.01) as server:
        reply = post(server, max_tokens=4000).json()
    truth = server.truth_of(reply["id"])
    assert len(reply["choices"][0]["message"]["content"].split()) == reply["usage"]["completion_tokens"] == 4000
    assert truth.ttft_ms == truth.e2e_ms >= 44.99


def test_jitter_makes_some_replies_early_and_some_late():
    with referee(ttft_ms=20, jitter=1, seed=1) as server:
        for _ in range(20):
            stream(server, max_tokens=1)
    delays_ms = [row.ttft_ms for row in server.truth.values()]
    assert min(delays_ms) < 20 < 30 < max(delays_ms)


def test_in_lockstep_a_token_waits_for_the_next_tick():
    tick_ns = 20_000_000
    with referee(ttft_ms=0, itl_ms=20, lockstep=True) as server:
        for _ in range(3):
            stream(server, max_tokens=1)
    assert [row.first_token_ns // tick_ns > row.arrived_ns // tick_ns for row in server.truth.values()] == [True] * 3


def test_several_processes_share_one_port_and_one_truth():
    with referee(ttft_ms=0, cores=[None, None]) as server:
        ids = [stream(server, max_tokens=1)[0]["id"] for _ in range(40)]  # each on a connection of its own
    assert [server.truth_of(reply_id) for reply_id in ids] == list(server.truth.values())
    assert {number >> 32 for number in server.truth} == {0, 1}
