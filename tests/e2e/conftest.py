"""Run by tests/cluster/run.sh, which has installed the chart and Prometheus."""

import os

import pytest

from latbench.kube.api import Api
from support.deployed import Playground, shell


@pytest.fixture(scope="session")
def api():
    if "E2E_DEPLOYED" not in os.environ:
        pytest.exit("run these with `make e2e`; they never use your current kubeconfig", returncode=2)
    return Api.connect(os.environ["KUBECONFIG"])


@pytest.fixture
def ns(api):
    playground = Playground(api, security="baseline")
    yield playground
    print(shell("kubectl", "get", "lb,pods", "-o", "wide", "-n", playground.name))
    print(shell("kubectl", "logs", "-n", "latbench", "deployment/latbench-operator", "--tail=12"))
    playground.kubectl("delete", "lbs,lb,deployments", "--all", "--wait=false")
    api.delete(playground.body)


@pytest.fixture
def gpu_pools(api):
    products = {node["metadata"]["labels"].get("nvidia.com/gpu.product") for node in api.find("Node", None)}
    if not products >= {"NVIDIA-A100-SXM4-80GB", "NVIDIA-H100-80GB-HBM3"}:
        pytest.skip("this cluster lacks the test cluster's two GPU pools")
