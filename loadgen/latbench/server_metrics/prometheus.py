"""Adds what Prometheus holds about a target's pods and GPUs to its result."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, pairwise
from statistics import median

from latbench.result.run import TargetResult
from latbench.result.server import GpuFigures, ServerFigures
from latbench.result.stage import Problem, Window
from latbench.server_metrics.analysis import all_stage_figures, replacing, run_figures
from latbench.server_metrics.gpu import GPU_NAMES, Gpu, with_gpu_figures
from latbench.server_metrics.promql import PrometheusSettings, Raw, Unavailable, raw_samples
from latbench.server_metrics.series import GAUGES, MAX_PODS, NAMES, Outage, Pod, Series, signals

LONGEST_INTERVAL_S = 60
INGEST_S = 2
"""A sample carries the time at which its scrape began, and shows a little later."""
QUERY_S = 2 * 3600
READING_S = 120
"""The most that one target may keep the operator asking. Its times and pods are what a coordinator wrote."""
MIN_SAMPLES = 4
_SGLANG_LABELS = {"engine_type", "dp_rank", "tp_rank", "pp_rank", "moe_ep_rank", "is_streaming"}
SERVER_LABELS = {"engine", "model_name", "finished_reason", *_SGLANG_LABELS}
"""The labels that tell a server's own series apart. All others come from whoever scraped it."""


class _Reader:
    """Reads the series of one namespace's pods between two moments, and no others."""

    def __init__(self, settings: PrometheusSettings, namespace: str, start: float, end: float) -> None:
        self._settings, self._namespace, self._start, self._end = settings, namespace, start, end
        self._deadline = time.monotonic() + READING_S

    def read(self, names: list[str], pod: str, prefix: str = "", **labels: str) -> Iterator[list[Raw]]:
        """A long run is read in parts, so that no one answer is large."""
        labels |= {f"{prefix}namespace": self._namespace, f"{prefix}pod": pod}
        start = self._start
        while start < self._end:
            if time.monotonic() > self._deadline:
                raise Unavailable(f"reading this run's samples took more than {READING_S}s")
            yield raw_samples(self._settings, names, labels, start, min(self._end, start + QUERY_S))
            start += QUERY_S


def caught_up(target: TargetResult, settings: PrometheusSettings, namespace: str, pods: Collection[str]) -> bool:
    """False while a scrape from after the run's end is still due. It never sleeps or raises: ask again later."""
    now = time.time()
    if target.ended is None or abs(now - target.ended) > LONGEST_INTERVAL_S + INGEST_S or len(pods) > MAX_PODS:
        return True
    reader = _Reader(settings, namespace, target.ended - 3 * LONGEST_INTERVAL_S, now)
    try:
        for pod in pods:
            [rows] = reader.read(GAUGES["running"], pod)
            if (moments := [at for at, _ in _scrapes(rows)]) and moments[-1] < target.ended:
                interval_s = median([b - a for a, b in pairwise(moments)] or [LONGEST_INTERVAL_S])
                if now < moments[-1] + interval_s + INGEST_S:
                    return False
    except Unavailable:
        pass  # add_prometheus reports it.
    return True


def add_prometheus(
    target: TargetResult, settings: PrometheusSettings, namespace: str, pods: Collection[str]
) -> TargetResult:
    """`pods` names every pod that served during the run. It blocks for its queries, and never raises."""
    if not pods or target.started is None or target.ended is None:
        return target
    if len(pods) > MAX_PODS:
        return _without_prometheus(target, f"Prometheus was not used: the target had more than {MAX_PODS} pods")
    start, end = target.started - LONGEST_INTERVAL_S, target.ended + LONGEST_INTERVAL_S + INGEST_S
    reader = _Reader(settings, namespace, start, end)
    try:
        series, gpus = _server_series(reader, pods), _gpus(reader, pods)
    except Unavailable as error:
        return _without_prometheus(target, f"Prometheus was not used: {error}")

    stages = []
    for stage, figures in zip(target.stages, all_stage_figures(target, series, "Prometheus"), strict=True):
        server = _choose(stage.server, figures, _often_enough(series, stage.window))
        stages.append(with_gpu_figures(stage.model_copy(update={"server": server}), gpus, settings.gpu_period_s))
    whole = run_figures(target, series, "Prometheus")
    # The direct scrape brackets the run exactly. Prometheus's wider span can take in the traffic before and after it.
    exact = target.server is not None and _counts(whole) == _counts(target.server)
    return target.model_copy(update={"server": _choose(target.server, whole, exact), "stages": stages})


def _without_prometheus(target: TargetResult, message: str) -> TargetResult:
    missing = ServerFigures(missing=message)
    stages = [
        stage.model_copy(update={"server": _choose(stage.server, missing, False), "gpu": GpuFigures(missing=message)})
        for stage in target.stages
    ]
    problems = [*target.problems, Problem(kind="PrometheusUnavailable", effect="Note", message=message)]
    server = _choose(target.server, missing, False)
    return target.model_copy(update={"server": server, "stages": stages, "problems": problems})


def _counts(figures: ServerFigures) -> tuple[int | None, ...]:
    return figures.requests, figures.prompt_tokens, figures.output_tokens


def _often_enough(series: Series, window: Window) -> bool:
    counts = (
        sum(0 <= sample.at - window.start <= window.seconds for sample in pod.samples)
        for pod in series.pods.values()
        if pod.samples[0].at <= window.drained and pod.samples[-1].at >= window.start
    )
    return min(counts, default=0) >= MIN_SAMPLES


def _choose(scraped: ServerFigures | None, stored: ServerFigures, as_good: bool) -> ServerFigures:
    if scraped is None:
        return stored
    if stored.missing:
        both = {"missing": f"{scraped.missing}; {stored.missing}"} if scraped.missing else {}
        return ServerFigures.model_validate({**dict(scraped), **both})
    has_all_pods = len(stored.replicas or []) >= len(scraped.replicas or [])
    if scraped.source is None or (as_good and has_all_pods and (scraped.incomplete or not stored.incomplete)):
        return replacing(scraped, stored)
    return scraped


def _scrapes(rows: list[Raw]) -> list[tuple[float, dict[str, float]]]:
    """One pod's scrapes. Where several jobs or Prometheus replicas overlap, only the most frequent one counts."""
    jobs: dict[frozenset[tuple[str, str]], dict[float, list[tuple[str, float]]]] = defaultdict(dict)
    for name, labels, points in rows:
        job = jobs[frozenset(label for label in labels.items() if label[0] not in SERVER_LABELS)]
        for at, value in points:
            job.setdefault(at, []).append((name, value))
    found = [{at: values for at, readings in job.items() if (values := signals(readings))} for job in jobs.values()]
    scrapes: dict[float, dict[str, float]] = {}
    for job_scrapes in sorted(found, key=len, reverse=True):
        first, last = min(scrapes, default=math.inf), max(scrapes, default=-math.inf)
        # Two jobs' samples of nearly the same moment can be stamped in the wrong order, which would read as a restart.
        scrapes |= {at: values for at, values in job_scrapes.items() if not first - INGEST_S <= at <= last + INGEST_S}
    return sorted(scrapes.items())


def _server_series(reader: _Reader, pods: Collection[str]) -> Series:
    series = Series()
    for name in pods:
        pod = Pod()
        for rows in reader.read(NAMES, name):
            for at, found in _scrapes(rows):
                pod.add(at, found)
        if pod.samples:
            series.pods[name] = pod
        else:
            series.outages[name] = Outage(-math.inf, math.inf, "Prometheus has no series of this pod")
    return series


def _gpus(reader: _Reader, pods: Collection[str]) -> list[Gpu]:
    gpus: dict[tuple[str | None, ...], Gpu] = {}
    for pod in pods:
        # Unless the scrape honours the exporter's labels, `pod` names the exporter and the workload's is renamed.
        answers = chain(reader.read(GPU_NAMES, pod, prefix="exported_"), reader.read(GPU_NAMES, pod, exported_pod=""))
        for name, labels, points in chain.from_iterable(answers):
            host = labels.get("hostname") or labels.get("Hostname")
            identity = labels.get("UUID") or host, labels.get("gpu"), labels.get("GPU_I_ID")
            gpu = gpus.setdefault(identity, Gpu(partition="GPU_I_ID" in labels))
            gpu.pods.add(pod)
            gpu.readings.setdefault(name, {}).update(points)
    return list(gpus.values())
