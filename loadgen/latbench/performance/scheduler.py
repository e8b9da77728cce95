"""Continuous batching in virtual time, by the simulator's rules, at a cost that does not grow with a reply's length.

The steps between an arrival and a completion only decode, so their total time has a closed form. For that it keeps
totals where the simulator's engine keeps each request's blocks, so the two share no code. Tests hold them equal,
request by request, also under preemption. It uses only numbers, lists and tuples, which lets the capacity
study compile it.
"""

import heapq
import math
from typing import NamedTuple


class Limits(NamedTuple):
    sequences: int
    step_tokens: int
    kv_tokens: float
    admission_kv_tokens: float
    """A request is admitted only if the cache then holds no more than this."""
    steps_ahead: int
    """1 if a batch is chosen while the step before it runs, and otherwise 0."""


class StepCosts(NamedTuple):
    """Seconds. A step takes the sum of all that apply."""

    by_tokens: list[float]
    """Indexed by the step's decoding sequences plus its prompt tokens."""
    by_sequences: list[float]
    prefill: float
    context_token: float
    attention_pair: float


class Arrivals(NamedTuple):
    """One item for each request, in the order of arrival."""

    arrived_s: list[float]
    new_tokens: list[int]
    cached_tokens: list[int]
    decode_steps: list[int]


def serve(
    arrivals: Arrivals, limits: Limits, costs: StepCosts, tokens_per_step: float
) -> tuple[list[float], list[float], list[float]]:
    """When each request was first scheduled, when it got its first token, and when its last."""
    arrived_s, new_tokens, cached_tokens, decode_steps = arrivals
    count = len(arrived_s)
    scheduled_s, first_s, last_s = [0.0] * count, [-1.0] * count, [0.0] * count
    steps_done = [0] * count  # before its latest admission
    end_step = [-1] * count  # while it decodes
    endings = [(1 << 62, -1)]  # a heap, in which the entries of preempted requests stay behind
    admitted: list[int] = []
    preempted: list[int] = []
    now_s = last_step_s = context = kv_used = 0.0
    step = decoding = next_request = prefill_left = prefill_done = 0
    prefilling = -1
    while decoding or prefilling >= 0 or len(preempted) or next_request < count:
        if not decoding and prefilling < 0 and not len(preempted):
            now_s = max(now_s, arrived_s[next_request])
            last_step_s = context = kv_used = 0.0
        chosen_s = now_s - limits.steps_ahead * last_step_s

        is_blocked = False
        while decoding > 1 and kv_used + decoding * tokens_per_step > limits.kv_tokens:
            newest = admitted.pop()
            if end_step[newest] >= 0:
                steps_done[newest] = decode_steps[newest] - (end_step[newest] - step)
                held = new_tokens[newest] + steps_done[newest] * tokens_per_step
                kv_used -= held
                context -= held + cached_tokens[newest]
                decoding -= 1
                end_step[newest] = -1
                steps_done[newest] += 1  # The step that computes it again also yields a token.
                preempted.append(newest)
                is_blocked = True

        room = limits.step_tokens - decoding
        prefill_tokens, attention_pairs, earlier_admissions = 0, 0.0, len(admitted)
        while room > 0:
            if prefilling < 0:
                has_arrival = next_request < count and arrived_s[next_request] <= chosen_s
                if is_blocked or not (len(preempted) or has_arrival):
                    break
                request = preempted[-1] if len(preempted) else next_request
                needed = new_tokens[request] + steps_done[request] * tokens_per_step
                running = decoding + len(admitted) - earlier_admissions
                kv_after = kv_used + needed + decoding * tokens_per_step
                if running >= limits.sequences or (running and kv_after > limits.admission_kv_tokens):
                    is_blocked = True
                    break
                if len(preempted):
                    preempted.pop()
                else:
                    scheduled_s[request] = now_s
                    next_request += 1
                kv_used += needed
                prefilling, prefill_left, prefill_done = request, int(needed), cached_tokens[request]
            chunk = min(room, prefill_left)
            attention_pairs += chunk * (prefill_done + chunk / 2)
            prefill_tokens += chunk
            prefill_done += chunk
            prefill_left -= chunk
            room -= chunk
            if not prefill_left:
                admitted.append(prefilling)
                prefilling = -1

        step_s = costs.by_tokens[decoding + prefill_tokens] + costs.by_sequences[decoding]
        step_s += costs.context_token * context
        growth = decoding * tokens_per_step
        steps = 1
        if prefill_tokens:
            last_step_s = step_s + costs.prefill + costs.attention_pair * attention_pairs
            now_s += last_step_s
        else:
            # Each step is longer than the one before by the same amount, as the contexts grow.
            rise_s = costs.context_token * growth
            steps = min(endings[0][0] - step, max(1, int((limits.kv_tokens - kv_used) / growth)))
            if next_request < count and not is_blocked and room > 0:
                wait_s, linear_s = max(0.0, arrived_s[next_request] - now_s), step_s - rise_s / 2
                until_arrival = 2 * wait_s / (linear_s + math.sqrt(linear_s**2 + 2 * rise_s * wait_s))
                steps = min(steps, max(1, math.ceil(until_arrival) + limits.steps_ahead))
            last_step_s = step_s + rise_s * (steps - 1)
            now_s += steps * step_s + rise_s * steps * (steps - 1) / 2
        step += steps
        kv_used += steps * growth
        context += steps * growth

        for place in range(earlier_admissions, len(admitted)):
            request = admitted[place]
            if first_s[request] < 0:
                first_s[request] = now_s
            decoding += 1
            context += new_tokens[request] + cached_tokens[request] + steps_done[request] * tokens_per_step
            end_step[request] = step + decode_steps[request] - steps_done[request]
            heapq.heappush(endings, (end_step[request], request))
        while endings[0][0] <= step:
            ending_step, request = heapq.heappop(endings)
            if end_step[request] == ending_step:
                held = new_tokens[request] + decode_steps[request] * tokens_per_step
                kv_used -= held
                context -= held + cached_tokens[request]
                decoding -= 1
                end_step[request] = -1
                last_s[request] = now_s
    return scheduled_s, first_s, last_s
