"""Follows the target during a run: its addresses and pods from the driver, and its metrics from the server."""

import time
from collections.abc import Callable
from typing import NoReturn

import gevent

from latbench.driver import Driver, Progress, RunConfig, TargetState
from latbench.server_metrics.scrape import Scraper
from latbench.server_metrics.traffic import Traffic, traffic_between

_DRIVER_POLL_S = 0.5
_SCRAPE_S = 2
MAX_UNCHANGED_S = 35
"""How long a count of requests in flight may stand still. An idle server may refresh it only every 30 s."""
MAX_DRAIN_S = 600
MAX_UNREAD_SCRAPES = 3


class TargetMonitor:
    def __init__(self, run_config: RunConfig, driver: Driver) -> None:
        self._driver = driver
        self.progress = Progress()
        self.target_state = driver.observe()
        self.replicas = [(0.0, len(self.target_state.pods))] if self.target_state.pods else []
        """Each change in the number of ready pods, with its Unix time."""
        self.on_target_change: Callable[[], None] = lambda: None
        """Called when the target's addresses or pods change."""
        self.left_in_flight: int | None = 0
        """How many requests the last wait for a drained server ended with, or None if the server does not say."""
        self.scraper = Scraper(run_config.ca_file, not self.target_state.pods, self.target_state.server_name)

    @property
    def now(self) -> TargetState:
        return self.target_state

    def follow_driver(self) -> None:
        """Returns when the run is cancelled."""
        while not self.target_state.cancel:
            gevent.sleep(_DRIVER_POLL_S)
            self._driver.show(self.progress)
            before = self.target_state
            self.target_state = self._driver.observe()
            if before.urls != self.target_state.urls or before.pods != self.target_state.pods:
                self.replicas.append((time.time(), len(self.target_state.pods)))
                self.on_target_change()

    def follow_server(self) -> NoReturn:
        while True:
            gevent.sleep(_SCRAPE_S)
            self.scrape()

    def scrape(self) -> None:
        state = self.target_state
        self.scraper.series.roles = state.roles
        if state.pods or self.replicas:
            self.scraper.scrape(state.pods)
        else:  # No pod has ever been known, so the URL itself may have the metrics.
            self.scraper.scrape({"url": state.urls[0]})

    def look_for_other_traffic(self) -> Traffic:
        """Call it while we send nothing. It takes two seconds, and longer while the answer is unclear."""
        self.scrape()
        deadline, unread_scrapes = time.monotonic() + MAX_UNCHANGED_S, 0
        while True:
            before = self.scraper.latest
            gevent.sleep(_SCRAPE_S)
            self.scrape()
            traffic = traffic_between(before, self.scraper.latest)
            if traffic.state != "Unknown":
                return traffic
            if not self.scraper.busy():
                unread_scrapes += 1
                if unread_scrapes == MAX_UNREAD_SCRAPES or not self.scraper.series.pods:
                    return traffic
            elif time.monotonic() > deadline:
                return Traffic("Busy", traffic.evidence)

    def wait_until_drained(self, in_flight_before: int) -> None:
        """A server goes on with requests that we gave up on. Waits for as long as their number falls."""
        began = fell_at = time.monotonic()
        fewest = self.scraper.busy() or 0
        while (in_flight := self.scraper.busy() or 0) > in_flight_before:
            if in_flight < fewest:
                fewest, fell_at = in_flight, time.monotonic()
            if time.monotonic() > min(fell_at + MAX_UNCHANGED_S, began + MAX_DRAIN_S):
                self.left_in_flight = in_flight - in_flight_before
                return
            gevent.sleep(0.25)
            self.scrape()
        is_known = not self.scraper.latest.unread and self.scraper.busy() is not None
        self.left_in_flight = 0 if is_known else None
