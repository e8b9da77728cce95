"""Checks that a server stores its responses and continues from them, before conversations rely on that."""

import secrets
from dataclasses import replace

from latbench.errors import CannotMeasure
from latbench.plan.commands import RequestTemplate
from latbench.plan.prompts import question
from latbench.plan.requests import Request
from latbench.plan.session import Session, id_header
from latbench.protocol.calibration import FIRST_PROBE_WORDS
from latbench.protocol.negotiation import error_of
from latbench.protocol.reply import Reply
from latbench.reasons import FaultReason, http_error_kind
from latbench.runner.preflight import Preflight

_ADVICE = (
    "remove conversation.previousResponseId, or have every replica read one store of responses"
    " (vLLM keeps one for each replica, and only with VLLM_ENABLE_RESPONSES_API_STORE=1)"
)


def check_stored_history(preflight: Preflight, template: RequestTemplate) -> None:
    """Sends two turns as the load would: with a session's header and cookies, and to two replicas if there are two."""
    session = Session(id_header(template.session_header, secrets.randbits(48)), [], 0)
    first = replace(preflight.probe(template.body), session=session)
    first.template.stored_history = True
    reply = preflight.send_until_not_busy(lambda: first, keep_parts=True)
    if error_of(reply):
        raise preflight.refusal(reply, "a small request failed", FaultReason.PREFLIGHT_FAILED)
    if template.keeps_cookies:
        session.keep_cookies(reply.cookies)
    added = reply.api.next_turn(reply.parts or [], question(secrets.randbits(48), FIRST_PROBE_WORDS))
    _check_second_turn(preflight, reply, replace(first, messages=[*first.messages, *added], turn=1))


def _check_second_turn(preflight: Preflight, first_reply: Reply, request: Request) -> None:
    reply = preflight.send_until_not_busy(lambda: request)
    if reply.error and reply.error_kind == http_error_kind(404):
        message = f"the server did not find its own last response ({reply.error[1][:500]}); {_ADVICE}"
        raise CannotMeasure(FaultReason.PREFLIGHT_FAILED, message)
    if error_of(reply):
        advice = f"the server refused a turn that names its last response; {_ADVICE}"
        raise preflight.refusal(reply, advice, FaultReason.PREFLIGHT_FAILED)
    before, after = ((each.usage.prompt_tokens or 0) if each.usage else 0 for each in (first_reply, reply))
    if before and after < before + FIRST_PROBE_WORDS / 2:
        raise CannotMeasure(
            FaultReason.PREFLIGHT_FAILED,
            f"the server ignores previous_response_id: it counted {before} prompt tokens for a first turn and"
            f" {after} for the second; {_ADVICE}",
        )
