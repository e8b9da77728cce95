"""A managed server on the clouds' nodes."""

import pytest

from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec
from latbench.result.run import Fault, TargetResult
from latbench.result.server import ServerFigures
from latbench_operator.benchmark.hosts import name_mesh, note_small_node
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import ChildNames
from latbench_operator.pods.setup import setup_of

BENCHMARK = {
    "apiVersion": "v",
    "kind": "k",
    "metadata": {"name": "b", "namespace": "n", "uid": "u"},
    "spec": {"run": 1},
}
MESHED = {"spec": {"containers": [{"name": "vllm"}], "initContainers": [{"name": "istio-proxy"}]}}


def server(**vllm):
    spec = parse_spec({"targets": [{"name": "t", "vllm": {"model": "m", **vllm}}]})
    return server_pods(ChildNames(BENCHMARK, "t"), spec, spec.targets[0].managed, None)[0]


def test_karpenter_is_asked_for_a_node_with_enough_cpus_and_no_other_cluster_sees_its_label():
    pod = server(gpus=2, nodeSelector={"karpenter.k8s.aws/instance-gpu-name": "l4"})
    [preferred] = pod["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    more_than_seven = {"key": "karpenter.k8s.aws/instance-cpu", "operator": "Gt", "values": ["7"]}
    assert preferred["preference"]["matchExpressions"] == [more_than_seven]
    assert "affinity" not in server(nodeSelector={"cloud.google.com/gke-accelerator": "nvidia-l4"})["spec"]


def test_a_mig_profile_tolerates_the_taint_of_whole_gpus():
    tolerations = server(gpuResource="nvidia.com/mig-1g.10gb")["spec"]["tolerations"]
    assert [toleration["key"] for toleration in tolerations] == ["nvidia.com/mig-1g.10gb", "nvidia.com/gpu"]


def test_another_vendors_gpu_never_gets_the_cuda_image():
    assert "rocm" in server(gpuResource="amd.com/gpu")["spec"]["containers"][0]["image"]
    assert server(gpuResource="habana.ai/gaudi", image="gaudi:1")["spec"]["containers"][0]["image"] == "gaudi:1"
    with pytest.raises(BadInput, match=r"set vllm\.image"):
        server(gpuResource="habana.ai/gaudi")


def test_a_managed_servers_port_bypasses_istios_sidecar():
    assert server()["metadata"]["annotations"]["traffic.sidecar.istio.io/excludeInboundPorts"] == "8000"


@pytest.mark.parametrize(("cpus", "kinds"), [("4", ["FewCpus"]), ("6", [])])
def test_the_machine_is_recorded_and_one_with_too_few_cpus_is_noted(cpus, kinds):
    pod = server() | {"status": {}}
    pod["spec"]["nodeName"] = "node"
    node = {"metadata": {"labels": {"node.kubernetes.io/instance-type": "g6"}}, "status": {"capacity": {"cpu": cpus}}}
    note_small_node(target := TargetResult(name="t", setup=setup_of([pod], [node], None)))
    assert (target.setup.instance_type, target.setup.node_cpus) == ("g6", int(cpus))
    assert [problem.kind for problem in target.problems] == kinds


def test_the_mesh_is_named_where_a_pod_with_a_sidecar_could_not_be_reached():
    failed = TargetResult(name="t", error=Fault(reason="PreflightFailed", message="connection reset " * 99))
    name_mesh(failed, [server()], is_sent_to_pods=True)
    assert "Istio" not in failed.error.message
    name_mesh(failed, [MESHED], is_sent_to_pods=True)
    assert failed.error.message.endswith("PERMISSIVE)") and "connection reset" in failed.error.message
    unscraped = TargetResult(name="t", server=ServerFigures(missing="HTTP 503"))
    name_mesh(unscraped, [MESHED], is_sent_to_pods=False)
    assert [problem.kind for problem in unscraped.problems] == ["MeshSidecar"]
