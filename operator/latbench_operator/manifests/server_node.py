"""What a managed server needs from its node: CPUs, disk, a home folder, and an image for its GPUs."""

from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.kube.gpus import OTHER_VENDORS, vendor_of
from latbench.spec.managed import ManagedServer

_HOME = "/home/server"
# More than the 17Gi that Karpenter's default disk offers, which cannot hold the image. Two fit GKE's default disk.
_DISK = "20Gi"
# The label for a machine's CPUs, by the prefix of the labels of each provisioner that picks the cheapest machine.
_CPU_LABELS = {
    "karpenter.k8s.aws/": "karpenter.k8s.aws/instance-cpu",
    "eks.amazonaws.com/instance-": "eks.amazonaws.com/instance-cpu",
    "karpenter.azure.com/": "karpenter.azure.com/sku-cpu",
}


def busy_cores(gpus: int) -> int:
    """A server keeps a core busy for the API, one for the engine and one for each GPU."""
    return 2 + gpus


def min_node_cpus(gpus: int) -> int:
    """A cloud's CPU is a hyperthread, which is half a core."""
    return 2 * busy_cores(gpus)


def _large_node_preference(server: ManagedServer, gpus: int) -> Object:
    """Karpenter starts a preferred node if it may. A request for as many CPUs would shut out a fixed pool."""
    selected = server.node_selector or {}
    keys = [key for prefix, key in _CPU_LABELS.items() if any(label.startswith(prefix) for label in selected)]
    if not keys:
        return {}
    enough = {"key": keys[0], "operator": "Gt", "values": [str(min_node_cpus(gpus) - 1)]}
    preferred = [{"weight": 100, "preference": {"matchExpressions": [enough]}}]
    return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}}


def node_needs(server: ManagedServer) -> Object:
    """The part of a new server's template that fits it to a node. A clone keeps its original's."""
    gpus = server.gpus or 1
    container = {
        "name": server.launch.container,
        # A CPU limit would stall the server.
        "resources": {
            "requests": {"cpu": str(busy_cores(gpus)), "memory": f"{4 + 8 * gpus}Gi", "ephemeral-storage": _DISK}
        },
        # OpenShift runs a pod as a random user, who has no name and cannot write to the image's home folder.
        "env": [{"name": "HOME", "value": _HOME}, {"name": "USER", "value": "server"}],
        "volumeMounts": [{"name": "home", "mountPath": _HOME}],
    }
    volume = {"name": "home", "emptyDir": {}}
    return {"spec": {"containers": [container], "volumes": [volume], **_large_node_preference(server, gpus)}}


def gpu_tolerations(resource: str) -> list[Object]:
    """A node with MIG or shared GPUs is usually tainted as one with whole GPUs is."""
    return [{"key": key, "operator": "Exists"} for key in dict.fromkeys([resource, f"{vendor_of(resource)}/gpu"])]


def check_image(server: ManagedServer, image: str) -> None:
    """Raises BadInput if the default image, which is built for NVIDIA's GPUs, would get another vendor's."""
    if image == server.launch.image and vendor_of(server.gpu_resource or "") in OTHER_VENDORS:
        field = server.launch.container
        raise BadInput(
            f"{field}.gpuResource: the image {image} cannot use {server.gpu_resource}; set {field}.image to a build"
            " for that hardware"
        )
