"""A stage's rates: requests, good requests and output tokens per second, and its timeline of short slices."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.figures import is_within_objectives
from latbench.analysis.group_run import GroupRun, ends_s, has_failed
from latbench.analysis.percentiles import Sample
from latbench.analysis.steadiness import ends_with_backlog, falls_behind, successes_in_order
from latbench.result.stage import Moment

_MAX_MOMENTS = 60


def _keeps_up(group_run: GroupRun, number: int) -> bool:
    """Whether a full server served a rate with no growing backlog."""
    period = group_run.stage_group.periods[number]
    if period.concurrency or not group_run.stage_group.cooldown:
        return False
    if group_run.still_slowing or group_run.stopped_s < period.end_s:
        return False
    measured = successes_in_order(group_run.record_store.records_of(number))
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
    """The rates of the stage that is period `number`, by their field in its result."""
    spec, records = group_run.spec, group_run.record_store.records
    if _keeps_up(group_run, number):
        # As many leave such a server as arrive. Which of them end inside the window is chance, so its own are counted.
        shares = (records["period"] == number).astype(np.float64)
        tokens = (shares * records["output_tokens"]).sum()
    else:
        shares = _shares_inside(group_run, number, start_s, end_s)
        # Where the last reply of all ends the window, its tokens lie in a slice that ends after it.
        ends_with_last_reply = end_s > ends_s(records).max(initial=0)
        tokens_end_s = end_s + 1 if ends_with_last_reply else end_s
        tokens = group_run.record_store.tokens_between([start_s, tokens_end_s])[0]
    is_good = is_within_objectives(records, spec.objectives or [])
    for class_index, request_class in enumerate(spec.workload.mix or []):
        is_good &= (records["class_index"] != class_index) | is_within_objectives(
            records, request_class.objectives or []
        )
    counts = {
        "requests_per_second": shares[records["ok"]].sum(),
        "goodput_per_second": shares[is_good].sum(),
        "output_tokens_per_second": tokens,
    }
    if spec.workload.is_pooling:
        del counts["output_tokens_per_second"]
        counts["inputs_per_second"] = (shares * records["inputs"])[records["ok"]].sum()
        if records["counted"][records["ok"]].all():
            counts["input_tokens_per_second"] = (shares * records["prompt_tokens"])[records["ok"]].sum()
    return {name: float(count) / (end_s - start_s) for name, count in counts.items()}


def timeline(group_run: GroupRun, start_s: float, end_s: float) -> list[Moment]:
    """The window in equal slices, each at least a second long."""
    records = group_run.record_store.records
    slice_count = int(np.clip(end_s - start_s, 1, _MAX_MOMENTS))
    edges_s = np.linspace(start_s, end_s, slice_count + 1)
    by_start = np.argsort(records["start_s"])
    started_by_edge = np.searchsorted(records["start_s"], edges_s, sorter=by_start)
    ended_by_edge = np.searchsorted(np.sort(ends_s(records)), edges_s)
    tokens = group_run.record_store.tokens_between(edges_s)
    moments = []
    for index, (from_s, to_s) in enumerate(pairwise(edges_s)):
        seconds = to_s - from_s
        sent = records[by_start[started_by_edge[index] : started_by_edge[index + 1]]]
        ttft, e2e = Sample(sent["ttft_ms"]), Sample(sent["e2e_ms"])
        replica_counts = [count for at, count in group_run.replicas if at <= group_run.origin + to_s]
        moments.append(
            Moment(
                at_seconds=from_s + seconds / 2 - start_s,
                sent_per_second=len(sent) / seconds,
                failed_per_second=has_failed(sent).sum() / seconds,
                output_tokens_per_second=tokens[index] / seconds,
                in_flight=int(started_by_edge[index + 1] - ended_by_edge[index + 1]),
                ttft_p50_ms=ttft.percentile(50),
                ttft_p95_ms=ttft.percentile(95),
                e2e_p50_ms=e2e.percentile(50),
                e2e_p95_ms=e2e.percentile(95),
                replicas=replica_counts[-1] if replica_counts else None,
            )
        )
    return moments
