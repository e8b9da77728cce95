"""The Responses and Messages APIs on real servers. These tests compare counts, so the machine need not be quiet."""

import json

import pytest

from support.runs import run
from support.servers import real_server
from support.simulator import scrape

pytestmark = pytest.mark.timeout(1200)  # the first test of a server may have to install it

VLLM_FLAGS = (
    "--reasoning-parser olmo3 --enable-auto-tool-choice --tool-call-parser hermes --enable-prompt-tokens-details"
)
EACH_WAY = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
EACH_API = pytest.mark.parametrize("api", ["Responses", "Messages"])
CALL = '(:tool_call:)\n{"name": "f", "arguments": {"a": 1}}\n(:/tool_call:)'
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
STAGES = [{"concurrency": 2, "requests": 4}]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    log = tmp_path_factory.mktemp("vllm") / "server.log"
    with real_server("vllm", log, *VLLM_FLAGS.split(), env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"}) as url:
        yield url


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with real_server("llama", tmp_path_factory.mktemp("llama") / "server.log") as url:
        yield url


def measure(folder, url, **workload):
    """The run, its totals with preflight, and how far the server's counters moved."""
    before = scrape(url)
    found = run(folder, url, stages=STAGES, workload=workload)
    assert found.stage["requests"]["failed"] == 0, found.output
    parts = found.target["totals"].values()
    totals = {name: sum(part[name] for part in parts) for name in ("requests", "promptTokens", "outputTokens")}
    return found, totals, {name: value - before.get(name, 0) for name, value in scrape(url).items()}


def measure_vllm(folder, url, **workload):
    found, totals, counted = measure(folder, url, **workload)
    names = "request_success_total", "prompt_tokens_total", "generation_tokens_total"
    assert list(totals.values()) == [counted[name] for name in names]
    return found, counted


@EACH_API
@EACH_WAY
def test_lengths_and_cached_tokens_are_those_that_vllm_counted(tmp_path, vllm, api, stream):
    shape = {"promptTokens": 512, "outputTokens": 16, "sharedPrefix": {"tokens": 256}}
    found, counted = measure_vllm(tmp_path, vllm, api=api, stream=stream, **shape)
    assert (found.stage["promptTokens"]["mean"], found.stage["outputTokens"]["mean"]) == (pytest.approx(512, abs=2), 16)
    cached = found.stage["cacheHitRate"] * found.stage["promptTokens"]["total"]
    assert round(cached) == counted["prefix_cache_hits_total"] > 0
    assert not stream or found.stage["itlMs"]["count"] > 0


@pytest.mark.parametrize(("api", "stored"), [("Responses", False), ("Responses", True), ("Messages", False)])
@EACH_WAY
def test_vllm_takes_back_its_reasoning_and_tool_calls_in_later_turns(tmp_path, vllm, api, stored, stream):
    script = f"[[say:(:think:)Let me see(:/think:)Calling.{CALL}]]"
    (tmp_path / "rows.jsonl").write_text(json.dumps({"turns": [script] * 3, "tools": TOOLS}))
    talk = {"turns": 3, "previousResponseId": stored}
    found, _ = measure_vllm(tmp_path, vllm, api=api, stream=stream, dataset={"path": "rows.jsonl"}, conversation=talk)
    first, second, third = (turn["promptTokens"]["mean"] for turn in found.stage["turns"])
    assert second - first == pytest.approx(third - second, abs=5) and second > first + 40
    assert not stream or found.stage["ttfoMs"]["p50"] > found.stage["ttftMs"]["p50"]


@EACH_API
@EACH_WAY
def test_conversations_equal_the_counters_of_llama_cpp(tmp_path, llama, api, stream):
    shape = {"promptTokens": 64, "outputTokens": 6, "conversation": {"turns": 2, "turnTokens": 10}}
    found, totals, counted = measure(tmp_path, llama, api=api, stream=stream, **shape)
    assert totals["outputTokens"] == counted["llamacpp:tokens_predicted_total"]
    assert found.stage["turns"][1]["cacheHitRate"] > 0


def test_a_server_that_stores_no_response_is_refused_before_any_load(tmp_path, llama):
    talk = {"turns": 2, "previousResponseId": True}
    found = run(tmp_path, llama, workload={"api": "Responses", "promptTokens": 64, "conversation": talk})
    assert "previousResponseId" in found.output and not found.target.get("stages")
