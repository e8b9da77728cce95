"""Agent sessions and clients that give up, on a real vLLM and against its own counters."""

from pathlib import Path

import pytest

from support import servers
from support.runs import run
from support.simulator import scrape

COMPACTED = {"turns": 12, "turnTokens": 200, "compaction": {"atTokens": 1500, "toTokens": 700}}
RECORDING = Path(__file__).parents[2] / "examples/agent-sessions.jsonl"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with servers.real_server("vllm", tmp_path_factory.mktemp("vllm") / "server.log") as url:
        yield url


def run_and_count(folder, url, stage, workload):
    """The run, the sum of a field over its totals, and how far the server's counters moved."""
    before = scrape(url)
    found = run(folder, url, stages=[stage], workload=workload)
    counted = {name: value - before.get(name, 0) for name, value in scrape(url).items()}
    return found, lambda field: sum(part.get(field, 0) for part in found.target["totals"].values()), counted


def test_vllm_frees_the_requests_of_clients_that_give_up(tmp_path, url):
    workload = {"promptTokens": 128, "outputTokens": 200, "giveUp": {"share": 0.5, "after": "1s"}}
    found, total, counted = run_and_count(tmp_path, url, {"concurrency": 6, "requests": 12}, workload)
    give_ups = found.stage["giveUps"]
    assert give_ups["freed"]
    assert give_ups["wastedTokens"] < give_ups["unreadTokens"] / 10
    assert counted["generation_tokens_total"] == total("outputTokens") + give_ups["wastedTokens"]
    assert counted["request_success_total"] == total("requests") - total("cutOff")
    assert scrape(url)["num_requests_running"] == 0


@pytest.mark.parametrize(
    "workload",
    [
        {"promptTokens": 300, "outputTokens": 8, "conversation": COMPACTED},
        {"sessions": {"path": str(RECORDING), "maxPause": "100ms"}},
    ],
    ids=["compacted", "recorded"],
)
def test_the_totals_and_cache_hits_of_sessions_match_the_counters_of_vllm(tmp_path, url, workload):
    found, total, counted = run_and_count(tmp_path, url, {"concurrency": 3, "requests": 3}, workload)
    assert (found.stage["sessions"], found.stage["requests"]["failed"]) == (3, 0)
    assert counted["prompt_tokens_total"] == total("promptTokens")
    assert counted["generation_tokens_total"] == total("outputTokens")
    assert found.stage["server"]["prefixCacheHitRate"] == pytest.approx(found.stage["plannedCacheHitRate"], abs=0.06)
