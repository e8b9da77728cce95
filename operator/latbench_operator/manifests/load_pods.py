"""The pods that run latbench's own image: a target's coordinator and workers, and a run's archiver."""

from latbench.archive import UPLOAD_S
from latbench.driver import RunConfig
from latbench.kube.api import Object
from latbench.kube.channel import COORDINATOR_PORT
from latbench.kube.gpus import GPU_PRODUCT_LABELS
from latbench.kube.storage import RESULT_KEY
from latbench.plan import sizing
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Target
from latbench_operator.manifests.archive_access import archive_template
from latbench_operator.manifests.mounts import ca_mount, data_mount
from latbench_operator.manifests.overlay import make_pod
from latbench_operator.manifests.security import network_policy, rbac
from latbench_operator.names import ChildNames, Component
from latbench_operator.pods.state import LATBENCH_CONTAINER
from latbench_operator.settings import Settings

MAX_ARCHIVING_S = UPLOAD_S + 300
_KEY_VARIABLE = "LATBENCH_API_KEY"
_NO_GPU_LABELS = [
    {"key": "nvidia.com/gpu.present", "operator": "NotIn", "values": ["true"]},
    *({"key": key, "operator": "DoesNotExist"} for key in (*GPU_PRODUCT_LABELS, "kubernetes.azure.com/accelerator")),
]
OFF_GPU_NODES = {"nodeSelectorTerms": [{"matchExpressions": _NO_GPU_LABELS}]}
_BASE_TEMPLATE = {
    "metadata": {
        "annotations": {
            # A mesh cannot route Locust's own protocol to a bare pod address.
            "traffic.sidecar.istio.io/excludeInboundPorts": str(COORDINATOR_PORT),
            "traffic.sidecar.istio.io/excludeOutboundPorts": str(COORDINATOR_PORT),
            "config.linkerd.io/opaque-ports": str(COORDINATOR_PORT),
        }
    },
    "spec": {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": OFF_GPU_NODES}},
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "tmp", "emptyDir": {}}],
        "containers": [
            {
                "name": LATBENCH_CONTAINER,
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


def run_config(spec: BenchmarkSpec, target: Target, settings: Settings) -> RunConfig:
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
        managed=bool(target.managed),
        max_rate=settings.limits.rate,
        max_concurrency=settings.limits.concurrency,
    )


def _secret_variables(config: RunConfig) -> list[Object]:
    target = config.target_spec
    credentials = {config.header_variables.get(header.name): header.value_from for header in target.headers or []}
    credentials[config.key_variable] = target.api_key
    return [
        {"name": variable, "valueFrom": {"secretKeyRef": credential.secret_key_ref.model_dump()}}
        for variable, credential in credentials.items()
        if credential and credential.secret_key_ref
    ]


def _for_role(template: Object | None, role: Component) -> Object | None:
    """In a user's template, a container named after a role applies only to the main container of that role's pods."""
    containers = (template or {}).get("spec", {}).get("containers")
    if not template or not containers:
        return template
    roles = ("coordinator", "worker", "archiver")
    shared = [container for container in containers if container.get("name") not in roles]
    own = [container | {"name": LATBENCH_CONTAINER} for container in containers if container.get("name") == role]
    return template | {"spec": template["spec"] | {"containers": shared + own}}


def latbench_pod(
    child: Object, role: Component, spec: BenchmarkSpec, settings: Settings, deadline_s: float, *templates: Object
) -> Object:
    """A pod of latbench's image. The administrator's podTemplate overrides `templates`, and the benchmark's that."""
    container = {"name": LATBENCH_CONTAINER, "image": settings.image, "imagePullPolicy": settings.image_pull_policy}
    image = {"containers": [container], "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets]}
    user_templates = [_for_role(template, role) for template in (settings.pod_template, spec.pod_template)]
    return make_pod(child, deadline_s, _BASE_TEMPLATE, {"spec": image}, *templates, *user_templates)


def _load_pod(
    child: Object, role: Component, config: RunConfig, settings: Settings, args: list[str], *templates: Object
) -> Object:
    container = {
        "name": LATBENCH_CONTAINER,
        "args": args,
        "env": _secret_variables(config),
        "resources": {"requests": sizing.WORKER_REQUESTS if role == "worker" else sizing.COORDINATOR_REQUESTS},
    }
    # The pods may have to wait through every other target's run before their own.
    deadline_s = len(config.spec.targets) * (sizing.longest_s(config.spec) + 3600)
    own: list[Object] = [{"spec": {"containers": [container]}}, ca_mount(config.target_spec).template, *templates]
    return latbench_pod(child, role, config.spec, settings, deadline_s, *own)


def _records_template(benchmark: Object, spec: BenchmarkSpec) -> Object:
    """Lets the coordinator write the records of single requests to the archive."""
    if not (spec.archive and spec.archive.records):
        return {}
    data_claim = spec.data_file.persistent_volume_claim if spec.data_file else None
    archive_claim = spec.archive.persistent_volume_claim
    # A pod that has one claim as two volumes may never start.
    is_same_claim = data_claim and archive_claim and data_claim.claim_name == archive_claim.claim_name
    return archive_template(benchmark, spec.archive, "data" if is_same_claim else "archive")


def worker(child_names: ChildNames, config: RunConfig, settings: Settings, index: int, coordinator_ip: str) -> Object:
    child = child_names.child("Pod", "worker", f"worker-{index}")
    no_token = {"spec": {"automountServiceAccountToken": False}}
    return _load_pod(child, "worker", config, settings, ["pod-worker", coordinator_ip, str(COORDINATOR_PORT)], no_token)


def coordinator(child_names: ChildNames, config: RunConfig, settings: Settings, channel: Object) -> list[Object]:
    """The coordinator's RBAC objects, NetworkPolicy and pod. The channel's ConfigMap owns all but the pod."""
    spec, config_maps = config.spec, [child_names.name("link"), child_names.name("measurements")]
    account = {"spec": {"serviceAccountName": child_names.name("coordinator"), "automountServiceAccountToken": True}}
    templates = account, data_mount(spec).template, _records_template(child_names.benchmark, spec)
    args = ["coordinator", child_names.namespace, *config_maps]
    pod = _load_pod(child_names.child("Pod", "coordinator"), "coordinator", config, settings, args, *templates)
    network_policies = [network_policy(child_names, channel)] if settings.network_policy else []
    return [*rbac(child_names, pod["spec"].get("serviceAccountName"), config_maps, channel), *network_policies, pod]


def archiver(child_names: ChildNames, spec: BenchmarkSpec, settings: Settings, result_config_maps: list[str]) -> Object:
    """The result is mounted, so the pod needs no token."""
    assert spec.archive
    parts = [
        {"configMap": {"name": name, "items": [{"key": RESULT_KEY, "path": str(index)}]}}
        for index, name in enumerate(result_config_maps)
    ]
    container = {
        "name": LATBENCH_CONTAINER,
        "args": ["archiver", *(f"/mnt/result/{index}" for index in range(len(parts)))],
        "volumeMounts": [{"name": "result", "mountPath": "/mnt/result"}],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
    }
    volume = {"name": "result", "projected": {"sources": parts}}
    template = {"spec": {"automountServiceAccountToken": False, "containers": [container], "volumes": [volume]}}
    access = archive_template(child_names.benchmark, spec.archive)
    return latbench_pod(
        child_names.child("Pod", "archiver"), "archiver", spec, settings, MAX_ARCHIVING_S, template, access
    )
