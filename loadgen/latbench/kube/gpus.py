"""Which extended resources are GPUs, and which node labels name one. Other accelerators count as GPUs."""

import re
from collections.abc import Mapping

INSTANCE_TYPE_LABEL = "node.kubernetes.io/instance-type"
# Most exact first.
GPU_PRODUCT_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "gpu.nvidia.com/model",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
)
# Only known names count: the same vendors offer network adapters, GPU memory and shares of cores as resources too.
_GPU_RESOURCES = (
    r"[^/]+/gpu",
    r"nvidia\.com/(mig-.+|pgpu|vgpu)",
    r"amd\.com/[sdtqc]px_nps\d",
    r"gpu\.intel\.com/(i915|xe)",
    r"habana\.ai/gaudi",
    r"aws\.amazon\.com/neuron(device|core)?",
    r"google\.com/tpu",
)
# NVIDIA's device plugin can add `.shared` to the name of a time-sliced GPU or MIG profile.
_GPU_RESOURCE = re.compile(rf"({'|'.join(_GPU_RESOURCES)})(\.shared)?")
_NEURON = "aws.amazon.com/neuron"
OTHER_VENDORS = ("amd.com", "gpu.intel.com", "habana.ai", "aws.amazon.com", "google.com")
"""Not NVIDIA. A resource of any further name may be one of NVIDIA's GPUs, renamed."""


def vendor_of(resource: str) -> str:
    return resource.partition("/")[0]


def gpu_counts(resources: Mapping[str, object], gpu_resource: str | None = None) -> dict[str, int]:
    """The GPUs among a container's limits or a node's allocatable resources. `gpu_resource` is one more name."""
    counts = {
        name: int(str(quantity))
        for name, quantity in resources.items()
        if (name == gpu_resource or _GPU_RESOURCE.fullmatch(name)) and str(quantity).isdecimal()
    }
    if counts.get(_NEURON):
        # A node offers the same chips under each of Neuron's names.
        counts = {name: count for name, count in counts.items() if name == _NEURON or not name.startswith(_NEURON)}
    return {name: count for name, count in counts.items() if count}
