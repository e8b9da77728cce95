"""A schedule's passes on a real API server, cut short and overtaken at each of their calls."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from latbench.kube import history as store
from latbench.kube.api import Api, ApiError
from latbench.kube.storage import pack_result
from latbench.regression.gate import history_of
from latbench.spec.benchmark import KIND
from latbench.spec.schedule import SCHEDULE_KIND
from latbench_operator.metrics import Metrics
from latbench_operator.schedule import recording
from latbench_operator.schedule.decide import RUN_NOW
from latbench_operator.schedule.reconcile import ScheduleReconciler
from support.cluster import conditions, until
from support.nightly import SPEC, night


class Night:
    """A schedule that keeps one passed run, with two that are finished and not recorded, and a slot that is due."""

    def __init__(self, ns, name="nightly"):
        self.ns, self.name = ns, name
        self.now = datetime.now(UTC).replace(microsecond=0)
        self.slot = self.now.replace(second=0) - timedelta(minutes=10)
        self.spec = {"schedule": f"{self.slot.minute} * * * *", "template": SPEC, "successfulRunsHistoryLimit": 1}
        ns.create(SCHEDULE_KIND, name, spec=self.spec)
        *self.earlier, self.due = (f"{name}-{self.slot - timedelta(hours=ago):%Y%m%d-%H%M}" for ago in (2, 1, 0))
        long_ago = {"lastScheduleTime": (self.now - timedelta(hours=5)).isoformat()}
        ns.api.patch(SCHEDULE_KIND, ns.name, f"{name}/status", {"status": long_ago})
        for ago, run in zip((120, 60), self.earlier, strict=True):
            ns.create(KIND, run, {"latbench.dev/schedule": name}, spec=SPEC)
            self.finish(run, self.now - timedelta(minutes=ago))

    def finish(self, name, at):
        """As with an archive, the status ends later than the result."""
        run, result = self.ns.get(KIND, name), night(0).model_copy(update={"name": name, "finished_at": at})
        times = {"startedAt": at - timedelta(seconds=5), "finishedAt": at + timedelta(seconds=3)}
        status = {key: value.isoformat() for key, value in times.items()} | {
            "run": run["spec"]["run"],
            "phase": "Passed",
        }
        status["resultConfigMaps"] = [f"{name}-{status['run']}"]
        self.ns.create("ConfigMap", *status["resultConfigMaps"], **pack_result(result)[0])
        self.ns.api.patch(KIND, self.ns.name, f"{name}/status", {"status": status})
        return result

    def step(self, api=None):
        """One pass of an operator that has just started."""
        ScheduleReconciler(api or self.ns.api, Metrics()).reconcile(self.ns.name, self.name)

    @property
    def runs(self):
        return [run["metadata"]["name"] for run in self.ns.find(KIND, f"latbench.dev/schedule={self.name}")]

    @property
    def recorded(self):
        return [entry.name for entry in store.load_history(self.ns.api, self.ns.name, self.name).runs]

    @property
    def status(self):
        return self.ns.get(SCHEDULE_KIND, self.name)["status"]


class Interrupted(Api):
    """Calls `act` just before its call of this number."""

    def __init__(self, api, number, act):
        vars(self).update(vars(api))
        self.left, self._act = number, act

    def call(self, *args, **options):
        self.left -= 1
        if self.left == -1:
            self._act()
        return super().call(*args, **options)


def die():
    raise SystemExit


@pytest.mark.parametrize("overtaken", [False, True], ids=["a restart", "a second operator"])
def test_whatever_call_is_interrupted_a_slot_runs_once_and_each_night_is_recorded_once(bare, overtaken, monkeypatch):
    monkeypatch.setattr(recording, "HISTORY_THREAD", ThreadPoolExecutor(2))  # One for each operator.
    for number in count():
        nightly = Night(bare, f"at-{number}")
        api = Interrupted(bare.api, number, nightly.step if overtaken else die)
        with suppress(SystemExit, ApiError):
            nightly.step(api)
        nightly.step()
        assert (nightly.runs, nightly.recorded) == ([nightly.earlier[1], nightly.due], nightly.earlier)
        assert (nightly.status["active"], nightly.status["historyRuns"]) == (nightly.due, 2)
        if api.left >= 0:
            break
    assert number > 10


def test_without_the_right_to_write_its_status_a_schedule_repeats_no_run_and_catches_up_later(plane, bare):
    nightly = Night(bare)
    resources = ["configmaps", "latencybenchmarks", "latencybenchmarkschedules"]
    rules = [{"apiGroups": ["", "latbench.dev"], "resources": resources, "verbs": ["*"]}]
    bare.create("Role", "most", rules=rules)
    subjects = [{"kind": "ServiceAccount", "name": "default", "namespace": bare.name}]
    bare.create("RoleBinding", "most", roleRef={"kind": "Role", "name": "most"}, subjects=subjects)
    api = Api.connect(plane.account(bare.name, "default"))

    def refused():
        with pytest.raises(ApiError, match="forbidden"):
            nightly.step(api)
        return nightly.runs

    until(lambda: nightly.due in refused())
    nightly.finish(nightly.due, nightly.now)
    store.annotate(bare.api, bare.name, "nightly", RUN_NOW, "1")
    [asked] = set(refused()) - {nightly.due}
    nightly.finish(asked, nightly.now + timedelta(minutes=1))
    assert refused() == refused() == [asked]
    nightly.step()
    assert nightly.recorded == [*nightly.earlier, nightly.due, asked]
    assert (nightly.runs, conditions(nightly.status)["Ready"]["reason"]) == ([asked], "Scheduled")


def test_a_schedule_made_anew_waits_for_the_old_one_s_run_and_records_it_but_no_copy(plane, bare):
    nightly = Night(bare)
    nightly.step()
    plane.kubectl("delete", "lbs", "nightly", "-n", bare.name)
    bare.patch(KIND, nightly.due, metadata={"ownerReferences": None})  # As after --cascade=orphan.
    bare.create(KIND, copy := f"{nightly.due}-copy", {"latbench.dev/schedule": "nightly"}, spec=SPEC)
    nightly.finish(copy, nightly.now)
    bare.create(SCHEDULE_KIND, "nightly", spec=nightly.spec | {"suspend": True})
    store.annotate(bare.api, bare.name, "nightly", RUN_NOW, "1")
    nightly.step()
    assert conditions(nightly.status)["Ready"]["reason"] == "Waiting"
    nightly.finish(nightly.due, nightly.now)
    nightly.step()
    assert nightly.recorded == [*nightly.earlier, nightly.due]
    assert copy in nightly.runs


def test_a_run_s_result_is_the_same_night_as_its_entry_and_a_rerun_is_a_new_one_that_nobody_accepted(bare):
    nightly = Night(bare)
    nightly.step()
    result = nightly.finish(nightly.due, nightly.now)
    store.annotate(bare.api, bare.name, "nightly", store.ACCEPT, nightly.due)
    nightly.step()
    assert len(store.import_history(bare.api, bare.name, "nightly", history_of([result]).runs).runs) == 3
    bare.patch(KIND, nightly.due, spec={"run": 2})
    nightly.finish(nightly.due, nightly.now + timedelta(minutes=1))
    nightly.step()
    assert [run.accepted for run in store.load_history(bare.api, bare.name, "nightly").runs[2:]] == [True, False]


def test_a_pass_that_finds_nothing_new_loads_no_history_reads_no_run_and_writes_nothing(bare, monkeypatch):
    nightly, api = Night(bare), Interrupted(bare.api, 1000, die)
    schedules = ScheduleReconciler(api, Metrics())
    for _ in range(2):
        schedules.reconcile(bare.name, nightly.name)
    monkeypatch.setattr(store, "unpack_history", None)
    api.left = 4  # The schedule, the lists of its runs and of their kept records, and the history's version.
    assert schedules.reconcile(bare.name, nightly.name) > 45 * 60
