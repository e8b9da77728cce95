"""latbench's counts and times against those of real servers and of `vllm bench serve`. Needs a quiet machine."""

import pytest

pytestmark = pytest.mark.timeout(1200)  # the first test of a server may have to install it


def total(run, name):
    return sum(part[name] for target in (run.warmed, run.target) for part in target["totals"].values())


def test_every_request_succeeds_and_every_stage_is_valid(run):
    assert total(run, "failed") == 0
    assert [(stage["valid"], stage["passed"]) for stage in run.target["stages"]] == [(True, True)] * 2


def test_totals_with_preflight_and_warmup_equal_the_servers_counters(run, agree):
    assert run.warmed["totals"]["warmup"]["requests"] > 0
    if run.kind == "vllm":
        agree("Requests / server's counter", total(run, "requests"), run.counted["request_success_total"])
        prompt, output = run.counted["prompt_tokens_total"], run.counted["generation_tokens_total"]
        agree("Prompt tokens / server's counter", total(run, "promptTokens"), prompt)
    else:
        output = run.counted["llamacpp:tokens_predicted_total"]
    agree("Output tokens / server's counter", total(run, "outputTokens"), output)


def test_lengths_are_the_ones_asked_for(run, agree):
    for stage in run.target["stages"]:
        prompt, output = stage["promptTokens"], stage["outputTokens"]
        agree("Mean prompt length / asked for", prompt["mean"], prompt["plannedMean"], rel=0.01)
        agree("Mean reply length / asked for", output["mean"], output["plannedMean"])


def test_no_prompt_finds_its_text_in_the_cache(run, agree):
    if run.kind == "vllm":
        assert run.counted["prefix_cache_queries_total"] == total(run, "promptTokens")
        agree("Cached tokens planned / server's counter", 0, run.counted["prefix_cache_hits_total"])
    else:
        # llama.cpp counts the prompt tokens that it computed, and caches by the token: the chat template's
        # opening, which all requests share, is always found.
        cached = total(run, "promptTokens") - run.counted["llamacpp:prompt_tokens_total"]
        assert 0 <= cached / total(run, "requests") <= 30


@pytest.mark.parametrize("metric", ["ttft", "itl", "e2e"])
def test_means_agree_with_the_servers_sums_over_each_stage(run, agree, metric):
    if run.kind == "llama" and metric != "itl":
        pytest.skip("llama.cpp keeps no such sum")
    # A server's clock starts after it has read and parsed the request.
    tolerance = {"rel": 0.03} if metric == "itl" else {"rel": 0.02, "abs": 5}
    for stage in run.target["stages"]:
        what = f"Mean {metric.upper()}, {stage['name']} / server's sums"
        if run.kind == "llama":  # a reply has one gap fewer than it has tokens
            theirs_ms = stage["server"]["decodePerTokenMs"] * stage["outputTokens"]["total"] / stage["itlMs"]["count"]
        else:
            theirs_ms = stage["server"][f"{metric}Ms"]
        agree(what, stage[f"{metric}Ms"]["mean"], theirs_ms, **tolerance)


@pytest.mark.parametrize(("ours", "theirs"), [("ttft", "ttft"), ("tpot", "tpot"), ("e2e", "e2el")])
def test_means_agree_with_vllm_bench(run, agree, ours, theirs):
    # These are two runs. A scripted step takes the same time in both; a real model on a CPU does not.
    tolerance = {"rel": 0.03, "abs": 3 if ours == "ttft" else 0} if run.kind == "vllm" else {"rel": 0.15}
    assert run.vllm_bench["failed"] == 0
    mean_ms = run.target["stages"][0][f"{ours}Ms"]["mean"]
    agree(
        f"Mean {ours.upper()}, single / `vllm bench serve`", mean_ms, run.vllm_bench[f"mean_{theirs}_ms"], **tolerance
    )
