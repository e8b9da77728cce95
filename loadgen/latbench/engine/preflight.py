"""A few one-token requests that prove the target works, find the fields it takes, and calibrate prompt lengths."""

import json
import secrets
from itertools import product
from typing import Any

import gevent
from gevent.event import Event

from latbench.analysis.records import Flight
from latbench.engine.pool import Pool
from latbench.engine.pulse import Pulse
from latbench.errors import CannotMeasure
from latbench.planning.calls import Call
from latbench.planning.orders import Fit, Mold, Route
from latbench.planning.prompts import question
from latbench.wire.discovery import Discovery
from latbench.wire.reply import Reply

_FEW_WORDS = 32
_MORE_WORDS = 48
_USUAL_TOKENS = 256
_CONNECT_S = 10
_HANG_UP_S = 0.02
# A cold engine can take a minute over its first request, however short the benchmark's own timeout is.
_LEAST_TIMEOUT_S = 120
_REJECTED = ("HTTP 400", "HTTP 422")
_ADVICE = {
    "HTTP 401": ("KeyRefused", "the server refused the API key, or needs one; check the target's apiKey"),
    "HTTP 403": ("KeyRefused", "the server denied access; check the target's apiKey and headers"),
    "HTTP 404": ("NotFound", "the server knows no such model or path; check the target's model and URL"),
    "HTTP 429": ("RateLimited", "the server is rate-limiting this key before any load was sent"),
    "ConnectFailed": ("Unreachable", "the server cannot be reached; check its address and any NetworkPolicy"),
    "TLS": ("TlsFailed", "TLS failed; check the scheme, and set the target's ca for a private authority"),
}


class Preflight:
    """Turns off the route's reuse of connections if the server does not keep them."""

    def __init__(self, route: Route, discovery: Discovery, timeout_s: float) -> None:
        self.flights: list[Flight] = []
        self.fits: dict[str, Fit] = {}
        self._route, self._discovery = route, discovery
        self._timeout_s = max(timeout_s, _LEAST_TIMEOUT_S)

    def fit(self, body: dict[str, Any], prompt_tokens: int) -> Fit:
        key = json.dumps(body, sort_keys=True)
        if key not in self.fits:
            fit, few = self._find_fields(body)
            if few:
                words = max((prompt_tokens or _USUAL_TOKENS) - (few - _FEW_WORDS), _MORE_WORDS)
                more = _prompt_tokens(_checked(self._send(body, fit, words)))
                fit.tokens_per_word = (more - few) / (words - _FEW_WORDS) if more > few else 1
                fit.overhead_tokens = few - fit.tokens_per_word * _FEW_WORDS
            self.fits[key] = fit
        return self.fits[key]

    def explain_silence(self) -> CannotMeasure:
        """With no model to ask for, a request still tells an unreachable server or a refused key from the rest."""
        reply = self._send({"stream": False}, Fit(), 1)
        if reply.error and reply.error[0] in _ADVICE.keys() - {"HTTP 404"}:
            _checked(reply)
        return self._discovery.no_model()

    def _find_fields(self, body: dict[str, Any]) -> tuple[Fit, int]:
        """Drops the optional fields that the server rejects, the least standard first."""
        running = {"continuous_usage_stats": True} if self._discovery.server in ("vLLM", "simulator") else {}
        usage = [{"stream_options": {"include_usage": True, **running}}, {}] if body["stream"] else [{}]
        limits = ["max_tokens", "max_completion_tokens"] if self._route.chat else ["max_tokens"]
        replies = []
        for options, limit, length in product(usage, limits, [{"ignore_eos": True}, {}]):
            fit = Fit(options | length, limit)
            replies.append(reply := self._send(body, fit, _FEW_WORDS))
            if not reply.error or reply.error[0] not in _REJECTED:
                return fit, _prompt_tokens(_checked(reply))
        raise _failure(replies[1])  # the plainest request

    def _send(self, body: dict[str, Any], fit: Fit, words: int) -> Reply:
        message = {"role": "user", "content": question(secrets.randbits(48), words)}
        body = {name: value for name, value in body.items() if name != "min_tokens"}
        call = Call(Mold("preflight", body, fit, None, None), [message], output_tokens=1)
        reply, ended = Reply(body["stream"], most_tokens=1000), Event()
        pool = Pool(self._route, self._route.urls[0], Pulse(), lambda _: ended.set())
        try:
            pool.send(call.body(self._route.chat), reply)
            if not ended.wait(_CONNECT_S) and not reply.connect_ns:
                pool.cut(reply, "ConnectFailed", f"no connection within {_CONNECT_S} s")
            if not ended.wait(self._timeout_s):
                pool.cut(reply, "Timeout", f"no reply to a one-token request within {self._timeout_s:g} s")
            if not reply.error and not self.fits:
                # llama.cpp hangs up after each stream without saying that it will, which would lose the next request.
                gevent.sleep(_HANG_UP_S)
                self._route.reuse_connections &= bool(pool.idle)
        finally:
            pool.retire()
        self.flights.append(Flight(call, reply, 0, 0, 0))
        return reply


def _prompt_tokens(reply: Reply) -> int:
    return (reply.usage.prompt_tokens if reply.usage else None) or 0


def _failure(reply: Reply) -> CannotMeasure:
    kind, example = reply.error or ("", "")
    reason, advice = _ADVICE.get(kind, ("PreflightFailed", "a first, small request failed"))
    return CannotMeasure(reason, f"{advice} ({kind}: {example[:500]})")


def _checked(reply: Reply) -> Reply:
    # A reasoning model may spend its one token where it cannot be seen.
    if reply.error and not (reply.error[0] == "EmptyReply" and reply.finish_reason):
        raise _failure(reply)
    return reply
