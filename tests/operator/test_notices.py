"""Notices, from the chart's values to a webhook on loopback, with a real API server."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from latbench.kube.api import Api, ApiError
from latbench.kube.history import RUN_NOW, annotate, load_history
from latbench.spec.benchmark import KIND
from latbench_operator.metrics import Metrics
from latbench_operator.notices import outbox as outbox_module
from latbench_operator.notices.findings import notify_of_stall
from latbench_operator.notices.notice import Notice
from latbench_operator.notices.outbox import Outbox
from latbench_operator.schedule.reconcile import ScheduleReconciler
from latbench_operator.settings import NoticeSettings
from support.cluster import Namespace, until
from support.control_plane import render
from support.nightly import SPEC, latency
from support.scheduled import Scheduled
from support.stage_hand import Coordinator, new_pods, stage, stop
from support.webhook import SECRET, Webhook, accept, channel

ARCHIVED = SPEC | {"archive": {"url": "s3://benchmarks/latbench"}}


@pytest.fixture
def webhook(tmp_path):
    with Webhook(tmp_path, "team", "errors") as server:
        yield server


def settings_of(values, webhook):
    """The chart's own settings, with the Secrets mounted in a folder of the test."""
    [deployment] = [body for body in render("latbench-operator", values) if body["kind"] == "Deployment"]
    settings = json.loads(deployment["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"])
    settings["notices"]["folder"] = str(webhook.folder)
    return settings


def measure(ns, name, *ttfts):
    """Plays the run and any confirmation run, and waits for its result."""
    for ttft in ttfts:
        Coordinator(ns, name).finish(stage(ttftMs=latency(ttft)))
    ns.when(name, lambda status: "resultConfigMaps" in status)


def test_a_team_is_told_of_each_finding_in_order_across_a_restart_an_outage_and_deleted_runs(plane, bare, webhook):
    other, schedule = Namespace(plane.api), Scheduled(bare, ARCHIVED)
    channels = [channel("team", namespaces=[bare.name])]
    channels += [channel("errors", namespaces=[bare.name, other.name], events=["Error"])]
    values = {"notices": {"channels": channels, "reportUrls": {"s3://benchmarks": "https://reports.example.com"}}}
    settings = settings_of(values, webhook)

    def start(token):
        annotate(bare.api, bare.name, "nightly", RUN_NOW, token)
        return schedule.when(lambda status: status.get("lastRunNow") == token)["active"]

    def night(*ttfts):
        def act(name):
            measure(bare, name, *ttfts)
            stop(bare, new_pods(bare, name, "archiver")[0], exitCode=0)

        return schedule.after(act)["lastRun"]["name"]

    with plane.operator(values, settings=settings):
        other.benchmark("typo", **SPEC, baseline={"schedule": "nothing"})
        [error] = webhook.wait_for("errors", 1)
        until(lambda: "NoticeSent" in other.events("typo"))
        night(180)
        night(400, 180)  # Its confirmation run dismisses it, so nobody is told.
        webhook.answer = lambda _: (503, {}, f"no route to {webhook.url}")
        slow = night(400, 400)
        location = bare.status(slow)["archive"]["location"]
        plane.api.delete(bare.get(KIND, slow))
        until(lambda: "NoticeFailed" in bare.events("nightly"))
        measure(bare, mended := start("mended"), 180)
    plane.api.delete(bare.get(KIND, mended))  # While it is being archived, and the operator is away.
    webhook.answer = accept
    with plane.operator(values, settings=settings):
        regression, recovery = webhook.wait_for("team", 2)
        schedule.when(lambda status: status["historyRuns"] == 4)
        plane.api.delete(bare.get(KIND, unfinished := start("unfinished")))
        schedule.when(lambda status: status["historyRuns"] == 5)

    assert error.startswith(f"{other.name}/typo ended with an error: InvalidSpec\nbaseline.schedule: nothing has no")
    assert regression.startswith(f"{bare.name}/nightly regressed\n") and "no change of the recorded" in regression
    assert f"latbench.dev/accept={slow}" in regression
    link = location.replace("s3://benchmarks", "https://reports.example.com")
    assert regression.endswith(f"<{link}/report.html|Open the report>")
    assert recovery.startswith(f"{bare.name}/nightly has recovered\n") and f"Before, in {slow}" in recovery
    assert "Open the report" not in recovery
    assert len(webhook.taken("errors")) == 1
    records = load_history(bare.api, bare.name, "nightly").runs[2:]
    assert [(run.name, run.phase, bool(run.stages)) for run in records] == [
        (slow, "Failed", True),
        (mended, "Passed", True),
        (unfinished, "Cancelled", False),
    ]
    assert not bare.find("ConfigMap", "latbench.dev/record-for")
    kinds = (KIND, "LatencyBenchmarkSchedule", "ConfigMap", "Event", "Deployment")
    objects = [plane.api.find(kind, namespace) for kind in kinds for namespace in (bare.name, other.name, "latbench")]
    assert SECRET not in json.dumps(objects) + (plane.folder / "operator.log").read_text()


class Sender:
    """An outbox that is stepped by hand, in a namespace of its own."""

    def __init__(self, ns, webhook, api=None):
        self.ns, self.metrics = ns, Metrics()
        fields = {"channels": [channel("team")], "namespace": ns.name, "outbox": "ours", "folder": str(webhook.folder)}
        self.outbox = Outbox(api or ns.api, NoticeSettings.model_validate(fields), self.metrics)
        self.subject = ns.get("ServiceAccount", "default")

    def add(self, *titles, benchmark=None):
        for title in titles:
            self.outbox.add(Notice(kind="Error", title=title), title, self.subject, benchmark)

    def step(self):
        return self.outbox.deliver(self.ns.name, "team")

    @property
    def gauges(self):
        return [gauge.value for gauge in self.metrics.channels[self.ns.name, "team"]]


@pytest.fixture
def clock(monkeypatch):
    class Clock(datetime):
        current = datetime.now(UTC)

        @classmethod
        def now(cls, _):
            cls.skip(1e-6)
            return cls.current

        @classmethod
        def skip(cls, seconds):
            cls.current += timedelta(seconds=seconds)

    monkeypatch.setattr(outbox_module, "datetime", Clock)
    return Clock


def test_a_failed_notice_waits_ever_longer_or_as_told_and_the_later_ones_wait_behind_it(bare, webhook, clock):
    Sender(bare, webhook).add("first", "second")
    webhook.answer = lambda _: (500, {}, "")
    for attempt, pause_s in enumerate((2, 4, 8, 900), 1):
        if pause_s == 900:
            webhook.answer = lambda _: (429, {"Retry-After": "900"}, "rate_limited")
        Sender(bare, webhook).step()
        clock.skip(pause_s - 0.5)
        restarted = Sender(bare, webhook)
        assert restarted.step() == pytest.approx(0.5, abs=0.01)
        assert (len(webhook.posts), restarted.gauges) == (attempt, [2, 1])
        clock.skip(0.5)
    webhook.answer = accept
    for _ in range(3):
        restarted.step()
    assert (webhook.taken("team"), len(webhook.posts), restarted.gauges) == (["first", "second"], 6, [0, 0])
    assert len({post.key for post in webhook.posts}) == 2
    assert any("HTTP 429 (rate_limited)" in event["message"] for event in bare.find("Event"))


def test_a_message_that_is_refused_holds_up_no_other_and_one_that_was_sent_is_not_sent_again(bare, webhook, clock):
    sender = Sender(bare, webhook)
    webhook.answer = lambda message: (400, {}, "invalid_blocks") if message["text"] == "bad" else accept(message)
    for _ in range(3):
        sender.add("bad", "good")
        sender.step()
    assert (webhook.taken("team"), len(webhook.posts), sender.gauges) == (["good"], 2, [1, 1])
    clock.skip(2 * 86400)
    sender.step()
    sender.step()
    assert [entry.delivery.attempts for entry in sender.outbox.entries("team")] == [2]


def test_of_two_operators_only_one_posts(bare, webhook, clock, monkeypatch):
    one, other = Sender(bare, webhook), Sender(bare, webhook)
    one.add("once")
    stale = other.outbox.entries("team")
    monkeypatch.setattr(other.outbox, "entries", lambda _: stale)
    one.step()
    with pytest.raises(ApiError, match="has been modified"):
        other.step()
    assert len(webhook.posts) == 1


def test_a_notice_waits_for_its_run_to_finish_or_go(bare, webhook, clock):
    sender = Sender(bare, webhook)
    sender.add("early", benchmark=(run := bare.benchmark("archiving", **SPEC)))
    sender.add("other")
    sender.step()
    sender.step()
    assert webhook.taken("team") == ["other"]
    bare.api.delete(run)
    sender.step()
    assert webhook.taken("team") == ["other", "early"]


class FullQuota(Api):
    is_full = True

    def create(self, body):
        if self.is_full and body["kind"] == "ConfigMap":
            raise ApiError(403, "exceeded quota")
        return super().create(body)


def test_notices_that_cannot_be_stored_are_still_posted_once_and_in_order(bare, webhook, clock):
    api = FullQuota(bare.api.configuration)
    api.is_full, sender = False, Sender(bare, webhook, api)
    sender.add("stored")
    api.is_full = True
    for _ in range(2):
        sender.add("stored", "refused")
        sender.step()
        sender.step()
    assert webhook.taken("team") == ["stored", "refused"]
    assert (sender.gauges, bare.events("default")) == ([0, 0], {"NoticeFailed", "NoticeSent"})
    clock.skip(25 * 3600)
    sender.step()
    assert sender.outbox.entries("team") == []


def test_a_notice_that_can_be_neither_stored_nor_posted_is_stored_later_and_outlasts_a_restart(bare, webhook, clock):
    sender = Sender(bare, webhook, api := FullQuota(bare.api.configuration))
    sender.add("posted")
    sender.step()
    webhook.answer = lambda _: (503, {}, "")
    sender.add("kept")
    sender.step()
    assert sender.gauges == [1, 1]
    api.is_full = False
    sender.step()
    webhook.answer, restarted = accept, Sender(bare, webhook)
    clock.skip(60)
    restarted.step()
    restarted.step()
    assert webhook.taken("team") == ["posted", "kept"]


def test_a_stalled_schedule_is_posted_once_a_day_unless_it_is_silenced(bare, webhook, clock):
    sender = Sender(bare, webhook)
    for name in ("loud", "quiet"):
        Scheduled(bare, SPEC, name, timeZone="Nowhere")
        ScheduleReconciler(bare.api, Metrics()).reconcile(bare.name, name)
    annotate(bare.api, bare.name, "quiet", "latbench.dev/notices", "off")
    for hours, posts in ((0, 1), (23, 1), (2, 1), (1, 2)):
        clock.skip(hours * 3600)
        for name in ("loud", "quiet"):
            notify_of_stall(bare.api, sender.outbox, bare.name, name)
        sender.step()
        assert len(webhook.posts) == posts
    assert all(f"{bare.name}/loud cannot start runs" in post.message["text"] for post in webhook.posts)
    assert "Nowhere is not a known time zone" in webhook.posts[0].message["text"]


def test_the_chart_mounts_each_url_and_lets_an_operator_for_one_namespace_store_and_post(plane, bare, webhook):
    notices = {"channels": [channel("team"), channel("errors")], "caConfigMap": {"name": "ca", "key": "pem"}}
    policies = {"defaultDenyNamespaces": ["latbench"], "apiServerCidrs": ["192.0.2.1/32"]}
    values = {"notices": notices, "watchNamespace": bare.name, "networkPolicy": policies}
    bodies = {(body["kind"], body["metadata"]["name"]): body for body in render("latbench-operator", values, "one")}
    pod = bodies["Deployment", "one-operator"]["spec"]["template"]["spec"]
    assert bare.create("Pod", "operator", spec=pod | {"serviceAccountName": "default"})
    assert {"name": "notices", "mountPath": NoticeSettings().folder, "readOnly": True} in pod["containers"][0][
        "volumeMounts"
    ]
    mounted = [source for each in pod["volumes"][-1]["projected"]["sources"] for source in each.values()]
    assert [(source["items"][0]["path"], source["optional"]) for source in mounted] == [
        (path, True) for path in ("channels/team", "channels/errors", "ca.crt")
    ]
    egress = {name: body["spec"]["egress"] for (kind, name), body in bodies.items() if kind == "NetworkPolicy"}
    assert [name for name in egress if {"ports": [{"port": 443}]} in egress[name]] == ["one-operator-latbench-operator"]
    role = bodies["Role", "one-operator-latbench-notices"]
    assert (role["metadata"]["namespace"], role["rules"][0]["verbs"]) == (
        "latbench",
        ["list", "create", "patch", "delete"],
    )
    with pytest.raises(RuntimeError, match="two channels named team"):
        render("latbench-operator", {"notices": {"channels": [channel("team")] * 2}})


def test_the_test_command_posts_to_each_channel_and_says_which_did_not_work(plane, webhook):
    settings = settings_of({"notices": {"channels": [channel("team"), channel("unset")]}}, webhook)
    command, env = [sys.executable, "-m", "latbench_operator.notices"], {"LATBENCH_SETTINGS": json.dumps(settings)}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()) == (
        1,
        ["team: posted", "unset: the key unset of Secret slack is missing; create it in namespace latbench"],
    )
    assert "Channel team works" in webhook.taken("team")[0]
