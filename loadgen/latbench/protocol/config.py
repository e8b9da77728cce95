"""The settings of the HTTP client for one target."""

from msgspec import Struct

from latbench.protocol.apis import APIS, CHAT, Api


class ClientConfig(Struct):
    """How to reach a target."""

    urls: list[str]
    api_name: str = CHAT.name
    headers: dict[str, str] = {}
    key_variable: str | None = None
    """The environment variable that holds the API key."""
    header_variables: dict[str, str] = {}
    """The environment variable that holds each secret header, by the header's name."""
    ca_file: str | None = None
    server_name: str | None = None
    may_use_proxy: bool = False
    reuse_connections: bool = True
    balanced_by_connection: bool = False
    """Whether the one URL gives each new connection to one of several pods, as a Service does."""
    add_version: bool | None = None
    """Whether /v1 follows the path of the URL, once preflight knows. While it is None, the URL's form decides."""

    @property
    def api(self) -> Api:
        return APIS[self.api_name]
