"""One pass over one schedule: record its finished runs, start one if due, and write the status once."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from latbench.errors import BadInput
from latbench.kube.api import Api, ApiError, Object
from latbench.manifest.reader import parse_schedule
from latbench.regression.history import MAX_RUNS
from latbench.spec.schedule import SCHEDULE_KIND
from latbench_operator.events import emit_event
from latbench_operator.names import name_of
from latbench_operator.schedule.decide import decide, runs_to_prune
from latbench_operator.schedule.monitoring import Metrics
from latbench_operator.schedule.recording import Event, HistorySummary, record
from latbench_operator.schedule.reporting import running, stalled
from latbench_operator.schedule.runs import find_runs, is_active
from latbench_operator.schedule.status import ScheduleStatus

_RETRY_S = 30


@dataclass
class _Memo:
    """What the last pass read. Losing it costs time and nothing else."""

    runs: list[Object] = field(default_factory=list)
    account: HistorySummary | None = None


class Schedules:
    def __init__(self, api: Api, metrics: Metrics) -> None:
        self._api, self._metrics = api, metrics
        self._memos: dict[tuple[str, str], _Memo] = {}

    def reconcile(self, namespace: str, name: str) -> float:
        """Returns the seconds until the next pass is due if nothing changes; infinity for never."""
        api, key, now = self._api, (namespace, name), datetime.now(UTC).replace(microsecond=0)
        schedule = api.get(SCHEDULE_KIND, namespace, name)
        if not schedule or "deletionTimestamp" in schedule["metadata"]:
            self._memos.pop(key, None)
            self._metrics.schedules.pop(key, None)
            return math.inf
        memo, notices = self._memos.setdefault(key, _Memo()), list[Event]()
        try:
            status, is_stalled = self._attempt(schedule, memo, notices, now)
            samples = memo.account.samples if memo.account else []
            self._metrics.schedules[key] = [*samples, ("schedule_stalled", {}, is_stalled)]
            status.observed_generation = schedule["metadata"]["generation"]
            if status.stored() != schedule.get("status"):
                api.replace(schedule | {"status": status.stored()}, "status")
        finally:
            for notice in notices:
                emit_event(api, schedule, notice.reason, notice.message, now, notice.warning)
        due = now + timedelta(seconds=_RETRY_S) if is_stalled else status.next_schedule_time
        return (due - datetime.now(UTC)).total_seconds() if due else math.inf

    def _attempt(
        self, schedule: Object, memo: _Memo, notices: list[Event], now: datetime
    ) -> tuple[ScheduleStatus, bool]:
        """The new status, and whether the schedule is stalled."""
        old = ScheduleStatus.model_validate(schedule.get("status", {}))
        try:
            return self._advance(schedule, old, memo, notices, now), False
        except (BadInput, ApiError) as error:
            if isinstance(error, ApiError) and error.status not in (400, 403, 422):
                raise
            reason = "InvalidInput" if isinstance(error, BadInput) else "Refused"
            status = stalled(schedule, old, reason, str(error)[:900], now)
            if status.conditions != old.conditions:
                notices.append(Event(reason, status.message or "", True))
            return status, True

    def _advance(
        self, schedule: Object, old: ScheduleStatus, memo: _Memo, notices: list[Event], now: datetime
    ) -> ScheduleStatus:
        api, spec = self._api, parse_schedule(schedule["spec"], new=False)
        memo.runs = runs = find_runs(api, schedule, memo.runs)
        # Recording comes first: the next run is judged by this history, and pruning removes the results.
        account, recorded = record(api, schedule, spec, runs, memo.account)
        memo.account = account
        notices += recorded
        if len(account.keys) < min(old.history_runs or 0, MAX_RUNS):
            found = f"the history had {old.history_runs} runs, and has {len(account.keys)}"
            notices.append(Event("HistoryLost", f"{found}; restore it with `latbench history import`", True))
        decision = decide(schedule, spec, old, runs, {name for _, name in account.keys}, now)
        if decision.start:
            # A stored schedule may fail a check that a later release added. That stops only its new runs.
            parse_schedule(schedule["spec"])
            if api.create(decision.start):
                notices.append(Event("RunStarted", name_of(decision.start)))
        for run in runs_to_prune(spec, runs):
            api.delete(run)
        if decision.missed:
            cause = "the operator was away, the schedule was suspended or edited, or an earlier run was still going"
            notices.append(
                Event("SlotMissed", f"no run started for {decision.missed:%Y-%m-%d %H:%M} UTC: {cause}", True)
            )
        active = next((name_of(run) for run in (*filter(is_active, runs), decision.start) if run), None)
        return running(schedule, spec, account, decision, active, now)
