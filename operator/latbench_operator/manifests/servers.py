"""The pods of a vLLM server that the operator starts."""

from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.plan import sizing
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.vllm import IMAGE, Vllm
from latbench_operator.manifests.overlay import make_pod, overlay
from latbench_operator.names import ChildNames
from latbench_operator.pods.parallel_sizes import sizes_in, sizes_of, tensor_groups
from latbench_operator.pods.shell import with_arguments
from latbench_operator.pods.state import DEFAULT_PORT, container_port, gpu_limits, main_container
from latbench_operator.pods.variables import command_words

CONTAINER = "vllm"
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


def _gpu_changes(vllm: Vllm, main: Object) -> tuple[str, dict[str, int | None]]:
    """The GPUs' resource name, and the changes to the container's resources. None removes one."""
    had = gpu_limits(main, vllm.gpu_resource)
    resource = vllm.gpu_resource or next(iter(had), "nvidia.com/gpu")
    if not (vllm.model or vllm.gpus or vllm.gpu_resource):
        return resource, {}
    if not had and main.get("resources", {}).get("claims"):
        raise BadInput(
            f"vllm.gpus: Deployment {vllm.from_deployment} gets its devices by resource claims, which gpus and"
            " gpuResource cannot change; leave them out, and change the claims in vllm.podTemplate"
        )
    return resource, dict.fromkeys(had) | {resource: vllm.gpus or had.get(resource) or sum(had.values()) or 1}


def _amendments(vllm: Vllm, base: Object) -> Object:
    main = main_container(base)
    resource, counts = _gpu_changes(vllm, main)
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


def _tensor_parallel_flag(vllm: Vllm, container: Object, resized: bool) -> list[str]:
    """Tensor parallelism takes the GPUs that the command line's other parallel sizes leave."""
    if not vllm.gpus or sizes_in(vllm.args or []).keys() - {"file"}:
        return []
    sizes = sizes_of(container) | sizes_in(vllm.args or [])
    cure = "set the parallel sizes in vllm.args, such as --tensor-parallel-size=2"
    if (groups := tensor_groups(sizes)) is None:
        if resized:
            raise BadInput(f"vllm.gpus: the server may take parallel sizes from a file or a variable; {cure}")
        return []
    if vllm.gpus % groups:
        raise BadInput(
            f"vllm.gpus: {vllm.gpus} is not a multiple of {groups}, the product of the server's data and pipeline"
            f" parallel sizes; use a multiple, or {cure}"
        )
    size = vllm.gpus // groups
    return [] if sizes.get("tensor") == size else [f"--tensor-parallel-size={size}"]


def _command_line(vllm: Vllm, base: Object, template: Object) -> Object:
    """Adds `args` and the parallel size to the command line that `template` ends up with. Raises if it cannot."""
    before = main_container(base)
    container = next(one for one in template["spec"]["containers"] if one["name"] == CONTAINER)
    words = command_words(container)
    # Whoever writes the command line in podTemplate has also chosen how it uses the GPUs.
    is_rewritten = words != command_words(before)
    had = sum(gpu_limits(before, vllm.gpu_resource).values()) or 1
    resized = vllm.gpus not in (None, had) and bool(vllm.from_deployment) and not is_rewritten
    if not (more := [*_tensor_parallel_flag(vllm, container, resized), *(vllm.args or [])]):
        return {}
    if (extended := with_arguments(words, more)) is None:
        if not (vllm.args or resized):
            return {}
        field = "args" if vllm.args else "gpus"
        raise BadInput(
            f"vllm.{field}: the server's command is a shell script that does not end in a plain `vllm serve`, so"
            ' added flags would not reach vLLM; end it with `exec vllm serve ... "$@"`, or write the whole command'
            f" in vllm.podTemplate, under the container {CONTAINER}, and leave out vllm.args"
        )
    length = len(container.get("command", []))
    return {"name": CONTAINER, "command": extended[:length] or None, "args": extended[length:]}


def server_pods(child_names: ChildNames, spec: BenchmarkSpec, vllm: Vllm, deployment: Object | None) -> list[Object]:
    """Raises BadInput where the server would not run as the spec asks."""
    base = _cloned(vllm, deployment["spec"]["template"]) if deployment else _fresh(vllm)
    # Frees the GPUs even if the operator is gone. It may have to sit out every other target's run before its own.
    deadline_s = 2 * vllm.startup_timeout.seconds + len(spec.targets) * sizing.longest_s(spec)
    templates = [base, _amendments(vllm, base), vllm.pod_template]
    if command_line := _command_line(vllm, base, overlay(*templates)):
        templates.append({"spec": {"containers": [command_line]}})
    return [
        make_pod(child_names.child("Pod", "server", f"server-{n}"), deadline_s, *templates)
        for n in range(vllm.replicas)
    ]
