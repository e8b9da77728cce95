import math
import random
from functools import partial

import numpy as np
import pytest
from pydantic import ValidationError

from latbench.capacity.evidence import (
    ERRORS,
    QUEUE,
    Margin,
    ObjectiveSamples,
    Probe,
    ProbeOutcome,
    latency_margin,
    queue_margin,
    should_abandon,
)
from latbench.capacity.finding import capacity_of
from latbench.simulator.batching import Hardware, Request, serve_in_virtual_time
from latbench.spec.load import MAX_STAGES
from latbench.spec.search import Search
from support.virtual_search import run_probe, run_search

# Four slots, each freed after five steps of 10 ms.
HARDWARE, SATURATION = Hardware(max_num_seqs=4, sequence_ms=0, prefill_token_ms=0), 80
PROBE = Probe("Rate", 10, 1000, warmup_s=0)


def engine(slowdown):
    def serve(arrived_s):
        requests = [Request(at_s, 10, 5) for at_s in arrived_s.tolist()]
        serve_in_virtual_time(Hardware(**{**vars(HARDWARE), "slowdown": slowdown}), requests)
        return *np.array([(each.first_token_s, each.last_token_s) for each in requests]).T, 4

    return serve


def search_engine(seed, objective, slowdown=1, **settings):
    outcome_of = partial(run_probe, serve=engine(slowdown), objective=objective, rng=np.random.default_rng(seed))
    return run_search(Search(**settings), outcome_of)


def exact(capacity, latency_s=0.5, valid=lambda probe: True):
    """A server without noise, whose latency is in proportion to the load."""

    def outcome_of(probe, by):
        excess = math.log(probe.level / capacity) if probe.by == by or capacity < 0.01 else -1
        per_s = probe.level if probe.by == "Rate" else probe.level / latency_s
        margins = {"p95 TTFT": Margin(excess, 0, excess > 0, 0.05)}
        load_s = probe.warmup_s + probe.requests / per_s
        return ProbeOutcome(probe, margins, latency_s, load_s, probe.requests >= 59, valid(probe))

    return outcome_of


def search_exact(outcome_of, **settings):
    search = Search(**settings)
    return run_search(search, partial(outcome_of, by=search.by))


@pytest.mark.parametrize(("seed", "slowdown"), [(0, 0.16), (1, 1), (2, 10), (3, 160)])
def test_a_growing_queue_ends_the_search_at_saturation_with_no_objective(seed, slowdown):
    found, _ = search_engine(seed, None, slowdown, time_limit="24h")
    assert found.rate == pytest.approx(SATURATION / slowdown, rel=0.05)
    assert (found.limited_by, found.binding) == ("Server", QUEUE)


def test_the_search_finds_the_rate_at_which_a_long_run_just_meets_the_objective():
    arrived_s = np.cumsum(np.random.default_rng(0).exponential(1 / 60, 100_000))
    limit_ms = 1000 * np.percentile(engine(1)(arrived_s)[0] - arrived_s, 95)
    for seed in range(2):
        found, history = search_engine(seed, ("ttft", 95, limit_ms))
        assert found.rate == pytest.approx(60, rel=0.05)
        assert found.rate < found.first_failing <= 1.05 * found.rate
        near_s = sum(each.load_s for each in history[1:] if abs(each.probe.level / 60 - 1) < 0.15)
        assert near_s > 0.6 * found.load_seconds


@pytest.mark.parametrize("capacity", [1.3, 7, 499, 20_000])
def test_the_stage_at_capacity_is_the_last_probe_that_passed_there(capacity):
    found, history = search_exact(exact(capacity), time_limit="24h")
    assert capacity / 1.05 <= found.rate <= capacity < found.first_failing
    assert found.tolerance <= 0.05
    named = history[int(found.stage.split("-")[1]) - 1]
    assert (named.probe.level, named.passed, named.enough_samples) == (found.rate, True, True)


@pytest.mark.parametrize("capacity", [1, 4, 16, 23])
def test_a_search_by_concurrency_ends_on_neighbouring_whole_numbers(capacity):
    found, _ = search_exact(exact(capacity + 0.5), by="Concurrency")
    assert (found.concurrency, found.first_failing, found.rate) == (capacity, capacity + 1, None)


def test_no_probe_exceeds_the_cap_and_the_result_is_a_lower_bound():
    found, history = search_exact(exact(100), max=12.5)
    assert max(each.probe.level for each in history) == found.rate == 12.5
    assert (found.limited_by, found.first_failing, found.tolerance) == ("Cap", None, None)
    assert "at least 12.5 requests/s" in found.message


def test_a_server_that_fails_lone_requests_has_no_capacity():
    found, history = search_exact(exact(0.001))
    assert (found.limited_by, found.rate, found.stage, found.binding) == ("LowestLoad", None, None, "p95 TTFT")
    assert {each.probe.by for each in history} == {"Concurrency"}


def test_invalid_probes_make_the_client_the_limit_and_never_a_failing_level():
    found, _ = search_exact(exact(1000, valid=lambda probe: probe.level < 300))
    assert (found.limited_by, found.first_failing) == ("Client", None)
    assert 240 < found.rate < 300


def test_a_search_that_can_measure_nothing_gives_the_probe_s_own_cure():
    def outcome_of(probe, by):
        return exact(100)(probe, by)._replace(valid=False, fault="set podTemplate.spec.nodeSelector")

    found, _ = search_exact(outcome_of)
    assert (found.limited_by, found.stage) == ("Client", None)
    assert "podTemplate.spec.nodeSelector" in found.message
    assert "load.workers" not in found.message


def test_long_probes_that_are_invalid_make_the_client_the_limit():
    found, _ = search_exact(exact(1000, valid=lambda probe: probe.requests < 200))
    assert found.limited_by == "Client"


@pytest.mark.parametrize("by", ["Rate", "Concurrency"])
def test_any_history_ends_in_a_capacity_that_rests_on_a_valid_passing_probe(by):
    draw = random.Random(by)

    def outcome_of(probe):
        names = [name for name in ("p95 TTFT", QUEUE, ERRORS) if draw.random() < 0.8]
        margins = {
            name: Margin(draw.uniform(-2, 2), draw.choice([0, 0.01, 1]), draw.random() < failing, draw.random())
            for name in names
        }
        latency_s, load_s = 10 ** draw.uniform(-4, 3), draw.uniform(0, 100)
        return ProbeOutcome(probe, margins, latency_s, load_s, draw.random() < 0.7, draw.random() > invalid)

    for _ in range(400):
        failing, invalid = draw.choice([0, 0.05, 0.3]), draw.choice([0, 0.1, 0.5])
        settings = {"max": draw.choice([None, 1, 2.5, 300]), "time_limit": draw.choice(["10s", "10m", "8h"])}
        search = Search(by=by, tolerance=draw.choice([0.01, 0.05, 0.5]), **settings)
        found, history = run_search(search, outcome_of)
        assert len(history) <= MAX_STAGES
        assert all(each.probe.level > 0 and each.probe.requests >= 1 for each in history)
        for count in range(len(history)):
            assert capacity_of(search, history[:count], "Interrupted").probes == count
        if found.stage:
            at_capacity = history[int(found.stage.split("-")[1]) - 1]
            assert at_capacity.passed and at_capacity.enough_samples


def test_a_search_short_of_time_closes_its_bracket_and_reports_a_wider_tolerance():
    found, _ = search_exact(exact(7), time_limit="5m")
    assert (found.limited_by, found.load_seconds <= 300, found.tolerance > 0.05) == ("Server", True, True)
    assert 7 / 1.05 <= found.rate <= 7


def test_too_few_samples_establish_no_capacity():
    found, history = search_exact(exact(100), time_limit="30s")
    assert all(each.passed for each in history)
    assert (found.limited_by, found.rate) == ("Budget", None)


@pytest.mark.parametrize("seed", range(100))
def test_random_verdicts_end_the_search_within_its_limits(seed):
    rng = np.random.default_rng(seed)

    def outcome_of(probe):
        excess = rng.normal(-0.2)
        margins = {"p99 E2E": Margin(excess, rng.random() / 10, excess > 0, 0.01)}
        return ProbeOutcome(probe, margins, 10 ** rng.uniform(-3, 1), 1, rng.random() < 0.8, rng.random() < 0.9)

    search = Search(by=rng.choice(["Rate", "Concurrency"]).item(), max=rng.choice([1, 3.7, 5000]), tolerance=0.3)
    found, history = run_search(search, outcome_of)
    assert found.probes <= 40
    assert all(0 < each.probe.level <= search.max and each.probe.requests > 0 for each in history)


@pytest.mark.parametrize(("load", "alarms"), [(0.5, 0), (0.9, 0), (1.1, 20)])
def test_a_queue_is_called_growing_only_under_overload(load, alarms):
    probes = (np.sort(np.random.default_rng(seed).random(1000)) * 1000 / (load * SATURATION) for seed in range(20))
    assert sum(queue_margin(sent_s, engine(1)(sent_s)[1] - sent_s).failed for sent_s in probes) == alarms


def test_a_queue_that_grows_slightly_by_chance_does_not_bound_the_capacity():
    """Each probe above 85% of the capacity gains half a latency, as it can when a batch fills or swings."""

    def outcome_of(probe, by):
        outcome = exact(100, latency_s=5)(probe, by)
        swing = outcome.latency_s / 2 * probe.level / probe.requests if probe.level > 85 else 0
        growth, standard_error = max(probe.level / 100 - 1, swing), 0.7 / math.sqrt(probe.requests)
        queue = Margin(growth, standard_error, growth > 1.5 * standard_error)
        return outcome._replace(margins={QUEUE: queue} if probe.by == by else {}, enough_samples=True)

    found, _ = search_exact(outcome_of)
    assert found.rate == pytest.approx(100, rel=found.tolerance) and found.tolerance <= 0.05


def test_a_probe_is_abandoned_only_when_no_later_request_could_save_it():
    def slow(count):
        return [ObjectiveSamples(95, 100, np.full(count, math.inf))]

    assert not should_abandon(PROBE, 1000, slow(51), None)
    assert should_abandon(PROBE, 1000, slow(110), None)


@pytest.mark.parametrize(("overload", "abandoned"), [(0.1, False), (1.5, True)])
def test_a_probe_that_the_model_will_replay_is_abandoned_only_under_heavy_overload(overload, abandoned):
    queue = Margin(overload, 0.01, failed=True)
    assert should_abandon(PROBE._replace(purpose="Check"), 1000, [], queue) == abandoned


@pytest.mark.parametrize(("measured_s", "abandoned"), [(100, False), (1000, True)])
def test_a_probe_is_not_abandoned_while_a_filling_batch_explains_its_growth(measured_s, abandoned):
    queue = Margin(0.2, 0.01, failed=True, measured_s=measured_s)
    assert should_abandon(PROBE._replace(latency_s=20), 1000, [], queue) == abandoned


def test_a_concurrency_cap_under_one_is_refused():
    with pytest.raises(ValidationError, match="max must be at least 1"):
        Search(by="Concurrency", max=0.5)


def test_an_interrupted_search_reports_its_passes_as_a_bound_and_says_how_sure_it_is():
    found, history = search_exact(exact(100))
    bounds = [capacity_of(Search(), history[:count], "Interrupted") for count in range(len(history) + 1)]
    assert (bounds[0].rate, bounds[-1].rate) == (None, found.rate)
    assert all(bound.rate <= 100 and "at least" in bound.message for bound in bounds if bound.rate)
    assert "too high" in next(bound for bound in bounds if bound.rate).message
    assert "too high" not in bounds[-1].message


def test_a_rare_class_s_probe_is_abandoned_by_its_own_share():
    assert should_abandon(PROBE, 1000, [ObjectiveSamples(95, 100, np.full(13, math.inf), share=0.1)], None)


@pytest.mark.parametrize(("count", "slow", "failed"), [(16, 1, False), (16, 3, False), (16, 4, True), (60, 4, True)])
def test_a_probe_with_too_few_samples_fails_only_beyond_chance(count, slow, failed):
    assert latency_margin(ObjectiveSamples(95, 100, np.where(np.arange(count) < slow, 200.0, 50))).failed == failed


def test_a_narrow_pass_in_the_longest_probe_is_bounded_by_a_sure_pass_below_it():
    def outcome_of(probe, by):
        outcome = exact(4)(probe, by)
        excess = outcome.margins["p95 TTFT"].excess
        noise = 0.15 if abs(excess) < 0.1 or probe.requests < 100 else 0.01
        return outcome._replace(margins={"p95 TTFT": Margin(max(excess, -0.25), noise, excess > 0, 0.05)})

    found, history = search_exact(outcome_of, tolerance=0.2, time_limit="10m")
    assert (found.limited_by, found.rate) == ("Server", pytest.approx(4, rel=0.1))
    assert history[-1].probe.level < found.rate
    assert found.tolerance < 0.5
