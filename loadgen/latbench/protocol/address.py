"""Turns a target's URL, headers and key into the address to connect to and the head of each request."""

import re
import ssl
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from requests.utils import get_environ_proxies, select_proxy

from latbench import __version__
from latbench.errors import BadInput
from latbench.protocol.apis import APIS
from latbench.protocol.config import ClientConfig
from latbench.protocol.keys import read_key
from latbench.protocol.tls import tls_context

_VERSION = re.compile(r"v\d.*")
_INVOCATIONS = "/invocations"  # Databricks serves each model at /serving-endpoints/NAME/invocations.


def _api_paths() -> list[str]:
    return [api.path for api in APIS.values()]


def _root_path(url: str) -> str:
    """The URL's path without any API's path, or part of one, that the user wrote at its end."""
    path = urlsplit(url).path.rstrip("/")
    for api_path in _api_paths():
        root = path
        for step in reversed(api_path.split("/")):
            root = root.removesuffix(f"/{step}")
        if root != path:
            return root
    return path


def version_choices(url: str) -> list[bool]:
    """The values of `add_version` to try, the likelier first. True means that /v1 follows the URL's path."""
    steps = _root_path(url).split("/")
    if _VERSION.fullmatch(steps[-1]):
        return [False]
    endings = (_INVOCATIONS, *(f"/{path}" for path in _api_paths()))
    is_endpoint = urlsplit(url).path.rstrip("/").endswith(endings)
    has_version = any(map(_VERSION.fullmatch, steps))
    is_azure_deployment = steps[-2:-1] == ["deployments"]
    return [False, True] if is_endpoint or has_version or is_azure_deployment else [True, False]


def _with_path(url: str, path: str) -> str:
    return urlsplit(url)._replace(path=path, fragment="").geturl()


def api_url(url: str, endpoint: str, add_version: bool | None = None) -> str:
    root = _root_path(url)
    if add_version is None:
        add_version = version_choices(url)[0]
    if add_version:
        root += "/v1"
    if root.endswith(_INVOCATIONS) and endpoint in _api_paths():
        return _with_path(url, root)
    return _with_path(url, f"{root}/{endpoint}")


def server_url(url: str, endpoint: str) -> str:
    """The URL of an endpoint that is not under /v1, such as /tokenize."""
    root = _root_path(url)
    parent, _, last_step = root.rpartition("/")
    if _VERSION.fullmatch(last_step):
        root = parent
    return _with_path(url, f"{root}/{endpoint}")


def generation_url(client_config: ClientConfig, url: str) -> str:
    return api_url(url, client_config.api.path, client_config.add_version)


def headers_of(client_config: ClientConfig) -> dict[str, str]:
    headers = {"user-agent": f"latbench/{__version__}", "accept": "*/*", "accept-encoding": "identity"}
    headers |= client_config.api.headers(read_key(client_config.key_variable) if client_config.key_variable else None)
    headers |= {name.lower(): value for name, value in client_config.headers.items()}
    return headers | {name.lower(): read_key(variable) for name, variable in client_config.header_variables.items()}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    """With host, what to connect to: the proxy, if there is one."""
    proxied: bool
    head: bytes = field(repr=False)
    """The request up to its content length."""
    tunnel: bytes | None = field(repr=False)
    """The CONNECT request that opens a tunnel through the proxy, for HTTPS."""
    tls: ssl.SSLContext | None
    server_name: str

    def request(self, body: bytes, header_lines: bytes = b"") -> bytes:
        return b"%b%d\r\n%b\r\n%b" % (self.head, len(body), header_lines, body)


def _request_head(first_line: str, headers: dict[str, str]) -> bytes:
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{first_line} HTTP/1.1\r\n{header_lines}".encode()


def _port(parts: SplitResult) -> int:
    return parts.port or (443 if parts.scheme == "https" else 80)


def _proxy_parts(proxy: str) -> SplitResult:
    """No message quotes the URL. Where it cannot be parsed, any part of it may be the password."""
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        is_valid = _port(parts) > 0 and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        is_valid = False
    if not is_valid:
        raise BadInput(
            "the proxy that the environment names is not a valid URL; percent-encode / ? # and @ in its password"
        )
    if parts.scheme != "http":
        raise BadInput(f"the proxy that the environment names speaks {parts.scheme}; only http:// proxies work")
    return parts


def address_of(client_config: ClientConfig, url: str) -> Address:
    url = generation_url(client_config, url)
    peer = server = urlsplit(url)
    is_https = server.scheme == "https"
    path = server._replace(scheme="", netloc="").geturl()
    headers = {"host": server.netloc, "content-type": "application/json", **headers_of(client_config)}
    tunnel = None
    proxy = select_proxy(url, get_environ_proxies(url)) if client_config.may_use_proxy else None
    if proxy:
        peer = _proxy_parts(proxy)
        login = b64encode(unquote(f"{peer.username}:{peer.password or ''}").encode()).decode()
        proxy_headers = {"proxy-authorization": f"Basic {login}"} if peer.username else {}
        if is_https:
            authority = server.netloc if server.port else f"{server.netloc}:443"
            tunnel = _request_head(f"CONNECT {authority}", {"host": authority, **proxy_headers}) + b"\r\n"
        else:
            path = url
            headers |= proxy_headers
    return Address(
        host=peer.hostname or "",
        port=_port(peer),
        proxied=peer is not server,
        head=_request_head(f"POST {path}", headers) + b"content-length: ",
        tunnel=tunnel,
        tls=tls_context(client_config.ca_file) if is_https else None,
        server_name=client_config.server_name or server.hostname or "",
    )
