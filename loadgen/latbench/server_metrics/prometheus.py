"""Adds what Prometheus holds about a target's pods and GPUs to its result."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, pairwise
from statistics import median

from latbench import engines
from latbench.reasons import ProblemKind
from latbench.result.base import clip
from latbench.result.run import TargetResult
from latbench.result.server import GpuFigures, Role, ServerFigures
from latbench.result.stage import Problem, StageResult, Window
from latbench.server_metrics.analysis import all_stage_figures, run_figures, with_other_requests_of
from latbench.server_metrics.gpu import GPU_METRIC_NAMES, Gpu, with_gpu_figures
from latbench.server_metrics.promql import PrometheusSettings, RawSeries, Unavailable, raw_samples
from latbench.server_metrics.selection import Series, selected
from latbench.server_metrics.series import (
    MAX_PODS,
    METRIC_NAMES,
    NAMES_BY_SIGNAL,
    Outage,
    PodSeries,
    TargetSeries,
    signals,
)

MAX_SCRAPE_INTERVAL_S = 60
_MAX_SCRAPE_S = 2
"""A sample carries the time at which its scrape began, and was read up to this much later."""
MAX_QUERY_RANGE_S = 2 * 3600
MAX_READ_TIME_S = 120
"""How long the operator queries for one target. The target's times come from a load pod, which is not trusted."""
MIN_SAMPLES = 4
"""With fewer samples of a pod in a stage, the direct scrape's figures are better."""
_ENGINE_LABELS = {label for engine in engines.ENGINES for label in engine.metrics.labels | engine.metrics.copy_labels}


class _Reader:
    """Reads the series of one namespace's pods between two moments, and no others."""

    def __init__(self, settings: PrometheusSettings, namespace: str, start: float, end: float) -> None:
        self._settings, self._namespace, self._start, self._end = settings, namespace, start, end
        self._deadline = time.monotonic() + MAX_READ_TIME_S

    def read(self, names: list[str], pod: str, prefix: str = "", **labels: str) -> Iterator[list[RawSeries]]:
        """A long run is read in parts, so that no one answer is large."""
        labels |= {f"{prefix}namespace": self._namespace, f"{prefix}pod": pod}
        start = self._start
        while start < self._end:
            if time.monotonic() > self._deadline:
                raise Unavailable(f"reading this run's samples took more than {MAX_READ_TIME_S}s")
            yield raw_samples(self._settings, names, labels, start, min(self._end, start + MAX_QUERY_RANGE_S))
            start += MAX_QUERY_RANGE_S


def has_caught_up(target: TargetResult, settings: PrometheusSettings, namespace: str, pods: Collection[str]) -> bool:
    """False while a scrape from after the run's end is still due. It never sleeps or raises: ask again later."""
    now = time.time()
    if target.ended is None or len(pods) > MAX_PODS:
        return True
    if abs(now - target.ended) > MAX_SCRAPE_INTERVAL_S + settings.ingest_delay_s:
        return True
    reader = _Reader(settings, namespace, target.ended - 3 * MAX_SCRAPE_INTERVAL_S, now)
    try:
        for pod in pods:
            [rows] = reader.read(NAMES_BY_SIGNAL["running"], pod)
            times = [at for at, _ in _scrapes(rows)]
            if times and times[-1] < target.ended:
                intervals_s = [later - earlier for earlier, later in pairwise(times)]
                next_scrape_at = times[-1] + median(intervals_s or [MAX_SCRAPE_INTERVAL_S])
                if now < next_scrape_at + settings.ingest_delay_s:
                    return False
    except Unavailable:
        pass  # add_prometheus reports it.
    return True


def with_prometheus_figures(
    target: TargetResult,
    settings: PrometheusSettings,
    namespace: str,
    pods: Collection[str],
    workers: Collection[str] = (),
    roles: Mapping[str, Role] | None = None,
) -> TargetResult:
    """Blocks for its queries, and never raises.

    `pods` names every pod that served during the run, and `workers` those that only lent them their GPUs.
    """
    if not pods or target.started is None or target.ended is None:
        return target
    if len(pods) > MAX_PODS:
        return _without_prometheus(target, f"Prometheus was not used: the target had more than {MAX_PODS} pods")
    start = target.started - MAX_SCRAPE_INTERVAL_S
    end = target.ended + MAX_SCRAPE_INTERVAL_S + _MAX_SCRAPE_S
    reader = _Reader(settings, namespace, start, end)
    try:
        series, gpus = _server_series(reader, pods, roles or {}), _gpus(reader, [*pods, *workers])
    except Unavailable as error:
        return _without_prometheus(target, f"Prometheus was not used: {error}")

    stages = []
    for stage, figures in zip(target.stages, all_stage_figures(target, series, "Prometheus"), strict=True):
        as_good = _is_sampled_often_enough(series, stage.window) and not _differs_from_exact_counts(stage, figures)
        server = _better_figures(stage.server, figures, as_good)
        stages.append(with_gpu_figures(stage.model_copy(update={"server": server}), gpus, settings.gpu_period_s))
    whole_run = run_figures(target, series, "Prometheus")
    # The direct scrape covers the run exactly. Prometheus's samples can include traffic from before and after it.
    is_exact = target.server is not None and _counts(whole_run) == _counts(target.server)
    return target.model_copy(update={"server": _better_figures(target.server, whole_run, is_exact), "stages": stages})


def _without_prometheus(target: TargetResult, message: str) -> TargetResult:
    missing = ServerFigures(missing=message)
    stages = []
    for stage in target.stages:
        server = _better_figures(stage.server, missing, as_good=False)
        stages.append(stage.model_copy(update={"server": server, "gpu": GpuFigures(missing=message)}))
    problems = [*target.problems, Problem.of(ProblemKind.PROMETHEUS_UNAVAILABLE, message)]
    server = _better_figures(target.server, missing, as_good=False)
    return target.model_copy(update={"server": server, "stages": stages, "problems": problems})


def _counts(figures: ServerFigures) -> tuple[int | None, ...]:
    return figures.requests, figures.prompt_tokens, figures.output_tokens


def _differs_from_exact_counts(stage: StageResult, figures: ServerFigures) -> bool:
    """With no warm-up, the direct scrape counts exactly the stage's requests. Prometheus can miss the first ones."""
    scraped = stage.server
    if stage.window.warmup_seconds or scraped is None or scraped.requests is None or scraped.incomplete:
        return False
    return _counts(figures) != _counts(scraped)


def _is_sampled_often_enough(series: TargetSeries, window: Window) -> bool:
    counts = (
        sum(0 <= sample.at - window.start <= window.seconds for sample in pod.samples)
        for pod in series.pods.values()
        if pod.samples[0].at <= window.drained and pod.samples[-1].at >= window.start
    )
    return min(counts, default=0) >= MIN_SAMPLES


def _better_figures(scraped: ServerFigures | None, from_prometheus: ServerFigures, as_good: bool) -> ServerFigures:
    """`as_good` says whether Prometheus's samples cover the time as well as the direct scrape's do."""
    if scraped is None:
        return from_prometheus
    if from_prometheus.missing:
        if not scraped.missing:
            return scraped
        return scraped.model_copy(update={"missing": clip(f"{scraped.missing}; {from_prometheus.missing}")})
    has_all_pods = len(from_prometheus.replicas or []) >= len(scraped.replicas or [])
    is_as_complete = scraped.incomplete or not from_prometheus.incomplete
    if scraped.source is None or (as_good and has_all_pods and is_as_complete):
        return with_other_requests_of(scraped, from_prometheus)
    return scraped


def _scrapes_by_job(rows: list[RawSeries]) -> list[dict[float, dict[str, float]]]:
    """Each job's values, by time and then by signal. The labels that are not an engine's own identify a job."""
    jobs: dict[frozenset[tuple[str, str]], dict[float, list[Series]]] = defaultdict(dict)
    for name, labels, points in rows:
        job = frozenset((label, text) for label, text in labels.items() if label not in _ENGINE_LABELS)
        for at, value in points:
            jobs[job].setdefault(at, []).append((name, labels, value))
    return [
        {at: values for at, metrics in job.items() if (values := signals(selected(metrics)))} for job in jobs.values()
    ]


def _scrapes(rows: list[RawSeries]) -> list[tuple[float, dict[str, float]]]:
    """One pod's scrapes. Where several jobs or Prometheus replicas overlap, only the most frequent one counts."""
    scrapes: dict[float, dict[str, float]] = {}
    for job in sorted(_scrapes_by_job(rows), key=len, reverse=True):
        # Two jobs' samples of nearly the same moment can be stamped in the wrong order, which would read as a restart.
        covered_from = min(scrapes, default=math.inf) - _MAX_SCRAPE_S
        covered_to = max(scrapes, default=-math.inf) + _MAX_SCRAPE_S
        scrapes |= {at: values for at, values in job.items() if not covered_from <= at <= covered_to}
    return sorted(scrapes.items())


def _server_series(reader: _Reader, pods: Collection[str], roles: Mapping[str, Role]) -> TargetSeries:
    series = TargetSeries(roles=roles)
    for name in pods:
        pod = PodSeries()
        for rows in reader.read(METRIC_NAMES, name):
            for at, values in _scrapes(rows):
                pod.add(at, values)
        if pod.samples:
            series.pods[name] = pod
        else:
            series.outages[name] = Outage(-math.inf, math.inf, "Prometheus has no series of this pod")
    return series


def _gpus(reader: _Reader, pods: Collection[str]) -> list[Gpu]:
    gpus: dict[tuple[str | None, ...], Gpu] = {}
    for pod in pods:
        # Unless the scrape honours the exporter's labels, `pod` names the exporter and the workload's is renamed.
        answers = chain(
            reader.read(GPU_METRIC_NAMES, pod, prefix="exported_"), reader.read(GPU_METRIC_NAMES, pod, exported_pod="")
        )
        for name, labels, points in chain.from_iterable(answers):
            host = labels.get("hostname") or labels.get("Hostname")
            identity = labels.get("UUID") or host, labels.get("gpu"), labels.get("GPU_I_ID")
            gpu = gpus.setdefault(identity, Gpu(partition="GPU_I_ID" in labels))
            gpu.pods.add(pod)
            gpu.samples.setdefault(name, {}).update(points)
    return list(gpus.values())
