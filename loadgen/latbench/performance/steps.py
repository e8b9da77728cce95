"""Works out an engine's steps from the times at which tokens reached the client.

The tokens of one step arrive together. So requests whose tokens keep coinciding ran on the same replica, and their
tokens give each step's end, its sequences and their context. First tokens show where prompts were computed.
"""

import math
from typing import NamedTuple

import numpy as np

from latbench.performance.simulation import Floats, Ints, Requests, Timings

MAX_REPLICAS = 16
_SAME_STEP_S = 1e-4
"""One request's events that are closer than this came from one step, as with speculation."""
_COMPARED_TOKENS = 64
_CLOSE_MISMATCH = 0.25
_JITTER_S, _JITTER_PER_STREAM_S, _MAX_JITTER_IN_STEPS = 5e-4, 5e-5, 0.25
_MIN_TIMELINE_SHARE = 0.15
"""Of the busiest timeline's requests. Fewer than that are requests that were not matched to their replica."""
_MIN_PAUSE_STEPS = 4
_BUSY_PERCENTILE = 85


class DoesNotFit(Exception):
    """The model cannot describe this server or workload. The message says why, for the result."""


class Steps(NamedTuple):
    """The steps of one replica that gave any token. Up to `sent_s`, each field has one item for each step."""

    end_s: Floats
    decoding: Floats
    context_tokens: Floats
    kv_tokens: Floats
    """The context without its cached prefixes, which requests share."""
    prompts: Floats
    """How many prompts were finished, those that were computed again after a preemption included."""
    prompt_tokens: Floats
    attention_pairs: Floats
    sent_s: Floats
    """From here on, one item for each of the replica's requests, by its first step and then as sent."""
    first_step: Ints
    new_tokens: Ints
    request_index: Ints


class Observation(NamedTuple):
    """All that the model needs of one probe."""

    requests: Requests
    timings: Timings
    is_measured: np.typing.NDArray[np.bool_]
    """False in the warm-up and the cool-down."""
    replica_count: int
    replica_of: Ints
    timelines: list[Steps]


class _Timeline:
    """The ends of one replica's steps, as far as they are known."""

    def __init__(self) -> None:
        self._ends_s, self._size = np.empty(1024), 0
        self.last_s = -np.inf

    @property
    def ends_s(self) -> Floats:
        return self._ends_s[: self._size]

    def mismatch(self, tokens_s: Floats, jitter_s: float) -> float:
        """Infinite unless most tokens are within the jitter of a step's end. Few tokens to compare make it larger."""
        ends_s = self.ends_s
        compared_s = tokens_s[: max(1, min(_COMPARED_TOKENS, int(tokens_s.searchsorted(self.last_s))))]
        after = np.minimum(ends_s.searchsorted(compared_s), self._size - 1)
        distances_s = np.minimum(abs(ends_s[after] - compared_s), abs(ends_s[after - 1] - compared_s))
        distances_s.sort()
        distance_s = float(distances_s[3 * len(compared_s) // 4])
        return distance_s / jitter_s + 1 / math.sqrt(len(compared_s)) if distance_s <= jitter_s else math.inf

    def extend(self, tokens_s: Floats, margin_s: float) -> None:
        if tokens_s[-1] <= self.last_s + margin_s:
            return
        later_s = tokens_s[tokens_s.searchsorted(self.last_s + margin_s) :]
        size = self._size + len(later_s)
        if size > len(self._ends_s):
            self._ends_s = np.resize(self._ends_s, 2 * size)
        self._ends_s[self._size : size] = later_s
        self._size, self.last_s = size, float(later_s[-1])


def _match_timelines(
    sent_s: Floats, streams: list[Floats], first_s: Floats, jitters_s: Floats
) -> tuple[Ints, list[_Timeline]]:
    """`jitters_s` is how far each request's tokens may be from the ends of their steps."""
    timeline_of = np.zeros(len(streams), np.int64)
    timelines: list[_Timeline] = []
    for request in np.argsort(first_s).tolist():
        tokens_s, jitter_s = streams[request], float(jitters_s[request])
        mismatches = {
            replica: timeline.mismatch(tokens_s, jitter_s)
            for replica, timeline in enumerate(timelines)
            if timeline.last_s + jitter_s >= tokens_s[0]
        }
        best = min(mismatches.values(), default=math.inf)
        if best < math.inf:
            # Of two timelines that are the same replica, the earlier one gets the request, so that the other ends.
            chosen = next(replica for replica, mismatch in mismatches.items() if mismatch <= best + _CLOSE_MISMATCH)
        elif idle := [replica for replica in range(len(timelines)) if replica not in mismatches]:
            chosen = next((replica for replica in idle if timelines[replica].last_s <= sent_s[request]), idle[0])
        elif len(timelines) < MAX_REPLICAS:
            chosen = len(timelines)
            timelines.append(_Timeline())
        else:
            raise DoesNotFit(f"the tokens do not arrive in the steps of {MAX_REPLICAS} or fewer engines")
        timeline_of[request] = chosen
        timelines[chosen].extend(tokens_s, jitter_s)
    return timeline_of, timelines


def _replicas(timeline_of: Ints, timings: Timings) -> tuple[int, Ints]:
    """How many replicas there are, and which served each request.

    After a mismatch, a replica can go on in another timeline. So what counts is how many are busy at once.
    """
    periods = []  # Each is a timeline's busy period: its start, its end and its requests.
    for timeline in np.unique(timeline_of):
        own = np.flatnonzero(timeline_of == timeline)
        own = own[np.argsort(timings.first_s[own])]
        busy_until_s = np.maximum.accumulate(timings.last_s[own])
        for part in np.split(own, 1 + np.flatnonzero(timings.first_s[own[1:]] > busy_until_s[:-1])):
            periods.append((float(timings.first_s[part[0]]), float(timings.last_s[part].max()), part))
    periods.sort(key=lambda period: period[0])
    starts_s, ends_s = np.sort([period[:2] for period in periods], axis=0).T
    busy = starts_s.searchsorted(timings.first_s, "right") - ends_s.searchsorted(timings.first_s)
    count = max(1, int(np.percentile(busy, _BUSY_PERCENTILE, method="lower")))
    replica_of, free_at_s = np.zeros(len(timeline_of), np.int64), [-math.inf] * count
    for _, end_s, part in periods:
        replica = free_at_s.index(min(free_at_s))
        replica_of[part], free_at_s[replica] = replica, max(end_s, free_at_s[replica])
    return count, replica_of


def _timelines(requests: Requests, streams: list[Floats], timings: Timings) -> tuple[Ints, list[_Timeline]]:
    """A wide jitter suits a front end that is slow to send tokens. A narrow one tells replicas apart better."""
    first_s, last_s = timings.first_s, timings.last_s
    usual_step_s = max(_SAME_STEP_S, float((last_s - first_s).sum() / max(1, requests.decode_steps.sum())))
    wide_s = np.full(len(streams), _MAX_JITTER_IN_STEPS * usual_step_s)
    widely = _match_timelines(requests.sent_s, streams, first_s, wide_s)
    replica_count, _ = _replicas(widely[0], timings)
    if replica_count == 1:
        only = _Timeline()
        for request in np.argsort(first_s).tolist():
            only.extend(streams[request], float(wide_s[0]))
        return np.zeros(len(streams), np.int64), [only]
    open_streams = np.sort(first_s).searchsorted(first_s) - np.sort(last_s).searchsorted(first_s)
    narrow_s = np.minimum(_JITTER_S + _JITTER_PER_STREAM_S * open_streams, wide_s)
    narrowly = _match_timelines(requests.sent_s, streams, first_s, narrow_s)
    # Timelines beyond the replicas mean that the narrow jitter split some of them.
    has_split = len(narrowly[1]) > max(len(widely[1]), _replicas(narrowly[0], timings)[0])
    return widely if has_split else narrowly


def _steps_of(ends_s: Floats, own: Ints, requests: Requests, streams: list[Floats]) -> Steps:
    """`own` are the replica's requests."""
    sizes = requests.decode_steps[own] + 1
    starts = np.cumsum(sizes) - sizes
    step_of = ((ends_s[1:] + ends_s[:-1]) / 2).searchsorted(np.concatenate([streams[each] for each in own]))
    position = np.arange(len(step_of)) - np.repeat(starts, sizes)
    new_tokens = np.maximum(requests.prompt_tokens - requests.cached_tokens, 1)[own]
    cached = np.repeat(requests.cached_tokens[own], sizes)
    held = np.repeat(new_tokens, sizes) + position * np.repeat(requests.output_tokens[own] / sizes, sizes)
    ends_a_prefill = (position == 0) | (np.diff(step_of, prepend=0) >= _MIN_PAUSE_STEPS)
    prefills, decodes = np.flatnonzero(ends_a_prefill), np.flatnonzero(~ends_a_prefill)

    def total(tokens: Ints, values: Floats | None = None) -> Floats:
        weights = None if values is None else values[tokens]
        return np.bincount(step_of[tokens], weights, minlength=len(ends_s)).astype(np.float64)

    order = np.lexsort((own, step_of[starts]))
    return Steps(
        ends_s,
        decoding=total(decodes),
        context_tokens=total(decodes, held + cached),
        kv_tokens=total(decodes, held),
        prompts=total(prefills),
        prompt_tokens=total(prefills, held),
        attention_pairs=total(prefills, held * (cached + held / 2)),
        sent_s=requests.sent_s[own][order],
        first_step=step_of[starts][order],
        new_tokens=new_tokens[order],
        request_index=own[order],
    )


def observe(requests: Requests, is_measured: np.typing.NDArray[np.bool_], events_s: list[Floats]) -> Observation:
    """`events_s` has the times of each request's token events. The requests' decode_steps are taken from them."""
    streams = []
    for times_s in events_s:
        is_new_step = times_s[1:] - times_s[:-1] > _SAME_STEP_S
        streams.append(times_s if is_new_step.all() else times_s[np.append(True, is_new_step)])
    requests = requests._replace(decode_steps=np.array([len(stream) - 1 for stream in streams]))
    first_s, last_s = np.array([(stream[0], stream[-1]) for stream in streams]).T
    timings = Timings(first_s, first_s, last_s)
    timeline_of, timelines = _timelines(requests, streams, timings)
    by_first_token, shares = np.argsort(first_s), np.bincount(timeline_of)
    steps = [
        _steps_of(timelines[index].ends_s, by_first_token[timeline_of[by_first_token] == index], requests, streams)
        for index in np.flatnonzero(shares >= _MIN_TIMELINE_SHARE * shares.max())
    ]
    return Observation(requests, timings, is_measured, *_replicas(timeline_of, timings), steps)
