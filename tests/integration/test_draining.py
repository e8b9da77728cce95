"""A stage says so when the server may still be working on requests that the stage before it gave up on."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from latbench.analysis.coverage import drain_problem
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import Batch
from support.scripted import Handler, events_for, scripted

# In a process of its own, since Locust patches it. A short limit spares the test 35 s of waiting for the server.
MEASURE = """
import runpy
from latbench.runner import target_monitor
target_monitor.MAX_UNCHANGED_S = 0.5
runpy.run_module("support.pods_site", run_name="__main__")
"""
HANGING_TOKENS = 7


@contextmanager
def server_that_hangs_once(monkeypatch, has_metrics, keeps_working):
    """It never answers the first stage's request, and may count it as running for ever."""
    has_hung, is_over = threading.Event(), threading.Event()

    def reply(handler, body):
        if body.get("max_tokens", body.get("max_completion_tokens")) == HANGING_TOKENS and not has_hung.is_set():
            has_hung.set()
            is_over.wait()
        handler.stream(events_for(body))

    answer_get = Handler.do_GET

    def answer_metrics(handler):
        if handler.path != "/metrics":
            return answer_get(handler)
        running = int(keeps_working and has_hung.is_set())
        text = f"vllm:num_requests_running {running}\nvllm:num_requests_waiting 0\n".encode()
        return handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(text), text))

    if has_metrics:
        monkeypatch.setattr(Handler, "do_GET", answer_metrics)
    with scripted(reply) as server:
        try:
            yield server
        finally:
            is_over.set()


def drain_problems(url, tests_folder):
    """The effect of each problem about draining, for each of three stages."""
    stages = [{"name": name, "concurrency": 1, "requests": 1} for name in ("hangs", "follows", "last")]
    spec = {
        "targets": [{"name": "t", "url": url}],
        "workload": {"promptTokens": 16, "outputTokens": HANGING_TOKENS},
        "load": {"stages": stages, "warmup": "0s", "timeout": "1s", "maxAttempts": 1},
    }
    command = [sys.executable, "-c", MEASURE, json.dumps(spec), json.dumps({"urls": [url]})]
    measured = json.loads(subprocess.check_output(command, cwd=tests_folder, timeout=120))["stages"]
    assert [error["kind"] for error in measured[0]["errors"]] == ["Timeout"]
    return [
        {problem["kind"]: problem["effect"] for problem in stage["problems"] if "Drain" in problem["kind"]}
        for stage in measured
    ]


def test_a_stage_that_starts_on_a_server_with_requests_left_over_is_not_comparable(monkeypatch, pytestconfig):
    with server_that_hangs_once(monkeypatch, has_metrics=True, keeps_working=True) as server:
        assert drain_problems(server.url, pytestconfig.rootpath / "tests") == [{}, {"NotDrained": "NotComparable"}, {}]


def test_a_server_with_no_metrics_cannot_show_that_it_has_drained(monkeypatch, pytestconfig):
    with server_that_hangs_once(monkeypatch, has_metrics=False, keeps_working=True) as server:
        assert drain_problems(server.url, pytestconfig.rootpath / "tests") == [{}, {"DrainUnknown": "Note"}, {}]


def test_a_server_that_drops_the_requests_that_were_given_up_raises_no_problem(monkeypatch, pytestconfig):
    with server_that_hangs_once(monkeypatch, has_metrics=True, keeps_working=False) as server:
        assert drain_problems(server.url, pytestconfig.rootpath / "tests") == [{}, {}, {}]


@pytest.mark.parametrize(("error_kind", "is_unknown"), [("Timeout", True), ("CutOff", True), ("HTTP 500", False)])
def test_only_a_request_that_latbench_gave_up_on_can_still_be_running(error_kind, is_unknown):
    previous = RecordStore(workers=1)
    previous.add(0, Batch(errors=[(1, error_kind, 1, "example")]))
    problem = drain_problem(previous, left_in_flight=None)
    assert (problem and problem.kind) == ("DrainUnknown" if is_unknown else None)
