"""Sends a few small requests to check the target, find its path and its fields, and calibrate prompt lengths."""

import json
import secrets
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import gevent
from msgspec.structs import replace

from latbench.analysis.records import SentRequest
from latbench.engines import UNIDENTIFIED
from latbench.errors import CannotMeasure
from latbench.plan.commands import Calibration, RequestTemplate
from latbench.plan.prompts import question
from latbench.plan.requests import Request
from latbench.protocol.address import generation_url, version_choices
from latbench.protocol.apis import CHAT, EMBEDDINGS, RERANK, Api
from latbench.protocol.calibration import FIRST_PROBE_WORDS, LONG_PROMPT_TOKENS, LengthCalibrator, PromptsCut
from latbench.protocol.config import ClientConfig
from latbench.protocol.discovery import BUSY_ERRORS, WRONG_PATH_ERRORS, Discovery
from latbench.protocol.negotiation import REJECTIONS, RequestForm, error_of, negotiate, request_forms
from latbench.protocol.pooling_reply import PoolingReply
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind, FaultReason, ProblemKind, http_error_kind
from latbench.result.stage import Problem
from latbench.runner.connection_pool import ConnectionPool
from latbench.runner.event_loop import EventLoop

_USUAL_PROMPT_TOKENS = 256
_CONNECT_TIMEOUT_S = 10
_CLOSE_WAIT_S = 0.02
# A cold engine can take a minute over its first request, however short the benchmark's own timeout is.
_MIN_TIMEOUT_S = 120
_RETRY_WAITS_S = (0.5, 1, 2)
_MAX_RETRY_AFTER_S = 60
# These may mean that the server is busy, or that it rejects a field.
_UNCLEAR_ERRORS = frozenset({http_error_kind(500), ErrorKind.ERROR_EVENT})
# How servers answer an API that their model does not have. TEI sends 424.
_WRONG_API_ERRORS = REJECTIONS | {*map(http_error_kind, (404, 405, 424, 501)), ErrorKind.BAD_REPLY}
_NOT_READY = (
    FaultReason.PREFLIGHT_FAILED,
    "the server, or a gateway before it, is not ready; check that the model is loaded",
)
_ADVICE = {
    http_error_kind(401): (
        FaultReason.KEY_REFUSED,
        "the server refused the API key, or needs one; check the target's apiKey",
    ),
    http_error_kind(403): (
        FaultReason.KEY_REFUSED,
        "the server denied access; check the target's apiKey, headers and url",
    ),
    http_error_kind(404): (
        FaultReason.NOT_FOUND,
        "the server knows no such path or model; check the target's url, and then its model",
    ),
    http_error_kind(405): (FaultReason.NOT_FOUND, "the server takes no request at this path; check the target's url"),
    http_error_kind(429): (FaultReason.RATE_LIMITED, "the server is rate-limiting this key before any load was sent"),
    http_error_kind(502): _NOT_READY,
    http_error_kind(503): _NOT_READY,
    ErrorKind.CONNECT_FAILED: (
        FaultReason.UNREACHABLE,
        "the server cannot be reached; check its address and any NetworkPolicy",
    ),
    ErrorKind.TLS: (
        FaultReason.TLS_FAILED,
        "TLS failed; check the scheme, and set the target's ca for a private authority",
    ),
}


class Preflight:
    """Changes `client_config`: sets the path that answers, and turns off reuse if the server closes connections."""

    def __init__(
        self, client_config: ClientConfig, discovery: Discovery, timeout_s: float, usual_output_tokens: int
    ) -> None:
        self.sent_requests: list[SentRequest] = []
        self.calibrations: dict[tuple[str, int], Calibration] = {}
        self._client_config, self._discovery = client_config, discovery
        self._api = client_config.api
        self._timeout_s = max(timeout_s, _MIN_TIMEOUT_S)
        self._usual_output_tokens = usual_output_tokens
        self._negotiated: dict[str, tuple[RequestForm, LengthCalibrator]] = {}
        self._long_prompt_problems: dict[str, Problem] = {}
        self._wrong_paths: list[str] = []
        # One budget for all requests, or a server that rejects a field with a 500 would be waited for at each try.
        self._unclear_error_waits_s = iter(_RETRY_WAITS_S)

    def calibration(self, body: dict[str, Any], prompt_tokens: int) -> Calibration:
        key = _body_key(body), prompt_tokens
        if key not in self.calibrations:
            form, calibrator = self._negotiate(body)
            calibrator.check_up_to(prompt_tokens or _USUAL_PROMPT_TOKENS)
            self.calibrations[key] = Calibration(
                form.fields, form.limit_field, calibrator.overhead_tokens, calibrator.tokens_per_word
            )
        return self.calibrations[key]

    def check_long_prompt(self, body: dict[str, Any], prompt_tokens: int) -> None:
        """Most prompts of the workload fit by now, so trouble with its longest ones does not stop the run."""
        model = body["model"]
        is_short = prompt_tokens <= LONG_PROMPT_TOKENS and not self._api.check_outputs
        if is_short or self._discovery.context_tokens.get(model):
            return
        if model in self._long_prompt_problems:
            return
        try:
            _, calibrator = self._negotiate(body)
            calibrator.check_up_to(prompt_tokens)
        except PromptsCut as cut:
            self._long_prompt_problems[model] = Problem.of(ProblemKind.PROMPTS_CUT, str(cut))
        except CannotMeasure as error:
            message = f"the longest prompts may fail: {error}"
            self._long_prompt_problems[model] = Problem.of(ProblemKind.LONG_PROMPT_FAILED, message)

    def problems(self) -> Iterator[Problem]:
        yield from self._long_prompt_problems.values()
        for _, calibrator in self._negotiated.values():
            if calibrator.unverified:
                message = f"{calibrator.unverified}, so prompts are sized at one token a word, which is unverified"
                yield Problem.of(ProblemKind.UNCALIBRATED, message)

    def missing_model_error(self) -> CannotMeasure:
        """Why no model is known. A request without one tells a wrong address or a refused key from a missing list."""
        reply = self._send_to_any_path(_plain_body(self._api), RequestForm({}, self._api.limit_fields[0], 1))
        kind, message = reply.error or ("", "")
        lacks_model = kind == http_error_kind(404) and "model" in message.lower().replace(self._path().lower(), "")
        if (kind in _ADVICE or kind in BUSY_ERRORS) and not lacks_model:
            return self._error(reply)
        return self._discovery.no_model_error()

    def _negotiate(self, body: dict[str, Any]) -> tuple[RequestForm, LengthCalibrator]:
        if _body_key(body) not in self._negotiated:
            form, reply = self._find_form(body)
            if error_of(reply):
                raise self._wrong_api_error(body, reply) or self._error(reply)
            calibrator = LengthCalibrator(
                lambda words: self._count_prompt_tokens(body, form, words), _prompt_tokens(reply)
            )
            self._negotiated[_body_key(body)] = form, calibrator
        return self._negotiated[_body_key(body)]

    def _find_form(self, body: dict[str, Any]) -> tuple[RequestForm, Reply]:
        stream_options = dict((self._discovery.engine or UNIDENTIFIED).stream_options)
        forms = request_forms(self._api, body["stream"], stream_options, self._usual_output_tokens)
        return negotiate(forms, lambda form: self._send_to_any_path(body, form))

    def _answers(self, api: Api, model: str) -> bool:
        """Whether a request with no field of the user's succeeds."""
        client_config = replace(self._client_config, api_name=api.name, add_version=None)
        other = Preflight(client_config, self._discovery, self._timeout_s, self._usual_output_tokens)
        other._unclear_error_waits_s = iter(())
        _, reply = other._find_form(_plain_body(api) | {"model": model})
        return not error_of(reply)

    def _wrong_api_error(self, body: dict[str, Any], reply: Reply) -> CannotMeasure | None:
        """Tries the APIs of the other kinds of model."""
        if reply.error_kind not in _WRONG_API_ERRORS:
            return None
        model, has_own_fields = body["model"], bool(body.keys() - {"model", "stream"})
        others = [api for api in (CHAT, EMBEDDINGS, RERANK) if api.check_outputs is not self._api.check_outputs]
        answering = [api.name for api in others if self._answers(api, model)]
        if not answering or (has_own_fields and self._answers(self._api, model)):
            return None
        advice = f"{model} does not answer api: {self._api.name}; set workload.api to {' or '.join(answering)}"
        return self._quoting(reply, advice, FaultReason.WRONG_API)

    def probe(self, body: dict[str, Any]) -> Request:
        """A short request in the form that the server takes."""
        form, _ = self._negotiate(body)
        return self._request(body, form, FIRST_PROBE_WORDS)

    def _count_prompt_tokens(self, body: dict[str, Any], form: RequestForm, words: int) -> int:
        reply = self._send_words(body, form, words)
        if not error_of(reply):
            return _prompt_tokens(reply)
        if reply.error_kind in REJECTIONS or reply.error_kind == http_error_kind(413):
            advice = f"the server took a short prompt and refused one of {words:,} words; send shorter prompts,"
            raise self._error(reply, f"{advice} or raise its context length")
        raise self._error(reply)

    def _send_to_any_path(self, body: dict[str, Any], form: RequestForm) -> Reply:
        """The first call decides the path. If none answers, the one with the most useful error is kept."""
        if self._client_config.add_version is not None:
            return self._send_words(body, form, FIRST_PROBE_WORDS)
        replies, paths = {}, {}
        for add_version in version_choices(self._client_config.urls[0]):
            self._client_config.add_version = add_version
            reply = self._send_words(body, form, FIRST_PROBE_WORDS)
            replies[add_version] = reply
            paths[add_version] = self._path()
            if reply.error_kind not in WRONG_PATH_ERRORS:
                return reply
        about_model = [choice for choice, reply in replies.items() if "model" in str(reply.error).lower()]
        chosen = about_model[0] if about_model else next(iter(replies))
        self._client_config.add_version = chosen
        self._wrong_paths = [path for choice, path in paths.items() if choice != chosen]
        return replies[chosen]

    def _send_words(self, body: dict[str, Any], form: RequestForm, words: int) -> Reply:
        return self.send_until_not_busy(lambda: self._request(body, form, words))

    def send_until_not_busy(self, new_request: Callable[[], Request], keep_parts: bool = False) -> Reply:
        busy_waits_s = iter(_RETRY_WAITS_S)
        while True:
            reply = self.send(new_request(), keep_parts)
            if reply.error_kind in BUSY_ERRORS:
                wait_s = next(busy_waits_s, None)
            elif reply.error_kind in _UNCLEAR_ERRORS:
                wait_s = next(self._unclear_error_waits_s, None)
            else:
                return reply
            asked_s = reply.retry_after_s or 0
            if wait_s is None or asked_s > _MAX_RETRY_AFTER_S:
                return reply
            gevent.sleep(max(wait_s, asked_s))

    def _request(self, body: dict[str, Any], form: RequestForm, words: int) -> Request:
        message = {"role": "user", "content": question(secrets.randbits(48), words)}
        body = {name: value for name, value in body.items() if name != "min_tokens"}
        template = RequestTemplate("preflight", body, Calibration(form.fields, form.limit_field), None, None)
        if self._api.check_outputs:
            return Request(template, [message], output_tokens=0, inputs=1)
        return Request(template, [message], output_tokens=form.output_tokens)

    def send(self, request: Request, keep_parts: bool = False) -> Reply:
        """Sends one request on a connection of its own, and waits for the reply."""
        if request.inputs:
            reply: Reply = PoolingReply(self._api, request.inputs, request.fields)
        else:
            reply = Reply(request.template.body["stream"], request.output_tokens, keep_parts, api=self._api)
        urls, event_loop = self._client_config.urls, EventLoop()
        pool = ConnectionPool(self._client_config, urls[request.turn % len(urls)], event_loop, lambda _: None)
        try:
            pool.send(request.body(self._api), reply, request.session.header_lines if request.session else b"")
            if not event_loop.run(_CONNECT_TIMEOUT_S, lambda: reply.done) and not reply.connect_ns:
                pool.cut(reply, ErrorKind.CONNECT_FAILED, f"no connection within {_CONNECT_TIMEOUT_S} s")
            if not event_loop.run(self._timeout_s, lambda: reply.done):
                pool.cut(reply, ErrorKind.TIMEOUT, f"no reply within {self._timeout_s:g} s")
            if not reply.error and not self.calibrations:
                # llama.cpp closes the connection after a stream without saying so, which would lose the next request.
                event_loop.run(_CLOSE_WAIT_S, lambda: not pool.idle)
                self._client_config.reuse_connections &= bool(pool.idle)
        finally:
            pool.retire()
            event_loop.close()
        self.sent_requests.append(SentRequest(request, reply, 0, 0, 0))
        return reply

    def _path(self) -> str:
        return urlsplit(generation_url(self._client_config, self._client_config.urls[0])).path

    def _error(self, reply: Reply, other_advice: str = "a first, small request failed") -> CannotMeasure:
        kind, _ = reply.error or ("", "")
        reason, advice = _ADVICE.get(kind, (FaultReason.PREFLIGHT_FAILED, other_advice))
        return self._quoting(reply, advice, reason)

    def refusal(self, reply: Reply, advice: str, reason: FaultReason) -> CannotMeasure:
        """The error for a request that asked for more than an earlier one, unless it failed for another cause."""
        if reply.error_kind in _ADVICE:
            return self._error(reply)
        return self._quoting(reply, advice, reason)

    def _quoting(self, reply: Reply, advice: str, reason: FaultReason) -> CannotMeasure:
        kind, message = reply.error or ("", "")
        also_tried = "".join(f"; {path} was tried too" for path in self._wrong_paths)
        return CannotMeasure(reason, f"{advice} (POST {self._path()}: {kind}: {message[:500]}){also_tried}")


def _plain_body(api: Api) -> dict[str, Any]:
    return {"stream": None if api.check_outputs else False}


def _body_key(body: dict[str, Any]) -> str:
    return json.dumps(body, sort_keys=True)


def _prompt_tokens(reply: Reply) -> int:
    return (reply.usage.prompt_tokens or 0) if reply.usage else 0
