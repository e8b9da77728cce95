import base64
import gzip
import json
import random

from latbench.driver import Measurements
from latbench.kube.storage import MAX_MEASUREMENT_BYTES
from latbench.result.run import Fault, TargetResult
from support.cluster import conditions, until
from support.stage_hand import Coordinator, new_pods, place, remove, set_state, set_status, stage, stop


def hosted(name):
    return [{"name": "hosted", "url": f"https://{name}.example.com"}]


def error_of(ns, name):
    status = ns.finished(name)
    assert status["phase"] == "Error"
    assert [conditions(status)[kind]["status"] for kind in ("Stalled", "Valid", "Passed")] == ["True", "False", "False"]
    until(lambda: not ns.children(name, "coordinator,worker,server"))
    return status["message"]


def test_a_spec_that_cannot_run_here_ends_at_once_with_the_cure(ns):
    local_key = [hosted("a")[0] | {"apiKey": {"env": "KEY"}}]
    cases = {
        "in a cluster use secretKeyRef": {"targets": local_key},
        "in a cluster use configMap,": {"workload": {"dataset": {"path": "/etc/passwd"}}},
        "rate 101 is over the administrator's limit of 100": {"load": {"stages": [{"sweep": {"rate": [1, 101]}}]}},
        "workers 5 is over": {"load": {"workers": 5}},
        "did you mean LogNormal": {"workload": {"promptTokens": {"distribution": "Lognormal"}}},
        "with named containers": {"podTemplate": {"spec": {"containers": "big"}}},
        "write a pod template": {"podTemplate": {"nodeSelector": {}}},
        "podSelector": {"targets": [hosted("b")[0] | {"podSelector": {"a b": "c"}}]},
        "cannot unmarshal": {"podTemplate": {"spec": {"nodeSelector": 5}}},
    }
    for index, spec in enumerate(cases.values()):
        ns.benchmark(f"bad-{index}", **{"targets": hosted(index)} | spec)
    for index, words in enumerate(cases):
        assert words in error_of(ns, f"bad-{index}")


def test_pods_that_cannot_start_end_the_run_with_the_true_cause(ns):
    ns.benchmark("no-service", targets=[{"name": "prod", "service": {"name": "qwen"}}])
    ns.benchmark("privileged", targets=hosted("p"), podTemplate={"spec": {"hostPID": True}})
    for name in ("no-node", "no-secret", "no-image"):
        ns.benchmark(name, targets=hosted(name))
    [pod] = new_pods(ns, "no-node", "coordinator")
    set_status(ns, pod, conditions=[{"type": "PodScheduled", "status": "False", "message": "3 Insufficient cpu."}])
    for name, waiting in (
        ("no-secret", {"reason": "CreateContainerConfigError", "message": 'secret "llm" not found'}),
        ("no-image", {"reason": "InvalidImageName", "message": "invalid reference format"}),
    ):
        [pod] = new_pods(ns, name, "coordinator")
        place(ns, pod)
        set_state(ns, pod, {"waiting": waiting})
    assert "Service qwen does not exist" in error_of(ns, "no-service")
    assert "violates PodSecurity" in error_of(ns, "privileged")
    assert "Insufficient cpu" in error_of(ns, "no-node")
    assert 'secret "llm" not found' in error_of(ns, "no-secret")
    assert "invalid reference format" in error_of(ns, "no-image")


def test_a_full_quota_is_named_and_the_run_goes_on_if_it_is_raised_in_time(ns):
    quota = ns.create("ResourceQuota", "pods", spec={"hard": {"pods": "0"}})
    ns.api.replace(quota | {"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}}, "status")
    ns.benchmark("tight", targets=hosted("q"))
    assert "exceeded quota" in ns.target_when("tight", reason="QuotaExceeded")["message"]
    ns.api.delete(quota)
    Coordinator(ns, "tight").finish()
    assert ns.finished("tight")["phase"] == "Passed"


def test_a_result_that_cannot_be_stored_yet_waits_and_says_why(ns):
    ns.benchmark("kept", targets=hosted("k"))
    coordinator = Coordinator(ns, "kept")
    full = {"configmaps": "0"}
    quota = ns.create("ResourceQuota", "maps", spec={"hard": full})
    ns.api.replace(quota | {"status": {"hard": full, "used": full}}, "status")
    coordinator.finish()
    assert "exceeded quota" in ns.target_when("kept", reason="ResultNotStored")["message"]
    ns.api.delete(quota)
    assert ns.finished("kept")["phase"] == "Passed"


def test_a_phase_ends_at_its_deadline_whatever_it_waits_for(ns):
    ns.benchmark("slow", targets=hosted("d"))
    assert ns.target_when("slow", reason="Scheduling")["deadline"]
    targets = [ns.status("slow")["targets"][0] | {"deadline": "2020-01-01T00:00:00Z"}]
    ns.patch("LatencyBenchmark", "slow/status", status={"targets": targets})
    assert "still Starting at its deadline: coordinator pod" in error_of(ns, "slow")


def test_a_coordinator_that_never_claims_its_run_is_said_to_be_cut_off_from_the_api(ns):
    ns.benchmark("fenced", targets=hosted("f"))
    link = Coordinator(ns, "fenced", claim=False).arguments[1]
    until(lambda: "surroundings" in ns.get("ConfigMap", link)["data"])
    targets = [ns.status("fenced")["targets"][0] | {"since": "2020-01-01T00:00:00Z"}]
    ns.patch("LatencyBenchmark", "fenced/status", status={"targets": targets})
    assert "has not reached the Kubernetes API" in ns.target_when("fenced", reason="ApiUnreachable")["message"]


def test_progress_that_no_status_can_hold_ends_the_run(ns):
    ns.benchmark("absurd", targets=hosted("a"))
    ns.patch("ConfigMap", Coordinator(ns, "absurd").arguments[1], data={"progress": json.dumps({"sent": 10**400})})
    assert "its status was refused" in error_of(ns, "absurd")


def test_a_lost_coordinator_is_not_replaced_and_its_finished_stages_are_kept(ns):
    ns.benchmark("lost", targets=hosted("l"))
    coordinator = Coordinator(ns, "lost")
    coordinator.report(stage("first"))
    stop(ns, coordinator.pod, exitCode=137, reason="OOMKilled")
    ns.target_when("lost", phase="Collecting")  # It stays so while a worker may still be sending.
    stop(ns, coordinator.workers[0], exitCode=143)
    assert "ran out of memory" in error_of(ns, "lost")
    assert [saved.name for saved in ns.result("lost").targets[0].stages] == ["first"]


def test_the_fate_of_a_lost_worker_is_the_cause(ns):
    ns.benchmark("short", targets=hosted("s"))
    coordinator = Coordinator(ns, "short")
    stop(ns, coordinator.workers[0], exitCode=137, reason="OOMKilled")
    ns.target_when("short", reason="WorkerOutOfMemory")
    remove(ns, coordinator.workers[0])
    target = TargetResult(name="hosted", error=Fault(reason="WorkerLost", message="a worker went silent"))
    coordinator.save(Measurements(target=target, finished=True))
    assert "ran out of memory" in error_of(ns, "short")


def test_measurements_are_untrusted_input(ns):
    for name, packed in {"junk": b"junk", "bomb": gzip.compress(b" " * 4 * MAX_MEASUREMENT_BYTES, 1)}.items():
        ns.benchmark(name, targets=hosted(name))
        _, link, measurements = Coordinator(ns, name).arguments
        ns.patch("ConfigMap", measurements, binaryData={"measurements.json.gz": base64.b64encode(packed).decode()})
        ns.patch("ConfigMap", link, data={"finished": "true", "progress": "[", "seen": "[" * 5000})
        assert "was altered" in error_of(ns, name)


def test_the_largest_run_with_hostile_text_fits_the_status_budget_and_is_stored_whole(ns):
    draw = random.Random(0)
    errors = [{"kind": "Http500", "count": 1, "example": "<😀" * 500_000}]

    def timeline():
        fields = ("atSeconds", "sentPerSecond", "failedPerSecond", "outputTokensPerSecond", "ttftP50Ms", "e2eP50Ms")
        return [{"inFlight": 1, **{field: draw.random() for field in fields}} for _ in range(100)]

    ns.benchmark("huge", targets=[{"name": f"t{n}", "url": f"http://host-{n}"} for n in range(10)])
    for _ in range(10):
        Coordinator(ns, "huge").finish(*(stage(f"stage-{n}", errors=errors, timeline=timeline()) for n in range(40)))
    status = ns.finished("huge")
    assert len(json.dumps(status)) <= 64 * 1024
    assert status["abridged"] and all(target["stages"] for target in status["targets"])
    assert len(status["resultConfigMaps"]) > 1
    assert [len(target.stages[39].timeline) for target in ns.result("huge").targets] == [100] * 10
