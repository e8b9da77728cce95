"""Two latbench runs and one `vllm bench serve` run against each real server, which all the tests then read."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from support.benchmark_page import fill
from support.servers import real_server, server_path
from support.simulator import scrape

FIGURES = Path(__file__).parents[2] / "bench/conformance.json"
SERVERS = {
    "vLLM, Python": ("vllm", {}),
    "vLLM, Rust": ("vllm", {"VLLM_USE_RUST_FRONTEND": "1"}),
    "llama.cpp": ("llama", {}),
}
PROMPT_TOKENS, OUTPUT_TOKENS, REQUESTS = 256, 16, 8
STAGES = [
    {"name": "single", "concurrency": 1, "requests": REQUESTS},
    {"name": "batched", "concurrency": 4, "requests": REQUESTS},
]
TEMPLATE_TOKENS = 30  # latbench's prompt length includes the chat template, and vllm bench's does not


class Run(NamedTuple):
    kind: str
    warmed: dict  # latbench's result for a run with a warm-up
    target: dict  # and for one without, so that the server's sums over a stage cover exactly its requests
    counted: dict  # how far the server's counters moved over both
    vllm_bench: dict


def run_latbench(url, folder, warmup, stages):
    spec = {
        "targets": [{"name": "real", "url": url}],
        "workload": {"promptTokens": PROMPT_TOKENS, "outputTokens": OUTPUT_TOKENS},
        "load": {"warmup": warmup, "stages": stages},
    }
    manifest = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark", "metadata": {"name": "conformance"}}
    command = [Path(sys.executable).with_name("latbench"), "run", "-", "--output", folder]
    subprocess.run(command, input=json.dumps(manifest | {"spec": spec}), text=True)  # the tests judge the verdict
    return json.loads((folder / "result.json").read_text())["targets"][0]


def run_vllm_bench(url, folder, kind):
    flags = f"""bench serve --backend openai-chat --endpoint /v1/chat/completions --base-url {url} --model smol
    --dataset-name random --random-input-len {PROMPT_TOKENS - TEMPLATE_TOKENS} --random-output-len {OUTPUT_TOKENS}
    --num-prompts {REQUESTS} --max-concurrency 1 --ignore-eos --percentile-metrics ttft,tpot,itl,e2el
    --disable-tqdm --save-result --result-filename vllm-bench.json"""
    if kind == "llama":  # it closes a connection after a stream, and vllm bench loses the request that reuses it
        flags += " --header Connection=close"
    subprocess.run([server_path("vllm"), *flags.split(), "--tokenizer", server_path("model")], cwd=folder, check=True)
    return json.loads((folder / "vllm-bench.json").read_text())


@pytest.fixture(scope="session", params=SERVERS)
def server_name(request):
    return request.param


@pytest.fixture(scope="session")
def run(server_name, tmp_path_factory):
    kind, env = SERVERS[server_name]
    folder = tmp_path_factory.mktemp(kind)
    with real_server(kind, folder / "server.log", env=env) as url:
        before = scrape(url)
        warmed = run_latbench(url, folder / "warmed", "1s", [{"concurrency": 2, "requests": 2}])
        target = run_latbench(url, folder / "latbench", "0s", STAGES)
        counted = {name: value - before.get(name, 0) for name, value in scrape(url).items()}
        return Run(kind, warmed, target, counted, run_vllm_bench(url, folder, kind))


@pytest.fixture(scope="session")
def figures(request, server_name):
    """Collects one server's column of the docs' table, and writes it if no test has failed."""
    column = {}
    yield column
    if not request.session.testsfailed:
        stored = json.loads(FIGURES.read_text()) if FIGURES.exists() else {}
        stored[server_name] = column
        FIGURES.write_text(json.dumps(stored, indent=1) + "\n")
        rows = dict.fromkeys(row for cells in stored.values() for row in cells)
        body = [[row, *(cells.get(row, "") for cells in stored.values())] for row in rows]
        fill("conformance", [["latbench / the other", *stored], *body])


@pytest.fixture
def agree(figures):
    def check(what, ours, theirs, **tolerance):
        figures[what] = " / ".join(f"{round(value, 1):,g}" for value in (ours, theirs))
        assert ours == (pytest.approx(theirs, **tolerance) if tolerance else theirs), what

    return check
