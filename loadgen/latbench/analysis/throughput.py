"""A stage's requests, good requests and output tokens per second."""

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.figures import good
from latbench.analysis.group_run import GroupRun, ends_s
from latbench.analysis.steadiness import ends_with_backlog, falls_behind, in_order_sent


def _keeps_up(group_run: GroupRun, number: int) -> bool:
    """Whether a full server served a rate with no growing backlog."""
    period, records = group_run.stage_group.periods[number], group_run.record_store.records
    if period.concurrency or not group_run.stage_group.cooldown:
        return False
    if group_run.still_slowing or group_run.stopped_s < period.end_s:
        return False
    measured = in_order_sent(records[records["period"] == number])
    if period.rate != period.end_rate:  # A ramp may pass the server's limit only near its end.
        return not ends_with_backlog(measured)
    return not falls_behind(measured)


def _shares_inside(group_run: GroupRun, number: int, start_s: float, end_s: float) -> NDArray[np.float64]:
    """How much of each request counts as done inside the window."""
    records = group_run.record_store.records
    begun_s, ended_s = records["start_s"], ends_s(records)
    shares = ((ended_s >= start_s) & (ended_s < end_s)).astype(np.float64)
    if group_run.stage_group.periods[number].concurrency:
        # A few users finish in step, so whole completions would depend on where the window happens to end.
        inside_s = ended_s.clip(start_s, end_s) - begun_s.clip(start_s, end_s)
        np.divide(inside_s, ended_s - begun_s, out=shares, where=ended_s > begun_s)
    return shares


def throughput(group_run: GroupRun, number: int, start_s: float, end_s: float) -> dict[str, float]:
    spec, records = group_run.spec, group_run.record_store.records
    if _keeps_up(group_run, number):
        # As many leave such a server as arrive. Which of them end inside the window is chance, so its own are counted.
        done = (records["period"] == number).astype(np.float64)
        tokens = (done * records["output_tokens"]).sum()
    else:
        done = _shares_inside(group_run, number, start_s, end_s)
        # Where the last reply of all ends the window, its tokens lie in a slice that ends after it.
        ends_the_leg = end_s > ends_s(records).max(initial=0)
        tokens = group_run.record_store.tokens_between([start_s, end_s + 1 if ends_the_leg else end_s])[0]
    within = good(records, spec.objectives or [])
    for kind, shape in enumerate(spec.workload.mix or []):
        within &= (records["kind"] != kind) | good(records, shape.objectives or [])
    counts = {
        "requests_per_second": done[records["ok"]].sum(),
        "goodput_per_second": done[within].sum(),
        "output_tokens_per_second": tokens,
    }
    return {name: float(count) / (end_s - start_s) for name, count in counts.items()}
