"""The fitted server model, against the simulator's engine."""

import random

import numpy as np
import pytest

from latbench.capacity.evidence import QUEUE, ObjectiveSamples, Probe, ProbeOutcome, latency_margin, queue_margin
from latbench.capacity.guided import GuidedSearch
from latbench.capacity.model_input import stated_kv_tokens, why_not_covered
from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec
from latbench.performance.fit import fit
from latbench.performance.prediction import Goal, LongRun
from latbench.performance.replay import with_best_limits
from latbench.performance.simulation import Requests, Timings, latencies_ms, simulate
from latbench.performance.steps import DoesNotFit, observe
from latbench.performance.what_if import Question, predict_capacity, replica_load
from latbench.result.capacity import Capacity, ClassLengths, Curve, ServerModel, StepTime
from latbench.simulator.batching import STEP_TOKENS, Engine, Hardware, Request
from latbench.spec.objective import Objective
from latbench.spec.search import Search
from support.virtual_search import poisson_arrivals_s

HARDWARE = Hardware(step_ms=20, sequence_ms=0.2, prefill_token_ms=0.05, max_num_seqs=8)
LENGTHS = ClassLengths(weight=1, prompt_tokens=[100, 300, 500, 1500], cached_tokens=[0], output_tokens=[10, 15, 35])
GOAL = Goal("p90 TTFT within 400ms", "ttft", 90, 400)


def draw(rng, sent_s, lengths=LENGTHS):
    prompts, outputs = (rng.choice(table, len(sent_s)) for table in (lengths.prompt_tokens, lengths.output_tokens))
    nothing = np.zeros(len(sent_s), np.int64)
    return Requests(sent_s, prompts, nothing, outputs, outputs - 1, nothing)


def serve(hardware, requests, replica_of=None):
    """The times of each request's tokens."""
    served = [
        Request(*each) for each in zip(requests.sent_s, requests.prompt_tokens, requests.output_tokens, strict=True)
    ]
    events_s = {request: [] for request in served}
    replica_of = np.zeros(len(served), int) if replica_of is None else replica_of
    for replica in set(replica_of):
        engine = Engine(hardware)
        engine.waiting.extend(request for request, own in zip(served, replica_of, strict=True) if own == replica)
        while engine.busy:
            engine.begin_step()
            for request in engine.end_step():
                events_s[request].append(engine.now_s)
    return [np.array(times_s) for times_s in events_s.values()]


def observed(hardware, rate, count, replica_of=None, lengths=LENGTHS):
    rng = np.random.default_rng(count)
    requests = draw(rng, poisson_arrivals_s(rng, count, rate), lengths)
    return observe(requests, np.ones(count, bool), serve(hardware, requests, replica_of))


def exact_model(hardware):
    """It is exact where a sequence costs as much as a prompt token, and otherwise nearly so."""
    per_token_ms = hardware.prefill_token_ms
    step_ms = hardware.step_ms - 0.002  # The model adds a microsecond to each of its two curves.
    step_time = StepTime(
        by_tokens=Curve(counts=[0, 1], ms=[step_ms, step_ms + per_token_ms]),
        by_sequences=Curve(counts=[0, 1], ms=[0, hardware.sequence_ms - per_token_ms]),
        prefill_ms=0,
        context_token_ms=0,
        attention_pair_ms=0,
        median_error=0,
    )
    limits = {"max_step_tokens": STEP_TOKENS, "max_sequences": hardware.max_num_seqs, "kv_tokens": hardware.kv_tokens}
    return ServerModel(step_time=step_time, front_end_ms=0, delay_ms=0, replicas=1, routing="Even", **limits)


@pytest.mark.parametrize("seed", range(6))
def test_the_model_schedules_each_request_as_the_simulator_does(seed):
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    hardware = Hardware(step_ms=20, sequence_ms=0.05, prefill_token_ms=0.05, max_num_seqs=choose([1, 4, 64]))
    lengths = LENGTHS.model_copy(update={"prompt_tokens": [20, 700, 5000], "output_tokens": [1, 2, 40]})
    requests = draw(rng, poisson_arrivals_s(rng, 200, choose([1, 5, 50])), lengths)
    events_s, timings = serve(hardware, requests), simulate(exact_model(hardware), requests)
    for modelled_s, place in ((timings.first_s, 0), (timings.last_s, -1)):
        assert modelled_s == pytest.approx([times_s[place] for times_s in events_s], abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_the_model_preempts_each_request_as_a_simulator_without_blocks_does(seed, monkeypatch):
    monkeypatch.setattr("latbench.simulator.cache.BLOCK_TOKENS", 1)
    hardware, rng = Hardware(sequence_ms=0.05, prefill_token_ms=0.05, kv_tokens=600), np.random.default_rng(seed)
    lengths = LENGTHS.model_copy(update={"prompt_tokens": [20, 90], "output_tokens": [2, 50, 140]})
    requests = draw(rng, poisson_arrivals_s(rng, 60, rate=20), lengths)
    events_s, timings = serve(hardware, requests), simulate(exact_model(hardware), requests)
    assert max(np.diff(times_s).max() for times_s in events_s) > 0.1
    assert timings.last_s == pytest.approx([times_s[-1] for times_s in events_s], abs=1e-3)


def test_equal_requests_saturate_the_model_at_the_rate_that_random_arrivals_do():
    """If they all came at once, a whole batch would share one step with prompts."""
    model = exact_model(Hardware(sequence_ms=0, prefill_token_ms=0, max_num_seqs=16))
    model.step_time.prefill_ms = 10
    lengths = LENGTHS.model_copy(update={"prompt_tokens": [20], "output_tokens": [50]})
    run = LongRun(model, [lengths], 3000)
    assert run.figures_ms(0.95 * run.saturation_rate(), [GOAL])[0] < 2000


def test_a_full_cache_preempts_in_the_model_as_in_the_simulator():
    hardware = Hardware(sequence_ms=0.05, prefill_token_ms=0.05, kv_tokens=4000)
    lengths = LENGTHS.model_copy(update={"prompt_tokens": [200], "output_tokens": [300, 500]})
    requests = draw(np.random.default_rng(0), np.zeros(60), lengths)
    ended_s = max(times_s[-1] for times_s in serve(hardware, requests))
    assert simulate(exact_model(hardware), requests).last_s.max() == pytest.approx(ended_s, rel=0.05)


def test_summing_steps_in_closed_form_counts_the_growing_context():
    model = exact_model(Hardware(step_ms=10, sequence_ms=0, prefill_token_ms=0))
    model.step_time.context_token_ms = 0.01
    one = draw(
        np.random.default_rng(0),
        np.zeros(1),
        LENGTHS.model_copy(update={"prompt_tokens": [100], "output_tokens": [100]}),
    )
    timings = simulate(model, one)
    expected_ms = sum(10 + 0.01 * (100 + generated) for generated in range(99))
    assert 1e3 * (timings.last_s - timings.first_s)[0] == pytest.approx(expected_ms, rel=1e-3)


def test_token_times_give_the_step_time_and_the_batch_limit():
    model = fit([observed(HARDWARE, rate=3, count=60), observed(HARDWARE, rate=30, count=200)])
    assert (model.max_sequences, model.kv_tokens, model.replicas, model.schedules_ahead) == (8, None, 1, False)
    by_tokens, by_sequences = model.step_time.by_tokens, model.step_time.by_sequences
    step_ms = np.interp(1004, by_tokens.counts, by_tokens.ms) + np.interp(4, by_sequences.counts, by_sequences.ms)
    assert step_ms == pytest.approx(20 + 5 * 0.2 + 999 * 0.05, rel=0.02)


def test_token_times_give_the_size_of_the_kv_cache():
    model = fit([observed(Hardware(kv_tokens=8000), rate=100, count=300)])
    assert (model.max_sequences, model.kv_tokens) == (None, pytest.approx(8000, rel=0.05))


def test_an_engine_that_keeps_cache_free_admits_fewer_requests():
    lengths = LENGTHS.model_copy(update={"prompt_tokens": [200], "output_tokens": [50]})
    requests, model = draw(np.random.default_rng(0), np.zeros(20), lengths), exact_model(Hardware(kv_tokens=2100))
    for headroom, admitted in ((0, 10), (0.5, 5)):
        timings = simulate(model.model_copy(update={"kv_headroom": headroom}), requests)
        assert (timings.scheduled_s < timings.last_s.min()).sum() == admitted


@pytest.mark.parametrize(
    ("hardware", "limits"),
    [
        (HARDWARE, (8, None)),
        (Hardware(kv_tokens=8000), (None, pytest.approx(8000, rel=0.05))),
        (Hardware(), (None, None)),
    ],
)
def test_a_replay_finds_a_limit_that_the_fit_missed_and_invents_none(hardware, limits):
    unlimited = exact_model(hardware).model_copy(update={"max_sequences": None, "kv_tokens": None})
    model = with_best_limits(unlimited, [observed(hardware, rate=40, count=150)])
    assert (model.max_sequences, model.kv_tokens) == limits


@pytest.mark.parametrize(
    ("cache_config", "tokens"),
    [
        ({"num_gpu_blocks": "100", "block_size": "16"}, 1600),
        ({"num_gpu_blocks": "None", "block_size": "16"}, None),
        (None, None),
    ],
)
def test_the_metrics_state_the_size_of_the_kv_cache(cache_config, tokens):
    assert stated_kv_tokens(cache_config) == tokens


@pytest.mark.parametrize("routing", ["Even", "Random"])
def test_token_times_give_the_replicas_and_their_routing(routing):
    replica_of = np.arange(600) % 3 if routing == "Even" else np.random.default_rng(0).integers(3, size=600)
    model = fit([observed(HARDWARE, rate=25, count=600, replica_of=replica_of)])
    assert (model.replicas, model.routing) == (3, routing)


def test_streams_that_share_no_steps_do_not_fit():
    rng = np.random.default_rng(0)
    requests = draw(rng, poisson_arrivals_s(rng, 300, rate=100))
    events_s = [sent_s + np.cumsum(rng.uniform(0.01, 0.05, 40)) for sent_s in requests.sent_s]
    with pytest.raises(DoesNotFit):
        fit([observe(requests, np.ones(300, bool), events_s)])


def run_search(search, serve_requests):
    rng, guided = np.random.default_rng(1), GuidedSearch(search, [GOAL], None)
    while isinstance(probe := guided.next_probe(), Probe):
        by_rate = probe.by == "Rate"
        sent_s = poisson_arrivals_s(rng, probe.requests, probe.level) if by_rate else 10.0 * np.arange(probe.requests)
        requests = draw(rng, sent_s)
        events_s = serve_requests(requests)
        first_s, last_s = (np.array([times_s[place] for times_s in events_s]) for place in (0, -1))
        ttft_ms = latencies_ms(requests, Timings(first_s, first_s, last_s), "ttft")
        margins = {GOAL.name: latency_margin(ObjectiveSamples(90, GOAL.max_ms, ttft_ms))}
        margins[QUEUE] = queue_margin(sent_s, last_s - sent_s)
        load_s = last_s.max() if by_rate else (last_s - sent_s).sum()
        outcome = ProbeOutcome(probe, margins, float((last_s - sent_s).mean()), load_s, probe.requests >= 29)
        observation = observe(requests, np.ones(len(sent_s), bool), events_s) if guided.uses_model else None
        guided.add(outcome, observation, [LENGTHS])
    return guided.capacity(probe), guided.history


@pytest.fixture(scope="module")
def searched():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("latbench.capacity.estimate.LONG_RUN_REQUESTS", 20_000)
        patch.setattr("latbench.capacity.estimate._CURVE_REQUESTS", 4_000)
        return run_search(Search(), lambda requests: serve(HARDWARE, requests))


def true_capacity(goal=GOAL, lengths=LENGTHS):
    return LongRun(exact_model(HARDWARE), [lengths], 20_000).capacity([goal]).rate


def test_a_guided_search_finds_the_capacity_in_minutes_and_rests_on_a_probe_that_passed(searched):
    found, history = searched
    assert (found.method, found.limited_by, found.binding) == ("Model", "Server", GOAL.name)
    assert found.rate == pytest.approx(true_capacity(), rel=min(0.05, found.tolerance))
    assert found.load_seconds < 12 * 60
    confirming = history[int(found.stage.split("-")[1]) - 1]
    assert (confirming.probe.level, confirming.probe.purpose, confirming.passed) == (found.rate, "Check", True)
    point = next(point for point in found.model.objectives[0].probes if point.stage == found.stage)
    assert point.predicted_ms == pytest.approx(point.measured_ms, rel=0.15)


def test_a_stored_model_answers_for_another_objective_and_other_lengths(searched):
    stored = Capacity.model_validate(searched[0].stored())
    doubled = LENGTHS.model_copy(update={"output_tokens": [2 * tokens for tokens in LENGTHS.output_tokens]})
    predicted = predict_capacity(stored, Question([Objective(metric="ttft", percentile=95, max="1s")], None, 40))
    truth = true_capacity(Goal("", "ttft", 95, 1000), doubled)
    assert predicted.low < truth < predicted.high and predicted.rate == pytest.approx(truth, rel=0.05)
    load = replica_load(stored.model, 5, Question())
    assert load.running == pytest.approx(5 * 0.5, rel=0.15) and load.kv_share is None


@pytest.mark.parametrize(
    ("question", "refusal"),
    [
        ({"prompt_tokens": 2000}, "300 to 1,800"),
        ({"output_tokens": 5}, "10 to 60"),
        ({"prompt_tokens": 1800}, "KV cache"),
        ({"objectives": [Objective(metric="itl", max="1s")]}, "predicts only"),
    ],
)
def test_a_stored_model_refuses_what_its_probes_did_not_cover(searched, question, refusal):
    with pytest.raises(BadInput, match=refusal):
        predict_capacity(searched[0], Question(**question))


def test_a_server_that_the_replay_cannot_match_is_measured_without_the_model(monkeypatch):
    monkeypatch.setattr("latbench.capacity.estimate.LONG_RUN_REQUESTS", 10_000)

    def serve_with_hidden_waits(requests):
        """Two replies in three are held back in any probe that is longer than the ramp's."""
        events_s = serve(HARDWARE, requests)
        is_long = len(events_s) > 50
        return [times_s + is_long * 0.2 * (number % 3) for number, times_s in enumerate(events_s)]

    found, _ = run_search(Search(tolerance=0.2, timeLimit="4m"), serve_with_hidden_waits)
    assert (found.method, found.model) == ("Measurement", None)
    assert "replay" in found.why_no_model and found.why_no_model in found.message
    with pytest.raises(BadInput, match="holds no model"):
        predict_capacity(found, Question())


def test_no_guided_probe_exceeds_the_cap():
    found, history = run_search(Search(max=4, tolerance=0.2), lambda requests: serve(HARDWARE, requests))
    assert (found.rate, found.limited_by) == (4, "Cap")
    assert max(outcome.probe.level for outcome in history) == 4


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ({"workload": {"stream": False}}, "not streamed"),
        ({"workload": {"conversation": {"turns": 2}}}, "conversations"),
        ({"objectives": [{"metric": "itl", "max": "1s"}]}, "ITL"),
        ({"objectives": [{"metric": "ttft", "percentile": 100, "max": "1s"}]}, "above p99.9"),
    ],
)
def test_searches_that_the_model_does_not_cover_say_why(spec, why):
    assert why in why_not_covered(
        parse_spec({"targets": [{"name": "t", "url": "http://h"}], "load": {"search": {}}, **spec})
    )
