"""Answers from a search's stored model, with no server: other objectives, other lengths, and a replica's load."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from latbench.errors import BadInput
from latbench.performance.fit import MAX_FRONT_END_FACTOR
from latbench.performance.prediction import Goal, LongRun
from latbench.performance.simulation import MAX_PERCENTILE, MODELLED_METRICS
from latbench.result.capacity import Capacity, ClassLengths, FittedModel, ServerModel
from latbench.result.formatting import percentile_name
from latbench.spec.objective import Objective

MIN_LENGTH_FACTOR, MAX_LENGTH_FACTOR = 0.5, 3
MAX_BATCH_FACTOR = 1.25
"""Times the largest batch that a probe reached."""
MAX_DISAGREEMENT = 1.15
"""The factor between the answers of two models that both explain the probes."""
_ALIKE_FACTOR = 1.15
"""Lengths that are within this factor count as equal."""
_BUSY_FRONT_END_SHARE = 0.5
"""Probes that kept the front end less busy than this show only the most that it can take."""
_NEGLIGIBLE_SHARE = 0.01
_REQUESTS = 20_000
_STEP_TIME_ERROR = 0.02
_ERROR_PER_PROMPT_DOUBLING = 0.06
_ERROR_PER_REPLY_DOUBLING = 0.02
_RUN_ERROR = 0.04
"""Relative errors, chosen on the study's development seeds so that the range holds about 95% of the time."""


class Question(NamedTuple):
    """What differs from the search. Lengths are means, and their spread keeps its shape."""

    objectives: Sequence[Objective] = ()
    prompt_tokens: int | None = None
    output_tokens: int | None = None


class PredictedCapacity(NamedTuple):
    """Requests a second for the whole target. All are 0 if no rate meets the objectives."""

    rate: float
    low: float
    high: float
    binding: str


class ReplicaLoad(NamedTuple):
    """Averages for one replica."""

    running: float
    waiting: float
    kv_tokens: float
    """Without shared prefixes."""
    kv_share: float | None
    """None where the probes did not fill the KV cache, so that its size is not known."""


def model_of(capacity: Capacity) -> FittedModel:
    if not capacity.model:
        why = capacity.why_no_model or "only a finished search by rate stores one, and 0.1.0 stored none"
        raise BadInput(f"the result holds no model of the server ({why}); run a search with the new settings")
    return capacity.model


def _mean_lengths(classes: Sequence[ClassLengths]) -> tuple[float, float, float]:
    """Of the prompts, their cached parts and the replies, in tokens."""
    weights = [each.weight for each in classes]
    return (
        fmean([fmean(each.prompt_tokens) for each in classes], weights),
        fmean([fmean(each.cached_tokens) for each in classes], weights),
        fmean([fmean(each.output_tokens) for each in classes], weights),
    )


def _length_factor(name: str, asked: int | None, probed: float) -> float:
    factor = 1 if asked is None else asked / probed
    if not 0.99 * MIN_LENGTH_FACTOR <= factor <= 1.01 * MAX_LENGTH_FACTOR:
        raise BadInput(
            f"{name} of {asked:,} tokens are outside what the probes covered, which is"
            f" {MIN_LENGTH_FACTOR * probed:,.0f} to {MAX_LENGTH_FACTOR * probed:,.0f}; run a search with that length"
        )
    return factor


def scaled(classes: Sequence[ClassLengths], prompt_factor: float, output_factor: float) -> list[ClassLengths]:
    """A shared prefix keeps its length."""
    return [
        ClassLengths(
            weight=each.weight,
            prompt_tokens=[max(1, round(tokens * prompt_factor)) for tokens in each.prompt_tokens],
            cached_tokens=each.cached_tokens,
            output_tokens=[max(1, round(tokens * output_factor)) for tokens in each.output_tokens],
        )
        for each in classes
    ]


def length_factors(model: FittedModel, question: Question) -> tuple[float, float]:
    """How many times longer the prompts and the replies are than those that were probed."""
    probed_prompt, _, probed_output = _mean_lengths(model.classes)
    prompt_factor = _length_factor("prompts", question.prompt_tokens, probed_prompt)
    return prompt_factor, _length_factor("replies", question.output_tokens, probed_output)


def _classes(model: FittedModel, question: Question, max_model_len: int | None = None) -> list[ClassLengths]:
    prompt_factor, output_factor = length_factors(model, question)
    classes = scaled(model.classes, prompt_factor, output_factor)
    for each in classes:
        if prompt_factor < 1 and fmean(each.prompt_tokens) <= fmean(each.cached_tokens):
            raise BadInput(
                f"such prompts are shorter than their cached prefix of {fmean(each.cached_tokens):,.0f} tokens"
            )
        longest = max(each.prompt_tokens) + max(each.output_tokens)
        room = min(max_model_len or math.inf, (model.server.kv_tokens or math.inf) + max(each.cached_tokens))
        if max(prompt_factor, output_factor) > 1 and longest > room:
            raise BadInput(f"the longest requests would have {longest:,} tokens, and the server takes {room:,.0f}")
    return classes


def goals_of(model: FittedModel, question: Question) -> list[Goal]:
    """An objective of the question takes the place of the benchmark's own on that metric. The others stay."""
    probed = [
        Goal(each.name, each.metric, each.percentile, each.max_ms, each.class_index, each.correction)
        for each in model.objectives
    ]
    corrections = {goal.metric: goal.correction for goal in probed if goal.class_index is None}
    asked = []
    for objective in question.objectives:
        metric, percentile = objective.metric, objective.percentile
        name = f"{percentile_name(metric, percentile, None)} within {objective.max}"
        if metric not in MODELLED_METRICS or percentile > MAX_PERCENTILE:
            metrics = ", ".join(MODELLED_METRICS)
            raise BadInput(f"{name}: the model predicts only {metrics}, up to p{MAX_PERCENTILE}; run a search")
        asked.append(Goal(name, metric, percentile, objective.max.ms, None, corrections.get(metric, 1)))
    replaced = {goal.metric for goal in asked}
    return asked + [goal for goal in probed if goal.class_index is not None or goal.metric not in replaced]


def _refuse_unless_covered(model: FittedModel, run: LongRun, rate: float, tokens_per_request: float) -> None:
    """A limit that no probe reached may lie anywhere above what they did reach."""
    server, covered = model.server, model.covered
    # Preempted requests count as running, but no more can be in a batch than the KV cache holds.
    peak = min(run.occupancy(rate).peak_running, (server.kv_tokens or math.inf) / tokens_per_request)
    if not server.max_sequences and peak > MAX_BATCH_FACTOR * covered.sequences:
        raise BadInput(
            f"that needs batches of {peak:,.0f} requests, and the probes reached only {covered.sequences:,};"
            " run a search with these settings"
        )
    if not server.kv_tokens and peak * tokens_per_request > MAX_BATCH_FACTOR * covered.kv_tokens:
        raise BadInput(
            f"that needs {peak * tokens_per_request:,.0f} tokens of KV cache, and the probes showed only that it holds"
            f" {covered.kv_tokens:,}; run a search with these settings"
        )


def _attention_pairs_per_token(classes: Sequence[ClassLengths]) -> float:
    prompt_tokens, cached_tokens, _ = _mean_lengths(classes)
    return (prompt_tokens + cached_tokens) / 2


def _held_tokens(classes: Sequence[ClassLengths]) -> float:
    """What a running request holds in the KV cache, on average."""
    prompt_tokens, cached_tokens, output_tokens = _mean_lengths(classes)
    return max(1, prompt_tokens - cached_tokens) + output_tokens / 2


def _front_end_may_decide(model: FittedModel, goals: Sequence[Goal], rate: float) -> bool:
    """Whether the probes left its time open, and that time matters at this rate or for these limits."""
    front_end_s = model.server.front_end_ms / 1e3
    tightest_s = min((goal.max_ms / 1e3 for goal in goals if goal.metric != "tpot"), default=math.inf)
    matters = rate * front_end_s > _BUSY_FRONT_END_SHARE or front_end_s > _NEGLIGIBLE_SHARE * tightest_s
    return matters and model.covered.rate * front_end_s < _BUSY_FRONT_END_SHARE


def _alternatives(
    model: FittedModel, classes: Sequence[ClassLengths], goals: Sequence[Goal], rate: float
) -> Iterator[tuple[str, ServerModel]]:
    """Servers that explain the probes as well as the fitted one, each with what the probes left open."""
    server, covered = model.server, model.covered
    if _front_end_may_decide(model, goals, rate):
        least_ms = server.delay_ms + server.front_end_ms / (1 if server.delay_ms else MAX_FRONT_END_FACTOR)
        parallel = server.model_copy(update={"front_end_ms": 0, "delay_ms": least_ms})
        yield "how long requests wait before they reach the engine", parallel
    if classes == model.classes:
        return
    prompts = [tokens for each in model.classes for tokens in each.prompt_tokens]
    outputs = [tokens for each in model.classes for tokens in each.output_tokens]
    # Requests of one length always fill the cache at the same batch, so either limit explains why they waited.
    if max(prompts) + max(outputs) <= _ALIKE_FACTOR * (min(prompts) + min(outputs)):
        left_open = "whether the KV cache or a batch limit made requests wait"
        # A cache that is larger than the probes' use of it was stated by the server's metrics.
        if not server.max_sequences and server.kv_tokens and server.kv_tokens <= covered.kv_tokens + 1:
            yield left_open, server.model_copy(update={"max_sequences": covered.sequences, "kv_tokens": None})
        elif server.max_sequences and not server.kv_tokens:
            yield left_open, server.model_copy(update={"max_sequences": None, "kv_tokens": covered.kv_tokens})
    # Prompts of one length do not tell a cost for each token from one for each pair of tokens.
    growth = _attention_pairs_per_token(classes) / _attention_pairs_per_token(model.classes)
    if max(prompts) <= _ALIKE_FACTOR * min(prompts) and growth != 1 and server.step_time.attention_pair_ms:
        linear = server.step_time.model_copy(update={"attention_pair_ms": server.step_time.attention_pair_ms / growth})
        yield "how a prompt's time grows with its length", server.model_copy(update={"step_time": linear})


def _possible_rates(
    model: FittedModel, classes: Sequence[ClassLengths], goals: Sequence[Goal], rate: float
) -> list[float]:
    """The fitted model's capacity and those of its alternatives. Raises BadInput if they are far apart."""
    rates = [rate]
    for left_open, server in _alternatives(model, classes, goals, rate):
        rates.append(other := LongRun(server, classes, _REQUESTS).capacity(goals, rate).rate)
        if max(rate, other) > MAX_DISAGREEMENT * min(rate, other):
            raise BadInput(
                f"the probes did not show {left_open}, so the capacity may be {rate:.3g} or {other:.3g} requests/s;"
                " run a search with these settings"
            )
    return rates


def predict_capacity(capacity: Capacity, question: Question, max_model_len: int | None = None) -> PredictedCapacity:
    """Raises BadInput where there is no model, or the answer would lie outside what the probes covered."""
    model = model_of(capacity)
    classes, factors = _classes(model, question, max_model_len), length_factors(model, question)
    run = LongRun(model.server, classes, _REQUESTS)
    goals = goals_of(model, question)
    rate, binding, slope = run.capacity(goals)
    if rate:
        _refuse_unless_covered(model, run, rate, _held_tokens(classes))
    rates = _possible_rates(model, classes, goals, rate)
    prompt_doublings, reply_doublings = (abs(math.log2(factor)) for factor in factors)
    length_error = _ERROR_PER_PROMPT_DOUBLING * prompt_doublings + _ERROR_PER_REPLY_DOUBLING * reply_doublings
    # An error in the step time moves the load that the server can take, and also the latency at that load.
    step_time_error = (_STEP_TIME_ERROR + length_error) * (1 + 1 / slope)
    factor = math.exp(math.hypot(math.log1p(capacity.tolerance or 0), step_time_error, _RUN_ERROR))
    limit = binding.name if binding else "growing queue"
    return PredictedCapacity(rate, min(rates) / factor, max(rates) * factor, limit)


def replica_load(model: FittedModel, rate: float, question: Question) -> ReplicaLoad:
    """What one replica holds when the whole target gets `rate`, which is within its capacity."""
    running, waiting, kv_tokens, _ = LongRun(model.server, _classes(model, question), _REQUESTS).occupancy(rate)
    cache_size = model.server.kv_tokens
    return ReplicaLoad(running, waiting, kv_tokens, kv_tokens / cache_size if cache_size else None)
