"""What is known about the workload that a managed server is copied from."""

from dataclasses import dataclass, field

from latbench.kube.api import Object
from latbench.spec.managed import Workload
from latbench_operator.names import annotation

KSERVE_LABEL = "serving.kserve.io/inferenceservice"
KSERVE_CONTAINER = "kserve-container"
_KSERVE_STORAGE = "internal.serving.kserve.io/storage-initializer-sourceuri"


@dataclass(frozen=True)
class Original:
    workload: Workload
    templates: list[Object]
    """One for each pod of a replica. Only a LeaderWorkerSet has several, of which the first is the leader's."""
    service_name: str | None = None
    """The headless Service under which its pods have names."""
    pods: list[Object] = field(default_factory=list)
    """Those that have a node."""
    nodes: dict[str, Object] = field(default_factory=dict)
    """By name, the nodes of those pods. Empty if the operator may not read nodes."""
    claims: dict[str, Object] = field(default_factory=dict)
    """By name, the PersistentVolumeClaims that the templates use and that exist."""
    storage_classes: dict[str, Object] = field(default_factory=dict)
    """By name, the classes of those claims. Empty if the operator may not read them."""


def claim_of(volume: Object) -> str | None:
    name: str | None = volume.get("persistentVolumeClaim", {}).get("claimName")
    return name


def kserve_claim(template: Object) -> str | None:
    """The claim that KServe's webhook mounts for a storageUri of the form pvc://CLAIM/PATH."""
    uri = annotation(template, _KSERVE_STORAGE)
    return uri.split("/")[2] if uri.startswith("pvc://") else None


def claims_of(template: Object) -> set[str]:
    """The claims that a pod, or a pod made from a template, mounts."""
    return set(filter(None, [*map(claim_of, template["spec"].get("volumes", [])), kserve_claim(template)]))
