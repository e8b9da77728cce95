"""Asks a target what it is: its models, their context, and its version."""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from latbench.datasets.rows import Message, plain_text
from latbench.errors import CannotMeasure
from latbench.protocol.address import api_url, headers_of, server_url, version_choices
from latbench.protocol.config import ClientConfig
from latbench.protocol.events import error_message_in
from latbench.protocol.keys import holds_key, redact
from latbench.protocol.tls import VerifiedTls

_TIMEOUT_S = 30  # A busy server that missed this would seem to list no model.
_MAX_BYTES = 16 << 20
# AWS's API Gateway answers an unknown path with 403.
WRONG_PATH_ERRORS = frozenset({"HTTP 403", "HTTP 404", "HTTP 405"})
_SERVERS = {"latbench-simulator": "simulator", "vllm": "vLLM", "vllm-frontend-rs": "vLLM", "llamacpp": "llama.cpp"}


@dataclass
class Discovery:
    client_config: ClientConfig
    contexts: dict[str, int | None] = field(default_factory=dict)
    """By listed model."""
    server: str | None = None
    version: str | None = None
    _unlisted: str = "the server lists no model"
    _can_tokenize: bool = True
    _session: requests.Session = field(default_factory=requests.Session)

    def look(self) -> None:
        """A gateway need not answer any of this. What is wrong with it shows in the first real request."""
        self._session.trust_env = self.client_config.may_use_proxy
        self._session.mount("https://", VerifiedTls(self.client_config.ca_file, self.client_config.server_name))
        for model in self._list_models():
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                context = model.get("max_model_len") or (model.get("meta") or {}).get("n_ctx")
                self.contexts[str(model["id"])] = int(context) if context else None
                self.server = self.server or _SERVERS.get(model.get("owned_by"))
        if self.server:
            _, found = self._ask(
                server_url(self.client_config.urls[0], "props" if self.server == "llama.cpp" else "version")
            )
            if isinstance(found, dict) and (version := found.get("version") or found.get("build_info")):
                self.version = redact(self.client_config, str(version))

    def _list_models(self) -> list[Any]:
        failures = []
        for add_version in version_choices(self.client_config.urls[0]):
            url = api_url(self.client_config.urls[0], "models", add_version)
            status, listing = self._ask(url)
            if status == 200:
                models = listing.get("data") if isinstance(listing, dict) else listing  # Together sends a bare list.
                return models if isinstance(models, list) else []
            failures.append(f"GET {urlsplit(url).path}: {listing}")
            if f"HTTP {status}" not in WRONG_PATH_ERRORS:
                break
        self._unlisted = f"the list of models could not be read ({failures[0]})"
        return []

    def choose_model(self, wanted: str | None) -> str | None:
        """None where the server could not be asked at all, which a request will explain better."""
        listed = ", ".join(list(self.contexts)[:10])
        shown = redact(self.client_config, listed)
        # llama.cpp answers to any name, and gateways serve models that they do not list.
        if wanted and self.server and wanted not in self.contexts:
            raise CannotMeasure("UnknownModel", f"the server has no model {wanted!r}; it lists: {shown}")
        # A name that holds a key would carry it to the workers and into the result.
        if wanted or (len(self.contexts) == 1 and not holds_key(self.client_config, listed)):
            return wanted or listed
        if listed:
            raise CannotMeasure("ModelNeeded", f"set the target's model to one that the server lists: {shown}")
        return None

    def no_model(self) -> CannotMeasure:
        return CannotMeasure("ModelNeeded", f"{self._unlisted}; set the target's model")

    def count_tokens(self, model: str, messages: list[Message]) -> int | None:
        if self._can_tokenize:
            prompt = self.client_config.api.tokenize_body(messages)
            body = {"content": plain_text(messages)} if self.server == "llama.cpp" else {"model": model, **prompt}
            status, found = self._ask(server_url(self.client_config.urls[0], "tokenize"), body)
            if isinstance(found, dict) and isinstance(found.get("tokens"), list):
                return len(found["tokens"])
            self._can_tokenize = status == 400
        return None

    def _ask(self, url: str, body: dict[str, Any] | None = None) -> tuple[int, Any]:
        """The status, and the reply's JSON or what went wrong. No redirect is followed: it would take the key."""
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
            if (status := response.status_code) != 200:
                return status, f"HTTP {status}: {redact(self.client_config, error_message_in(content), most=200)}"
            return 200, json.loads(content.decode(errors="replace"))
        except (OSError, ValueError, RecursionError, urllib3.exceptions.HTTPError) as error:
            return 0, type(error).__name__
