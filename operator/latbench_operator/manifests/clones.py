"""Makes the pod template of a workload's copy, which runs on the same GPU type and gets no production traffic."""

import re
from collections import Counter

from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.kube.gpus import GPU_PRODUCT_LABELS, INSTANCE_TYPE_LABEL
from latbench.spec.managed import ManagedServer
from latbench_operator.manifests.clone_volumes import volume_changes
from latbench_operator.manifests.overlay import overlay
from latbench_operator.names import label
from latbench_operator.pods.original import KSERVE_CONTAINER, KSERVE_LABEL, Original
from latbench_operator.pods.roles import DYNAMO_COMPONENT, LWS_GROUP_INDEX, LWS_NAME, LWS_WORKER_INDEX, has_gpus
from latbench_operator.pods.state import container_port, main_container
from latbench_operator.pods.variables import command_words, is_switched_on, literal_values

# Any other label could be one by which a Service, an InferencePool or a router selects production's pods.
_WEBHOOK_LABELS = (
    "azure.workload.identity/use",
    "sidecar.istio.io/inject",
    "istio.io/rev",
    "istio.io/dataplane-mode",
    "kuma.io/sidecar-injection",
    "internal.serving.kserve.io/localmodel",
)
# These would register the copy under production's name, or have it wait for a group that it is not part of.
_DROPPED_ANNOTATIONS = (
    "dapr.io/",
    "consul.hashicorp.com/",
    "kueue.x-k8s.io/",
    "leaderworkerset.sigs.k8s.io/",
    "scheduling.k8s.io/group-name",
)
_DROPPED_FIELDS = (
    "readinessGates",  # No controller would open them.
    "hostname",
    "subdomain",
    # With production's priority, the copy could evict other pods, and production could not take its GPUs back.
    "priorityClassName",
    "priority",
    "preemptionPolicy",
)
_LMCACHE_CONTROLLER, _LMCACHE_SERVER = "LMCACHE_ENABLE_CONTROLLER", "LMCACHE_REMOTE_URL"
_KNATIVE_SIDECAR = "queue-proxy"
_LABEL_REFERENCE = re.compile(r"metadata\.labels\['(.+)'\]")
_GPU_MEMORY_LABELS = ("karpenter.k8s.aws/instance-gpu-memory", "eks.amazonaws.com/instance-gpu-memory")
# A cloud's own labels come first, as an autoscaler knows them before it has started a node.
_GPU_TYPE_LABELS = sorted(GPU_PRODUCT_LABELS, key=lambda key: "nvidia.com/" in key or "amd.com/" in key)


def _placement(pod: Object) -> tuple[dict[str, str], Object | None]:
    return pod["spec"].get("nodeSelector", {}), pod["spec"].get("affinity", {}).get("nodeAffinity")


def _gpu_type(server: ManagedServer, node: Object) -> dict[str, str]:
    """The labels of a node's GPU type. Where it has none, its machine type stands in, unless `gpus` is set."""
    labels = node["metadata"].get("labels", {})
    keys = [key for key in _GPU_TYPE_LABELS if key in labels][:1] or ([] if server.gpus else [INSTANCE_TYPE_LABEL])
    return {key: labels[key] for key in (*keys, *_GPU_MEMORY_LABELS) if key in labels}


def _same_gpu_type(server: ManagedServer, original: Original, template: Object) -> dict[str, str]:
    """A node selector for the GPU type that most of the original's pods run on. Empty if the spec chooses the nodes."""
    users_spec = (server.pod_template or {}).get("spec") or {}
    is_chosen = users_spec.keys() & {"nodeSelector", "nodeName"} or "nodeAffinity" in (users_spec.get("affinity") or {})
    if server.node_selector is not None or server.gpu_resource or is_chosen or not has_gpus(template):
        return {}
    selector, affinity = _placement(template)
    types: Counter[tuple[tuple[str, str], ...]] = Counter()
    for pod in original.pods:
        # In a rollout to other nodes, the old pods say nothing about the template.
        is_current = selector.items() <= _placement(pod)[0].items() and affinity in (None, _placement(pod)[1])
        if is_current and has_gpus(pod) and (node := original.nodes.get(pod["spec"]["nodeName"])):
            types[tuple(_gpu_type(server, node).items())] += 1
    return dict(max(sorted(types), key=types.__getitem__, default=()))


def _with_label_values(container: Object, labels: dict[str, str]) -> Object:
    """A variable that reads one of the pod's labels gets the value, since the copy does not have the label."""
    env = []
    for variable in container.get("env", []):
        reference = _LABEL_REFERENCE.fullmatch(variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", ""))
        if reference and reference[1] in labels:
            env.append({"name": variable["name"], "value": labels[reference[1]]})
        else:
            env.append(variable)
    return container | {"env": env}


def _kserve_changes(server: ManagedServer, template: Object, name: str) -> Object:
    """KServe's webhook fetches the model for any pod that has its label. The value is the copy's own."""
    # KServe's own server would otherwise put the API under /openai.
    container: Object = {"name": server.launch.container, "env": [{"name": "KSERVE_OPENAI_ROUTE_PREFIX", "value": ""}]}
    if any(sidecar["name"] == _KNATIVE_SIDECAR for sidecar in template["spec"]["containers"]):
        # Knative has handed the readiness probe and the wait before stopping to its sidecar, which the copy lacks.
        probe = {"tcpSocket": {"port": container_port(template)}, "periodSeconds": 1}
        container |= {"lifecycle": None, "readinessProbe": main_container(template).get("readinessProbe", probe)}
    return {"metadata": {"labels": {KSERVE_LABEL: name}}, "spec": {"containers": [container]}}


def _apart_from_original(template: Object) -> Object:
    """On the host's network and the original's node, the copy's address would be production's."""
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = template["spec"].get("affinity", {}).get("podAntiAffinity", {}).get(required, [])
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": template["metadata"]["labels"]}}
    return {"spec": {"affinity": {"podAntiAffinity": {required: [*terms, term]}}}}


def cloned_template(server: ManagedServer, original: Original, member: int, name: str) -> Object:
    """`member` is the pod's place in its group, and `name` stands for the copy where the original's name would."""
    template = original.templates[member]
    if label(template, DYNAMO_COMPONENT):
        raise BadInput(
            f"{original.workload} is part of a Dynamo graph, whose router would find a copy and send it production's"
            " requests; measure the graph through its frontend, with service and podSelector"
        )
    metadata, main = template["metadata"], main_container(template)
    labels = metadata.get("labels", {})
    given_by_controller = {
        LWS_NAME: name,
        LWS_GROUP_INDEX: "0",
        LWS_WORKER_INDEX: str(member),
        "apps.kubernetes.io/pod-index": str(member),
    }
    readable = labels | given_by_controller
    containers = [
        _with_label_values(container, readable) | ({"name": server.launch.container} if container is main else {})
        for container in template["spec"]["containers"]
        if container["name"] != _KNATIVE_SIDECAR
    ]
    init_containers = [_with_label_values(one, readable) for one in template["spec"].get("initContainers", [])]
    annotations = metadata.get("annotations", {}).items()
    clone = {
        "metadata": {
            "labels": {key: labels[key] for key in _WEBHOOK_LABELS if key in labels},
            "annotations": {key: value for key, value in annotations if not key.startswith(_DROPPED_ANNOTATIONS)},
        },
        "spec": template["spec"] | {"containers": containers, "initContainers": init_containers},
    }
    changes: Object = dict.fromkeys(_DROPPED_FIELDS) | {"terminationGracePeriodSeconds": 10}
    if is_switched_on(main, _LMCACHE_CONTROLLER):  # The copy would register with production's router.
        controller_off = {"name": _LMCACHE_CONTROLLER, "value": "False"}
        changes["containers"] = [{"name": server.launch.container, "env": [controller_off]}]
    if server.node_selector is not None:
        changes |= {"nodeSelector": None, "nodeName": None, "affinity": {"nodeAffinity": None}}
    if gpu_type := _same_gpu_type(server, original, template):
        changes["nodeSelector"] = gpu_type
    kserve = _kserve_changes(server, template, name) if KSERVE_LABEL in labels else None
    apart = _apart_from_original(template) if template["spec"].get("hostNetwork") and labels else None
    return overlay(clone, {"spec": changes}, volume_changes(server, original, template), kserve, apart)


def _named_claims(pod: Object) -> set[str]:
    return {
        claim["resourceClaimName"] for claim in pod["spec"].get("resourceClaims", []) if "resourceClaimName" in claim
    }


def _refuse_if_shared(server: ManagedServer, original: Original, pod: Object) -> None:
    engine = server.launch.name
    cache_server = literal_values(main_container(pod)).get(_LMCACHE_SERVER)
    for template in original.templates:
        if claims := _named_claims(pod) & _named_claims(template):
            raise BadInput(
                f"{original.workload} names the ResourceClaim {min(claims)}, so a copy would run on production's own"
                f" devices; give it resourceClaims of its own in {engine}.podTemplate"
            )
        if cache_server and cache_server == literal_values(main_container(template)).get(_LMCACHE_SERVER):
            raise BadInput(
                f"{original.workload} keeps its KV cache on a server, from which a copy would evict production's"
                f" entries; set {_LMCACHE_SERVER} in {engine}.env to another server, or measure it as a service target"
            )


def finished_clone(server: ManagedServer, original: Original, pod: Object) -> Object:
    """The last step, after the user's changes. Raises BadInput if the pod would join the original, or share with it."""
    _refuse_if_shared(server, original, pod)
    if original.service_name:
        address = re.compile(rf"{re.escape(original.workload.name)}(-\d+)+\.{re.escape(original.service_name)}\b")
        main = main_container(pod)
        if found := address.search(" ".join([*command_words(main), *literal_values(main).values()])):
            raise BadInput(
                f"{original.workload} names its own pod {found[0]}, so a copy would join production; change that in"
                f" {server.launch.name}.env or podTemplate, or measure it as a service target"
            )
    if not label(pod, KSERVE_LABEL):
        return pod
    # KServe's webhook finds the container by this name.
    containers = [
        container | {"name": KSERVE_CONTAINER} if container["name"] == server.launch.container else container
        for container in pod["spec"]["containers"]
    ]
    return pod | {"spec": pod["spec"] | {"containers": containers}}
