import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from latbench.kube.api import ApiError
from latbench.kube.history import ACCEPT, annotate, load_history
from latbench.spec.benchmark import KIND
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import conditions, until
from support.confirming import measure_and_confirm
from support.control_plane import ROOT, render
from support.nightly import SPEC, latency
from support.scheduled import Scheduled
from support.stage_hand import stage


def measure(ns, name, ttft):
    measure_and_confirm(ns, name, stage(ttftMs=latency(ttft)))
    return ns.finished(name)


def night(schedule, ttft):
    return schedule.after(lambda name: measure(schedule.ns, name, ttft))


def latbench(plane, ns, *words):
    command = [sys.executable, "-m", "latbench", "history", *words, "-n", ns.name]
    return subprocess.run(command, env=plane.env, capture_output=True, text=True)


def test_a_regression_stays_red_until_accepted_and_the_history_outlives_runs_and_schedule(plane, ns, tmp_path):
    schedule = Scheduled(ns, SPEC, successfulRunsHistoryLimit=1)
    assert [night(schedule, ttft)["lastRun"]["phase"] for ttft in (180, 182)] == ["Passed", "Passed"]
    status = night(schedule, 240)
    red = status["lastRun"]["name"]
    assert conditions(ns.status(red))["Passed"]["reason"] == "Regressed"
    assert "TTFT +33%" in conditions(status)["Regressed"]["message"]
    assert "Scheduled Failed True" in " ".join(plane.kubectl("get", "lbs", "-n", ns.name).split())

    status = schedule.after(lambda name: ns.patch(KIND, name, spec={"cancel": True}))
    assert (status["lastRun"]["phase"], conditions(status)["Regressed"]["status"]) == ("Cancelled", "True")
    plane.kubectl(*status["message"].partition("To accept it: kubectl ")[2].split())
    schedule.when(lambda status: conditions(status)["Regressed"]["status"] == "False")
    assert night(schedule, 241)["lastRun"]["phase"] == "Passed"
    assert sorted(run["status"]["phase"] for run in ns.find(KIND)) == ["Cancelled", "Failed", "Passed"]
    until(lambda: ns.events("nightly") >= {"RunStarted", "RunPassed", "Regressed", "Accepted"})

    plane.kubectl("delete", "lbs,lb", "--all", "-n", ns.name)
    assert Scheduled(ns, SPEC).when(lambda status: True)["historyRuns"] == 5
    (tmp_path / "saved.json").write_text(latbench(plane, ns, "export", "nightly").stdout)
    copy = Scheduled(ns, SPEC, name="copy")
    copy.when(lambda status: status["historyRuns"] == 0)
    assert "5 runs" in latbench(plane, ns, "import", "copy", str(tmp_path / "saved.json")).stdout
    copy.when(lambda status: status["historyRuns"] == 5)
    assert night(copy, 320)["lastRun"]["reason"] == "Regressed"
    assert latbench(plane, ns, "accept", "copy").returncode == 0
    copy.when(lambda status: conditions(status)["Passed"]["reason"] == "Accepted")
    assert latbench(plane, ns, "show", "copy").stdout.count("Failed (Accepted)") == 2


def test_after_downtime_only_the_latest_slot_runs(ns):
    now = datetime.now(UTC).replace(second=0, microsecond=0)
    slot = now - timedelta(minutes=10)
    schedule = Scheduled(ns, SPEC, schedule=f"{slot.minute} * * * *", suspend=True)
    schedule.when(lambda status: "nextScheduleTime" not in status)
    long_ago = {"lastScheduleTime": (now - timedelta(days=3)).isoformat()}
    ns.api.patch(SCHEDULE_KIND, ns.name, "nightly/status", {"status": long_ago})
    ns.patch(SCHEDULE_KIND, "nightly", spec={"suspend": False})
    status = schedule.when(lambda status: "active" in status)
    assert [run["metadata"]["name"] for run in ns.find(KIND)] == [f"nightly-{slot:%Y%m%d-%H%M}"]
    assert datetime.fromisoformat(status["nextScheduleTime"]) == slot + timedelta(hours=1)
    until(lambda: "SlotMissed" in ns.events("nightly"))
    annotate(ns.api, ns.name, "nightly", "latbench.dev/run-now", "1")
    schedule.when(lambda status: conditions(status)["Ready"]["reason"] == "Waiting")
    assert len(ns.find(KIND)) == 1


def test_a_one_off_is_gated_by_a_schedule_or_a_benchmark_and_joins_no_history(ns):
    first = night(Scheduled(ns, SPEC), 180)["lastRun"]["name"]
    for name, baseline, ttft, regressed in (
        ("slow", {"schedule": "nightly"}, 240, True),
        ("same", {"benchmark": first}, 181, False),
    ):
        ns.benchmark(name, **SPEC, baseline=baseline)
        passed = conditions(measure(ns, name, ttft))["Passed"]
        assert (passed["reason"] == "Regressed", passed["status"]) == (regressed, str(not regressed))
    assert len(load_history(ns.api, ns.name, "nightly").runs) == 1
    for kind in ("schedule", "benchmark"):
        ns.benchmark(kind, **SPEC, baseline={kind: "typo"})
        assert f"baseline.{kind}" in ns.finished(kind)["message"]
        assert not ns.children(kind, "coordinator")


def test_a_schedule_that_cannot_run_says_why_and_leaves_a_damaged_history_alone(ns):
    schedule = Scheduled(ns, SPEC, timeZone="Europe/Berlim")
    status = schedule.when(lambda status: conditions(status)["Stalled"]["status"] == "True")
    assert "not a known time zone" in status["message"]
    damaged = ns.create("ConfigMap", "latbench-history-nightly", data={"a": "b"})
    ns.patch(SCHEDULE_KIND, "nightly", spec={"timeZone": "UTC"})
    schedule.when(lambda status: "damaged" in status["message"])
    assert ns.get("ConfigMap", "latbench-history-nightly") == damaged
    ns.api.delete(damaged)
    annotate(ns.api, ns.name, "nightly", ACCEPT, "typo")
    schedule.when(lambda status: "typo, which is no valid run" in conditions(status)["Ready"]["message"])


@pytest.mark.parametrize(
    ("template", "fields", "said"),
    [
        (SPEC, {"schedule": "0 0 2 * * *"}, "five cron fields"),
        (SPEC | {"ttlSecondsAfterFinished": 0}, {}, "remove baseline"),
        (SPEC | {"targets": [{"name": "a"}]}, {}, "set exactly one of"),
        (SPEC, {"name": "n" * 50}, "at most 49 characters"),
    ],
)
def test_the_api_server_rejects_a_bad_schedule(bare, template, fields, said):
    with pytest.raises(ApiError, match=said):
        Scheduled(bare, template, **fields)


def test_the_documented_manifests_and_the_charts_schedule_are_accepted(plane, bare):
    pages = [(ROOT / "docs/guides" / page).read_text() for page in ("nightly.md", "ci.md")]
    texts = [page.partition("```yaml")[2].partition("```")[0] for page in pages]
    values = yaml.safe_load((ROOT / "charts/latbench-compare/examples/simulated.yaml").read_text())
    rendered = render("latbench-compare", values | {"schedule": {"cron": "0 2 * * *"}})
    texts += [json.dumps(body) for body in rendered if body["kind"] == SCHEDULE_KIND]
    texts.append((ROOT / "examples/nightly.yaml").read_text())
    assert plane.kubectl("create", "--dry-run=server", "-f", "-", text="\n---\n".join(texts)).count("created") == 4
