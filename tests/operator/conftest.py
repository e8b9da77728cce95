import platform
import sys

import pytest

from support.cluster import Namespace
from support.control_plane import ControlPlane
from support.stage_hand import GPU_NODE

VALUES = {"limits": {"rate": 100, "workers": 4}, "loadPods": {"schedulingTimeout": "3s"}}


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the pinned kube-apiserver and etcd are for Linux on x86-64")
    with ControlPlane(tmp_path_factory.mktemp("plane")) as started:
        started.start().api.create({"kind": "Node", "metadata": {"name": "gpu-node", "labels": GPU_NODE}})
        yield started


@pytest.fixture(scope="module")
def operator(plane):
    with plane.operator(VALUES) as process:
        yield process


@pytest.fixture
def bare(plane):
    """A namespace, with no operator unless the test starts one. It enforces the restricted Pod Security level."""
    log = plane.folder / "operator.log"
    log.write_text("")
    yield Namespace(plane.api)
    print(log.read_text())
    plane.kubectl("delete", "latbench", "--all", "--all-namespaces", "--wait=false")


@pytest.fixture
def ns(bare, operator):
    return bare
