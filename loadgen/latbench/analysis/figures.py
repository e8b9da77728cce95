"""Computes latencies, lengths and the outcomes of objectives over any set of request records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.percentiles import Sample, rank_of
from latbench.analysis.records import Records
from latbench.latency import LATENCIES, METRICS, Metric
from latbench.reasons import ProblemKind
from latbench.result.stage import Counts, Figures, Lengths, ObjectiveOutcome, Requests
from latbench.spec.objective import Objective, samples_needed

UNMEASURED_WHEN_BUFFERED = [row.key for row in LATENCIES.values() if ProblemKind.STREAM_BUFFERED in row.unmeasured_by]


def latencies_ms(records: Records, metric: Metric) -> NDArray[np.float64]:
    """One value a request, NaN where it has none. Not for a pooled metric."""
    return records[LATENCIES[metric].column].astype(np.float64)


def planned_prompt_tokens(records: Records) -> NDArray[np.int32]:
    """0 where it is unknown, as it is with images."""
    return np.where(records["images"] > 0, 0, records["planned_prompt_tokens"])


def _is_exempt(records: Records, metric: Metric) -> NDArray[np.bool_]:
    """Which requests an objective leaves out. A reply of one token has no decoding that could be slow."""
    has_one_token = (records["output_tokens"] == 1) & (records["events"] == 1)
    return np.asarray(records["ok"] & has_one_token & LATENCIES[metric].exempts_one_token_replies)


def is_sampled(records: Records, metric: Metric) -> NDArray[np.bool_]:
    """Which requests give a value, or count as slow for lack of one.

    Impatient clients see only the quick replies to their end, so none of theirs counts.
    """
    counts = ~records["impatient"] & ~_is_exempt(records, metric)
    return np.asarray(counts & records["ends_session"] if LATENCIES[metric].is_per_session else counts)


def is_within_objectives(records: Records, objectives: Sequence[Objective]) -> NDArray[np.bool_]:
    """Which requests succeeded within every objective's limit."""
    is_good = records["ok"].copy()
    for objective in objectives:
        metric = objective.metric
        if not (LATENCIES[metric].is_pooled or LATENCIES[metric].is_per_session):
            is_good &= (latencies_ms(records, metric) <= objective.max.ms) | _is_exempt(records, metric)
    return is_good


def _objective_outcome(objective: Objective, sample: Sample, count: int) -> ObjectiveOutcome:
    """Of `count` requests, those that are not in the sample rank as slower than any limit."""
    within, rank = sample.within(objective.max.ms), rank_of(objective.percentile, count)
    return ObjectiveOutcome(
        metric=objective.metric,
        percentile=objective.percentile,
        max_ms=objective.max.ms,
        met=within >= rank,
        observed_ms=sample.at_rank(rank),
        attainment=within / count if count else None,
        samples=count,
        enough_samples=count >= samples_needed(objective.percentile),
    )


def _lengths(counted: NDArray[Any], planned: NDArray[Any], hidden: NDArray[Any] | None = None) -> Lengths | None:
    if not counted.any():
        return None
    is_known = counted > 0
    return Lengths(
        total=int(counted.sum(dtype=np.int64)),
        mean=counted[is_known].mean(),
        planned_mean=planned[is_known].mean() if planned[is_known].all() else None,
        hidden_mean=hidden[is_known].mean() if hidden is not None and hidden.any() else None,
    )


def _counts(counts: NDArray[Any]) -> Counts | None:
    return Counts(total=int(counts.sum(dtype=np.int64)), mean=counts.mean()) if counts.any() else None


def _image_tokens(successes: Records) -> Lengths | None:
    """What the server counted beyond the text, over the requests with images whose text has a known length."""
    text_tokens = successes["planned_prompt_tokens"]
    is_known = (successes["images"] > 0) & (text_tokens > 0)
    added = (successes["prompt_tokens"] - text_tokens)[is_known].clip(min=0)
    return _lengths(added, np.zeros_like(added))


def _cache_hit_rate(cached: NDArray[Any], prompt: NDArray[Any]) -> float | None:
    if not prompt.any():
        return None
    return float(cached.clip(0, prompt).sum(dtype=np.int64) / prompt.sum(dtype=np.int64))


def _sample(successes: Records, gaps_ms: Sample | None, metric: Metric) -> Sample:
    if gaps_ms is None and metric in UNMEASURED_WHEN_BUFFERED:
        return Sample(np.zeros(0))
    if gaps_ms is not None and LATENCIES[metric].is_pooled:
        return gaps_ms
    return Sample(latencies_ms(successes, metric)[~successes["impatient"]])


def summarise(
    name: str,
    records: Records,
    gaps_ms: Sample | None,
    unsent: int = 0,
    objectives: Sequence[Objective] = (),
    detailed: bool = False,
) -> Figures:
    """`gaps_ms` is None if the stream was buffered. The `unsent` requests count as slow in the objectives."""
    successes = records[records["ok"]]
    samples = {metric: _sample(successes, gaps_ms, metric) for metric in METRICS}
    sent, succeeded = len(records), len(successes)
    planned = sent + unsent

    def judged_count(metric: Metric) -> int:
        if LATENCIES[metric].is_pooled:
            return samples[metric].count
        return unsent + int(is_sampled(records, metric).sum())

    prompt_tokens, cached_tokens = successes["prompt_tokens"], successes["cached_tokens"]
    reports_cache_hits = (cached_tokens >= 0).any()
    return Figures(
        name=name,
        requests=Requests(planned=planned, sent=sent, succeeded=succeeded, failed=sent - succeeded),
        objectives=[
            _objective_outcome(objective, samples[objective.metric], judged_count(objective.metric))
            for objective in objectives
        ],
        **{LATENCIES[metric].column: sample.summary(detailed) for metric, sample in samples.items()},
        sessions=int(is_sampled(records, "session").sum()) or None,
        prompt_tokens=_lengths(prompt_tokens, planned_prompt_tokens(successes)),
        inputs=_counts(successes["inputs"]),
        images=_counts(successes["images"]),
        image_tokens=_image_tokens(successes),
        output_tokens=_lengths(
            successes["output_tokens"], successes["planned_output_tokens"], successes["hidden_tokens"]
        ),
        planned_cache_hit_rate=_cache_hit_rate(successes["reusable_tokens"], prompt_tokens),
        cache_hit_rate=_cache_hit_rate(cached_tokens, prompt_tokens) if reports_cache_hits else None,
    )
