"""The one-word reasons that latbench gives for verdicts, faults, problems, failed requests and schedules' states.

Each member carries its help text, from which docs/reference/reasons.md is generated. Results store the plain values
in text fields, so a result that another version wrote opens even if it holds a value that is not listed here.
"""

from enum import StrEnum
from typing import Literal, Self

Effect = Literal["Invalid", "Failed", "NotComparable", "Note"]


class Explained(StrEnum):
    """A StrEnum whose members are written `NAME = "Value", "What it means. What to do."`."""

    help: str

    # The default is for mypy, which checks a lookup such as FaultReason("DnsFailed") against this signature.
    def __new__(cls, value: str, help_text: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.help = help_text
        return member


class VerdictReason(Explained):
    """Why a run has its verdict. A run that a fault or a problem decided has that word as its reason instead."""

    OBJECTIVES_MET = "ObjectivesMet", "The objectives were met."
    MEASURED = "Measured", "The run had no objectives, and it was measured without a fault or too many errors."
    NO_REGRESSION = "NoRegression", "An earlier comparison kept this run from passing, and the latest one does not."
    OBJECTIVE_MISSED = (
        "ObjectiveMissed",
        "A latency percentile was over its limit, or could not be measured. The message gives the figure or the cause.",
    )
    TOO_MANY_ERRORS = (
        "TooManyErrors",
        "More requests of a stage failed than `maxErrorRate` allows. Its `errors` give an example of each kind.",
    )
    NOTHING_SUCCEEDED = "NothingSucceeded", "No measured request succeeded. The message gives the most common error."
    NO_CAPACITY = (
        "NoCapacity",
        "A capacity search found no load that meets the objectives. Relax them, or make the server faster.",
    )
    SEARCH_INTERRUPTED = (
        "SearchInterrupted",
        "A capacity search ended before it had its answer. Remove the cause that the message gives, and run it again.",
    )
    REGRESSED = (
        "Regressed",
        "A figure is worse than the baseline by more than `gate.minChange` and the noise. Against a baseline target:"
        " it is surely worse, and may be so by `gate.minChange` or more.",
    )
    UNCONFIRMED = (
        "Unconfirmed",
        "A figure was worse than the baseline, and the run that should confirm that could not be measured or compared."
        " Remove the cause that the message gives, and run it again.",
    )
    INVALID_MEASUREMENT = (
        "InvalidMeasurement",
        "A stage is invalid, so its figures say nothing about the server. Its problem gives the cause and the cure.",
    )
    INCONCLUSIVE = (
        "Inconclusive",
        "The objectives were met, but only by figures that may be too low. The stage's problems say what to change.",
    )
    NOTHING_COMPARED = (
        "NothingCompared",
        "The run had to be compared with a baseline, and no figure could be. The message says what stood in the way.",
    )
    COMPARISON_INCOMPLETE = (
        "ComparisonIncomplete",
        "No regression was found, but part of the run could not be compared, or was too noisy. The message says why.",
    )
    CANCELLED = "Cancelled", "The run was cancelled. The stages that had finished are kept."


class FaultReason(Explained):
    """Why the load generator could not measure a target, or why a command could not do its work."""

    # The manifest
    BAD_INPUT = "BadInput", "A file or variable that the manifest names is wrong. The message says which, and how."
    INVALID_SPEC = (
        "InvalidSpec",
        "The spec breaks a rule that the API server cannot check. The message names the field.",
    )
    MISSING_REFERENCE = "MissingReference", "A Secret, ConfigMap or claim that the spec names is missing. Create it."

    # The checks before any load is sent
    DNS_FAILED = "DnsFailed", "The target's host name was not found. Check its spelling, and that DNS is reachable."
    UNREACHABLE = "Unreachable", "No connection to the target could be made. Check its address and any NetworkPolicy."
    TLS_FAILED = "TlsFailed", "The TLS handshake failed. Check the URL's scheme. For a private certificate, set `ca`."
    KEY_REFUSED = "KeyRefused", "The server refused the API key, or needs one. Check the target's `apiKey`."
    NOT_FOUND = "NotFound", "The server has no such path or model. Check the target's `url`, and then its `model`."
    RATE_LIMITED = (
        "RateLimited",
        "The server limited the key's rate before any load was sent. Wait, or raise its quota.",
    )
    PREFLIGHT_FAILED = "PreflightFailed", "A first, small request failed. The message quotes the server's reply."
    MODEL_NEEDED = "ModelNeeded", "The server lists several models, or none. Set the target's `model`."
    UNKNOWN_MODEL = "UnknownModel", "The server does not list the target's `model`. The message gives those it lists."
    WRONG_API = "WrongApi", "The model is served through another API. Set `workload.api` to the one in the message."
    IMAGES_REFUSED = (
        "ImagesRefused",
        "The model takes no images, or not so many or so large ones. Change or remove `workload.images`.",
    )
    PROMPTS_CUT = "PromptsCut", "The server shortens the prompts. Raise its context length, or send shorter prompts."
    OTHER_TRAFFIC = (
        "OtherTraffic",
        "Other clients use the server, and a capacity search would overload it for them."
        " Measure a server of your own, or set `load.search.allowOtherTraffic`.",
    )
    OTHER_TRAFFIC_UNKNOWN = (
        "OtherTrafficUnknown",
        "A capacity search cannot see whether other clients use the server."
        " Set the target's `podSelector`, or `load.search.allowOtherTraffic`.",
    )

    # During the run
    COORDINATOR_UNREACHABLE = (
        "CoordinatorUnreachable",
        "A worker did not reach the coordinator in time. Check that no NetworkPolicy blocks traffic between load pods.",
    )
    WORKER_LOST = "WorkerLost", "A worker ended or stopped answering. Check its log and its memory, and run again."
    TARGET_EVICTED = (
        "TargetEvicted",
        "A pod of the target was evicted, deleted, replaced or lost with its node. Run again once it is stable.",
    )
    SERVER_UNAVAILABLE = (
        "ServerUnavailable",
        "The server went down during a capacity search, and did not come back within `load.search.recoveryTimeout`.",
    )
    BUDGET_EXHAUSTED = (
        "BudgetExhausted",
        "The target used its share of `budget`, and was stopped with what it had. Raise the budget, and run again.",
    )
    API_UNAVAILABLE = "ApiUnavailable", "The coordinator lost the Kubernetes API server for too long. Run again."
    RUN_CLAIMED = "RunClaimed", "Another coordinator had started this run, and load is never sent twice. Run again."
    RUN_OVER = "RunOver", "A coordinator found that its run had already ended, so it stopped."
    UNREADABLE_DATA = "UnreadableData", "A ConfigMap that held the run's data was deleted or altered. Run again."
    INTERNAL_ERROR = "InternalError", "latbench has a defect. Please report it, with the message and the log."

    # Commands
    CANNOT_WRITE = "CannotWrite", "An output file could not be written. Check the path, its permissions and free space."
    API_ERROR = "ApiError", "The Kubernetes API server refused a request or did not answer. The message says which."
    NOT_INSTALLED = "NotInstalled", "The cluster lacks latbench's CRDs. `latbench doctor` says how to install them."
    NO_OPERATOR = "NoOperator", "No operator has started the benchmark. `latbench doctor` says why."
    STALLED = "Stalled", "A schedule cannot start its run. The message gives the cause."
    NOT_FINISHED = "NotFinished", "The schedule has not finished a run yet. Wait for one."
    NO_RESULT = "NoResult", "The benchmark has no result. The message says why."
    DELETED = "Deleted", "The benchmark was deleted, and its result with it."


class ProblemKind(StrEnum):
    """A finding that bears on the figures of a stage or a target.

    `effect` is the usual effect. Where a problem can have another, the help text says when.
    """

    effect: Effect
    help: str

    def __new__(cls, value: str, effect: Effect, help_text: str) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.effect = effect
        member.help = help_text
        return member

    # The load generator or its environment was at fault
    LATE_READS = (
        "LateReads",
        "Invalid",
        "Replies were read so late that a figure may be off by more than `load.timingTolerance`."
        " Give the workers more CPU, or raise `load.workers`.",
    )
    CLIENT_BEHIND = (
        "ClientBehind",
        "Invalid",
        "Requests were sent late, so the load was not as planned. Give the workers more CPU, or raise `load.workers`.",
    )
    CLIENT_LIMIT = (
        "ClientLimit",
        "Invalid",
        "A worker ran out of sockets. Raise the limit on open files, or raise `load.workers`.",
    )
    CLOCK_STEP = (
        "ClockStep",
        "Invalid",
        "A worker's clock was set during the stage. Have the time service adjust the clock gradually.",
    )
    NO_REQUESTS = (
        "NoRequests",
        "Invalid",
        "No request started during the stage, because replies take longer than it lasts. Raise its `duration`.",
    )
    WORKER_LOST = "WorkerLost", "Invalid", "A worker stopped answering during the stage. This ends the target's run."
    TARGET_EVICTED = (
        "TargetEvicted",
        "Invalid",
        "A pod of the target was evicted, deleted or replaced during the stage. This ends the target's run.",
    )
    SERVER_UNAVAILABLE = (
        "ServerUnavailable",
        "Invalid",
        "The server was down during this probe of a capacity search, so the probe says nothing about its load.",
    )

    # The server was at fault
    OVERLOADED = (
        "Overloaded",
        "Failed",
        "The server did not keep up, so its queue grew. Lower the load, or add replicas."
        " It is a note if the stage ran to its end and was not about to pass an objective.",
    )
    ERRORS_RAN_AWAY = (
        "ErrorsRanAway",
        "Failed",
        "More requests failed than `load.abortWhen` allows, so the stage was stopped. The message gives an example.",
    )
    USERS_STUCK = (
        "UsersStuck",
        "Failed",
        "Warm-up requests held the users of a concurrency stage far into it. Raise `load.warmup` if the server was"
        " cold. If those requests succeeded in the end, the stage is only not comparable.",
    )
    SERVER_CRASHED = (
        "ServerCrashed",
        "Failed",
        "A container of the target crashed in the run, even if other replicas took over. Read the server's log.",
    )
    SERVER_OUT_OF_MEMORY = (
        "ServerOutOfMemory",
        "Failed",
        "A managed server ran out of memory or GPU memory under load. Give it more, or use a smaller batch size.",
    )
    QUEUE_GROWING = "QueueGrowing", "Failed", "Latency kept rising during a probe, so its rate is above the capacity."
    ABANDONED = "Abandoned", "Failed", "A probe was stopped once it had clearly failed, or was no longer needed."
    TIME_LIMIT = "TimeLimit", "Failed", "A probe was stopped at `load.search.timeLimit`. Raise it for a closer answer."

    # The load was not the one that was asked for
    SHORT_WARMUP = (
        "ShortWarmup",
        "NotComparable",
        "The server had not reached a steady state, so its figures are too low. Raise `load.warmup`. It is a note if"
        " little was missing. It is invalid if replies were still slowing down in a stage that met its objectives.",
    )
    LOAD_DIFFERS = (
        "LoadDiffers",
        "NotComparable",
        "The stage is too short to have its rate or concurrency. Raise its `duration` or `requests`.",
    )
    PROMPT_LENGTH = (
        "PromptLength",
        "NotComparable",
        "The mean prompt length is over 5% from the one asked for. From 1% it is a note."
        " A prompt cannot be shorter than the chat template and any tools.",
    )
    OUTPUT_LENGTH = (
        "OutputLength",
        "NotComparable",
        "The mean output length is over 5% from the one asked for. From 1% it is a note."
        " The server does not honour `ignore_eos`, or its context is full.",
    )
    PROMPTS_CUT = (
        "PromptsCut",
        "NotComparable",
        "The server shortens the longest prompts. Raise its context length, or send shorter prompts.",
    )
    OTHER_TRAFFIC = (
        "OtherTraffic",
        "NotComparable",
        "Other clients used the server during the stage. Measure a server that has no other traffic."
        " It is a note if they sent up to 5% of the requests, or only one or two.",
    )
    NOT_DRAINED = (
        "NotDrained",
        "NotComparable",
        "The server still worked on requests of the previous stage. Raise `load.timeout`, or run this stage alone.",
    )
    UNEVEN_REPLICAS = (
        "UnevenReplicas",
        "NotComparable",
        "Some replicas served far more requests than others. A `deployment` target addresses each pod evenly."
        " It is a note unless requests queued and one replica had 1.5 times its share.",
    )
    UNPLANNED_CACHE_HITS = (
        "UnplannedCacheHits",
        "NotComparable",
        "The prefix cache served more prompt tokens than the workload plans, which shortens TTFT. Look for repeated"
        " prompts, or a system prompt that a gateway adds. It is a note up to 10% of the prompt tokens.",
    )
    INCONCLUSIVE = (
        "Inconclusive",
        "NotComparable",
        "The stage met its objectives, but might have missed them under the load that was asked for."
        " The message says what to change.",
    )

    # The replies could not be timed or counted in full
    STREAM_BUFFERED = (
        "StreamBuffered",
        "NotComparable",
        "Most tokens arrived in bunches, so TPOT and ITL are left out. Turn off the proxy's response buffering.",
    )
    NO_USAGE = (
        "NoUsage",
        "NotComparable",
        "Replies had no token counts, so each event counts as one token. Have the server or gateway send `usage`.",
    )
    USAGE_TOO_LOW = (
        "UsageTooLow",
        "NotComparable",
        "Replies had more events than tokens, so they have no TPOT. Measure the server without its gateway."
        " It is a note up to 5% of the replies.",
    )
    HIDDEN_TOKENS = (
        "HiddenTokens",
        "Note",
        "Tokens were billed and never streamed, such as hidden reasoning. They count in cost and throughput only.",
    )
    UNSEEN_TOKENS = (
        "UnseenTokens",
        "Note",
        "`usage` counts tokens that the stream does not show, so those replies have no TPOT. Judge ITL or E2E.",
    )
    TOOL_CALL_HELD_BACK = (
        "ToolCallHeldBack",
        "Note",
        "The server sent tool calls only once it had parsed them, so those replies have no TPOT. Judge E2E.",
    )
    ONE_PIECE = "OnePiece", "Note", "Some replies showed all their text at once, so they have no TPOT."
    EMPTY_EVENTS = "EmptyEvents", "Note", "The server sent events with no token, such as keep-alives. None is timed."
    THINKING_AS_TEXT = (
        "ThinkingAsText",
        "Note",
        "The model reasoned in plain text, so TTFO counts from `</think>`. Start the server with a reasoning parser.",
    )
    NO_ANSWER = (
        "NoAnswer",
        "Note",
        "Replies ended while the model was still reasoning, so they have no TTFO. Raise `workload.outputTokens`.",
    )
    ITL_SAMPLED = (
        "ItlSampled",
        "Note",
        "A worker was near its limit, so ITL comes from a random sample of streams. Raise `load.workers` to use all.",
    )
    PROCESS_CLOCK = (
        "ProcessClock",
        "Note",
        "The kernel gave no packet timestamps, so times include the worker's delay in reading. Linux gives them.",
    )

    # Other notes
    IMPRECISE = (
        "Imprecise",
        "Note",
        "Replies varied so widely that the stage ended before its figures were precise. Set a longer `duration`.",
    )
    WARMUP_ERRORS = "WarmupErrors", "Note", "Requests failed during the warm-up. They are not in the stage's figures."
    STAGE_LIMIT = "StageLimit", "Note", "The stage was stopped at latbench's limit on a stage's requests or duration."
    CONTEXT_NOT_CACHED = (
        "ContextNotCached",
        "Note",
        "Later turns found much less of their conversation in the prefix cache than they repeat. Keep each on one"
        " replica with a router and `conversation.sessionHeader`, or give the server more cache memory.",
    )
    NOT_FREED = (
        "NotFreed",
        "Note",
        "The server went on generating for clients that had given up. Have each proxy in front of it close its"
        " upstream connection when a client leaves.",
    )
    PREEMPTIONS = (
        "Preemptions",
        "Note",
        "The KV cache ran out, so the server paused requests. Give it more cache memory, or a smaller batch size.",
    )
    OTHER_TRAFFIC_UNKNOWN = (
        "OtherTrafficUnknown",
        "Note",
        "The requests of other clients could not all be counted. The message says why.",
    )
    DRAIN_UNKNOWN = (
        "DrainUnknown",
        "Note",
        "The previous stage gave up on requests, and the server does not show whether it still worked on them."
        " Set the target's `podSelector`, or run this stage alone.",
    )
    UNCALIBRATED = (
        "Uncalibrated",
        "Note",
        "The server did not count the tokens of a test prompt, so prompts are sized at one token a word.",
    )
    LONG_PROMPT_FAILED = (
        "LongPromptFailed",
        "Note",
        "The server refused a test prompt as long as the workload's longest. Raise its context length.",
    )
    ROWS_SKIPPED = "RowsSkipped", "Note", "Rows of a dataset or trace were left out. The message says how many and why."
    FILE = "File", "Note", "Says how a dataset or trace was read, where that may not be what you expect."
    PODS_NOT_FOUND = (
        "PodsNotFound",
        "Note",
        "The target's `podSelector` matched no ready pod, so restarts and evictions went unseen. Check its labels.",
    )
    FEW_CPUS = (
        "FewCpus",
        "Note",
        "A server with N GPUs ran on a node with fewer than 2(2 + N) CPUs, which may limit it. Use a larger node.",
    )
    MESH_SIDECAR = (
        "MeshSidecar",
        "Note",
        "The metrics of pods with Istio's sidecar could not be read. Set `prometheus.url`, or allow plain text.",
    )
    GPU_COUNT_UNKNOWN = (
        "GpuCountUnknown",
        "Note",
        "The target's pods do not show how many GPUs they use, so it has no cost. Set `price.gpus`.",
    )
    PROMETHEUS_UNAVAILABLE = (
        "PrometheusUnavailable",
        "Note",
        "Prometheus could not be queried, so GPU figures are missing. The message says why.",
    )
    DETAIL_DROPPED = "DetailDropped", "Note", "Some detail did not fit a ConfigMap and was left out. Use fewer stages."
    RECORDS_NOT_ARCHIVED = (
        "RecordsNotArchived",
        "Note",
        "The per-request records could not be uploaded to the archive. The message says why.",
    )


class ErrorKind(Explained):
    """Why a request failed. A reply with an HTTP error has its status as its kind instead, such as `HTTP 429`."""

    CONNECT_FAILED = "ConnectFailed", "No connection could be made. Check whether the server crashed or restarted."
    TLS = "TLS", "The TLS connection failed. Check the certificate of every replica, and the gateway's log."
    TIMEOUT = "Timeout", "The reply was not complete within `load.timeout`. Raise that, or lower the load."
    DISCONNECTED = (
        "Disconnected",
        "The connection closed during the reply. Look for a restart of the server, and raise the proxy's timeout.",
    )
    UNFINISHED = "Unfinished", "The reply ended with no finish reason. Check the server's log and the proxy's timeout."
    ERROR_EVENT = "ErrorEvent", "The server answered with status 200, and then sent an error. Read the server's log."
    ABORTED = "Aborted", "The server ended the reply with a finish reason such as `abort`. Read the server's log."
    CONTENT_FILTERED = (
        "ContentFiltered",
        "A content filter ended the reply. Relax the filter, or send real prompts with `workload.dataset`.",
    )
    CUT_SHORT = (
        "CutShort",
        "The reply ended before the length that other replies were held to. Read the gateway's log.",
    )
    NO_ANSWER = (
        "NoAnswer",
        "The server counted tokens and showed none, as when hidden reasoning uses them all."
        " Raise `workload.outputTokens`, or lower the reasoning effort in `extraBody`.",
    )
    EMPTY_REPLY = "EmptyReply", "The reply held no token. Raise `workload.outputTokens`, and check `extraBody`."
    NOT_STREAMED = "NotStreamed", "The server sent the reply in one piece. Set `workload.stream` to false."
    BAD_REPLY = (
        "BadReply",
        "The reply was not that of an OpenAI-compatible API. Check the target's `url` and any proxy.",
    )
    CLIENT_LIMIT = "ClientLimit", "The worker had no socket for the request. This makes the stage invalid."
    CUT_OFF = "CutOff", "latbench closed the request when it stopped the stage early. It does not count as failed."
    GAVE_UP = "GaveUp", "latbench closed the request, as `workload.giveUp` asks. It does not count as failed."
    OTHER = "Other", "The rarest kinds of error together, where a stage has too many kinds to list."


class ScheduleReason(Explained):
    """The reason of a schedule's condition or Event. Its `Passed` condition has the reason of its latest run."""

    SCHEDULED = "Scheduled", "Runs start on time."
    WAITING = "Waiting", "A run is due, and waits for the run in progress to finish."
    SUSPENDED = "Suspended", "No scheduled run starts, because `suspend` is true."
    NO_RUNS = "NoRuns", "No run has finished yet."
    RUN_STARTED = "RunStarted", "A run was started."
    RUN_PASSED = "RunPassed", "A run passed."
    RUN_FAILED = "RunFailed", "A run failed. The message says why."
    RUN_ERROR = "RunError", "A run ended without a verdict on the server. The message says why."
    RUN_CANCELLED = "RunCancelled", "A run was cancelled."
    ACCEPTED = "Accepted", "A run that the gate did not pass was accepted as the new baseline."
    SLOT_MISSED = "SlotMissed", "A run could not start within `startingDeadlineSeconds`, so it was skipped."
    HISTORY_LOST = "HistoryLost", "The history was deleted or altered. Restore it with `latbench history import`."
    INVALID_INPUT = "InvalidInput", "The schedule's spec or history cannot be used. The message says what to change."


def http_error_kind(status: int) -> str:
    """The error kind of a reply with this HTTP status."""
    return f"HTTP {status}"
