"""Embeddings, Rerank and images against real llama.cpp."""

import re

import pytest

from support.runs import run
from support.servers import real_server
from support.simulator import scrape

pytestmark = pytest.mark.timeout(1200)  # the first test may have to install the server
LOAD = {"timingTolerance": {"absolute": "1s"}}  # these tests are about counts


def total(found, name):
    return sum(part.get(name, 0) for part in found.target["totals"].values())


@pytest.mark.parametrize(
    ("kind", "workload"),
    [
        ("embed", {"api": "Embeddings"}),
        ("embed", {"api": "Embeddings", "extraBody": {"encoding_format": "float"}}),
        ("rerank", {"api": "Rerank", "extraBody": {"top_n": 2}}),
    ],
)
def test_inputs_and_their_tokens_equal_those_in_the_servers_log(tmp_path, kind, workload):
    """llama.cpp's /metrics leaves inputs out, and its log has a line for each."""
    lengths = {"promptTokens": {"distribution": "Uniform", "min": 30, "max": 60}, "batchSize": 3}
    with real_server(kind, log := tmp_path / "server.log") as url:
        found = run(tmp_path, url, workload=workload | lengths, load=LOAD)
    logged = [int(tokens) for tokens in re.findall(r"stop processing: n_tokens = (\d+)", log.read_text())]
    assert (found.code, total(found, "failed")) == (0, 0)
    assert (total(found, "inputs"), total(found, "promptTokens")) == (len(logged), sum(logged))
    assert found.stage["promptTokens"]["mean"] == found.stage["promptTokens"]["plannedMean"]


@pytest.mark.parametrize(
    ("kind", "api", "advised"),
    [("embed", "Chat", "Embeddings"), ("embed", "Rerank", "Embeddings"), ("rerank", "Chat", "Rerank")],
)
def test_preflight_names_the_api_that_the_model_has(tmp_path, kind, api, advised):
    with real_server(kind, tmp_path / "server.log") as url:
        error = run(tmp_path, url, workload={"api": api, "promptTokens": 64}).target["error"]
    assert error["reason"] == "WrongApi"
    assert advised in re.search(r"set workload.api to ([\w ]+)", error["message"])[1]


def test_image_tokens_are_the_encoders_and_totals_equal_the_counters(tmp_path):
    workload = {"promptTokens": 48, "outputTokens": 1, "extraBody": {"cache_prompt": False}}
    with real_server("vision", tmp_path / "server.log") as url:
        images = {"width": 128, "height": 96}
        stages = [{"concurrency": 1, "requests": 2}]
        found = run(tmp_path, url, stages=stages, workload=workload | {"images": images}, load=LOAD)
        counted = scrape(url)
    # Three rows of four patches, a token between the rows, and "[IMG_END]" as six tokens of text.
    assert found.stage["imageTokens"]["mean"] == 3 * 4 + 2 + 6
    assert total(found, "promptTokens") == counted["llamacpp:prompt_tokens_total"]


@pytest.mark.parametrize("kind", ["llama", "vllm"])
def test_a_text_only_model_gets_a_clear_error_before_any_load(tmp_path, kind):
    with real_server(kind, tmp_path / "server.log") as url:
        found = run(tmp_path, url, workload={"promptTokens": 48, "images": {"width": 64}})
    assert (found.target["error"]["reason"], found.target["stages"]) == ("ImagesRefused", [])
    assert "remove workload.images" in found.target["error"]["message"]
