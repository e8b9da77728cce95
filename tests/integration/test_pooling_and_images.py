"""Embeddings, Rerank and images through `latbench run`, against the simulator and its counters."""

import pytest

from support.runs import run
from support.simulator import scrape, simulator

LOAD = {"timingTolerance": {"absolute": "1s"}}  # these tests are about counts


@pytest.fixture(scope="module")
def url():
    with simulator("--slowdown", 0.1, "--max-images", 2, "--max-model-len", 2000) as url:
        yield url


def test_inputs_and_tokens_equal_the_servers_counters_and_are_priced(tmp_path, url):
    before = scrape(url)
    workload = {"api": "Rerank", "batchSize": 5, "promptTokens": 50}
    price = {"perMillionInputTokens": 0.02, "perMillionOutputTokens": 9}
    found = run(tmp_path, url, workload=workload, load=LOAD, target={"price": price})
    counted = {name: value - before.get(name, 0) for name, value in scrape(url).items()}
    totals, stage = found.target["totals"].values(), found.stage
    assert sum(part.get("inputs", 0) for part in totals) == counted["request_success_total"]
    assert sum(part["promptTokens"] for part in totals) == counted["prompt_tokens_total"]
    assert (stage["inputs"], stage["promptTokens"]["mean"]) == ({"total": 30, "mean": 5}, 250)
    assert stage["inputsPerSecond"] == pytest.approx(5 * stage["requestsPerSecond"], rel=1e-3)
    assert stage["inputTokensPerSecond"] == pytest.approx(250 * stage["requestsPerSecond"], rel=1e-3)
    assert stage["cost"]["perMillionInputTokens"] == pytest.approx(0.02)
    assert stage["server"]["otherRequests"] == 0
    assert stage.keys().isdisjoint(["ttftMs", "tpotMs", "itlMs", "outputTokens", "outputTokensPerSecond"])
    assert "Cost per million input tokens" in (found.folder / "report.html").read_text()


def test_the_tokens_of_images_are_reported(tmp_path, url):
    workload = {"promptTokens": 50, "outputTokens": 4, "images": {"count": 2, "width": 280, "height": 140}}
    found = run(tmp_path, url, workload=workload, load=LOAD)
    assert (found.stage["imageTokens"]["mean"], found.stage["promptTokens"]["mean"]) == (2 * 10 * 5, 150)
    assert "PromptLength" not in found.problems


def test_too_many_images_are_refused_before_any_load(tmp_path, url):
    found = run(tmp_path, url, workload={"images": {"count": 3, "width": 64}})
    assert (found.target["error"]["reason"], found.target["stages"]) == ("ImagesRefused", [])
    assert "took one image and refused 3 images of 64x64 pixels" in found.target["error"]["message"]


def test_preflight_names_the_api_that_the_model_has(tmp_path):
    with simulator("--task", "embed") as url:
        error = run(tmp_path, url).target["error"]
    assert error["reason"] == "WrongApi" and "set workload.api to Embeddings (" in error["message"]
