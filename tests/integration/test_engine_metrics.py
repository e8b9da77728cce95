"""The engines other than vLLM: their metrics, and the guards and advice that rest on them."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from latbench.regression.files import read_result
from latbench.server_metrics import scrape as scraping
from latbench.server_metrics.scrape import Scraper
from latbench.server_metrics.series import increases_between
from latbench.verdict.diagnosis import diagnose, time_split
from support.exporter import exporter
from support.simulator import simulator

WORKLOAD = {"promptTokens": 50, "outputTokens": 5}


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(scraping, "TIMEOUT_S", 60)


@pytest.fixture(scope="module")
def sglang():
    with simulator("--engine", "sglang", "--max-num-seqs", 2, "--step-ms", 30) as url:
        yield url


def run(folder, url, load):
    objectives = [{"metric": "ttft", "percentile": 50, "max": "50ms"}]
    spec = {"targets": [{"name": "t", "url": url}], "workload": WORKLOAD, "objectives": objectives, "load": load}
    manifest = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark", "metadata": {"name": "engine"}}
    command = [sys.executable, "-m", "latbench", "run", "-", "-o", folder]
    subprocess.run(command, input=json.dumps(manifest | {"spec": spec}), text=True)
    return read_result(folder / "result.json").targets[0]


def test_a_queue_in_sglang_is_found_and_the_advice_names_its_flags(sglang, tmp_path):
    target = run(tmp_path, sglang, {"warmup": "0s", "maxAttempts": 1, "stages": [{"concurrency": 8, "requests": 16}]})
    # A busy machine can void a stage for a few milliseconds of uncertainty, which this queue far exceeds.
    stage = target.stages[0].model_copy(update={"valid": True, "passed": False})
    assert (target.setup.simulated, stage.server.requests, stage.server.output_tokens) == (True, 16, 80)
    assert max(time_split(stage)) == time_split(stage).queue_ms
    assert "(--max-running-requests, --chunked-prefill-size)" in " ".join(diagnose(stage, target.setup))


def test_a_search_is_refused_while_another_client_uses_sglang(sglang, tmp_path):
    with ThreadPoolExecutor() as pool:
        search = pool.submit(run, tmp_path, sglang, {"search": {"timeLimit": "2m"}})
        while not search.done():
            requests.post(f"{sglang}/v1/completions", json={"prompt": "a", "max_tokens": 3}, timeout=60)
    assert search.result().error.reason == "OtherTraffic"


def increases(answer):
    scraper = Scraper()
    with exporter(answer) as url:
        for _ in range(2):
            scraper.scrape({"pod": url})
    return increases_between(*scraper.series.pods["pod"].samples)


def test_the_first_preemptions_of_sglang_count_although_their_series_was_absent():
    before = "sglang:num_requests_total 5\n"
    bodies = iter([before, f'{before}sglang:num_retracted_requests_total{{tp_rank="0"}} 2\n'])
    assert increases(lambda _: next(bodies))["preemptions"] == 2


def test_tensorrt_llm_is_read_at_its_own_path_and_its_json_only_once():
    paths = []

    def answer(request):
        paths.append(request.path)
        if request.path == "/metrics":
            request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n[]")
            return None
        return f'trtllm_request_success_total{{finished_reason="stop"}} {4 * len(paths)}\n'

    assert increases(answer) == {"requests": 4}
    assert paths == ["/metrics", "/prometheus/metrics", "/prometheus/metrics"]
