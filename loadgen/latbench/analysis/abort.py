"""When a stage group must end early: to spare the server, or because the workers cannot keep up."""

from collections import deque

from latbench.analysis.record_store import RecordStore
from latbench.result.stage import Problem
from latbench.spec.base import LONGEST_S
from latbench.spec.load import MAX_REQUESTS, AbortWhen

_RECENT_S = 5
_MIN_REPLIES = 20
_MIN_STUCK = 10
_MAX_BEHIND_S = 5


class AbortMonitor:
    def __init__(self, limits: AbortWhen, record_store: RecordStore) -> None:
        self._limits, self._record_store = limits, record_store
        self._counts = deque([(0.0, 0, 0)])

    def check(self, at_s: float, open_ended: bool) -> Problem | None:
        """`open_ended` is for a closed loop, whose size is not known beforehand."""
        record_store, counts = self._record_store, self._counts
        counts.append((at_s, record_store.count, record_store.failed))
        while counts[1][0] < at_s - _RECENT_S and record_store.count - counts[1][1] >= _MIN_REPLIES:
            counts.popleft()
        replies, failed = record_store.count - counts[0][1], record_store.failed - counts[0][2]

        if (behind_s := max(batch.behind_s for batch in record_store.latest)) > _MAX_BEHIND_S:
            message = (
                f"a worker fell {behind_s:.0f} s behind its schedule, so the stage was stopped; raise load.workers"
            )
            return Problem(kind="ClientBehind", effect="Invalid", message=message)
        if any("ClientLimit" in kinds for kinds in record_store.errors.values()):
            message = (
                f"a worker ran out of sockets with {record_store.in_flight:,} requests in flight;"
                " raise the hard limit on"
                " open files (ulimit -n), or raise load.workers to share the sockets among more processes"
            )
            return Problem(kind="ClientLimit", effect="Invalid", message=message)
        if replies >= _MIN_REPLIES and failed > self._limits.error_rate * replies:
            # Requests still in flight will change the counts, so they are added when the stage is analysed.
            message = (
                f"stopped early (load.abortWhen): over {self._limits.error_rate * 100:g}% of the latest requests failed"
            )
            return Problem(kind="ErrorsRanAway", effect="Failed", message=message)
        if (stuck := sum(batch.stuck for batch in record_store.latest)) >= _MIN_STUCK:
            message = f"stopped early (load.abortWhen): {stuck} requests had queued for over {self._limits.queue_time}"
            return Problem(kind="Overloaded", effect="Failed", message=message)
        if open_ended and (record_store.count > MAX_REQUESTS or at_s > LONGEST_S):
            message = f"stopped at a stage's limit of {MAX_REQUESTS:,} requests or 24h"
            return Problem(kind="StageLimit", effect="Note", message=message)
        return None
