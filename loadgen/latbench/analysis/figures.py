"""The definition of each figure, over any set of request records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.percentiles import Sample, rank_of
from latbench.analysis.records import Records
from latbench.result.stage import Figures, Lengths, ObjectiveOutcome, Requests
from latbench.spec.objective import METRICS, Metric, Objective, samples_needed


def latencies_ms(records: Records, metric: Metric) -> NDArray[np.float64]:
    """One value a request, NaN where it has none. Not for ITL, which is pooled."""
    return records[f"{metric}_ms"].astype(np.float64)


def _exempt(records: Records, metric: Metric) -> NDArray[np.bool_]:
    """A reply of one token has no decoding to be slow at."""
    has_one_token = (records["output_tokens"] == 1) & (records["events"] == 1)
    return np.asarray(records["ok"] & has_one_token & (metric == "tpot"))


def good(records: Records, objectives: Sequence[Objective]) -> NDArray[np.bool_]:
    """Which requests succeeded within every objective's limit."""
    passed = records["ok"].copy()
    for goal in objectives:
        if goal.metric != "itl":
            passed &= (latencies_ms(records, goal.metric) <= goal.max.ms) | _exempt(records, goal.metric)
    return passed


def judge_objective(objective: Objective, sample: Sample, count: int) -> ObjectiveOutcome:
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
    known = counted > 0
    planned_mean = planned[known].mean() if planned[known].all() else None
    hidden_mean = hidden[known].mean() if hidden is not None and hidden.any() else None
    return Lengths(
        total=int(counted.sum(dtype=np.int64)),
        mean=counted[known].mean(),
        planned_mean=planned_mean,
        hidden_mean=hidden_mean,
    )


def _cache_hit_rate(cached: NDArray[Any], prompt: NDArray[Any]) -> float | None:
    return float(cached.clip(0, prompt).sum(dtype=np.int64) / prompt.sum(dtype=np.int64)) if prompt.any() else None


def summarise(
    name: str,
    records: Records,
    gaps_ms: Sample | None,
    unsent: int = 0,
    objectives: Sequence[Objective] = (),
    detailed: bool = False,
) -> Figures:
    """Without `gaps_ms` the stream was buffered, and has no decoding speed."""
    ok = records[records["ok"]]
    samples: dict[Metric, Sample] = {metric: Sample(latencies_ms(ok, metric)) for metric in METRICS if metric != "itl"}
    samples["itl"] = gaps_ms or Sample(np.zeros(0))
    if gaps_ms is None:
        samples["tpot"] = samples["itl"]
    planned = len(records) + unsent

    def judged_over(metric: Metric) -> int:
        return samples["itl"].count if metric == "itl" else planned - int(_exempt(records, metric).sum())

    return Figures(
        name=name,
        requests=Requests(planned=planned, sent=len(records), succeeded=len(ok), failed=len(records) - len(ok)),
        objectives=[judge_objective(goal, samples[goal.metric], judged_over(goal.metric)) for goal in objectives],
        **{f"{metric}_ms": sample.summary(detailed) for metric, sample in samples.items()},
        prompt_tokens=_lengths(ok["prompt_tokens"], ok["planned_prompt_tokens"]),
        output_tokens=_lengths(ok["output_tokens"], ok["planned_output_tokens"], ok["hidden_tokens"]),
        planned_cache_hit_rate=_cache_hit_rate(ok["reusable_tokens"], ok["prompt_tokens"]),
        cache_hit_rate=_cache_hit_rate(ok["cached_tokens"], ok["prompt_tokens"] * (ok["cached_tokens"] >= 0).any()),
    )
