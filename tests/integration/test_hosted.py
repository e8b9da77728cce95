"""Hosted APIs, gateways and proxies."""

import os
import socket
from itertools import count

import pytest

from support.referee import referee
from support.runs import run, run_undisturbed
from support.scripted import event, events_for, scripted

SHORT = {"promptTokens": 50, "outputTokens": 10}
DIRECT = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}


def test_a_strict_api_gets_only_the_fields_that_it_takes(tmp_path):
    def strict(handler, body):
        if unknown := body.keys() - {"model", "messages", "stream", "stream_options", "max_completion_tokens", "seed"}:
            return handler.answer(400, {"error": {"message": f"unknown: {unknown}"}})
        return handler.stream(events_for(body))

    target = {"extraBody": {"seed": 1}, "headers": [{"name": "X-Team", "value": "a"}]}
    with scripted(strict) as server:
        found = run(tmp_path, f"{server.url}/team/v1?api-version=2", workload=SHORT, target=target)
    path, headers, body = server.seen[-1]
    assert (path, headers["x-team"], body["seed"]) == ("/team/v1/chat/completions?api-version=2", "a", 1)
    assert (found.stage["requests"]["succeeded"], found.stage["promptTokens"]["mean"]) == (6, 50)
    assert found.target["setup"]["requestFields"] == ["max_completion_tokens", "stream_options"]


def test_a_reply_may_end_by_closing_and_lack_usage_over_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with scripted(lambda handler, body: handler.stream(events_for(body, False), chunked=False), "::1") as server:
        found = run(tmp_path, server.url, workload=SHORT)
    assert (found.stage["requests"]["succeeded"], found.stage["outputTokens"]["total"]) == (6, 60)
    assert found.stage["client"]["connectMs"]["count"] == 6
    assert "NoUsage" in found.problems and "promptTokens" not in found.stage


def test_a_server_that_hangs_up_unannounced_after_each_reply_loses_no_request(tmp_path):
    def like_llama_cpp(handler, body):
        handler.stream(events_for(body))
        handler.close_connection = True

    with scripted(like_llama_cpp) as server:
        found = run(tmp_path, server.url, workload=SHORT)
    assert found.stage["requests"]["succeeded"] == found.stage["client"]["connectMs"]["count"] == 6


def test_rate_limits_are_failures_that_end_the_stage_and_the_key_stays_hidden(tmp_path):
    numbers = count()

    def limited(handler, body):
        if next(numbers) < 5:
            return handler.stream(events_for(body))
        return handler.answer(429, {"error": {"message": f"\x1b[2J{handler.headers['authorization']} " + "x" * 10**6}})

    with scripted(limited) as server:
        options = {"env": {**os.environ, "KEY": "canary-0123"}, "target": {"apiKey": {"env": "KEY"}}}
        found = run(tmp_path, server.url, stages=[{"rate": 40, "duration": "1h"}], workload=SHORT, **options)
    assert "ErrorsRanAway" in found.problems and found.code != 0
    [error] = found.stage["errors"]
    assert error["kind"] == "HTTP 429" and "Bearer [hidden]" in error["example"]
    assert next(numbers) == found.stage["requests"]["sent"] + found.target["totals"]["preflight"]["requests"]
    assert "\x1b" not in found.output
    assert not any("canary" in text for text in (found.output, *(file.read_text() for file in found.folder.iterdir())))


def test_a_redirect_is_not_followed_with_the_key(tmp_path):
    with (
        scripted() as elsewhere,
        scripted(lambda handler, _: handler.answer(307, {}, location=elsewhere.url)) as server,
    ):
        found = run(tmp_path, server.url, env={**os.environ, "KEY": "canary"}, target={"apiKey": {"env": "KEY"}})
    assert (found.code, "HTTP 307" in found.output, elsewhere.seen) == (3, True, [])


def test_plain_requests_go_through_the_environment_s_proxy(tmp_path):
    with scripted() as proxy, scripted() as server:
        env = {**DIRECT, "http_proxy": proxy.url.replace("://", "://me:pw@")}
        found = run(tmp_path, server.url, workload=SHORT, env=env)
    path, headers, _ = [seen for seen in proxy.seen if seen[2]][-1]
    assert (path, headers["proxy-authorization"]) == (f"{server.url}/v1/chat/completions", "Basic bWU6cHc=")
    assert (found.stage["requests"]["succeeded"], server.seen) == (6, [])


def test_https_is_tunnelled_through_the_proxy(tmp_path):
    with scripted() as proxy, referee(ttft_ms=20, itl_ms=5, tls=True) as server:
        target, env = {"ca": {"path": str(server.ca_file)}}, {**DIRECT, "https_proxy": proxy.url}
        found = run(tmp_path, server.url, workload=SHORT, target=target, env=env)
    assert found.stage["requests"]["succeeded"] == 6
    assert len(proxy.seen) >= 4 and {path for path, _, _ in proxy.seen} == {server.url.removeprefix("https://")}


def test_a_buffering_proxy_is_flagged_and_is_no_fault_of_the_client(tmp_path):
    with scripted(lambda handler, body: handler.stream([b"".join(events_for(body))], gap_s=0.3)) as server:
        found = run_undisturbed(tmp_path, server.url, workload=SHORT, load={"timingTolerance": None})
    assert "StreamBuffered" in found.problems and "tpotMs" not in found.stage and found.stage["valid"]


def test_thinking_as_plain_text_and_a_reply_that_is_all_thinking_are_pointed_out(tmp_path):
    with scripted(lambda handler, body: handler.stream([event("<think>"), *events_for(body)[1:]])) as server:
        found = run(tmp_path, server.url, workload=SHORT)
    assert {"ThinkingAsText", "NoAnswer"} <= found.problems.keys()
    assert "ttftMs" in found.stage and "ttfoMs" not in found.stage


def test_a_stream_that_is_cut_fails_and_is_not_retried(tmp_path):
    def cut(handler, body):
        handler.stream(events_for(body)[: 3 if body["max_tokens"] > 1 else None], chunked=False)

    with scripted(cut) as server:
        found = run(tmp_path, server.url, workload=SHORT)
    assert [(error["kind"], error["count"]) for error in found.stage["errors"]] == [("Disconnected", 6)]
    assert sum(bool(body and body["max_tokens"] > 1) for _, _, body in server.seen) == 6
