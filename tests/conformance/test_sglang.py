"""latbench against SGLang's own server, with a real model on a CPU."""

import json
import subprocess
import sys

import pytest

from latbench.engines import SGLANG_LAUNCH
from latbench.regression.files import read_result
from latbench.verdict.diagnosis import diagnose
from support.servers import real_server
from support.simulator import scrape

pytestmark = pytest.mark.timeout(1200)  # the first test may have to install the server


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """The target's result, and how far the server's counters moved. Of six requests, four wait."""
    folder = tmp_path_factory.mktemp("sglang")
    flags = ["--max-running-requests=2"]
    with real_server("sglang", folder / "server.log", *flags, env=SGLANG_LAUNCH.probe_env) as url:
        spec = {
            "targets": [{"name": "real", "url": url}],
            "workload": {"promptTokens": 48, "outputTokens": 4},
            "objectives": [{"metric": "ttft", "percentile": 50, "max": "1ms"}],
            "load": {
                "warmup": "0s",
                "maxAttempts": 1,
                # The model computes on the cores that the worker also needs.
                "timingTolerance": {"absolute": "100ms"},
                "stages": [{"concurrency": 6, "requests": 12}],
            },
        }
        manifest = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark", "metadata": {"name": "sglang"}}
        command = [sys.executable, "-m", "latbench", "run", "-", "--output", folder]
        before = scrape(url)
        subprocess.run(command, input=json.dumps(manifest | {"spec": spec}), text=True)  # the tests judge the verdict
        counted = {name: value - before.get(name, 0) for name, value in scrape(url).items()}
    return read_result(folder / "result.json").targets[0], counted


def test_the_engine_its_version_and_its_context_are_found(measured):
    setup = measured[0].setup
    assert (setup.server, setup.server_version, setup.max_model_len) == ("SGLang", "1.0.1", 2048)


def test_totals_with_preflight_equal_the_servers_counters(measured):
    target, counted = measured
    ours = target.totals.everything
    names = ["num_requests_total", "prompt_tokens_total", "generation_tokens_total"]
    assert [ours.requests, ours.prompt_tokens, ours.output_tokens] == [counted[f"sglang:{name}"] for name in names]


def test_the_servers_figures_are_of_the_stages_requests(measured):
    [stage] = measured[0].stages
    server = stage.server
    assert (server.requests, server.output_tokens, server.other_requests) == (12, 48, 0)
    assert server.decode_ms == pytest.approx(server.e2e_ms - server.ttft_ms, rel=0.01)
    assert server.queue_ms + server.prefill_ms <= server.ttft_ms <= stage.ttft_ms.mean


def test_the_advice_for_a_queue_names_sglangs_flags(measured):
    target, _ = measured
    assert "--max-running-requests" in " ".join(diagnose(target.stages[0], target.setup))
