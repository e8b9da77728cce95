"""Asks Prometheus for the raw samples of named metrics."""

import json
import math
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import requests
from prometheus_api_client.exceptions import PrometheusApiClientException
from prometheus_api_client.prometheus_connect import PrometheusConnect
from urllib3 import Retry

_CONNECT_TIMEOUT_S = 4
_QUERIES_AT_ONCE = 8


@dataclass(frozen=True)
class PrometheusSettings:
    """The administrator's settings. Files are read for each query, so that rotated secrets take effect."""

    url: str = field(repr=False)
    bearer_token_file: str | None = None
    username: str | None = None
    password_file: str | None = None
    ca_file: str | None = None
    tenant: str | None = None
    tenant_header: str = "X-Scope-OrgID"
    timeout_s: int = 10
    gpu_period_s: float = 30
    """How often the DCGM exporter reads the GPUs."""
    ingest_delay_s: float = 30
    """How long after its scrape a sample may first show in a query, as it can behind remote write."""


class Unavailable(Exception):
    """Why Prometheus gave no samples, in words for a result: free of addresses and secrets."""


class _QueryRefused(Unavailable):
    """An answer of HTTP 400."""


class RawSeries(NamedTuple):
    name: str
    labels: dict[str, str]
    points: list[tuple[float, float]]


def _selector(names: list[str], labels: dict[str, str]) -> str:
    # A JSON string is also a PromQL string, so a label's value stays text whatever it holds.
    matchers = (f"{label}={json.dumps(value, ensure_ascii=False)}" for label, value in labels.items())
    operator = "=" if len(names) == 1 else "=~"
    return f'{{__name__{operator}"{"|".join(names)}",{",".join(matchers)}}}'


def _raw_series(row: dict[str, Any]) -> RawSeries:
    labels = row["metric"]
    name = labels.pop("__name__")
    return RawSeries(name, labels, [(float(at), float(value)) for at, value in row["values"]])


def raw_samples(
    settings: PrometheusSettings, names: list[str], labels: dict[str, str], start: float, end: float
) -> list[RawSeries]:
    def samples_of(*some_names: str) -> list[RawSeries]:
        return _query(settings, f"{_selector(list(some_names), labels)}[{max(1, math.ceil(end - start))}s]", end)

    try:
        return samples_of(*names)
    except _QueryRefused:
        # Google's Prometheus refuses a pattern for the name.
        with ThreadPoolExecutor(_QUERIES_AT_ONCE) as threads:
            return [series for found in threads.map(samples_of, names) for series in found]


def _query(settings: PrometheusSettings, query: str, at: float) -> list[RawSeries]:
    try:
        with requests.Session() as session:
            result = _connect(settings, session).custom_query(query, {"time": f"{at:.3f}"})
        return [_raw_series(row) for row in result]
    except requests.exceptions.SSLError as error:
        raise Unavailable("its TLS certificate could not be verified; check the URL and the CA") from error
    except requests.ConnectionError as error:
        advice = "check the URL, and that any NetworkPolicy or firewall allows this as egress and as ingress"
        raise Unavailable(f"the operator cannot connect to it; {advice}") from error
    except requests.Timeout as error:
        raise Unavailable(f"it did not answer within {settings.timeout_s:g}s") from error
    except (ValueError, LookupError, TypeError, AttributeError, PrometheusApiClientException) as error:
        raise Unavailable(f"the query failed ({type(error).__name__}); check the URL and the credentials") from error
    except OSError as error:
        raise Unavailable(f"a file or the answer could not be read ({type(error).__name__})") from error


def _connect(settings: PrometheusSettings, session: requests.Session) -> PrometheusConnect:
    headers = {settings.tenant_header: settings.tenant} if settings.tenant else {}
    if settings.bearer_token_file:
        headers["Authorization"] = f"Bearer {Path(settings.bearer_token_file).read_text().strip()}"
    elif settings.username:
        password = Path(settings.password_file).read_text().rstrip("\r\n") if settings.password_file else ""
        credentials = b64encode(f"{settings.username}:{password}".encode()).decode()
        headers["Authorization"] = f"Basic {credentials}"
    session.verify = settings.ca_file or True
    session.hooks["response"].append(_check_response)
    timeouts: Any = min(_CONNECT_TIMEOUT_S, settings.timeout_s), settings.timeout_s
    url = settings.url.rstrip("/")
    return PrometheusConnect(url, headers, retry=Retry(1, read=False), session=session, timeout=timeouts)


def _check_response(response: requests.Response, **_: Any) -> None:
    """Sees what the client library drops: the status as a number, and warnings that the data is partial."""
    if response.status_code >= 400:
        is_denied = response.status_code in (401, 403)
        advice = "the credentials and tenant" if is_denied else "the URL and Prometheus's log"
        error = _QueryRefused if response.status_code == 400 else Unavailable
        raise error(f"it answered HTTP {response.status_code}; check {advice}")
    if b'"warnings"' in response.content and response.json().get("warnings"):
        raise Unavailable("it warned that its answer may be partial")
