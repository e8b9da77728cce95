"""The precheck pod, which is a worker that exits at once. It shows what only a real pod can.

It needs a node as a worker does, which an autoscaler may add, and it pulls the load image. It also finds out whether
the target's Secrets exist, which the operator may not ask.
"""

from latbench.kube.api import Object
from latbench_operator.manifests.overlay import overlay
from latbench_operator.names import ChildNames
from latbench_operator.pods.diagnosis import most_severe
from latbench_operator.pods.state import LATBENCH_CONTAINER, termination
from latbench_operator.precheck.references import Reference
from latbench_operator.waits import POD_START_S, Failure, Reason, Wait

_MISSING_EXIT_CODE = 3
# The Nth argument describes the Secret that is mounted at /mnt/precheck/N. No file is opened.
# The kubelet turns $$ into $.
_SCRIPT = f"""n=0
for secret; do
  for file in /mnt/precheck/$n/..data/* /mnt/precheck/$n/..data/.[!.]*; do [ -e "$file" ] && break; done
  [ -e "$file" ] || {{ echo "$secret"; exit {_MISSING_EXIT_CODE}; }}
  n=$$((n + 1))
done"""


def _volume(index: int, secret: Reference) -> Object:
    items = [{"key": secret.key, "path": "key"}] if secret.key else None
    source = {"secretName": secret.name, "items": items, "optional": True, "defaultMode": 0}
    return {"name": f"precheck-{index}", "secret": source}


def precheck_pod(child_names: ChildNames, worker: Object, needed: list[Reference]) -> Object:
    secrets = [reference for reference in needed if reference.kind == "Secret"]
    mounted = [secret for secret in secrets if not secret.may_be_empty]
    # Only the kubelet can tell an empty Secret from a missing one.
    sources = [{"prefix": "PRECHECK_", "secretRef": {"name": secret.name}} for secret in secrets if secret.may_be_empty]
    container = {
        "name": LATBENCH_CONTAINER,
        "command": ["sh", "-c", _SCRIPT, "precheck"],
        "args": list(map(str, mounted)),
        "volumeMounts": [{"name": f"precheck-{n}", "mountPath": f"/mnt/precheck/{n}"} for n in range(len(mounted))],
        "envFrom": sources,
    }
    spec = {"containers": [container], "volumes": [_volume(index, secret) for index, secret in enumerate(mounted)]}
    return overlay(worker, child_names.child("Pod", "precheck"), {"spec": spec})


def precheck_obstacle(pod: Object, scheduling_s: float) -> Wait | Failure | None:
    """None once the precheck pod has passed."""
    ended = termination(pod)
    if ended.get("exitCode") == 0:
        return None
    if ended.get("exitCode") == _MISSING_EXIT_CODE:
        secret, namespace = ended.get("message", "").strip(), pod["metadata"]["namespace"]
        return Failure(Reason.MISSING_REFERENCE, f"namespace {namespace} has no {secret}; create it, and run again")
    return most_severe([pod], scheduling_s, POD_START_S)
