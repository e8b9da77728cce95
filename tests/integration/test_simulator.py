import json
import os
import subprocess
import time

import pytest
import requests
import trustme

from support.simulator import COMMAND, scrape, simulator

HELLO = [{"role": "user", "content": "hello there"}]


@pytest.fixture(scope="module")
def url():
    with simulator("--slowdown", 0.05, "--max-model-len", 20_000) as url:
        yield url


def chat(url, **body):
    return requests.post(f"{url}/v1/chat/completions", json={"messages": HELLO, **body})


def events(response):
    *data, done = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert done == "[DONE]"
    return [json.loads(each) for each in data]


def test_a_chat_stream_has_a_role_then_tokens_then_usage_and_moves_the_counters(url):
    before = scrape(url)
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = events(chat(url, stream=True, max_completion_tokens=3, stream_options=options))
    assert stream[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [event["usage"]["completion_tokens"] for event in stream] == [0, 1, 2, 3, 3]
    assert [event["choices"][0]["finish_reason"] for event in stream[:-1]] == [None, None, None, "length"]
    moved = {name: value - before[name] for name, value in scrape(url).items()}
    assert moved["prompt_tokens_total"] == stream[-1]["usage"]["prompt_tokens"] == 7
    assert (moved["generation_tokens_total"], moved["request_success_total"]) == (3, 1)
    assert (moved["time_to_first_token_seconds_count"], moved["inter_token_latency_seconds_count"]) == (1, 2)
    assert requests.post(f"{url}/tokenize", json={"messages": HELLO}).json()["count"] == 7


def test_a_completion_says_the_same_16_tokens_streamed_or_not(url):
    whole = requests.post(f"{url}/v1/completions", json={"prompt": "a b"}).json()
    stream = events(requests.post(f"{url}/v1/completions", json={"prompt": [1, 2], "stream": True}))
    assert whole["choices"][0]["text"] == "".join(event["choices"][0]["text"] for event in stream)
    assert whole["usage"]["completion_tokens"] == len(stream) == 16


def test_a_conversation_finds_its_earlier_reply_in_the_prefix_cache(url):
    messages = [{"role": "user", "content": "word " * 27}]
    messages += [chat(url, messages=messages, max_tokens=40).json()["choices"][0]["message"], *HELLO]
    cached = [
        chat(url, messages=messages, max_tokens=1, cache_salt=salt).json()["usage"]["prompt_tokens_details"]
        for salt in (None, "cold")
    ]
    assert cached == [{"cached_tokens": 64}, {"cached_tokens": 0}]


def test_a_required_tool_is_called_with_json_arguments(url):
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    _, *stream = events(chat(url, tools=tools, tool_choice="required", max_tokens=3, stream=True))
    calls = [event["choices"][0]["delta"]["tool_calls"][0]["function"] for event in stream]
    assert (calls[0]["name"], stream[-1]["choices"][0]["finish_reason"]) == ("look_up", "tool_calls")
    assert json.loads("".join(call["arguments"] for call in calls)) == {"text": "the quick brown"}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "nope"}, 404, "`nope` does not exist"),
        ({"messages": [{"role": "user", "content": "a " * 20_000}]}, 400, "maximum context length is 20000"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"messages": []}, 400, "empty"),
        ({"stream_options": {"include_usage": True}}, 400, "stream=True"),
    ],
)
def test_a_bad_request_gets_vllms_error_body(url, body, status, words):
    response = chat(url, **body)
    assert response.status_code == response.json()["error"]["code"] == status
    assert words in response.json()["error"]["message"]


def test_a_disconnect_aborts_the_request(url):
    before = scrape(url)
    body = {"prompt": "a", "max_tokens": 19_000, "stream": True}
    with requests.post(f"{url}/v1/completions", json=body, stream=True) as response:
        next(response.iter_lines())
    while (after := scrape(url))["num_requests_running"]:
        time.sleep(0.01)
    assert (after["request_success_total"], after["kv_cache_usage_perc"]) == (before["request_success_total"], 0)


def test_flags_turn_on_reasoning_speculation_failures_and_old_metric_names():
    flags = "--reasoning-tokens 5 --draft-tokens 3 --error-rate 0.5 --old-metric-names"
    with simulator(*flags.split(), env={**os.environ, "POD_NAME": "gpu-0", "POD_NAMESPACE": "ml"}) as url:
        _, *stream = events(chat(url, stream=True, max_tokens=9))
        assert [chat(url, max_tokens=1).status_code for _ in range(3)] == [500, 200, 500]
        metrics, gpu = scrape(url), requests.get(f"{url}/dcgm/metrics").text
    said = [{key: len(text.split()) for key, text in event["choices"][0]["delta"].items()} for event in stream]
    assert said == [{"reasoning": 1}, {"reasoning": 4}, {"content": 4}]
    assert metrics["spec_decode_num_accepted_tokens_total"] == 6
    assert "gpu_cache_usage_perc" in metrics and "kv_cache_usage_perc" not in metrics
    assert "\nDCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{" in gpu and 'pod="gpu-0",namespace="ml"' in gpu


def test_it_serves_https_and_guards_only_v1_with_its_key(tmp_path):
    authority, ca, cert = trustme.CA(), tmp_path / "ca.pem", tmp_path / "cert.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert)
    with simulator("--tls-cert", cert, "--api-key", "k", "--model", "a", "--model", "b") as url:
        assert requests.get(f"{url}/health", verify=ca).status_code == 200
        assert requests.get(f"{url}/v1/models", verify=ca).json() == {"error": "Unauthorized"}
        models = requests.get(f"{url}/v1/models", verify=ca, headers={"Authorization": "Bearer k"}).json()["data"]
    assert [(each["id"], each["owned_by"]) for each in models] == [(name, "latbench-simulator") for name in "ab"]


def test_a_port_in_use_is_reported_without_a_traceback(url):
    ended = subprocess.run([*COMMAND, "--port", url.rpartition(":")[2]], capture_output=True, text=True)
    assert ended.returncode == 2
    assert "cannot listen" in ended.stderr and "Traceback" not in ended.stderr
