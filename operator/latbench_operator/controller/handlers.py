"""The kopf handlers. They only wake a reconcile when an object changes, so kopf adds no finalizer."""

import itertools
from collections import defaultdict
from datetime import UTC, datetime
from functools import partial
from typing import Any

import kopf

from latbench.kube.api import Api
from latbench.spec.benchmark import GROUP, VERSION
from latbench_operator.benchmark.monitoring import update_series
from latbench_operator.benchmark.reconcile import expires_in_s, is_settled, reconcile
from latbench_operator.benchmark.releases import reconcile_release
from latbench_operator.controller.outcomes import hand_over
from latbench_operator.controller.work_queue import WorkQueue
from latbench_operator.metrics import Metrics
from latbench_operator.names import BENCHMARK, COMPONENT, RUN, SCHEDULE, SERIES, label
from latbench_operator.notices.findings import notify_of_stall, stall_of
from latbench_operator.notices.outbox import Outbox
from latbench_operator.schedule.reconcile import ScheduleReconciler
from latbench_operator.schedule.runs import is_active
from latbench_operator.settings import Settings


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf copies each object to compare it, which no handler here needs. That is half of a restart's work."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    # kopf would give up after a minute, and the kubelet then keep the operator down for up to five.
    settings.networking.error_backoffs = itertools.repeat(3)
    # An idle worker holds on to its object's last event, which at start-up is every stored benchmark at once.
    settings.queueing.idle_timeout = 0.05
    settings.watching.chunk_size = 50
    settings.watching.connect_timeout = 10
    settings.watching.label_selectors["", "v1", "pods"] = f"{BENCHMARK},{RUN}"
    settings.watching.label_selectors["", "v1", "configmaps"] = f"{COMPONENT} in (ticket, measurements, release)"
    return settings


def _watch_schedules(schedules: WorkQueue) -> None:
    @kopf.on.event(GROUP, VERSION, "latencybenchmarkschedules")
    async def schedule_changed(namespace: str | None, name: str, **_: Any) -> None:
        schedules.wake(str(namespace), name)

    @kopf.on.event(GROUP, VERSION, "latencybenchmarks", labels={SCHEDULE: kopf.PRESENT})
    async def run_changed(event: kopf.RawEvent, namespace: str | None, **_: Any) -> None:
        run = dict(event["object"])
        is_only_progress = event["type"] == "MODIFIED" and is_active(run)
        if not is_only_progress:
            schedules.wake(str(namespace), label(run, SCHEDULE))


def _watch_benchmarks(benchmarks: WorkQueue) -> None:
    unfinished: dict[str, set[str]] = defaultdict(set)

    def wake_all(namespace: str) -> None:
        for name in unfinished.get(namespace, ()):
            benchmarks.wake(namespace, name)

    @kopf.on.event(GROUP, VERSION, "latencybenchmarks")
    async def benchmark_changed(event: kopf.RawEvent, namespace: str | None, name: str, **_: Any) -> None:
        benchmark, where = dict(event["object"]), str(namespace)
        settled = is_settled(benchmark)
        benchmarks.wake(where, name, expires_in_s(benchmark, datetime.now(UTC)) if settled else 0)
        if settled or event["type"] == "DELETED":
            unfinished[where].discard(name)
        elif name not in unfinished[where]:
            unfinished[where].add(name)
            if label(benchmark, SERIES):  # It may cancel an older benchmark of its series.
                wake_all(where)

    @kopf.on.event("", "v1", "pods")
    @kopf.on.event("", "v1", "configmaps")
    async def child_changed(event: kopf.RawEvent, namespace: str | None, **_: Any) -> None:
        child = dict(event["object"])
        if owner := label(child, BENCHMARK):
            benchmarks.wake(str(namespace), owner)
        # Others may wait for a lock or for GPUs, and uninstalling a release cancels its unfinished benchmarks.
        if event["type"] == "DELETED" and label(child, COMPONENT) in ("ticket", "server", "release"):
            wake_all(str(namespace))


def _watch_for_metrics(metrics: Metrics) -> None:
    @kopf.on.event(GROUP, VERSION, "latencybenchmarks")
    async def status_changed(event: kopf.RawEvent, **_: Any) -> None:
        update_series(metrics, dict(event["object"]), is_deleted=event["type"] == "DELETED")


def _watch_releases(releases: WorkQueue) -> None:
    @kopf.on.event("", "v1", "configmaps", labels={COMPONENT: "release"})
    async def release_changed(namespace: str | None, name: str, **_: Any) -> None:
        releases.wake(str(namespace), name)


def _watch_for_notices(api: Api, outbox: Outbox) -> None:
    channels, settings = WorkQueue(outbox.deliver), outbox.settings

    @kopf.on.startup()
    async def started(**_: Any) -> None:
        for channel in settings.channels:
            channels.wake(settings.namespace, channel.name)

    @kopf.on.event(GROUP, VERSION, "latencybenchmarks")
    async def run_ended(event: kopf.RawEvent, namespace: str | None, **_: Any) -> None:
        if event["type"] == "DELETED" or is_settled(dict(event["object"])):
            for channel in settings.channels_of(str(namespace)):
                channels.wake(settings.namespace, channel.name)

    stalls = WorkQueue(partial(notify_of_stall, api, outbox))

    @kopf.on.event(GROUP, VERSION, "latencybenchmarkschedules")
    async def schedule_stalled(event: kopf.RawEvent, namespace: str | None, name: str, **_: Any) -> None:
        if settings.channels and stall_of(dict(event["object"])):
            stalls.wake(str(namespace), name)


def register_handlers(api: Api, settings: Settings, metrics: Metrics) -> None:
    schedules = WorkQueue(ScheduleReconciler(api, metrics).reconcile)
    outbox = Outbox(api, settings.notices, metrics)
    benchmarks = WorkQueue(partial(reconcile, api, settings, partial(hand_over, api, outbox)))
    _watch_schedules(schedules)
    _watch_benchmarks(benchmarks)
    _watch_for_metrics(metrics)
    _watch_for_notices(api, outbox)
    _watch_releases(WorkQueue(partial(reconcile_release, api)))

    @kopf.on.probe()
    async def reconciling(**_: Any) -> bool:
        if max(benchmarks.longest_pass_s(), schedules.longest_pass_s()) > settings.stalled_after.seconds:
            raise kopf.PermanentError(f"a reconcile has taken more than {settings.stalled_after}")
        return True
