"""Says what a search's probes have established."""

import math
from collections.abc import Sequence

from latbench.capacity.bracket import distance
from latbench.capacity.evidence import Probe, ProbeOutcome
from latbench.capacity.search import bracket_of
from latbench.result.capacity import Capacity, Limit
from latbench.result.formatting import rate_unit
from latbench.spec.search import Search

_LIMIT_MESSAGES: dict[Limit, str] = {
    "Server": "",
    "Cap": "; that is the cap (load.search.max, or the administrator's), so the server may take more",
    "Client": "; the limit was the load generator, not the server: it could not measure {load} validly",
    "Budget": "; the search ended early (it has load.search.timeLimit and 40 probes), so raise timeLimit or tolerance",
    "LowestLoad": "; even the lowest load fails",
    "Interrupted": "; the search did not finish",
}


def stage_name(number: int, probe: Probe) -> str:
    prefix = "ramp" if probe.purpose == "Ramp" else "probe"
    return f"{prefix}-{number}-{probe.by.lower()}-{probe.level:g}"


def rounded_share(uncertainty: float) -> float:
    return round(math.expm1(min(5, uncertainty)), 3)


def capacity_of(search: Search, history: Sequence[ProbeOutcome], limit: Limit, has_turns: bool = False) -> Capacity:
    def load(outcome: ProbeOutcome) -> str:
        level = outcome.probe.level
        if outcome.probe.by == "Rate":
            return f"{level:g} {rate_unit(has_turns)}"
        return f"{level:g} conversations at once" if has_turns else f"concurrency {level:g}"

    by = search.by if bracket_of(history, "Concurrency").low else "Concurrency"
    bracket = bracket_of(history, by)
    low = next((each for each in reversed(bracket.passing) if each.enough_samples), None)
    high = bracket.high if bracket.high and bracket.high.valid else None
    bracketed = high is not None and limit != "Interrupted"
    found = Capacity(
        limited_by=limit, message="", probes=len(history), load_seconds=sum(each.load_s for each in history)
    )
    message = f"capacity is {'' if bracketed else 'at least '}{load(low)}" if low else "no capacity was established"
    if low:
        found.rate, found.concurrency = (low.probe.level, None) if by == "Rate" else (None, int(low.probe.level))
        found.stage = stage_name(1 + [each is low for each in history].index(True), low.probe)
    if low and high and bracketed:
        gap = 0 if by == "Concurrency" and high.probe.level == low.probe.level + 1 else distance(low, high)
        found.tolerance = rounded_share(max(bracket.uncertainty_below(low), gap + bracket.uncertainty_above(high)))
        message += f" (within {found.tolerance:.1%})"
    elif low and (uncertainty := bracket.uncertainty_below(low)) > math.log1p(search.tolerance):
        found.tolerance = rounded_share(uncertainty)
        message += f" (by a short probe, which may be {found.tolerance:.0%} too high)"
    if high:
        # A level in the other unit would be misread as one in the search's own.
        found.first_failing = high.probe.level if by == search.by else None
        found.binding = bracket.binding(high)
        message += f"; {load(high)} fails on {found.binding}"
    found.message = message + _LIMIT_MESSAGES[limit].format(load="a higher load" if low else "any load")
    if limit == "Client" and bracket.high and bracket.high.fault:
        found.message += f" (at {load(bracket.high)}, {bracket.high.fault})"
    return found
