"""A stage's requests, good requests and output tokens per second."""

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.figures import good
from latbench.analysis.group_run import Course, ends_s
from latbench.analysis.steadiness import ends_with_backlog, falls_behind, in_order_sent


def _keeps_up(course: Course, number: int) -> bool:
    """Whether a full server served a rate with no growing backlog."""
    segment, records = course.leg.segments[number], course.ledger.records
    if segment.concurrency or not course.leg.cooldown:
        return False
    if course.still_slowing or course.stopped_s < segment.end_s:
        return False
    measured = in_order_sent(records[records["segment"] == number])
    if segment.rate != segment.end_rate:  # A ramp may pass the server's limit only near its end.
        return not ends_with_backlog(measured)
    return not falls_behind(measured)


def _shares_inside(course: Course, number: int, start_s: float, end_s: float) -> NDArray[np.float64]:
    """How much of each request counts as done inside the window."""
    records = course.ledger.records
    begun_s, ended_s = records["start_s"], ends_s(records)
    shares = ((ended_s >= start_s) & (ended_s < end_s)).astype(np.float64)
    if course.leg.segments[number].concurrency:
        # A few users finish in step, so whole completions would depend on where the window happens to end.
        inside_s = ended_s.clip(start_s, end_s) - begun_s.clip(start_s, end_s)
        np.divide(inside_s, ended_s - begun_s, out=shares, where=ended_s > begun_s)
    return shares


def throughput(course: Course, number: int, start_s: float, end_s: float) -> dict[str, float]:
    spec, records = course.spec, course.ledger.records
    if _keeps_up(course, number):
        # As many leave such a server as arrive. Which of them end inside the window is chance, so its own are counted.
        done = (records["segment"] == number).astype(np.float64)
        tokens = (done * records["output_tokens"]).sum()
    else:
        done = _shares_inside(course, number, start_s, end_s)
        # Where the last reply of all ends the window, its tokens lie in a slice that ends after it.
        ends_the_leg = end_s > ends_s(records).max(initial=0)
        tokens = course.ledger.tokens_between([start_s, end_s + 1 if ends_the_leg else end_s])[0]
    within = good(records, spec.objectives or [])
    for kind, shape in enumerate(spec.workload.mix or []):
        within &= (records["kind"] != kind) | good(records, shape.objectives or [])
    counts = {
        "requests_per_second": done[records["ok"]].sum(),
        "goodput_per_second": done[within].sum(),
        "output_tokens_per_second": tokens,
    }
    return {name: float(count) / (end_s - start_s) for name, count in counts.items()}
