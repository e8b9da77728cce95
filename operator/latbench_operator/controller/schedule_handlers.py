"""Wakes a schedule when it changes, and when one of its runs starts, ends or goes."""

from typing import Any

import kopf

from latbench.kube.api import Api
from latbench.spec.benchmark import GROUP, VERSION
from latbench_operator.controller.work_queue import WorkQueue
from latbench_operator.names import label
from latbench_operator.schedule.monitoring import Metrics
from latbench_operator.schedule.reconcile import Schedules
from latbench_operator.schedule.runs import SCHEDULE, is_active


def register_schedules(api: Api, metrics: Metrics) -> WorkQueue:
    schedules = WorkQueue(Schedules(api, metrics).reconcile)

    @kopf.on.event(GROUP, VERSION, "latencybenchmarkschedules")
    async def schedule_changed(namespace: str | None, name: str, **_: Any) -> None:
        schedules.wake(str(namespace), name)

    @kopf.on.event(GROUP, VERSION, "latencybenchmarks", labels={SCHEDULE: kopf.PRESENT})
    async def run_changed(event: kopf.RawEvent, namespace: str | None, **_: Any) -> None:
        run = dict(event["object"])
        if event["type"] != "MODIFIED" or not is_active(run):
            schedules.wake(str(namespace), label(run, SCHEDULE))

    return schedules
