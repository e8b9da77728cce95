"""A few small requests that prove the target works, find its path and its fields, and calibrate prompt lengths."""

import json
import secrets
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import gevent
from gevent.event import Event

from latbench.analysis.records import SentRequest
from latbench.errors import CannotMeasure
from latbench.plan.commands import Calibration, RequestTemplate
from latbench.plan.prompts import question
from latbench.plan.requests import Request
from latbench.protocol.address import generation_url, version_choices
from latbench.protocol.calibration import FIRST_PROBE_WORDS, LONG_PROMPT_TOKENS, LengthCalibrator, PromptsCut
from latbench.protocol.config import ClientConfig
from latbench.protocol.discovery import WRONG_PATH_ERRORS, Discovery
from latbench.protocol.negotiation import REJECTIONS, RequestForm, error_of, negotiate, request_forms
from latbench.protocol.reply import Reply
from latbench.result.stage import Problem
from latbench.runner.connection_pool import Pool
from latbench.runner.loop_monitor import LoopMonitor

_USUAL_TOKENS = 256
_CONNECT_S = 10
_HANG_UP_S = 0.02
# A cold engine can take a minute over its first request, however short the benchmark's own timeout is.
_MIN_TIMEOUT_S = 120
_RETRY_WAITS_S = (0.5, 1, 2)
_MAX_RETRY_AFTER_S = 60
_BUSY = frozenset({"HTTP 408", "HTTP 429", "HTTP 502", "HTTP 503", "HTTP 504", "HTTP 529"})
_BUSY_OR_REJECTED = frozenset({"HTTP 500", "ErrorEvent"})
_NOT_READY = ("PreflightFailed", "the server, or a gateway before it, is not ready; check that the model is loaded")
_ADVICE = {
    "HTTP 401": ("KeyRefused", "the server refused the API key, or needs one; check the target's apiKey"),
    "HTTP 403": ("KeyRefused", "the server denied access; check the target's apiKey, headers and url"),
    "HTTP 404": ("NotFound", "the server knows no such path or model; check the target's url, and then its model"),
    "HTTP 405": ("NotFound", "the server takes no request at this path; check the target's url"),
    "HTTP 429": ("RateLimited", "the server is rate-limiting this key before any load was sent"),
    "HTTP 502": _NOT_READY,
    "HTTP 503": _NOT_READY,
    "ConnectFailed": ("Unreachable", "the server cannot be reached; check its address and any NetworkPolicy"),
    "TLS": ("TlsFailed", "TLS failed; check the scheme, and set the target's ca for a private authority"),
}


class Preflight:
    """Notes in the route which path answers, and turns off its reuse of connections if the server keeps none."""

    def __init__(
        self, client_config: ClientConfig, discovery: Discovery, timeout_s: float, usual_output_tokens: int
    ) -> None:
        self.sent_requests: list[SentRequest] = []
        self.fits: dict[tuple[str, int], Calibration] = {}
        self._client_config, self._discovery = client_config, discovery
        self._api = client_config.api
        self._timeout_s = max(timeout_s, _MIN_TIMEOUT_S)
        self._usual_output_tokens = usual_output_tokens
        self._learnt: dict[str, tuple[RequestForm, LengthCalibrator]] = {}
        self._long_prompt_problems: dict[str, Problem] = {}
        self._wrong_paths: list[str] = []
        # One budget for all requests, or a server that rejects a field with a 500 would be waited for at each try.
        self._unclear_error_waits_s = iter(_RETRY_WAITS_S)

    def calibration(self, body: dict[str, Any], prompt_tokens: int) -> Calibration:
        key = _key(body), prompt_tokens
        if key not in self.fits:
            form, calibrator = self._learn(body)
            calibrator.check_up_to(prompt_tokens or _USUAL_TOKENS)
            self.fits[key] = Calibration(
                form.fields, form.limit_field, calibrator.overhead_tokens, calibrator.tokens_per_word
            )
        return self.fits[key]

    def check_long_prompt(self, body: dict[str, Any], prompt_tokens: int) -> None:
        """Most prompts of the workload fit by now, so trouble with its longest ones does not stop the run."""
        model = body["model"]
        if prompt_tokens <= LONG_PROMPT_TOKENS or self._discovery.contexts.get(model):
            return
        if model in self._long_prompt_problems:
            return
        try:
            self._learn(body)[1].check_up_to(prompt_tokens)
        except PromptsCut as cut:
            self._long_prompt_problems[model] = Problem(kind="PromptsCut", effect="NotComparable", message=str(cut))
        except CannotMeasure as error:
            message = f"the longest prompts may fail: {error}"
            self._long_prompt_problems[model] = Problem(kind="LongPromptFailed", effect="Note", message=message)

    def problems(self) -> Iterator[Problem]:
        yield from self._long_prompt_problems.values()
        for _, calibrator in self._learnt.values():
            if calibrator.unverified:
                message = f"{calibrator.unverified}, so prompts are sized at one token a word, which is unverified"
                yield Problem(kind="Uncalibrated", effect="Note", message=message)

    def explain_silence(self) -> CannotMeasure:
        """With no model to ask for, a request still tells a wrong address or a refused key from a missing model."""
        reply = self._send_to_any_path({"stream": False}, RequestForm({}, self._api.limit_fields[0], 1))
        kind, example = reply.error or ("", "")
        lacks_model = kind == "HTTP 404" and "model" in example.lower().replace(self._path().lower(), "")
        if kind in _ADVICE and not lacks_model:
            return self._failure(reply)
        return self._discovery.no_model()

    def _learn(self, body: dict[str, Any]) -> tuple[RequestForm, LengthCalibrator]:
        if _key(body) not in self._learnt:
            running_usage = self._discovery.server in ("vLLM", "simulator")
            stream_options = {"continuous_usage_stats": True} if running_usage else {}
            forms = request_forms(self._api, body["stream"], stream_options, self._usual_output_tokens)
            form, reply = negotiate(forms, lambda form: self._send_to_any_path(body, form))
            if error_of(reply):
                raise self._failure(reply)
            calibrator = LengthCalibrator(lambda words: self._count(body, form, words), _prompt_tokens(reply))
            self._learnt[_key(body)] = form, calibrator
        return self._learnt[_key(body)]

    def _count(self, body: dict[str, Any], form: RequestForm, words: int) -> int:
        reply = self._send_until_not_busy(body, form, words)
        if not (error := error_of(reply)):
            return _prompt_tokens(reply)
        if error[0] in REJECTIONS or error[0] == "HTTP 413":
            advice = f"the server took a short prompt and refused one of {words:,} words; send shorter prompts,"
            raise self._failure(reply, f"{advice} or raise its context length")
        raise self._failure(reply)

    def _send_to_any_path(self, body: dict[str, Any], form: RequestForm) -> Reply:
        """The first call settles the route's path. If none answers, it is left at the one whose error tells most."""
        if self._client_config.add_version is not None:
            return self._send_until_not_busy(body, form, FIRST_PROBE_WORDS)
        replies, paths = {}, {}
        for add_version in version_choices(self._client_config.urls[0]):
            self._client_config.add_version = add_version
            replies[add_version] = reply = self._send_until_not_busy(body, form, FIRST_PROBE_WORDS)
            paths[add_version] = self._path()
            if not reply.error or reply.error[0] not in WRONG_PATH_ERRORS:
                return reply
        about_model = [choice for choice, reply in replies.items() if "model" in str(reply.error).lower()]
        self._client_config.add_version = chosen = (about_model or list(replies))[0]
        self._wrong_paths = [path for choice, path in paths.items() if choice != chosen]
        return replies[chosen]

    def _send_until_not_busy(self, body: dict[str, Any], form: RequestForm, words: int) -> Reply:
        busy_waits_s = iter(_RETRY_WAITS_S)
        while True:
            reply = self._send(body, form, words)
            kind = reply.error[0] if reply.error else None
            if kind not in _BUSY | _BUSY_OR_REJECTED:
                return reply
            wait_s = next(busy_waits_s if kind in _BUSY else self._unclear_error_waits_s, None)
            asked_s = reply.retry_after_s or 0
            if wait_s is None or asked_s > _MAX_RETRY_AFTER_S:
                return reply
            gevent.sleep(max(wait_s, asked_s))

    def _send(self, body: dict[str, Any], form: RequestForm, words: int) -> Reply:
        message = {"role": "user", "content": question(secrets.randbits(48), words)}
        body = {name: value for name, value in body.items() if name != "min_tokens"}
        template = RequestTemplate("preflight", body, Calibration(form.fields, form.limit_field), None, None)
        request = Request(template, [message], output_tokens=form.output_tokens)
        reply, ended = Reply(body["stream"], form.output_tokens, api=self._api), Event()
        pool = Pool(self._client_config, self._client_config.urls[0], LoopMonitor(), lambda _: ended.set())
        try:
            pool.send(request.body(self._api), reply)
            if not ended.wait(_CONNECT_S) and not reply.connect_ns:
                pool.cut(reply, "ConnectFailed", f"no connection within {_CONNECT_S} s")
            if not ended.wait(self._timeout_s):
                pool.cut(reply, "Timeout", f"no reply within {self._timeout_s:g} s")
            if not reply.error and not self.fits:
                # llama.cpp hangs up after each stream without saying that it will, which would lose the next request.
                gevent.sleep(_HANG_UP_S)
                self._client_config.reuse_connections &= bool(pool.idle)
        finally:
            pool.retire()
        self.sent_requests.append(SentRequest(request, reply, 0, 0, 0))
        return reply

    def _path(self) -> str:
        return urlsplit(generation_url(self._client_config, self._client_config.urls[0])).path

    def _failure(self, reply: Reply, other_advice: str = "a first, small request failed") -> CannotMeasure:
        kind, example = reply.error or ("", "")
        reason, advice = _ADVICE.get(kind, ("PreflightFailed", other_advice))
        also_tried = "".join(f"; {path} was tried too" for path in self._wrong_paths)
        return CannotMeasure(reason, f"{advice} (POST {self._path()}: {kind}: {example[:500]}){also_tried}")


def _key(body: dict[str, Any]) -> str:
    return json.dumps(body, sort_keys=True)


def _prompt_tokens(reply: Reply) -> int:
    return (reply.usage.prompt_tokens if reply.usage else None) or 0
