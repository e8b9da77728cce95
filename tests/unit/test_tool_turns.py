"""The turn that follows a reply with tool calls."""

import json

import pytest

from latbench.plan.commands import Calibration, RequestTemplate
from latbench.plan.requests import Request
from latbench.plan.turns import TurnMaker
from latbench.protocol.apis import CHAT, RESPONSES
from latbench.protocol.reply import Reply

CUT_SHORT = '{"query": "ab'
CALL_ITEM = {"type": "function_call", "call_id": "c", "name": "search", "arguments": CUT_SHORT}


def request_with(body, **fields):
    calibration = Calibration({"ignore_eos": True})
    template = RequestTemplate("a", {"model": "m", "stream": True, **body}, calibration, [800], [100], **fields)
    return Request(template, [{"role": "user", "content": "hi"}], 100, turns=2, prompt_tokens=800)


def turn_after(api, events, **fields):
    reply = Reply(True, 100, keep_parts=True, api=api)
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    reply.feed(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body), 1)
    assert reply.done and not reply.error
    maker = TurnMaker(None, 0)
    [(_, first)] = maker.start(request_with({"tools": []}, turn_counts=[2], think_ms=[0], turn_tokens=[3000], **fields))
    [(_, second)] = maker.follow(first, first.session, reply, 1)
    return second


def calling(count, arguments):
    function = {"name": "search", "arguments": arguments}
    calls = [{"index": index, "id": f"c{index}", "function": function} for index in range(count)]
    usage = {"prompt_tokens": 24_000, "completion_tokens": 80}
    return [{"choices": [{"delta": {"tool_calls": calls}, "finish_reason": "length"}], "usage": usage}]


def test_arguments_that_were_cut_short_go_back_as_an_empty_object():
    _, answer, _ = json.loads(turn_after(CHAT, calling(1, CUT_SHORT)).body(CHAT))["messages"]
    assert answer["tool_calls"][0]["function"]["arguments"] == "{}"
    events = [
        {"type": "response.output_item.added", "item": CALL_ITEM},
        {"type": "response.incomplete", "response": {"output": [CALL_ITEM]}},
    ]
    assert CALL_ITEM | {"arguments": "{}"} in json.loads(turn_after(RESPONSES, events).body(RESPONSES))["input"]


@pytest.mark.parametrize(("calls", "is_compacted"), [(1, False), (4, True)])
def test_the_result_of_each_parallel_call_counts_towards_compaction(calls, is_compacted):
    turn = turn_after(CHAT, calling(calls, "{}"), compact_at_tokens=28_000, compact_to_tokens=10_000)
    assert (turn.context_tokens == 10_000) == is_compacted


def test_tools_that_are_removed_by_a_null_leave_the_length_enforced():
    assert request_with({"tools": None}).fields == {"model": "m", "stream": True, "ignore_eos": True}
