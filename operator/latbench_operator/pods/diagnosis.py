"""Why a pod is not running, in words, and how long that is worth waiting out."""

import re
from dataclasses import dataclass
from functools import reduce

from latbench.kube.api import Api, ApiError, Object
from latbench.redaction import masked_log
from latbench.result.base import clip
from latbench.result.run import Fault
from latbench_operator.names import COMPONENT, label, name_of
from latbench_operator.pods.state import condition, eviction, is_placed, main_status, termination
from latbench_operator.pods.variables import masked_output

# Long enough for an object that the same `kubectl apply` or Helm release creates just after the benchmark.
MISSING_S = 5
_QUOTA_S = 30
_PULL_S = 60
FORBIDDEN_S = 300
_MAX_LOG_BYTES = 1500


@dataclass(frozen=True)
class Wait:
    reason: str
    message: str
    timeout_s: float | None
    """After this long the wait is the target's fault. None: another target's deadline bounds it."""
    lacks_capacity: bool = False
    """Whether it can end when other pods make room."""
    log: list[str] | None = None
    polled: bool = False
    """Whether it ends by a change to something that the operator does not watch."""

    def fault(self) -> Fault:
        return Fault(reason=self.reason, message=clip(self.message, 600), log=self.log)


def pod_failure(pod: Object) -> Wait | None:
    """How a pod that we started has ended, if it has. A sidecar can keep the pod alive past its main container."""
    role = label(pod, COMPONENT).capitalize()
    subject = f"{role.lower()} pod {name_of(pod)}"
    if (why := eviction(pod)) is not None:
        return Wait(f"{role}Evicted", f"{subject} was evicted ({why})", 0)
    if "deletionTimestamp" in pod["metadata"]:
        return Wait(f"{role}Lost", f"{subject} was deleted", 0)
    if reason := pod["status"].get("reason"):
        return Wait(f"{role}Lost", f"{subject} was stopped by its node: {reason}: {pod['status'].get('message')}", 0)
    ends = [status["state"].get("terminated", {}) for status in pod["status"].get("initContainerStatuses", [])]
    failed_init = [end for end in ends if end.get("exitCode") and pod["status"]["phase"] == "Failed"]
    if not (end := termination(pod) or next(iter(failed_init), {})):
        return Wait(f"{role}Lost", f"{subject} has failed", 0) if pod["status"]["phase"] == "Failed" else None
    output = masked_output(end.get("message", ""), pod)
    tail = output.encode()[-_MAX_LOG_BYTES:].decode(errors="ignore")
    log = [line for line in tail.splitlines() if line.strip()][-20:]
    if end.get("reason") == "OOMKilled":
        return Wait(f"{role}OutOfMemory", f"{subject} ran out of memory; raise its limit in podTemplate", 0, log=log)
    if any("out of memory" in line.lower() for line in log) and role == "Server":
        cure = "use more GPUs, a smaller model or a lower --max-model-len"
        return Wait("ServerOutOfMemory", f"{subject} ran out of GPU memory; {cure}", 0, log=log)
    last = f": {log[-1]}" if log else ""
    return Wait(f"{role}Crashed", f"{subject} exited with code {end['exitCode']}{last}", 0, log=log or None)


def pending_reason(pod: Object, scheduling_s: float, starting_s: float) -> Wait:
    subject = f"{label(pod, COMPONENT)} pod {name_of(pod)}"
    if not is_placed(pod):
        if not (why := condition(pod, "PodScheduled").get("message")):
            return Wait("Scheduling", f"{subject} is waiting for the scheduler", starting_s)
        if "persistentvolumeclaim" in why and "not found" in why:
            return Wait("MissingReference", f"{subject} cannot start: {why}", MISSING_S)
        if label(pod, COMPONENT) != "server" and "affinity" in why:
            why += " Load pods stay off GPU nodes unless podTemplate sets another node affinity."
        lacks_capacity = "Insufficient" in why or "Too many pods" in why
        return Wait("Unschedulable", f"{subject} has no node: {why}", scheduling_s, lacks_capacity)
    for status in (*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])):
        waiting = status["state"].get("waiting", {})
        reason, why = waiting.get("reason", ""), waiting.get("message", "")
        if "Image" in reason:
            timeout_s = _PULL_S if "Pull" in reason and "Never" not in reason else 0
            return Wait("ImagePullFailed", f"{subject} cannot get image {status['image']}: {why}", timeout_s)
        if reason.startswith("CreateContainer"):
            return Wait(
                "MissingReference" if "Config" in reason else reason, f"{subject} cannot start: {why}", MISSING_S
            )
    hint = f"see kubectl describe pod {name_of(pod)}"
    if "running" in main_status(pod).get("state", {}):
        return Wait("NotReady", f"{subject} is running and not ready yet; {hint}", starting_s)
    return Wait("ContainerCreating", f"{subject} is pulling its image or mounting its volumes; {hint}", starting_s)


def most_severe(pods: list[Object], scheduling_s: float, starting_s: float) -> Wait:
    """The gravest reason that these pods are not ready."""
    waits = [pod_failure(pod) or pending_reason(pod, scheduling_s, starting_s) for pod in pods]
    return min(waits, key=lambda wait: (wait.timeout_s, wait.reason != "Unschedulable", wait.reason))


def refusal(status: int, message: str) -> Wait:
    """Why the API server would not do as it was asked."""
    if "exceeded quota" in message:
        return Wait("QuotaExceeded", message, _QUOTA_S, lacks_capacity=True, polled=True)
    if status == 403 and re.search(r"cannot \w+ resource|attempting to grant", message):
        return Wait("Forbidden", f"{message}; restore the operator's permissions", FORBIDDEN_S, polled=True)
    # An admission webhook that is down gives a 500, and may come back.
    return Wait("Refused", message, FORBIDDEN_S if status >= 500 else MISSING_S if status == 403 else 0, polled=True)


def create(api: Api, body: Object) -> Wait | None:
    try:
        api.create(body)
    except ApiError as error:
        if error.is_outage:
            raise
        # A refusal may quote the pod's variables and arguments.
        why = reduce(masked_log, body.get("spec", {}).get("containers", []), str(error))
        return refusal(error.status, f"cannot create {body['kind']} {name_of(body)}: {why}")
    return None
