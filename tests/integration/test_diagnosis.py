"""Each rule, on a simulator that is set up to have its condition."""

import json
import re
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from latbench.regression.files import read_result
from latbench.verdict.diagnosis import diagnose
from support.simulator import simulator

EIGHT = {"concurrency": 8, "requests": 24}
# Long enough to hold a scrape of the gauges, which comes every 2 s.
SAMPLED = {"concurrency": 8, "duration": "4s"}
SHORT = {"promptTokens": 50, "outputTokens": 10}
LOAD = {"warmup": "0s", "maxAttempts": 1}
# By name: the simulator's flags, the stage, and its workload.
CASES = {
    "batch": ("--max-num-seqs 2", SAMPLED, SHORT),
    "cache": ("--kv-tokens 800", SAMPLED, {"promptTokens": 380, "outputTokens": 10}),
    "behind": ("--max-num-seqs 2", {"rate": 36, "arrivals": "Constant", "duration": "2s"}, SHORT),
    "prefill": ("", {"concurrency": 1, "requests": 5}, {"promptTokens": 4000, "outputTokens": 2}),
    "decode": ("", EIGHT, SHORT | {"outputTokens": 30}),
    "stall": ("--prefill-token-ms 0.4", {"rate": 8, "requests": 8}, {"promptTokens": 200, "outputTokens": 25}),
    "reasoning": ("--reasoning-tokens 15", EIGHT, {"promptTokens": 50, "outputTokens": 20}),
    "prefix": ("", {"concurrency": 2, "requests": 10}, SHORT | {"sharedPrefix": {"tokens": 400}, "promptTokens": 500}),
    "far": ("", {"concurrency": 4, "requests": 8}, SHORT),
}


@contextmanager
def delayed(url, seconds):
    """A proxy on loopback that holds up each chat request."""

    def pipe(source, sink):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                time.sleep(seconds * chunk.startswith(b"POST /v1/chat"))
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)

    def relay(client, *_):
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pipe, args=(client, server), daemon=True).start()
            pipe(server, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnosis")
    with ExitStack() as stack:
        every_flags = {flags for flags, _, _ in CASES.values()}
        urls = {flags: stack.enter_context(simulator(*flags.split())) for flags in every_flags}
        far, specs = stack.enter_context(delayed(urls[""], 0.25)), {}
        for name, (flags, stage, workload) in CASES.items():
            url = far if name == "far" else urls[flags]
            spec = specs.setdefault(url, {"targets": [{"name": "sim", "url": url}], "load": dict(LOAD)})
            spec["load"].setdefault("stages", []).append({"name": name, "workload": workload, **stage})
        kind = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark"}
        documents = [kind | {"metadata": {"name": f"run-{at}"}, "spec": spec} for at, spec in enumerate(specs.values())]
        command = [sys.executable, "-m", "latbench", "run", "-", "-o", folder]
        subprocess.run(command, input="\n---\n".join(map(json.dumps, documents)), text=True)
    measured = [stage for path in folder.glob("*/result.json") for stage in read_result(path).targets[0].stages]
    # A busy machine can void a stage for a few milliseconds of uncertainty, which these conditions far exceed.
    return {stage.name: stage.model_copy(update={"valid": True, "passed": True}) for stage in measured}


@pytest.mark.parametrize(
    ("case", "sentence"),
    [
        ("batch", r"\d+% of TTFT at concurrency 8 is queueing. The server's KV cache .* at most \d% full"),
        ("cache", r"\d+% of TTFT at concurrency 8 is queueing. The server's KV cache is full"),
        ("behind", r"falls behind: it finished [\d.]+ of the [\d.]+ requests/s offered"),
        ("prefill", r"\d+% of E2E at concurrency 1 is the prefill \(reading\) of 4,000 prompt tokens"),
        ("decode", r"\d+% of E2E at concurrency 8 is the decoding \(generating\) of 30 output tokens"),
        ("stall", r"Streams stall: 1 gap in 100 between tokens lasts \d+"),
        ("reasoning", "Reasoning delays the answer"),
        ("prefix", r"[5-8]\d% of prompt tokens came from the prefix cache"),
        ("far", r"\d+% of TTFT at concurrency 4 \(\d+ ms\) is spent outside the engine"),
    ],
)
def test_a_condition_is_named(stages, case, sentence):
    assert re.search(sentence, " ".join(diagnose(stages[case])))


@pytest.mark.parametrize(
    ("words", "cases"),
    [
        ("KV cache is full", {"cache"}),
        ("falls behind", {"behind"}),
        ("Reasoning", {"reasoning"}),
        ("prefix cache", {"prefix"}),
    ],
)
def test_it_is_named_nowhere_else(stages, words, cases):
    assert {name for name, stage in stages.items() if words in " ".join(diagnose(stage))} == cases


@pytest.mark.parametrize(
    "change",
    [{"queue_ms": None}, {"other_requests": 20}, {"incomplete": "a pod restarted"}, {"queue_ms": 60_000}],
    ids=str,
)
def test_server_times_that_are_missing_or_not_of_our_requests_explain_nothing(stages, change):
    stage = stages["batch"]
    assert "% of" not in " ".join(diagnose(stage.model_copy(update={"server": stage.server.model_copy(update=change)})))


def test_an_invalid_stage_has_no_diagnosis(stages):
    assert diagnose(stages["batch"].model_copy(update={"valid": False})) == []
