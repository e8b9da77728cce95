import random

import pytest

from latbench.simulator.batching import Engine, Hardware, Request, serve_in_virtual_time
from latbench.simulator.cache import Lease, block_keys


def request(arrived_s, tokens, output_tokens=1):
    return Request(arrived_s, len(tokens), output_tokens, Lease(block_keys(tokens)))


def test_a_lone_request_takes_40_ms_to_its_first_token_and_10_ms_for_each_other():
    lone = Request(5.0, 800, 101)
    serve_in_virtual_time(Hardware(), [lone])
    assert lone.first_token_s - 5 == pytest.approx(0.040, abs=1e-4)
    assert (lone.last_token_s - lone.first_token_s) / 100 == pytest.approx(0.01005)


def test_decode_slows_with_the_batch_and_with_the_slowdown():
    batch = [Request(0, 1, 11) for _ in range(100)]
    serve_in_virtual_time(Hardware(slowdown=2), batch)
    assert batch[0].last_token_s - batch[0].first_token_s == pytest.approx(10 * 2 * 0.015)


@pytest.mark.parametrize(("sequences", "step_ms"), [(1, 18), (8, 18), (9, 26)])
def test_a_step_rises_in_stairs_at_multiples_of_the_graph_size(sequences, step_ms):
    batch = [Request(0, 1, 2) for _ in range(sequences)]
    serve_in_virtual_time(Hardware(sequence_ms=1, graph_size=8), batch)
    assert batch[0].last_token_s - batch[0].first_token_s == pytest.approx(step_ms / 1000)


def test_each_chunk_of_a_prompt_has_a_fixed_cost_and_steps_slow_with_the_context():
    lone, limits = Request(0, 1000, 2), {"max_num_seqs": 1, "max_num_batched_tokens": 500}
    speeds = {"sequence_ms": 0, "prefill_token_ms": 0, "prefill_ms": 7, "context_token_ms": 0.002}
    serve_in_virtual_time(Hardware(**speeds, **limits), [lone])
    assert lone.first_token_s == pytest.approx(0.017 + 0.018)
    assert lone.last_token_s - lone.first_token_s == pytest.approx(0.012)


def test_requests_beyond_the_largest_batch_queue():
    first, second = Request(0, 10, 10), Request(0, 10, 10)
    serve_in_virtual_time(Hardware(max_num_seqs=1), [first, second])
    assert second.scheduled_s == first.last_token_s


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode():
    short, long = Request(0, 1, 3), Request(0.001, 8000, 1)
    serve_in_virtual_time(Hardware(), [short, long])
    assert long.scheduled_s < short.last_token_s < long.first_token_s


def test_a_repeated_prompt_hits_whole_blocks_until_it_is_evicted():
    same = range(100)
    requests = [request(0, same), request(1, same), request(2, range(500, 660)), request(3, same)]
    serve_in_virtual_time(Hardware(kv_tokens=160), requests)
    assert [each.cached_tokens for each in requests] == [0, 96, 0, 0]


def test_a_full_cache_preempts_the_newest_request():
    old, new = Request(0, 100, 100), Request(0, 100, 100)
    totals = serve_in_virtual_time(Hardware(kv_tokens=256), [old, new])
    assert (totals.preemptions, old.admissions, new.admissions, totals.generated_tokens) == (1, 1, 2, 200)


def test_speculation_keeps_the_given_share_of_its_drafts():
    totals = serve_in_virtual_time(Hardware(draft_tokens=3, acceptance=0.6), [Request(0, 10, 1000)])
    assert totals.accepted_tokens / totals.draft_tokens == pytest.approx(0.6, abs=0.005)
    assert totals.generated_tokens == 1000


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_requests_and_aborts_ends_with_an_empty_cache(seed):
    rng = random.Random(seed)
    engine = Engine(Hardware(kv_tokens=rng.choice([3100, 9000]), max_num_seqs=8, draft_tokens=rng.choice([0, 20])))
    requests = [request(n / 50, [n % 3] * rng.choice([1, 40, 700, 3000]), rng.randint(1, 100)) for n in range(40)]
    engine.waiting.extend(requests)
    while engine.busy:
        engine.begin_step()
        assert 0 <= engine.cache.used <= engine.cache.blocks
        if rng.random() < 0.02:
            aborted = rng.choice([*engine.running, *engine.waiting])
            engine.abort(aborted)
            requests.remove(aborted)
        engine.end_step()
    assert all(each.finished for each in requests)
    assert engine.cache.used == 0
