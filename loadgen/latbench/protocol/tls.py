"""Verifies a target's certificate in the same way for the load, for preflight and for scrapes."""

import ssl
from functools import cache
from typing import Any

from requests.adapters import HTTPAdapter

from latbench.errors import BadInput


@cache
def tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise BadInput(f"ca: no PEM certificate can be read from {ca_file}: {error.strerror}") from None


class VerifiedTls(HTTPAdapter):
    """Makes the requests library use `tls_context`, which also loads the authorities only once."""

    def __init__(self, ca_file: str | None, server_name: str | None, hosts: int = 1) -> None:
        super().__init__(pool_connections=hosts)
        self._ca_file, self._server_name = ca_file, server_name

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> tuple[Any, Any]:
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {"ssl_context": tls_context(self._ca_file), "server_hostname": self._server_name}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """Does nothing, because the TLS context verifies the certificate."""
