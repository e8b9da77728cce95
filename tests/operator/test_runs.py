import pytest

from latbench.driver import Progress
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, ApiError
from latbench.kube.driver import ConfigMapDriver
from latbench.spec.benchmark import KIND
from support.cluster import conditions, row_of, until
from support.stage_hand import LIVE, Coordinator, add_server, stage

SERVICE = [{"name": "prod", "service": {"name": "llm"}}]
DEPLOYMENT = [{"name": "prod", "deployment": {"name": "llm"}}]
HOSTED = [{"name": "hosted", "url": "https://llm.example.com/v1"}]
LOAD_PODS = "coordinator,worker"


def test_a_run_ends_with_its_figures_in_the_status_and_only_its_result_left(plane, ns):
    args = ["Qwen/Qwen3-4B", "--api-key", "sk-canary-1", "sk-canary-2", "--max-num-batched-tokens", "8192"]
    add_server(ns, args=args, resources={"limits": {"nvidia.com/gpu": 2}})
    ns.benchmark("voice", targets=SERVICE, load={"workers": 2})
    coordinator = Coordinator(ns, "voice", workers=2)
    assert coordinator.observe().urls == [f"http://llm.{ns.name}.svc:80"]
    assert coordinator.observe().pods["llm-0"].endswith(":8000")
    coordinator.show(Progress(stage="steady", step="Measuring", percent=40, live=LIVE))
    running = ns.when("voice", lambda status: status["progress"] == "40%")
    assert running["message"].startswith("prod: Measuring steady, so far: 4.5 requests/s") and "summary" not in running
    assert row_of(plane, ns, "voice") == "voice Running 40% ~41/52/63ms ~450 ~4.5 ~10% prod/steady so far"
    coordinator.finish()

    status = ns.finished("voice")
    held = {kind for kind, condition in conditions(status).items() if condition["status"] == "True"}
    assert (status["phase"], held) == ("Passed", {"Finished", "Valid", "Passed"})
    [target] = status["targets"]
    assert target["stages"][0]["ttftMs"]["p95"] == 70
    assert (
        target["setup"].items()
        >= {
            "gpuProduct": "NVIDIA-H100-80GB-HBM3",
            "gpusPerReplica": 2,
            "imageDigest": "sha256:abc",
            "replicas": 1,
            "simulated": True,
        }.items()
    )
    [stored] = ns.result("voice").targets
    assert stored.setup.args == ["Qwen/Qwen3-4B", "--api-key", "***", "***", "--max-num-batched-tokens", "8192"]
    assert stored.stages[0].e2e_ms.p99 == 120 and "live" not in status and "progress" not in target
    assert row_of(plane, ns, "voice") == f"voice Passed 100% {'48/70/120ms ' * 3}500 5 0% Measured (simulated)"
    assert len(plane.kubectl("describe", "lb/voice", "-n", ns.name, "--show-events=false").splitlines()) < 140
    until(lambda: not ns.children("voice", LOAD_PODS) and len(ns.find("ConfigMap")) == 1)
    assert ns.events("voice") >= {"Started", "Passed"}


def test_a_coordinator_can_touch_only_its_own_two_config_maps_and_workers_nothing(plane, ns):
    key = {"secretKeyRef": {"name": "llm", "key": "token"}}
    ns.create("ConfigMap", "other")
    ns.benchmark("fenced", targets=[HOSTED[0] | {"apiKey": key}])
    apis = []

    def as_its_account(pod):
        apis.append(Api.connect(plane.account(ns.name, pod["spec"]["serviceAccountName"])))
        return apis[0]

    coordinator = Coordinator(ns, "fenced", api=as_its_account)
    for kind, name in (("ConfigMap", "other"), ("Secret", "llm"), ("Pod", "any"), (KIND, "other")):
        with pytest.raises(ApiError, match="forbidden"):
            apis[0].get(kind, ns.name, name)
    [worker] = coordinator.workers
    assert worker["spec"]["automountServiceAccountToken"] is False
    assert worker["spec"]["containers"][0]["env"] == [{"name": coordinator.run_config.key_variable, "valueFrom": key}]
    [policy] = [policy["spec"] for policy in ns.find("NetworkPolicy")]
    assert policy["podSelector"]["matchLabels"].items() <= coordinator.pod["metadata"]["labels"].items()
    assert policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"].items() <= worker["metadata"]["labels"].items()
    coordinator.finish()
    assert ns.finished("fenced")["phase"] == "Passed"


def test_a_run_that_was_sent_whole_shows_so_though_it_is_invalid(plane, ns):
    ns.benchmark("void", targets=HOSTED)
    late = {"kind": "LateReads", "effect": "Invalid", "message": "replies were read late"}
    Coordinator(ns, "void").finish(stage(valid=False, problems=[late]))
    status = ns.finished("void")
    assert (status["phase"], status["progress"]) == ("Error", "100%")
    assert row_of(plane, ns, "void").endswith(" InvalidMeasurement (simulated)")


def test_a_run_can_be_claimed_only_once(ns):
    ns.benchmark("once", targets=HOSTED)
    first = Coordinator(ns, "once")
    with pytest.raises(CannotMeasure, match="never sent twice"):
        ConfigMapDriver(ns.api, *first.arguments).claim()
    link = ns.get("ConfigMap", first.arguments[1])
    first.finish()
    ns.finished("once")
    until(lambda: not ns.get("ConfigMap", first.arguments[1]))
    ns.create("ConfigMap", first.arguments[1], data={key: text for key, text in link["data"].items() if key != "claim"})
    with pytest.raises(CannotMeasure, match="the run is over"):
        ConfigMapDriver(ns.api, *first.arguments).claim()


def test_cancel_keeps_the_finished_stages_and_a_higher_run_starts_afresh(ns):
    ns.benchmark("again", targets=HOSTED)
    first = Coordinator(ns, "again")
    ns.patch(KIND, "again", spec={"cancel": True})
    until(lambda: first.observe().cancel)
    first.finish(stage("first"))
    status = ns.finished("again")
    assert (status["phase"], status["targets"][0]["stages"][0]["name"]) == ("Cancelled", "first")

    ns.patch(KIND, "again", spec={"cancel": False, "run": 2})
    assert conditions(ns.when("again", lambda status: status["run"] == 2))["Finished"]["status"] == "False"
    Coordinator(ns, "again").finish(stage("second"))
    assert ns.finished("again")["summary"]["stage"] == "second"


def test_a_finished_benchmark_goes_when_its_time_is_up(ns):
    ns.benchmark("brief", targets=HOSTED, cancel=True, ttlSecondsAfterFinished=2)
    until(lambda: not ns.get(KIND, "brief"))
    assert "Cancelled" in ns.events("brief")


def test_deleting_a_benchmark_stops_its_load(ns):
    benchmark = ns.benchmark("gone", targets=HOSTED)
    coordinator = Coordinator(ns, "gone")
    ns.api.delete(benchmark)
    assert not ns.get(KIND, "gone"), "no finalizer may hold it"
    until(lambda: not ns.children("gone", LOAD_PODS) and coordinator.observe().cancel)


def test_benchmarks_that_share_pods_queue_in_order_while_others_run(ns):
    add_server(ns)
    ns.benchmark("z-first", targets=SERVICE)
    first = Coordinator(ns, "z-first")
    ns.benchmark("y-second", targets=DEPLOYMENT)
    assert "behind z-first/prod" in ns.target_when("y-second", reason="Queued")["message"]
    ns.benchmark("x-third", targets=[{"name": "prod", "url": "http://llm/v1", "podSelector": {"app": "llm"}}])
    ns.target_when("x-third", reason="Queued")
    ns.benchmark("unrelated", targets=HOSTED)
    Coordinator(ns, "unrelated")
    assert ns.status("y-second")["phase"] == "Pending"
    first.finish()
    second = Coordinator(ns, "y-second")
    assert not ns.children("x-third", LOAD_PODS)
    second.finish()
    Coordinator(ns, "x-third")


@pytest.mark.parametrize("field", ["dataset", "sessions"])
def test_files_reach_the_pods_that_need_them(ns, field):
    dataset = {"persistentVolumeClaim": {"claimName": "data", "path": "chat/prompts.jsonl"}}
    ca = {"configMapKeyRef": {"name": "trust", "key": "ca.crt"}}
    ns.benchmark("files", targets=[HOSTED[0] | {"ca": ca}], workload={field: dataset})
    coordinator = Coordinator(ns, "files")

    def holds(pod, path):
        return any(path.startswith(mount["mountPath"]) for mount in pod["spec"]["containers"][0]["volumeMounts"])

    files = coordinator.run_config.ca_file, coordinator.run_config.data_file
    assert files[1].endswith("/chat/prompts.jsonl")
    assert [holds(coordinator.pod, file) for file in files] == [True, True]
    assert [holds(coordinator.workers[0], file) for file in files] == [True, False]


def test_a_pod_template_shapes_the_load_pods_but_cannot_take_them_over(ns):
    template = {
        "metadata": {"name": "x", "namespace": "default", "labels": {"team": "a", "latbench.dev/run": "x"}},
        "spec": {
            "restartPolicy": "Always",
            "tolerations": [{"key": "load", "operator": "Exists"}],
            "containers": [{"name": "worker", "resources": {"limits": {"memory": "9Gi"}}}],
        },
    }
    ns.benchmark("shaped", targets=HOSTED, podTemplate=template)
    coordinator = Coordinator(ns, "shaped")
    pods = coordinator.pod, coordinator.workers[0]
    for pod in pods:
        assert (pod["metadata"]["labels"]["team"], pod["spec"]["restartPolicy"]) == ("a", "Never")
        assert pod["spec"]["tolerations"][0]["key"] == "load"
    assert [pod["spec"]["containers"][0]["resources"].get("limits") for pod in pods] == [None, {"memory": "9Gi"}]
