"""Makes a managed server's pod end by itself when both the operator and the load are gone.

The operator renews a heartbeat ConfigMap, and a coordinator writes its progress for as long as it runs. The pod mounts
both, and its liveness probe fails once neither has changed for MAX_SILENCE_S. As the pod never restarts, that frees its
GPUs. This needs no permission, no network and nothing from the engine.
"""

from latbench.kube.api import Object
from latbench_operator.manifests.overlay import overlay
from latbench_operator.names import ChildNames
from latbench_operator.pods.state import IDLE_STOP_MESSAGE

# A kubelet takes up to 90 s to update a volume, the probe 60 s to fail, and the server 10 s to stop: under 14 min.
MAX_SILENCE_S = 11 * 60
HEARTBEAT_KEY = "heartbeat"
_MOUNT_PATH = "/latbench-heartbeat"
_TERMINATION_LOG = "/dev/termination-log"


def probe_script(folder: str, termination_log: str) -> str:
    """The kubelet makes `..data` anew on each change, so only the node's clock is used. An unknown age passes."""
    return (
        f"changed=`stat -L -c %Y {folder}/..data` && now=`date +%s` || exit 0; "
        f'if [ `expr "$now" - "$changed"` -gt {MAX_SILENCE_S} ] 2>/dev/null; '
        f"then echo '{IDLE_STOP_MESSAGE}' | tee {termination_log}; exit 1; fi; "
        f"if read line < {termination_log} && [ \"$line\" = '{IDLE_STOP_MESSAGE}' ]; then : > {termination_log}; fi"
    )


def with_idle_stop(pod: Object, child_names: ChildNames) -> Object:
    """Every container gets the probe in place of its own, as any one of them would keep the pod and its GPUs."""
    keys = {child_names.name("heartbeat"): HEARTBEAT_KEY, child_names.name("link"): "progress"}
    sources = [
        {"configMap": {"name": name, "optional": True, "items": [{"key": key, "path": key}]}}
        for name, key in keys.items()
    ]
    command = ["sh", "-c", probe_script(_MOUNT_PATH, _TERMINATION_LOG)]
    probe = {"exec": {"command": command}, "periodSeconds": 20, "timeoutSeconds": 20, "failureThreshold": 3}
    # A startup probe would hold back the liveness probe. The operator has its own limit for a start.
    without = dict.fromkeys(["livenessProbe", "startupProbe", "terminationMessagePath"])
    added = {"livenessProbe": probe, "volumeMounts": [{"name": "latbench-heartbeat", "mountPath": _MOUNT_PATH}]}
    names = [{"name": container["name"]} for container in pod["spec"]["containers"]]
    volume = {"name": "latbench-heartbeat", "projected": {"sources": sources}}
    return overlay(
        pod,
        {"spec": {"containers": [name | without for name in names]}},
        {"spec": {"containers": [name | added for name in names], "volumes": [volume]}},
    )
