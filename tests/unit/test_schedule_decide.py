import random
from datetime import UTC, datetime, timedelta

from latbench.spec.schedule import ScheduleSpec
from latbench_operator.schedule.decide import RUN_NOW, decide, runs_to_prune
from latbench_operator.schedule.status import ScheduleStatus
from support.nightly import SPEC

START = datetime(2027, 3, 20, 12, tzinfo=UTC)


class Cluster:
    def __init__(self, cron="0 2 * * *", start=START, **fields):
        metadata = {"name": "n", "namespace": "ns", "uid": "1", "creationTimestamp": start.isoformat()}
        spec = {"schedule": cron, "template": SPEC, **fields}
        self.body = {"apiVersion": "v", "kind": "K", "metadata": metadata, "spec": spec}
        self.status, self.runs, self.start = ScheduleStatus(), [], start
        self.recorded = set()

    def at(self, hours, finish=True, crash=False):
        """One pass. A crash comes between creating the run and writing the status."""
        now = self.start + timedelta(hours=hours)
        for run in self.runs if finish else []:
            run.setdefault("status", {"run": 1, "phase": "Passed", "finishedAt": now})
        step = decide(
            self.body, ScheduleSpec.model_validate(self.body["spec"]), self.status, self.runs, self.recorded, now
        )
        if step.start:
            self.runs.append(step.start | {"spec": {"run": 1}})
        if not crash:
            self.status = ScheduleStatus(last_schedule_time=step.last_schedule_time, last_run_now=step.last_run_now)
        return step

    @property
    def started(self):
        return [run["metadata"]["name"].removeprefix("n-") for run in self.runs]


def test_each_slot_runs_once_through_crashes_and_daylight_saving():
    for start, days in (
        (datetime(2027, 3, 26, 12, tzinfo=UTC), ["20270327-0130", "20270328-0100", "20270329-0030"]),
        (datetime(2027, 10, 29, 12, tzinfo=UTC), ["20271030-0030", "20271031-0030", "20271101-0130"]),
    ):
        cluster, rng = Cluster("30 2 * * *", start, timeZone="Europe/Berlin"), random.Random(0)
        for hours in sorted(rng.uniform(0, 72) for _ in range(700)):
            cluster.at(hours, crash=rng.random() < 0.5)
        assert cluster.started == days


def test_downtime_causes_no_burst_and_is_reported_once():
    cluster = Cluster("*/10 * * * *")
    assert cluster.at(24 * 400 + 0.25).missed == START + timedelta(minutes=10)
    assert cluster.at(24 * 400 + 0.26).missed is None
    assert cluster.started == ["20280423-1210"]


def test_a_slot_past_its_deadline_is_skipped():
    cluster = Cluster()
    step = cluster.at(15.5)
    assert (step.start, step.missed.hour, step.next_slot) == (None, 2, START + timedelta(hours=38))
    assert cluster.at(16).missed is None


def test_a_slot_waits_for_the_run_in_progress():
    cluster = Cluster("0 * * * *")
    cluster.at(1)
    assert cluster.at(2, finish=False).waiting
    cluster.at(2.5)
    assert cluster.started == ["20270320-1300", "20270320-1400"]


def test_a_suspended_schedule_runs_only_when_asked_and_once_for_each_value():
    cluster = Cluster("* * * * *", suspend=True)
    assert cluster.at(1).next_slot is None
    for token in "aab":
        cluster.body["metadata"]["annotations"] = {RUN_NOW: token}
        cluster.at(2, crash=True)
        cluster.at(2)
    assert len(set(cluster.started)) == len(cluster.started) == 2


def test_a_run_that_the_status_never_noted_is_neither_repeated_once_pruned_nor_called_missed():
    cluster = Cluster()
    cluster.body["metadata"]["annotations"] = {RUN_NOW: "a"}
    for hours in (14, 14.1):
        cluster.recorded.add(cluster.at(hours, crash=True).start["metadata"]["name"])
    cluster.runs.clear()
    assert cluster.at(14.2, crash=True).start is None
    assert cluster.at(20)[:2] == (None, None)


def test_pruning_counts_passed_and_other_runs_apart_and_spares_the_active():
    def run(day, phase):
        ended = {"finishedAt": START + timedelta(days=day)} if phase != "Running" else {}
        return {"day": day, "spec": {"run": 1}, "status": {"run": 1, "phase": phase, **ended}}

    limits = {"successfulRunsHistoryLimit": 2, "failedRunsHistoryLimit": 1}
    spec = ScheduleSpec.model_validate(Cluster(**limits).body["spec"])
    runs = [run(*each) for each in enumerate(["Running", "Failed", "Passed", "Error", "Passed", "Passed"])]
    assert sorted(each["day"] for each in runs_to_prune(spec, runs)) == [1, 2]
