"""The coordinator's eyes: the driver's news and the server's metrics, followed beside the load."""

import time
from collections.abc import Callable
from typing import NoReturn

import gevent

from latbench.assignment import Assignment, Progress, Site
from latbench.metrics.scrape import Scraper

_SITE_S = 0.5
_SCRAPE_S = 2
_DRAIN_S = 30


class Watch:
    def __init__(self, assignment: Assignment, site: Site) -> None:
        self._site = site
        self.progress = Progress()
        self.now = site.observe()
        self.replicas = [(0.0, len(self.now.pods))] if self.now.pods else []
        self.on_move: Callable[[], None] = lambda: None
        """Called when the target's addresses or pods change."""
        self.scraper = Scraper(assignment.ca_file, not self.now.pods, self.now.server_name)

    def follow_site(self) -> None:
        """Returns when the run is cancelled."""
        while not self.now.cancel:
            gevent.sleep(_SITE_S)
            self._site.show(self.progress)
            before, self.now = self.now, self._site.observe()
            if (before.urls, before.pods) != (self.now.urls, self.now.pods):
                self.replicas.append((time.time(), len(self.now.pods)))
                self.on_move()

    def follow_server(self) -> NoReturn:
        while True:
            gevent.sleep(_SCRAPE_S)
            self.scrape()

    def scrape(self) -> None:
        self.scraper.scrape(self.now.pods or ({} if self.replicas else {"url": self.now.urls[0]}))

    def sees_other_traffic(self) -> bool:
        """Looks for two seconds while we send nothing. One request is likelier a health check."""
        self.scrape()
        if (before := self.scraper.finished()) is None:
            return False
        gevent.sleep(_SCRAPE_S)
        self.scrape()
        return (self.scraper.finished() or 0) - before + (self.scraper.busy() or 0) > 1

    def wait_until_drained(self, busy_before: int) -> None:
        """A server goes on with requests that we gave up on until it notices."""
        deadline = time.monotonic() + _DRAIN_S
        while (self.scraper.busy() or 0) > busy_before and time.monotonic() < deadline:
            gevent.sleep(0.25)
            self.scrape()
