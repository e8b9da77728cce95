"""Says what a search's probes have established."""

import math
from collections.abc import Sequence

from latbench.capacity.bracket import distance
from latbench.capacity.evidence import Outcome
from latbench.capacity.search import bracket_of
from latbench.result.capacity import Capacity, Limit
from latbench.spec.search import By, Search

_CAVEATS: dict[Limit, str] = {
    "Server": "",
    "Cap": "; that is the cap (load.search.max, or the administrator's), so the server may take more",
    "Client": "; the load generator could not measure a higher load validly, so raise load.workers",
    "Budget": "; the search ended early (it has load.search.timeLimit and 40 probes), so raise timeLimit or tolerance",
    "LowestLoad": "; even the lowest load fails",
}


def stage_name(number: int, by: By, level: float) -> str:
    return f"probe-{number}-{by.lower()}-{level:g}"


def _load(outcome: Outcome) -> str:
    probe = outcome.probe
    return f"{probe.level:g} requests/s" if probe.by == "Rate" else f"concurrency {probe.level:g}"


def capacity_of(search: Search, history: Sequence[Outcome], limit: Limit) -> Capacity:
    by = search.by if bracket_of(history, "Concurrency").low else "Concurrency"
    bracket = bracket_of(history, by)
    low = next((each for each in reversed(bracket.passing) if each.enough_samples), None)
    high = bracket.high if bracket.high and bracket.high.valid else None
    found = Capacity(
        limited_by=limit, message="", probes=len(history), load_seconds=sum(each.load_s for each in history)
    )
    message = f"capacity is {'' if high else 'at least '}{_load(low)}" if low else "no capacity was established"
    if low:
        found.rate, found.concurrency = (low.probe.level, None) if by == "Rate" else (None, int(low.probe.level))
        found.stage = stage_name(1 + [each is low for each in history].index(True), by, low.probe.level)
    if low and high:
        gap = 0 if by == "Concurrency" and high.probe.level == low.probe.level + 1 else distance(low, high)
        found.tolerance = round(math.expm1(min(5, max(bracket.doubt(low), gap + bracket.doubt(high)))), 3)
        message += f" (within {found.tolerance:.1%})"
    if high:
        # A level in the other unit would be misread as one in the search's own.
        found.first_failing = high.probe.level if by == search.by else None
        found.binding = bracket.binding(high)
        message += f"; {_load(high)} fails on {found.binding}"
    found.message = message + _CAVEATS[limit]
    return found
