import pytest

from latbench.errors import BadInput
from latbench.result.run import Setup
from latbench.spec.managed import Vllm
from latbench.spec.target import Roles
from latbench.verdict.cost import replicas_of
from latbench_operator.manifests.clones import cloned_template, finished_clone
from latbench_operator.pods.original import Original
from latbench_operator.pods.roles import role_of
from latbench_operator.pods.setup import setup_of
from latbench_operator.pods.state import container_port
from support.stacks import template, variables
from support.stage_hand import stage

PRODUCT, KARPENTER = "nvidia.com/gpu.product", "karpenter.k8s.aws/instance-gpu-name"
INSTANCE = "node.kubernetes.io/instance-type"
CSI = {"provisioner": "disk.csi.example.com", "reclaimPolicy": "Delete"}
LOCAL = {"provisioner": "rancher.io/local-path", "reclaimPolicy": "Delete"}
CACHE = "/root/.cache/huggingface"


def copy_of(body, nodes=({},), original=None, **vllm):
    """The original has one pod on each of the nodes, which are given by their labels."""
    server = Vllm.model_validate({"fromStatefulSet": "llm", **vllm})
    by_name = {f"node-{index}": {"metadata": {"labels": labels}} for index, labels in enumerate(nodes)}
    pods = [body | {"spec": body["spec"] | {"nodeName": name}} for name in by_name]
    found = Original(
        server.original, [body], **{"service_name": "llm", "pods": pods, "nodes": by_name} | (original or {})
    )
    return finished_clone(server, found, cloned_template(server, found, 0, "copy"))


@pytest.mark.parametrize(
    ("nodes", "vllm", "selector"),
    [
        ([{PRODUCT: "L4"}, {PRODUCT: "A100"}, {PRODUCT: "L4"}], {}, {PRODUCT: "L4"}),
        ([{PRODUCT: "NVIDIA-L4", KARPENTER: "l4"}], {}, {KARPENTER: "l4"}),
        ([{INSTANCE: "g6.xlarge"}], {}, {INSTANCE: "g6.xlarge"}),
        ([{INSTANCE: "g6.xlarge"}], {"gpus": 4}, None),
        ([{PRODUCT: "L4"}], {"nodeSelector": {}}, None),
        ([{PRODUCT: "L4"}], {"gpuResource": "amd.com/gpu"}, None),
        ([{PRODUCT: "L4"}], {"podTemplate": {"spec": {"affinity": {"nodeAffinity": None}}}}, None),
        ([], {}, None),
    ],
)
def test_a_copy_stays_on_its_originals_gpu_type_unless_told_otherwise(nodes, vllm, selector):
    assert copy_of(template(), nodes, **vllm)["spec"].get("nodeSelector") == selector


def test_pods_from_before_a_move_to_another_pool_do_not_choose_the_gpu_type():
    old, moved = template(), template()
    old["spec"] |= {"nodeName": "node-0", "nodeSelector": {"pool": "small"}}
    moved["spec"]["nodeSelector"] = {"pool": "large"}
    assert copy_of(moved, [{PRODUCT: "L4"}], {"pods": [old]})["spec"]["nodeSelector"] == {"pool": "large"}


def with_claim(path, storage_class, mode="ReadWriteOnce", container=None, **vllm):
    body = template(volumeMounts=[{"name": "data", "mountPath": path}], **container or {})
    body["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    size = {"requests": {"storage": "9Gi"}}
    claim = {"accessModes": [mode], "storageClassName": "c", "volumeMode": "Filesystem", "resources": size}
    original = {"claims": {"data": {"spec": claim}}, "storage_classes": {"c": storage_class}}
    spec = copy_of(body, original=original, **vllm)["spec"]
    [volume] = spec["volumes"]
    if "ephemeral" in volume:
        return "copied" if "dataSource" in volume["ephemeral"]["volumeClaimTemplate"]["spec"] else "new"
    if "emptyDir" in volume:
        return "emptyDir"
    return "same node" if "node-0" in str(spec.get("affinity")) else "shared"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((CACHE, CSI), "new"),
        ((CACHE, LOCAL), "new"),
        ((CACHE, CSI | {"reclaimPolicy": "Retain"}), "emptyDir"),
        ((CACHE, {}), "emptyDir"),
        ((CACHE, CSI, "ReadWriteMany"), "shared"),
        (("/data", CSI, "ReadWriteOnce", {"env": [{"name": "HF_HOME", "value": "/data/hf"}]}), "new"),
        ((CACHE, CSI, "ReadWriteOnce", {"env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]}), "copied"),
        ((CACHE, CSI, "ReadWriteOnce", {"args": [f"{CACHE}/qwen"]}), "copied"),
        (("/models", CSI, "ReadWriteOncePod"), "copied"),
        (("/models", CSI | {"reclaimPolicy": "Retain"}), "same node"),
        (("/models", LOCAL), "same node"),
    ],
)
def test_a_copy_never_waits_for_a_claim_that_another_node_has(arguments, expected):
    assert with_claim(*arguments) == expected


def test_a_claim_that_can_be_neither_shared_nor_copied_is_named_and_can_be_replaced():
    for mode, vllm in [("ReadWriteOncePod", {}), ("ReadWriteOnce", {"nodeSelector": {"pool": "other"}})]:
        with pytest.raises(BadInput, match=r"StatefulSet llm holds the claim data on node node-0.*vllm\.podTemplate"):
            with_claim("/models", LOCAL, mode, **vllm)
        replaced = {"spec": {"volumes": [{"name": "data", "emptyDir": {}}]}}
        assert with_claim("/models", LOCAL, mode, podTemplate=replaced, **vllm) != "same node"


def test_a_copy_that_would_join_production_is_refused():
    with pytest.raises(BadInput, match=r"names its own pod llm-0\.llm"):
        copy_of(template(args=["--master-addr=llm-0.llm.prod.svc"]))
    with pytest.raises(BadInput, match="Dynamo"):
        copy_of(template({"nvidia.com/dynamo-component-type": "worker"}))
    assert copy_of(template(args=["--served-model-name=llm-2.5"]))


def with_pod_fields(body, **fields):
    return body | {"spec": body["spec"] | fields}


def test_a_copy_shares_neither_productions_devices_nor_its_cache_server():
    with pytest.raises(BadInput, match="ResourceClaim gpu-0"):
        copy_of(with_pod_fields(template(), resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu-0"}]))
    assert copy_of(with_pod_fields(template(), resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "one"}]))
    with pytest.raises(BadInput, match="LMCACHE_REMOTE_URL"):
        copy_of(template(env=[{"name": "LMCACHE_REMOTE_URL", "value": "lm://cache:81"}]))


def test_a_copy_has_neither_productions_priority_nor_its_controller_nor_its_address():
    body = template({"app": "llm"}, env=[{"name": "LMCACHE_ENABLE_CONTROLLER", "value": "True"}])
    spec = copy_of(with_pod_fields(body, priorityClassName="production", hostNetwork=True))["spec"]
    assert "priorityClassName" not in spec
    assert spec["containers"][0]["env"] == [{"name": "LMCACHE_ENABLE_CONTROLLER", "value": "False"}]
    [term] = spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term == {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "llm"}}}


@pytest.mark.parametrize(
    ("labels", "container", "port"),
    [
        ({}, {"args": ["--port", "8081", "--kv-port=5"]}, 8081),
        ({}, {"command": ["sh", "-c", "vllm serve m --port=8082"]}, 8082),
        ({}, {"readinessProbe": {"tcpSocket": {"port": 8083}}}, 8083),
        ({"serving.kserve.io/inferenceservice": "llm"}, {}, 8080),
        ({}, {}, 8000),
    ],
)
def test_a_port_that_is_not_declared_is_found(labels, container, port):
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "server", **container}]}}
    assert container_port(pod) == port


def test_a_copy_reads_the_labels_that_it_lost_and_registers_under_no_name_of_productions():
    names = {"SIZE": "size", "RANK": "leaderworkerset.sigs.k8s.io/worker-index"}
    env = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{key}']"}}}
        for name, key in names.items()
    ]
    copy = copy_of(template({"size": "8b"}, {"dapr.io/app-id": "llm", "gke-gcsfuse/volumes": "true"}, env=env))
    assert variables(copy) == {"SIZE": "8b", "RANK": "0"}
    assert copy["metadata"] == {"labels": {}, "annotations": {"gke-gcsfuse/volumes": "true"}}


@pytest.mark.parametrize(
    ("labels", "role"),
    [
        ({"llm-d.ai/role": "prefill"}, "Prefill"),
        ({"llm-d.ai/role": "prefill-decode"}, None),
        ({"llm-d.ai/role": "both"}, None),
        ({"nvidia.com/dynamo-component-type": "worker", "nvidia.com/dynamo-sub-component-type": "decode"}, "Decode"),
        ({"model": "llama-prefill"}, "Prefill"),
        ({"model": "decoder-7b"}, None),
    ],
)
def test_the_common_stacks_labels_give_a_role_unless_the_user_names_others(labels, role):
    assert role_of(template(labels), None) == role
    assert role_of(template(labels | {"tier": "a"}), Roles(prefill={"tier": "a"}, decode={"tier": "b"})) == "Prefill"


def test_a_replica_of_split_serving_is_the_smallest_set_with_the_measured_ratio():
    def running(index, role, gpus):
        pod = template({"llm-d.ai/role": role}, gpus=gpus)
        return {
            "metadata": pod["metadata"] | {"name": f"{role}-{index}"},
            "spec": pod["spec"] | {"nodeName": "n"},
            "status": {},
        }

    pods = [*(running(index, "prefill", 1) for index in range(4)), *(running(index, "decode", 8) for index in range(2))]
    setup = Setup.model_validate_json(setup_of(pods, [], None).model_dump_json())
    assert (setup.replicas, setup.gpus_per_replica, setup.pods_per_replica) == (2, 10, {"Prefill": 2, "Decode": 1})
    six_pods = dict.fromkeys(["atSeconds", "sentPerSecond", "failedPerSecond", "outputTokensPerSecond", "inFlight"], 0)
    assert replicas_of(stage(timeline=[six_pods | {"replicas": 6}]), setup) == 2
