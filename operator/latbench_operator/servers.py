"""The pods of a vLLM server that the operator starts."""

import re

from latbench.cluster.api import Object
from latbench.planning import sizing
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.vllm import IMAGE, Vllm
from latbench_operator.children import Family
from latbench_operator.overlay import make_pod, overlay
from latbench_operator.pods import DEFAULT_PORT, container_port, gpu_limits, main_container

CONTAINER = "vllm"
_PARALLEL_SIZE = re.compile(r"(--(tensor|pipeline|data)[-_]parallel[-_]size|-[tpd]p)(=|$)")
_CACHE = "/model-cache"


def _fresh(vllm: Vllm) -> Object:
    gpus = vllm.gpus or 1
    container = {
        "name": CONTAINER,
        "image": IMAGE,
        "command": ["vllm", "serve"],
        # The kubelet would expand $(NAME) in an argument.
        "args": [(vllm.model or "").replace("$", "$$")],
        "ports": [{"name": "http", "containerPort": DEFAULT_PORT}],
        # vLLM keeps a core busy for the API, one for the engine and one for each GPU. A CPU limit would stall them.
        "resources": {"requests": {"cpu": str(2 + gpus), "memory": f"{4 + 8 * gpus}Gi"}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    shm = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{2 * gpus}Gi"}}
    # A Service named vllm would otherwise set VLLM_PORT to a URL, which vLLM refuses.
    spec = {"enableServiceLinks": False, "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 10}
    return {"spec": {**spec, "containers": [container], "volumes": [shm]}}


def _cloned(vllm: Vllm, template: Object) -> Object:
    """Any label could be one that a Service selects, and a load balancer's readiness gate would never open."""
    main = main_container(template)
    renamed = [c | {"name": CONTAINER} if c is main else c for c in template["spec"]["containers"]]
    dropped: Object = dict.fromkeys(["readinessGates", "hostname", "subdomain"])
    if vllm.node_selector is not None:
        dropped |= {"nodeSelector": None, "nodeName": None, "affinity": {"nodeAffinity": None}}
    clone = template | {"spec": template["spec"] | {"containers": renamed}}
    return overlay(clone, {"metadata": {"labels": None}, "spec": {**dropped, "terminationGracePeriodSeconds": 10}})


def _amendments(vllm: Vllm, base: Object) -> Object:
    main = main_container(base)
    had = gpu_limits(main)
    resource = vllm.gpu_resource or next(iter(had), "nvidia.com/gpu")
    gpus = vllm.gpus or sum(had.values()) or (1 if vllm.model or vllm.gpu_resource else None)
    args = [*main.get("args", [])]
    if vllm.gpus and not any(map(_PARALLEL_SIZE.match, vllm.args or [])):
        args.append(f"--tensor-parallel-size={vllm.gpus}")
    counts = dict.fromkeys(had) | {resource: gpus}
    env = [*(vllm.env or [])]
    mounts, volumes = [], []
    if vllm.hugging_face_token:
        env.insert(0, {"name": "HF_TOKEN", "valueFrom": vllm.hugging_face_token.model_dump()})
    if vllm.model_cache:
        env.insert(0, {"name": "HF_HOME", "value": _CACHE})
        mounts.append({"name": "model-cache", "mountPath": _CACHE})
        volumes.append({"name": "model-cache", "persistentVolumeClaim": vllm.model_cache.model_dump()})
    probe = {"httpGet": {"path": "/health", "port": container_port(base)}, "timeoutSeconds": 10, "failureThreshold": 30}
    container = {
        "name": CONTAINER,
        "image": vllm.image or main["image"],
        "args": args + (vllm.args or []),
        "env": env,
        "resources": {"limits": counts, "requests": counts},
        "volumeMounts": mounts,
        "readinessProbe": main.get("readinessProbe", probe | {"periodSeconds": 1}),
        # This brings the last log lines into the pod's status, so the operator needs no right to read logs.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    tolerations = [{"key": resource, "operator": "Exists"}, *(vllm.tolerations or [])]
    placement = {"nodeSelector": vllm.node_selector} if vllm.node_selector else {}
    return {"spec": {"containers": [container], "volumes": volumes, "tolerations": tolerations, **placement}}


def server_pods(family: Family, spec: BenchmarkSpec, vllm: Vllm, deployment: Object | None) -> list[Object]:
    base = _cloned(vllm, deployment["spec"]["template"]) if deployment else _fresh(vllm)
    # Frees the GPUs even if the operator is gone. It may have to sit out every other target's run before its own.
    deadline_s = 2 * vllm.startup_timeout.seconds + len(spec.targets) * sizing.longest_s(spec)
    templates = [base, _amendments(vllm, base), vllm.pod_template]
    return [
        make_pod(family.child("Pod", "server", f"server-{n}"), deadline_s, *templates) for n in range(vllm.replicas)
    ]
