"""Checks the way from this process to a target, and names the hop that is blocked."""

import socket
import time

import gevent

from latbench.errors import CannotMeasure
from latbench.plan.commands import CheckConnectivity
from latbench.protocol.address import Address, address_of
from latbench.protocol.config import ClientConfig

# Each outlasts a lost packet or two: a resolver asks again after 5 s, and TCP after 1, 3 and 7 s.
_LOOKUP_S = 12
_CONNECT_S = 10
# A Service's routes lag behind its pods: by a second or so, and by up to a minute after an outage of the API server.
_ROUTING_S = 60


def _connect(host: str, port: int) -> OSError | None:
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except OSError as error:
        return error
    return None


def _check(address: Address, who: str) -> CannotMeasure | None:
    try:
        with gevent.Timeout(_LOOKUP_S, socket.gaierror(socket.EAI_AGAIN, f"no answer within {_LOOKUP_S} s")):
            found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError:
        return CannotMeasure("DnsFailed", f"{address.host} is not a valid host name")
    except OSError as error:
        cure = "check the name"
        if error.errno != socket.EAI_NONAME:
            cure += ", and that any NetworkPolicy or firewall lets it reach the DNS server on port 53"
        return CannotMeasure("DnsFailed", f"{who} cannot look up {address.host} in DNS ({error.strerror}); {cure}")
    attempts = [gevent.spawn(_connect, peer[0], address.port) for *_, peer in found]
    if not all(attempt.value for attempt in gevent.iwait(attempts)):
        return None
    why = attempts[0].value.strerror or f"no answer within {_CONNECT_S} s"
    where = f"the {'proxy' if address.proxied else 'target'} at {address.host}:{address.port}"
    cure = "check the address, and that any NetworkPolicy or firewall allows this as egress and as ingress"
    return CannotMeasure("Unreachable", f"{who} cannot connect to {where} ({why}); {cure}")


def _first_blocked(client_config: ClientConfig, urls: list[str], who: str) -> CannotMeasure | None:
    checks = [gevent.spawn(_check, address_of(client_config, url), who) for url in urls]
    return next(filter(None, (check.get() for check in checks)), None)


def blocked_hop(order: CheckConnectivity, who: str) -> CannotMeasure | None:
    """Opens a connection to each URL, and sends nothing. While a pod behind it answers, the way may yet open."""
    client_config, deadline = order.client_config, time.monotonic() + _ROUTING_S
    blocked = _first_blocked(client_config, client_config.urls, who)
    if blocked and order.pod_urls and not _first_blocked(client_config, order.pod_urls[:1], who):
        while blocked and time.monotonic() < deadline:
            gevent.sleep(0.5)
            blocked = _first_blocked(client_config, client_config.urls, who)
    return blocked
