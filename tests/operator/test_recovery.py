"""A run's ConfigMaps when others change them, and when the run is repeated."""

from latbench.spec.benchmark import KIND
from support.cluster import until
from support.stage_hand import Coordinator, add_server, stage

HOSTED = [{"name": "hosted", "url": "https://llm.example.com"}]


def test_measurements_that_are_deleted_under_load_are_saved_again(ns):
    ns.benchmark("wiped", targets=HOSTED)
    coordinator = Coordinator(ns, "wiped")
    coordinator.report(stage("first"))
    ns.api.delete(ns.get("ConfigMap", coordinator.arguments[2]))
    coordinator.finish(stage("first"), stage("second"))
    assert ns.finished("wiped")["phase"] == "Passed"
    assert [saved.name for saved in ns.result("wiped").targets[0].stages] == ["first", "second"]


def test_a_new_run_removes_the_earlier_result_but_none_that_was_orphaned(ns):
    labels = {"latbench.dev/benchmark": "again", "latbench.dev/run": "earlier", "latbench.dev/component": "result"}
    ns.create("ConfigMap", "orphan", labels)
    ns.benchmark("again", targets=HOSTED, cancel=True)
    ns.finished("again")
    ns.patch(KIND, "again", spec={"run": 2})
    expected = {"orphan", *ns.finished("again")["resultConfigMaps"]}
    until(lambda: {part["metadata"]["name"] for part in ns.children("again", "result", "ConfigMap")} == expected)
    assert ns.result("again").verdict.phase == "Cancelled"


def test_a_benchmark_waits_for_one_under_load_whose_ticket_was_deleted(ns):
    ns.benchmark("first", targets=HOSTED)
    coordinator = Coordinator(ns, "first")
    ns.api.delete(*ns.children("first", "ticket", "ConfigMap"))
    ns.benchmark("second", targets=HOSTED)
    assert "queued behind first/hosted" in ns.target_when("second", reason="Queued")["message"]
    coordinator.finish()
    ns.target_when("second", phase="Starting")


def test_the_result_says_what_could_not_be_seen_of_the_targets_pods(ns):
    add_server(ns)
    price = {"perGpuHour": 1}
    cases = {
        "GpuCountUnknown": {"name": "prod", "service": {"name": "llm"}, "price": price},
        "PodsNotFound": HOSTED[0] | {"podSelector": {"app": "mistyped"}, "price": price | {"gpus": 2}},
    }
    for kind, target in cases.items():
        ns.benchmark(name := kind.lower(), targets=[target])
        Coordinator(ns, name).finish()
        ns.finished(name)
        assert [problem.kind for problem in ns.result(name).targets[0].problems] == [kind]
