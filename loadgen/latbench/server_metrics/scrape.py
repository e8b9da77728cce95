"""Samples pods' /metrics directly. It may share a core with a worker, so it reads only the lines that it needs."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from latbench.errors import BadInput
from latbench.protocol.tls import VerifiedTls
from latbench.server_metrics.series import MAX_PODS, NAMES, Outage, Pod, Sample, Series, signals
from latbench.server_metrics.traffic import Snapshot

TIMEOUT_S = 2.0
MAX_BODY_BYTES = 4 * 2**20
CHUNK_BYTES = 2**16
CACHE_CONFIG = "vllm:cache_config_info"
CACHE_LABELS = ("block_size", "cache_dtype", "enable_prefix_caching", "gpu_memory_utilization", "num_gpu_blocks")
SEVERAL_REPLICAS = (
    "the URL's /metrics went back or changed its start time, so it answers for several replicas or restarted; "
    "set podSelector to name the pods behind it"
)
_TOO_SLOW = "/metrics did not answer in time"
_LINE = re.compile(rf'\n({"|".join([*NAMES, CACHE_CONFIG])})(\{{(?:[^"}}\n]++|"(?:[^"\\\n]++|\\.)*+")*+\}})? ++(\S++)')


class _NoSample(Exception):
    def __init__(self, reason: str, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


class Scraper:
    def __init__(
        self, ca_file: str | None = None, behind_balancer: bool = False, server_name: str | None = None
    ) -> None:
        self.series = Series()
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
        self._overdue: dict[str, threading.Thread] = {}
        self._unread: set[str] = set()
        self._answered: set[str] = set()
        self._one_at_a_time = threading.Lock()

    def scrape(self, pods: dict[str, str]) -> None:
        """Takes one sample of each pod, given by name and base URL. Never raises, and returns within TIMEOUT_S."""
        with self._one_at_a_time:
            if len(self.series.pods.keys() | self.series.outages.keys() | pods.keys()) > MAX_PODS:
                self.series.unusable = f"the target has had more than {MAX_PODS} pods, the most that are scraped"
            if self.series.unusable:
                pods = {}
            outcomes = self._read_all(set(pods.values()) - self._refused.keys())
            samples, unread = {}, {}
            for name, url in pods.items():
                at, found = outcomes.get(url) or (time.time(), self._refused.get(url, _TOO_SLOW))
                if isinstance(found, str):
                    self.series.outages[name] = Outage(self.series.outages.get(name, (at,))[0], at, found)
                    unread[name] = f"{name}: {found}"
                else:
                    samples[name] = self._add(name, at, found)
            self._unread = set(unread)
            if self.series.unusable or not pods:
                self.latest = Snapshot({}, self.series.unusable or "the target has no ready pod")
            else:
                self.latest = Snapshot(samples, next(iter(unread.values()), None))

    def ask_again(self) -> None:
        """Forgets refusals, since TGI's /metrics is empty until its first request."""
        self._refused.clear()

    def accept_restart(self) -> None:
        """After a known outage, counters that went back are no sign of several replicas."""
        if self.series.unusable == SEVERAL_REPLICAS:
            self.series.unusable = None

    def busy(self) -> int | None:
        """Requests running or waiting at the last scrape."""
        return self.latest.in_flight

    def _add(self, name: str, at: float, found: dict[str, float]) -> Sample:
        pod = self.series.pods.setdefault(name, Pod())
        restarts = pod.restarts
        started_since = bool(pod.samples) and found.get("started", 0) >= pod.samples[-1].at
        pod.add(at, found)
        # Counters that go back with no other sign of a restart are those of another replica.
        if self._behind_balancer and pod.restarts > restarts and not (started_since or name in self._unread):
            self.series.unusable = SEVERAL_REPLICAS
        return pod.samples[-1]

    def _read_all(self, urls: set[str]) -> dict[str, tuple[float, dict[str, float] | str]]:
        outcomes: dict[str, tuple[float, dict[str, float] | str]] = {}
        deadline = time.monotonic() + TIMEOUT_S

        def read(url: str) -> None:
            at = time.time()
            try:
                outcomes[url] = at, self._read(url, deadline)
                self._answered.add(url)
            except _NoSample as error:
                outcomes[url] = at, str(error)
                # A gateway can answer anything while the server behind it restarts.
                if error.lasting and url not in self._answered:
                    self._refused[url] = str(error)
            except (BadInput, OSError, ValueError, urllib3.exceptions.HTTPError) as error:
                outcomes[url] = at, f"/metrics could not be read ({type(error).__name__})"

        # Socket timeouts apply to each read, so only a thread that can be left behind bounds the whole.
        stuck = {url: thread for url, thread in self._overdue.items() if thread.is_alive()}
        threads = {url: threading.Thread(target=read, args=(url,), daemon=True) for url in urls - stuck.keys()}
        for thread in threads.values():
            thread.start()
        for thread in threads.values():
            thread.join(max(0, deadline - time.monotonic()))
        self._overdue = stuck | {url: thread for url, thread in threads.items() if url not in outcomes}
        return dict(outcomes)

    def _read(self, base_url: str, deadline: float) -> dict[str, float]:
        parts = urlsplit(base_url)
        url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}/metrics"
        proxies = requests.utils.get_environ_proxies(url) if self._behind_balancer else None
        request = self._session.prepare_request(requests.Request("GET", url))
        # Straight to the adapter, as a session reads a redirect's whole body even when it does not follow it.
        with self._session.get_adapter(url).send(request, stream=True, timeout=TIMEOUT_S, proxies=proxies) as response:
            if (status := response.status_code) != 200:
                lasting = status == 501 or (status < 500 and status not in (408, 429))
                raise _NoSample(f"/metrics answered HTTP {status}", lasting)
            if found := signals(self._readings(response, deadline)):
                return found
        raise _NoSample("/metrics has no series of vLLM, SGLang, TGI or llama.cpp", lasting=self._behind_balancer)

    def _readings(self, response: requests.Response, deadline: float) -> Iterator[tuple[str, float]]:
        rest, size = b"", 0
        while chunk := response.raw.read1(CHUNK_BYTES, decode_content=False):
            size += len(chunk)
            if size > MAX_BODY_BYTES or len(rest) > CHUNK_BYTES:
                raise _NoSample("/metrics is longer than 4 MiB or has a line over 64 KiB", lasting=True)
            if time.monotonic() > deadline:
                raise _NoSample(_TOO_SLOW)
            lines, _, rest = (rest + chunk).rpartition(b"\n")
            for name, labels, value in _LINE.findall("\n" + lines.decode(errors="replace")):
                if name == CACHE_CONFIG:
                    config = re.findall(rf'[{{,]({"|".join(CACHE_LABELS)})="([^"]{{1,40}})"', labels)
                    self.cache_config = {label: text for label, text in config if text != "None"}
                else:
                    with suppress(ValueError):
                        yield name, float(value)
