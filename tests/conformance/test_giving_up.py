"""Clients that give up on a real vLLM, held against its own counters."""

from support.runs import run
from support.servers import real_server
from support.simulator import scrape


def test_vllm_frees_the_requests_of_clients_that_give_up_and_its_counters_match_the_totals(tmp_path):
    workload = {"promptTokens": 128, "outputTokens": 200, "giveUp": {"share": 0.5, "after": "1s"}}
    with real_server("vllm", tmp_path / "server.log") as url:
        before = scrape(url)
        found = run(tmp_path, url, stages=[{"concurrency": 6, "requests": 12}], workload=workload)
        after = scrape(url)
    counted = {name: value - before.get(name, 0) for name, value in after.items()}
    give_ups, totals = found.stage["giveUps"], found.target["totals"].values()
    print(give_ups, found.target["totals"], {name: n for name, n in counted.items() if name.endswith("_total") and n})
    assert give_ups["freed"]
    assert give_ups["wastedTokens"] < give_ups["unreadTokens"] / 10
    received = sum(part["outputTokens"] for part in totals)
    assert counted["vllm:generation_tokens_total"] == received + give_ups["wastedTokens"]
    answered = sum(part["requests"] - part.get("cutOff", 0) for part in totals)
    assert counted["vllm:request_success_total"] == answered
    assert (after["vllm:num_requests_running"], after["vllm:kv_cache_usage_perc"]) == (0, 0)
