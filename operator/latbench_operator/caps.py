"""Checks a load against the administrator's caps: in the spec where that shows it, and otherwise while it runs."""

from collections.abc import Iterator

from latbench.plan.request_classes import classes_in, mean_turns_of
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages
from latbench_operator.observation import Observation
from latbench_operator.settings import Limits
from latbench_operator.waits import Reason, Wait


def _mean_turns(spec: BenchmarkSpec, stage: Stage) -> float:
    turns = weights = 0.0
    for request_class in classes_in(spec, stage):
        turns += request_class.weight * mean_turns_of(request_class)
        weights += request_class.weight
    return turns / weights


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
    """A message for each cap that the spec exceeds. A search or a replay has no stages yet: the coordinator caps it."""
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
    """With only one of rate and concurrency capped, holds a load that is set by the other to that cap.

    Only the server's speed decides whether such a load is over the cap, so it is checked while the load runs.
    """
    limits, previous, latest = observation.settings.limits, observation.status.progress, observation.channel.progress
    has_one_cap = (limits.rate is None) != (limits.concurrency is None)
    if not (previous and latest and has_one_cap):
        return None
    if latest.at == previous.at:  # No new report has come.
        is_over = observation.status.reason == Reason.OVER_LIMIT
    elif _is_closed_loop(observation.spec, latest.stage):
        is_over = limits.rate is not None and latest.sent - previous.sent > limits.rate * (latest.at - previous.at)
    else:
        is_over = limits.concurrency is not None and latest.in_flight > limits.concurrency
    if not is_over:
        return None
    if limits.rate is not None:
        cap, advice = f"{limits.rate:g} requests/s", "lower the concurrency, or use a rate"
    else:
        cap, advice = f"{limits.concurrency} requests in flight", "lower the rate, or use a concurrency"
    return Wait(Reason.OVER_LIMIT, f"the load is over the administrator's limit of {cap}; {advice}")
