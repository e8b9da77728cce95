"""Checks that this process can look up a target and connect to it, and says which step fails."""

import socket
import time

import gevent

from latbench.errors import CannotMeasure
from latbench.plan.commands import CheckConnectivity
from latbench.protocol.address import Address, address_of
from latbench.protocol.config import ClientConfig
from latbench.reasons import FaultReason

# Each outlasts a lost packet or two: a resolver asks again after 5 s, and TCP after 1, 3 and 7 s.
_LOOKUP_TIMEOUT_S = 12
_CONNECT_TIMEOUT_S = 10
# A Service's routes lag behind its pods: by a second or so, and by up to a minute after an outage of the API server.
_ROUTING_TIMEOUT_S = 60


def _connect_error(host: str, port: int) -> OSError | None:
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        return error
    return None


def _fault_of(address: Address, who: str) -> CannotMeasure | None:
    try:
        with gevent.Timeout(
            _LOOKUP_TIMEOUT_S, socket.gaierror(socket.EAI_AGAIN, f"no answer within {_LOOKUP_TIMEOUT_S} s")
        ):
            found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError:
        return CannotMeasure(FaultReason.DNS_FAILED, f"{address.host} is not a valid host name")
    except OSError as error:
        cure = "check the name"
        if error.errno != socket.EAI_NONAME:
            cure += ", and that any NetworkPolicy or firewall lets it reach the DNS server on port 53"
        return CannotMeasure(
            FaultReason.DNS_FAILED, f"{who} cannot look up {address.host} in DNS ({error.strerror}); {cure}"
        )
    attempts = [gevent.spawn(_connect_error, peer[0], address.port) for *_, peer in found]
    if not all(attempt.value for attempt in gevent.iwait(attempts)):
        return None
    why = attempts[0].value.strerror or f"no answer within {_CONNECT_TIMEOUT_S} s"
    where = f"the {'proxy' if address.proxied else 'target'} at {address.host}:{address.port}"
    cure = "check the address, and that any NetworkPolicy or firewall allows this as egress and as ingress"
    return CannotMeasure(FaultReason.UNREACHABLE, f"{who} cannot connect to {where} ({why}); {cure}")


def _first_blocked(client_config: ClientConfig, urls: list[str], who: str) -> CannotMeasure | None:
    checks = [gevent.spawn(_fault_of, address_of(client_config, url), who) for url in urls]
    return next(filter(None, (check.get() for check in checks)), None)


def connectivity_fault(command: CheckConnectivity, who: str) -> CannotMeasure | None:
    """Connects to each URL, and sends nothing. Waits for a Service that does not answer yet, if its pods do.

    `who` names this process in the error.
    """
    client_config, deadline = command.client_config, time.monotonic() + _ROUTING_TIMEOUT_S
    blocked = _first_blocked(client_config, client_config.urls, who)
    if blocked and command.pod_urls and not _first_blocked(client_config, command.pod_urls[:1], who):
        while blocked and time.monotonic() < deadline:
            gevent.sleep(0.5)
            blocked = _first_blocked(client_config, client_config.urls, who)
    return blocked
