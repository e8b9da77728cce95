"""Chooses each probe from those before it: bisection whose probes grow only as the bracket narrows."""

import math
from collections.abc import Sequence

from latbench.capacity.bracket import Bracket, distance, min_uncertainty
from latbench.capacity.evidence import Probe, ProbeOutcome
from latbench.result.capacity import Limit
from latbench.spec.load import MAX_REQUESTS, MAX_STAGES
from latbench.spec.search import By, Search

MAX_LEVEL = 50_000
_MIN_REQUESTS = 16
_MIN_PROBE_S = 2
_LATENCIES_MEASURED, _LATENCIES_WARMING, _SHARE_WARMING = 8, 3, 0.1
_IDLE_IN_FLIGHT = 1 / 32
_REQUESTS_TO_GIVE_UP = 100
_MAX_WIDTH_AT_CLIENT_LIMIT = 0.2
_PLANNED_SHARE = 0.9
"""Of the time that is left. Replies slow down under a higher load, so a probe's length is only an estimate."""
FULL_PROBES_IN_TIME_LIMIT = 11
MIN_WIDE_UNCERTAINTY = 0.2

Choice = tuple[float, float]
"""The next probe's level and its number of requests. A number of 0 asks for the shortest probe."""


def bracket_of(history: Sequence[ProbeOutcome], by: By) -> Bracket:
    """The probes of a ramp are left out, as they are too short to reach a steady state."""
    return Bracket([each for each in history if each.probe.by == by and each.probe.purpose != "Ramp"])


def next_probe(search: Search, history: Sequence[ProbeOutcome]) -> Probe | Limit:
    """The probe to run, or why the search is over."""
    if not history:
        return Probe("Concurrency", 1, _MIN_REQUESTS // 2, 0)
    last, tolerance = history[-1], math.log1p(search.tolerance)
    # Lone requests come first in any search: they give it a scale, and show whether any load can pass.
    lone = bracket_of(history, "Concurrency").low
    by = search.by if lone else "Concurrency"
    bracket, cap = bracket_of(history, by), search.max or MAX_LEVEL
    latency_s = (bracket.low or lone or last).latency_s
    choice: Choice | Limit
    if bracket.low and bracket.high:
        choice = _narrow(bracket, bracket.low, bracket.high, tolerance)
    elif bracket.low:
        level = rounded_level(by, 2 * bracket.low.probe.level, cap)
        is_at_cap = level <= bracket.low.probe.level
        choice = (_confirm(bracket, bracket.low, tolerance) or "Cap") if is_at_cap else (level, 0)
    elif bracket.high:
        choice = _descend(bracket, bracket.high, _IDLE_IN_FLIGHT / latency_s if by == "Rate" else 1, tolerance)
    else:
        ramp_levels = [each.probe.level for each in history if each.probe.purpose == "Ramp" and each.passed]
        choice = rounded_level(by, max(1 / latency_s, max(ramp_levels, default=0) / 2), cap), 0
    left_s = search.time_limit.seconds - sum(outcome.load_s for outcome in history)
    longest_s = search.time_limit.seconds / FULL_PROBES_IN_TIME_LIMIT
    if choice == "Server" and len(history) < MAX_STAGES and (lower_choice := _bound_from_below(bracket, tolerance)):
        probe = sized_probe(by, lower_choice, latency_s, longest_s, left_s)
        return probe if isinstance(probe, Probe) and probe.longest else "Server"
    if isinstance(choice, str):
        return choice
    if len(history) >= MAX_STAGES:
        return "Client" if bracket.high and not bracket.high.valid else "Budget"
    level, _ = choice
    if any(each.probe.by == by and each.probe.level == level and each.probe.longest for each in history):
        longest_s = math.inf  # It had too few samples for its percentile.
    return sized_probe(by, choice, latency_s, longest_s, left_s)


def rounded_level(by: By, load: float, cap: float = math.inf) -> float:
    return min(float(f"{load:.3g}"), cap) if by == "Rate" else int(min(round(load), cap))


def _longer(outcome: ProbeOutcome, uncertainty: float, goal: float) -> Choice:
    """The same level with enough requests to bring the uncertainty to the goal, but at most four times as many."""
    return outcome.probe.level, outcome.probe.requests * min(4, max(2, (uncertainty / goal) ** 2))


def _curable_uncertainty(bracket: Bracket, outcome: ProbeOutcome, tolerance: float) -> float:
    return min(bracket.uncertainty(outcome), tolerance / 2 if outcome.probe.longest else math.inf)


def _confirm(bracket: Bracket, low: ProbeOutcome, goal: float) -> Choice | None:
    """A longer probe at a level that passed, unless its pass is already sure enough."""
    uncertainty = _curable_uncertainty(bracket, low, goal)
    return _longer(low, uncertainty, goal) if uncertainty > goal or not low.enough_samples else None


def _bound_from_below(bracket: Bracket, tolerance: float) -> Choice | None:
    """Where the longest probe passed too narrowly to be sure, one at a lower load shows what surely passes."""
    low = bracket.low
    if not (low and low.probe.longest):
        return None
    uncertainty = bracket.uncertainty_below(low)
    if uncertainty <= max(2 * tolerance, MIN_WIDE_UNCERTAINTY):
        return None
    if any(
        each.probe.longest for each in bracket.passing[:-1] if tolerance / 2 < distance(each, low) < uncertainty / 2
    ):
        return None
    level = rounded_level(low.probe.by, low.probe.level / math.exp(max(tolerance, min(uncertainty, 1) / 4)))
    is_new = level > 0 and all(each.probe.level != level or not each.probe.longest for each in bracket.passing)
    return (level, low.probe.requests) if is_new else None


def _descend(bracket: Bracket, high: ProbeOutcome, lowest: float, tolerance: float) -> Choice | Limit:
    """While no load has passed."""
    if high.probe.level > lowest:
        return rounded_level(high.probe.by, high.probe.level / 2), 0
    if not high.valid:
        return "Client"
    if not high.probe.longest and (
        high.probe.requests < _REQUESTS_TO_GIVE_UP or bracket.sampling_error(high) > tolerance
    ):
        return _longer(high, math.inf, tolerance)
    return "LowestLoad"


def _narrow(bracket: Bracket, low: ProbeOutcome, high: ProbeOutcome, tolerance: float) -> Choice | Limit:
    """Probe an end again while its uncertainty is wider than the bracket, and otherwise split the bracket."""
    width = distance(low, high)
    low_uncertainty, high_uncertainty = (_curable_uncertainty(bracket, end, tolerance) for end in (low, high))
    if low_uncertainty > (goal := max(width, tolerance)):
        return _longer(low, low_uncertainty, goal)
    if not high.valid and width < _MAX_WIDTH_AT_CLIENT_LIMIT:
        return _confirm(bracket, low, tolerance) or "Client"
    if width + high_uncertainty <= tolerance:
        return _confirm(bracket, low, tolerance) or "Server"
    if high_uncertainty > (goal := max(width, tolerance - width)):
        return _longer(high, high_uncertainty, goal)
    drop = width / 2
    is_much_longer = high.probe.requests > 4 * low.probe.requests
    if high.valid and is_much_longer and bracket.sampling_error(high) > 0:  # It failed narrowly.
        drop = min(drop, max(2 * high_uncertainty, tolerance / 2))
    for load in (high.probe.level / math.exp(drop), high.probe.level / math.exp(width / 2)):
        if low.probe.level < (level := rounded_level(low.probe.by, load)) < high.probe.level:
            needed = (min_uncertainty(low) / max(width / 2, tolerance)) ** 2
            return level, max(needed + 1, min(low.probe.requests, high.probe.requests))
    # No level lies between, as with 4 and 5 requests in flight.
    if high_uncertainty > (goal := max(width / 2, tolerance)):
        return _longer(high, high_uncertainty, goal)
    return _confirm(bracket, low, goal) or ("Server" if high.valid else "Client")


def _room_s(left_s: float, warmup_s: float, latency_s: float) -> float:
    """The longest window that ends in time. Its last replies follow it, and then those of the cool-down."""
    return _PLANNED_SHARE * left_s - warmup_s - 2 * latency_s


def within(probe: Probe, left_s: float) -> Probe | None:
    """The probe, shortened if it would not end in time. None if that would take away half of it."""
    if probe.by == "Concurrency" and not probe.latency_s:
        return probe  # Nothing says yet how long a reply takes.
    per_s = probe.level if probe.by == "Rate" else probe.level / probe.latency_s
    requests = min(probe.requests, per_s * _room_s(left_s, probe.warmup_s, probe.latency_s))
    return probe._replace(requests=math.ceil(requests)) if requests > probe.requests / 2 else None


def sized_probe(by: By, choice: Choice, latency_s: float, longest_s: float, left_s: float) -> Probe | Limit:
    level, requests = choice
    per_s = level if by == "Rate" else level / latency_s
    # A probe of more than half the longest length could not be bettered, so it gets all of it.
    longest = requests / per_s > longest_s / 2
    shortest_s = max(_MIN_PROBE_S, _LATENCIES_MEASURED * latency_s, _MIN_REQUESTS / per_s)
    wanted_s = max(longest_s if longest else requests / per_s, shortest_s)
    # A rate needs time to build its queue. A closed loop has it once all users have joined.
    warmup_s = max(_LATENCIES_WARMING * latency_s, _SHARE_WARMING * min(wanted_s, left_s) if by == "Rate" else 0)
    seconds = min(wanted_s, _room_s(left_s, warmup_s, latency_s), MAX_REQUESTS / per_s)
    if seconds <= wanted_s / 2:
        return "Budget"
    return Probe(by, level, round(per_s * seconds), warmup_s, longest, latency_s=latency_s)
