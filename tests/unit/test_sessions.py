"""Agent sessions in virtual time, and the files of recorded ones."""

import json
import random
from itertools import takewhile

import numpy as np
import pytest

from latbench.analysis.figures import summarise
from latbench.analysis.records import RECORD
from latbench.datasets.sessions import read_sessions
from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec
from latbench.plan.input_data import prepare
from latbench.plan.recorded import check_caps
from latbench.regression.stage_metrics import _latency_figures
from latbench.result.formatting import objective_views
from latbench.simulator.batching import Hardware
from latbench.spec.objective import Objective
from latbench.verdict.diagnosis import _cause_of_miss
from support.virtual_stage_group import VirtualStageGroup

TENTH_OF_A_SECOND_A_TOKEN = Hardware(step_ms=100, sequence_ms=0, prefill_token_ms=0)
TARGETS = [{"name": "t", "url": "http://h"}]
RECORDED = {"sessions": {"path": "sessions.jsonl"}}


def call(t, api_time, ids=(), out=10):
    return {"t": t, "type": "n", "in": 64 * max(len(ids), 1), "out": out, "hash_ids": list(ids), "api_time": api_time}


def subagent(t, *requests):
    return {"t": t, "type": "subagent", "requests": list(requests)}


def weka(*requests, scope="local"):
    return {"id": "a", "block_size": 64, "hash_id_scope": scope, "requests": list(requests)}


def said(*texts):
    """Messages of 100 tokens each."""
    return [{"role": "user", "content": text * 400} for text in texts]


def span(start_s, end_s, messages, **usage):
    attributes = {"gen_ai.input.messages": json.dumps(messages), "gen_ai.output.text": "o" * 40}
    attributes |= {f"gen_ai.usage.{name}": tokens for name, tokens in usage.items()}
    times = {"start_time": f"2026-01-01T10:00:{start_s:09.6f}", "end_time": f"2026-01-01T10:00:{end_s:09.6f}Z"}
    return {"name": "chat m", "attributes": attributes, **times}


def dag(name, *turns, **fields):
    return {
        "session_id": name,
        "turns": [{"messages": said(name[0]), "max_tokens": 10} | each for each in turns],
    } | fields


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        (path := tmp_path / "sessions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_sessions(str(path), 60)

    return read


def replay(recording, sessions=1):
    spec = {"workload": RECORDED, "load": {"warmup": "0s", "stages": [{"concurrency": 1, "requests": sessions}]}}
    input_data = prepare(parse_spec({"targets": TARGETS, **spec}), recording)
    return VirtualStageGroup(spec, TENTH_OF_A_SECOND_A_TOKEN, input_data=input_data)


def alike(one, other):
    """For how many items two lists start alike."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def prompts_of(stage_group):
    prompts, send = [], stage_group._send
    stage_group._send = lambda due: (prompts.append(due.request.messages[0]["content"].split()), send(due))
    stage_group.run()
    return prompts


@pytest.mark.parametrize("load", [{"rate": 2}, {"concurrency": 20}])
def test_a_default_stage_samples_enough_sessions_and_long_ones_as_often_as_they_come(load):
    talk = {
        "turns": {"distribution": "Weighted", "values": [{"value": 1}, {"value": 9}]},
        "thinkTime": {"distribution": "Uniform", "min": "1s", "max": "3s"},
    }
    workload = {"promptTokens": 16, "outputTokens": 10, "conversation": talk}
    objectives = [{"metric": "wait", "percentile": 99, "max": "5s"}]
    spec = {"workload": workload, "load": {"stages": [load]}, "objectives": objectives}
    stage = VirtualStageGroup(spec, TENTH_OF_A_SECOND_A_TOKEN).run()
    [outcome] = stage.objectives
    assert outcome.samples == stage.sessions == stage.wait_ms.count >= 299
    assert (outcome.met, outcome.attainment) == (False, pytest.approx(0.5, abs=0.09))
    assert stage.session_ms.mean - stage.wait_ms.mean == pytest.approx(4 * 2000, rel=0.18)
    assert stage.turns[-1].session_ms is None
    gated = {figure.figure: figure.value for figure in _latency_figures(stage)}
    assert gated["wait.p95"] == pytest.approx(stage.wait_ms.p95, rel=0.01)


def test_a_session_that_is_slow_for_its_pauses_is_not_blamed_on_the_server():
    workload = {"promptTokens": 16, "outputTokens": 10, "conversation": {"turns": 2, "thinkTime": "8s"}}
    load = {"warmup": "0s", "stages": [{"concurrency": 1, "requests": 3}]}
    spec = {"workload": workload, "load": load, "objectives": [{"metric": "session", "max": "5s"}]}
    stage = VirtualStageGroup(spec, TENTH_OF_A_SECOND_A_TOKEN).run()
    [view] = objective_views(stage)
    assert "80% of a session's time is its pauses" in _cause_of_miss(stage, view, flags=None)[0]


@pytest.mark.parametrize("origin_s", [0, 6], ids=["relative", "absolute"])
def test_subagents_run_in_parallel_and_their_parent_waits_for_the_slower(read, origin_s):
    quick, slow = call(origin_s, 20, out=10), call(origin_s, 4, out=30)
    stage = replay(read(weka(call(0, 5), subagent(6, quick), subagent(6, slow), call(28, 9)))).run()
    assert stage.wait_ms.mean == pytest.approx(1000 + 3000 + 1000, abs=101)
    assert stage.session_ms.mean - stage.wait_ms.mean == pytest.approx(1000 + 2000, abs=1)


@pytest.mark.parametrize("seed", range(5))
def test_prompts_start_alike_for_exactly_as_long_as_their_block_ids_do(read, seed):
    draw = random.Random(seed)
    ids = [[draw.randrange(2) for _ in range(draw.randint(1, 6))] for _ in range(12)]
    prompts = prompts_of(replay(read(weka(*(call(at, 1, each, out=1) for at, each in enumerate(ids))))))
    assert [len(prompt) for prompt in prompts] == [64 * len(each) for each in ids]
    for one in range(12):
        for other in range(one):
            assert alike(prompts[one], prompts[other]) // 64 == alike(ids[one], ids[other])


@pytest.mark.parametrize(("scope", "shared_blocks"), [("global", 2), ("local", 0)])
def test_a_session_that_is_played_again_repeats_only_what_other_sessions_share(read, scope, shared_blocks):
    recording = read(weka(call(0, 1, [1, 2, 3]), scope=scope), weka(call(0, 1, [1, 2, 4]), scope=scope))
    first, *others = prompts_of(replay(recording, sessions=4))
    assert [alike(first, other) // 64 for other in others] == [shared_blocks] * 3


def test_mooncake_turns_add_to_their_session_and_their_delays_are_milliseconds(read):
    recording = read(
        {"session_id": "a", "input_length": 300, "output_length": 40},
        {"session_id": "b", "input_length": 7, "output_length": 1},
        {"session_id": "a", "delay": 2500, "input_length": 150, "output_length": 20},
        {"session_id": "a", "delay": 1e7, "input_length": 1, "output_length": 1},
    )
    steps = recording.steps_of(recording.sessions[0])
    assert [(step.prompt_tokens, step.pause_s) for step in steps] == [(300, 0), (490, 2.5), (511, 60)]
    assert recording.notes == ["1 of the pauses were cut to 60 s (sessions.maxPause)."]
    stage = replay(recording, sessions=2).run()
    assert (stage.requests.succeeded, stage.session_ms.max) == (4, pytest.approx(62_500 + 6100, abs=1))


def test_chat_spans_keep_their_lengths_pauses_overlaps_and_shared_messages(read):
    marked = [{"role": "user", "content": [{"type": "text", "text": "a" * 400, "cache_control": {"ttl": "1h"}}]}]
    first = span(0, 2, marked, input_tokens=120, output_tokens=7)
    tool = {"name": "execute_tool f", "attributes": {"gen_ai.operation.name": "execute_tool"}}
    later = [span(6, 8, said(*"abd"), prompt_tokens=330), span(2.5, 5, said(*"ab")), span(3, 5.5, said(*"ac"))]
    recording = read({"spans": [tool, *later, first, first]})
    steps = [(step.prompt_tokens, step.output_tokens, step.after, step.pause_s) for step in recording.steps]
    assert steps == [(120, 7, (), 0), (200, 10, (0,), 0.5), (200, 10, (0,), 1), (330, 10, (1, 2), 0.5)]
    prompts = prompts_of(replay(recording))
    assert [alike(prompts[one], prompts[other]) for one, other in ((0, 1), (1, 2), (1, 3))] == [120, 120, 200]
    assert recording.sessions[0].max_parallel == 2 and "4 bytes are taken as a token" in recording.notes[0]


def test_a_fork_inherits_the_context_and_a_spawn_starts_afresh_and_is_waited_for(read):
    spawns = {"spawns": ["quick", {"children": ["late"], "join_at": 2}]}
    root = dag("root", spawns, {"delay": 250, "forks": [{"child": "fork", "background": True}]}, {})
    recording = read(dag("quick", {}), root, dag("late", {}, {}), dag("fork", {}))
    steps = [(step.prompt_tokens, step.after, step.pause_s) for step in recording.steps]
    spawned = [(100, (0,), 0), (100, (0,), 0), (210, (2,), 0)]
    assert steps == [(100, (), 0), *spawned, (210, (0, 1), 0.25), (320, (4,), 0), (320, (3, 4), 0)]
    assert [step.shared_tokens for step in recording.steps] == [0, 0, 0, 100, 100, 210, 220]
    stage = replay(recording).run()
    assert (len(recording.sessions), stage.sessions, stage.requests.succeeded) == (1, 1, 7)


def test_an_orchestrators_rounds_wait_for_one_another_and_end_at_the_limit_of_turns(read):
    start = {"session_id": "start", "orchestrator": True, "rounds": 10**9, "think_time_ms": 100, "spawns": ["a", "b"]}
    recording = read(start, dag("a", {}), dag("b", {}))
    assert [(step.after, step.pause_s) for step in recording.steps[1:4]] == [((), 0), ((0, 1), 0.1), ((0, 1), 0.1)]
    assert (len(recording.steps), recording.sessions[0].max_parallel) == (1000, 2)


def test_conversations_that_start_one_another_in_a_circle_are_refused(read):
    with pytest.raises(BadInput, match="circle"):
        read(dag("root", {"spawns": ["a"]}), dag("a", {"forks": ["b"]}), dag("b", {"spawns": ["a"]}))


def test_a_session_ends_before_its_first_request_that_exceeds_the_context(read):
    recording = read(weka(call(0, 1, [1]), call(2, 1, range(9)), call(4, 1, [1])), weka(call(0, 1, range(9))))
    input_data = prepare(parse_spec({"targets": TARGETS, "workload": RECORDED}), recording, context_tokens=512)
    assert [session.step_count for session in input_data.recording.sessions] == [1]
    assert len(input_data.problems) == 2


def test_a_stored_history_is_refused_for_sessions_whose_requests_are_sent_whole(read):
    workload = RECORDED | {"api": "Responses", "conversation": {"previousResponseId": True}}
    spec, turn = parse_spec({"targets": TARGETS, "workload": workload}), {"input_length": 9, "output_length": 9}
    assert prepare(spec, read(*[turn | {"session_id": "a"}] * 2)).recording
    with pytest.raises(BadInput, match=r"remove conversation\.previousResponseId"):
        prepare(spec, read(weka(call(0, 1), call(2, 1))))


def test_the_administrators_caps_count_a_sessions_requests(read):
    recording = read(weka(call(0, 1), subagent(2, call(0, 1)), subagent(2, call(0, 1))))
    spec = parse_spec({"targets": TARGETS, "workload": RECORDED, "load": {"stages": [{"rate": 2}, {"concurrency": 5}]}})
    check_caps(spec, recording, 6, 10)
    for caps in ((5, None), (None, 9)):
        with pytest.raises(BadInput, match="administrator's cap"):
            check_caps(spec, recording, *caps)


def test_impatient_clients_cannot_help_to_meet_an_objective():
    records = np.zeros(10, RECORD)
    records["ok"], records["impatient"], records["e2e_ms"] = True, [True] * 9 + [False], [1] * 9 + [900]
    [outcome] = summarise("s", records, None, objectives=[Objective(metric="e2e", percentile=50, max="5ms")]).objectives
    assert (outcome.met, outcome.samples) == (False, 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"timestamp": 0, "input_length": 1, "output_length": 1}, "use load.replay"),
        ({"session_id": 1, "text_input": "hi"}, "missing required field `input_length`"),
        ({"session_id": 1, "input_length": 1, "output_length": 1, "delay": -1}, "delay is"),
        (weka({"t": 0, "in": 5}), "lacks in or out"),
        (weka({"t": "noon", "in": 5, "out": 1}), r"requests\[0\].t"),
        ({"spans": [span(0, 1, said("a")) | {"start_time": "noon"}]}, "start_time"),
        ({"spans": [span(2, 1, said("a"))]}, "ends before it starts"),
        ({"spans": [span(0, 1, "cut")]}, "not a JSON list"),
        ({"spans": []}, "no session can be sent"),
        ({"session_id": "a", "turns": [{"text": "hi"}]}, "missing required field `messages`"),
        (dag("a", {"forks": ["b"]}), "no row has that session_id"),
        (dag("a", {"spawns": ["a"]}), "circle"),
        (dag("a"), "neither turns nor spawns"),
        (weka(), "no session can be sent"),
    ],
)
def test_a_file_that_holds_no_sessions_is_refused_with_the_cause(read, row, message):
    with pytest.raises(BadInput, match=message):
        read(row)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"objectives": [{"metric": "session", "max": "1m"}]}, "set workload.conversation"),
        ({"workload": {"conversation": {"thinkTime": "1s"}}}, "turns is missing"),
        ({"workload": {"conversation": {"turns": {"distribution": "Uniform", "max": 1001}}}}, "the limit is 1,000"),
        ({"workload": {"conversation": {"turns": 2, "thinkTime": 3}}}, "with its unit"),
        ({"workload": {"conversation": {"turns": 2, "sessionHeader": "Host"}}}, "another use"),
        ({"workload": {"conversation": {"turns": 2, "sessionHeader": "a\r\nb"}}}, "sessionHeader"),
        ({"workload": {"conversation": {"turns": 2, "compaction": {"atTokens": 5, "toTokens": 9}}}}, "less than"),
        ({"workload": RECORDED | {"promptTokens": 9, "conversation": {"thinkTime": "1s"}}}, "promptTokens, conv"),
        ({"workload": RECORDED | {"api": "Embeddings"}}, "sessions"),
        ({"workload": {"giveUp": {"share": 1, "after": "1s"}}}, "0.9"),
    ],
)
def test_settings_that_cannot_work_are_refused(spec, message):
    with pytest.raises(BadInput, match=message):
        parse_spec({"targets": TARGETS, **spec})
