"""Turns a target's URL, headers and key into what goes on the wire."""

import ssl
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from requests.utils import get_environ_proxies, select_proxy

from latbench import __version__
from latbench.errors import BadInput
from latbench.planning.orders import Route
from latbench.wire.keys import read_key
from latbench.wire.tls import tls_context


def api_url(url: str, endpoint: str) -> str:
    """A path that holds a version, or ends in /openai or a deployment's name, is the API's root as it stands."""
    parts = urlsplit(url)
    root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    steps = root.split("/")
    if not any(step[:1] == "v" and step[1:2].isdigit() for step in steps) and steps[-2:-1] != ["deployments"]:
        root += "/v1"
    return parts._replace(path=f"{root}/{endpoint}", fragment="").geturl()


def headers_of(route: Route) -> dict[str, str]:
    headers = {"user-agent": f"latbench/{__version__}", "accept": "*/*", "accept-encoding": "identity"}
    if route.key_variable:
        headers["authorization"] = f"Bearer {read_key(route.key_variable)}"
    headers |= {name.lower(): value for name, value in route.headers.items()}
    return headers | {name.lower(): read_key(variable) for name, variable in route.header_variables.items()}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    """With host, what to connect to: the proxy, if there is one."""
    proxied: bool
    head: bytes = field(repr=False)
    """The request up to its content length."""
    tunnel: bytes | None = field(repr=False)
    tls: ssl.SSLContext | None
    server_name: str

    def request(self, body: bytes) -> bytes:
        return b"%b%d\r\n\r\n%b" % (self.head, len(body), body)


def _head(first_line: str, headers: dict[str, str]) -> bytes:
    return "".join([first_line, " HTTP/1.1\r\n", *[f"{name}: {value}\r\n" for name, value in headers.items()]]).encode()


def _port(parts: SplitResult) -> int:
    return parts.port or (443 if parts.scheme == "https" else 80)


def address_of(route: Route, url: str) -> Address:
    url = api_url(url, "chat/completions" if route.chat else "completions")
    peer = server = urlsplit(url)
    secure = server.scheme == "https"
    path = server._replace(scheme="", netloc="").geturl()
    headers = {"host": server.netloc, "content-type": "application/json", **headers_of(route)}
    tunnel = None
    if route.may_use_proxy and (proxy := select_proxy(url, get_environ_proxies(url))):
        peer = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if peer.scheme != "http":
            raise BadInput(f"the proxy that the environment names speaks {peer.scheme}; only http:// proxies work")
        login = b64encode(unquote(f"{peer.username}:{peer.password or ''}").encode()).decode()
        proxy_headers = {"proxy-authorization": f"Basic {login}"} if peer.username else {}
        if secure:
            authority = server.netloc if server.port else f"{server.netloc}:443"
            tunnel = _head(f"CONNECT {authority}", {"host": authority, **proxy_headers}) + b"\r\n"
        else:
            path, headers = url, headers | proxy_headers
    return Address(
        host=peer.hostname or "",
        port=_port(peer),
        proxied=peer is not server,
        head=_head(f"POST {path}", headers) + b"content-length: ",
        tunnel=tunnel,
        tls=tls_context(route.ca_file) if secure else None,
        server_name=route.server_name or server.hostname or "",
    )
