"""From a spec to the requests that workers send."""

import json
from collections import Counter

import numpy as np
import pytest

from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec
from latbench.plan.arrivals import due_times, grown_block_count, shard
from latbench.plan.commands import WorkerConfig
from latbench.plan.input_data import InputData, prepare, read_file
from latbench.plan.lengths import quantiles_of
from latbench.plan.planner import Planner
from latbench.plan.prompts import WORDS, passage, question
from latbench.plan.requests import first_request, next_request
from latbench.plan.sizing import workers_for
from latbench.protocol.address import address_of, api_url
from latbench.protocol.apis import CHAT
from latbench.protocol.config import ClientConfig
from latbench.protocol.events import Delta, ToolCall
from latbench.spec.stages import expand_stages, first_stage_group
from latbench.spec.workload import Distribution

ALONE = WorkerConfig(0, 1, [], False)


def spec_of(*stages, **workload):
    return parse_spec(
        {"targets": [{"name": "t", "url": "http://h"}], "load": {"stages": list(stages)}, "workload": workload}
    )


def stage_group_of(stage, context=None, **workload):
    planner = Planner(spec_of(stage, **workload), InputData(), "m", context_tokens=lambda _: context)
    return planner.stage_group(planner.stages()[:1], 0)


def times_of(**stage):
    return np.concatenate(list(due_times(stage_group_of(stage).periods[1])))


def requests_of(stage_group, count):
    return [first_request(stage_group, stage_group.periods[1], index, ALONE) for index in range(count)]


@pytest.mark.parametrize(
    ("stage", "variation"),
    [
        ({}, 1),
        ({"arrivals": "Constant"}, 0),
        ({"arrivals": "Gamma", "burstiness": 0.25}, 2),
        ({"arrivals": "Gamma", "burstiness": 4}, 0.5),
    ],
)
def test_a_rate_stage_has_its_exact_count_and_its_kind_of_gaps(stage, variation):
    times = times_of(rate=500, duration="100s", **stage)
    gaps = np.diff(times)
    assert len(times) == 50_000 and times[0] >= 0 and times[-1] < 100 and gaps.min() >= 0
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.04)


def test_poisson_counts_vary_as_much_as_their_mean_within_and_across_blocks():
    times = times_of(rate=1000, duration="1000s")
    for width_s in (0.1, 4):
        counts = np.bincount((times / width_s).astype(int))
        assert counts.var() / counts.mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(("first", "last"), [(1, 7), (7, 1), (0, 8), (8, 0)])
def test_a_ramp_follows_its_line(first, last):
    counts, _ = np.histogram(times_of(rate=first, rampTo=last, duration="1000s", arrivals="Constant"), 10, (0, 1000))
    assert counts == pytest.approx(100 * (first + (last - first) * np.linspace(0.05, 0.95, 10)), abs=1.01)


@pytest.mark.parametrize("workers", [1, 3, 64])
def test_workers_share_one_schedule(workers):
    period = stage_group_of({"rate": 100, "requests": 2500}).periods[1]
    dealt = sorted((number, at_s) for worker in range(workers) for at_s, number in shard(period, worker, workers))
    assert dealt == list(enumerate(times_of(rate=100, requests=2500)))


def test_only_a_ramp_joins_stages():
    stages = [
        {"concurrency": 1},
        {"rate": 1, "rampTo": 7},
        {"rate": 7},
        {"rate": 7, "rampTo": 1},
        {"rate": 3},
        {"rate": 3},
    ]
    stages = expand_stages(spec_of(*stages).load)
    assert [len(first_stage_group(stages[start:])) for start in (0, 1, 4)] == [1, 3, 1]
    assert [stage.name for stage in stages[-2:]] == ["rate-3", "rate-3.2"]


def test_a_sweep_gives_one_stage_for_each_value():
    spec = spec_of(
        {"concurrency": 1, "sweep": {"promptTokens": [128, 4096]}}, {"name": "r", "sweep": {"rate": [0.5, 2]}}
    )
    planner = Planner(spec, InputData())
    found = [(stage.name, stage.rate, planner.templates(stage)[0].prompt_tokens) for stage in planner.stages()]
    assert found == [
        ("prompt-128", None, [128]),
        ("prompt-4096", None, [4096]),
        ("r-rate-0.5", 0.5, [800]),
        ("r-rate-2", 2, [800]),
    ]


@pytest.mark.parametrize("words", [1, 5, 6, 7, 31, 32, 800, 16384, 16390, 100_000])
def test_text_has_exactly_its_words(words):
    assert len(set(WORDS)) == 256
    assert len(question(2**47 + words, words).split(" ")) == len(passage(words, words).split(" ")) == words


def test_lengths_repeat_between_runs_and_prompts_never_do():
    lengths = {"distribution": "Uniform", "min": 50, "max": 500}
    first, second = (
        requests_of(stage_group_of({"rate": 5}, promptTokens=lengths, outputTokens=lengths), 1000) for _ in range(2)
    )
    assert [(request.prompt_tokens, request.output_tokens) for request in first] == [
        (request.prompt_tokens, request.output_tokens) for request in second
    ]
    starts = [tuple(request.messages[0]["content"].split()[:6]) for request in first + second]
    assert len(set(starts)) == 2000
    assert len({start[0] for start in starts[:256]}) == 256


@pytest.mark.parametrize(
    ("given", "mean", "stddev"),
    [
        ({"distribution": "Uniform", "min": 1, "max": 4}, 2.5, 1.118),
        ({"distribution": "Normal", "mean": 500, "stddev": 100}, 500, 100),
        ({"distribution": "LogNormal", "mean": 500, "stddev": 400}, 500, 400),
        ({"distribution": "Weighted", "values": [{"value": 10, "weight": 3}, {"value": 50}]}, 20, 17.32),
    ],
)
def test_a_distribution_has_the_moments_that_were_asked_for(given, mean, stddev):
    table = np.array(quantiles_of(Distribution.model_validate(given)))
    assert (table.mean(), table.std()) == (pytest.approx(mean, rel=0.002), pytest.approx(stddev, rel=0.01))


def test_shared_prefixes_come_in_their_groups_and_differ_after():
    requests = requests_of(
        stage_group_of({"rate": 5}, promptTokens=300, sharedPrefix={"tokens": 200, "groups": 3}), 100
    )
    texts = [request.messages[0]["content"].split() for request in requests]
    assert {len(text) for text in texts} == {300}
    assert (len({tuple(text[:200]) for text in texts}), len({tuple(text[:201]) for text in texts})) == (3, 100)


def test_a_mix_follows_its_weights_and_overrides():
    mix = [{"name": "a", "weight": 3, "model": "small", "outputTokens": 5}, {"name": "b", "extraBody": {"top_p": None}}]
    requests = requests_of(stage_group_of({"rate": 5}, mix=mix, outputTokens=9, extraBody={"top_p": 0.5}), 4000)
    bodies = Counter(
        (body["model"], body["max_tokens"], body.get("top_p"))
        for body in (json.loads(request.body(CHAT)) for request in requests)
    )
    assert bodies == {("small", 5, 0.5): pytest.approx(3000, abs=100), ("m", 9, None): pytest.approx(1000, abs=100)}


def test_a_later_turn_carries_the_answer_and_answers_its_tool_calls():
    [request] = requests_of(stage_group_of({"rate": 5}, conversation={"turns": 3}), 1)
    second = next_request(request, CHAT, [Delta(content="Hi")], 900)
    third = next_request(second, CHAT, [Delta(tool_calls=[ToolCall(id="c1")])], 1000)
    assert [message["role"] for message in third.messages] == ["user", "assistant", "user", "assistant", "tool"]
    assert (third.messages[1]["content"], third.messages[4]["tool_call_id"], third.reusable_tokens) == (
        "Hi",
        "c1",
        1000,
    )


@pytest.mark.parametrize("spell", [int, lambda block: block << 40, lambda block: -block, "id-{}".format])
def test_a_trace_s_prompts_share_just_the_blocks_that_its_ids_share(tmp_path, spell):
    ids = [list(map(spell, own)) for own in [[1, 2, 3], [1, 2, 4], [5, 2, 6], [1, 7, 8], [], [1, 2, 3]]]
    rows = [
        {"timestamp": row, "input_length": 1536, "output_length": 1, "hash_ids": own} for row, own in enumerate(ids)
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec = parse_spec(
        {
            "targets": [{"name": "t", "url": "http://h"}],
            "load": {"replay": {"trace": {"path": "x", "timeUnit": "Milliseconds"}}},
        }
    )
    planner = Planner(spec, prepare(spec, read_file(spec, str(path))))
    requests = requests_of(planner.stage_group(planner.stages(), 10), 6)
    texts = [request.messages[0]["content"].split() for request in requests]
    assert {len(text) for text in texts} == {1536}
    shared = [sum(text[:end] == texts[0][:end] for end in (512, 1024, 1536)) for text in texts[1:]]
    assert shared == [request.reusable_tokens // 512 for request in requests[1:]] == [2, 0, 1, 0, 3]


def test_lengths_past_the_context_are_refused_because_vllm_would_cut_them():
    assert stage_group_of({"rate": 1}, context=900)
    with pytest.raises(BadInput, match=r"900 tokens.* 899"):
        stage_group_of({"rate": 1}, context=899)


def test_workers_are_sized_from_the_load():
    assert [workers_for(spec_of(stage)) for stage in ({"rate": 222}, {"rate": 2000}, {"concurrency": 1000})] == [
        1,
        7,
        3,
    ]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://h", "http://h/v1/models"),
        ("http://h:1/v1/", "http://h:1/v1/models"),
        ("https://h/team/a?key=1", "https://h/team/a/v1/models?key=1"),
        ("https://h/v1/chat/completions", "https://h/v1/models"),
        ("https://h/v1beta/openai/", "https://h/v1beta/openai/models"),
        ("https://h/openai/deployments/x?api-version=1", "https://h/openai/deployments/x/models?api-version=1"),
    ],
)
def test_a_url_works_with_or_without_its_version(url, expected):
    assert api_url(url, "models") == expected


@pytest.mark.parametrize(
    "target",
    [
        {"url": "https://me:canary@h"},
        {"url": "https://h/v1?api_key=canary"},
        {"url": "https://h", "headers": [{"name": "Authorization", "value": "Bearer canary"}]},
    ],
)
def test_a_secret_that_would_be_stored_with_the_result_is_refused_and_not_repeated(target):
    with pytest.raises(BadInput, match="stored with the result") as refusal:
        parse_spec({"targets": [{"name": "t", **target}]})
    assert "canary" not in str(refusal.value)


def test_a_key_cannot_add_a_header(monkeypatch):
    monkeypatch.setenv("KEY", "abc\n")
    assert b"authorization: Bearer abc\r\n" in address_of(ClientConfig([], key_variable="KEY"), "http://h").head
    monkeypatch.setenv("KEY", "abc\r\nx-admin: 1")
    with pytest.raises(BadInput, match="one line"):
        address_of(ClientConfig([], key_variable="KEY"), "http://h")


@pytest.mark.parametrize(("blocks", "grown"), [(1, 2), (32, 64), (64, 120), (120, 240)])
def test_a_growing_window_doubles_but_does_not_step_over_the_hour(blocks, grown):
    assert grown_block_count(blocks, 30) == grown
