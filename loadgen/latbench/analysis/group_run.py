"""One run of a stage group, with the records from which each stage's result is made."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import Records
from latbench.plan.commands import StageGroup
from latbench.result.run import Tally
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage

WARMUP = 0
"""The number of the period that is the warm-up."""


@dataclass
class GroupRun:
    """Its periods are numbered: 0 is the warm-up, n is the nth stage, and the cool-down follows the last stage."""

    spec: BenchmarkSpec
    stages: list[Stage]
    stage_group: StageGroup
    record_store: RecordStore
    idle_at: float = 0
    """Unix time at which the server was last seen without our load."""
    origin: float = 0
    """Unix time at which the stage group began."""
    stopped_s: float = float("inf")
    """When latbench stopped the load early, in seconds from the origin."""
    still_slowing: bool = False
    """Whether the warm-up reached its limit while replies were still getting slower."""
    sampling_error: float = 0
    """How far median TPOT and throughput may be off, as a share, where latbench chose the stage's length."""
    discarded_periods: set[int] = field(default_factory=set)
    """The periods whose requests are in no result, as when a stage was invalid and is measured again."""
    cache_block_tokens: int = 1
    """The size of a block in the server's prefix cache."""
    replicas: list[tuple[float, int]] = field(default_factory=list)
    """Each change in the number of ready pods, with its Unix time."""

    @property
    def cooldown_number(self) -> int:
        return len(self.stages) + 1


def has_failed(records: Records) -> NDArray[np.bool_]:
    """A request that latbench cut off has neither succeeded nor failed."""
    return np.asarray(~records["ok"] & ~records["cut_off"])


def tally(records: Records) -> Tally:
    return Tally(
        requests=len(records),
        failed=int(has_failed(records).sum()),
        cut_off=int(records["cut_off"].sum()) or None,
        prompt_tokens=int(records["prompt_tokens"].sum(dtype=np.int64)),
        output_tokens=int(records["output_tokens"].sum(dtype=np.int64)),
        cached_tokens=int(records["cached_tokens"].clip(0, records["prompt_tokens"]).sum(dtype=np.int64)) or None,
        inputs=int(records["inputs"].sum(dtype=np.int64)) or None,
    )


def ends_s(records: Records) -> NDArray[np.float64]:
    """When each request ended, in seconds from the start of the stage group."""
    return np.asarray(records["start_s"] + records["took_ms"] / 1e3)
