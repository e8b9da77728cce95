"""The commands that use a cluster, as a user runs them."""

import json
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from latbench.kube.api import API_VERSION
from latbench.kube.doctor import OPERATOR_RIGHTS, examine
from latbench.spec.benchmark import KIND
from support.control_plane import free_port, render, run
from support.runs import LATBENCH, wait_for_line
from support.scheduled import Scheduled
from support.stage_hand import Coordinator, stage

HOSTED = [{"name": "hosted", "url": "https://llm.example.com/v1"}]
HALF_FAILED = {"planned": 100, "sent": 100, "succeeded": 50, "failed": 50}


@pytest.fixture
def start(plane, bare, tmp_path):
    started = []

    def start(*words):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([*LATBENCH, "-n", bare.name, *words], env=plane.env, cwd=tmp_path, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def end(process):
    output = process.stdout.read()
    assert "Traceback" not in output and "\x1b" not in output, output
    return process.wait(), output


def manifest(folder, *others, **spec):
    benchmark = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "voice"}}
    (path := folder / "voice.yaml").write_text(
        yaml.safe_dump_all([benchmark | {"spec": {"targets": HOSTED} | spec}, *others])
    )
    return path


def config_map(name):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"a": "b"}}


def test_apply_runs_a_benchmark_once_and_again_or_anew_only_when_asked(ns, start, tmp_path):
    file = manifest(tmp_path, config_map("prompts"))
    applying = start("apply", file, "--output", "out")
    Coordinator(ns, "voice").finish()
    code, output = end(applying)
    assert (code, "48/70/120" in output) == (0, True), output
    assert ns.get("ConfigMap", "prompts")["data"] == {"a": "b"}
    assert json.loads((tmp_path / "out/result.json").read_text()) == ns.result("voice").stored()

    applying = start("apply", file, "--again")
    Coordinator(ns, "voice").finish(stage(requests=HALF_FAILED))
    assert end(applying)[0] == 1
    code, output = end(start("apply", manifest(tmp_path, maxErrorRate=0.01)))
    assert (code, "has already finished; --again" in output, ns.status("voice")["run"]) == (1, True, 2), output

    file = manifest(tmp_path, config_map("late"), load={"workers": 5})
    code, output = end(start("apply", file))
    assert (code, "other load" in output, ns.get("ConfigMap", "late")) == (2, True, None), output
    code, output = end(start("apply", file, "--replace"))
    assert (code, "over the administrator's limit" in output) == (2, True), output


def test_apply_replaces_a_benchmark_whose_spec_only_the_api_server_took(ns, start, tmp_path):
    ns.benchmark("voice", targets=HOSTED, workload={"promptTokens": {"distribution": "Misspelt"}})
    applying = start("apply", manifest(tmp_path), "--replace")
    wait_for_line(applying, "voice replaced")
    assert "workload" not in ns.get(KIND, "voice")["spec"]


def test_ctrl_c_leaves_the_run_going_and_prints_a_command_that_cancels_it(plane, ns, start, tmp_path):
    applying = start("apply", manifest(tmp_path))
    wait_for_line(applying, "hosted: ")
    applying.send_signal(signal.SIGINT)
    code, output = end(applying)
    assert (code, "finishedAt" in ns.status("voice")) == (130, False)
    assert end(start("report", "voice"))[0] == 3
    waiting = start("show", "lb/voice", "--wait")
    plane.kubectl(*shlex.split(output.splitlines()[-1])[1:])
    code, output = end(waiting)
    assert (code, "Cancelled" in output) == (3, True), output


def test_a_schedule_is_reported_with_its_history(ns, start, tmp_path):
    schedule = Scheduled(ns, {"targets": HOSTED})
    for _ in range(2):
        last = schedule.after(lambda run: Coordinator(ns, run).finish())["lastRun"]["name"]
    assert end(start("report", schedule.name, "-o", "schedule.html"))[0] == 0
    assert end(start("report", f"lb/{last}", "-o", "run.html"))[0] == 0
    with_history, without = ((tmp_path / name).read_text() for name in ("schedule.html", "run.html"))
    assert ("2 runs since" in with_history, "runs since" in without) == (True, False)


def test_an_api_server_that_is_absent_or_refuses_gives_one_line(plane, bare, start, tmp_path):
    config = json.loads(Path(plane.kubeconfig).read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_port()}"
    (tmp_path / "absent").write_text(json.dumps(config))
    (tmp_path / "broken").write_text("token: [sk-canary")
    cases = {
        ("--kubeconfig", "absent"): (3, "Connection refused"),
        ("--kubeconfig", "broken"): (2, "cannot use the kubeconfig"),
        ("--kubeconfig", plane.account(bare.name, "default")): (3, "is forbidden"),
        ("--context", "other"): (2, "other"),
        (): (2, f"namespace {bare.name} has no voice"),
    }
    for options, (wanted, words) in cases.items():
        code, output = end(start("show", "voice", *options))
        assert (code, words in output, output.count("\n"), "canary" in output) == (wanted, True, 1, False), output


def test_of_several_kubeconfigs_the_first_current_context_counts_as_for_kubectl(plane, bare, tmp_path):
    config = json.loads(Path(plane.kubeconfig).read_text())
    for name in ("first", "last"):
        contexts = [{"name": name, "context": config["contexts"][0]["context"] | {"namespace": name}}]
        (tmp_path / name).write_text(json.dumps(config | {"contexts": contexts, "current-context": name}))
    env = plane.env | {"KUBECONFIG": ":".join(str(tmp_path / name) for name in ("absent", "first", "last"))}
    assert run("kubectl", "config", "current-context", env=env).strip() == "first"
    done = subprocess.run([*LATBENCH, "show", "voice"], env=env, capture_output=True, text=True)
    assert "namespace first has no voice" in done.stderr


def test_doctor_names_what_is_missing_and_checks_every_right_that_the_chart_gives(plane, ns, start):
    found = {(topic, finding.state) for topic, finding in examine(plane.api, ns.name)}
    # With no kubelet, the operator's Deployment has no pod.
    assert found >= {("CRDs", "ok"), ("Operator", "fail"), ("Prometheus", "warn"), ("GPU pools", "warn")}
    assert {state for topic, state in found if topic == "Permissions"} == {"ok"}
    code, output = end(start("doctor", "--kubeconfig", plane.account(ns.name, "default")))
    assert (code, "you cannot get, create, patch latencybenchmarks" in output) == (1, True), output
    required_only = {"networkPolicy": {"fence": False}, "rbac": {"readServerLogs": False}}
    role = next(body for body in render("latbench-operator", required_only) if "rules" in body)
    given = {(resource, *rule["verbs"]) for rule in role["rules"] for resource in rule["resources"]}
    assert given == {(re.sub(r"\.[^/]*", "", name), *verbs.split()) for name, verbs in OPERATOR_RIGHTS.items()}
