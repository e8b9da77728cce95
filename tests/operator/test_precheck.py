"""What can be known beforehand stops a target before its server is created, and `latbench doctor -f` says the same."""

import os
import subprocess

import pytest
import yaml

from latbench.kube.api import API_VERSION
from latbench.spec.benchmark import KIND
from support.cluster import Namespace, until
from support.control_plane import ROOT, program
from support.runs import LATBENCH
from support.stage_hand import new_pods, place, set_state, stop

TOKEN = {"secretKeyRef": {"name": "hf", "key": "token"}}


@pytest.fixture
def ns(plane, ns):
    return Namespace(plane.api, security="baseline")


@pytest.fixture
def add_node(plane):
    added = []

    def add(name, labels, allocatable, **spec):
        body = {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": {"allocatable": allocatable}}
        added.append(plane.api.create({"kind": "Node", **body}))

    yield add
    for node in added:
        plane.api.delete(node)


def managed(name="a", **vllm):
    return {"name": name, "vllm": {"model": "Qwen/Qwen3-4B", **vllm}}


def add_quota(ns, hard):
    quota = ns.create("ResourceQuota", "team", spec={"hard": hard})
    # The controller that would fill this in does not run here.
    ns.api.replace(quota | {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}}, "status")


def error_before_any_server(plane, ns, name):
    error = ns.finished(name)["targets"][0]["error"]
    servers = [
        call
        for call in plane.calls("latbench-operator")
        if call["verb"] == "create" and call["objectRef"].get("namespace") == ns.name
        if "-server-" in call["objectRef"].get("name", "") and "dryRun" not in call["requestURI"]
    ]
    assert not servers
    return error


def doctor(plane, ns, tmp_path, *documents):
    (path := tmp_path / "file.yaml").write_text(yaml.safe_dump_all(documents))
    command = [*LATBENCH, "-n", ns.name, "doctor", "-f", path]
    env = plane.env | {"PATH": os.path.dirname(program("helm")) + os.pathsep + os.environ["PATH"]}
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert "Traceback" not in done.stderr
    return " ".join((done.stdout + done.stderr).split())


def test_a_quota_that_admits_each_pod_but_not_all_of_them_stops_the_target(plane, ns):
    add_quota(ns, {"requests.cpu": "3500m"})
    ns.benchmark("tight", targets=[managed()])
    error = error_before_any_server(plane, ns, "tight")
    assert error["reason"] == "QuotaExceeded"
    assert "together need 3.75 requests.cpu, and ResourceQuota team allows 3.5" in error["message"]


def test_load_pods_that_admission_would_refuse_stop_the_target(plane, ns):
    template = {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"cpu": "1m"}}}]}}
    ns.benchmark("refused", targets=[managed()], podTemplate=template)
    error = error_before_any_server(plane, ns, "refused")
    assert error["reason"] == "Refused" and "worker-0" in error["message"]


def test_the_precheck_pod_finds_a_missing_secret_and_an_image_that_cannot_be_pulled(plane, ns):
    ns.benchmark("secret", targets=[managed(huggingFaceToken=TOKEN)])
    ns.benchmark("image", targets=[managed()])
    [precheck] = new_pods(ns, "secret", "precheck")
    [missing] = precheck["spec"]["containers"][0]["args"]
    stop(ns, precheck, exitCode=3, message=f"{missing}\n")
    [precheck] = new_pods(ns, "image", "precheck")
    place(ns, precheck)
    set_state(ns, precheck, {"waiting": {"reason": "ErrImageNeverPull", "message": "not present"}})
    assert "has no Secret hf with the key token" in error_before_any_server(plane, ns, "secret")["message"]
    assert error_before_any_server(plane, ns, "image")["reason"] == "ImagePullFailed"


def test_a_server_starts_once_its_missing_config_map_exists_and_the_precheck_pod_is_then_removed(ns):
    env = [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "a"}}}]
    ns.benchmark("late", targets=[managed(env=env)])
    assert "ConfigMap settings with the key a" in ns.target_when("late", reason="MissingReference")["message"]
    ns.create("ConfigMap", "settings", data={"a": "1"})
    new_pods(ns, "late", "server")
    until(lambda: not ns.children("late", "precheck"))


def test_the_operator_and_doctor_find_the_same_old_driver(plane, ns, add_node, tmp_path):
    labels = {"nvidia.com/gpu.product": "L4", "nvidia.com/cuda.driver-version.major": "550"}
    add_node("old", labels, {"cpu": "8", "memory": "32Gi", "ephemeral-storage": "99Gi", "nvidia.com/gpu": "1"})
    add_node("small", {}, {"cpu": "400m", "memory": "2Gi"})
    ns.benchmark("old", targets=[managed()])
    error = error_before_any_server(plane, ns, "old")
    assert error["reason"] == "DriverTooOld" and "driver 580 or later, and node old has 550" in error["message"]

    ns.create("LimitRange", "caps", spec={"limits": [{"type": "Container", "default": {"cpu": "4"}}]})
    add_quota(ns, {"limits.cpu": "10"})
    compatible = [{"name": "VLLM_ENABLE_CUDA_COMPATIBILITY", "value": "1"}]
    pools = {"plain": {}, "compatible": {"env": compatible, "huggingFaceToken": TOKEN}}
    output = doctor(plane, ns, tmp_path, {"pools": pools})
    assert output.count("fail Driver") == 1 and "node old has 550" in output
    assert "one needs 0.5 cpu, and node small has 0.4" in output
    assert "together need 12 limits.cpu" in output
    assert "has no Secret hf with the key token" in output


def test_doctor_counts_the_files_other_documents_and_checks_the_baseline(plane, ns, tmp_path):
    def benchmark(name, **spec):
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}

    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "hf"}, "stringData": {"token": "canary"}}
    pod = {"metadata": {"labels": {"app": "llm"}}, "spec": {"containers": [{"name": "vllm", "image": "vllm:1"}]}}
    spec = {"selector": {"matchLabels": {"app": "llm"}}, "template": pod}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "llm"}, "spec": spec}
    clone = {"name": "copy", "vllm": {"fromDeployment": "llm", "huggingFaceToken": TOKEN}}
    gated = benchmark("gated", targets=[managed()], baseline={"benchmark": "absent"})
    output = doctor(plane, ns, tmp_path, secret, deployment, benchmark("fine", targets=[clone]), gated)
    fine, gated = output.partition("fine, target copy")[2].split(" gated ")
    assert "Secret hf with the key token exists" in fine and "fail" not in fine and "canary" not in output
    assert "there is no other benchmark absent" in gated
    assert not ns.find("Pod") and not ns.find(KIND)
