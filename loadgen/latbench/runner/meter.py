"""Follows what a target's run has used and how long it has left, and says when its budget is used up."""

import math
import time

from latbench.analysis.group_run import GroupRun, tally
from latbench.driver import Allowance
from latbench.reasons import FaultReason
from latbench.result.run import Fault, Tally, TargetResult
from latbench.runner.target_monitor import TargetMonitor
from latbench.verdict.budget import charges_for_requests, request_cost, spend_until, time_left_s, why_exhausted


def update_meter(
    monitor: TargetMonitor, result: TargetResult, unsettled: GroupRun | None, expected_end: float
) -> Fault | None:
    """Updates the result's spend and the progress.

    `unsettled` is the load that is not in the totals yet, and `expected_end` the Unix time at which all should end.
    """
    now, progress, allowance = time.time(), monitor.progress, monitor.target_state.allowance or Allowance()
    if charges_for_requests(allowance.price):
        sent = result.totals.everything if result.totals else Tally()
        if unsettled:
            sent += tally(unsettled.record_store.records)
        progress.request_cost = request_cost(allowance.price, sent)
    spend = spend_until(now, allowance, progress.request_cost or 0)
    result.spend = spend if allowance.gpus or allowance.price else None
    left_s = min(expected_end - now if expected_end > now else math.inf, time_left_s(allowance, spend))
    progress.seconds_left = max(math.ceil(left_s), 0) if math.isfinite(left_s) else None
    why = why_exhausted(allowance, spend)
    return Fault(reason=FaultReason.BUDGET_EXHAUSTED, message=why) if why else None
