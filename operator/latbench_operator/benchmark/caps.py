"""The administrator's caps on load: checked in the spec where it tells, and else while the load runs."""

from collections.abc import Iterator

from latbench.plan.request_classes import classes_in
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages
from latbench_operator.benchmark.observe import Observation
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.settings import Limits

_OVER_LIMIT = "OverLimit"
# Long enough to pass over a burst, as when closed-loop users all start at once.
_MAX_EXCESS_S = 10


def _mean_turns(spec: BenchmarkSpec, stage: Stage) -> float:
    classes = classes_in(spec, stage)
    turns = sum(one.weight * (one.conversation.turns if one.conversation else 1) for one in classes)
    return turns / sum(one.weight for one in classes)


def _rate_excess(spec: BenchmarkSpec, stage: Stage, cap: float) -> str | None:
    """A stage's rate counts conversations, and the cap counts requests."""
    rate, turns = max(stage.rate or 0, stage.ramp_to or 0), _mean_turns(spec, stage)
    if round(rate * turns, 9) <= cap:
        return None
    if turns == 1:
        return f"spec.load: rate {rate:g} is over the administrator's limit of {cap:g}; lower it"
    return (
        f"spec.load: rate {rate:g}, with {turns:g} turns to a conversation, is {rate * turns:g} requests/s, which is"
        f" over the administrator's limit of {cap:g}; lower the rate or the turns"
    )


def over_caps(spec: BenchmarkSpec, limits: Limits) -> Iterator[str]:
    """A search and a replay have no stages yet. The coordinator caps those."""
    stages = expand_stages(spec.load)
    if limits.rate is not None:
        excesses = (_rate_excess(spec, stage, limits.rate) for stage in reversed(stages))
        if excess := next(filter(None, excesses), None):
            yield excess
    concurrency = max((stage.concurrency or 0 for stage in stages), default=0)
    for field, asked, cap in (
        ("concurrency", concurrency, limits.concurrency),
        ("workers", spec.load.workers or 0, limits.workers),
    ):
        if cap is not None and asked > cap:
            yield f"spec.load: {field} {asked} is over the administrator's limit of {cap}; lower it"


def _is_closed_loop(spec: BenchmarkSpec, stage_name: str | None) -> bool:
    if spec.load.search:
        return spec.load.search.by == "Concurrency"
    return any(stage.concurrency for stage in expand_stages(spec.load) if stage.name == stage_name)


def over_other_cap(observation: Observation) -> Wait | None:
    """A load whose own kind has no cap is held to the other one, which only the server's speed can put it over."""
    limits, before, now = observation.settings.limits, observation.status.progress, observation.link.progress
    if not (before and now) or (limits.rate is None) == (limits.concurrency is None):
        return None
    if now.at == before.at:  # No new report has come.
        is_over = observation.status.reason == _OVER_LIMIT
    elif _is_closed_loop(observation.spec, now.stage):
        is_over = limits.rate is not None and now.sent - before.sent > limits.rate * (now.at - before.at)
    else:
        is_over = limits.concurrency is not None and now.in_flight > limits.concurrency
    if not is_over:
        return None
    if limits.rate is not None:
        cap, cure = f"{limits.rate:g} requests/s", "lower the concurrency, or use a rate"
    else:
        cap, cure = f"{limits.concurrency} requests in flight", "lower the rate, or use a concurrency"
    return Wait(_OVER_LIMIT, f"the load is over the administrator's limit of {cap}; {cure}", _MAX_EXCESS_S)
