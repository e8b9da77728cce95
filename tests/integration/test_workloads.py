"""Prefixes, conversations, mixes, datasets and traces, end to end."""

import json
import subprocess

import pytest

from support.referee import referee
from support.runs import LATBENCH, run, write_manifest
from support.scripted import events_for, scripted
from support.simulator import simulator


@pytest.fixture(scope="module")
def url():
    with simulator("--slowdown", 0.3, "--max-model-len", 4096) as url:
        yield url


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": path.name}


def assert_hits_as_planned(figures, about):
    assert figures["plannedCacheHitRate"] == pytest.approx(about, abs=0.05)
    assert figures["cacheHitRate"] == pytest.approx(figures["plannedCacheHitRate"], abs=0.05)


def test_shared_prefixes_hit_the_cache_as_planned(tmp_path, url):
    workload = {"promptTokens": 1000, "outputTokens": 2, "sharedPrefix": {"tokens": 640, "groups": 4}}
    found = run(tmp_path, url, stages=[{"concurrency": 1, "requests": 40}], workload=workload)
    assert_hits_as_planned(found.stage, 0.64 * 36 / 40)
    assert "hits planned" in found.output


@pytest.mark.parametrize("api", ["Chat", "Completions"])
def test_a_conversation_carries_real_replies_and_is_reported_by_turn(tmp_path, url, api):
    talk = {"turns": 3, "thinkTime": "200ms", "turnTokens": 100}
    workload = {"api": api, "promptTokens": 600, "outputTokens": 100, "conversation": talk}
    found = run(tmp_path, url, stages=[{"rate": 20, "requests": 5}], workload=workload, load={"workers": 2})
    turns = found.stage["turns"]
    assert found.stage["requests"] == {"planned": 15, "sent": 15, "succeeded": 15, "failed": 0}
    assert [turn["promptTokens"]["mean"] for turn in turns] == pytest.approx([600, 800, 1000], abs=25)
    assert_hits_as_planned(turns[2], 0.88)
    first_end, second_start = (
        min(
            float(row["sent_at"]) + float(row["e2e_ms"]) / 1e3 * (turn == "1")
            for row in found.records
            if row["turn"] == turn
        )
        for turn in "12"
    )
    assert second_start - first_end > 0.19


def test_an_agent_s_tool_calls_are_answered(tmp_path, url):
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
    workload = {
        "extraBody": {"tools": tools, "tool_choice": "required"},
        "conversation": {"turns": 2},
        "outputTokens": 20,
    }
    found = run(tmp_path, url, workload=workload)
    assert found.stage["requests"]["succeeded"] == 12 and "OutputLength" not in found.problems
    assert found.stage["turns"][0]["promptTokens"]["mean"] == 800


def test_each_class_of_a_mix_has_its_own_model_figures_and_objectives(tmp_path):
    mix = [
        {"name": "quick", "model": "small", "weight": 3, "outputTokens": 4},
        {"name": "deep", "model": "large", "outputTokens": 30, "objectives": [{"metric": "e2e", "max": "1ms"}]},
    ]
    with simulator("--model", "small", "--model", "large", "--reasoning-tokens", 10, "--slowdown", 0.3) as url:
        found = run(tmp_path, url, stages=[{"concurrency": 4, "requests": 40}], workload={"mix": mix})
    quick, deep = found.stage["classes"]
    assert quick["requests"]["sent"] + deep["requests"]["sent"] == 40
    assert (quick["outputTokens"]["mean"], deep["outputTokens"]["mean"], deep["objectives"][0]["met"]) == (4, 30, False)
    assert deep["ttfoMs"]["p50"] > deep["ttftMs"]["p50"] and "ttfoMs" not in quick
    assert not found.stage["passed"]


def test_a_short_file_is_reused_without_cache_hits_and_long_rows_are_explained(tmp_path, url):
    rows = [
        {"prompt": "some words " * 300, "output_tokens": 3},
        {"prompt": "a " * 5000},
        {"prompt": "b " * 3000, "output_tokens": 3},
    ]
    found = run(tmp_path, url, workload={"dataset": write_lines(tmp_path / "prompts.jsonl", rows)})
    assert (found.stage["requests"]["succeeded"], found.stage["cacheHitRate"]) == (6, 0)
    assert found.stage["promptTokens"]["mean"] == pytest.approx(1800, abs=20)
    assert found.output.index("exceed the model's context of 4,096 tokens (line 2)") < found.output.index("SIMULATED")


def test_image_parts_and_recorded_turns_pass_through(tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": "Recorded."},
        {"role": "user", "content": "And then?"},
        {"role": "assistant", "content": "Recorded too."},
    ]
    dataset = write_lines(tmp_path / "chat.jsonl", [{"messages": messages}])

    def answer(handler, body):
        handler.stream(events_for({**body, "messages": []}))

    with scripted(answer) as server:
        workload = {"dataset": dataset, "conversation": {"turns": 5}, "outputTokens": 2}
        run(tmp_path, server.url, stages=[{"concurrency": 1, "requests": 1}], workload=workload)
    system, first, reply, second = [body for _, _, body in server.seen if body][-1]["messages"]
    assert (system, first["content"][1:], reply["content"], second) == (messages[0], [image], " x x", messages[3])


def test_a_trace_keeps_its_rows_lengths_and_order(tmp_path):
    lines = [f"2023-11-16 18:{17 + row // 60}:{row % 60:02}.9799600,{100 + row},{3 + row % 7}" for row in range(120)]
    (tmp_path / "azure.csv").write_text("\r\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines]))
    replay = {"trace": {"path": "azure.csv"}, "startSeconds": 10, "duration": "100s", "speed": 50}
    with referee(ttft_ms=20, itl_ms=5) as server:
        found = run(tmp_path, server.url, stages=None, load={"replay": replay})
    sent = [(row.prompt_tokens, row.output_tokens) for row in server.truth.values() if row.output_tokens > 1]
    assert sorted(sent) == [(100 + row, 3 + row % 7) for row in range(10, 110)]
    assert (found.stage["window"]["seconds"], found.stage["load"]["arrivals"]) == (pytest.approx(2, abs=0.01), "Replay")


def test_a_mooncake_trace_keeps_its_prefix_structure(tmp_path, url):
    rows = [
        {"timestamp": 100 * row, "input_length": 1400, "output_length": 2, "hash_ids": [0, 1 + row % 2, 10 + row]}
        for row in range(20)
    ]
    rows.append({"timestamp": 2000, "input_length": 5000, "output_length": 2, "hash_ids": list(range(100, 110))})
    found = run(tmp_path, url, stages=None, load={"replay": {"trace": write_lines(tmp_path / "trace.jsonl", rows)}})
    assert_hits_as_planned(found.stage, (19 + 18) * 512 / (20 * 1400))
    assert found.stage["promptTokens"]["mean"] == 1400 and "1 of the trace's rows skipped" in found.output


def test_validate_prints_the_plan_with_no_server(tmp_path):
    stages = [{"rate": 2, "duration": "1m", "sweep": {"promptTokens": [128, 4096]}}]
    lengths = {"distribution": "Weighted", "values": [{"value": 10, "weight": 9}, {"value": 300}]}
    manifest = write_manifest(
        tmp_path, "http://127.0.0.1:9", stages, load={"warmup": "5s"}, workload={"outputTokens": lengths}
    )
    lines = subprocess.run(
        [*LATBENCH, "validate", manifest], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[3].split() == ["prompt-4096", "2/s", "120", "0:01:00", "4096", "10/300/300"]
    assert "0:02:10" in lines[5]
