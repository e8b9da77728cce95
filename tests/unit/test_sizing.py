"""What a comparison may conclude: which loads size a fleet, and when it names a winner."""

import heapq
import random

import pytest

from latbench.report import answer, ranking
from latbench.report.views import run_view
from latbench.result.capacity import Capacity
from latbench.result.run import Fault, Setup, TargetResult
from latbench.result.stage import Problem, Requests, StageLoad
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.build import build_result
from latbench.verdict.cost import Offer, break_even
from support.figures import stage_at

GPU = {"perGpuHour": 1, "gpus": 1}
HOSTED = {"perRequest": 0.00001}
FAILING = {"requests": Requests(planned=100, sent=100, succeeded=50, failed=50)}
INVALID = {"valid": False, "problems": [Problem(kind="LateReads", effect="Invalid", message="reads were late")]}


def result_of(prices, targets, **spec):
    listed = [{"name": name, "url": "http://llm", "price": price} for name, price in prices.items()]
    return build_result("c", BenchmarkSpec.model_validate({"targets": listed, **spec}), targets)


def compare(prices, targets, **spec):
    return result_of(prices, targets, **spec).comparison


def searched(name, rate, stage=None, **capacity):
    fields = {"rate": rate, "stage": "best", "limited_by": "Server", "tolerance": 0.05, "message": "m"} | capacity
    found = Capacity(**fields, probes=5, load_seconds=1)
    return TargetResult(name=name, capacity=found, stages=[stage or stage_at(rate, name="best")])


def staged(name, *stages, **fields):
    return TargetResult(name=name, stages=list(stages), **fields)


def closed_loop(rate, **fields):
    return stage_at(rate, load=StageLoad(concurrency=4), **fields)


@pytest.mark.parametrize(
    ("target", "cure"),
    [
        (searched("a", None, closed_loop(8, name="best"), concurrency=4), "load.search.by: Rate"),
        (staged("a", closed_loop(8)), "add stages with a rate"),
    ],
)
def test_a_closed_loop_sizes_no_fleet(target, cure):
    found = compare({"a": GPU}, [target], demand={"rate": 20})
    [standing] = found.ranking
    assert (found.winner, standing.rank, standing.replicas, standing.monthly_cost) == (None, None, None, None)
    assert cure in found.recommendation


def test_a_closed_loop_is_ranked_at_capacity_but_gives_no_figure_for_a_rate():
    found = compare({"a": GPU, "api": HOSTED}, [staged("a", closed_loop(8)), staged("api", closed_loop(8))])
    assert [standing.rank for standing in found.ranking] == [1, 2]
    assert (found.cheapest_by_rate, found.ranking[1].break_even_per_second) == (None, None)


def test_a_fleet_is_sized_by_random_arrivals_below_any_rate_that_failed():
    evenly = stage_at(9, load=StageLoad(rate=9, arrivals="Constant"))
    target = staged("a", closed_loop(12), evenly, stage_at(5), stage_at(6, **FAILING), stage_at(7))
    [standing] = compare({"a": GPU}, [target], demand={"rate": 20}).ranking
    assert (standing.stage, standing.replicas) == ("rate-5", 5)


def test_a_fleet_sized_by_even_arrivals_says_so():
    target = staged("a", stage_at(9, load=StageLoad(rate=9, arrivals="Constant")))
    assert "20 evenly spaced requests/s" in compare({"a": GPU}, [target], demand={"rate": 20}).recommendation


def test_a_fleet_keeps_free_what_the_capacity_may_be_off_by():
    [standing] = compare({"a": GPU}, [searched("a", 10, tolerance=0.5)], demand={"rate": 20}).ranking
    assert standing.replicas == 4


def p90_wait_s(rate, replicas, slots):
    """Poisson arrivals, dealt in turn to replicas that each serve so many requests at once, in half a second."""
    draw, now, waits = random.Random(1), 0, []
    free_at = [[0.0] * slots for _ in range(replicas)]
    for number in range(4000):
        now += draw.expovariate(rate)
        replica = free_at[number % replicas]
        start = max(now, replica[0])
        heapq.heapreplace(replica, start + 0.5)
        waits.append(start - now)
    return sorted(waits)[3600]


@pytest.mark.parametrize("slots", [2, 8])
@pytest.mark.parametrize("measured", [1, 4, 8])
def test_a_fleet_passes_at_the_rate_that_it_was_sized_for(measured, slots):
    limit_s, most = 0.17, measured * slots / 0.5
    rates = (most * step / 20 for step in range(19, 0, -1))
    capacity = next(rate for rate in rates if p90_wait_s(rate, measured, slots) <= limit_s)
    offer = Offer("a", 0, 1, 0.8 * capacity / measured, scales=True, measured_replicas=measured)
    for replicas in (1, 2, 3, 12):
        rate = offer.serves_per_s(replicas)
        assert (offer.replicas(rate), offer.replicas(rate * 1.01)) == (replicas, replicas + 1)
        assert p90_wait_s(rate, replicas, slots) <= limit_s


def test_a_fleet_breaks_even_only_at_a_size_that_serves_that_rate():
    own, hosted = Offer("a", 0, 6, 10, scales=True, measured_replicas=4), Offer("api", 1, 0, 1e9, scales=False)
    assert break_even(own, hosted) == 18


@pytest.mark.parametrize(
    "rival",
    [
        TargetResult(name="b", error=Fault(reason="Unreachable", message="refused")),
        staged("b", stage_at(5, **INVALID)),
        staged("b", stage_at(5, problems=[Problem(kind="NoUsage", effect="NotComparable", message="m")])),
        staged(
            "b", stage_at(5, problems=[Problem(kind="OtherTraffic", effect="NotComparable", message="m")], **FAILING)
        ),
        staged("b", stage_at(5), gpu_count_unknown=True),
        searched("b", None, stage_at(1, **INVALID), limited_by="Client"),
    ],
)
def test_there_is_no_winner_while_a_rival_is_unmeasured(rival):
    found = compare({"a": GPU, "b": {"perGpuHour": 1}}, [searched("a", 10), rival])
    assert (found.winner, found.undecided) == (None, ["b"])
    assert found.recommendation.startswith("There is no winner, as b could not be measured")


def test_a_rival_that_was_measured_and_failed_leaves_a_winner():
    assert compare({"a": GPU, "b": GPU}, [searched("a", 10), staged("b", stage_at(5, **FAILING))]).winner == "a"


def test_a_search_that_the_load_generator_limited_is_not_ranked():
    found = compare({"a": GPU, "b": GPU}, [searched("a", 10), searched("b", 12, limited_by="Client", tolerance=None)])
    assert (found.winner, found.undecided) == (None, ["b"])
    assert [(each.name, each.rank, each.cost is None) for each in found.ranking] == [("a", 1, False), ("b", None, True)]


@pytest.mark.parametrize("limit", ["Cap", "Budget"])
def test_a_search_that_found_no_limit_may_be_the_best(limit):
    prices = {"a": GPU, "b": GPU | {"perGpuHour": 3}}
    targets = [searched("a", 10), searched("b", 12, limited_by=limit, tolerance=None)]
    found = compare(prices, targets, demand={"rate": 40})
    assert (found.winner, found.tied) == (None, ["a", "b"])
    assert "the limit of b was not found" in found.recommendation
    assert compare(prices, targets, demand={"rate": 12}).winner == "a", "even one replica of b costs more"


def test_a_pool_whose_heavier_stage_was_invalid_may_be_the_best():
    targets = [staged("a", stage_at(5), stage_at(10)), staged("b", stage_at(5), stage_at(10, **INVALID))]
    assert compare({"a": GPU, "b": GPU}, targets).winner is None


def test_a_loser_that_never_failed_is_pointed_out():
    targets = [staged("a", stage_at(5), stage_at(10, **FAILING)), staged("b", stage_at(5), stage_at(10))]
    found = compare({"a": GPU, "b": GPU | {"perGpuHour": 3}}, targets)
    assert "b passed the heaviest stage and may be cheaper" in found.recommendation


@pytest.mark.parametrize(("rate", "winner"), [(3, "api"), (8, None), (20, "a")])
def test_a_hosted_api_that_failed_a_stage_is_not_recommended_above_the_one_that_it_passed(rate, winner):
    targets = [searched("a", 40), staged("api", stage_at(5), stage_at(10, **FAILING))]
    assert compare({"a": GPU, "api": HOSTED}, targets, demand={"rate": rate}).winner == winner


def test_an_assumed_gpu_count_is_stated():
    price = {"a": {"perGpuHour": 1}}
    assert "assumes one GPU a replica for a" in compare(price, [staged("a", stage_at())]).recommendation
    assert "assumes" not in compare(price, [staged("a", stage_at(), setup=Setup(gpus_per_replica=2))]).recommendation


def test_a_fleet_from_a_lower_bound_is_at_most_so_large():
    ramp = stage_at(3, load=StageLoad(rate=1, ramp_to=5))
    result = result_of({"a": GPU}, [staged("a", ramp)], demand={"rate": 20})
    assert "at most 6,570 a month on at most 9 replicas" in result.comparison.recommendation
    assert next(answer.tiles(run_view(result)))[:2] == ("Cost a month, at most 9 replicas", "≤ 6,570")
    assert ranking.text_rows(run_view(result).spec, result.comparison)[0]["Replicas"] == "≤ 9"


@pytest.mark.parametrize("search", [True, False])
def test_a_stage_has_one_cost(search):
    stage = stage_at(10, name="best", requests_per_second=9.7, output_tokens_per_second=1020)
    result = result_of({"a": GPU}, [searched("a", 10, stage) if search else staged("a", stage)])
    assert result.comparison.ranking[0].cost == result.targets[0].stages[0].cost


def test_the_environment_and_resources_are_among_the_differences():
    def target(name, backend, cpus):
        setup = Setup(env={"HOME": "/", "BACKEND": backend}, resources={"limits.cpu": cpus})
        return staged(name, stage_at(), setup=setup)

    assert compare({"a": GPU, "b": GPU}, [target("a", "x", "2"), target("b", "y", "8")]).differences == [
        "environment: BACKEND=x (a); BACKEND=y (b)",
        "resources: limits.cpu=2 (a); limits.cpu=8 (b)",
    ]


def test_a_comparison_repeats_no_secret():
    key = "sk-0123456789abcdef"
    bodies = {"a": {"api_key": key}, "b": {"top_k": 1}, "c": {}}
    listed = [{"name": name, "url": "http://llm", "price": GPU, "extraBody": body} for name, body in bodies.items()]
    refused = TargetResult(name="c", error=Fault(reason="KeyRefused", message=f"bad key {key}"))
    result = build_result(
        "c", BenchmarkSpec(targets=listed), [staged("a", stage_at()), staged("b", stage_at()), refused]
    )
    assert result.comparison.differences[0].startswith("extraBody")
    assert key not in result.model_dump_json()
