"""Samples pods' /metrics directly. It may share a core with a worker, so it reads only the lines that it needs."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from latbench import engines
from latbench.errors import BadInput
from latbench.protocol.tls import VerifiedTls
from latbench.server_metrics.selection import NAMES_WITH_A_CHOICE, Series, selected
from latbench.server_metrics.series import MAX_PODS, METRIC_NAMES, Outage, PodSample, PodSeries, TargetSeries, signals
from latbench.server_metrics.traffic import Snapshot

TIMEOUT_S = 2.0
MAX_BODY_BYTES = 4 * 2**20
CHUNK_BYTES = 2**16
SEVERAL_REPLICAS = (
    "the URL's /metrics went back or changed its start time, so it answers for several replicas or restarted; "
    "set podSelector to name the pods behind it"
)
_TOO_SLOW = "/metrics did not answer in time"
_PATHS = list(dict.fromkeys(engine.metrics.path for engine in engines.ENGINES))
"""The usual path first. An engine that uses another answers with JSON at the usual one."""
_CACHE_LABELS = {
    engine.metrics.cache_config: engine.metrics.cache_labels
    for engine in engines.ENGINES
    if engine.metrics.cache_config
}
"""By the name of a metric that describes the KV cache, the labels to keep."""
_NAME = "|".join([*METRIC_NAMES, *_CACHE_LABELS])
_LABELS = r'\{(?:[^"}\n]++|"(?:[^"\\\n]++|\\.)*+")*+\}'
_LABEL = re.compile(r'[{,] *+(\w++)="((?:[^"\\]++|\\.)*+)"')
_LINE = re.compile(rf"\n({_NAME})({_LABELS})? ++(\S++)")


class _NoSample(Exception):
    def __init__(self, reason: str, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.is_permanent = is_permanent


class _Answer(NamedTuple):
    """A pod's values by signal, or why it gave none."""

    at: float
    values: dict[str, float]
    failure: str | None = None


class Scraper:
    def __init__(
        self, ca_file: str | None = None, behind_balancer: bool = False, server_name: str | None = None
    ) -> None:
        self.series = TargetSeries()
        self.latest = Snapshot({}, "no pod has been scraped")
        self.cache_config: dict[str, str] = {}
        self._behind_balancer = behind_balancer
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.mount("https://", VerifiedTls(ca_file, server_name, MAX_PODS))
        self._session.mount("http://", HTTPAdapter(pool_connections=MAX_PODS))
        self._session.headers["Accept-Encoding"] = "identity"
        if behind_balancer:
            # A kept connection would stay with one replica, which would then pass for the whole target.
            self._session.headers["Connection"] = "close"
        self._refused: dict[str, str] = {}
        """By URL, why it is not asked again."""
        self._overdue: dict[str, threading.Thread] = {}
        """By URL, the threads that were still reading when their scrape ended."""
        self._unread_pods: set[str] = set()
        self._answered_paths: dict[str, str] = {}
        """By URL, the path at which it has given a sample."""
        self._lock = threading.Lock()

    def scrape(self, pods: dict[str, str]) -> None:
        """Takes one sample of each pod, given by name and base URL. Never raises, and returns within TIMEOUT_S."""
        with self._lock:
            if len(self.series.pods.keys() | self.series.outages.keys() | pods.keys()) > MAX_PODS:
                self.series.unusable = f"the target has had more than {MAX_PODS} pods, the most that are scraped"
            if self.series.unusable:
                pods = {}
            answers = self._read_all(set(pods.values()) - self._refused.keys())
            samples, unread = {}, {}
            for name, url in pods.items():
                answer = answers.get(url) or _Answer(time.time(), {}, self._refused.get(url, _TOO_SLOW))
                if answer.failure:
                    earlier = self.series.outages.get(name)
                    start = earlier.start if earlier else answer.at
                    self.series.outages[name] = Outage(start, answer.at, answer.failure)
                    unread[name] = f"{name}: {answer.failure}"
                else:
                    samples[name] = self._add(name, answer.at, answer.values)
            self._unread_pods = set(unread)
            if self.series.unusable or not pods:
                self.latest = Snapshot({}, self.series.unusable or "the target has no ready pod")
            else:
                self.latest = Snapshot(samples, next(iter(unread.values()), None), self.series.roles)

    def ask_again(self) -> None:
        """Forgets refusals, since some engines' /metrics is empty until their first request."""
        self._refused.clear()

    def accept_restart(self) -> None:
        """After a known outage, counters that went back are no sign of several replicas."""
        if self.series.unusable == SEVERAL_REPLICAS:
            self.series.unusable = None

    def busy(self) -> int | None:
        """Requests running or waiting at the last scrape."""
        return self.latest.in_flight

    def _add(self, name: str, at: float, values: dict[str, float]) -> PodSample:
        pod = self.series.pods.setdefault(name, PodSeries())
        restarts_before = pod.restarts
        started_since_last_sample = bool(pod.samples) and values.get("started", 0) >= pod.samples[-1].at
        pod.add(at, values)
        # Counters that go back with no other sign of a restart are those of another replica.
        has_sign_of_restart = started_since_last_sample or name in self._unread_pods
        if self._behind_balancer and pod.restarts > restarts_before and not has_sign_of_restart:
            self.series.unusable = SEVERAL_REPLICAS
        return pod.samples[-1]

    def _read_all(self, urls: set[str]) -> dict[str, _Answer]:
        answers: dict[str, _Answer] = {}
        deadline = time.monotonic() + TIMEOUT_S

        def read(url: str) -> None:
            at = time.time()
            try:
                answers[url] = _Answer(at, self._read(url, deadline))
            except _NoSample as error:
                answers[url] = _Answer(at, {}, str(error))
                # A gateway can answer anything while the server behind it restarts.
                if error.is_permanent and url not in self._answered_paths:
                    self._refused[url] = str(error)
            except (BadInput, OSError, ValueError, urllib3.exceptions.HTTPError) as error:
                answers[url] = _Answer(at, {}, f"/metrics could not be read ({type(error).__name__})")

        # Socket timeouts apply to each read, so only a thread that can be left behind bounds the whole.
        stuck = {url: thread for url, thread in self._overdue.items() if thread.is_alive()}
        threads = {url: threading.Thread(target=read, args=(url,), daemon=True) for url in urls - stuck.keys()}
        for thread in threads.values():
            thread.start()
        for thread in threads.values():
            thread.join(max(0, deadline - time.monotonic()))
        self._overdue = stuck | {url: thread for url, thread in threads.items() if url not in answers}
        return dict(answers)

    def _read(self, base_url: str, deadline: float) -> dict[str, float]:
        for path in [self._answered_paths[base_url]] if base_url in self._answered_paths else _PATHS:
            values = self._read_path(base_url, path, deadline)
            if values:
                self._answered_paths[base_url] = path
                return values
            if values is not None:
                break
        raise _NoSample(
            f"/metrics has no series of {engines.engines_with_metrics()}", is_permanent=self._behind_balancer
        )

    def _read_path(self, base_url: str, path: str, deadline: float) -> dict[str, float] | None:
        """None if the answer is JSON."""
        parts = urlsplit(base_url)
        url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}{path}"
        proxies = requests.utils.get_environ_proxies(url) if self._behind_balancer else None
        request = self._session.prepare_request(requests.Request("GET", url))
        # Straight to the adapter, as a session reads a redirect's whole body even when it does not follow it.
        with self._session.get_adapter(url).send(request, stream=True, timeout=TIMEOUT_S, proxies=proxies) as response:
            if (status := response.status_code) != 200:
                is_permanent = status == 501 or (status < 500 and status not in (408, 429))
                raise _NoSample(f"{path} answered HTTP {status}", is_permanent)
            if response.headers.get("Content-Type", "").startswith("application/json"):
                return None
            return signals(selected(self._metrics(response, deadline)))

    def _metrics(self, response: requests.Response, deadline: float) -> Iterator[Series]:
        partial_line, size = b"", 0
        while chunk := response.raw.read1(CHUNK_BYTES, decode_content=False):
            size += len(chunk)
            if size > MAX_BODY_BYTES or len(partial_line) > CHUNK_BYTES:
                raise _NoSample("/metrics is longer than 4 MiB or has a line over 64 KiB", is_permanent=True)
            if time.monotonic() > deadline:
                raise _NoSample(_TOO_SLOW)
            lines, _, partial_line = (partial_line + chunk).rpartition(b"\n")
            for name, labels, value in _LINE.findall("\n" + lines.decode(errors="replace")):
                if name in _CACHE_LABELS:
                    self.cache_config = _label_values(labels, _CACHE_LABELS[name])
                else:
                    with suppress(ValueError):
                        yield name, dict(_LABEL.findall(labels)) if name in NAMES_WITH_A_CHOICE else {}, float(value)


def _label_values(labels: str, wanted: tuple[str, ...]) -> dict[str, str]:
    """The wanted labels that have a value, from the text between a metric's braces."""
    names = "|".join(wanted)
    pairs = re.findall(rf'[{{,]({names})="([^"]{{1,40}})"', labels)
    return {name: value for name, value in pairs if value != "None"}
