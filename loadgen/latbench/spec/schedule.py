"""The LatencyBenchmarkSchedule resource's spec, and the times at which it runs."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import Field, field_validator, model_validator

from latbench.spec.base import Model, Rule
from latbench.spec.benchmark import KIND, BenchmarkSpec
from latbench.spec.gate import MAX_GATED_STAGES
from latbench.spec.stages import expand_stages

SCHEDULE_KIND = "LatencyBenchmarkSchedule"
# A name becomes a label, and a schedule adds 14 characters to make the name of a run.
MAX_NAME_LENGTHS = {KIND: 63, SCHEDULE_KIND: 63 - 14}


def _is_schedulable(template: BenchmarkSpec) -> bool:
    return not template.baseline and not template.cancel and template.ttl_seconds_after_finished is None


class ScheduleSpec(Model):
    """Runs a benchmark on a cron schedule, and compares each run with the earlier ones."""

    rules = (
        Rule(
            "write schedule as five cron fields (minute, hour, day, month, weekday), such as: 0 2 * * *",
            "self.schedule.matches('^ *[^ ]+( +[^ ]+){4} *$')",
            lambda spec: len(spec.schedule.split()) == 5,
        ),
        Rule(
            "remove rerun from template: each run of a schedule measures every target",
            "!has(self.template.rerun)",
            lambda spec: not spec.template.rerun,
        ),
        Rule(
            "remove baseline, cancel and ttlSecondsAfterFinished from template: the schedule gates and prunes its runs",
            "!has(self.template.baseline) && !has(self.template.ttlSecondsAfterFinished)"
            " && !(has(self.template.cancel) && self.template.cancel)",
            lambda spec: _is_schedulable(spec.template),
        ),
    )
    schedule: Annotated[str, Field(max_length=256)]
    """When to run, as five cron fields, such as `0 2 * * *`."""
    time_zone: Annotated[str, Field(max_length=64, pattern="^[A-Za-z][-+_/A-Za-z0-9]*$")] = "UTC"
    """The IANA time zone of schedule, such as Europe/Berlin."""
    template: BenchmarkSpec
    """The spec of each run."""
    suspend: bool = False
    """Set to true to start no more scheduled runs. A run in progress goes on."""
    starting_deadline_seconds: Annotated[int, Field(ge=10, le=86_400)] = 3600
    """How many seconds late a run may start. A run that would start later is skipped."""
    successful_runs_history_limit: Annotated[int, Field(ge=1, le=400)] = 3
    """How many passed runs are kept with their full results. The figures of deleted runs stay in the history."""
    failed_runs_history_limit: Annotated[int, Field(ge=1, le=400)] = 5
    """How many other finished runs are kept."""

    @field_validator("time_zone")
    @classmethod
    def _check_time_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name} is not a known time zone; write an IANA name such as Europe/Berlin") from None
        return name

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        try:
            next(self.slots(datetime(2000, 1, 1, tzinfo=UTC)))
        except (CronSimError, StopIteration) as error:
            cause = str(error).lower() or "it never matches"
            raise ValueError(f"schedule: cannot use '{self.schedule}' ({cause}); write one such as 0 2 * * *") from None
        return self

    @model_validator(mode="after")
    def _check_stage_count(self) -> Self:
        count = len(self.template.targets) * len(expand_stages(self.template.load))
        if count > MAX_GATED_STAGES:
            raise ValueError(
                f"template: targets times stages is {count}; the limit is {MAX_GATED_STAGES}, so use two schedules"
            )
        return self

    def slots(self, after: datetime) -> Iterator[datetime]:
        """The scheduled times after this one, in UTC.

        A time of day that daylight saving skips runs when the skipped hour ends. One that it repeats runs once.
        """
        latest = after
        for local_time in CronSim(self.schedule, after.astimezone(ZoneInfo(self.time_zone))):
            slot = local_time.astimezone(UTC)
            # When cronsim starts in the second pass of a repeated hour, it offers times of the first pass again.
            if slot > latest:
                latest = slot
                yield slot
