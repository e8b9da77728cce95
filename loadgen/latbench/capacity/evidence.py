"""What one probe's requests say about its load: how far it is from each limit, and how much of that is chance."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.percentiles import rank_of
from latbench.spec.objective import samples_needed
from latbench.spec.search import By

Floats = NDArray[np.float64]
ERRORS, QUEUE = "error rate", "growing queue"
SIGMAS = 2.5
"""How many standard errors put a figure beyond chance."""
_LATENCY_SIGMAS, _BACKLOG_SIGMAS, _ABANDON_SIGMAS = 1.5, 2.0, 5
_BATCHES = 8
_MAX_BURST_FALL = 0.5
_SWING_LATENCIES = 2.5
# An overloaded queue's trend has a standard error of this over the root of the request count: 0.5 from Poisson
# arrivals with a fixed total, and the rest from uneven requests.
_TREND_NOISE = 0.7
_MAX_CHECK_OVERLOAD = 1.0
"""The share by which a probe at the model's capacity may overload the server before it is abandoned."""


class Probe(NamedTuple):
    by: By
    level: float
    requests: int
    warmup_s: float
    longest: bool = False
    """Whether it is as long as the time limit lets a probe be, so that its verdict has to stand."""
    purpose: Literal["Bisection", "Ramp", "Check"] = "Bisection"
    """A Ramp probe is a burst that only gives a model its data. A Check is at the capacity that the model gives."""
    latency_s: float = 0
    """That of a passing load, by which it was sized."""


class Margin(NamedTuple):
    """How far a figure is above its limit, with a standard error."""

    excess: float
    standard_error: float
    failed: bool
    tail: float = 1
    """The share of requests that decide the figure."""
    measured_s: float = math.inf
    """Of a queue: the time in which its requests were sent."""


class ProbeOutcome(NamedTuple):
    probe: Probe
    margins: Mapping[str, Margin]
    latency_s: float
    """How long a request, or a whole conversation, took on average."""
    load_s: float
    enough_samples: bool = True
    valid: bool = True
    fault: str = ""
    """Why it is invalid, with the cure."""

    @property
    def passed(self) -> bool:
        return self.valid and not any(margin.failed for margin in self.margins.values())


class ObjectiveSamples(NamedTuple):
    """One objective's figure for each request, in the order sent. A failure is infinitely slow."""

    percentile: float
    max_ms: float
    values_ms: Floats
    share: float = 1
    """Of the probe's requests, for a class's objective."""

    @property
    def tail(self) -> float:
        """The share of the probe's requests that may be slower."""
        return self.share * (1 - self.percentile / 100)


class Traffic(NamedTuple):
    """Every request that a probe sent, with those of its warm-up and those that failed or were cut off."""

    sent_s: Floats
    ended_s: Floats
    prompt_tokens: NDArray[np.integer]
    output_tokens: NDArray[np.integer]


def latency_margin(samples: ObjectiveSamples) -> Margin:
    """The logarithm of the percentile over its limit."""
    # Neighbouring requests wait in the same queue, so only long runs of them are independent.
    parts = [samples.values_ms, *np.array_split(samples.values_ms, min(_BATCHES, len(samples.values_ms)))]
    ranks = [rank_of(samples.percentile, len(part)) - 1 for part in parts]
    found_ms = np.array([np.partition(part, rank)[rank] for part, rank in zip(parts, ranks, strict=True)])
    whole, *batches = np.log(np.clip(found_ms / max(samples.max_ms, 1e-9), 0.001, 10)).tolist()
    standard_error = float(np.std(batches)) / math.sqrt(max(1, len(batches) - 1))
    failed, count = bool(found_ms[0] > samples.max_ms), len(samples.values_ms)
    if count < samples_needed(samples.percentile):
        # Of so few, one slow request is the percentile. To fail on it would send the search down to loads at which
        # samples take hours to come, so it takes more of them than chance explains.
        allowed = count * (1 - samples.percentile / 100)
        failed &= bool(np.count_nonzero(samples.values_ms > samples.max_ms) > allowed + SIGMAS * math.sqrt(allowed))
    return Margin(whole, standard_error, failed, max(0.001, samples.tail))


def error_margin(failed: int, sent: int, max_error_rate: float) -> Margin:
    share = failed / sent
    return Margin(share - max_error_rate, math.sqrt(share * (1 - share) / sent), share > max_error_rate)


def queue_margin(sent_s: Floats, took_s: Floats, traffic: Traffic | None = None) -> Margin:
    """The share by which the server is overloaded, from the measured requests that have ended, in the order sent.

    Rising latency shows an overload only where requests are served in turn. A backlog grows under any scheduler, but
    it takes `traffic`, which is known once the probe is over.
    """
    third = len(sent_s) // 3
    span_s = float(sent_s[-third:].mean() - sent_s[:third].mean()) if third >= 3 else 0
    if span_s <= 0:
        return Margin(0, 1, failed=False)

    def trend(seconds: Floats) -> float:
        return float(seconds[-third:].mean() - seconds[:third].mean()) / span_s

    def scatter(seconds: Floats) -> float:
        return math.sqrt(seconds[:third].var() + seconds[-third:].var()) / span_s

    def margin(growth: float, own_error: float, sigmas: float) -> Margin:
        standard_error = math.hypot(own_error, _TREND_NOISE / math.sqrt(len(sent_s)))
        return Margin(growth, standard_error, growth > sigmas * standard_error, measured_s=float(np.ptp(sent_s)))

    signs = [margin(trend(took_s), scatter(took_s) / math.sqrt(third), _LATENCY_SIGMAS)]
    for backlog in _backlogs(traffic, sent_s) if traffic else ():
        backlog_s = backlog * span_s / (len(sent_s) - third)
        growth = trend(backlog_s)
        # A backlog changes slowly, so its scatter around the trend does not average out.
        signs.append(margin(growth, scatter(backlog_s - growth * sent_s), _BACKLOG_SIGMAS))
    if failed := [sign for sign in signs if sign.failed]:
        return max(failed, key=lambda sign: sign.excess - SIGMAS * sign.standard_error)
    return max(signs, key=lambda sign: sign.excess + SIGMAS * sign.standard_error)


def burst_margin(sent_s: Floats, took_s: Floats) -> Margin:
    """The same for a burst with no warm-up, whose backlog grows from nothing at any load.

    Where latency falls steeply, the early requests have waited for the burst to end, which is an overload too.
    """
    margin = queue_margin(sent_s, took_s)
    is_starving = -margin.excess > _MAX_BURST_FALL + SIGMAS * margin.standard_error
    return margin._replace(excess=-margin.excess, failed=True) if is_starving else margin


def _backlogs(traffic: Traffic, at_s: Floats) -> Iterator[Floats]:
    """What is open at each of these times, in mean requests: by count, by prompt tokens and by output tokens.

    A scheduler that starves the longest requests leaves few of them open, but much of the work.
    """

    def total_by(times_s: Floats, sizes: Floats) -> Floats:
        order = np.argsort(times_s)
        return np.append(0, sizes[order].cumsum())[times_s[order].searchsorted(at_s)]

    for sizes in (np.ones(len(traffic.sent_s)), traffic.prompt_tokens, traffic.output_tokens):
        if sizes.any():
            shares = sizes / sizes.mean()
            yield total_by(traffic.sent_s, shares) - total_by(traffic.ended_s, shares)


def swing(latency_s: float, measured_s: float) -> float:
    """The growth that a server can show with no overload, as its batch fills or swings and replies slow with it."""
    return _SWING_LATENCIES * latency_s / measured_s


def should_abandon(probe: Probe, planned: int, objectives: Iterable[ObjectiveSamples], queue: Margin | None) -> bool:
    """Whether a probe of `planned` requests is not worth finishing, given those that have ended."""
    sure_overload = queue.excess - _ABANDON_SIGMAS * queue.standard_error if queue else 0
    if probe.purpose == "Check":  # A model needs the whole of a probe to replay it, also of one that fails.
        return sure_overload > _MAX_CHECK_OVERLOAD
    return bool(queue and sure_overload > swing(probe.latency_s, queue.measured_s)) or any(
        np.count_nonzero(each.values_ms > each.max_ms) > 2 + 2 * planned * each.tail for each in objectives
    )
