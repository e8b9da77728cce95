"""Agent sessions, affinity and clients that give up, end to end."""

from itertools import pairwise
from pathlib import Path

import pytest

from support.router import router
from support.runs import run
from support.simulator import simulator

RECORDING = Path(__file__).parents[2] / "examples/agent-sessions.jsonl"


@pytest.fixture(scope="module")
def url():
    with simulator("--slowdown", 0.2, "--max-model-len", 2048) as url:
        yield url


def test_a_long_session_is_cut_back_at_its_limit_and_timed_as_a_whole(tmp_path, url):
    talk = {"turns": 60, "thinkTime": "5ms", "turnTokens": 100, "compaction": {"atTokens": 1500, "toTokens": 700}}
    workload = {"promptTokens": 400, "outputTokens": 2, "conversation": talk}
    found = run(tmp_path, url, stages=[{"concurrency": 1, "requests": 1}], workload=workload)
    prompts = [int(row["prompt_tokens"]) for row in found.records]
    after_cuts = [later for earlier, later in pairwise(prompts) if later < earlier]
    assert len(prompts) == 60
    assert 1380 < max(prompts) <= 1500
    assert after_cuts == pytest.approx([700] * 7, abs=20)
    stage = found.stage
    assert stage["cacheHitRate"] == pytest.approx(stage["plannedCacheHitRate"], abs=0.03)
    assert stage["sessionMs"]["mean"] - stage["waitMs"]["mean"] == pytest.approx(59 * 5, abs=1)
    assert stage["waitMs"]["mean"] >= 0.999 * sum(float(row["e2e_ms"]) for row in found.records)
    assert [turn["name"] for turn in stage["turns"]][-2:] == ["turns-21-50", "turns-51-60"]
    assert "WAIT ms" in found.output


def test_recorded_sessions_have_their_lengths_and_share_what_their_block_ids_share(tmp_path, url):
    workload = {"sessions": {"path": str(RECORDING), "maxPause": "20ms"}}
    objectives = [{"metric": "session", "percentile": 50, "max": "1ms"}]
    stages = [{"concurrency": 3, "requests": 6}]
    found = run(tmp_path, url, stages=stages, workload=workload, objectives=objectives, load={"workers": 2})
    stage = found.stage
    assert (stage["sessions"], stage["requests"]["succeeded"]) == (6, 42)
    assert stage["outputTokens"]["total"] == 6 * 340
    assert stage["promptTokens"]["mean"] == pytest.approx(stage["promptTokens"]["plannedMean"], rel=0.01)
    assert stage["cacheHitRate"] == pytest.approx(stage["plannedCacheHitRate"], abs=0.05)
    assert (stage["objectives"][0]["samples"], stage["objectives"][0]["met"]) == (6, False)


def test_a_header_or_a_cookie_keeps_the_cache_and_the_result_shows_its_loss_without_them(tmp_path, url):
    talks = {"header": {"sessionHeader": "x-session-id", "cookies": False}, "cookie": {}, "none": {"cookies": False}}
    stages = [
        {"name": name, "concurrency": 1, "requests": 3, "workload": {"conversation": {"turns": 2, **talk}}}
        for name, talk in talks.items()
    ]
    with simulator("--slowdown", 0.2) as other, router([url, other]) as routed:
        found = run(tmp_path, routed, stages=stages, workload={"promptTokens": 900, "outputTokens": 2})
    second_turns = [stage["turns"][1]["cacheHitRate"] for stage in found.target["stages"]]
    assert second_turns == pytest.approx([0.93, 0.93, 0], abs=0.05)
    noted = ["ContextNotCached" in {each["kind"] for each in stage["problems"]} for stage in found.target["stages"]]
    assert noted == [False, False, True]


@pytest.mark.parametrize("is_freed", [True, False])
def test_the_result_says_whether_the_server_freed_the_requests_of_clients_that_gave_up(tmp_path, url, is_freed):
    workload = {"promptTokens": 100, "outputTokens": 300, "giveUp": {"share": 0.5, "after": "50ms"}}
    with router([url], reads_to_the_end=not is_freed) as routed:
        found = run(tmp_path, routed, stages=[{"concurrency": 8, "requests": 8}], workload=workload)
    requests, give_ups = found.stage["requests"], found.stage["giveUps"]
    assert requests["gaveUp"] == give_ups["requests"] == 8 - requests["succeeded"] > 0
    assert (requests["failed"], requests["planned"]) == (0, requests["sent"])
    assert give_ups["freed"] == is_freed
    assert ("NotFreed" in found.problems) != is_freed
