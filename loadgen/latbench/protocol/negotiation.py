"""Finds a form of request that a server takes: its optional fields, and the name and size of its output limit."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from latbench.protocol.apis import Api, Fields
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind, http_error_kind

COMMON_MIN_OUTPUT_TOKENS = 16
"""The minimum output limit of OpenAI's Responses API, and so of the gateways in front of it."""
# Gateways pass on a provider's refusal as a 500 or an error event. A tiny limit can also leave a reply empty.
REJECTIONS = frozenset({*map(http_error_kind, (400, 422, 500)), ErrorKind.ERROR_EVENT, ErrorKind.EMPTY_REPLY})


@dataclass(frozen=True)
class RequestForm:
    fields: Fields
    limit_field: str
    output_tokens: int


def error_of(reply: Reply) -> tuple[str, str] | None:
    """The reply's error, unless it only shows that hidden reasoning used up a small output limit."""
    if reply.error and reply.error[0] in (ErrorKind.EMPTY_REPLY, ErrorKind.NO_ANSWER) and reply.finish_reason:
        return None
    return reply.error


def request_forms(api: Api, stream: bool, extra_stream_options: Fields, usual_output_tokens: int) -> list[RequestForm]:
    """The forms in the order to try them. Most servers take the first."""
    field_sets = api.optional_fields(stream, extra_stream_options)
    limits = sorted({min(COMMON_MIN_OUTPUT_TOKENS, usual_output_tokens), usual_output_tokens})
    forms = [RequestForm(field_sets[0], api.limit_fields[0], 1)]
    # Every limit is tried under one name before the next name, which a server may take and then ignore.
    for limit_field, limit, fields in product(api.limit_fields, limits, field_sets):
        form = RequestForm(fields, limit_field, limit)
        if form not in forms:
            forms.append(form)
    return forms


def negotiate(forms: list[RequestForm], send: Callable[[RequestForm], Reply]) -> tuple[RequestForm, Reply]:
    """Returns the first form that is not rejected, with its reply. If all are, the one with the most useful error."""
    limit_fields = list(dict.fromkeys(form.limit_field for form in forms))
    other_limit_fields = limit_fields[1:]
    untried = list(forms)
    plainest_attempts: dict[str, tuple[RequestForm, Reply]] = {}
    while untried:
        form = untried.pop(0)
        reply = send(form)
        error = error_of(reply)
        if not error:
            return form, reply
        kind, message = error
        if kind not in REJECTIONS:
            return form, reply
        if not form.fields:
            plainest_attempts[form.limit_field] = form, reply
        # OpenAI answers "Use 'max_completion_tokens' instead", so the forms with that name are tried next.
        suggested = [name for name in other_limit_fields if name in message and "instead" in message]
        untried.sort(key=lambda other: other.limit_field not in suggested)
    attempts = [plainest_attempts[name] for name in limit_fields]
    # Every name was tried, so an error about the limit's name is not the cause.
    for form, reply in reversed(attempts):
        if not any(name in str(reply.error) for name in other_limit_fields):
            return form, reply
    return attempts[-1]
