"""`latbench trigger`, signed in as the example's account, with a real API server."""

import signal
import subprocess

import pytest

from latbench.kube.history import RUN_NOW, annotate
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import until
from support.confirming import measure_and_confirm
from support.control_plane import ROOT
from support.nightly import SPEC, latency
from support.runs import LATBENCH
from support.scheduled import Scheduled
from support.stage_hand import Coordinator, stage


@pytest.fixture
def trigger(plane, ns):
    plane.kubectl("apply", "-n", ns.name, "-f", str(ROOT / "examples/ci/rbac.yaml"))
    account = f"--as=system:serviceaccount:{ns.name}:latbench-ci"
    can_i = ["auth", "can-i", "--list", "-n", ns.name, account]
    until(lambda: "latencybenchmarkschedules" in plane.kubectl(*can_i))
    command = [*LATBENCH, "--kubeconfig", plane.account(ns.name, "latbench-ci"), "-n", ns.name, "trigger", "nightly"]
    processes = []

    def start(*words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen([*command, *words], text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def line_with(process, text):
    return next(line for line in iter(process.stdout.readline, "") if text in line)


def end(process):
    output = process.stdout.read()
    return process.wait(), output


def test_it_waits_for_a_run_in_progress_and_exits_with_its_own_runs_verdict(ns, trigger, tmp_path):
    schedule = Scheduled(ns, SPEC, suspend=True)
    annotate(ns.api, ns.name, "nightly", RUN_NOW, "earlier")
    earlier = schedule.when(lambda status: status.get("lastRunNow") == "earlier")["active"]

    waiting = trigger("--output", tmp_path)
    line_with(waiting, f"waits for {earlier}")
    # Its request takes the place of the first one, and stays when the command is stopped.
    stopped = trigger()
    line_with(stopped, f"waits for {earlier}")
    stopped.send_signal(signal.SIGTERM)
    code, output = end(stopped)
    assert code == 130 and "still requested" in output, output

    Coordinator(ns, earlier).finish(stage(ttftMs=latency(180)))
    own = line_with(waiting, "Started ").split()[1].rstrip(".")
    measure_and_confirm(ns, own, stage(ttftMs=latency(400)))
    code, output = end(waiting)
    assert code == 1 and "Regressed" in output, output
    assert "second run" in (tmp_path / "junit.xml").read_text() and (tmp_path / "summary.md").exists()


@pytest.mark.parametrize("restored", ["finished", "active"])
def test_an_old_request_that_comes_back_does_not_give_its_verdict(ns, trigger, restored):
    schedule = Scheduled(ns, SPEC, suspend=True)
    annotate(ns.api, ns.name, "nightly", RUN_NOW, "finished")
    Coordinator(ns, schedule.when(lambda status: status.get("active"))["active"]).finish(stage())
    schedule.when(lambda status: status.get("lastRun") and not status.get("active"))
    annotate(ns.api, ns.name, "nightly", RUN_NOW, "active")
    active = schedule.when(lambda status: status.get("lastRunNow") == "active")["active"]

    waiting = trigger("--timeout", "2m")
    line_with(waiting, f"waits for {active}")
    annotate(ns.api, ns.name, "nightly", RUN_NOW, restored)
    if restored == "finished":
        Coordinator(ns, active).finish(stage())
    code, output = end(waiting)
    assert code == 3 and "withdrawn" in output, output


def test_it_gives_up_at_its_timeout_and_asks_nothing_of_a_stalled_schedule(ns, trigger):
    schedule = Scheduled(ns, SPEC, timeZone="Nowhere")
    schedule.when(lambda status: "Nowhere" in status["message"])
    code, output = end(trigger())
    assert code == 3 and "Nowhere" in output, output
    assert RUN_NOW not in ns.get(SCHEDULE_KIND, "nightly")["metadata"].get("annotations", {})

    ns.patch(SCHEDULE_KIND, "nightly", spec={"timeZone": "UTC"})
    code, output = end(trigger("--timeout", "1s"))
    assert code == 3 and "no verdict after 1s" in output, output
