"""The previous release is upgraded to this checkout, on a cluster with runs in flight. `make upgrade` runs this."""

import json
import os
import time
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
from support.scheduled import Scheduled
from support.stored import lost, printed_by

PREVIOUS = Path(os.environ["PREVIOUS_RELEASE"])
PREVIOUS_VERSION = os.environ["E2E_IMAGE"].partition(":")[2]
# The nodes share the host's cores, and the previous release has no setting for the timing error that it allows.
SLOW = "--slowdown=3"
WORKLOAD = SHORT | {"outputTokens": 2}
POOL = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
COPY = {"name": "copy", "vllm": {"fromDeployment": "llm", "nodeSelector": POOL}}


def spec(*targets, warmup="0s", **stage):
    load = {"warmup": warmup, "stages": [{"name": "steady", **stage}]}
    objectives = [{"metric": "ttft", "percentile": 50, "max": "10s"}]
    return {"targets": list(targets), "workload": WORKLOAD, "load": load, "objectives": objectives}


def latbench(ns, *lines, previous=False):
    env = os.environ | ({"PYTHONPATH": f"{PREVIOUS}/loadgen:{PREVIOUS}/operator"} if previous else {})
    return printed_by(lines, ns.name, env, PREVIOUS_VERSION if previous else __version__)


def announce(step):
    print(time.strftime("%H:%M:%S"), step, flush=True)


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
    announce("Upgrading")
    done = follow(block("docs/start/install.md", "sh", "helm upgrade latbench"), ROOT)
    assert done.returncode == 0, done.stdout
    announce("Upgraded")


@pytest.fixture(scope="module")
def upgraded():
    announce(f"Installing {PREVIOUS_VERSION}")
    install_previous()
    ns = Playground(Api.connect(os.environ["KUBECONFIG"]), security="baseline")
    try:
        yield use_and_upgrade(ns)
    finally:
        print(ns.kubectl("get", "lbs,lb,pods", "-o", "wide"))
        print(shell("kubectl", "logs", "-n", "latbench", "deployment/latbench-operator", "--tail=40"))


def use_and_upgrade(ns):
    announce("Storing a comparison and two histories")
    for name in ("llm", "shared"):
        ns.serve(name, SLOW)
    alike = Scheduled(ns, spec(COPY, concurrency=1, requests=6), "alike")
    # Its replies are long beside its warm-up, so 0.1.0 did not measure a full server.
    unlike = Scheduled(ns, spec(service("llm"), warmup="1s", concurrency=2, requests=8), "unlike")
    side_by_side(lambda: two_nights(alike), lambda: two_nights(unlike), lambda: compare_pools(ns))

    objects = stored_objects(ns)
    names = [body["metadata"]["name"] for body in objects if body["kind"] == KIND]
    reports = [f"report lb/{name} --format=json" for name in names]
    exports = [f"history export {name}" for name in ("alike", "unlike")]
    before = latbench(ns, *reports, *exports, previous=True)

    announce("Starting the runs that the upgrade will meet")
    # The second target waits for the first, so the new operator starts it.
    ns.benchmark("across", **spec(service("shared", "a"), service("shared", "b"), concurrency=1, duration="30s"))
    long = Scheduled(ns, spec(COPY, concurrency=1, duration="30s"), "long")
    night_in_flight = long.after(lambda _: upgrade(ns))
    # Before the next runs, for which a schedule may delete its oldest.
    objects_after = [ns.get(body["kind"], body["metadata"]["name"]) for body in objects]
    pages = [f"report lb/{name} --output=-" for name in names]
    after = latbench(ns, *reports, *pages)

    def accept_and_go_on():
        first = unlike.after_valid_run()
        result = ns.result(first["lastRun"]["name"])
        latbench(ns, "history accept unlike")
        return first, result, unlike.after_valid_run()

    announce("Running each schedule again")
    nights = side_by_side(alike.after_valid_run, long.after_valid_run, accept_and_go_on)
    after |= latbench(ns, *exports)
    return SimpleNamespace(
        ns=ns,
        objects=list(zip(objects, objects_after, strict=True)),
        results=[(json.loads(before[line]), json.loads(after[line])) for line in reports],
        histories=[(json.loads(before[line])["runs"], json.loads(after[line])["runs"]) for line in exports],
        pages=[after[line] for line in pages],
        night_in_flight=night_in_flight,
        next_night=dict(zip(("alike", "long", "unlike"), nights, strict=True)),
    )


pytestmark = pytest.mark.timeout(600)


def test_the_new_operator_runs_and_the_command_finds_it_and_the_old_helm_release(upgraded):
    [pod] = upgraded.ns.api.find("Pod", "latbench", "app.kubernetes.io/name=latbench-operator")
    assert pod["spec"]["containers"][0]["image"] == f"latbench:{__version__}"
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    assert "Traceback" not in shell("kubectl", "logs", "-n", "latbench", pod["metadata"]["name"])
    doctor, comparison = latbench(upgraded.ns, "doctor", "show gpus").values()
    assert f"{KIND} {__version__}" in doctor and "a100" in comparison


def test_benchmarks_results_and_histories_open_whole(upgraded):
    assert len(upgraded.results) >= 5
    assert [place for old, new in upgraded.objects + upgraded.results for place in lost(old, new)] == []
    assert all("<html" in page for page in upgraded.pages)
    for old, new in upgraded.histories:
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
    assert METHOD_CHANGED in first["message"] and "To accept it: kubectl annotate lbs unlike" in first["message"]
    assert second["lastRun"]["phase"] == "Passed" and second["message"].startswith("No regression")


def test_no_pod_of_any_run_is_left(upgraded):
    ns = upgraded.ns
    until(lambda: not ns.find("Pod", "latbench.dev/benchmark"), explain=lambda: ns.kubectl("get", "pods"))
