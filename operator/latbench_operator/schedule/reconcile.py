"""One pass over one schedule: record its finished runs, start one if due, and write the status once."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from latbench.errors import BadInput
from latbench.kube.api import Api, ApiError, Object
from latbench.manifest.reader import parse_schedule
from latbench.reasons import ScheduleReason
from latbench.regression.history import MAX_RUNS
from latbench.spec.schedule import SCHEDULE_KIND
from latbench_operator.events import emit_event
from latbench_operator.metrics import Gauge, Metrics
from latbench_operator.names import name_of
from latbench_operator.schedule.decide import decide, runs_to_prune
from latbench_operator.schedule.recording import Event, HistorySummary, record_runs
from latbench_operator.schedule.reporting import ready_status, stalled_status
from latbench_operator.schedule.runs import find_runs, is_active
from latbench_operator.schedule.status import ScheduleStatus
from latbench_operator.waits import Reason

_RETRY_S = 30


@dataclass
class _Cache:
    """What the last pass read. If it is lost, the next pass reads it again."""

    runs: list[Object] = field(default_factory=list)
    summary: HistorySummary | None = None


class ScheduleReconciler:
    def __init__(self, api: Api, metrics: Metrics) -> None:
        self._api, self._metrics = api, metrics
        self._caches: dict[tuple[str, str], _Cache] = {}

    def reconcile(self, namespace: str, name: str) -> float:
        """Returns the seconds until the next pass is due if nothing changes; infinity for never."""
        api, key, now = self._api, (namespace, name), datetime.now(UTC).replace(microsecond=0)
        schedule = api.get(SCHEDULE_KIND, namespace, name)
        if not schedule or "deletionTimestamp" in schedule["metadata"]:
            self._caches.pop(key, None)
            self._metrics.schedules.pop(key, None)
            return math.inf
        cache, events = self._caches.setdefault(key, _Cache()), list[Event]()
        try:
            status, is_stalled = self._advance_or_stall(schedule, cache, events, now)
            gauges = cache.summary.gauges if cache.summary else []
            self._metrics.schedules[key] = [*gauges, Gauge("schedule_stalled", {}, is_stalled)]
            status.observed_generation = schedule["metadata"]["generation"]
            if status.stored() != schedule.get("status"):
                api.replace(schedule | {"status": status.stored()}, "status")
        finally:
            for event in events:
                emit_event(api, schedule, event.reason, event.message, now, event.warning)
        due = now + timedelta(seconds=_RETRY_S) if is_stalled else status.next_schedule_time
        return (due - datetime.now(UTC)).total_seconds() if due else math.inf

    def _advance_or_stall(
        self, schedule: Object, cache: _Cache, events: list[Event], now: datetime
    ) -> tuple[ScheduleStatus, bool]:
        """The new status, and whether the schedule is stalled."""
        old = ScheduleStatus.model_validate(schedule.get("status", {}))
        try:
            return self._advance(schedule, old, cache, events, now), False
        except (BadInput, ApiError) as error:
            if isinstance(error, ApiError) and error.status not in (400, 403, 422):
                raise
            reason = ScheduleReason.INVALID_INPUT if isinstance(error, BadInput) else Reason.REFUSED
            status = stalled_status(schedule, old, reason, str(error)[:900], now)
            if status.conditions != old.conditions:
                events.append(Event(reason, status.message or "", warning=True))
            return status, True

    def _advance(
        self, schedule: Object, old: ScheduleStatus, cache: _Cache, events: list[Event], now: datetime
    ) -> ScheduleStatus:
        api, spec = self._api, parse_schedule(schedule["spec"], new=False)
        cache.runs = runs = find_runs(api, schedule, cache.runs)
        # Recording comes first: the next run is judged by this history, and pruning removes the results.
        summary, recorded = record_runs(api, schedule, spec, runs, old.active, cache.summary)
        cache.summary = summary
        events += recorded
        if len(summary.keys) < min(old.history_runs or 0, MAX_RUNS):
            message = (
                f"the history had {old.history_runs} runs, and has {len(summary.keys)};"
                " restore it with `latbench history import`"
            )
            events.append(Event(ScheduleReason.HISTORY_LOST, message, warning=True))
        decision = decide(schedule, spec, old, runs, {name for _, name in summary.keys}, now)
        if decision.start:
            # A stored schedule may fail a check that a later release added. That stops only its new runs.
            parse_schedule(schedule["spec"])
            if api.create(decision.start):
                events.append(Event(ScheduleReason.RUN_STARTED, name_of(decision.start)))
        for run in runs_to_prune(spec, runs):
            api.delete(run)
        if decision.missed:
            cause = "the operator was down, the schedule was suspended or edited, or an earlier run was still going"
            message = f"no run started for {decision.missed:%Y-%m-%d %H:%M} UTC: {cause}"
            events.append(Event(ScheduleReason.SLOT_MISSED, message, warning=True))
        active_run = next(filter(is_active, runs), decision.start)
        active = name_of(active_run) if active_run else None
        return ready_status(schedule, spec, summary, decision, active, now)
