"""Turns the event loop at least once a millisecond, and knows how long it was not watching its sockets."""

from collections.abc import Callable
from time import time_ns

import gevent

_TICK_NS = 1_100_000  # epoll waits in whole milliseconds


class Pulse:
    def __init__(self) -> None:
        self.loop = gevent.get_hub().loop
        self.merged_reads = self.unstamped_reads = self.longest_turn_ns = 0
        self.on_turn: Callable[[], bool] = lambda: False
        """Runs before each poll, and says whether it has more to do at once."""
        self._polled_ns = self._looked_ns = 0
        self._tick = self.loop.timer(0.0005, 0.0005)
        self._hurry = self.loop.idle()
        self._before_poll = self.loop.prepare()

    def __enter__(self) -> "Pulse":
        self._polled_ns = self._looked_ns = time_ns()
        self._tick.start(int)
        self._before_poll.start(self._turn)
        return self

    def __exit__(self, *_: object) -> None:
        for watcher in (self._tick, self._hurry, self._before_poll):
            watcher.stop()

    def _woke_ns(self) -> int:
        """When the latest poll returned, not believing that it slept past a tick."""
        return min(int(self.loop.now() * 1e9), self._polled_ns + _TICK_NS)

    def _turn(self) -> None:
        self._looked_ns = self._woke_ns()
        if self.on_turn():
            self._hurry.start(int)
        elif self._hurry.active:
            self._hurry.stop()
        now_ns = time_ns()
        if now_ns - self._polled_ns > self.longest_turn_ns:
            self.longest_turn_ns = now_ns - self._polled_ns
        self._polled_ns = now_ns

    def blind_ns(self, until_ns: int) -> int:
        """How long before `until_ns` a socket may have been ready with nobody looking.

        The poll before this one found it quiet, and a poll that is asleep wakes at once.
        """
        return max(0, until_ns - self._looked_ns - max(0, self._woke_ns() - self._polled_ns))
