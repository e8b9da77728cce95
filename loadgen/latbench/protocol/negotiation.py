"""Finds a form of request that a server takes: its optional fields, and the name and least size of its output limit."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from latbench.protocol.reply import Reply

COMMON_MIN_OUTPUT_TOKENS = 16
"""The least output limit of OpenAI's Responses API, and so of the gateways in front of it."""
# Gateways pass on a provider's refusal as a 500 or an error event. A tiny limit can also leave a reply empty.
REJECTIONS = frozenset({"HTTP 400", "HTTP 422", "HTTP 500", "ErrorEvent", "EmptyReply"})
_NEWER_LIMIT_FIELD = "max_completion_tokens"


@dataclass(frozen=True)
class RequestForm:
    fields: dict[str, Any]
    limit_field: str
    output_tokens: int


def error_of(reply: Reply) -> tuple[str, str] | None:
    """A reasoning model may spend a small limit where it cannot be seen, which is no fault of the request."""
    if reply.error and reply.error[0] in ("EmptyReply", "NoAnswer") and reply.finish_reason:
        return None
    return reply.error


def request_forms(chat: bool, stream: bool, running_usage: bool, usual_output_tokens: int) -> list[RequestForm]:
    """In the order to try them. Most servers take the first. The least standard field is dropped first."""
    usage_fields: list[dict[str, Any]] = []
    if stream and running_usage:
        usage_fields.append({"stream_options": {"include_usage": True, "continuous_usage_stats": True}})
    if stream:
        usage_fields.append({"stream_options": {"include_usage": True}})
    usage_fields.append({})
    length_fields: list[dict[str, Any]] = [{"ignore_eos": True}, {}]
    limit_fields = ["max_tokens", _NEWER_LIMIT_FIELD] if chat else ["max_tokens"]
    sizes = sorted({min(COMMON_MIN_OUTPUT_TOKENS, usual_output_tokens), usual_output_tokens})
    forms = [RequestForm(usage_fields[0] | length_fields[0], "max_tokens", 1)]
    # Every size is tried under one name before the next name, which a server may take and then ignore.
    for limit_field, size, usage, length in product(limit_fields, sizes, usage_fields, length_fields):
        form = RequestForm(usage | length, limit_field, size)
        if form not in forms:
            forms.append(form)
    return forms


def negotiate(forms: list[RequestForm], send: Callable[[RequestForm], Reply]) -> tuple[RequestForm, Reply]:
    """The first form that is not rejected, with its reply. If all are, the one whose error tells most."""
    untried = list(forms)
    plainest: dict[str, tuple[RequestForm, Reply]] = {}
    while untried:
        form = untried.pop(0)
        reply = send(form)
        error = error_of(reply)
        if not error or error[0] not in REJECTIONS:
            return form, reply
        if not form.fields:
            plainest[form.limit_field] = form, reply
        if _asks_for_newer_limit_field(error[1]):
            untried.sort(key=lambda other: other.limit_field != _NEWER_LIMIT_FIELD)
    attempts = [plainest[name] for name in ("max_tokens", _NEWER_LIMIT_FIELD) if name in plainest]
    # Both names were tried, so a complaint about the name is not the cause.
    telling = [(form, reply) for form, reply in attempts if _NEWER_LIMIT_FIELD not in str(reply.error)]
    return (telling or attempts)[-1]


def _asks_for_newer_limit_field(message: str) -> bool:
    return _NEWER_LIMIT_FIELD in message and "instead" in message
