"""The coordinator's eyes: the driver's news and the server's metrics, followed beside the load."""

import time
from collections.abc import Callable
from typing import NoReturn

import gevent

from latbench.driver import Driver, Progress, RunConfig
from latbench.server_metrics.scrape import Scraper
from latbench.server_metrics.traffic import Traffic, traffic_between

_DRIVER_POLL_S = 0.5
_SCRAPE_S = 2
MAX_UNCHANGED_S = 35
"""How long a count of requests in flight may stand still. An idle SGLang refreshes it only every 30 s."""
MAX_DRAIN_S = 600
MAX_UNREAD_LOOKS = 3


class TargetMonitor:
    def __init__(self, assignment: RunConfig, driver: Driver) -> None:
        self._driver = driver
        self.progress = Progress()
        self.now = driver.observe()
        self.replicas = [(0.0, len(self.now.pods))] if self.now.pods else []
        self.on_move: Callable[[], None] = lambda: None
        """Called when the target's addresses or pods change."""
        self.left_in_flight: int | None = 0
        """How many requests the last wait for a drained server ended with, or None if the server does not say."""
        self.scraper = Scraper(assignment.ca_file, not self.now.pods, self.now.server_name)

    def follow_driver(self) -> None:
        """Returns when the run is cancelled."""
        while not self.now.cancel:
            gevent.sleep(_DRIVER_POLL_S)
            self._driver.show(self.progress)
            before, self.now = self.now, self._driver.observe()
            if (before.urls, before.pods) != (self.now.urls, self.now.pods):
                self.replicas.append((time.time(), len(self.now.pods)))
                self.on_move()

    def follow_server(self) -> NoReturn:
        while True:
            gevent.sleep(_SCRAPE_S)
            self.scrape()

    def scrape(self) -> None:
        self.scraper.scrape(self.now.pods or ({} if self.replicas else {"url": self.now.urls[0]}))

    def look_for_other_traffic(self) -> Traffic:
        """Call it while we send nothing. It takes two seconds, and longer while the answer is unclear."""
        self.scrape()
        deadline, unread_looks = time.monotonic() + MAX_UNCHANGED_S, 0
        while True:
            before = self.scraper.latest
            gevent.sleep(_SCRAPE_S)
            self.scrape()
            traffic = traffic_between(before, self.scraper.latest)
            if traffic.state != "Unknown":
                return traffic
            if not self.scraper.busy():
                unread_looks += 1
                if unread_looks == MAX_UNREAD_LOOKS or not self.scraper.series.pods:
                    return traffic
            elif time.monotonic() > deadline:
                return Traffic("Busy", traffic.evidence)

    def wait_until_drained(self, busy_before: int) -> None:
        """A server goes on with requests that we gave up on. Waits for as long as their number falls."""
        began = fell_at = time.monotonic()
        fewest = self.scraper.busy() or 0
        while (in_flight := self.scraper.busy() or 0) > busy_before:
            if in_flight < fewest:
                fewest, fell_at = in_flight, time.monotonic()
            if time.monotonic() > min(fell_at + MAX_UNCHANGED_S, began + MAX_DRAIN_S):
                self.left_in_flight = in_flight - busy_before
                return
            gevent.sleep(0.25)
            self.scrape()
        self.left_in_flight = None if self.scraper.latest.unread or self.scraper.busy() is None else 0
