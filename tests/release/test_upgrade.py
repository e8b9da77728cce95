"""The previous release is upgraded to this checkout, on a cluster with runs in flight. `make upgrade` runs this."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from latbench import __version__
from latbench.kube.api import Api
from latbench.kube.history import load_history
from latbench.regression.changes import method_of
from latbench.regression.unjudged import METHOD_CHANGED
from latbench.spec.benchmark import KIND
from support.cluster import conditions, until
from support.deployed import SHORT, Playground, sent, service, shell, side_by_side, with_image
from support.docs import ROOT, block, follow
from support.runs import LATBENCH
from support.scheduled import Scheduled
from support.stored import lost

PREVIOUS = Path(os.environ["PREVIOUS_RELEASE"])
PREVIOUS_VERSION = os.environ["E2E_IMAGE"].partition(":")[2]
# The nodes share the host's cores, and the previous release has no setting for the timing error that it allows.
SLOW = "--slowdown=3"
WORKLOAD = SHORT | {"outputTokens": 2}
COPY = {"name": "copy", "vllm": {"fromDeployment": "llm"}}


def spec(*targets, warmup="0s", **stage):
    load = {"warmup": warmup, "stages": [{"name": "steady", **stage}]}
    objectives = [{"metric": "ttft", "percentile": 50, "max": "10s"}]
    return {"targets": list(targets), "workload": WORKLOAD, "load": load, "objectives": objectives}


def latbench(ns, *words, previous=False):
    env = os.environ | ({"PYTHONPATH": f"{PREVIOUS}/loadgen:{PREVIOUS}/operator"} if previous else {})
    done = subprocess.run([*LATBENCH, *words, "-n", ns.name], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_previous():
    chart, values = PREVIOUS / "charts/latbench-operator", PREVIOUS / "tests/cluster/values.yaml"
    shell("kubectl", "apply", "-f", PREVIOUS / "tests/cluster/prometheus.yaml")
    shell("helm", "install", "latbench", chart, "--namespace=latbench", f"--values={values}", "--wait")


def compare_pools(ns):
    chart = PREVIOUS / "charts/latbench-compare"
    text = with_image((chart / "examples/simulated.yaml").read_text()).replace("step-ms=100", "step-ms=600")
    values = yaml.safe_load(text) | spec(concurrency=1, requests=5)
    notes = shell("helm", "install", "gpus", chart, "-n", ns.name, "-f", "-", text=json.dumps(values))
    status = ns.measured(notes.split("kubectl wait lb/")[1].split()[0])
    assert status["comparison"]["winner"], status["message"]


def two_nights(schedule):
    for _ in range(2):
        status = schedule.after_valid_run()
        assert status["lastRun"]["phase"] == "Passed", status["message"]


def stored_objects(ns):
    """Those of finished runs."""
    objects = ns.find(KIND) + ns.find("ConfigMap", "latbench.dev/component=result")
    for body in objects:
        del body["metadata"]["managedFields"], body["metadata"]["resourceVersion"]
    return objects


def upgrade(ns):
    """By the manual's commands. The runs in flight are still measuring when those begin."""
    for name in ("across", Scheduled(ns, None, "long").when(lambda status: "active" in status)["active"]):
        ns.when(name, lambda status: any(t.get("progress", {}).get("step") == "Measuring" for t in status["targets"]))
    done = follow(block("docs/start/install.md", "sh", "helm upgrade latbench"), ROOT)
    assert done.returncode == 0, done.stdout


@pytest.fixture(scope="module")
def upgraded():
    install_previous()
    ns = Playground(Api.connect(os.environ["KUBECONFIG"]), security="baseline")
    try:
        yield use_and_upgrade(ns)
    finally:
        print(ns.kubectl("get", "lbs,lb,pods", "-o", "wide"))
        print(shell("kubectl", "logs", "-n", "latbench", "deployment/latbench-operator", "--tail=40"))


def use_and_upgrade(ns):
    for name in ("llm", "shared"):
        ns.serve(name, SLOW)
    alike = Scheduled(ns, spec(COPY, concurrency=1, requests=6), "alike")
    # Its replies are long beside its warm-up, so 0.1.0 did not measure a full server.
    unlike = Scheduled(ns, spec(service("llm"), warmup="1s", concurrency=2, requests=8), "unlike")
    side_by_side(lambda: two_nights(alike), lambda: two_nights(unlike), lambda: compare_pools(ns))

    objects = stored_objects(ns)
    names = [body["metadata"]["name"] for body in objects if body["kind"] == KIND]
    results = {name: latbench(ns, "report", f"lb/{name}", "--format=json", previous=True) for name in names}
    histories = {name: latbench(ns, "history", "export", name, previous=True) for name in ("alike", "unlike")}

    # The second target waits for the first, so the new operator starts it.
    ns.benchmark("across", **spec(service("shared", "a"), service("shared", "b"), concurrency=1, duration="30s"))
    long = Scheduled(ns, spec(COPY, concurrency=1, duration="30s"), "long")
    night_in_flight = long.after(lambda _: upgrade(ns))
    after = {body["metadata"]["uid"]: ns.get(body["kind"], body["metadata"]["name"]) for body in objects}
    reread = {name: latbench(ns, "report", f"lb/{name}", "--format=json") for name in names}
    pages = [latbench(ns, "report", f"lb/{name}", "--output=-") for name in names]

    def accept_and_go_on():
        first = unlike.after_valid_run()
        result = ns.result(first["lastRun"]["name"])
        latbench(ns, "history", "accept", "unlike")
        return first, result, unlike.after_valid_run()

    nights = side_by_side(alike.after_valid_run, long.after_valid_run, accept_and_go_on)
    return SimpleNamespace(
        ns=ns,
        objects=[(body, after[body["metadata"]["uid"]]) for body in objects],
        results=[(results[name], reread[name]) for name in names],
        pages=pages,
        histories=histories,
        night_in_flight=night_in_flight,
        next_night=dict(zip(("alike", "long", "unlike"), nights, strict=True)),
    )


pytestmark = pytest.mark.timeout(600)


def test_the_new_operator_runs_and_the_doctor_finds_no_fault(upgraded):
    [pod] = upgraded.ns.api.find("Pod", "latbench", "app.kubernetes.io/name=latbench-operator")
    assert pod["spec"]["containers"][0]["image"] == f"latbench:{__version__}"
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    assert "Traceback" not in shell("kubectl", "logs", "-n", "latbench", pod["metadata"]["name"])
    assert f"{KIND} {__version__}" in latbench(upgraded.ns, "doctor")


def test_benchmarks_results_and_histories_open_whole(upgraded):
    assert len(upgraded.results) >= 5
    assert [place for old, new in upgraded.objects for place in lost(old, new)] == []
    assert [place for pair in upgraded.results for place in lost(*map(json.loads, pair))] == []
    assert all("<html" in page for page in upgraded.pages)
    assert "a100" in latbench(upgraded.ns, "show", "gpus")
    for name, text in upgraded.histories.items():
        old, new = (json.loads(each)["runs"] for each in (text, latbench(upgraded.ns, "history", "export", name)))
        assert len(new) > len(old) and lost(old, new[: len(old)]) == []


def test_a_benchmark_in_flight_ends_rightly_and_sends_nothing_twice(upgraded):
    ns = upgraded.ns
    status = ns.finished("across")
    assert status["phase"] == "Passed", status["message"]
    result = ns.result("across")
    assert {target.setup.latbench_version for target in result.targets} == {PREVIOUS_VERSION, __version__}
    assert ns.counted("shared") == [sum(counts) for counts in zip(*map(sent, result.stored()["targets"]), strict=True)]


def test_a_night_in_flight_is_recorded_with_the_method_that_measured_it(upgraded):
    assert upgraded.night_in_flight["lastRun"]["phase"] == "Passed", upgraded.night_in_flight["message"]
    first, *_, last = load_history(upgraded.ns.api, upgraded.ns.name, "long").runs
    assert (method_of(first, "copy"), method_of(last, "copy")) == ("1", "2")


@pytest.mark.parametrize("name", ["alike", "long"])
def test_the_next_night_is_judged_by_the_old_baseline_and_passes(upgraded, name):
    status = upgraded.next_night[name]
    assert (status["lastRun"]["phase"], conditions(status)["Regressed"]["status"]) == ("Passed", "False")
    assert status["message"].startswith("No regression")
    regression = upgraded.ns.result(status["lastRun"]["name"]).regression
    assert not regression.unjudged and "ttft.p50" in {finding.figure for finding in regression.findings}


def test_a_night_that_was_measured_differently_says_so_and_passes_once_accepted(upgraded):
    first, result, second = upgraded.next_night["unlike"]
    assert (first["lastRun"]["phase"], first["lastRun"]["reason"]) == ("Error", "ComparisonIncomplete")
    assert conditions(first)["Regressed"]["status"] != "True"
    assert {each.cause for each in result.regression.unjudged} == {METHOD_CHANGED}
    assert "latbench history accept unlike" in first["message"]
    assert second["lastRun"]["phase"] == "Passed" and second["message"].startswith("No regression")


def test_no_pod_of_any_run_is_left(upgraded):
    ns = upgraded.ns
    until(lambda: not ns.find("Pod", "latbench.dev/benchmark"), explain=lambda: ns.kubectl("get", "pods"))
