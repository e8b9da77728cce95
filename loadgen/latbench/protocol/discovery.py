"""Asks a target what it is: its models, their context, and its version."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from latbench.datasets.rows import Message, plain_text
from latbench.engines import UNIDENTIFIED, Engine, engine_owning
from latbench.errors import CannotMeasure
from latbench.protocol.address import api_url, headers_of, server_url, version_choices
from latbench.protocol.config import ClientConfig
from latbench.protocol.error_replies import error_message_in
from latbench.protocol.keys import holds_key, redact
from latbench.protocol.tls import VerifiedTls
from latbench.reasons import FaultReason, http_error_kind

_TIMEOUT_S = 30  # A busy server that missed this would seem to list no model.
_MAX_BYTES = 16 << 20
_RETRY_WAIT_S = 1
# These stand where a reply's HTTP status would.
_NO_REPLY, _NOT_JSON = 0, -1
BUSY_ERRORS = frozenset(map(http_error_kind, (408, 429, 502, 503, 504, 529)))
# AWS's API Gateway answers an unknown path with 403.
WRONG_PATH_ERRORS = frozenset(map(http_error_kind, (403, 404, 405)))


@dataclass
class Discovery:
    client_config: ClientConfig
    context_tokens: dict[str, int | None] = field(default_factory=dict)
    """The context length of each listed model, where the server states it."""
    engine: Engine | None = None
    version: str | None = None
    _why_unlisted: str = "the server lists no model"
    _listing_had_no_reply: bool = False
    _can_tokenize: bool = True
    _session: requests.Session = field(default_factory=requests.Session)

    def discover(self) -> None:
        """Raises nothing, since a gateway need not answer any of this. A real fault shows in the first request."""
        self._session.trust_env = self.client_config.may_use_proxy
        self._session.mount("https://", VerifiedTls(self.client_config.ca_file, self.client_config.server_name))
        for model in self._list_models():
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                context = model.get("max_model_len") or (model.get("meta") or {}).get("n_ctx")
                self.context_tokens[str(model["id"])] = int(context) if context else None
                self.engine = self.engine or engine_owning(model.get("owned_by"))
        if self.engine:
            _, found = self._request(server_url(self.client_config.urls[0], self.engine.version_path))
            if isinstance(found, dict) and found.get(self.engine.version_key):
                self.version = redact(self.client_config, str(found[self.engine.version_key]))

    def _list_models(self) -> list[Any]:
        failures = []
        for add_version in version_choices(self.client_config.urls[0]):
            url = api_url(self.client_config.urls[0], "models", add_version)
            status, listing = self._request(url)
            if status == _NO_REPLY or http_error_kind(status) in BUSY_ERRORS:
                time.sleep(_RETRY_WAIT_S)  # Without the list, the engine and its context length would stay unknown.
                status, listing = self._request(url)
            self._listing_had_no_reply = status == _NO_REPLY
            if status == 200:
                models = listing.get("data") if isinstance(listing, dict) else listing  # Together sends a bare list.
                return models if isinstance(models, list) else []
            failures.append(f"GET {urlsplit(url).path}: {listing}")
            if http_error_kind(status) not in WRONG_PATH_ERRORS:
                break
        self._why_unlisted = f"the list of models could not be read ({failures[0]})"
        return []

    def choose_model(self, wanted: str | None) -> str | None:
        """The model to ask for. None if the server lists none, in which case a request can tell why."""
        listed = ", ".join(list(self.context_tokens)[:10])
        shown = redact(self.client_config, listed)
        # llama.cpp answers to any name, and gateways serve models that they do not list.
        if wanted and self.engine and not self._serves(self.engine, wanted):
            raise CannotMeasure(FaultReason.UNKNOWN_MODEL, f"the server has no model {wanted!r}; it lists: {shown}")
        # A name that holds a key would carry it to the workers and into the result.
        if wanted or (len(self.context_tokens) == 1 and not holds_key(self.client_config, listed)):
            return wanted or listed
        if listed:
            raise CannotMeasure(
                FaultReason.MODEL_NEEDED, f"set the target's model to one that the server lists: {shown}"
            )
        return None

    def _serves(self, engine: Engine, model: str) -> bool:
        adapter = model.rpartition(engine.adapter_separator)[2] if engine.adapter_separator else model
        return model in self.context_tokens or adapter in self.context_tokens

    def no_model_error(self) -> CannotMeasure:
        if self._listing_had_no_reply:
            advice = "check that the server stayed up; if it never answers this request, set the target's model"
            return CannotMeasure(FaultReason.UNREACHABLE, f"{self._why_unlisted}; {advice}")
        return CannotMeasure(FaultReason.MODEL_NEEDED, f"{self._why_unlisted}; set the target's model")

    def count_tokens(self, model: str, messages: list[Message]) -> int | None:
        """The server's count of a prompt's tokens, or None if it gives none."""
        if not self._can_tokenize:
            return None
        engine = self.engine or UNIDENTIFIED
        if engine.tokenize_text_key:
            body = {engine.tokenize_text_key: plain_text(messages)}
        else:
            body = {"model": model, **self.client_config.api.tokenize_body(messages)}
        status, found = self._request(server_url(self.client_config.urls[0], engine.tokenize_path), body)
        if isinstance(found, dict) and isinstance(found.get("tokens"), list):
            return len(found["tokens"])
        self._can_tokenize = status == 400  # a refusal of this one prompt
        return None

    def _request(self, url: str, body: dict[str, Any] | None = None) -> tuple[int, Any]:
        """The status, and the reply's JSON or what went wrong. No redirect is followed: it would carry the key."""
        try:
            with self._session.request(
                "POST" if body else "GET",
                url,
                json=body,
                headers=headers_of(self.client_config),
                auth=lambda request: request,  # or ~/.netrc would replace the key
                timeout=_TIMEOUT_S,
                allow_redirects=False,
                stream=True,
            ) as response:
                content = response.raw.read(_MAX_BYTES, decode_content=True)
            status = response.status_code
            if status != 200:
                message = redact(self.client_config, error_message_in(content), max_characters=200)
                return status, f"HTTP {status}: {message}"
            return 200, json.loads(content.decode(errors="replace"))
        except (OSError, urllib3.exceptions.HTTPError) as error:
            return _NO_REPLY, type(error).__name__
        except (ValueError, RecursionError) as error:
            return _NOT_JSON, type(error).__name__
