"""The manifests of a target's coordinator and workers."""

from latbench.driver import RunConfig
from latbench.kube.api import Object
from latbench.kube.channel import COORDINATOR_PORT
from latbench.kube.gpus import GPU_PRODUCT_LABELS
from latbench.plan import sizing
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Target
from latbench_operator.manifests.archive_access import access
from latbench_operator.manifests.mounts import CONTAINER, ca_mount, data_mount
from latbench_operator.manifests.overlay import make_pod
from latbench_operator.manifests.security import network_policy, rbac
from latbench_operator.names import ChildNames, Component
from latbench_operator.settings import Settings

_KEY_VARIABLE = "LATBENCH_API_KEY"
_OFF_GPU_NODES = [
    {"key": "nvidia.com/gpu.present", "operator": "NotIn", "values": ["true"]},
    *({"key": key, "operator": "DoesNotExist"} for key in (*GPU_PRODUCT_LABELS, "kubernetes.azure.com/accelerator")),
]
_POD = {
    "metadata": {
        "annotations": {
            # A mesh cannot route Locust's own protocol to a bare pod address.
            "traffic.sidecar.istio.io/excludeInboundPorts": str(COORDINATOR_PORT),
            "traffic.sidecar.istio.io/excludeOutboundPorts": str(COORDINATOR_PORT),
            "config.linkerd.io/opaque-ports": str(COORDINATOR_PORT),
        }
    },
    "spec": {
        "affinity": {
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {
                    "nodeSelectorTerms": [{"matchExpressions": _OFF_GPU_NODES}]
                }
            }
        },
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "tmp", "emptyDir": {}}],
        "containers": [
            {
                "name": CONTAINER,
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
                "securityContext": {
                    "allowPrivilegeEscalation": False,
                    "readOnlyRootFilesystem": True,
                    "capabilities": {"drop": ["ALL"]},
                },
            }
        ],
    },
}


def assign(spec: BenchmarkSpec, target: Target, settings: Settings) -> RunConfig:
    workers = sizing.workers_for(spec)
    headers = [header.name for header in target.headers or [] if header.value_from]
    return RunConfig(
        spec=spec,
        target=target.name,
        workers=min(workers, settings.limits.workers or workers),
        key_variable=_KEY_VARIABLE if target.api_key else None,
        header_variables={name: f"LATBENCH_HEADER_{index}" for index, name in enumerate(headers)},
        ca_file=ca_mount(target).location,
        data_file=data_mount(spec).location,
        managed=bool(target.vllm),
        most_rate=settings.limits.rate,
        most_concurrency=settings.limits.concurrency,
    )


def _secret_variables(assignment: RunConfig) -> list[Object]:
    target = assignment.target_spec
    credentials = {assignment.header_variables.get(header.name): header.value_from for header in target.headers or []}
    return [
        {"name": variable, "valueFrom": {"secretKeyRef": credential.secret_key_ref.model_dump()}}
        for variable, credential in (credentials | {assignment.key_variable: target.api_key}).items()
        if credential and credential.secret_key_ref
    ]


def _for_role(template: Object | None, role: Component) -> Object | None:
    """A container named coordinator, worker or archiver shapes the main container of those pods alone."""
    if not template or not (containers := template.get("spec", {}).get("containers")):
        return template
    shared = [
        container for container in containers if container.get("name") not in ("coordinator", "worker", "archiver")
    ]
    own = [container | {"name": CONTAINER} for container in containers if container.get("name") == role]
    return template | {"spec": template["spec"] | {"containers": shared + own}}


def own_pod(
    child: Object, role: Component, spec: BenchmarkSpec, settings: Settings, deadline_s: float, *templates: Object
) -> Object:
    """A pod of our image, with the administrator's and the benchmark's podTemplate laid over it."""
    container = {"name": CONTAINER, "image": settings.image, "imagePullPolicy": settings.image_pull_policy}
    image = {"containers": [container], "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets]}
    users = [_for_role(template, role) for template in (settings.pod_template, spec.pod_template)]
    return make_pod(child, deadline_s, _POD, {"spec": image}, *templates, *users)


def _pod(
    child: Object, role: Component, assignment: RunConfig, settings: Settings, args: list[str], *templates: Object
) -> Object:
    container = {
        "name": CONTAINER,
        "args": args,
        "env": _secret_variables(assignment),
        "resources": {"requests": sizing.WORKER_REQUESTS if role == "worker" else sizing.COORDINATOR_REQUESTS},
    }
    # The pods may have to sit out every other target's run before their own.
    deadline_s = len(assignment.spec.targets) * (sizing.longest_s(assignment.spec) + 3600)
    own: list[Object] = [{"spec": {"containers": [container]}}, ca_mount(assignment.target_spec).template, *templates]
    return own_pod(child, role, assignment.spec, settings, deadline_s, *own)


def _records(benchmark: Object, spec: BenchmarkSpec) -> Object:
    if not (spec.archive and spec.archive.records):
        return {}
    # A pod that has one claim as two volumes may never start.
    read, written = (file := spec.data_file) and file.persistent_volume_claim, spec.archive.persistent_volume_claim
    shared = read and written and read.claim_name == written.claim_name
    return access(benchmark, spec.archive, CONTAINER, "data" if shared else "archive")


def worker(
    child_names: ChildNames, assignment: RunConfig, settings: Settings, index: int, coordinator_ip: str
) -> Object:
    child = child_names.child("Pod", "worker", f"worker-{index}")
    no_token = {"spec": {"automountServiceAccountToken": False}}
    return _pod(child, "worker", assignment, settings, ["pod-worker", coordinator_ip, str(COORDINATOR_PORT)], no_token)


def coordinator(child_names: ChildNames, assignment: RunConfig, settings: Settings, link: Object) -> list[Object]:
    """The coordinator's pod, after its rights and its fence. The link owns those, so they go when it does."""
    spec, config_maps = assignment.spec, [child_names.name("link"), child_names.name("measurements")]
    account = {"spec": {"serviceAccountName": child_names.name("coordinator"), "automountServiceAccountToken": True}}
    templates = account, data_mount(spec).template, _records(child_names.benchmark, spec)
    args = ["coordinator", child_names.namespace, *config_maps]
    pod = _pod(child_names.child("Pod", "coordinator"), "coordinator", assignment, settings, args, *templates)
    network_policies = [network_policy(child_names, link)] if settings.network_policy else []
    return [*rbac(child_names, pod["spec"].get("serviceAccountName"), config_maps, link), *network_policies, pod]
