"""From raw samples to the server's figures over a stage or a whole run."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from operator import attrgetter
from statistics import fmean
from typing import Literal, NamedTuple

from latbench.result.run import TargetResult
from latbench.result.server import Gauge, Replica, ServerFigures, ServerPoint
from latbench.result.stage import StageResult, Window
from latbench.server_metrics.levels import Track, condensed, level, nearest
from latbench.server_metrics.roles import prefill_pods
from latbench.server_metrics.series import COUNTERS, GAUGES, Sample, Series, increases_between

Source = Literal["Prometheus", "Scrape"]
MAX_POINTS = 60
SLACK_S = 0.1
"""How late a sample can be and still stand for the moment at which it was due."""


class _Span(NamedTuple):
    """Samples may be taken from `earliest` to `latest`; they should cover `start` to `drained`."""

    earliest: float
    start: float
    end: float
    drained: float
    latest: float
    warmed_up: bool = False


def stage_figures(series: Series, window: Window, source: Source, before: float | None) -> ServerFigures:
    """`before` is when the next stage's load began, if any has."""
    end = window.start + window.seconds
    latest = math.inf if before is None else before
    if latest <= window.drained:
        latest += min(SLACK_S, window.seconds / 50)
    # While unmeasured load goes on, the server finishes as many requests in the window as were sent in it.
    drained = end if window.cooldown_seconds else window.drained
    span = _Span(window.after, window.start, end, drained, latest, window.warmup_seconds > 0)
    return _figures(series, span, source, with_timeline=True)


def run_figures(target: TargetResult, series: Series, source: Source) -> ServerFigures:
    if target.started is None or target.ended is None:
        return ServerFigures(missing="the run did not reach its end")
    span = _Span(-math.inf, target.started, target.ended, target.ended, math.inf)
    # Over the whole run, a pod that served only preflight's one-token requests would pass for a prefill pod.
    replicas = [each for server in all_stage_figures(target, series, source) for each in server.replicas or []]
    prefill = {replica.name for replica in replicas if replica.role}
    figures = _figures(series, span, source, with_timeline=False, prefill=prefill)
    if figures.requests is not None and target.totals:
        ours = target.totals.everything
        # A failed request may or may not have been counted, so this is the least that others can have sent.
        figures.other_requests = max(0, figures.requests - ours.requests)
        if figures.requests < ours.answered and not figures.incomplete:
            figures.incomplete = f"the pods read finished {figures.requests} of the {ours.answered} requests answered"
    return figures


def _first_load_at(stage: StageResult) -> float:
    discarded = [attempt.start for attempt in stage.discarded_attempts or []]
    return min([stage.window.start - stage.window.warmup_seconds, *discarded])


def all_stage_figures(target: TargetResult, series: Series, source: Source) -> list[ServerFigures]:
    windows = [stage.window for stage in target.stages]
    befores = [*map(_first_load_at, target.stages[1:]), None]
    return [stage_figures(series, window, source, before) for window, before in zip(windows, befores, strict=False)]


def replacing(old: ServerFigures | None, new: ServerFigures) -> ServerFigures:
    """Keeps the count of other traffic, which is exact only as the coordinator takes it between idle moments."""
    if old is None or old.other_requests is None:
        return new
    return new.model_copy(update={"other_requests": old.other_requests})


def attach_server_figures(target: TargetResult, series: Series, source: Source) -> TargetResult:
    stages = []
    for stage, figures in zip(target.stages, all_stage_figures(target, series, source), strict=True):
        if series.unusable:
            stage = stage.model_copy(update={"server": figures})
        # Figures taken as the stage ended saw its samples before a long run thinned them out.
        elif not (stage.server and stage.server.source == source and not stage.server.incomplete):
            stage = stage.model_copy(update={"server": replacing(stage.server, figures)})
        stages.append(stage)
    whole = run_figures(target, series, source)
    whole = whole if series.unusable else replacing(target.server, whole)
    return target.model_copy(update={"server": whole, "stages": stages})


def _bracket(samples: list[Sample], span: _Span) -> tuple[Sample, Sample] | None:
    at = attrgetter("at")
    usable = samples[bisect_left(samples, span.earliest, key=at) : bisect_right(samples, span.latest, key=at)]
    first = max(0, bisect_right(usable, span.start, key=at) - 1)
    last = min(len(usable) - 1, bisect_left(usable, span.drained, key=at))
    if last - first > 1 and span.warmed_up and usable[first + 1].at - span.start < span.start - usable[first].at:
        first += 1  # The earlier sample would bring in more of the warm-up than this one loses of the window.
    return (usable[first], usable[last]) if first < last else None


def _increases(series: Series, span: _Span) -> tuple[dict[str, dict[str, float]], float, list[str]]:
    """Each pod's counter increases, the seconds that they cover, and why they may fall short."""
    increases: dict[str, dict[str, float]] = {}
    moments, gaps = [], []
    for name, pod in sorted(series.pods.items()):
        came, left = pod.samples[0], pod.samples[-1]
        if came.at > span.drained or left.at < span.start:
            continue
        if not (pair := _bracket(pod.samples, span)):
            gaps.append(f"{name} has fewer than two samples in this time")
            continue
        first, last = pair
        born = first is came and span.start <= (came.get("started") or -math.inf) <= came.at
        if born:
            increases[name] = {signal: total for signal in COUNTERS if (total := last.get(signal)) is not None}
        else:
            increases[name] = increases_between(first, last)
        moments += [first.at, last.at]
        if first.restarts != last.restarts:
            gaps.append(f"{name} restarted")
        elif left.at < span.end - SLACK_S:
            gaps.append(f"{name} has no sample from the end")
        elif came.at > span.start + SLACK_S and not born:
            gaps.append(f"{name} has no sample from the start")
    outages = [
        f"{name}: {outage.reason}"
        for name, outage in sorted(series.outages.items())
        if name not in increases and outage.start <= span.drained + SLACK_S and outage.end >= span.start - SLACK_S
    ]
    return increases, max(moments, default=0) - min(moments, default=0), outages + gaps


def _figures(
    series: Series, span: _Span, source: Source, with_timeline: bool, prefill: set[str] | None = None
) -> ServerFigures:
    if series.unusable:
        return ServerFigures(missing=series.unusable)
    increases, seconds, gaps = _increases(series, span)
    if not increases:
        gaps = gaps or [f"{name}: {outage.reason}" for name, outage in series.outages.items()]
        return ServerFigures(missing="; ".join(gaps[:3]) or "no pod was sampled in this time")

    prefill = (prefill_pods(increases) if prefill is None else prefill) & increases.keys()
    finishing = increases.keys() - prefill

    def count(signal: str, names: Collection[str] = finishing) -> int | None:
        counts = [increases[name][signal] for name in names if signal in increases[name]]
        return round(sum(counts)) if len(counts) == len(names) else None

    def ratio(part: str, whole: str, scale: float = 1, names: Collection[str] = finishing) -> float | None:
        pods = [pod for name, pod in increases.items() if name in names and part in pod and whole in pod]
        total = sum(pod[whole] for pod in pods)
        return scale * sum(pod[part] for pod in pods) / total if total >= 1 else None

    def mean_ms(phase: str) -> float | None:
        """A request's time on a prefill pod adds to its time on the pod that finishes it."""
        finishing_ms = ratio(f"{phase}_sum", f"{phase}_count", 1000)
        if finishing_ms is None:
            return None
        prefill_s = sum(increases[name].get(f"{phase}_sum", 0) for name in prefill)
        finished = sum(increases[name].get(f"{phase}_count", 0) for name in finishing)
        return finishing_ms + 1000 * prefill_s / finished

    levels = {signal: _level(series, signal, span) for signal in GAUGES}
    return ServerFigures(
        source=source,
        incomplete="; ".join(gaps[:3]) or None,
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
        running=_gauge(levels["running"]),
        waiting=_gauge(levels["waiting"]),
        kv_cache_usage=_gauge(levels["kv_cache_usage"]),
        prefix_cache_hit_rate=ratio("cache_hits", "cache_queries", names=prefill or finishing),
        speculation_acceptance_rate=ratio("accepted", "drafted"),
        preemptions=count("preemptions", increases),
        replicas=_replicas(increases, prefill),
        timeline=_timeline(levels, span.start) if with_timeline else None,
    )


def _level(series: Series, signal: str, span: _Span) -> Track:
    tracks = (
        [(sample.at, value) for sample in pod.samples if (value := sample.get(signal)) is not None]
        for pod in series.pods.values()
    )
    return level(tracks, span.start, span.end, fmean if signal == "kv_cache_usage" else math.fsum)


def _gauge(track: Track) -> Gauge | None:
    values = [value for _, value in track]
    return Gauge(mean=fmean(values), max=max(values)) if values else None


def _replicas(increases: dict[str, dict[str, float]], prefill: set[str]) -> list[Replica]:
    # llama.cpp counts tokens but not requests.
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


def _timeline(levels: dict[str, Track], start: float) -> list[ServerPoint] | None:
    tracks = {signal: condensed(track, MAX_POINTS) for signal, track in levels.items() if track}
    return [
        ServerPoint(at_seconds=at - start, **{signal: nearest(track, at)[1] for signal, track in tracks.items()})
        for at, _ in max(tracks.values(), key=len, default=[])
    ] or None
