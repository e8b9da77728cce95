"""Keeps a target's nodes and downloaded weights from one trial or round to the next.

A keeper is a small pod with no GPU on each node of the target's servers. An autoscaler does not remove its node.
It owns a volume, which the later servers on that node mount as their download cache.
"""

import math
from collections import Counter

from latbench.kube.api import Object
from latbench.spec.benchmark import GROUP, BenchmarkSpec
from latbench.spec.managed import ManagedServer
from latbench_operator.manifests.archive_access import IMAGE_GROUP_ID
from latbench_operator.manifests.clone_volumes import is_download_cache, is_offline
from latbench_operator.manifests.idle_stop import with_idle_stop
from latbench_operator.manifests.load_pods import latbench_pod
from latbench_operator.manifests.overlay import on_node, overlay
from latbench_operator.names import ChildNames, annotation, digest, name_of, owning_target
from latbench_operator.pods.state import LATBENCH_CONTAINER, gpu_count, is_ready, main_container
from latbench_operator.settings import Settings

_NODE = f"{GROUP}/node"
_GPUS = f"{GROUP}/gpus"
_VOLUME = "kept-weights"
_MOUNT_PATH = "/kept-weights"
_MAX_AGE_S = 7 * 24 * 3600
_USUAL_GPU_MEMORY_MIB = 96 << 10
_SMALL = {"cpu": "10m", "memory": "32Mi"}
_WRITABLE = {"fsGroup": IMAGE_GROUP_ID, "fsGroupChangePolicy": "OnRootMismatch"}
_WITHOUT_WEIGHTS = {"emptyDir", "secret", "configMap", "projected", "downwardAPI"}
"""The kinds of volume that cannot bring a model with them."""


def _gpus(pod: Object, server: ManagedServer) -> int:
    return gpu_count(main_container(pod), server.gpu_resource)


def _image_name(image: str) -> str:
    return image.rpartition("/")[2].partition("@")[0].partition(":")[0]


def downloads_weights(pod: Object, server: ManagedServer) -> bool:
    """Whether each new pod surely starts with an empty cache, so that another cache hides no model from it."""
    if is_offline(main_container(pod)):
        return False
    volumes = [volume for volume in pod["spec"].get("volumes", []) if volume["name"] != _VOLUME]
    is_new = [
        bool(_WITHOUT_WEIGHTS & volume.keys())
        or ("ephemeral" in volume and "dataSource" not in volume["ephemeral"]["volumeClaimTemplate"]["spec"])
        for volume in volumes
    ]
    # An init container may fetch the model, and an image other than the engine's may hold it.
    fetchers = [one for one in pod["spec"].get("initContainers", []) if one.get("restartPolicy") != "Always"]
    is_engines_image = _image_name(main_container(pod)["image"]) == _image_name(server.launch.image)
    has_empty_cache = is_engines_image or any(is_download_cache(pod, volume) for volume in volumes)
    return all(is_new) and not fetchers and has_empty_cache


def weights_volume(server: ManagedServer, pod: Object, storage_class: str, gpu_memory_mib: int | None) -> Object:
    """A model that is quantized as it loads can be twice as large as its GPUs' memory."""
    models = {server.model, *(server.tune.models or [] if server.tune else [])}
    size_mib = (len(models) + 1) * (server.gpus or _gpus(pod, server) or 1) * (gpu_memory_mib or _USUAL_GPU_MEMORY_MIB)
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": storage_class,
        "resources": {"requests": {"storage": f"{math.ceil(size_mib / 1024)}Gi"}},
    }
    return {"name": _VOLUME, "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}


def keeper_pods(
    child_names: ChildNames,
    spec: BenchmarkSpec,
    settings: Settings,
    server: ManagedServer,
    servers: list[Object],
    volume: Object | None,
) -> list[Object]:
    """One for each node of `servers`, which are the server's running pods."""
    gpus_by_node: Counter[str] = Counter()
    for pod in servers:
        gpus_by_node[pod["spec"]["nodeName"]] += _gpus(pod, server)
    container = {
        "name": LATBENCH_CONTAINER,
        "command": ["sleep", str(_MAX_AGE_S)],
        "resources": {"requests": _SMALL, "limits": _SMALL | {"cpu": "100m"}},
        "volumeMounts": [{"name": _VOLUME, "mountPath": _MOUNT_PATH}] if volume else [],
    }
    own = {
        "containers": [container],
        "tolerations": servers[0]["spec"].get("tolerations", []),
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        **({"volumes": [volume], "securityContext": _WRITABLE} if volume else {}),
    }
    # The templates for load pods place and size those, and not this one.
    unplaced = dict.fromkeys(["nodeSelector", "nodeName", "affinity", "topologySpreadConstraints"])
    unsized = {"containers": [{"name": LATBENCH_CONTAINER, "resources": None}]}
    pods = []
    for node, gpus in gpus_by_node.items():
        child = child_names.child("Pod", "keeper", f"keeper-{digest(node)[:5]}")
        pod = overlay(
            latbench_pod(child, "keeper", spec, settings, _MAX_AGE_S),
            {"spec": unplaced | unsized},
            {"metadata": {"annotations": {_NODE: node, _GPUS: str(gpus)}}, "spec": own},
            on_node(node, is_required=True),
        )
        pods.append(with_idle_stop(pod, child_names))
    return pods


def has_kept_weights(pod: Object) -> bool:
    return any(volume["name"] == _VOLUME for volume in pod["spec"].get("volumes", []))


def _beside(pod: Object, keeper: Object, server: ManagedServer) -> Object:
    """The node is required only for its volume, which is for the keeper's own target."""
    node, is_own = annotation(keeper, _NODE), owning_target(keeper) == owning_target(pod)
    if not (is_own and has_kept_weights(keeper) and downloads_weights(pod, server)):
        return overlay(pod, on_node(node, is_required=False))
    container = {
        "name": main_container(pod)["name"],
        "env": [{"name": "HF_HUB_CACHE", "value": _MOUNT_PATH}],
        "volumeMounts": [{"name": _VOLUME, "mountPath": _MOUNT_PATH}],
    }
    # Kubernetes names an ephemeral volume's claim after its pod and itself.
    volume = {"name": _VOLUME, "persistentVolumeClaim": {"claimName": f"{name_of(keeper)}-{_VOLUME}"}}
    context = {} if "fsGroup" in pod["spec"].get("securityContext", {}) else _WRITABLE
    changes = {"spec": {"containers": [container], "volumes": [volume], "securityContext": context}}
    return overlay(pod, changes, on_node(node, is_required=True))


def on_kept_nodes(pods: list[Object], keepers: list[Object], server: ManagedServer) -> list[Object]:
    """Gives each node as many GPUs' worth of the server's pods as it had before."""
    ready = sorted(filter(is_ready, keepers), key=name_of)
    free = {name_of(keeper): int(annotation(keeper, _GPUS) or 0) for keeper in ready}
    placed = []
    for pod in pods:
        keeper = next((keeper for keeper in ready if free[name_of(keeper)] >= _gpus(pod, server)), None)
        if keeper:
            free[name_of(keeper)] -= _gpus(pod, server)
        placed.append(_beside(pod, keeper, server) if keeper else pod)
    return placed
