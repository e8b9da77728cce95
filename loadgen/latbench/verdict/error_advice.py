"""What to do about requests that failed."""

from latbench.reasons import ErrorKind, http_error_kind
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult

_SERVER_ERROR = "read the server's log; if a lighter stage passes, add replicas or lower the stage's load"
_GATEWAY_ERROR = (
    "a gateway got no reply from the server; check that the server is up and the gateway's timeout is long enough,"
    " or measure the server directly with a deployment target"
)
_CUT_STREAM = (
    "the server or a proxy ended replies early; look for a restart in the server's log, and raise the proxy's timeout"
)
_BAD_REQUEST = (
    "the server rejects these requests; check the target's extraBody, and that workload.promptTokens and outputTokens"
    " fit the model's context"
)
_ADVICE_BY_ERROR: dict[str, str] = {
    http_error_kind(400): _BAD_REQUEST,
    http_error_kind(401): (
        "the server refuses the API key; check that the target's apiKey has not expired or been revoked"
    ),
    http_error_kind(402): "the account has no credit left; add some, or change the target's apiKey",
    http_error_kind(403): (
        "the server denies access; check the target's apiKey and headers, and any firewall's rate limit"
    ),
    http_error_kind(404): (
        "the server knows no such model, path or stored response; check the target's model and url, and with"
        " previousResponseId that its replicas share their store"
    ),
    http_error_kind(408): _GATEWAY_ERROR,
    http_error_kind(413): (
        "the requests are too large; lower workload.promptTokens, or raise the gateway's limit on a body"
    ),
    http_error_kind(422): _BAD_REQUEST,
    http_error_kind(429): (
        "the server limits the rate; lower the stage's rate or concurrency, or have the key's quota raised"
    ),
    http_error_kind(502): _GATEWAY_ERROR,
    http_error_kind(503): (
        "the server is overloaded or not ready; add replicas, or lower the stage's rate or concurrency"
    ),
    http_error_kind(504): _GATEWAY_ERROR,
    http_error_kind(529): "the provider is overloaded, whatever this run sends; try again later",
    ErrorKind.TIMEOUT: (
        "raise load.timeout if replies may take this long; if not, lower the load and read the server's log"
    ),
    ErrorKind.CONNECT_FAILED: "the server stopped accepting connections; check whether it crashed or restarted",
    ErrorKind.TLS: "the TLS connection failed; check the certificate of every replica, and the gateway's log",
    ErrorKind.DISCONNECTED: _CUT_STREAM,
    ErrorKind.UNFINISHED: _CUT_STREAM,
    ErrorKind.CUT_SHORT: (
        "replies ended before their length; read the gateway's log, or set extraBody: {ignore_eos: false}"
    ),
    ErrorKind.CONTENT_FILTERED: "a content filter ended replies; relax it, or send real prompts with workload.dataset",
    ErrorKind.NO_ANSWER: (
        "replies showed no token; raise workload.outputTokens, or lower the reasoning effort in extraBody"
    ),
    ErrorKind.EMPTY_REPLY: "replies held no token; raise workload.outputTokens, and check the target's extraBody",
    ErrorKind.BAD_REPLY: "replies were not those of workload.api; check the target's url and any proxy",
}


def failed_throughout_warmup(target: TargetResult) -> bool:
    """Whether no request was measured because all that came before had failed."""
    if not target.totals or any(stage.requests.sent for stage in target.stages):
        return False
    warmup = target.totals.warmup
    return warmup.requests > 0 and warmup.failed == warmup.requests


def error_advice(stage: StageResult) -> str | None:
    """What to do about the stage's most common error. None if no request failed."""
    kinds = [error.kind for error in stage.errors]
    # A stage that was stopped in its warm-up measured no request, so only its problem has the error.
    kinds += [problem.error_kind for problem in stage.problems if problem.effect == "Failed" and problem.error_kind]
    return _ADVICE_BY_ERROR.get(kinds[0], _SERVER_ERROR) if kinds else None
