"""What to do about requests that failed."""

import re

from latbench.result.run import TargetResult
from latbench.result.stage import StageResult

_NAMED_ERROR = re.compile(r"requests failed \((?P<kind>[^:]+):")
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
_CURES = {
    "HTTP 400": _BAD_REQUEST,
    "HTTP 401": "the server refuses the API key; check that the target's apiKey has not expired or been revoked",
    "HTTP 402": "the account has no credit left; add some, or change the target's apiKey",
    "HTTP 403": "the server denies access; check the target's apiKey and headers, and any firewall's rate limit",
    "HTTP 404": "the server knows no such model or path; check the target's model and url",
    "HTTP 408": _GATEWAY_ERROR,
    "HTTP 413": "the requests are too large; lower workload.promptTokens, or raise the gateway's limit on a body",
    "HTTP 422": _BAD_REQUEST,
    "HTTP 429": "the server limits the rate; lower the stage's rate or concurrency, or have the key's quota raised",
    "HTTP 502": _GATEWAY_ERROR,
    "HTTP 503": "the server is overloaded or not ready; add replicas, or lower the stage's rate or concurrency",
    "HTTP 504": _GATEWAY_ERROR,
    "Timeout": "raise load.timeout if replies may take this long; if not, lower the load and read the server's log",
    "ConnectFailed": "the server stopped accepting connections; check whether it crashed or restarted",
    "TLS": "the TLS connection failed; check the certificate of every replica, and the gateway's log",
    "Disconnected": _CUT_STREAM,
    "Unfinished": _CUT_STREAM,
    "CutShort": "replies ended before their length; read the gateway's log, or set extraBody: {ignore_eos: false}",
    "ContentFiltered": "a content filter ended replies; relax it, or send real prompts with workload.dataset",
    "NoAnswer": "replies showed no token; raise workload.outputTokens, or lower the reasoning effort in extraBody",
    "EmptyReply": "replies held no token; raise workload.outputTokens, and check the target's extraBody",
    "BadReply": "replies were not those of an OpenAI-compatible API; check the target's url and any proxy",
}


def failed_throughout_warmup(target: TargetResult) -> bool:
    """Whether no request was measured because all that came before had failed."""
    if not target.totals or any(stage.requests.sent for stage in target.stages):
        return False
    return 0 < target.totals.warmup.requests == target.totals.warmup.failed


def error_cure(stage: StageResult) -> str | None:
    """For the stage's commonest error."""
    if stage.errors:
        return _CURES.get(stage.errors[0].kind, _SERVER_ERROR)
    # A stage that was stopped in its warm-up measured no request, and names the error only in its problem.
    messages = (problem.message for problem in stage.problems if problem.effect == "Failed")
    named = _NAMED_ERROR.search("\n".join(messages))
    return _CURES.get(named["kind"], _SERVER_ERROR) if named else None
