"""What is read from the events of the Responses and Messages APIs, and what is sent to them."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.protocol.address import generation_url, headers_of
from latbench.protocol.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from latbench.protocol.config import ClientConfig
from support.api_samples import (
    CAPTURES,
    CHAT_FIELDS,
    HISTORY,
    IMAGE,
    QUESTION,
    SCHEMA,
    VLLM,
    body_of,
    next_body,
    replay,
)
from support.dialects import PROMPT_TOKENS, anthropic, read, responses, stage_of, timeline

EXCHANGES = sorted(
    path.with_suffix("") for api in ("responses", "messages") for path in CAPTURES.glob(f"*/{api}_*.request")
)
BOTH = pytest.mark.parametrize("dialect", [responses, anthropic])


@pytest.mark.parametrize("exchange", EXCHANGES, ids=lambda path: f"{path.parent.name}/{path.name}")
@pytest.mark.parametrize("step", [1, 97, 1 << 20])
def test_a_recorded_exchange_gives_the_server_s_own_counts(exchange, step):
    reply, response = replay(exchange, step), Path(f"{exchange}.response").read_text()
    if "error" in exchange.name:
        assert reply.error == (f"HTTP {response[9:12]}", re.search('"message":"(.*?)"', response)[1])
        return

    def last(name):
        return int([0, *re.findall(f'"{name}":(\\d+)', response)][-1])

    prompt = last("input_tokens") + last("cache_read_input_tokens") + last("cache_creation_input_tokens")
    counts = reply.usage.prompt_tokens, reply.usage.cached_tokens, reply.output_tokens
    assert counts == (prompt, last("cached_tokens") + last("cache_read_input_tokens"), last("output_tokens"))
    assert (reply.error, reply.empty_events) == (None, 0)
    assert reply.id.startswith(("resp_", "chatcmpl-"))
    assert reply.content.called_tool == exchange.name.endswith("tool")
    assert reply.content.reasoned == bool(re.search('"type":"(reasoning|thinking)"', response))
    if exchange.name in ("responses_length", "messages_length"):
        assert len(reply.times) == reply.output_tokens


@pytest.mark.parametrize("exchange", [path for path in EXCHANGES if path.parent == VLLM], ids=lambda path: path.name)
def test_a_damaged_reply_raises_nothing_and_neither_does_its_next_turn(exchange):
    rng = random.Random(exchange.name)

    def damage(response):
        head, _, body = response.partition(b"\r\n\r\n")
        body = re.sub(rb"(?m)^[0-9a-f]+\r\n|\r\n", b"", body)
        values = [b"null", b"7", b'"x"', b"[]", b"{}", b"[{}]", b"-1"]
        body = re.sub(
            rb'(?<=":)("[^"\\]*"|\d+|null|\[\])',
            lambda old: rng.choice(values) if rng.random() < 0.03 else old[0],
            body,
        )
        return head[:12] + b"\r\n\r\n" + body

    for _ in range(40):
        reply = replay(exchange, edit=damage)
        assert reply.done
        assert reply.error or next_body(reply)


@BOTH
@pytest.mark.parametrize("summarised", [False, True])
def test_reasoning_that_is_hidden_or_summarised_is_billed_and_is_no_part_of_tpot(dialect, summarised):
    tokens = timeline(rng := random.Random(1), reasoning=400, answer=30, jitter=0.9)
    summary = [replace(token, text="Weighing the options first.") for token in tokens[50:400:100]] * summarised
    options = {"reasoning_event": "reasoning_summary_text"} if dialect is responses else {}
    stage = stage_of([read(dialect([*summary, *tokens[400:]], counts=(430, 400), **options), 430, rng)], 430)
    assert (stage.output_tokens.total, stage.output_tokens.hidden_mean) == (430, 400)
    assert stage.ttfo_ms.p50 == pytest.approx(tokens[400].at_ms)
    assert stage.tpot_ms.p50 == pytest.approx((tokens[-1].at_ms - tokens[400].at_ms) / 29)


@pytest.mark.parametrize(("dialect", "cached"), [(responses, 512), (anthropic, 400)])
def test_the_prompt_s_count_includes_its_cached_tokens(dialect, cached):
    usage = read(dialect(timeline(random.Random(0), answer=3)), 3).usage
    assert (usage.prompt_tokens, usage.cached_tokens) == (PROMPT_TOKENS, cached)


def ended(status, **fields):
    return {"type": f"response.{status}", "response": {"status": status, **fields}}


@pytest.mark.parametrize(
    ("dialect", "last", "kind", "words"),
    [
        (responses, {"type": "error", "code": "server_error", "message": "Sorry"}, "ErrorEvent", "Sorry"),
        (responses, {"type": "error", "error": {"message": "Slow down"}}, "ErrorEvent", "Slow down"),
        (responses, ended("failed", error={"code": "server_error", "message": "Sorry"}), "ErrorEvent", "Sorry"),
        (responses, ended("failed"), "Aborted", "error"),
        (responses, ended("cancelled"), "Aborted", "cancelled"),
        (responses, ended("incomplete", incomplete_details={"reason": "content_filter"}), "ContentFiltered", ""),
        (responses, {"type": "response.output_text.done", "text": "All"}, "Unfinished", ""),
        (anthropic, {"type": "error", "error": {"message": "Overloaded"}}, "ErrorEvent", "Overloaded"),
        (anthropic, {"type": "message_delta", "delta": {"stop_reason": "refusal"}}, "ContentFiltered", ""),
        (anthropic, {"type": "message_stop"}, "Unfinished", ""),
    ],
)
def test_a_stream_that_ends_badly_fails(dialect, last, kind, words):
    events = dialect(timeline(random.Random(0), answer=9))[:6]
    reply = read([*events, (events[-1][0], last)], 100)
    assert reply.error[0] == kind and words in reply.error[1]


@pytest.mark.parametrize("name", ["messages_tool", "messages_whole_tool"])
def test_a_messages_turn_sends_back_signed_thinking_and_answers_the_call(name):
    _, answer, result = next_body(replay(VLLM / name))["messages"]
    thinking, text, call = answer["content"]
    assert (thinking["thinking"], len(thinking["signature"]), text["text"]) == ("hmm", 32, "Calling.")
    assert (call["name"], call["input"]) == ("f", {"a": 1, "b": "two words"})
    assert result["content"] == [{"type": "tool_result", "tool_use_id": call["id"], "content": "More"}]


@pytest.mark.parametrize("name", ["responses_tool", "responses_whole_tool"])
def test_a_responses_turn_sends_back_the_items_or_names_the_stored_response(name):
    reply = replay(VLLM / name)
    items = next_body(reply)["input"]
    assert [item["type"] for item in items[1:]] == ["reasoning", "message", "function_call", "function_call_output"]
    assert items[-1] == {"type": "function_call_output", "call_id": items[-2]["call_id"], "output": "More"}
    stored = next_body(reply, stored=True)
    assert (stored["previous_response_id"], stored["input"]) == (reply.id, items[-1:])


def test_reasoning_that_only_the_server_holds_is_not_sent_back():
    reply = replay(
        VLLM / "responses_whole_tool",
        edit=lambda data: re.sub(rb'"content":\[\{"text":"hmm"', b'"contenx":[{"text":"hmm"', data),
    )
    items = next_body(reply)["input"][1:]
    assert items[0] == {"role": "assistant", "content": "Calling."}
    assert [item["type"] for item in items[1:]] == ["function_call", "function_call_output"]
    assert not any("id" in item for item in items)


@pytest.mark.parametrize(("name", "key"), [("responses_length", "input"), ("messages_length", "messages")])
def test_a_reply_that_ended_in_its_reasoning_leaves_no_empty_message(name, key):
    assert next_body(replay(VLLM / name))[key] == [QUESTION, {"role": "user", "content": "More"}]


def test_a_chat_request_is_rewritten_for_responses():
    parts = [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": IMAGE, "detail": "auto"}]
    assert body_of(RESPONSES, HISTORY, **CHAT_FIELDS) == {
        "max_output_tokens": 7,
        "input": [
            HISTORY[0],
            {"role": "user", "content": parts},
            *({"type": "function_call", "call_id": name, "name": "f", "arguments": '{"cut'} for name in "ab"),
            *({"type": "function_call_output", "call_id": name, "output": "1"} for name in "ab"),
        ],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}],
        "tool_choice": {"type": "function", "name": "f"},
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    }


def test_a_chat_request_is_rewritten_for_messages():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert body_of(MESSAGES, HISTORY, system="Be kind.", **CHAT_FIELDS) == {
        "max_tokens": 7,
        "system": "Be kind.\n\nBe brief.",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}, image]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in "ab"],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": each, "content": "1"} for each in "ab"],
            },
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    }


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}, {"type": "function", "name": "f"}], "tool_choice": "auto"}),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ],
)
def test_an_api_s_own_tools_and_formats_are_sent_unchanged_and_may_end_early(api, fields):
    body = body_of(api, [QUESTION], **fields)
    assert body.items() >= fields.items() and body.keys().isdisjoint({"ignore_eos", "min_tokens"})


def test_messages_forces_the_length_with_min_tokens_unless_replies_may_end():
    assert body_of(MESSAGES, [QUESTION])["min_tokens"] == 7
    for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES):
        assert body_of(api, [QUESTION], ignore_eos=False).keys().isdisjoint({"min_tokens", "ignore_eos"})


def test_messages_has_its_own_path_and_headers(monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    config = ClientConfig([], "Messages", {"Anthropic-Version": "2030-01-01"}, key_variable="KEY")
    assert {generation_url(config, url) for url in ("http://h", "http://h/v1/messages")} == {"http://h/v1/messages"}
    wanted = {"x-api-key": "secret", "authorization": "Bearer secret", "anthropic-version": "2030-01-01"}
    assert headers_of(config).items() >= wanted.items()


STORED = {"turns": 2, "previousResponseId": True}
SOME_SHORT = {"distribution": "Uniform", "min": 500, "max": 3000}


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        ({"api": "Responses", "extraBody": {"max_output_tokens": 5}}, "set outputTokens"),
        ({"api": "Responses", "extraBody": {"background": True}}, "cannot be timed"),
        ({"api": "Responses", "extraBody": {"store": False}, "conversation": STORED}, "remove store"),
        ({"api": "Messages", "conversation": STORED}, "only with api: Responses"),
        (
            {"api": "Messages", "extraBody": {"thinking": {"budget_tokens": 1024}}, "outputTokens": SOME_SHORT},
            "higher min",
        ),
    ],
)
def test_fields_that_do_not_suit_the_api_are_refused_before_any_load(workload, words):
    spec = {"targets": [{"name": "t", "url": "http://h"}], "load": {"stages": [{"rate": 1}]}, "workload": workload}
    with pytest.raises(BadInput, match=words):
        Planner(parse_spec(spec), InputData()).templates(None)
