"""Hands a run's outcome to its schedule and to the outbox, so that deleting the run loses neither."""

import logging

from latbench.errors import CannotMeasure
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import BenchmarkStatus, status_of
from latbench.kube.storage import read_stored_result
from latbench.regression.history import RunRecord
from latbench.spec.schedule import SCHEDULE_KIND
from latbench_operator.names import SCHEDULE, label, name_of
from latbench_operator.notices.findings import notify_of_run, wants_notices
from latbench_operator.notices.outbox import Outbox
from latbench_operator.schedule.kept_records import keep_record
from latbench_operator.schedule.recording import record_of_run
from latbench_operator.schedule.runs import is_run_of

log = logging.getLogger(__name__)


def _schedule_of(api: Api, benchmark: Object) -> Object | None:
    name = label(benchmark, SCHEDULE)
    schedule = api.get(SCHEDULE_KIND, benchmark["metadata"]["namespace"], name) if name else None
    return schedule if schedule and is_run_of(schedule, name_of(benchmark)) else None


def _keep_if_allowed(api: Api, schedule: Object, benchmark: Object, record: RunRecord) -> None:
    """Without a kept record, the schedule reads the run's result."""
    try:
        keep_record(api, schedule, benchmark, record)
    except ApiError as error:
        if error.is_outage:
            raise
        log.warning("%s/%s: cannot keep its record: %s", benchmark["metadata"]["namespace"], name_of(benchmark), error)


def _hand_over(api: Api, outbox: Outbox, benchmark: Object, status: BenchmarkStatus) -> None:
    schedule = _schedule_of(api, benchmark)
    notifies = wants_notices(outbox, schedule or benchmark)
    if not schedule and not notifies:
        return
    try:
        result = read_stored_result(api, benchmark | {"status": status.stored()})
    except CannotMeasure:
        result = None
    if not result and not status.finished_at:
        return
    record = record_of_run(benchmark, status, result) if schedule else None
    if notifies:
        notify_of_run(api, outbox, benchmark, status, result, schedule, record)
    if schedule and record:
        _keep_if_allowed(api, schedule, benchmark, record)


def hand_over(api: Api, outbox: Outbox, benchmark: Object, status: BenchmarkStatus) -> None:
    """Called before `status` is written. It acts once the result is stored, and again once that is archived."""
    before = status_of(benchmark)
    if not ((status.finished_at and not before.finished_at) or (status.archive and not before.archive)):
        return
    try:
        _hand_over(api, outbox, benchmark, status)
    except Exception as error:
        # Only a failing API server holds the run up, and that would not take the status either.
        if isinstance(error, ApiError) and error.status != 403:
            raise
        where = benchmark["metadata"]["namespace"], name_of(benchmark)
        log.warning("%s/%s: cannot hand its outcome over: %s", *where, error, exc_info=not isinstance(error, ApiError))
