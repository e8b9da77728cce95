"""The Responses and Messages APIs through `latbench run`, against the simulator and a strict hosted API."""

import json
import os
from itertools import accumulate

import pytest

from support.dialects import Token, anthropic
from support.runs import run
from support.scripted import scripted
from support.simulator import scrape, simulator

TOOLS = {"tools": [{"type": "function", "function": {"name": "look_up"}}], "tool_choice": "required"}
KEY = {"target": {"apiKey": {"env": "KEY"}}, "env": {**os.environ, "KEY": "right"}}


@pytest.fixture(scope="module")
def url():
    with simulator("--slowdown", 0.3, "--reasoning-tokens", 4, "--api-key", "right") as url:
        yield url


@pytest.mark.parametrize(
    ("api", "stream"), [("Responses", True), ("Responses", False), ("Messages", True), ("Messages", False)]
)
def test_conversations_with_reasoning_and_tools_equal_the_server_s_counters(tmp_path, url, api, stream):
    talk = {"turns": 3, "turnTokens": 100}
    mix = [{"name": "talk", "conversation": talk}, {"name": "agent", "conversation": talk, "extraBody": TOOLS}]
    if api == "Responses":
        mix.append({"name": "stored", "conversation": talk | {"previousResponseId": True}})
    workload = {"api": api, "stream": stream, "promptTokens": 600, "outputTokens": 20, "mix": mix}
    before = scrape(url)
    found = run(tmp_path, url, stages=[{"concurrency": 4, "requests": 12}], workload=workload, **KEY)
    counted = {name: value - before.get(name, 0) for name, value in scrape(url).items()}

    totals, stage = found.target["totals"].values(), found.stage
    ours = [sum(part[name] for part in totals) for name in ("requests", "promptTokens", "outputTokens")]
    assert ours == [counted[f"{name}_total"] for name in ("request_success", "prompt_tokens", "generation_tokens")]
    assert stage["requests"] == {"planned": 36, "sent": 36, "succeeded": 36, "failed": 0}
    assert stage["cacheHitRate"] * stage["promptTokens"]["total"] == pytest.approx(
        counted["prefix_cache_hits_total"], rel=0.01
    )
    for request_class in mix:
        rows = [row for row in found.records if row["class"] == request_class["name"]]
        lengths = sorted({int(row["prompt_tokens"]) for row in rows})
        assert lengths == pytest.approx([600, 722, 844], abs=4)
    assert all(row["id"].startswith(("resp_", "msg_")) for row in found.records)
    assert not stream or stage["ttfoMs"]["p50"] > stage["ttftMs"]["p50"]


def strict_messages(handler, body):
    """Anthropic's own rules: its two headers, and no field that it does not know."""

    def refuse(status, kind, message):
        handler.answer(status, {"type": "error", "error": {"type": kind, "message": message}})

    if handler.headers["x-api-key"] != "right" or not handler.headers["anthropic-version"]:
        return refuse(401, "authentication_error", "invalid x-api-key")
    if unknown := body.keys() - {"model", "messages", "max_tokens", "stream", "system"}:
        return refuse(400, "invalid_request_error", f"{unknown.pop()}: Extra inputs are not permitted")
    events = anthropic([Token(0, " x")] * body["max_tokens"], len(body["messages"][0]["content"].split()))
    return handler.stream([f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for _, event in events], 0)


def test_a_strict_messages_api_gets_its_headers_and_only_its_own_fields(tmp_path):
    with scripted(strict_messages) as server:
        found = run(tmp_path, server.url, workload={"api": "Messages", "outputTokens": 4}, **KEY)
    assert (found.stage["requests"]["succeeded"], found.stage["promptTokens"]["mean"]) == (6, 800)
    assert found.target["setup"]["requestFields"] == ["max_tokens"]


def caching_messages(written):
    """Anthropic's cache: a prompt is written up to each breakpoint, and read up to a block before the last one."""

    def script(handler, body):
        contents = [message["content"] for message in body["messages"]]
        blocks = [block for each in contents for block in ([{"text": each}] if isinstance(each, str) else each)]
        starts = list(accumulate(tuple(block["text"].split()) for block in blocks))
        marked = [index for index, block in enumerate(blocks) if "cache_control" in block]
        read = max((len(start) for start in starts[: max(marked, default=-1) + 1] if start in written), default=0)
        written.update(starts[index] for index in marked)
        usage = {"input_tokens": len(starts[-1]) - read, "cache_read_input_tokens": read, "output_tokens": 1}
        content = [{"type": "text", "text": "x"}]
        handler.answer(200, {"type": "message", "content": content, "stop_reason": "max_tokens", "usage": usage})

    return script


def test_anthropic_is_asked_to_cache_what_is_reused_and_nothing_else_and_that_lowers_the_cost(tmp_path):
    shared = {"sharedPrefix": {"tokens": 600}}
    shapes = [{}, shared | {"extraBody": {"cache_control": None}}, shared, shared | {"conversation": {"turns": 3}}]
    stages = [{"concurrency": 1, "requests": 4, "workload": shape} for shape in shapes]
    workload, written = {"api": "Messages", "stream": False, "outputTokens": 1}, set()
    target = {"price": {"perMillionInputTokens": 10, "perMillionCachedInputTokens": 1}}
    with scripted(caching_messages(written)) as server:
        found = run(tmp_path, server.url, stages=stages, workload=workload, target=target)
    plain, turned_off, prefixed, talk = found.target["stages"]
    assert (plain["cacheHitRate"], turned_off["cacheHitRate"], prefixed["cacheHitRate"]) == (0, 0, 0.5625)
    assert [turn["cacheHitRate"] for turn in talk["turns"][1:]] == pytest.approx([800 / 851, 851 / 902], abs=1e-3)
    assert len(written) <= 2 + 4 * 3
    assert prefixed["cost"]["perThousandRequests"] == pytest.approx((350 * 10 + 450 * 1) / 1000)
    totals = found.target["totals"].values()
    prompt, cached = (sum(part.get(name, 0) for part in totals) for name in ("promptTokens", "cachedTokens"))
    assert cached > 0 and found.target["spend"]["cost"] == pytest.approx((10 * prompt - 9 * cached) / 1e6, rel=1e-3)


def forgetful_responses(is_silent):
    """Stores nothing, as vLLM by default. It says so, or it answers as if the turn were the first."""

    def script(handler, body):
        if "previous_response_id" in body and not is_silent:
            return handler.answer(404, {"error": {"message": "Response with id 'resp_1' not found."}})
        counts = {"input_tokens": len(body["input"][0]["content"].split()), "output_tokens": 1}
        output = [{"type": "message", "content": [{"type": "output_text", "text": "x"}]}]
        return handler.answer(200, {"id": "resp_1", "status": "completed", "output": output, "usage": counts})

    return script


@pytest.mark.parametrize(("is_silent", "words"), [(False, "did not find"), (True, "ignores previous_response_id")])
def test_a_server_that_stores_no_response_is_refused_before_any_load(tmp_path, is_silent, words):
    talk = {"turns": 2, "previousResponseId": True, "sessionHeader": "x-session"}
    with scripted(forgetful_responses(is_silent)) as server:
        found = run(tmp_path, server.url, workload={"api": "Responses", "stream": False, "conversation": talk})
    assert words in found.target["error"]["message"] and not found.target.get("stages")
    first, second = (headers["x-session"] for _, headers, _ in server.seen[-2:])
    assert first == second is not None
