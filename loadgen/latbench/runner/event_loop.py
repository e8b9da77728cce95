"""Polls a worker's sockets, sends what is due, and measures how long each socket was left unpolled.

A turn is one pass of the loop: it sends, polls all sockets, and calls the handlers of those that are ready.
gevent's own loop costs more for each socket, so it only gets a pass now and then, for Locust's messages.
"""

import math
import select
import sys
from collections.abc import Callable
from enum import IntEnum
from time import monotonic, time_ns

import gevent
from gevent.monkey import get_original

READ, WRITE = select.POLLIN, select.POLLOUT
NEGLIGIBLE_NS = 250_000
"""A socket that was unpolled for no longer than this was read on time."""
_LINUX = sys.platform == "linux"
_PROMPT_WAIT_MS = 1  # a poll waits in whole milliseconds
_BATCH_INTERVAL_MS = 2
_WAKE_UP_NS = 100_000
_READS_PER_PRIORITY_POLL = 32
# A burst of requests must not keep replies unread.
_SENDS_PER_TURN = 32
_SENDS_PER_PRIORITY_POLL = 6
_MIN_STREAMS_TO_BATCH = 48
_READS_PER_HARMED_READ = 200
"""Batching may cost at most one read in so many its exact time."""
_MAX_BATCHING_CREDIT = 20 * _READS_PER_HARMED_READ


class Priority(IntEnum):
    ORDINARY = 0
    SAMPLED = 1
    """Is also read in the middle of a long turn."""
    URGENT = 2
    """Also ends the loop's wait at once, when reads are batched."""


class _Poller:
    """A set of sockets. It uses epoll on Linux and poll elsewhere."""

    def __init__(self) -> None:
        self._set = get_original("select", "epoll" if _LINUX else "poll")()
        self.register, self.unregister = self._set.register, self._set.unregister

    def ready(self, wait_ms: int, sockets: int) -> list[tuple[int, int]]:
        """The ready sockets' descriptors and events. `sockets` is at least the size of the set."""
        ready: list[tuple[int, int]] = (
            self._set.poll(wait_ms / 1000, sockets + 1) if _LINUX else self._set.poll(wait_ms)
        )
        return ready

    def close(self) -> None:
        if _LINUX:
            self._set.close()


def _do_nothing() -> None:
    """The handler of a socket that was closed after the poll that found it ready."""


class EventLoop:
    """Waking for a token costs more than reading it, and the kernel stamps its arrival anyway.

    So with many streams, reads are batched: the loop waits for urgent sockets alone, and reads the others when it
    wakes. Where that makes reads hold several packets, as with fast streams, it is seldom done.
    """

    def __init__(self, gevent_interval_s: float = 0) -> None:
        self._gevent_interval_s = gevent_interval_s
        """How long the process's other greenlets may be kept waiting."""
        self.merged_reads = self.unstamped_reads = self.longest_stall_ns = 0
        self.send_due: Callable[[int], float] = lambda limit: math.inf
        """Sends at most so many requests that are due, and returns the seconds until the next one is."""
        self._handlers: dict[int, Callable[[], None]] = {}
        self._priorities: dict[int, Priority] = {}
        self._all, self._urgent = _Poller(), _Poller()
        self._pollers = {Priority.URGENT: self._urgent, Priority.SAMPLED: _Poller()}
        self._ordinary_sockets = 0
        self._batching_credit = 0
        """Each read adds one, and each that batching may have harmed takes _READS_PER_HARMED_READ."""
        self._is_batching = False
        # When the latest poll returned, how long it slept, and when the poll before it returned.
        self._woke_ns = self._previous_woke_ns = self._slept_ns = 0
        self._priority_polled_ns = 0
        self._any_poll_ns = 0
        """The time of the latest poll of either kind."""

    def watch(self, descriptor: int, events: int, handler: Callable[[], None]) -> None:
        """The socket starts as urgent. Its handler may also be called when it is not ready."""
        self.unwatch(descriptor)
        self._all.register(descriptor, events)
        self._urgent.register(descriptor, events)
        self._handlers[descriptor], self._priorities[descriptor] = handler, Priority.URGENT

    def unwatch(self, descriptor: int) -> None:
        if descriptor in self._priorities:
            self._drop_priority(descriptor)
            self._all.unregister(descriptor)
            self._handlers[descriptor] = _do_nothing

    def set_priority(self, descriptor: int, priority: Priority) -> None:
        if priority != self._priorities[descriptor]:
            self._drop_priority(descriptor)
            self._priorities[descriptor] = priority
            if priority:
                self._pollers[priority].register(descriptor, READ)
            else:
                self._ordinary_sockets += 1

    def _drop_priority(self, descriptor: int) -> None:
        if priority := self._priorities.pop(descriptor):
            self._pollers[priority].unregister(descriptor)
        else:
            self._ordinary_sockets -= 1

    def run(self, seconds: float, is_done: Callable[[], bool]) -> bool:
        """Runs until `is_done`, or for so many seconds. Returns whether it is done."""
        if not self._woke_ns:
            self._woke_ns = self._any_poll_ns = time_ns()
        end_s, gevent_due_s = monotonic() + seconds, 0.0
        while not is_done():
            now_s = monotonic()
            if now_s >= end_s:
                return False
            if now_s >= gevent_due_s:
                gevent.idle()
                gevent_due_s = monotonic() + self._gevent_interval_s
            self._turn()
        return True

    def close(self) -> None:
        """Frees the pollers' descriptors now. Handlers refer back to the loop, so it would wait for a collection."""
        for poller in (self._all, *self._pollers.values()):
            poller.close()

    def _turn(self) -> None:
        ready, handlers = self._poll(self.send_due(_SENDS_PER_TURN)), self._handlers
        for first in range(0, len(ready), _READS_PER_PRIORITY_POLL):
            if first:
                self._serve_priorities()
            for descriptor, _ in ready[first : first + _READS_PER_PRIORITY_POLL]:
                handlers[descriptor]()

    def _poll(self, next_send_s: float) -> list[tuple[int, int]]:
        polled_ns, sockets = time_ns(), len(self._priorities)
        self._note_poll(polled_ns)
        self._is_batching = self._ordinary_sockets >= _MIN_STREAMS_TO_BATCH and self._batching_credit > 0
        wait_ms = _PROMPT_WAIT_MS
        if self._is_batching:
            awake_ms = abs(polled_ns - self._woke_ns) / 1e6  # the wall clock may have been set back
            wait_ms = max(0, round(_BATCH_INTERVAL_MS - awake_ms))
        if next_send_s * 1000 < wait_ms:
            wait_ms = math.ceil(next_send_s * 1000)
        if self._is_batching:
            self._urgent.ready(wait_ms, sockets)
            ready = self._all.ready(0, sockets)
        else:
            ready = self._all.ready(wait_ms, sockets)
        self._batching_credit = min(self._batching_credit + len(ready), _MAX_BATCHING_CREDIT)
        # Any time past the wait that was asked for counts as a delay, and not as sleep.
        self._previous_woke_ns = self._woke_ns
        self._woke_ns = self._any_poll_ns = min(time_ns(), polled_ns + wait_ms * 1_000_000 + _WAKE_UP_NS)
        self._slept_ns = max(0, self._woke_ns - polled_ns)
        return ready

    def _serve_priorities(self) -> None:
        """Breaks into a long turn for what cannot wait: sockets with a priority, and requests that are due."""
        began_ns = time_ns()
        for poller in self._pollers.values():
            for descriptor, _ in poller.ready(0, len(self._priorities)):
                self._handlers[descriptor]()
        self.send_due(_SENDS_PER_PRIORITY_POLL)
        self._note_poll(time_ns())
        self._priority_polled_ns = began_ns

    def _note_poll(self, now_ns: int) -> None:
        """A stall is a time with no poll of either kind. A long turn with priority polls still reads on time."""
        if now_ns - self._any_poll_ns > self.longest_stall_ns:
            self.longest_stall_ns = now_ns - self._any_poll_ns
        self._any_poll_ns = now_ns

    def note_merged_read(self) -> None:
        self.merged_reads += 1
        self._charge_batching()

    def note_unstamped_read(self) -> None:
        self.unstamped_reads += 1
        self._charge_batching()

    def _charge_batching(self) -> None:
        """A read that follows a longer delay than batching causes would have been late anyway."""
        if self._is_batching and self._woke_ns - self._previous_woke_ns < (_BATCH_INTERVAL_MS + 1) * 1_000_000:
            self._batching_credit -= _READS_PER_HARMED_READ

    def priority_of(self, descriptor: int) -> Priority:
        return self._priorities[descriptor]

    def unpolled_ns(self, descriptor: int, until_ns: int, overslept: bool = False) -> int:
        """How long before `until_ns` a socket may have been ready without being polled.

        The poll before this one found it quiet. A poll that waits for it wakes at once, unless it has `overslept`.
        """
        priority = self._priorities[descriptor]
        unpolled_ns = until_ns - self._previous_woke_ns
        if not overslept and (priority == Priority.URGENT or not self._is_batching):
            unpolled_ns -= self._slept_ns
        if priority:
            unpolled_ns = min(unpolled_ns, until_ns - self._priority_polled_ns)
        return max(0, unpolled_ns)
