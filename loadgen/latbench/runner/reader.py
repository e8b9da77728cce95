"""Reads the replies of one open connection, with the kernel's arrival time for each packet.

Parsing a stream's events in a row is much cheaper than each on its own, with the processor's cache cold. So a read
of whole events is deferred: it has its stamp, and the HTTP reply goes on. An error event is found when that ends.
"""

from collections.abc import Callable
from mmap import mmap
from struct import Struct
from time import time_ns

from latbench.protocol.reply import Reply
from latbench.runner.event_loop import NEGLIGIBLE_NS, EventLoop, Priority
from latbench.runner.transport import READ_BYTES, Transport

_unpack_stamps = Struct("@ll").iter_unpack
# Left to make its own buffer, each read would cut a few bytes from a large block, and the heap would fragment.
_BUFFER = mmap(-1, READ_BYTES)  # a slice of it is bytes, in one step
_BUFFERS = [_BUFFER]
_END_OF_EVENT_AND_CHUNK = b"\n\n\r\n"
_MAX_DEFERRED_EVENTS = 48
_MAX_DEFERRED_READ_BYTES = 4096
_FAST_GAP_NS = 2_000_000
_STAMP_ERROR_NS = 50_000
"""Even a stamped time is off by a few microseconds, which add to those of a late read."""


def _times_ns(stamps: bytes) -> list[int]:
    return [seconds * 1_000_000_000 + nanoseconds for seconds, nanoseconds in _unpack_stamps(stamps)]


class Reader:
    """`on_end` is called when the reply has ended, or when something comes while there is no reply."""

    __slots__ = (
        "_descriptor _event_loop _events_to_defer _on_end _on_error _reads _socket _stamps _tls _transport"
        " _uncertainties_ns reply"
    ).split()

    def __init__(
        self,
        transport: Transport,
        event_loop: EventLoop,
        on_end: Callable[[], None],
        on_error: Callable[[OSError], None],
    ) -> None:
        self.reply: Reply | None = None
        self._transport, self._event_loop = transport, event_loop
        self._socket, self._tls, self._descriptor = transport.socket, transport.tls, transport.socket.fileno()
        self._on_end, self._on_error = on_end, on_error
        self._reads: list[bytes] = []
        """The deferred reads."""
        self._stamps: list[bytes] = []
        self._uncertainties_ns: dict[int, int] = {}
        """For each deferred read of several events, by its index."""
        self._events_to_defer = 0

    def read(self) -> None:
        """The hot path: one call for each token."""
        try:
            size, stamps, _, _ = self._socket.recvmsg_into(_BUFFERS, 64)
            data = _BUFFER[:size]
            self._transport.reads += 1
            if self._tls and data and not (data := self._transport.decrypt(self._tls, data)):
                return
        except BlockingIOError:
            return
        except OSError as error:
            self._on_error(error)
            return
        # In a read of one event, the first blank line is followed only by the HTTP chunk's closing CRLF.
        if self._events_to_defer and stamps and 0 < data.find(b"\n\n") == len(data) - 4 < _MAX_DEFERRED_READ_BYTES:
            self._events_to_defer -= 1
            self._reads.append(data)
            self._stamps.append(stamps[0][2])
        elif not self.reply:
            self._on_end()
        elif not (stamps and self._defer_several_events(self.reply, data, stamps[0][2])):
            self._parse_now(self.reply, data, stamps[0][2] if stamps else None)

    def _defer_several_events(self, reply: Reply, data: bytes, stamp: bytes) -> bool:
        """After a stall, every stream has such a read. Parsing them all at once would be the next stall."""
        if not data.endswith(_END_OF_EVENT_AND_CHUNK) or len(data) >= _MAX_DEFERRED_READ_BYTES:
            return False
        events = data.count(b"\n\n")
        if self._events_to_defer < 3 * events:  # the next such read could bring the last token
            return False
        self._events_to_defer -= events
        [stamp_ns] = _times_ns(stamp)
        tokens = len(reply.times) + len(self._reads) + events
        is_fast = stamp_ns - reply.times[0] < tokens * _FAST_GAP_NS
        self._uncertainties_ns[len(self._reads)] = uncertainty_ns = self._uncertainty_ns(reply, stamp_ns, is_fast)
        if uncertainty_ns:
            self._event_loop.note_merged_read()
        self._reads.append(data)
        self._stamps.append(stamp)
        return True

    def parse_deferred(self, reply: Reply) -> None:
        if not self._reads:
            return
        reads, times_ns, first = self._reads, _times_ns(b"".join(self._stamps)), 0
        for index, uncertainty_ns in self._uncertainties_ns.items():
            reply.feed_events(reads[first:index], times_ns[first:index])
            tokens_before = len(reply.times)
            reply.feed(reads[index], times_ns[index])
            if uncertainty_ns:
                reply.mark_late_read(tokens_before, uncertainty_ns)
            first = index + 1
        reply.feed_events(reads[first:], times_ns[first:])
        reads.clear()
        self._stamps.clear()
        self._uncertainties_ns.clear()

    def _parse_now(self, reply: Reply, data: bytes, stamp: bytes | None) -> None:
        self.parse_deferred(reply)
        if not data:
            reply.closed()
        elif stamp:
            self._parse_stamped(reply, data, *_times_ns(stamp))
        else:
            self._parse_unstamped(reply, data)
        self._plan_reads(reply)
        if reply.done:
            self._on_end()

    def _parse_stamped(self, reply: Reply, data: bytes, stamp_ns: int) -> None:
        tokens_before, events_before = len(reply.times), reply.events
        reply.feed(data, stamp_ns)
        if reply.events - events_before < 2:
            return
        tokens = len(reply.times)
        is_first_or_fast = tokens - tokens_before > 1 and (
            not tokens_before or stamp_ns - reply.times[0] < tokens * _FAST_GAP_NS
        )
        uncertainty_ns = self._uncertainty_ns(reply, stamp_ns, is_first_or_fast)
        if uncertainty_ns and reply.mark_late_read(tokens_before, uncertainty_ns):
            self._event_loop.note_merged_read()

    def _parse_unstamped(self, reply: Reply, data: bytes) -> None:
        tokens_before = len(reply.times)
        reply.feed(data, time_ns())
        self._event_loop.note_unstamped_read()
        if (unpolled_ns := self._event_loop.unpolled_ns(self._descriptor, reply.now_ns)) > NEGLIGIBLE_NS:
            reply.mark_late_read(tokens_before, unpolled_ns, stamped=False)

    def _uncertainty_ns(self, reply: Reply, stamp_ns: int, overslept: bool) -> int:
        """A read carries only its last packet's stamp. The kernel's count tells whether there was more than one.

        The poll is taken to have `overslept` where a slow wake-up would matter and would explain the read: if the
        first token came with the second, or if the stream's usual gap fits into one wait of the poll.
        """
        unpolled_ns = self._event_loop.unpolled_ns(self._descriptor, stamp_ns, overslept)
        if unpolled_ns <= NEGLIGIBLE_NS:
            return 0
        # A stream that has been read late before is not worth the system call, unless it has a priority.
        assume_merged = reply.untimed_gaps and not self._event_loop.priority_of(self._descriptor)
        return unpolled_ns + _STAMP_ERROR_NS if assume_merged or self._transport.has_merged() else 0

    def _plan_reads(self, reply: Reply) -> None:
        """Sets the socket's priority, and how many events may be deferred before that is looked at again."""
        is_streaming = bool(reply.times) and not reply.done
        if tokens := reply.tokens_until_urgent:
            priority = Priority.SAMPLED if reply.sampled else Priority.ORDINARY
            self._events_to_defer = min(tokens - 1, _MAX_DEFERRED_EVENTS)
        else:
            priority = Priority.URGENT
            self._events_to_defer = _MAX_DEFERRED_EVENTS if is_streaming else 0
        self._event_loop.set_priority(self._descriptor, priority)
        if is_streaming:
            self._transport.renew_ack_delay()
