"""Each kind of workload through the operator, against simulated servers and their own counters."""

import json
from operator import sub

import pytest
import yaml

from support.control_plane import ROOT
from support.deployed import sent, shell, with_image

CHART = ROOT / "charts/latbench-compare"
# These tests are about counts, and several run at once.
LOAD = {"warmup": "0s", "maxAttempts": 1, "workers": 1, "timingTolerance": {"absolute": "2s"}}
QUICK = "--step-ms=20"
SHORT = {"promptTokens": 200, "outputTokens": 5}


def start(ns, name, workload, requests=6):
    """Each benchmark has a server of its own, whose counters are then that benchmark's alone."""
    ns.serve(name, QUICK)
    load = LOAD | {"stages": [{"concurrency": 3, "requests": requests}]}
    ns.benchmark(name, targets=[{"name": name, "service": {"name": name}}], workload=workload, load=load)


def finish(ns, name):
    """The target, its stage, and the server's counts of requests, prompt tokens and output tokens."""
    earlier = [0, 0, 0]

    def note_counts():
        earlier[:] = ns.counted(name)

    status = ns.measured(name, note_counts)
    assert status["phase"] == "Passed", status["message"]
    [target] = ns.result(name).stored()["targets"]
    return target, target["stages"][0], list(map(sub, ns.counted(name), earlier))


def test_sessions_recorded_sessions_and_clients_that_give_up_match_the_servers_counters(ns):
    talk = {"turns": 3, "thinkTime": "20ms", "sessionHeader": "x-session-id"}
    ns.create("ConfigMap", "recording", data={"sessions": (ROOT / "examples/agent-sessions.jsonl").read_text()})
    recording = {"configMap": {"name": "recording", "key": "sessions"}, "maxPause": "20ms"}
    impatient = {"outputTokens": 100, "conversation": talk | {"turns": 2}, "giveUp": {"share": 0.5, "after": "500ms"}}
    start(ns, "sessions", SHORT | {"conversation": talk})
    start(ns, "recorded", {"sessions": recording}, requests=3)
    start(ns, "impatient", SHORT | impatient, requests=8)

    target, stage, counted = finish(ns, "sessions")
    assert sent(target) == counted
    assert (stage["sessions"], stage["requests"]["succeeded"]) == (6, 18)
    assert stage["cacheHitRate"] == pytest.approx(stage["plannedCacheHitRate"], abs=0.1)

    target, stage, counted = finish(ns, "recorded")
    assert sent(target) == counted
    assert (stage["sessions"], stage["requests"]["succeeded"], stage["outputTokens"]["total"]) == (3, 21, 3 * 340)

    target, stage, counted = finish(ns, "impatient")
    give_ups = stage["giveUps"]
    assert stage["requests"]["gaveUp"] == give_ups["requests"] > 0
    assert (give_ups.get("freed"), stage["requests"]["failed"]) == (True, 0), give_ups
    # The server also counts what it generated for the clients that left.
    assert 0 <= counted[2] - sent(target)[2] < 50 * give_ups["requests"]


def test_rerank_responses_messages_and_images_match_the_servers_counters(ns):
    stored = {"turns": 2, "previousResponseId": True}
    start(ns, "rerank", {"api": "Rerank", "batchSize": 5, "promptTokens": 50})
    start(ns, "responses", SHORT | {"api": "Responses", "conversation": stored})
    start(ns, "messages", SHORT | {"api": "Messages", "conversation": {"turns": 2}})
    start(ns, "images", SHORT | {"images": {"count": 2, "width": 280, "height": 140}})

    target, stage, counted = finish(ns, "rerank")
    assert [sum(part.get("inputs", 0) for part in target["totals"].values()), *sent(target)[1:]] == counted
    assert stage["inputs"] == {"total": 30, "mean": 5}

    for name in ("responses", "messages"):
        target, stage, counted = finish(ns, name)
        assert sent(target) == counted
        assert stage["requests"]["succeeded"] == 12 and stage["turns"][1]["cacheHitRate"] > 0.5

    target, stage, counted = finish(ns, "images")
    assert sent(target) == counted
    assert (stage["images"]["total"], stage["imageTokens"]["mean"]) == (12, 100)


def test_the_compare_chart_prices_embeddings_with_its_default_objective(ns, gpu_pools):
    values = {
        "workload": {"api": "Embeddings", "batchSize": 2, "promptTokens": 50},
        "load": LOAD | {"stages": [{"concurrency": 1, "requests": 60}]},
    }
    # The example's servers and prices, without its workload, objectives and load.
    example = yaml.safe_load(with_image((CHART / "examples/simulated.yaml").read_text()))
    values |= {name: example[name] for name in ("vllm", "pools")}
    notes = shell("helm", "install", "embed", CHART, "-n", ns.name, "-f", "-", text=json.dumps(values))
    name = notes.split("kubectl wait lb/")[1].split()[0]
    status = ns.measured(name)
    assert status["phase"] == "Passed", status["message"]
    for target in ns.result(name).targets:
        [stage] = target.stages
        assert [objective.metric for objective in stage.objectives] == ["e2e"]
        assert (stage.server.requests, stage.server.prompt_tokens) == (120, 6000)
        assert (stage.inputs.total, stage.prompt_tokens.total) == (120, 6000)
        hourly = example["pools"][target.name]["price"]["perGpuHour"]
        per_million = hourly / 3600 / stage.input_tokens_per_second * 1e6
        assert stage.cost.per_million_input_tokens == pytest.approx(per_million, rel=0.01)
    ns.emptied(name)
