"""A LatencyBenchmarkSchedule's status. Only the operator writes it."""

from datetime import datetime

from latbench.kube.status import Conditions, Message
from latbench.result.base import Data
from latbench.result.run import Phase


class LastRun(Data):
    """The latest run that finished."""

    name: str
    """The LatencyBenchmark's name."""
    finished_at: datetime
    """When it ended."""
    phase: Phase
    """Passed, Failed, Error or Cancelled."""
    reason: str
    """The cause in one word, such as Regressed."""


class ScheduleStatus(Data):
    """What the schedule has run, and what it has found."""

    observed_generation: int = -1
    """The generation of the spec that this describes; -1 until the operator has seen it."""
    conditions: Conditions = []
    """Ready and Stalled: whether it can run. Passed: the last verdict. Regressed: True until fixed or accepted."""
    message: Message | None = None
    """What there is to know, in a sentence."""
    active: str | None = None
    """The run in progress."""
    last_schedule_time: datetime | None = None
    """Every slot up to this moment has been run or skipped."""
    next_schedule_time: datetime | None = None
    """The next slot. Absent while suspended."""
    last_run_now: str | None = None
    """The value of the annotation latbench.dev/run-now that was last acted on."""
    last_run: LastRun | None = None
    """The latest run that finished."""
    history_runs: int | None = None
    """How many runs the history holds."""
