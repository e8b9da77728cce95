"""Signs that a probe met an outage, which says nothing about the server's capacity."""

import numpy as np

from latbench.analysis.group_run import GroupRun, ends_s
from latbench.analysis.records import Records
from latbench.reasons import ErrorKind, http_error_kind

MIN_SILENCE_S = 1.0
_SILENCE_IN_USUAL_WAITS = 3
_STEP_S = 0.1
_OUTAGE_ERROR_KINDS = {
    ErrorKind.CONNECT_FAILED,
    ErrorKind.DISCONNECTED,
    ErrorKind.TLS,
    ErrorKind.TIMEOUT,
    ErrorKind.ERROR_EVENT,
    *(http_error_kind(status) for status in (404, *range(500, 600))),
}
"""Some gateways answer 404 while they have no ready backend."""


def outage_errors(group_run: GroupRun) -> dict[str, str]:
    """By kind, an example of each error that a server gives when it is down. An overloaded one gives them too."""
    return {
        kind: example
        for kinds in group_run.record_store.errors.values()
        for kind, (_, example) in kinds.items()
        if kind in _OUTAGE_ERROR_KINDS
    }


def usual_wait_s(records: Records) -> float:
    """The median time until a reply's first token, or until all of it where it is not streamed."""
    answered = records[records["ok"]]
    waits_ms = np.where(np.isnan(answered["ttft_ms"]), answered["took_ms"], answered["ttft_ms"])
    return float(np.median(waits_ms)) / 1e3 if len(answered) else 0


def silence_s(group_run: GroupRun, idle_wait_s: float) -> float | None:
    """The longest time from a request until any stream got a token, if that is far over an idle server's wait.

    An overloaded server keeps sending tokens to some streams. One that hangs or is down sends none.
    """
    records = group_run.record_store.records
    if not len(records):
        return None
    first_steps = (records["start_s"] / _STEP_S).astype(np.int64)
    last_steps = (ends_s(records) / _STEP_S).astype(np.int64)
    steps = int(last_steps.max()) + 1
    opened, closed = (np.bincount(each, minlength=steps + 1) for each in (first_steps, last_steps + 1))
    has_open_request = np.cumsum(opened - closed)[:steps] > 0
    has_tokens = group_run.record_store.tokens_between(np.arange(steps + 1) * _STEP_S) > 0
    has_tokens[last_steps[records["ok"]]] = True
    waiting_steps, token_steps = np.flatnonzero(has_open_request & ~has_tokens), np.flatnonzero(has_tokens)
    next_token_steps = np.append(token_steps, steps)[np.searchsorted(token_steps, waiting_steps)]
    longest_s = _STEP_S * float((next_token_steps - waiting_steps).max(initial=0))
    return longest_s if longest_s > max(MIN_SILENCE_S, _SILENCE_IN_USUAL_WAITS * idle_wait_s) else None
