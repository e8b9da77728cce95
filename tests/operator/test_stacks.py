"""Copies of StatefulSets, LeaderWorkerSets and KServe predictors, and targets behind a gateway."""

import pytest

from support.cluster import Namespace, until
from support.control_plane import paused
from support.stacks import install_kind, template, variables
from support.stage_hand import Coordinator, add_server, new_pods, start

LWS = "leaderworkerset.sigs.k8s.io"
KSERVE = "serving.kserve.io/inferenceservice"


@pytest.fixture
def ns(plane, ns):
    return Namespace(plane.api, security="baseline")


def add_pod(ns, name, body, owner=None):
    owners = [{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": owner, "uid": "1"}] if owner else []
    metadata = body["metadata"] | {"name": name, "namespace": ns.name, "ownerReferences": owners}
    start(ns, ns.api.create({"kind": "Pod", "metadata": metadata, "spec": body["spec"]}))


def own_labels(pod):
    return {key: value for key, value in pod["metadata"]["labels"].items() if "latbench" not in key + value}


def test_a_statefulsets_copy_has_its_gpu_type_and_webhook_labels_and_a_volume_of_its_own(ns):
    labels = {"app": "llm", "azure.workload.identity/use": "true"}
    pod = template(labels, args=["/models/qwen"], volumeMounts=[{"name": "models", "mountPath": "/models"}])
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "disk",
        "resources": {"requests": {"storage": "9Gi"}},
    }
    ns.api.create({"kind": "StorageClass", "metadata": {"name": "disk"}, "provisioner": "disk.csi.example.com"})
    ns.create("PersistentVolumeClaim", "models-llm-0", spec=claim)
    claims = [{"metadata": {"name": "models"}, "spec": claim}]
    ns.create(
        "StatefulSet",
        "llm",
        spec={"selector": {"matchLabels": labels}, "template": pod, "volumeClaimTemplates": claims},
    )
    add_pod(ns, "llm-0", template(labels), owner="llm")
    ns.benchmark("copy", targets=[{"name": "a", "vllm": {"fromStatefulSet": "llm"}}])
    [copy] = new_pods(ns, "copy", "server")
    assert own_labels(copy) == {"azure.workload.identity/use": "true"}
    assert copy["spec"]["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
    [volume] = [volume for volume in copy["spec"]["volumes"] if volume["name"] == "models"]
    assert volume["ephemeral"]["volumeClaimTemplate"]["spec"]["dataSource"]["name"] == "models-llm-0"


def test_a_leaderworkersets_copy_is_one_endpoint_with_all_of_its_gpus(ns, operator):
    ns.benchmark("group", targets=[{"name": "a", "vllm": {"fromLeaderWorkerSet": "llm", "args": ["--seed=1"]}}])
    assert "LeaderWorkerSet llm does not exist" in ns.target_when("group", reason="TargetNotFound")["message"]
    join = ["sh", "-c", "ray start --block --address=$(LWS_LEADER_ADDRESS):6379"]
    group = {
        "size": 3,
        "leaderTemplate": template({"role": "leader"}, gpus=8, args=["m", "-tp=8", "-pp=3"]),
        "workerTemplate": template(gpus=8, command=join),
    }
    # The operator waits 5 s for a target, and the API server holds the first objects of a new kind back for 2 s.
    with paused(operator):
        install_kind(ns.api, "LeaderWorkerSet")
        ns.create("LeaderWorkerSet", "llm", spec={"replicas": 4, "leaderWorkerTemplate": group})
    [leader] = new_pods(ns, "group", "server")
    assert not own_labels(leader) and leader["spec"]["containers"][0]["args"][-1] == "--seed=1"
    start(ns, leader)
    address = ns.get("Pod", leader["metadata"]["name"])["status"]["podIP"]
    for index, worker in enumerate(new_pods(ns, "group", "server", 2), start=1):
        given = {"LWS_LEADER_ADDRESS": address, "LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": str(index)}
        assert given.items() <= variables(worker).items()
        container = worker["spec"]["containers"][0]
        assert container["command"] == join and not container.keys() & {"args", "readinessProbe"}
        start(ns, worker)
    coordinator = Coordinator(ns, "group")
    state = coordinator.observe()
    assert state.urls == list(state.pods.values()) == [f"http://{address}:8000"]
    coordinator.finish()
    ns.finished("group")
    setup = ns.result("group").targets[0].setup
    assert (setup.replicas, setup.gpus_per_replica) == (1, 24)
    until(lambda: not ns.children("group", "server"))


def test_a_kserve_predictors_copy_is_one_that_kserves_webhook_gives_a_model(ns):
    install_kind(ns.api, "InferenceService")
    storage = {"internal.serving.kserve.io/storage-initializer-sourceuri": "s3://models/qwen"}
    for name, deployment, status in [
        ("raw", "raw-predictor", {}),
        ("knative", "knative-predictor-00002-deployment", {"latestRolledoutRevision": "knative-predictor-00002"}),
    ]:
        labels = {"app": deployment, KSERVE: name, "component": "predictor"}
        pod = template(labels, storage, name="kserve-container", ports=[{"containerPort": 8080}])
        if status:
            pod["spec"]["containers"].append({"name": "queue-proxy", "image": "queue:1"})
        ns.create("Deployment", deployment, spec={"selector": {"matchLabels": labels}, "template": pod})
        ns.create("InferenceService", name, spec={"predictor": {}}, status={"components": {"predictor": status}})
        ns.benchmark(name, targets=[{"name": "a", "vllm": {"fromInferenceService": name, "image": "vllm:2"}}])
        [copy] = new_pods(ns, name, "server")
        assert [(one["name"], one["image"]) for one in copy["spec"]["containers"]] == [("kserve-container", "vllm:2")]
        assert own_labels(copy).keys() == {KSERVE} and own_labels(copy)[KSERVE] != name
        assert storage.items() <= copy["metadata"]["annotations"].items()
        assert variables(copy)["KSERVE_OPENAI_ROUTE_PREFIX"] == ""


def test_behind_a_gateway_both_roles_and_their_workers_count_for_gpus_and_the_router_does_not(ns):
    add_server(ns, "gateway")
    ns.patch("Pod", "gateway-0", metadata={"labels": {"stack": "qwen"}})
    group = {f"{LWS}/name": "decode", f"{LWS}/group-index": "0"}
    add_pod(ns, "p", template({"stack": "qwen", "llm-d.ai/role": "prefill"}, gpus=1))
    add_pod(
        ns, "d", template({"stack": "qwen", "llm-d.ai/role": "decode", **group, f"{LWS}/worker-index": "0"}, gpus=4)
    )
    add_pod(ns, "d-1", template({**group, f"{LWS}/worker-index": "1"}, gpus=4))
    target = {"name": "a", "service": {"name": "gateway"}, "podSelector": {"stack": "qwen"}}
    ns.benchmark("split", targets=[target | {"price": {"perGpuHour": 2}}])
    coordinator = Coordinator(ns, "split")
    state = coordinator.observe()
    assert state.urls == [f"http://gateway.{ns.name}.svc:80"]
    assert state.pods.keys() == {"p", "d"} and state.roles == {"p": "Prefill", "d": "Decode"}
    coordinator.finish()
    ns.finished("split")
    [measured] = ns.result("split").targets
    assert (measured.setup.replicas, measured.setup.gpus_per_replica) == (1, 9)
    assert measured.stages[0].cost.per_thousand_requests == pytest.approx(9 * 2 / 3600 / 5 * 1000)
