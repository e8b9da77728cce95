"""Turns the event loop at least once a millisecond, and knows how long it was not watching its sockets."""

from collections.abc import Callable
from time import time_ns

import gevent
from gevent.monkey import get_original

_TICK_NS = 1_100_000  # epoll waits in whole milliseconds
_READS_PER_URGENT_POLL = 24
# A burst of requests must not keep replies unread, or make a turn so long that heartbeats stop.
_SENDS_A_TURN, _SENDS_PER_URGENT_POLL = 32, 6


class LoopMonitor:
    def __init__(self) -> None:
        self.loop = gevent.get_hub().loop
        self.merged_reads = self.unstamped_reads = self.longest_stall_ns = 0
        self.on_turn: Callable[[int], bool] = lambda most: False
        """Sends at most so many requests that are due, and says whether more are."""
        self.urgent = get_original("selectors", "DefaultSelector")()
        """Sockets, with their readers, that must not wait for a long turn to end."""
        self.reads_until_urgent_poll = _READS_PER_URGENT_POLL
        self._polled_ns = self._woke_ns = self._slept_ns = self._looked_ns = self._urgent_polled_ns = (
            self._attended_ns
        ) = 0
        self._tick = self.loop.timer(0.0005, 0.0005)
        self._hurry = self.loop.idle()
        self._before_poll = self.loop.prepare()
        self._after_poll = self.loop.check(priority=self.loop.MAXPRI)

    def __enter__(self) -> "LoopMonitor":
        self._polled_ns = self._woke_ns = self._looked_ns = self._attended_ns = time_ns()
        self._tick.start(int)
        self._before_poll.start(self._turn)
        self._after_poll.start(self._wake)
        return self

    def __exit__(self, *_: object) -> None:
        for watcher in (self._tick, self._hurry, self._before_poll, self._after_poll):
            watcher.stop()

    def poll_urgent(self) -> None:
        """Breaks into a long turn for what cannot wait: urgent sockets, and requests that are due."""
        began_ns, self.reads_until_urgent_poll = time_ns(), -1
        for key, _ in self.urgent.select(0):
            key.data()
        self.on_turn(_SENDS_PER_URGENT_POLL)
        self._attend(time_ns())
        self._urgent_polled_ns, self.reads_until_urgent_poll = began_ns, _READS_PER_URGENT_POLL

    def _wake(self) -> None:
        """Notes when the poll returned, not believing that it slept past a tick.

        Later in the turn, gevent moves the loop's clock on, which would hide time in which nobody looked.
        """
        self._looked_ns, self._woke_ns = self._woke_ns, min(int(self.loop.now() * 1e9), self._polled_ns + _TICK_NS)
        self._slept_ns = max(0, self._woke_ns - self._polled_ns)

    def _turn(self) -> None:
        self.reads_until_urgent_poll = _READS_PER_URGENT_POLL
        if self.on_turn(_SENDS_A_TURN):
            self._hurry.start(int)
        elif self._hurry.active:
            self._hurry.stop()
        self._polled_ns = time_ns()
        self._attend(self._polled_ns)

    def _attend(self, now_ns: int) -> None:
        """A stall is a time with neither a poll nor a peek. A long turn that peeks still sends and reads on time."""
        if now_ns - self._attended_ns > self.longest_stall_ns:
            self.longest_stall_ns = now_ns - self._attended_ns
        self._attended_ns = now_ns

    def unpolled_ns(self, until_ns: int, urgent: bool = False, overslept: bool = False) -> int:
        """How long before `until_ns` a socket may have been ready with nobody looking.

        The poll before this one found it quiet, and a poll that is asleep wakes at once, unless it has `overslept`.
        """
        unpolled_ns = until_ns - self._looked_ns - (0 if overslept else self._slept_ns)
        return max(0, min(unpolled_ns, until_ns - self._urgent_polled_ns) if urgent else unpolled_ns)
