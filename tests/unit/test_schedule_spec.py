import random
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from pydantic import ValidationError

from latbench.spec.schedule import ScheduleSpec
from support.nightly import SPEC


def schedule(cron="0 2 * * *", zone="Europe/Berlin", template=SPEC):
    return ScheduleSpec.model_validate({"schedule": cron, "timeZone": zone, "template": template})


def slots(cron, after, count=3):
    found = islice(schedule(cron).slots(datetime.fromisoformat(after)), count)
    return [f"{slot:%d %H:%M}" for slot in found]


def test_a_time_that_spring_skips_runs_as_the_gap_ends():
    assert slots("30 2 * * *", "2027-03-27T00:00Z") == ["27 01:30", "28 01:00", "29 00:30"]
    assert slots("15,45 2 * * *", "2027-03-28T00:00Z", 2) == ["28 01:00", "29 00:15"]


def test_a_time_that_autumn_repeats_runs_once():
    assert slots("30 2 * * *", "2027-10-30T00:00Z") == ["30 00:30", "31 00:30", "01 01:30"]
    assert slots("30 2 * * *", "2027-10-31T01:10Z", 1) == ["01 01:30"]


def test_an_hourly_schedule_keeps_its_beat_through_the_change():
    assert slots("0 * * * *", "2027-10-30T23:30Z") == ["31 00:00", "31 01:00", "31 02:00"]


@pytest.mark.parametrize("cron", ["30 2 * * *", "*/20 * * * *", "0,30 1-3 * * *", "0 */2 * * *"])
@pytest.mark.parametrize("change", [datetime(2027, 3, 28, 1, tzinfo=UTC), datetime(2027, 10, 31, 1, tzinfo=UTC)])
def test_the_slots_are_the_same_wherever_a_restart_falls(cron, change):
    spec, rng = schedule(cron), random.Random(0)
    every = list(islice(spec.slots(change - timedelta(hours=5)), 100))
    for _ in range(100):
        restart = change + timedelta(seconds=rng.uniform(-9000, 9000))
        assert next(spec.slots(restart)) == next(slot for slot in every if slot > restart)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"cron": "0 0 2 * * *"}, "five cron fields"),
        ({"cron": "@daily"}, "five cron fields"),
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "0 0 31 2 *"}, "bad day-of-month"),
        ({"zone": "Mars/Olympus"}, "not a known time zone"),
        ({"zone": "Europe"}, "not a known time zone"),
        ({"template": SPEC | {"baseline": {"benchmark": "x"}}}, "remove baseline"),
        (
            {
                "template": {
                    "targets": [{"name": name, "url": "http://x"} for name in "ab"],
                    "load": {"stages": [{"sweep": {"rate": list(range(1, 27))}}]},
                }
            },
            "the limit is 40",
        ),
    ],
)
def test_a_bad_schedule_says_what_to_write(fields, said):
    with pytest.raises(ValidationError, match=said):
        schedule(**fields)
