"""What becomes of a run when the target's pods come and go."""

from datetime import UTC, datetime

from latbench.driver import Measurements
from latbench.kube.channel import Downtime
from latbench.result.capacity import Capacity
from latbench.result.run import Fault, TargetResult
from latbench_operator.pods.disruptions import mark_crash
from support.cluster import until
from support.stage_hand import Coordinator, add_replica, add_server, add_stateful_server, between, remove, set_status

DEPLOYMENT = [{"name": "prod", "deployment": {"name": "llm"}}]
SHARDS = [{"name": "prod", "service": {"name": "shard"}}]


def test_the_coordinator_learns_of_new_pods_and_of_evictions_but_scaling_in_is_none(ns):
    first = add_server(ns)
    add_replica(ns, "canary", app="llm-canary")
    ns.patch("Pod", "canary", metadata={"labels": {"app": "llm"}})
    ns.benchmark("scaling", targets=DEPLOYMENT)
    coordinator = Coordinator(ns, "scaling")
    assert list(coordinator.observe().pods) == ["llm-0"]
    ns.patch("Deployment", "llm", spec={"replicas": 3})
    second, third = add_replica(ns, "llm-1"), add_replica(ns, "llm-2")
    until(lambda: len(coordinator.observe().urls) == 3)
    ns.patch("Deployment", "llm", spec={"replicas": 2})
    ns.api.delete(third)
    until(lambda: len(coordinator.observe().urls) == 2)
    assert not coordinator.observe().eviction
    set_status(
        ns, second, conditions=[{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]
    )
    assert until(lambda: coordinator.observe().eviction).pod == "llm-1"
    remove(ns, first)
    until(lambda: coordinator.observe().urls == ["http://127.0.0.1:9"])


def test_a_pod_that_a_rolling_update_replaces_is_lost(ns):
    old = add_server(ns)
    ns.benchmark("rolled", targets=DEPLOYMENT)
    coordinator = Coordinator(ns, "rolled")
    add_replica(ns, "llm-new")
    until(lambda: len(coordinator.observe().urls) == 2)
    ns.api.delete(old)
    assert until(lambda: coordinator.observe().eviction).pod == "llm-0"


def test_a_deleted_pod_of_a_stateful_set_is_lost_before_its_successor_appears(ns):
    pods = add_stateful_server(ns)
    ns.benchmark("short", targets=SHARDS)
    coordinator = Coordinator(ns, "short")
    remove(ns, pods[1])
    assert until(lambda: coordinator.observe().eviction).pod == "shard-1"


def restarted(ns, pod, count, crashed, back):
    crashed, back = (datetime.fromtimestamp(at, UTC).isoformat() for at in (crashed, back))
    last = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": crashed}}
    container = {"name": "vllm", "image": "vllm:1", "imageID": "", "ready": True, "state": {"running": {}}}
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": back}
    set_status(ns, pod, containerStatuses=[container | {"restartCount": count, "lastState": last}], conditions=[ready])


def passed_stages(ns, name, coordinator):
    coordinator.finish(*(between(f"s{n}", 1000 + 100 * n, 1100 + 100 * n) for n in range(4)))
    ns.finished(name)
    return [one.passed for one in ns.result(name).targets[0].stages]


def test_a_crash_fails_the_stages_that_it_touched_though_no_request_failed(ns):
    pod = add_stateful_server(ns)[0]
    ns.benchmark("crash", targets=SHARDS)
    coordinator = Coordinator(ns, "crash")
    restarted(ns, pod, 1, 1150, 1250)
    assert passed_stages(ns, "crash", coordinator) == [True, False, False, True]
    assert "shard-0 crashed (out of memory)" in ns.status("crash")["message"]


def test_a_crash_on_the_first_request_is_named(ns):
    pod = add_stateful_server(ns)[0]
    ns.benchmark("first", targets=SHARDS)
    coordinator = Coordinator(ns, "first")
    restarted(ns, pod, 1, 1150, 1160)
    error = Fault(reason="PreflightFailed", message="a first, small request failed")
    coordinator.save(Measurements(target=TargetResult(name="prod", error=error), finished=True))
    status = ns.finished("first")
    assert (status["phase"], status["verdict"]["reason"]) == ("Error", "ServerCrashed")
    assert "shard-0 crashed (out of memory), and a first, small request failed" in status["message"]


def test_a_crash_after_the_load_does_not_hide_one_under_it(ns):
    pod = add_stateful_server(ns)[0]
    ns.benchmark("twice", targets=SHARDS)
    coordinator = Coordinator(ns, "twice")
    restarted(ns, pod, 1, 1150, 1160)
    until(lambda: "downtime" in ns.get("ConfigMap", coordinator.arguments[1])["data"]["seen"])
    restarted(ns, pod, 2, 2000, 2010)
    assert passed_stages(ns, "twice", coordinator)[:2] == [True, False]


def test_a_crash_before_the_run_counts_for_nothing_though_readiness_flaps_in_it(ns):
    pod = add_stateful_server(ns)[0]
    restarted(ns, pod, 3, 500, 510)
    ns.benchmark("old", targets=SHARDS)
    coordinator = Coordinator(ns, "old")
    restarted(ns, pod, 3, 500, 1250)
    assert passed_stages(ns, "old", coordinator) == [True] * 4


def test_a_stage_that_ends_in_the_second_of_a_crash_is_touched_only_if_its_requests_failed():
    sound, cut = between("sound", 1000, 1100.4), between("cut", 1000, 1100.4)
    cut.requests.failed = 4
    mark_crash(TargetResult(name="prod", stages=[sound, cut]), "llm-0", Downtime(how="exit code 1", start=1101))
    assert [[problem.kind for problem in one.problems] for one in (sound, cut)] == [[], ["ServerCrashed"]]


def test_a_search_does_not_pass_through_a_crash():
    target = TargetResult(name="prod", stages=[between("probe", 1000, 1100)], capacity=Capacity.model_construct())
    mark_crash(target, "llm-0", Downtime(how="exit code 1", start=1050))
    assert [(problem.kind, problem.effect) for problem in target.problems] == [("ServerCrashed", "Failed")]
