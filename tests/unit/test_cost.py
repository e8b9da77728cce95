import random

import pytest

from latbench.result.capacity import Capacity
from latbench.result.run import Fault, Setup, Tally, TargetResult
from latbench.result.stage import GiveUps, Moment, ObjectiveOutcome, Problem
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Price
from latbench.verdict.budget import request_cost
from latbench.verdict.cost import Offer, break_even, cheapest_by_rate, stage_cost
from latbench.verdict.ranking import compare_targets
from support.figures import stage_at

TOKENS = {"perMillionInputTokens": 0.1, "perMillionOutputTokens": 0.4}


@pytest.mark.parametrize(
    ("price", "setup", "per_million", "per_thousand"),
    [
        ({"perGpuHour": 3.6}, {}, 1, 0.1),
        ({"perGpuHour": 3.6}, {"replicas": 3, "gpus_per_replica": 2}, 6, 0.6),
        ({"perGpuHour": 3.6, "gpus": 4}, {"replicas": 3, "gpus_per_replica": 2}, 4, 0.4),
        (TOKENS, {}, 1.2, 0.12),
        ({"perRequest": 0.002}, {}, 20, 2),
        ({"perGpuHour": 3.6, "perRequest": 0.002, **TOKENS}, {}, 22.2, 2.22),
        ({"perGpuHour": 0}, {}, 0, 0),
    ],
)
def test_every_kind_of_price_gives_the_same_two_figures(price, setup, per_million, per_thousand):
    cost = stage_cost(stage_at(10), Price(**price), Setup(**setup))
    assert (cost.per_million_output_tokens, cost.per_thousand_requests) == (per_million, per_thousand)


@pytest.mark.parametrize(
    ("cached_price", "hit_rate", "per_million"), [(1, 0.75, 3.25), (1, None, 10), (None, 0.75, 10)]
)
def test_cached_tokens_have_their_own_price_in_a_stage_and_in_the_spend(cached_price, hit_rate, per_million):
    price = Price(per_million_input_tokens=10, per_million_cached_input_tokens=cached_price)
    cost = stage_cost(stage_at(prompt=1000, cache_hit_rate=hit_rate), price, Setup())
    assert cost.per_thousand_requests == per_million
    half = Tally(requests=1, prompt_tokens=500_000, cached_tokens=hit_rate and round(hit_rate * 500_000))
    assert request_cost(price, half + half) == per_million


def test_there_is_no_cost_without_a_price_a_throughput_or_the_priced_tokens():
    assert stage_cost(stage_at(), None, Setup()) is None
    assert stage_cost(stage_at(), Price(gpus=2), Setup()) is None
    assert stage_cost(stage_at(requests_per_second=0), Price(per_gpu_hour=1), Setup()) is None
    assert stage_cost(stage_at(prompt_tokens=None), Price(**TOKENS), Setup()) is None


def test_an_autoscaled_target_pays_for_the_replicas_that_it_had():
    idle = {"at_seconds": 0, "sent_per_second": 0, "failed_per_second": 0, "output_tokens_per_second": 0}
    stage = stage_at(timeline=[Moment(**idle, in_flight=0, replicas=count) for count in (1, 3)])
    assert stage_cost(stage, Price(per_gpu_hour=3.6), Setup(replicas=1)).per_thousand_requests == 0.2


def test_the_cheapest_by_rate_and_the_break_even_agree_with_pricing_each_rate():
    for seed in range(100):
        draw = random.Random(seed)
        pools = [Offer(name, 0, draw.uniform(1, 9), draw.uniform(2, 30), scales=True) for name in "ab"]
        hosted = Offer("api", draw.uniform(0.1, 2), 0, float("inf"), scales=False)
        offers = [*pools, hosted]
        ranges = cheapest_by_rate(offers, 100)
        assert [0, *(part.to_per_second for part in ranges[:-1])] == [part.from_per_second for part in ranges]
        for part in ranges:
            for share in (0.02, 0.5, 0.98):
                rate = part.from_per_second + share * (part.to_per_second - part.from_per_second)
                assert min(offers, key=lambda offer: offer.cost_per_s(rate)).name == part.target
        rates = (step / 50 for step in range(1, 3000))
        first = next((rate for rate in rates if pools[0].cost_per_s(rate) <= hosted.cost_per_s(rate)), None)
        assert break_even(pools[0], hosted) == (first and pytest.approx(first, abs=0.02))


def searched(name, rate, limited_by="Server", measured=None, **setup):
    found = Capacity(
        rate=rate, stage="best", limited_by=limited_by, tolerance=0.05, message="m", probes=5, load_seconds=1
    )
    stages = [stage_at(measured or rate, name="best")]
    return TargetResult(name=name, capacity=found, stages=stages, setup=Setup(**{"gpus_per_replica": 1} | setup))


def compare(prices, targets, **spec):
    prices = {
        name: {"perGpuHour": price} if isinstance(price, int | float) else price for name, price in prices.items()
    }
    listed = [{"name": name, "url": "http://llm", "price": price} for name, price in prices.items()]
    return compare_targets(BenchmarkSpec.model_validate({"targets": listed, **spec}), targets)


POOLS = [searched("small", 10), searched("big", 40)]


def test_the_recommendation_flips_when_the_prices_do():
    found = compare({"small": 1.5, "big": 3.6}, POOLS)
    assert found.recommendation == (
        "big is the cheapest that meets the objectives at capacity. "
        "big costs 0.025 per 1,000 requests (range 0.0238 to 0.0263). "
        "small costs 0.0417 per 1,000 requests (range 0.0397 to 0.0439)."
    )
    assert [(part.target, part.to_per_second) for part in found.cheapest_by_rate[:1]] == [("small", 16)]
    assert compare({"small": 0.5, "big": 3.6}, POOLS).winner == "small"


def test_at_a_low_expected_rate_whole_replicas_favour_the_small_gpu():
    found = compare({"small": 1, "big": 3}, POOLS, demand={"rate": 12})
    assert [(it.name, it.rank, it.replicas, it.monthly_cost) for it in found.ranking] == [
        ("small", 1, 2, 1460),
        ("big", 2, 1, 2190),
    ]
    assert found.recommendation.endswith(
        "at 12 requests/s. small costs 1,460 a month on 2 replicas. big costs 2,190 a month on 1 replica."
    )


@pytest.mark.parametrize(("rate", "headroom", "replicas"), [(24, 0.2, 3), (24.1, 0.2, 4), (28.5, 0, 3), (3, 0.9, 3)])
def test_replicas_keep_the_headroom_free(rate, headroom, replicas):
    target = searched("a", 30, replicas=3, gpus_per_replica=2)
    [standing] = compare({"a": 1}, [target], demand={"rate": rate, "headroom": headroom}).ranking
    assert (standing.replicas, standing.monthly_cost) == (replicas, replicas * 2 * 730)


def test_costs_within_the_searches_tolerance_tie():
    found = compare({"small": 1, "big": 4.2, "dear": 9}, [*POOLS, searched("dear", 40)])
    assert (found.winner, found.tied, [it.rank for it in found.ranking]) == (None, ["small", "big"], [1, 1, 3])
    assert "cannot tell them apart" in found.recommendation


def test_a_replica_count_that_hangs_on_the_tolerance_ties():
    prices, targets = {"a": 1, "b": 1.5}, [searched("a", 10), searched("b", 40)]
    assert compare(prices, targets, demand={"rate": 7.9}).tied == ["a", "b"]
    assert compare(prices, targets, demand={"rate": 7}).winner == "a"


def test_self_hosting_beats_a_hosted_api_from_its_break_even_rate():
    prices, targets = {"small": 7.2, "big": 3.6, "api": TOKENS}, [*POOLS, searched("api", 2, "Cap")]
    low, high = (compare(prices, targets, demand={"rate": rate}) for rate in (5, 20))
    assert (low.winner, high.winner) == ("api", "big")
    assert low.ranking[0].monthly_cost == pytest.approx(5 * 0.00012 * 730 * 3600)
    even = {it.name: it.break_even_per_second for it in low.ranking}
    assert even == {"api": None, "big": pytest.approx(0.001 / 0.00012), "small": None}
    assert "api was tested only up to 2 requests/s; check its rate limits" in low.notes


def test_a_hosted_api_is_not_recommended_past_the_limit_that_it_showed():
    found = compare({"big": 99, "api": TOKENS}, [POOLS[1], searched("api", 2)], demand={"rate": 5})
    assert (found.winner, found.ranking[1].unranked) == ("big", "it meets the objectives only up to 2 requests/s")


def test_a_tie_with_a_hosted_api_near_its_limit_says_that_it_may_not_serve_the_demand():
    found = compare({"big": 99, "api": TOKENS}, [POOLS[1], searched("api", 10)], demand={"rate": 7.99})
    assert found.tied == ["api", "big"] and "api, which may not serve the demand" in found.ranking[1].explanation


def test_a_search_gives_its_rate_but_conversations_give_their_measured_requests():
    targets = [searched("a", 2, measured=6)]
    assert compare({"a": 1}, targets).ranking[0].capacity_per_second == 2
    assert compare({"a": 1}, targets, workload={"conversation": {"turns": 3}}).ranking[0].capacity_per_second == 6


def test_clients_that_gave_up_are_not_priced_as_whole_replies():
    target = searched("a", 10, measured=5)
    target.capacity_stage.give_ups = GiveUps.model_construct()
    assert compare({"a": 1}, [target]).ranking[0].capacity_per_second == 5


def test_without_a_search_the_best_sound_stage_is_a_lower_bound():
    few = ObjectiveOutcome(metric="ttft", percentile=99, max_ms=9, met=True, samples=20, enough_samples=False)
    stages = [
        stage_at(5),
        stage_at(10),
        stage_at(20, problems=[Problem(kind="OtherTraffic", effect="NotComparable", message="shared")]),
        stage_at(30, objectives=[few]),
        stage_at(40, passed=False),
        stage_at(50, judged=False),
    ]
    found = compare({"a": 1}, [TargetResult(name="a", stages=stages, setup=Setup(simulated=True))])
    assert (found.ranking[0].stage, found.ranking[0].lower_bound) == ("rate-10", True)
    assert "lower bound" in found.notes[0]
    assert found.recommendation.startswith("Simulated")
    assert "judged by the loads tested" in found.recommendation


def test_stages_with_other_lengths_stay_out_of_the_ranking():
    load = {"stages": [{"name": "long", "rate": 5}, {"name": "short", "rate": 50, "workload": {"outputTokens": 1}}]}
    target = TargetResult(name="a", stages=[stage_at(5, name="long"), stage_at(50, name="short")])
    assert compare({"a": 1}, [target], load=load).ranking[0].stage == "long"


def test_each_target_without_a_rank_has_its_reason():
    crashed = TargetResult(name="oom", error=Fault(reason="OOMKilled", message="it ran out of memory"))
    slow = TargetResult(name="slow", stages=[stage_at(passed=False)])
    found = compare({"oom": 1, "slow": 1, "big": None}, [crashed, slow, POOLS[1]])
    reasons = {"oom": "it ran out of memory", "slow": "no stage passed", "big": "it has no price"}
    assert (found.winner, {it.name: it.unranked for it in found.ranking}) == (None, reasons)


def test_without_prices_searches_are_ranked_by_capacity_and_stages_not_at_all():
    assert compare({"small": None, "big": None}, POOLS).recommendation.startswith("big has the highest capacity")
    assert compare({"a": None}, [TargetResult(name="a", stages=[stage_at()])]) is None


def test_differences_other_than_the_gpu_are_pointed_out():
    same = {"server": "vLLM", "image": "vllm:1", "gpu_memory_mib": 81920}
    a100 = searched(
        "a100",
        10,
        gpu_product="NVIDIA-A100-SXM4-80GB",
        args=["m", "--max_num_seqs=64"],
        cache_config={"block_size": "16", "num_gpu_blocks": "1"},
        **same,
    )
    h100 = searched(
        "h100",
        20,
        gpu_product="NVIDIA-H100-80GB-HBM3",
        args=["m", "--quantization", "fp8", "--max-num-seqs", "64"],
        cache_config={"block_size": "64", "num_gpu_blocks": "2"},
        **same,
    )
    h100.stages = [stage_at(20, name="best", prompt=810, output=60)]
    assert compare({"a100": 1, "h100": 3}, [a100, h100]).differences == [
        "arguments: none of these (a100); --quantization fp8 (h100)",
        "the engine's batch defaults, which follow GPU memory: "
        "--max-num-batched-tokens 2048 (a100); --max-num-batched-tokens 8192 (h100)",
        "block_size: 16 (a100); 64 (h100)",
        "mean output tokens: 100 (a100); 60 (h100)",
    ]
    assert compare({"small": 1, "big": 1}, POOLS).differences == []


def test_a_class_s_objective_counts_as_one_and_needs_its_samples():
    def ranked(samples):
        fields = {"metric": "ttft", "percentile": 95, "max_ms": 1, "met": True}
        goal = ObjectiveOutcome(**fields, samples=samples, enough_samples=samples >= 59)
        stage = stage_at(classes=[stage_at(name="chat", objectives=[goal])])
        return compare({"a": 1}, [TargetResult(name="a", stages=[stage])])

    assert "too few requests" in ranked(10).ranking[0].unranked
    assert not any("no objectives" in note for note in ranked(100).notes)


@pytest.mark.parametrize(("kind", "rank"), [("OtherTraffic", None), ("ShortWarmup", 1)])
def test_of_a_search_s_failing_probes_only_one_with_other_traffic_costs_it_its_rank(kind, rank):
    target = searched("a", 10)
    problem = Problem(kind=kind, effect="NotComparable", message="m")
    target.stages.append(stage_at(11, passed=False, problems=[problem]))
    assert compare({"a": 1}, [target]).ranking[0].rank == rank


def test_an_interrupted_search_is_not_ranked_and_the_recommendation_says_that_it_is_left_out():
    found = compare({"small": 1, "big": 1}, [POOLS[0], searched("big", 40, "Interrupted")])
    assert [(standing.name, standing.rank) for standing in found.ranking] == [("small", 1), ("big", None)]
    assert (found.winner, found.undecided) == (None, ["big"])
    assert found.recommendation.startswith("There is no winner, as big could not be measured in full")


@pytest.mark.parametrize(("finished", "winner", "undecided"), [(2, "cheap", None), (1, None, ["dear"])])
def test_a_cancelled_comparison_has_a_winner_only_if_every_stage_had_finished(finished, winner, undecided):
    prices = {"cheap": 1, "dear": 10}
    listed = [{"name": name, "url": "http://llm", "price": {"perGpuHour": price}} for name, price in prices.items()]
    spec = BenchmarkSpec.model_validate({"targets": listed, "load": {"stages": [{"rate": 5}, {"rate": 10}]}})
    stages = [stage_at(rate, name=f"rate-{rate}") for rate in (5, 10)]
    targets = [TargetResult(name="cheap", stages=stages), TargetResult(name="dear", stages=stages[:finished])]
    found = compare_targets(spec, targets, cancelled=True)
    assert (found.winner, found.undecided) == (winner, undecided)


def test_a_range_of_rates_that_is_narrower_than_the_capacities_error_is_not_reported():
    def cheapest(rate_of_b, demand=5):
        found = compare({"a": 1, "b": 2.1}, [searched("a", 10), searched("b", rate_of_b)], demand={"rate": demand})
        return [(part.target, round(part.to_per_second, 2)) for part in found.cheapest_by_rate]

    assert cheapest(23)[:2] == [("a", 16), ("b", 18.4)]
    assert [name for name, _ in cheapest(20.2)] == ["a"], "b wins only from 16 to 16.16, and so on"
    assert cheapest(20.2, demand=16.1)[:2] == [("a", 16), ("b", 16.16)], "or it would contradict the ranking"
