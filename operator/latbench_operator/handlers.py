"""kopf watches, signs in and answers probes. Its handlers only wake the reconcile, and so add no finalizer."""

from collections import defaultdict
from datetime import UTC, datetime
from functools import partial
from typing import Any

import kopf

from latbench.cluster.api import Api
from latbench.cluster.status import status_of
from latbench.spec.benchmark import GROUP, VERSION
from latbench_operator import tickets
from latbench_operator.children import BENCHMARK, RUN, label
from latbench_operator.monitoring import Metrics
from latbench_operator.passes import Passes
from latbench_operator.reconcile import expires_in_s, reconcile
from latbench_operator.schedules.handlers import register_schedules
from latbench_operator.settings import Settings

STALLED_S = 600


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.watching.chunk_size = 50
    settings.watching.connect_timeout = 10
    settings.watching.label_selectors["", "v1", "pods"] = f"{BENCHMARK},{RUN}"
    settings.watching.label_selectors["", "v1", "configmaps"] = f"{BENCHMARK},{tickets.SELECTOR}"
    return settings


def register(api: Api, settings: Settings, metrics: Metrics) -> None:
    schedules = register_schedules(api, metrics)
    benchmarks = Passes(partial(reconcile, api, settings))
    holders: dict[str | None, dict[str, str]] = defaultdict(dict)  # By namespace and ticket, the benchmark.

    @kopf.on.event(GROUP, VERSION, "latencybenchmarks")
    async def benchmark_changed(event: kopf.RawEvent, namespace: str | None, name: str, **_: Any) -> None:
        benchmark: Any = event["object"]
        status = status_of(benchmark)
        settled = status.finished_at and status.observed_generation == benchmark["metadata"]["generation"]
        benchmarks.wake(str(namespace), name, expires_in_s(benchmark, datetime.now(UTC)) if settled else 0)

    @kopf.on.event("", "v1", "pods")
    async def pod_changed(event: kopf.RawEvent, namespace: str | None, **_: Any) -> None:
        benchmarks.wake(str(namespace), label(dict(event["object"]), BENCHMARK))

    @kopf.on.event("", "v1", "configmaps")
    async def ticket_changed(event: kopf.RawEvent, namespace: str | None, name: str, **_: Any) -> None:
        holders[namespace][name] = holder = label(dict(event["object"]), BENCHMARK)
        benchmarks.wake(str(namespace), holder)
        if event["type"] == "DELETED":
            del holders[namespace][name]
            for holder in holders[namespace].values():
                benchmarks.wake(str(namespace), holder)

    @kopf.on.probe()
    async def reconciling(**_: Any) -> bool:
        if max(benchmarks.longest_pass_s(), schedules.longest_pass_s()) > STALLED_S:
            raise kopf.PermanentError(f"a reconcile has taken more than {STALLED_S}s")
        return True
