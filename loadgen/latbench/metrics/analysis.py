"""From raw samples to the server's figures over a stage or a whole run."""

import math
from bisect import bisect_left, bisect_right
from operator import attrgetter
from statistics import fmean
from typing import Literal, NamedTuple

from latbench.metrics.levels import Track, condensed, level, nearest
from latbench.metrics.series import COUNTERS, GAUGES, Sample, Series
from latbench.result.run import TargetResult
from latbench.result.server import Gauge, Replica, ServerFigures, ServerPoint
from latbench.result.stage import Window

Source = Literal["Prometheus", "Scrape"]
MOST_POINTS = 60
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
    span = _Span(window.after, window.start, end, window.drained, latest, window.warmup_seconds > 0)
    return _figures(series, span, source, with_timeline=True)


def run_figures(target: TargetResult, series: Series, source: Source) -> ServerFigures:
    if target.started is None or target.ended is None:
        return ServerFigures(missing="the run did not reach its end")
    span = _Span(-math.inf, target.started, target.ended, target.ended, math.inf)
    figures = _figures(series, span, source, with_timeline=False)
    if figures.requests is not None and target.totals:
        tallies = target.totals.preflight, target.totals.warmup, target.totals.measured
        sent, failed = sum(tally.requests for tally in tallies), sum(tally.failed for tally in tallies)
        # A failed request may or may not have been counted, so this is the least that others can have sent.
        figures.other_requests = max(0, figures.requests - sent)
        if figures.requests < sent - failed and not figures.incomplete:
            figures.incomplete = f"the pods read finished {figures.requests} of the {sent - failed} requests answered"
    return figures


def all_stage_figures(target: TargetResult, series: Series, source: Source) -> list[ServerFigures]:
    windows = [stage.window for stage in target.stages]
    befores = [*(window.start - window.warmup_seconds for window in windows[1:]), None]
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
        ends = {signal: (0 if born else first.get(signal), last.get(signal)) for signal in COUNTERS}
        increases[name] = {signal: b - a for signal, (a, b) in ends.items() if a is not None and b is not None}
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


def _figures(series: Series, span: _Span, source: Source, with_timeline: bool) -> ServerFigures:
    if series.unusable:
        return ServerFigures(missing=series.unusable)
    increases, seconds, gaps = _increases(series, span)
    if not increases:
        gaps = gaps or [f"{name}: {outage.reason}" for name, outage in series.outages.items()]
        return ServerFigures(missing="; ".join(gaps[:3]) or "no pod was sampled in this time")

    def count(signal: str) -> int | None:
        counts = [pod[signal] for pod in increases.values() if signal in pod]
        return round(sum(counts)) if len(counts) == len(increases) else None

    def ratio(part: str, whole: str, scale: float = 1) -> float | None:
        pods = [pod for pod in increases.values() if part in pod and whole in pod]
        total = sum(pod[whole] for pod in pods)
        return scale * sum(pod[part] for pod in pods) / total if total >= 1 else None

    def mean_ms(phase: str) -> float | None:
        return ratio(f"{phase}_sum", f"{phase}_count", 1000)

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
        prefix_cache_hit_rate=ratio("cache_hits", "cache_queries"),
        speculation_acceptance_rate=ratio("accepted", "drafted"),
        preemptions=count("preemptions"),
        replicas=_replicas(increases),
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


def _replicas(increases: dict[str, dict[str, float]]) -> list[Replica]:
    # llama.cpp counts tokens but not requests.
    work = "requests" if all("requests" in pod for pod in increases.values()) else "output_tokens"
    total = sum(pod.get(work, 0) for pod in increases.values())
    return [
        Replica(
            name=name,
            requests=round(pod["requests"]) if "requests" in pod else None,
            share=pod[work] / total if total and work in pod else None,
        )
        for name, pod in increases.items()
    ]


def _timeline(levels: dict[str, Track], start: float) -> list[ServerPoint] | None:
    tracks = {signal: condensed(track, MOST_POINTS) for signal, track in levels.items() if track}
    return [
        ServerPoint(at_seconds=at - start, **{signal: nearest(track, at)[1] for signal, track in tracks.items()})
        for at, _ in max(tracks.values(), key=len, default=[])
    ] or None
