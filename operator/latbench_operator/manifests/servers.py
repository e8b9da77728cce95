"""The pods of a managed server, which is one that the operator starts."""

import re

from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.kube.gpus import vendor_of
from latbench.plan import sizing
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.managed import ManagedServer
from latbench_operator.manifests.clones import cloned_template, finished_clone
from latbench_operator.manifests.groups import as_group_member
from latbench_operator.manifests.idle_stop import with_idle_stop
from latbench_operator.manifests.overlay import make_pod, overlay
from latbench_operator.manifests.server_node import check_image, gpu_tolerations, node_needs
from latbench_operator.names import ChildNames
from latbench_operator.pods.original import Original
from latbench_operator.pods.parallel_sizes import CONFIG_FILE, sizes_in, sizes_of, tensor_groups
from latbench_operator.pods.shell import with_arguments
from latbench_operator.pods.state import DEFAULT_PORT, container_port, gpu_count, gpu_limits, main_container
from latbench_operator.pods.variables import command_words

_RAY_WORKER = re.compile(r"\bray start\b|--ray_address")
_MODEL_CACHE_PATH = "/model-cache"
_ISTIO_EXCLUDED_PORTS = "traffic.sidecar.istio.io/excludeInboundPorts"


def _new_template(server: ManagedServer, is_ipv6: bool) -> Object:
    gpus = server.gpus or 1
    container = {
        "name": server.launch.container,
        "image": server.launch.vendor_images.get(vendor_of(server.gpu_resource or ""), server.launch.image),
        "command": list(server.launch.command),
        # The kubelet would expand $(NAME) in an argument.
        "args": [(server.model or "").replace("$", "$$"), *server.launch.args, *(["--host=::"] if is_ipv6 else [])],
        "ports": [{"name": "http", "containerPort": DEFAULT_PORT}],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    shm = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{2 * gpus}Gi"}}
    # A Service named vllm would otherwise set VLLM_PORT to a URL, which vLLM refuses.
    spec = {"enableServiceLinks": False, "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 10}
    return overlay({"spec": {**spec, "containers": [container], "volumes": [shm]}}, node_needs(server))


def _gpu_changes(server: ManagedServer, main: Object) -> tuple[str, dict[str, int | None]]:
    """The GPUs' resource name, and the changes to the container's resources. None removes one."""
    existing = gpu_limits(main, server.gpu_resource)
    resource = server.gpu_resource or next(iter(existing), "nvidia.com/gpu")
    if not (server.model or server.gpus or server.gpu_resource):
        return resource, {}
    if not existing and main.get("resources", {}).get("claims"):
        raise BadInput(
            f"{server.launch.name}.gpus: {server.original} gets its devices by resource claims,"
            " which gpus and gpuResource cannot change; leave them out, and change the claims in podTemplate"
        )
    count = server.gpus or existing.get(resource) or sum(existing.values()) or 1
    return resource, dict.fromkeys(existing) | {resource: count}


def _outside_mesh(base: Object) -> dict[str, str]:
    """Istio sends to a pod's address in plain text, which a sidecar with strict mutual TLS would refuse."""
    excluded = base.get("metadata", {}).get("annotations", {}).get(_ISTIO_EXCLUDED_PORTS)
    return {_ISTIO_EXCLUDED_PORTS: ",".join(filter(None, [excluded, str(container_port(base))]))}


def _overrides(server: ManagedServer, base: Object, is_worker: bool) -> Object:
    """The template with what the spec sets on top of `base`."""
    main = main_container(base)
    resource, counts = _gpu_changes(server, main)
    env = [*(server.env or [])]
    if "readinessProbe" not in main:
        env = [*({"name": name, "value": value} for name, value in server.launch.probe_env.items()), *env]
    mounts, volumes = [], []
    if server.hugging_face_token:
        env.insert(0, {"name": "HF_TOKEN", "valueFrom": server.hugging_face_token.model_dump()})
    if server.model_cache:
        env.insert(0, {"name": "HF_HOME", "value": _MODEL_CACHE_PATH})
        mounts.append({"name": "model-cache", "mountPath": _MODEL_CACHE_PATH})
        volumes.append({"name": "model-cache", "persistentVolumeClaim": server.model_cache.model_dump()})
    health = {"path": server.launch.health_path, "port": container_port(base)}
    probe = {"httpGet": health, "periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 30}
    container = {
        "name": server.launch.container,
        "image": server.image or main["image"],
        "env": env,
        "resources": {"limits": counts, "requests": counts},
        "volumeMounts": mounts,
        "readinessProbe": main.get("readinessProbe", None if is_worker else probe),
        # This brings the last log lines into the pod's status, so the operator needs no permission to read logs.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    tolerations = [*gpu_tolerations(resource), *(server.tolerations or [])]
    placement = {"nodeSelector": server.node_selector} if server.node_selector else {}
    spec = {"containers": [container], "volumes": volumes, "tolerations": tolerations, **placement}
    return {"metadata": {"annotations": _outside_mesh(base)}, "spec": spec}


def _tensor_parallel_flag(server: ManagedServer, container: Object, is_resized: bool) -> list[str]:
    """Tensor parallelism takes the GPUs that the command line's other parallel sizes leave."""
    flag, sizes_in_args = server.launch.tensor_parallel_flag, sizes_in(server.args or [])
    if not server.gpus or sizes_in_args.keys() - {CONFIG_FILE}:
        return []
    sizes = sizes_of(container) | sizes_in_args
    engine = server.launch.name
    advice = f"set the parallel sizes in {engine}.args, such as {flag}=2"
    groups = tensor_groups(sizes)
    if groups is None:
        if is_resized:
            raise BadInput(f"{engine}.gpus: the server may take parallel sizes from a file or a variable; {advice}")
        return []
    if server.gpus % groups:
        raise BadInput(
            f"{engine}.gpus: {server.gpus} is not a multiple of {groups}, the product of the server's data and pipeline"
            f" parallel sizes; use a multiple, or {advice}"
        )
    size = server.gpus // groups
    return [] if sizes.get("tensor") == size else [f"{flag}={size}"]


def _command_line(server: ManagedServer, base: Object, template: Object) -> Object:
    """Adds `args` and the parallel size to the command line that `template` ends up with. Raises if it cannot."""
    before = main_container(base)
    container = next(one for one in template["spec"]["containers"] if one["name"] == server.launch.container)
    words = command_words(container)
    # Whoever writes the command line in podTemplate has also chosen how it uses the GPUs.
    is_rewritten = words != command_words(before)
    gpus_before = gpu_count(before, server.gpu_resource) or 1
    is_resized = server.gpus not in (None, gpus_before) and bool(server.original) and not is_rewritten
    added = [*_tensor_parallel_flag(server, container, is_resized), *(server.args or [])]
    if not added:
        return {}
    extended = with_arguments(words, added, server.launch.name)
    if extended is None:
        if not (server.args or is_resized):
            return {}
        field = "args" if server.args else "gpus"
        engine, serve = server.launch.name, " ".join(server.launch.command)
        raise BadInput(
            f"{engine}.{field}: the server's command is a shell script that does not end in a plain `{serve}`, so"
            f' added flags would not reach the server; end it with `exec {serve} ... "$@"`, or write the whole command'
            f" in {engine}.podTemplate, under the container {engine}, and leave out {engine}.args"
        )
    length = len(container.get("command", []))
    return {"name": server.launch.container, "command": extended[:length] or None, "args": extended[length:]}


def _templates(server: ManagedServer, base: Object, is_worker: bool = False) -> list[Object]:
    """`base`, and the changes that the spec makes to it."""
    templates = [base, _overrides(server, base, is_worker), server.pod_template or {}]
    check_image(server, main_container(overlay(*templates)).get("image", ""))
    # Ray's workers take their settings from the leader.
    takes_args = not (is_worker and _RAY_WORKER.search(" ".join(command_words(main_container(base)))))
    if takes_args and (command_line := _command_line(server, base, overlay(*templates))):
        templates.append({"spec": {"containers": [command_line]}})
    return templates


def server_pods(
    child_names: ChildNames,
    spec: BenchmarkSpec,
    server: ManagedServer,
    original: Original | None,
    is_ipv6: bool = False,
) -> list[Object]:
    """The pods of all replicas. Raises BadInput where the server would not run as the spec asks."""
    # For an image in which the idle stop cannot run. It may wait through every other target's run before its own.
    deadline_s = 2 * server.startup_timeout.seconds + len(spec.targets) * sizing.longest_s(spec)

    def pod_of(replica: int, member: int) -> Object:
        child = child_names.child("Pod", "server", f"server-{replica}-{member}" if member else f"server-{replica}")
        if not original:
            return make_pod(child, deadline_s, *_templates(server, _new_template(server, is_ipv6)))
        base = cloned_template(server, original, member, child_names.name("server"))
        pod = finished_clone(server, original, make_pod(child, deadline_s, *_templates(server, base, member > 0)))
        is_group = original.workload.kind == "LeaderWorkerSet"
        return as_group_member(pod, original.templates, replica, member) if is_group else pod

    size = len(original.templates) if original else 1
    pods = [pod_of(replica, member) for replica in range(server.replicas) for member in range(size)]
    return [with_idle_stop(pod, child_names) for pod in pods]
