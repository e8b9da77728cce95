from latbench.driver import Measurements
from latbench.kube.records import RecordArchivingDriver
from latbench.result.run import TargetResult
from latbench.spec.benchmark import KIND
from support.cluster import conditions, until
from support.stage_hand import Coordinator, new_pods, remove, stage, start, stop

HOSTED = [{"name": "hosted", "url": "https://llm.example.com/v1"}]
BUCKET = {"url": "s3://results/team", "secretRef": {"name": "keys"}}


def variables(pod):
    return {item["name"]: item["value"] for item in pod["spec"]["containers"][0]["env"]}


def archiver(ns, name):
    [pod] = new_pods(ns, name, "archiver")
    start(ns, pod)
    return pod


def test_a_benchmark_finishes_once_a_pod_without_a_token_has_archived_its_result(ns):
    ns.benchmark("kept", targets=HOSTED, archive=BUCKET)
    coordinator = Coordinator(ns, "kept")
    assert "keys" not in str(coordinator.pod["spec"]["volumes"])
    coordinator.finish()
    ns.api.delete(lost := archiver(ns, "kept"))
    ns.when("kept", lambda status: "was deleted" in status["message"])
    remove(ns, lost)
    pod = archiver(ns, "kept")
    waiting = ns.status("kept")
    assert (waiting["phase"], pod["spec"]["automountServiceAccountToken"]) == ("Running", False)
    assert variables(pod)["LATBENCH_ARCHIVE"] == waiting["archive"]["location"]
    assert waiting["archive"]["location"].startswith("s3://results/team/kept/2")
    stop(ns, pod, exitCode=0)
    status = ns.finished("kept")
    assert (status["phase"], conditions(status)["Archived"]["status"]) == ("Passed", "True")
    assert status["targets"][0]["stages"][0]["ttftMs"]["p95"] == 70
    until(lambda: not ns.children("kept", "archiver"))


def test_a_price_that_changes_while_the_result_is_archived_is_applied_afterwards(ns):
    ns.benchmark("kept", targets=HOSTED, archive=BUCKET)
    Coordinator(ns, "kept").finish()
    pod = archiver(ns, "kept")
    ns.patch(KIND, "kept", spec={"targets": [HOSTED[0] | {"price": {"perRequest": 0.01}}], "currency": "EUR"})
    mounted = ns.when("kept", lambda status: status["observedGeneration"] == 2)["resultConfigMaps"]
    assert mounted[0] in str(pod["spec"]["volumes"]) and ns.get("ConfigMap", mounted[0])
    stop(ns, pod, exitCode=0)
    status = ns.when("kept", lambda status: "Repriced" in conditions(status))
    assert (status["phase"], conditions(status)["Archived"]["status"]) == ("Passed", "True")
    assert status["comparison"]["currency"] == ns.result("kept").currency == "EUR"


def test_a_failed_upload_leaves_the_verdict_and_the_result_and_is_reported(ns):
    ns.benchmark("kept", targets=HOSTED, archive=BUCKET)
    Coordinator(ns, "kept").finish()
    stop(ns, archiver(ns, "kept"), exitCode=1, message="PermissionError: Access Denied\n")
    status = ns.finished("kept")
    archived = conditions(status)["Archived"]
    assert (status["phase"], archived["status"], archived["reason"]) == ("Passed", "False", "UploadFailed")
    assert archived["message"].endswith("still in the cluster: PermissionError: Access Denied")
    assert ns.result("kept").verdict.passed
    assert "ArchiveFailed" in ns.events("kept")


def test_records_that_went_with_their_coordinator_are_reported_as_not_archived(ns, monkeypatch):
    claim = {"persistentVolumeClaim": {"claimName": "disk", "path": "/runs/"}, "records": True}
    dataset = {"persistentVolumeClaim": {"claimName": "disk", "path": "prompts.jsonl"}}
    ns.benchmark("kept", targets=HOSTED, archive=claim, workload={"dataset": dataset})
    coordinator = Coordinator(ns, "kept")
    claims = [one["persistentVolumeClaim"] for one in coordinator.pod["spec"]["volumes"] if "disk" in str(one)]
    assert claims == [{"claimName": "disk"}]
    assert "disk" not in str(coordinator.workers[0]["spec"])
    monkeypatch.setenv("LATBENCH_ARCHIVE", folder := variables(coordinator.pod)["LATBENCH_ARCHIVE"])
    driver = RecordArchivingDriver(ns.api, *coordinator.arguments)
    driver.save(Measurements(target=TargetResult(name="hosted", stages=[stage()])))
    stop(ns, coordinator.pod, exitCode=137)
    pod = archiver(ns, "kept")
    assert variables(pod)["LATBENCH_ARCHIVE"] == folder
    stop(ns, pod, exitCode=0)
    status = ns.finished("kept")
    assert conditions(status)["Archived"]["reason"] == "RecordsNotArchived"
    assert status["archive"]["location"] == folder.replace("/mnt/archive", "disk:")
    assert status["phase"] == "Error"
