"""Says why a pod that the operator created is not ready, and whether that is worth waiting for."""

from latbench.engines import LAUNCHES, VLLM_LAUNCH
from latbench.kube.api import Object
from latbench.result.base import clip
from latbench_operator.names import COMPONENT, label, name_of
from latbench_operator.pods.start_failure import REASONS, errors_in, known_cause
from latbench_operator.pods.state import (
    IDLE_STOP_MESSAGE,
    condition,
    eviction_cause,
    is_placed,
    main_container,
    main_status,
    termination,
)
from latbench_operator.pods.variables import masked_output
from latbench_operator.waits import POD_REASONS, Failure, Reason, Wait

_MAX_LOG_BYTES = 1500
_MAX_LOG_LINES = 20
_MAX_SEARCHED_LINES = 80
_MAX_ERRORS = 3
_MAX_CAUSE_CHARACTERS = 330


def _subject(pod: Object) -> str:
    return f"{label(pod, COMPONENT)} pod {name_of(pod)}"


def _failed_init_container(pod: Object) -> Object:
    """The terminated state of the init container that made the pod fail, if one did."""
    if pod["status"]["phase"] == "Failed":
        for status in pod["status"].get("initContainerStatuses", []):
            terminated: Object = status["state"].get("terminated", {})
            if terminated.get("exitCode"):
                return terminated
    return {}


def _last_log_lines(pod: Object, terminated: Object) -> list[str]:
    output = masked_output("\n".join(terminated.get("message", "").splitlines()[-_MAX_SEARCHED_LINES:]), pod)
    tail = output.encode()[-_MAX_LOG_BYTES:].decode(errors="ignore")
    return [line for line in tail.splitlines() if line.strip()][-_MAX_LOG_LINES:]


def _server_failure(pod: Object, terminated: Object) -> Failure | None:
    """Gives the root cause, where the log has an error."""
    launch = LAUNCHES.get(main_container(pod)["name"], VLLM_LAUNCH)
    errors = errors_in(terminated.get("message", ""))
    # A container runtime, or a library written in C, reports in a form of its own.
    known = known_cause(errors or _last_log_lines(pod, terminated), launch)
    if not (known or errors):
        return None
    cause = known[1] if known else errors[0]
    lines = [masked_output(error, pod) for error in list(dict.fromkeys([cause, *errors]))[:_MAX_ERRORS]]
    log = [clip(line, _MAX_LOG_BYTES // _MAX_ERRORS) for line in lines] if errors else _last_log_lines(pod, terminated)
    message = f"{_subject(pod)} exited with code {terminated['exitCode']}: {clip(lines[0], _MAX_CAUSE_CHARACTERS)}"
    if not known:
        return Failure(Reason.SERVER_CRASHED, message, log)
    return Failure(REASONS[known[0].kind], f"{message.rstrip('.')}; {known[0].advice}", log)


def _exit_failure(pod: Object, terminated: Object) -> Failure:
    component, subject = label(pod, COMPONENT), _subject(pod)
    reasons, log = POD_REASONS[component], _last_log_lines(pod, terminated)
    if terminated.get("reason") == "OOMKilled":
        return Failure(reasons.out_of_memory, f"{subject} ran out of memory; raise its limit in podTemplate", log)
    if component == "server" and (failure := _server_failure(pod, terminated)):
        return failure
    message = f"{subject} exited with code {terminated['exitCode']}"
    if log:
        message += f": {log[-1]}"
    return Failure(reasons.crashed, message, log or None)


def pod_failure(pod: Object) -> Failure | None:
    """How the pod has ended, if it has. Its main container decides, as a sidecar can keep the pod running."""
    reasons, subject, status = POD_REASONS[label(pod, COMPONENT)], _subject(pod), pod["status"]
    if (cause := eviction_cause(pod)) is not None:
        return Failure(reasons.evicted, f"{subject} was evicted ({cause})")
    if "deletionTimestamp" in pod["metadata"]:
        return Failure(reasons.lost, f"{subject} was deleted")
    if status.get("reason"):
        return Failure(reasons.lost, f"{subject} was stopped by its node: {status['reason']}: {status.get('message')}")
    if IDLE_STOP_MESSAGE in termination(pod).get("message", ""):
        message = f"{subject} stopped itself to free its GPUs, as the operator was away and no load ran; run it again"
        return Failure(Reason.SERVER_LEFT_IDLE, message)
    if terminated := termination(pod) or _failed_init_container(pod):
        return _exit_failure(pod, terminated)
    if status["phase"] == "Failed":
        return Failure(reasons.lost, f"{subject} has failed")
    return None


def _scheduling_wait(pod: Object, scheduling_s: float, starting_s: float) -> Wait:
    subject, why = _subject(pod), condition(pod, "PodScheduled").get("message")
    if not why:
        return Wait(Reason.SCHEDULING, f"{subject} is waiting for the scheduler", starting_s)
    if "persistentvolumeclaim" in why and "not found" in why:
        return Wait(Reason.MISSING_REFERENCE, f"{subject} cannot start: {why}")
    if label(pod, COMPONENT) != "server" and "affinity" in why:
        why += " Load pods stay off GPU nodes unless podTemplate sets another node affinity."
    lacks_capacity = "Insufficient" in why or "Too many pods" in why
    return Wait(Reason.UNSCHEDULABLE, f"{subject} has no node: {why}", scheduling_s, lacks_capacity=lacks_capacity)


def _container_obstacle(pod: Object, status: Object) -> Wait | Failure | None:
    """Reads the kubelet's reason for which one container has not started."""
    waiting = status["state"].get("waiting", {})
    reason, why = waiting.get("reason", ""), waiting.get("message", "")
    if "Image" in reason:
        message = f"{_subject(pod)} cannot get image {status['image']}: {why}"
        kubelet_tries_again = "Pull" in reason and "Never" not in reason
        if kubelet_tries_again:
            return Wait(Reason.IMAGE_PULL_FAILED, message)
        return Failure(Reason.IMAGE_PULL_FAILED, message)
    if reason == "CreateContainerConfigError":
        return Wait(Reason.MISSING_REFERENCE, f"{_subject(pod)} cannot start: {why}")
    if reason == "CreateContainerError":
        return Wait(Reason.CREATE_CONTAINER_ERROR, f"{_subject(pod)} cannot start: {why}")
    return None


def _pending_reason(pod: Object, scheduling_s: float, starting_s: float) -> Wait | Failure:
    if not is_placed(pod):
        return _scheduling_wait(pod, scheduling_s, starting_s)
    for status in (*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])):
        if obstacle := _container_obstacle(pod, status):
            return obstacle
    if "running" in main_status(pod).get("state", {}):
        reason, state = Reason.NOT_READY, "is running and not ready yet"
    else:
        reason, state = Reason.CONTAINER_CREATING, "is pulling its image or mounting its volumes"
    return Wait(reason, f"{_subject(pod)} {state}; see kubectl describe pod {name_of(pod)}", starting_s)


def most_severe(pods: list[Object], scheduling_s: float, starting_s: float) -> Wait | Failure:
    """Of the reasons for which these pods are not ready, a failure, or else the wait with the shortest timeout."""
    obstacles = [pod_failure(pod) or _pending_reason(pod, scheduling_s, starting_s) for pod in pods]
    if failures := [obstacle for obstacle in obstacles if isinstance(obstacle, Failure)]:
        return min(failures, key=lambda failure: failure.reason)
    waits = [obstacle for obstacle in obstacles if isinstance(obstacle, Wait)]
    return min(waits, key=lambda wait: (wait.timeout_s, wait.reason != Reason.UNSCHEDULABLE, wait.reason))
