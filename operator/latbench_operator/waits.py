"""The reasons for which the operator waits for a target or gives it up, and how long each wait may last."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple, Self

from latbench.reasons import Explained
from latbench.result.base import clip
from latbench.result.run import Fault

EventType = Literal["Normal", "Warning"]
POD_START_S = 10 * 60
"""How long a load pod may take to become ready once it has a node."""
STOP_LOAD_S = 20
"""How long the coordinator gets to save what it has, after a cancel or the loss of a pod."""
_MAX_MESSAGE_CHARACTERS = 600


class Reason(StrEnum):
    """What a target waits for, in `status.targets[].reason`, or why the operator gave it up, in `error.reason`."""

    timeout_s: float
    """How long a wait lasts before the target is given up. 0 is a failure at once; infinity is no limit."""
    event: EventType | None
    """The type of the Event that a wait emits. None for a part of any healthy start. A failure is always a Warning."""
    help: str
    setting: str | None
    """The setting that takes the place of `timeout_s`, where one does."""

    def __new__(
        cls, value: str, timeout_s: float, event: EventType | None, help: str, setting: str | None = None
    ) -> Self:
        reason = str.__new__(cls, value)
        reason._value_ = value
        reason.timeout_s, reason.event, reason.help, reason.setting = timeout_s, event, help, setting
        return reason

    QUEUED = (
        "Queued",
        24 * 3600,
        "Normal",
        "Another benchmark uses the same server or waits for GPUs. A wait for `parallelism` has no limit.",
    )
    TAKING_TURNS = "TakingTurns", math.inf, None, "Another target's pods must start or end first."
    STOPPING_CANDIDATE = (
        "StoppingCandidate",
        POD_START_S,
        None,
        "The pods of the target's last trial or measurement must stop before its next server can have their GPUs.",
    )
    TARGET_NOT_FOUND = (
        "TargetNotFound",
        5,
        "Warning",
        "The Service, its port or the Deployment does not exist. Check the name and the namespace.",
    )
    TARGET_NOT_READY = "TargetNotReady", 30 * 60, "Normal", "The target has no ready pod."
    LATE_REPLICAS = (
        "LateReplicas",
        30 * 60,
        None,
        "Some of the target's pods are not ready. After 60 s the load begins without them.",
    )
    SCHEDULING = (
        "Scheduling",
        POD_START_S,
        None,
        "The scheduler has not looked at a pod yet.",
        "a server's `startupTimeout`",
    )
    UNSCHEDULABLE = (
        "Unschedulable",
        5 * 60,
        "Warning",
        "No node fits a pod. The message has the scheduler's explanation.",
        "`schedulingTimeout`",
    )
    CONTAINER_CREATING = (
        "ContainerCreating",
        POD_START_S,
        None,
        "A pod is pulling its image or mounting its volumes.",
        "a server's `startupTimeout`",
    )
    NOT_READY = (
        "NotReady",
        POD_START_S,
        None,
        "A pod is running and not ready yet, as while a server loads its model.",
        "a server's `startupTimeout`",
    )
    IMAGE_PULL_FAILED = (
        "ImagePullFailed",
        60,
        "Warning",
        "A pod's image cannot be pulled. Check its name and the pull secrets.",
    )
    # 5 s is enough for an object that the same `kubectl apply` or Helm release creates just after the benchmark.
    MISSING_REFERENCE = (
        "MissingReference",
        5,
        "Warning",
        "A pod needs a Secret, ConfigMap or claim that does not exist. Create it.",
    )
    CREATE_CONTAINER_ERROR = (
        "CreateContainerError",
        5,
        "Warning",
        "The node cannot create a pod's container. Check `podTemplate`.",
    )
    QUOTA_EXCEEDED = "QuotaExceeded", 30, "Warning", "The namespace's ResourceQuota has no room for a pod or ConfigMap."
    FORBIDDEN = (
        "Forbidden",
        5 * 60,
        "Warning",
        "The operator has lost a permission. Restore it. A load that is running goes on until its deadline.",
    )
    REFUSED = (
        "Refused",
        5,
        "Warning",
        "The API server refused an object. An invalid one fails at once, and a webhook that is down gets 5 min.",
    )
    API_UNREACHABLE = (
        "ApiUnreachable",
        60,
        "Warning",
        "The coordinator has not reached the Kubernetes API. Allow that in any NetworkPolicy or service mesh.",
    )
    # 10 s outlasts a burst, as when all closed-loop users start at once.
    OVER_LIMIT = "OverLimit", 10, "Warning", "The load is over the administrator's limit. Lower it."
    CANCELLING = "Cancelling", STOP_LOAD_S, None, "The run was cancelled, and the coordinator is saving what it has."
    RESULT_NOT_STORED = (
        "ResultNotStored",
        5 * 60,
        "Warning",
        "The API server refuses the result's ConfigMaps. Check the quota and the operator's permissions.",
    )

    TARGET_EVICTED = (
        "TargetEvicted",
        STOP_LOAD_S,
        "Warning",
        "A pod of the target was evicted, deleted or replaced under load. Protect it and run again.",
    )
    WORKER_EVICTED = "WorkerEvicted", STOP_LOAD_S, "Warning", "A worker's pod was evicted. Run again."
    WORKER_LOST = "WorkerLost", STOP_LOAD_S, "Warning", "A worker's pod was deleted, or stopped by its node. Run again."
    WORKER_OUT_OF_MEMORY = (
        "WorkerOutOfMemory",
        STOP_LOAD_S,
        "Warning",
        "A worker ran out of memory. Raise its limit in `podTemplate`.",
    )
    WORKER_CRASHED = "WorkerCrashed", STOP_LOAD_S, "Warning", "A worker exited. The error has its last log lines."

    COORDINATOR_EVICTED = "CoordinatorEvicted", 0, "Warning", "The coordinator's pod was evicted. Run again."
    COORDINATOR_LOST = (
        "CoordinatorLost",
        0,
        "Warning",
        "The coordinator's pod was deleted, or stopped by its node. Run again.",
    )
    COORDINATOR_OUT_OF_MEMORY = (
        "CoordinatorOutOfMemory",
        0,
        "Warning",
        "The coordinator ran out of memory. Raise its limit in `podTemplate`.",
    )
    COORDINATOR_CRASHED = (
        "CoordinatorCrashed",
        0,
        "Warning",
        "The coordinator exited early. The error has its last log lines.",
    )
    SERVER_EVICTED = "ServerEvicted", 0, "Warning", "A managed server's pod was evicted before the load. Run again."
    SERVER_LOST = "ServerLost", 0, "Warning", "A managed server's pod was deleted, or stopped by its node. Run again."
    SERVER_OUT_OF_MEMORY = (
        "ServerOutOfMemory",
        0,
        "Warning",
        "A managed server ran out of memory or GPU memory. Give it more, or use a smaller model.",
    )
    KV_CACHE_TOO_SMALL = (
        "KvCacheTooSmall",
        0,
        "Warning",
        "A managed server's KV cache cannot hold one request of full length. Shorten the context, or add GPU memory.",
    )
    CONTEXT_TOO_LONG = (
        "ContextTooLong",
        0,
        "Warning",
        "A managed server was asked for a longer context than its model has. Shorten it in `args`.",
    )
    BAD_SERVER_ARGUMENT = "BadServerArgument", 0, "Warning", "A managed server refused a flag. Correct `args`."
    MODEL_UNAVAILABLE = (
        "ModelUnavailable",
        0,
        "Warning",
        "A managed server cannot get its model. Check `model`, `huggingFaceToken` and the pod's network access.",
    )
    DRIVER_TOO_OLD = (
        "DriverTooOld",
        0,
        "Warning",
        "The nodes' GPU driver is older than the server's image needs. Upgrade it, or set another `image`.",
    )
    SERVER_CRASHED = (
        "ServerCrashed",
        0,
        "Warning",
        "A managed server exited for another cause. The error has the errors of its log, or else its last lines.",
    )
    PRECHECK_FAILED = (
        "PrecheckFailed",
        0,
        "Warning",
        "The precheck pod, which tries out the load pods before a server starts, ended early. The message says how.",
    )
    SERVER_LEFT_IDLE = (
        "ServerLeftIdle",
        0,
        "Warning",
        "A managed server freed its GPUs, as the operator was away and no load ran. Run that target again.",
    )
    BUDGET_EXHAUSTED = (
        "BudgetExhausted",
        0,
        "Warning",
        "The target used its share of `budget` before its load began. Raise the budget, and run again.",
    )
    ARCHIVER_EVICTED = "ArchiverEvicted", 0, "Warning", "The archiver's pod was evicted until no time was left."
    ARCHIVER_LOST = "ArchiverLost", 0, "Warning", "The archiver's pod was deleted until no time was left."
    ARCHIVER_OUT_OF_MEMORY = (
        "ArchiverOutOfMemory",
        0,
        "Warning",
        "The archiver ran out of memory. Raise its limit in `podTemplate`.",
    )
    UPLOAD_FAILED = "UploadFailed", 0, "Warning", "The archiver could not write the result, which stays in the cluster."
    INVALID_SPEC = "InvalidSpec", 0, "Warning", "The spec cannot be run. The message names the field."
    LINK_LOST = "LinkLost", 0, "Warning", "The ConfigMap of the target's control channel was deleted. Run again."
    MEASUREMENTS_LOST = (
        "MeasurementsLost",
        0,
        "Warning",
        "The ConfigMap with the measurements was deleted or emptied. Run again.",
    )
    INTERRUPTED = (
        "Interrupted",
        0,
        "Warning",
        "The load stopped early, on a cancel that was taken back or with no API server. Run again.",
    )
    DEADLINE_EXCEEDED = "DeadlineExceeded", 0, "Warning", "The target was still in one phase at its deadline."
    INTERNAL_ERROR = "InternalError", 0, "Warning", "A defect in the operator. Report it, with the operator's log."


class EventReason(Explained):
    """A benchmark's Events also have these reasons. Its last Event has its final phase as the reason."""

    STARTED = "Started", "A target's load pods are ready."
    ARCHIVED = "Archived", "The run's files are in the archive."
    ARCHIVE_FAILED = (
        "ArchiveFailed",
        "Some of the run's files are not in the archive. The condition `Archived` says why.",
    )
    REPRICED = "Repriced", "A finished benchmark was ranked again, at its new prices, demand or currency."
    REPRICE_FAILED = "RepriceFailed", "The ranking keeps its earlier prices. The condition `Repriced` says why."


class PodReasons(NamedTuple):
    """The reason for each way in which a pod can end."""

    evicted: Reason
    lost: Reason
    out_of_memory: Reason
    crashed: Reason


POD_REASONS = {
    "coordinator": PodReasons(
        Reason.COORDINATOR_EVICTED,
        Reason.COORDINATOR_LOST,
        Reason.COORDINATOR_OUT_OF_MEMORY,
        Reason.COORDINATOR_CRASHED,
    ),
    "worker": PodReasons(Reason.WORKER_EVICTED, Reason.WORKER_LOST, Reason.WORKER_OUT_OF_MEMORY, Reason.WORKER_CRASHED),
    "server": PodReasons(Reason.SERVER_EVICTED, Reason.SERVER_LOST, Reason.SERVER_OUT_OF_MEMORY, Reason.SERVER_CRASHED),
    "precheck": PodReasons(
        Reason.PRECHECK_FAILED, Reason.PRECHECK_FAILED, Reason.PRECHECK_FAILED, Reason.PRECHECK_FAILED
    ),
    "archiver": PodReasons(
        Reason.ARCHIVER_EVICTED, Reason.ARCHIVER_LOST, Reason.ARCHIVER_OUT_OF_MEMORY, Reason.UPLOAD_FAILED
    ),
}
"""By the pod's component label."""

OUT_OF_MEMORY_REASONS = frozenset({Reason.SERVER_OUT_OF_MEMORY, Reason.KV_CACHE_TOO_SMALL})
"""The failures of a server that more memory, or settings that need less, would mend."""


@dataclass(frozen=True)
class Failure:
    """Something that waiting will not mend."""

    reason: Reason
    message: str
    log: list[str] | None = None

    def fault(self) -> Fault:
        return Fault(reason=self.reason, message=clip(self.message, _MAX_MESSAGE_CHARACTERS), log=self.log)

    def after(self, timeout_s: float) -> "Wait":
        """The wait that ends in this failure."""
        return Wait(self.reason, self.message, timeout_s, self.log)


@dataclass(frozen=True)
class Wait:
    """Something that may pass. It becomes a failure when it has lasted for `timeout_s`."""

    reason: Reason
    message: str
    custom_timeout_s: float | None = None
    """Replaces the reason's own timeout."""
    log: list[str] | None = None
    lacks_capacity: bool = False
    """Whether it can end when other pods make room."""
    for_other_target: bool = False
    """Whether another target's deadline bounds it, so that it needs no timeout or deadline of its own."""
    polled: bool = False
    """Whether it ends by a change to something that the operator does not watch."""

    @property
    def timeout_s(self) -> float:
        if self.for_other_target:
            return math.inf
        return self.reason.timeout_s if self.custom_timeout_s is None else self.custom_timeout_s

    def failure(self) -> Failure:
        return Failure(self.reason, self.message, self.log)
