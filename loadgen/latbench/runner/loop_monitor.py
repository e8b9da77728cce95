"""Keeps the event loop turning at least once a millisecond, and measures how long it left its sockets unpolled.

A turn is one pass of the loop: it polls the sockets, and then runs the callbacks of those that are ready.
"""

from collections.abc import Callable
from time import time_ns

import gevent
from gevent.monkey import get_original

_TICK_NS = 1_100_000  # epoll waits in whole milliseconds
_READS_PER_URGENT_POLL = 24
# A burst of requests must not keep replies unread, or make a turn so long that heartbeats stop.
_SENDS_PER_TURN = 32
_SENDS_PER_URGENT_POLL = 6


def _do_nothing() -> None:
    """The callback of a watcher that is there only to keep the poll from sleeping."""


class LoopMonitor:
    def __init__(self) -> None:
        self.loop = gevent.get_hub().loop
        self.merged_reads = self.unstamped_reads = self.longest_stall_ns = 0
        self.on_turn: Callable[[int], bool] = lambda limit: False
        """Sends at most so many requests that are due, and says whether more are."""
        self.urgent = get_original("selectors", "DefaultSelector")()
        """Sockets, with their readers, that must not wait for a long turn to end."""
        self.reads_until_urgent_poll = _READS_PER_URGENT_POLL
        # When the latest poll began and returned, how long it slept, and when the poll before it returned.
        self._polled_ns = self._woke_ns = self._slept_ns = self._previous_woke_ns = 0
        self._urgent_polled_ns = 0
        self._any_poll_ns = 0
        """The time of the latest poll of either kind."""
        self._tick = self.loop.timer(0.0005, 0.0005)
        self._no_sleep = self.loop.idle()
        self._before_poll = self.loop.prepare()
        self._after_poll = self.loop.check(priority=self.loop.MAXPRI)

    def __enter__(self) -> "LoopMonitor":
        self._polled_ns = self._woke_ns = self._previous_woke_ns = self._any_poll_ns = time_ns()
        self._tick.start(_do_nothing)
        self._before_poll.start(self._turn)
        self._after_poll.start(self._wake)
        return self

    def __exit__(self, *_: object) -> None:
        for watcher in (self._tick, self._no_sleep, self._before_poll, self._after_poll):
            watcher.stop()

    def poll_urgent(self) -> None:
        """Breaks into a long turn for what cannot wait: urgent sockets, and requests that are due."""
        began_ns = time_ns()
        self.reads_until_urgent_poll = -1  # so that the reads below cannot start another urgent poll
        for key, _ in self.urgent.select(0):
            key.data()
        self.on_turn(_SENDS_PER_URGENT_POLL)
        self._note_poll(time_ns())
        self._urgent_polled_ns = began_ns
        self.reads_until_urgent_poll = _READS_PER_URGENT_POLL

    def _wake(self) -> None:
        """Notes when the poll returned. Any time past one tick counts as a delay, and not as sleep.

        Later in the turn, gevent moves the loop's clock on, which would hide time in which no socket was polled.
        """
        self._previous_woke_ns = self._woke_ns
        self._woke_ns = min(int(self.loop.now() * 1e9), self._polled_ns + _TICK_NS)
        self._slept_ns = max(0, self._woke_ns - self._polled_ns)

    def _turn(self) -> None:
        self.reads_until_urgent_poll = _READS_PER_URGENT_POLL
        if self.on_turn(_SENDS_PER_TURN):
            self._no_sleep.start(_do_nothing)
        elif self._no_sleep.active:
            self._no_sleep.stop()
        self._polled_ns = time_ns()
        self._note_poll(self._polled_ns)

    def _note_poll(self, now_ns: int) -> None:
        """A stall is a time with no poll of either kind. A long turn with urgent polls still reads on time."""
        if now_ns - self._any_poll_ns > self.longest_stall_ns:
            self.longest_stall_ns = now_ns - self._any_poll_ns
        self._any_poll_ns = now_ns

    def unpolled_ns(self, until_ns: int, urgent: bool = False, overslept: bool = False) -> int:
        """How long before `until_ns` a socket may have been ready without being polled.

        The poll before this one found it quiet, and a poll that is asleep wakes at once, unless it has `overslept`.
        """
        unpolled_ns = until_ns - self._previous_woke_ns - (0 if overslept else self._slept_ns)
        if urgent:
            unpolled_ns = min(unpolled_ns, until_ns - self._urgent_polled_ns)
        return max(0, unpolled_ns)
