"""The tuner's trials on a real API server. The test plays the servers, whose capacity it makes up."""

import pytest

from latbench.driver import Measurements
from latbench.result.capacity import Capacity
from latbench.result.run import TargetResult
from latbench.result.tuning import Trial
from latbench.spec.benchmark import KIND
from support.cluster import Namespace, until
from support.stage_hand import Coordinator, new_pods, place, remove, set_status, stage, start, stop

ONE_BATCH = {"--max-num-seqs": [64], "--max-num-batched-tokens": [2048]}
SERVER = {
    "model": "Qwen/Qwen3-4B",
    "gpus": 2,
    "args": ["--max-num-seqs=64", "--max-num-batched-tokens=2048", "--kv-cache-dtype=auto"],
    "tune": {"args": ONE_BATCH | {"--kv-cache-dtype": ["auto", "fp8"]}},
}
SPEC = {"targets": [{"name": "l4", "vllm": SERVER, "price": {"perGpuHour": 1}}], "load": {"search": {}, "workers": 1}}


@pytest.fixture
def ns(plane, bare):
    metadata = {"name": "usual", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    storage_class = plane.api.create({"kind": "StorageClass", "metadata": metadata, "provisioner": "csi.example.com"})
    yield Namespace(plane.api, security="baseline")
    plane.api.delete(storage_class)


def servers_of_trial(ns, number):
    """None once the run has ended. The pods of earlier trials are removed, as a kubelet would."""

    def trial():
        for pod in ns.find("Pod"):
            if "deletionTimestamp" in pod["metadata"]:
                remove(ns, pod)
        status = ns.status("tuned")
        current = status["targets"][0].get("trial", {}) if status.get("targets") else {}
        is_ready = current.get("number") == number and not ns.find("Pod", f"latbench.dev/tuning-trial={number - 1}")
        return status if is_ready or "finishedAt" in status else None

    status = until(trial, explain=lambda: ns.status("tuned"))
    if "finishedAt" in status:
        return None
    return new_pods(ns, "tuned", "server", 2 if "gpus=1" in status["targets"][0]["trial"]["settings"] else 1)


def search(ns, servers):
    """Two replicas serve twice as much as one, and answer one prompt differently."""
    for server in servers:
        start(ns, server)
    coordinator, rate = Coordinator(ns, "tuned"), 5 * len(servers)
    planned = coordinator.run_config.trial
    assert coordinator.run_config.target_spec.vllm.replicas == len(servers) and planned.target.vllm.tune
    capacity = Capacity(rate=rate, stage="probe", limited_by="Server", message="found", probes=1, load_seconds=1)
    target = TargetResult(name="l4", capacity=capacity, stages=[stage("probe", load={"rate": rate})], ended=1021)
    trial = Trial(candidate=planned.candidate, kind=planned.kind, seconds=0, rate=rate, tolerance=0.05)
    replies = {line: ("b", "b") if len(servers) == 2 and line < 1 else ("a", "a") for line in range(64)}
    coordinator.save(Measurements(target=target, finished=True, trial=trial, replies=replies))


def test_a_tuned_pool_goes_on_past_a_crash_an_eviction_and_a_restart_on_the_same_node_and_weights(plane, ns):
    with plane.operator({}):
        ns.benchmark("tuned", **SPEC)
        search(ns, servers_of_trial(ns, 1))
        [keeper] = new_pods(ns, "tuned", "keeper")
        ns.when("tuned", lambda status: "l4, trial 2 (screening: " in status["message"])
    start(ns, keeper)
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    ns.create("PersistentVolumeClaim", f"{keeper['metadata']['name']}-kept-weights", spec=claim)
    with plane.operator({}):
        number = 2
        while servers := servers_of_trial(ns, number):
            spec, earlier_s = servers[0]["spec"], ns.status("tuned")["targets"][0]["trial"]["heldSeconds"]
            assert {"name": "HF_HUB_CACHE", "value": "/kept-weights"} in spec["containers"][0]["env"]
            assert "gpu-node" in str(spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"])
            if number == 2:
                for server in servers:
                    place(ns, server)
                set_status(ns, servers[0], phase="Failed", reason="Evicted", message="the node is low on disk")
            elif "--kv-cache-dtype=fp8" in spec["containers"][0]["args"]:
                place(ns, servers[0])
                stop(ns, servers[0], exitCode=1, message="torch.OutOfMemoryError: CUDA out of memory.")
            else:
                search(ns, servers)
            number += 1
        status = ns.finished("tuned")
        until(
            lambda: not ns.children("tuned", "keeper,server") + ns.children("tuned", "tuning,measurements", "ConfigMap")
        )
    [target] = ns.result("tuned").targets
    tuning = target.tuning
    assert (status["phase"], tuning.outcome, tuning.finished, target.error) == ("Passed", "Improved", True, None)
    assert (target.capacity.rate, target.setup.replicas, target.setup.gpus_per_replica) == (10, 2, 1)
    assert (tuning.agreement.share, tuning.agreement.differs) == (pytest.approx(63 / 64), False)
    assert any(trial.failure.startswith("ServerOutOfMemory") for trial in tuning.trials if trial.failure)
    assert len(tuning.trials) == number - 2 and "ServerEvicted" in ns.events("tuned")
    assert target.spend.gpu_hours == pytest.approx(2 * (earlier_s + tuning.trials[-1].seconds) / 3600)
    assert status["targets"][0]["tuning"]["outcome"] == "Improved" and "trials" not in status["targets"][0]["tuning"]
    assert ns.get(KIND, "tuned")["status"]["comparison"]["winner"] == "l4"
    assert status["detail"] == "capacity 10/s; tuned +100%"


@pytest.mark.parametrize("ending", ["cancel", "delete"])
def test_a_tuning_that_is_ended_between_trials_leaves_no_pod_and_so_no_volume(plane, ns, ending):
    with plane.operator({}):
        ns.benchmark("tuned", **SPEC, budget={"gpuHours": 100})
        search(ns, servers_of_trial(ns, 1))
        [keeper] = new_pods(ns, "tuned", "keeper")
        assert "ephemeral" in next(volume for volume in keeper["spec"]["volumes"] if volume["name"] == "kept-weights")
        ns.when("tuned", lambda status: "l4, trial 2" in status["message"])
        if ending == "cancel":
            ns.patch(KIND, "tuned", spec={"cancel": True})
            assert ns.finished("tuned")["phase"] == "Cancelled"
            assert ns.result("tuned").targets[0].capacity.rate == 5
        else:
            plane.api.delete(ns.get(KIND, "tuned"))
        until(lambda: all("deletionTimestamp" in pod["metadata"] for pod in ns.find("Pod")))
