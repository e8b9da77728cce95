import pytest

from latbench.spec.benchmark import KIND
from support.cluster import Namespace, until
from support.stage_hand import Coordinator, add_server, new_pods, place, remove, set_status, stage, start, stop

NO_GPUS = [{"type": "PodScheduled", "status": "False", "message": "0/3 nodes: 1 Insufficient nvidia.com/gpu."}]


@pytest.fixture
def ns(plane, ns):
    """vLLM's image runs as root."""
    return Namespace(plane.api, security="baseline")


def managed(name, **vllm):
    return {"name": name, "vllm": {"model": "Qwen/Qwen3-4B", **vllm}}


def test_a_managed_server_is_started_as_asked_and_removed_when_its_own_target_ends(ns):
    token = {"secretKeyRef": {"name": "hf", "key": "token"}}
    options = {"gpus": 2, "gpuResource": "amd.com/gpu", "args": ["--quantization=fp8"], "huggingFaceToken": token}
    options["image"] = "rocm:1"
    ns.benchmark("pools", targets=[managed("a", **options, nodeSelector={"pool": "a"}), managed("b")], parallelism=1)
    [pod] = new_pods(ns, "pools", "server")
    [container] = pod["spec"]["containers"]
    command = ["vllm", "serve", "Qwen/Qwen3-4B", "--tensor-parallel-size=2", "--quantization=fp8"]
    assert container["command"] + container["args"] == command
    assert container["resources"]["limits"] == {"amd.com/gpu": "2"}
    assert {"name": "HF_TOKEN", "valueFrom": token} in container["env"]
    assert (pod["spec"]["nodeSelector"], pod["spec"]["restartPolicy"]) == ({"pool": "a"}, "Never")
    assert pod["spec"]["tolerations"][0]["key"] == "amd.com/gpu" and pod["spec"]["activeDeadlineSeconds"]
    start(ns, pod)
    coordinator = Coordinator(ns, "pools")
    assert coordinator.run_config.managed and len(ns.children("pools", "server")) == 1
    coordinator.finish()
    [second] = new_pods(ns, "pools", "server")
    until(lambda: ns.children("pools", "server") == [second])
    ns.patch(KIND, "pools", spec={"cancel": True})
    assert ns.finished("pools")["phase"] == "Cancelled"
    until(lambda: not ns.children("pools", "server"))


def test_a_clone_keeps_the_deployments_image_and_flags_and_none_of_its_labels(ns):
    add_server(ns, name="server", args=["m", "--max-num-seqs=8"], resources={"limits": {"nvidia.com/gpu": 4}})
    ns.patch("Deployment", "llm", spec={"template": {"spec": {"readinessGates": [{"conditionType": "lb.example/in"}]}}})
    ns.benchmark("nightly", targets=[{"name": "copy", "vllm": {"fromDeployment": "llm", "args": ["--seed=1"]}}])
    [pod] = new_pods(ns, "nightly", "server")
    [container] = pod["spec"]["containers"]
    assert (container["image"], container["args"]) == ("vllm:1", ["m", "--max-num-seqs=8", "--seed=1"])
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert "app" not in pod["metadata"]["labels"] and "readinessGates" not in pod["spec"]


def test_a_crashed_server_is_reported_with_its_log_and_the_other_targets_finish(ns):
    ns.benchmark("mixed", targets=[managed("big", args=["--api-key=sk-canary"]), managed("fine")], passWhen="AnyTarget")
    big, fine = new_pods(ns, "mixed", "server", 2)
    place(ns, big)
    stop(ns, big, exitCode=1, message="args: {'api_key': ['sk-canary']}\nusing sk-canary\nCUDA out of memory.\n")
    start(ns, fine)
    Coordinator(ns, "mixed").finish()
    status = ns.finished("mixed")
    error = status["targets"][0]["error"]
    assert (error["reason"], error["log"][-1]) == ("ServerOutOfMemory", "CUDA out of memory.")
    assert status["targets"][1]["passed"]
    assert "canary" not in str(status) + str(ns.find("Event"))


def test_a_server_that_dies_under_load_has_failed_and_the_result_is_valid(ns):
    ns.benchmark("crash", targets=[managed("a")])
    [pod] = new_pods(ns, "crash", "server")
    start(ns, pod)
    coordinator = Coordinator(ns, "crash")
    stop(ns, pod, exitCode=1, message="EngineDeadError")
    coordinator.finish(stage())
    status = ns.finished("crash")
    assert (status["phase"], status["verdict"]["valid"]) == ("Failed", True)
    assert "EngineDeadError" in status["message"]


def test_a_server_that_dies_after_the_last_reply_fails_nothing(ns):
    ns.benchmark("late", targets=[managed("a")])
    [pod] = new_pods(ns, "late", "server")
    start(ns, pod)
    coordinator = Coordinator(ns, "late")
    stop(ns, pod, exitCode=1, finishedAt="2020-01-01T00:00:00Z")
    coordinator.finish(stage())
    assert ns.finished("late")["phase"] == "Passed"


def test_a_group_that_loses_a_pod_while_it_loads_ends_and_frees_the_rest(ns):
    ns.benchmark("torn", targets=[managed("a", replicas=2)])
    for pod in (pods := new_pods(ns, "torn", "server", 2)):
        place(ns, pod)
    until(lambda: not ns.children("torn", "ticket", "ConfigMap"))
    remove(ns, pods[0])
    assert ns.finished("torn")["verdict"]["reason"] == "ServerLost"
    until(lambda: not ns.children("torn", "server"))


def test_groups_of_replicas_take_turns_and_the_wait_does_not_count_against_them(ns):
    ns.benchmark("turns", targets=[managed(name, replicas=2, schedulingTimeout="30s") for name in "ab"])
    first = new_pods(ns, "turns", "server", 2)
    ns.target_when("turns", 1, reason="Queued")
    assert len(ns.children("turns", "server")) == 2
    for pod in first:
        start(ns, pod)
    coordinator = Coordinator(ns, "turns")
    assert len(coordinator.observe().urls) == 2
    for pod in new_pods(ns, "turns", "server", 2):
        set_status(ns, pod, conditions=NO_GPUS)
    assert "taking turns with turns/a" in ns.target_when("turns", 1, reason="TakingTurns")["message"]


def test_a_pool_that_never_appears_ends_the_target_with_the_schedulers_words(ns):
    ns.benchmark("empty", targets=[managed("a", schedulingTimeout="3s")])
    set_status(ns, new_pods(ns, "empty", "server")[0], conditions=NO_GPUS)
    assert "Insufficient nvidia.com/gpu" in ns.finished("empty")["message"]


def test_an_sglang_target_is_started_measured_and_removed(ns):
    ns.benchmark("engine", targets=[{"name": "a", "sglang": {"model": "m", "gpus": 2}}])
    [pod] = new_pods(ns, "engine", "server")
    [container] = pod["spec"]["containers"]
    assert (container["name"], container["command"]) == ("sglang", ["sglang", "serve"])
    assert container["args"][-1] == "--tp-size=2"
    start(ns, pod)
    coordinator = Coordinator(ns, "engine")
    assert coordinator.run_config.managed
    coordinator.finish()
    until(lambda: not ns.children("engine", "server"))
