"""Load around a stage, refusals and early stops, through the command."""

import re

from support.runs import run
from support.scripted import events_for, scripted

SHORT = {"promptTokens": 40, "outputTokens": 4}


def refusing(status, **headers):
    """Answers preflight's one-token requests, and refuses the rest."""

    def script(handler, body):
        if body["max_tokens"] == 1:
            return handler.stream(events_for(body))
        return handler.answer(status, {"error": {"message": "no"}}, **headers)

    return script


def test_a_short_warm_up_is_lengthened_and_load_goes_on_after_the_window(tmp_path):
    with scripted(lambda handler, body: handler.stream(events_for(body), gap_s=0.1)) as server:
        stages, load = [{"rate": 10, "duration": "500ms"}], {"warmup": "10ms", "workers": 2}
        found = run(tmp_path, server.url, stages=stages, load=load, workload=SHORT)
    phases, window = [row["phase"] for row in found.records], found.stage["window"]
    assert window["warmupSeconds"] > found.stage["e2eMs"]["min"] / 1e3 and window["cooldownSeconds"] > 0
    assert (phases.count("measured"), phases.count("cooldown")) == (5, found.target["totals"]["cooldown"]["requests"])


def test_users_wait_as_long_as_retry_after_says(tmp_path):
    with scripted(refusing(429, **{"retry-after": 1})) as server:
        found = run(tmp_path, server.url, stages=[{"concurrency": 4, "duration": "900ms"}], workload=SHORT)
    assert found.stage["requests"] == {"planned": 4, "sent": 4, "succeeded": 0, "failed": 4}


def test_a_stage_that_is_stopped_in_its_warm_up_gives_the_counts_of_its_totals(tmp_path):
    with scripted(refusing(503)) as server:
        found = run(tmp_path, server.url, stages=[{"rate": 50}], load={"warmup": "1m"}, workload=SHORT)
    message, warmup = found.problems["ErrorsRanAway"]["message"], found.target["totals"]["warmup"]
    assert re.findall(r"(\d+) of (\d+) warm-up", message) == [(str(warmup["failed"]), str(warmup["requests"]))]
    assert "HTTP 503" in message and "no request was measured" in message
    assert found.stage["stoppedEarly"] and found.stage["requests"]["sent"] == 0
