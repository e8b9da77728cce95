"""Fits a server's model to the steps of its probes: what a step costs, and which limits make requests wait."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latbench.performance.simulation import Floats, front_end_exits_s
from latbench.performance.steps import DoesNotFit, Observation, Steps
from latbench.result.capacity import Curve, ServerModel, StepTime

MAX_STEP_ERROR = 0.2
"""The median error of a fitted step's time, as a share, above which the model is not used."""
MIN_STEP_TOKENS = 256
MAX_FRONT_END_FACTOR = 1.5
"""Times what a lone request takes besides its prefill, which is only roughly known."""
_KNOTS = [0, 4, 8, 16, 32, 64, 96, 128, 160, 256, 320, 512, 768, 1024, 2048, 4096, 8192, 16384, 32768]
_MERGED_STEPS = 8
_SMOOTHING = 0.02
_OUTLIER_SHARE = 0.5
_BETTER_FIT_SHARE = 0.75
_MIN_BLOCKED_REQUESTS = 6
_STEP_PERCENTILES = 32
_MAX_MISMATCHED_PROBES = 2


class _Rows(NamedTuple):
    """Runs of neighbouring steps, for the regression."""

    features: Floats
    seconds: Floats


class StepFit(NamedTuple):
    step_time: StepTime
    step_tokens: int
    overhead_s: float
    """What a request to an idle engine takes besides its prefill."""
    unexplained_s: float


def _step_token_limit(replicas: Sequence[Steps]) -> int:
    """The most tokens that steps must have held, to have finished so many prompts so soon. Rounded up."""
    bounds = [np.zeros(3)]
    for steps in replicas:
        # A step that gives no token is not seen, so only steps in which something decodes can be counted.
        unseen_before = np.cumsum(steps.decoding == 0)
        earliest = np.maximum(steps.end_s.searchsorted(steps.sent_s), np.append(0, steps.first_step[:-1]))
        earliest = np.minimum(earliest, steps.first_step)
        tokens_until = np.append(0, np.cumsum(steps.new_tokens))
        for run in (1, 2, 4, 8, 16):
            if run <= len(earliest):
                start, end = earliest[: len(earliest) - run + 1], steps.first_step[run - 1 :]
                is_seen = (unseen_before[end] == unseen_before[start]) & (steps.decoding[start] > 0)
                per_step = (tokens_until[run:] - tokens_until[:-run]) / np.maximum(end - start + 1, 1)
                bounds.append((per_step + steps.decoding[start])[is_seen])
    third_highest = float(np.sort(np.concatenate(bounds))[-3])
    if not third_highest:  # Prompts never ran beside other requests, so how they were split makes no difference.
        third_highest = max(float(steps.prompt_tokens.max()) for steps in replicas)
    return int(2 ** math.ceil(math.log2(max(0.95 * third_highest, MIN_STEP_TOKENS))))


def _prefill_tokens(steps: Steps, step_tokens: int) -> Floats:
    """Each step's prompt tokens, if every prompt was computed as late as its first token allows."""
    room = np.where(steps.decoding > 0, np.maximum(step_tokens - steps.decoding, 1), steps.prompt_tokens.sum())
    finished, room_until = np.cumsum(steps.prompt_tokens), np.cumsum(room)
    computed = np.maximum.accumulate((finished - room_until)[::-1])[::-1] + room_until
    prefill_tokens = np.diff(computed, prepend=0)
    return np.where(prefill_tokens < 0.5, 0, prefill_tokens)


def _knots(highest: float) -> list[int]:
    """The last segment is at least half as long as its start, so that its slope rests on enough data."""
    below = [knot for knot in _KNOTS if 1.5 * knot < highest]
    return [*(below or [0]), max(1, math.ceil(highest))]


def _segments(counts: Floats, knots: list[int]) -> Floats:
    """How much of each segment between the knots lies under each count."""
    return np.asarray((counts[:, None] - np.array(knots[:-1])).clip(0, np.diff(knots)))


def _starts_s(steps: Steps) -> tuple[Floats, Floats]:
    """When each step began, and whether the engine had been idle. Then it is when the first request was sent."""
    first_sent_s = np.full(len(steps.end_s), np.inf)
    np.minimum.at(first_sent_s, steps.first_step, steps.sent_s)
    previous_end_s = np.append(-np.inf, steps.end_s[:-1])
    was_idle = (steps.decoding == 0) & (first_sent_s > previous_end_s) & np.isfinite(first_sent_s)
    return np.where(was_idle, first_sent_s, previous_end_s), was_idle.astype(np.float64)


def _rows(steps: Steps, step_tokens: int, token_knots: list[int], sequence_knots: list[int]) -> _Rows:
    prefill_tokens = _prefill_tokens(steps, step_tokens)
    has_prefill = prefill_tokens > 0
    tokens = steps.decoding + prefill_tokens
    step_count = np.maximum(1, np.ceil(tokens / step_tokens - 1e-9))
    start_s, was_idle = _starts_s(steps)
    # Neighbouring steps with prompt tokens are summed, since how they split their prompts is not known.
    starts_a_run = np.append(True, has_prefill[1:] != has_prefill[:-1]) | (was_idle > 0)
    place = np.arange(len(tokens))
    place_in_run = place - np.maximum.accumulate(np.where(starts_a_run, place, 0))
    edges = np.flatnonzero(place_in_run % np.where(has_prefill, _MERGED_STEPS, 2 * _MERGED_STEPS) == 0)
    columns = [
        np.column_stack([step_count, has_prefill * step_count, steps.context_tokens, steps.attention_pairs, was_idle]),
        _segments(tokens / step_count, token_knots) * step_count[:, None],
        _segments(steps.decoding, sequence_knots),
    ]
    features = np.hstack([np.add.reduceat(column, edges) for column in columns])
    seconds = np.add.reduceat(steps.end_s - start_s, edges)
    is_usable = np.isfinite(seconds) & (seconds > 0)
    return _Rows(features[is_usable], seconds[is_usable])


def _nonnegative_least_squares(gram: Floats, moments: Floats) -> Floats:
    """Lawson and Hanson's active-set method, on the normal equations."""
    scale = np.sqrt(np.diag(gram)) + 1e-30
    gram, moments = gram / np.outer(scale, scale) + 1e-9 * np.eye(len(scale)), moments / scale
    solution, is_free = np.zeros(len(scale)), np.zeros(len(scale), bool)
    for _ in range(3 * len(scale)):
        gradient = np.where(is_free, 0, moments - gram @ solution)
        if gradient.max() <= 1e-9 * abs(moments).max():
            break
        is_free[gradient.argmax()] = True
        while True:
            trial = np.zeros(len(scale))
            trial[is_free] = np.linalg.solve(gram[np.ix_(is_free, is_free)], moments[is_free])
            if not (is_negative := trial < 0).any():
                break
            shares = solution[is_negative] / (solution[is_negative] - trial[is_negative])
            solution += shares.min() * (trial - solution)
            is_free[np.flatnonzero(is_negative)[shares.argmin()]] = False
        solution = trial
    return np.asarray(solution / scale)


def _regress(rows: _Rows, knots: tuple[list[int], list[int]]) -> tuple[Floats, float]:
    """The cost of each feature in seconds, and the median error as a share."""
    features, seconds = rows
    # Where a segment of a curve has no data, a weak pull towards its neighbours' slopes decides it.
    pulls, column = [], features.shape[1] - sum(len(curve) - 1 for curve in knots)
    for curve in knots:
        for segment in range(len(curve) - 2):
            pull = np.zeros(features.shape[1])
            pull[column + segment : column + segment + 2] = -curve[segment + 1], curve[segment + 1]
            pulls.append(pull)
        column += len(curve) - 1
    pull_matrix = np.reshape(pulls, (-1, features.shape[1]))
    smoothing = _SMOOTHING * pull_matrix.T @ pull_matrix / np.median(seconds)
    predicted_s, trust = seconds, np.ones(len(seconds))
    for _ in range(3):
        # With these weights the errors sum to zero, so the model's engine is busy for as long as the real one.
        weighted = features.T * (trust / predicted_s)
        costs = _nonnegative_least_squares(weighted @ features + smoothing, weighted @ seconds)
        predicted_s = np.maximum(features @ costs, 1e-6)
        errors = abs(seconds / predicted_s - 1)
        trust = np.minimum(1, _OUTLIER_SHARE / np.maximum(errors, 1e-9)) ** 2
    order = np.argsort(errors)
    time_until_s = np.cumsum(seconds[order])
    return costs, float(errors[order][time_until_s.searchsorted(time_until_s[-1] / 2)])


def _curve(knots: list[int], slopes_s: Floats, base_s: float) -> Curve:
    return Curve(counts=knots, ms=(1e3 * (base_s + np.append(0, np.cumsum(slopes_s * np.diff(knots))))).tolist())


def _schedules_ahead(replicas: Sequence[Steps], step_tokens: int, overhead_s: float) -> bool:
    """Such an engine never puts a request in the very next step. Others do so whenever they have room."""
    steps_waited = []
    for steps in replicas:
        next_step = steps.end_s.searchsorted(steps.sent_s + overhead_s) + 1
        was_decoding = steps.decoding[np.minimum(next_step - 1, len(steps.end_s) - 1)] > 0
        fits_a_step = steps.new_tokens < step_tokens
        steps_waited.append((steps.first_step - next_step)[was_decoding & fits_a_step])
    waited = np.concatenate(steps_waited)
    return bool((waited == 1).sum() > 2 * (waited == 0).sum())


def _front_end_s(
    observations: Sequence[Observation], overhead_s: float, step_time: StepTime, schedules_ahead: bool
) -> float:
    """The most that the front end can spend on each request, one at a time, given how soon they were scheduled."""
    sent_and_deadlines_s = []
    for observation in observations:
        deadline_s = np.full(len(observation.replica_of), np.inf)
        for steps in observation.timelines:
            curve = step_time.by_tokens
            prefill_s = np.interp(steps.prompt_tokens, curve.counts, curve.ms) / 1e3
            start_s = np.where(steps.decoding > 0, np.append(0, steps.end_s[:-1]), steps.end_s - prefill_s)
            is_ahead = schedules_ahead & (steps.decoding[steps.first_step] > 0)
            deadline_s[steps.request_index] = start_s[steps.first_step - is_ahead]
        sent_and_deadlines_s.append((observation.requests.sent_s, deadline_s))

    def late_share(service_s: float) -> float:
        is_late = [
            front_end_exits_s(sent_s, service_s) - service_s + overhead_s / 2 > deadline_s
            for sent_s, deadline_s in sent_and_deadlines_s
        ]
        return float(np.concatenate(is_late).mean())

    low_s, high_s, allowed = 0.0, MAX_FRONT_END_FACTOR * overhead_s, late_share(0) + 0.005
    for _ in range(12):
        middle_s = (low_s + high_s) / 2
        low_s, high_s = (middle_s, high_s) if late_share(middle_s) <= allowed else (low_s, middle_s)
    return low_s


def _limits(
    observations: Sequence[Observation], step_tokens: int, front_end_s: float, delay_s: float
) -> tuple[int | None, bool]:
    """The batch limit if requests were seen to wait for it, and whether they waited for the KV cache."""
    batches, kv_needs = [], []
    highest_batch = highest_kv = 0.0
    for observation in observations:
        ready_s = front_end_exits_s(observation.requests.sent_s, 1.1 * front_end_s) + front_end_s + 2 * delay_s
        for steps in observation.timelines:
            batch = steps.decoding + steps.prompts
            highest_batch = max(highest_batch, float(np.percentile(batch, 99)))
            highest_kv = max(highest_kv, float((steps.kv_tokens + steps.prompt_tokens).max()))
            place = np.arange(len(steps.end_s))
            waiting = np.minimum(steps.first_step.searchsorted(place, "right"), len(steps.first_step) - 1)
            # Some engines choose a batch one step ahead, so a request must have been ready two steps before.
            waited_steps = place - steps.end_s.searchsorted(ready_s[steps.request_index[waiting]])
            # With room in the batch and the cache, its prompt would have been done so many steps later.
            prompt_tokens = steps.prompt_tokens + steps.new_tokens[waiting]
            later_steps = np.floor(1.3 * prompt_tokens / np.maximum(step_tokens - steps.decoding, 1))
            blocked = np.flatnonzero((waited_steps > 2) & (steps.first_step[waiting] - place > later_steps))
            blocked = blocked[np.unique(waiting[blocked], return_index=True)[1]]  # one step for each request
            batches.append(batch[blocked])
            kv_needs.append((steps.kv_tokens + prompt_tokens)[blocked])
    batch, kv_need = np.concatenate(batches), np.concatenate(kv_needs)
    if len(batch) < _MIN_BLOCKED_REQUESTS:
        return None, False
    # A limit shows as many requests that waited at the same, highest level. Others waited for some other cause.
    largest = round(float(np.percentile(batch, 80)))
    is_full_batch = (batch >= 0.97 * largest) & (largest >= 0.9 * highest_batch)
    is_usual_batch = abs(batch / np.median(batch) - 1) <= 0.03
    if is_usual_batch.sum() >= max(5 * _MIN_BLOCKED_REQUESTS, 0.6 * len(batch)):
        # Requests that were matched to the wrong replica can make some batches seem higher still.
        largest, is_full_batch = round(float(np.median(batch))), batch >= 0.97 * np.median(batch)
    is_full_cache = kv_need >= 0.93 * highest_kv

    def is_common(is_at_limit: NDArray[np.bool_], min_share: float) -> bool:
        return bool(is_at_limit.sum() >= max(_MIN_BLOCKED_REQUESTS, min_share * len(batch)))

    has_batch_limit = is_common(is_full_batch & ~is_full_cache, 0.25) or is_common(is_full_batch, 0.9)
    has_cache_limit = (
        is_common(is_full_cache & ~is_full_batch, 0.1) if has_batch_limit else is_common(is_full_cache, 0.4)
    )
    return largest if has_batch_limit else None, has_cache_limit


def with_full_cache(model: ServerModel, replicas: Sequence[Steps]) -> ServerModel:
    """The model with a KV cache that these steps just filled.

    An engine that keeps some of its cache free for growing replies preempts far less often, so that is fitted too.
    """
    in_use = [steps.kv_tokens + steps.prompt_tokens for steps in replicas]
    kv_tokens = math.ceil(max(tokens.max() for tokens in in_use))
    on_admission = max(float(tokens[steps.first_step].max()) for tokens, steps in zip(in_use, replicas, strict=True))
    return model.model_copy(update={"kv_tokens": kv_tokens, "kv_headroom": 1 - on_admission / kv_tokens})


def _replica_count(observations: Sequence[Observation]) -> int:
    """A light load leaves replicas idle, and unmatched requests can look like one more. So larger probes decide."""
    counts = [observation.replica_count for observation in observations]
    return int(np.bincount(counts, weights=[len(observation.replica_of) for observation in observations]).argmax())


def _routing(observations: Sequence[Observation], replicas: int) -> Literal["Even", "Random"]:
    """Even, if requests took turns, or went to the least busy replica more often than by chance."""
    excesses, repeats = [], [np.zeros(1, bool)]
    for observation in observations:
        if observation.replica_count == replicas:
            sent_s, replica_of = observation.requests.sent_s, observation.replica_of
            own = [replica_of == replica for replica in range(replicas)]
            ended = [np.sort(observation.timings.last_s[each]).searchsorted(sent_s) for each in own]
            in_flight = np.array([np.cumsum(each) - each for each in own]) - ended
            is_least_busy = in_flight == in_flight.min(axis=0)
            excesses.append(is_least_busy[replica_of, np.arange(len(sent_s))] - is_least_busy.mean(axis=0))
            overlaps_previous = observation.timings.last_s[:-1] > observation.timings.first_s[1:]
            repeats.append((replica_of[1:] == replica_of[:-1])[overlaps_previous])
    # A random choice has no excess, and repeats the previous choice once in `replicas` times.
    prefers_less_busy = np.concatenate(excesses).mean() > 0.15
    takes_turns = np.concatenate(repeats).mean() < 0.6 / replicas
    return "Even" if prefers_less_busy or takes_turns else "Random"


def fit_steps(timelines: Sequence[Steps], step_tokens: int) -> StepFit:
    most_tokens = max(float((steps.decoding + steps.prompt_tokens).max()) for steps in timelines)
    token_knots = _knots(min(step_tokens, most_tokens))
    sequence_knots = _knots(max(float(steps.decoding.max()) for steps in timelines))
    parts = [_rows(steps, step_tokens, token_knots, sequence_knots) for steps in timelines]
    rows = _Rows(np.vstack([part.features for part in parts]), np.concatenate([part.seconds for part in parts]))
    costs_s, step_error = _regress(rows, (token_knots, sequence_knots))
    base_s, prefill_s, context_s, attention_s, overhead_s = costs_s[:5].tolist()
    token_slopes_s, sequence_slopes_s = np.split(costs_s[5:], [len(token_knots) - 1])
    step_time = StepTime(
        by_tokens=_curve(token_knots, token_slopes_s, base_s),
        by_sequences=_curve(sequence_knots, sequence_slopes_s, 0),
        prefill_ms=1e3 * prefill_s,
        context_token_ms=1e3 * context_s,
        attention_pair_ms=1e3 * attention_s,
        median_error=step_error,
    )
    return StepFit(step_time, step_tokens, overhead_s, float(abs(rows.features @ costs_s - rows.seconds).sum()))


def _well_matched(observations: Sequence[Observation]) -> Sequence[Observation]:
    """Overloaded replicas take equally long steps, so a probe's requests can be matched to the wrong ones."""

    def is_well_matched(observation: Observation) -> bool:
        if observation.replica_count == 1:
            return True
        own_fit = fit_steps(observation.timelines, _step_token_limit(observation.timelines))
        return own_fit.step_time.median_error <= MAX_STEP_ERROR

    kept = [observation for observation in observations if is_well_matched(observation)]
    return kept if kept and len(observations) - len(kept) <= _MAX_MISMATCHED_PROBES else observations


def fit(observations: Sequence[Observation]) -> ServerModel:
    """Raises DoesNotFit."""
    observations = _well_matched(observations)
    replicas = [steps for observation in observations for steps in observation.timelines]
    best = fit_steps(replicas, _step_token_limit(replicas))
    # A few mismatched requests can make the limit seem too high. The long steps that it splits then show that.
    while best.step_tokens > MIN_STEP_TOKENS:
        halved = fit_steps(replicas, best.step_tokens // 2)
        if halved.unexplained_s > _BETTER_FIT_SHARE * best.unexplained_s:
            break
        best = halved
    step_time, step_tokens, overhead_s, _ = best
    if step_time.median_error > MAX_STEP_ERROR:
        raise DoesNotFit(f"what a step holds explains its time only to {step_time.median_error:.0%}")
    schedules_ahead = _schedules_ahead(replicas, step_tokens, overhead_s)
    front_end_s = _front_end_s(observations, overhead_s, step_time, schedules_ahead)
    delay_s = max(0, overhead_s - front_end_s)
    max_sequences, has_cache_limit = _limits(observations, step_tokens, front_end_s, delay_s)
    replica_count = _replica_count(observations)
    outputs = np.concatenate([each.requests.output_tokens for each in observations])
    decode_steps = np.concatenate([each.requests.decode_steps for each in observations])
    steps_per_token = decode_steps[outputs > 1] / (outputs[outputs > 1] - 1)
    if not len(steps_per_token):
        raise DoesNotFit("replies of one token show no steps")
    shares = (np.arange(_STEP_PERCENTILES) + 0.5) / _STEP_PERCENTILES
    model = ServerModel(
        step_time=step_time,
        max_step_tokens=step_tokens,
        max_sequences=max_sequences,
        schedules_ahead=schedules_ahead,
        front_end_ms=1e3 * front_end_s,
        delay_ms=1e3 * delay_s,
        replicas=replica_count,
        routing=_routing(observations, replica_count),
        steps_per_token=None if steps_per_token.mean() > 0.995 else np.quantile(steps_per_token, shares).tolist(),
    )
    return with_full_cache(model, replicas) if has_cache_limit else model
