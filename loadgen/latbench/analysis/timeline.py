"""A stage's window, slice by slice."""

from itertools import pairwise

import numpy as np

from latbench.analysis.group_run import GroupRun, ends_s, has_failed
from latbench.analysis.percentiles import Sample
from latbench.result.stage import Moment

_MAX_MOMENTS = 60


def timeline(group_run: GroupRun, start_s: float, end_s: float) -> list[Moment]:
    records = group_run.record_store.records
    edges = np.linspace(start_s, end_s, int(np.clip(end_s - start_s, 1, _MAX_MOMENTS)) + 1)
    order = np.argsort(records["start_s"])
    started = np.searchsorted(records["start_s"], edges, sorter=order)
    ended = np.searchsorted(np.sort(ends_s(records)), edges)
    tokens, moments = group_run.record_store.tokens_between(edges), []
    for place, (begin_s, finish_s) in enumerate(pairwise(edges)):
        sent, seconds = records[order[started[place] : started[place + 1]]], finish_s - begin_s
        ttft, e2e = Sample(sent["ttft_ms"]), Sample(sent["e2e_ms"])
        ready = [count for at, count in group_run.replicas if at <= group_run.origin + finish_s]
        moments.append(
            Moment(
                at_seconds=begin_s + seconds / 2 - start_s,
                sent_per_second=len(sent) / seconds,
                failed_per_second=has_failed(sent).sum() / seconds,
                output_tokens_per_second=tokens[place] / seconds,
                in_flight=int(started[place + 1] - ended[place + 1]),
                ttft_p50_ms=ttft.percentile(50),
                ttft_p95_ms=ttft.percentile(95),
                e2e_p50_ms=e2e.percentile(50),
                e2e_p95_ms=e2e.percentile(95),
                replicas=ready[-1] if ready else None,
            )
        )
    return moments
