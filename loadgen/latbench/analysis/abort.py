"""When a leg must end early: to spare the server, or because the workers cannot keep up."""

from collections import deque

from latbench.analysis.record_store import Ledger
from latbench.result.stage import Problem
from latbench.spec.base import LONGEST_S
from latbench.spec.load import MOST_REQUESTS, AbortWhen

_RECENT_S = 5
_FEWEST_REPLIES = 20
_FEWEST_STUCK = 10
_MOST_BEHIND_S = 5


class Lookout:
    def __init__(self, limits: AbortWhen, ledger: Ledger) -> None:
        self._limits, self._ledger = limits, ledger
        self._counts = deque([(0.0, 0, 0)])

    def check(self, at_s: float, open_ended: bool) -> Problem | None:
        """`open_ended` is for a closed loop, whose size is not known beforehand."""
        ledger, counts = self._ledger, self._counts
        counts.append((at_s, ledger.count, ledger.failed))
        while counts[1][0] < at_s - _RECENT_S and ledger.count - counts[1][1] >= _FEWEST_REPLIES:
            counts.popleft()
        replies, failed = ledger.count - counts[0][1], ledger.failed - counts[0][2]

        if (behind_s := max(batch.behind_s for batch in ledger.latest)) > _MOST_BEHIND_S:
            message = (
                f"a worker fell {behind_s:.0f} s behind its schedule, so the stage was stopped; raise load.workers"
            )
            return Problem(kind="ClientBehind", effect="Invalid", message=message)
        if any("ClientLimit" in kinds for kinds in ledger.errors.values()):
            message = (
                f"a worker ran out of sockets with {ledger.in_flight:,} requests in flight; raise the hard limit on"
                " open files (ulimit -n), or raise load.workers to share the sockets among more processes"
            )
            return Problem(kind="ClientLimit", effect="Invalid", message=message)
        if replies >= _FEWEST_REPLIES and failed > self._limits.error_rate * replies:
            # Requests still in flight will change the counts, so they are added when the stage is analysed.
            message = (
                f"stopped early (load.abortWhen): over {self._limits.error_rate * 100:g}% of the latest requests failed"
            )
            return Problem(kind="ErrorsRanAway", effect="Failed", message=message)
        if (stuck := sum(batch.stuck for batch in ledger.latest)) >= _FEWEST_STUCK:
            message = f"stopped early (load.abortWhen): {stuck} requests had queued for over {self._limits.queue_time}"
            return Problem(kind="Overloaded", effect="Failed", message=message)
        if open_ended and (ledger.count > MOST_REQUESTS or at_s > LONGEST_S):
            message = f"stopped at a stage's limit of {MOST_REQUESTS:,} requests or 24h"
            return Problem(kind="StageLimit", effect="Note", message=message)
        return None
