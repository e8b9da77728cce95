"""Turns the samples of a target's pods into the server's figures for a stage or a whole run."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from operator import attrgetter
from typing import Literal, NamedTuple

from latbench.result.run import TargetResult
from latbench.result.server import Replica, Role, RoleFigures, ServerFigures
from latbench.result.stage import StageResult, Window
from latbench.server_metrics.gauges import mean_and_max, over_pods, timeline
from latbench.server_metrics.series import (
    COUNTERS,
    GAUGES,
    Increases,
    PodSample,
    TargetSeries,
    increases_between,
    prefill_pods,
)

Source = Literal["Prometheus", "Scrape"]
MAX_SAMPLE_DELAY_S = 0.1
"""How late a sample can be and still stand for the moment at which it was due."""
MAX_GAPS_NAMED = 3


class _Span(NamedTuple):
    """Samples may be taken from `earliest` to `latest`. They should cover `start` to `drained`."""

    earliest: float
    start: float
    end: float
    drained: float
    """When the last request that was sent by `end` had finished."""
    latest: float
    follows_warmup: bool = False


class _Counted(NamedTuple):
    """What the counters show for a span."""

    increases: Increases
    seconds: float
    gaps: list[str]
    """Why the increases may fall short."""


def stage_figures(series: TargetSeries, window: Window, source: Source, before: float | None) -> ServerFigures:
    """`before` is when the next stage's load began, if any has."""
    end = window.start + window.seconds
    latest = math.inf if before is None else before
    if latest <= window.drained:
        latest += min(MAX_SAMPLE_DELAY_S, window.seconds / 50)
    # While unmeasured load goes on, the server finishes as many requests in the window as were sent in it.
    drained = end if window.cooldown_seconds else window.drained
    span = _Span(window.after, window.start, end, drained, latest, follows_warmup=window.warmup_seconds > 0)
    return _figures(series, span, source, with_timeline=True)


def _first_load_at(stage: StageResult) -> float:
    discarded_starts = [attempt.start for attempt in stage.discarded_attempts or []]
    return min([stage.window.start - stage.window.warmup_seconds, *discarded_starts])


def all_stage_figures(target: TargetResult, series: TargetSeries, source: Source) -> list[ServerFigures]:
    next_load_times = [*map(_first_load_at, target.stages[1:]), None]
    return [
        stage_figures(series, stage.window, source, next_load_at)
        for stage, next_load_at in zip(target.stages, next_load_times, strict=False)
    ]


def run_figures(target: TargetResult, series: TargetSeries, source: Source) -> ServerFigures:
    if target.started is None or target.ended is None:
        return ServerFigures(missing="the run did not reach its end")
    span = _Span(-math.inf, target.started, target.ended, target.ended, math.inf)
    # Over the whole run, a pod that served only preflight's one-token requests would be taken for a prefill pod.
    replicas = [replica for stage in all_stage_figures(target, series, source) for replica in stage.replicas or []]
    prefill = {replica.name for replica in replicas if replica.role}
    figures = _figures(series, span, source, with_timeline=False, prefill=prefill)
    if figures.requests is not None and target.totals:
        ours = target.totals.everything
        # A failed request may or may not have been counted, so this is the least that others can have sent.
        figures.other_requests = max(0, figures.requests - ours.requests)
        if figures.requests < ours.answered and not figures.incomplete:
            figures.incomplete = f"the pods read finished {figures.requests} of the {ours.answered} requests answered"
    return figures


def with_other_requests_of(old: ServerFigures | None, new: ServerFigures) -> ServerFigures:
    """The new figures with the old count of other traffic, which is exact only as the coordinator takes it."""
    if old is None or old.other_requests is None:
        return new
    return new.model_copy(update={"other_requests": old.other_requests})


def with_server_figures(target: TargetResult, series: TargetSeries, source: Source) -> TargetResult:
    """The target with the server's figures for each stage and for the whole run."""

    def chosen(old: ServerFigures | None, new: ServerFigures) -> ServerFigures:
        return new if series.unusable else with_other_requests_of(old, new)

    stages = []
    for stage, figures in zip(target.stages, all_stage_figures(target, series, source), strict=True):
        # Figures that were taken as the stage ended are better: a long run has downsampled its samples since.
        has_complete_figures = stage.server and stage.server.source == source and not stage.server.incomplete
        if series.unusable or not has_complete_figures:
            stage = stage.model_copy(update={"server": chosen(stage.server, figures)})
        stages.append(stage)
    whole_run = chosen(target.server, run_figures(target, series, source))
    return target.model_copy(update={"server": whole_run, "stages": stages})


def _samples_around(samples: list[PodSample], span: _Span) -> tuple[PodSample, PodSample] | None:
    at = attrgetter("at")
    usable = samples[bisect_left(samples, span.earliest, key=at) : bisect_right(samples, span.latest, key=at)]
    first = max(0, bisect_right(usable, span.start, key=at) - 1)
    last = min(len(usable) - 1, bisect_left(usable, span.drained, key=at))
    if last - first > 1 and span.follows_warmup:
        warmup_included_s = span.start - usable[first].at
        window_lost_s = usable[first + 1].at - span.start
        if window_lost_s < warmup_included_s:
            first += 1
    return (usable[first], usable[last]) if first < last else None


def _counted(series: TargetSeries, span: _Span) -> _Counted:
    increases: dict[str, dict[str, float]] = {}
    sample_times, gaps = [], []
    for name, pod in sorted(series.pods.items()):
        oldest, newest = pod.samples[0], pod.samples[-1]
        if oldest.at > span.drained or newest.at < span.start:
            continue
        if not (pair := _samples_around(pod.samples, span)):
            gaps.append(f"{name} has fewer than two samples in this time")
            continue
        first, last = pair
        started_in_span = first is oldest and span.start <= (oldest.get("started") or -math.inf) <= oldest.at
        if started_in_span:
            increases[name] = {signal: total for signal in COUNTERS if (total := last.get(signal)) is not None}
        else:
            increases[name] = increases_between(first, last)
        sample_times += [first.at, last.at]
        if first.restarts != last.restarts:
            gaps.append(f"{name} restarted")
        elif newest.at < span.end - MAX_SAMPLE_DELAY_S:
            gaps.append(f"{name} has no sample from the end")
        elif oldest.at > span.start + MAX_SAMPLE_DELAY_S and not started_in_span:
            gaps.append(f"{name} has no sample from the start")
    start, end = span.start - MAX_SAMPLE_DELAY_S, span.drained + MAX_SAMPLE_DELAY_S
    outages = [
        f"{name}: {outage.reason}"
        for name, outage in sorted(series.outages.items())
        if name not in increases and outage.start <= end and outage.end >= start
    ]
    return _Counted(increases, max(sample_times, default=0) - min(sample_times, default=0), outages + gaps)


def _figures(
    series: TargetSeries, span: _Span, source: Source, with_timeline: bool, prefill: set[str] | None = None
) -> ServerFigures:
    if series.unusable:
        return ServerFigures(missing=series.unusable)
    increases, seconds, gaps = _counted(series, span)
    if not increases:
        gaps = gaps or [f"{name}: {outage.reason}" for name, outage in series.outages.items()]
        return ServerFigures(missing="; ".join(gaps[:MAX_GAPS_NAMED]) or "no pod was sampled in this time")
    if prefill is None:
        prefill = prefill_pods(increases, series.roles)
    prefill = prefill & increases.keys()
    finishing = increases.keys() - prefill

    def count(signal: str, names: Collection[str] = finishing) -> int | None:
        """None unless each of these pods has the signal."""
        counts = [increases[name][signal] for name in names if signal in increases[name]]
        return round(sum(counts)) if len(counts) == len(names) else None

    def ratio(numerator: str, denominator: str, scale: float = 1, names: Collection[str] = finishing) -> float | None:
        pods = [pod for name, pod in increases.items() if name in names and numerator in pod and denominator in pod]
        total = sum(pod[denominator] for pod in pods)
        return scale * sum(pod[numerator] for pod in pods) / total if total >= 1 else None

    def mean_ms(histogram: str) -> float | None:
        """A request's time on a prefill pod adds to its time on the pod that finishes it."""
        finishing_ms = ratio(f"{histogram}_sum", f"{histogram}_count", 1000)
        if finishing_ms is None:
            return None
        prefill_s = sum(increases[name].get(f"{histogram}_sum", 0) for name in prefill)
        finished = sum(increases[name].get(f"{histogram}_count", 0) for name in finishing)
        return finishing_ms + 1000 * prefill_s / finished

    def role_figures(role: Role, names: Collection[str]) -> RoleFigures:
        return RoleFigures(
            role=role,
            pods=len(names),
            requests=count("requests", names),
            queue_ms=ratio("queue_sum", "queue_count", 1000, names),
            **{signal: mean_and_max(over_pods(series, names, signal, span.start, span.end)) for signal in GAUGES},
        )

    gauges = {signal: over_pods(series, series.pods, signal, span.start, span.end) for signal in GAUGES}
    return ServerFigures(
        source=source,
        incomplete="; ".join(gaps[:MAX_GAPS_NAMED]) or None,
        seconds=seconds,
        requests=count("requests"),
        prompt_tokens=count("prompt_tokens"),
        output_tokens=count("output_tokens"),
        queue_ms=mean_ms("queue"),
        prefill_ms=mean_ms("prefill"),
        decode_ms=mean_ms("decode"),
        ttft_ms=mean_ms("ttft"),
        itl_ms=mean_ms("itl"),
        decode_per_token_ms=ratio("generating_s", "output_tokens", 1000),
        e2e_ms=mean_ms("e2e"),
        running=mean_and_max(gauges["running"]),
        waiting=mean_and_max(gauges["waiting"]),
        kv_cache_usage=mean_and_max(gauges["kv_cache_usage"]),
        prefix_cache_hit_rate=ratio("cache_hits", "cache_queries", names=prefill or finishing),
        speculation_acceptance_rate=ratio("accepted", "drafted"),
        preemptions=count("preemptions", increases),
        replicas=_replicas(increases, prefill),
        roles=[role_figures("Prefill", prefill), role_figures("Decode", finishing)] if prefill else None,
        timeline=timeline(gauges, span.start) if with_timeline else None,
    )


def _replicas(increases: Increases, prefill: set[str]) -> list[Replica]:
    # Some engines count tokens but not requests.
    work = "requests" if all("requests" in pod for pod in increases.values()) else "output_tokens"
    replicas = []
    for name, pod in increases.items():
        peers = prefill if name in prefill else increases.keys() - prefill
        total = sum(increases[peer].get(work, 0) for peer in peers)
        replica = Replica(
            name=name,
            role="Prefill" if name in prefill else None,
            requests=round(pod["requests"]) if "requests" in pod else None,
            share=pod[work] / total if total and work in pod else None,
        )
        replicas.append(replica)
    return replicas
