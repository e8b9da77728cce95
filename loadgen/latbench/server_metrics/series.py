"""The samples of each pod's metrics over time.

A signal is latbench's own name for a metric, such as `running`, whatever the engine and its version call it.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from latbench import engines
from latbench.result.server import Role

NAMES_BY_SIGNAL = engines.metric_names_by_signal() | {"started": ["process_start_time_seconds"]}
METRIC_NAMES = sorted({name for names in NAMES_BY_SIGNAL.values() for name in names})
GAUGES = ("running", "waiting", "kv_cache_usage")
COUNTERS = tuple(signal for signal in NAMES_BY_SIGNAL if signal not in (*GAUGES, "started"))
_AVERAGED_SIGNALS = ("kv_cache_usage", "started")
"""Where a pod has several series of a signal, these are averaged and all others are summed."""
_LATE_COUNTERS = {signal for engine in engines.ENGINES for signal in engine.metrics.late_counters}
_COLUMNS = {signal: column for column, signal in enumerate(NAMES_BY_SIGNAL)}

MAX_SAMPLES = 2048
MAX_PODS = 256
MAX_VALUE = 1e18
MAX_START_TIME_DRIFT_S = 2
"""A process's start time is derived from the boot time, which moves a little as the clock is adjusted."""

MIN_PREFILL_REQUESTS = 3
MIN_PREFILL_SHARE = 0.25
"""Of the other pods' requests. Some routers send only long prompts to a prefill pod."""
MAX_PREFILL_TOKENS_PER_REQUEST = 1.5

Increases = Mapping[str, Mapping[str, float]]
"""How much each counter grew: by pod, then by signal."""


def signals(metrics: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The values by signal, from one scrape's metric names and values. Empty unless it is of an inference server."""
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for name, value in metrics:
        totals[name] += value if 0 <= value < MAX_VALUE else math.nan
        counts[name] += 1
    values = {}
    for signal, names in NAMES_BY_SIGNAL.items():
        usable = [name for name in names if name in totals and not math.isnan(totals[name])]
        if usable:
            total, count = totals[usable[0]], counts[usable[0]]
            values[signal] = total / count if signal in _AVERAGED_SIGNALS else total
    # Any Prometheus client exposes a start time.
    return values if values.keys() - {"started"} else {}


class PodSample(NamedTuple):
    """One scrape of one pod. Counters continue across restarts, so any two samples can be subtracted."""

    at: float
    restarts: int
    values: "array[float]"

    def get(self, signal: str) -> float | None:
        value = self.values[_COLUMNS[signal]]
        return None if math.isnan(value) else value


@dataclass
class PodSeries:
    """One pod's samples, oldest first."""

    samples: list[PodSample] = field(default_factory=list)
    restarts: int = 0
    _latest: dict[str, float] = field(default_factory=dict)
    _before_restart: dict[str, float] = field(default_factory=dict)
    """What each counter had reached in the pod's earlier processes."""

    def add(self, at: float, values: dict[str, float]) -> None:
        if self.samples and at <= self.samples[-1].at:
            return
        if self._has_restarted(values):
            self.restarts += 1
            for signal in COUNTERS:
                self._before_restart[signal] = self._before_restart.get(signal, 0) + self._latest.get(signal, 0)
            self._latest = {}
        self._latest |= values
        row = (values.get(signal, math.nan) + self._before_restart.get(signal, 0) for signal in _COLUMNS)
        self.samples.append(PodSample(at, self.restarts, array("d", row)))
        if len(self.samples) > MAX_SAMPLES:
            self._downsample()

    def _has_restarted(self, values: dict[str, float]) -> bool:
        shared = values.keys() & self._latest.keys()
        if "started" in shared and abs(values["started"] - self._latest["started"]) > MAX_START_TIME_DRIFT_S:
            return True
        return any(values[signal] < self._latest[signal] for signal in shared if signal in COUNTERS)

    def _downsample(self) -> None:
        """Keeps the first sample and the recent ones, and spaces out the rest."""
        old, recent = self.samples[: -MAX_SAMPLES // 4], self.samples[-MAX_SAMPLES // 4 :]
        step_s = (old[-1].at - old[0].at) / (MAX_SAMPLES // 2)
        first_of_step: dict[float, PodSample] = {}
        for sample in old:
            first_of_step.setdefault((sample.at - old[0].at) // step_s, sample)
        self.samples = [*first_of_step.values(), *recent]


class Outage(NamedTuple):
    """From when to when a pod gave no samples, and why."""

    start: float
    end: float
    reason: str


@dataclass
class TargetSeries:
    """The samples and outages of a target's pods, by pod name."""

    pods: dict[str, PodSeries] = field(default_factory=dict)
    outages: dict[str, Outage] = field(default_factory=dict)
    unusable: str | None = None
    """Why none of the samples can be trusted."""
    roles: Mapping[str, Role] = field(default_factory=dict)
    """The roles that the pods' labels give."""


def increases_between(first: PodSample, last: PodSample) -> dict[str, float]:
    """How much each counter grew. Some engines expose no counter before their first request: those start at zero."""
    had_no_counters = all(first.get(signal) is None for signal in COUNTERS)
    increases = {}
    for signal in COUNTERS:
        start = first.get(signal)
        if start is None and (had_no_counters or signal in _LATE_COUNTERS):
            start = 0
        end = last.get(signal)
        if start is not None and end is not None:
            increases[signal] = end - start
    return increases


def prefill_pods(increases: Increases, roles: Mapping[str, Role]) -> set[str]:
    """The pods that only read prompts, where a router sends each request to one such pod and one that decodes."""
    labelled = {name for name in increases if roles.get(name) == "Prefill"}
    prefill = labelled or _behave_as_prefill_pods(increases) - roles.keys()
    return prefill if increases.keys() - prefill else set()


def _behave_as_prefill_pods(increases: Increases) -> set[str]:
    """The router asks a prefill pod for one token. Where tokens cannot tell, as when every reply has one, names do."""
    active = {name: counters for name, counters in increases.items() if counters.get("requests")}
    decoding = {
        name
        for name, counters in active.items()
        if counters.get("output_tokens", 0) > MAX_PREFILL_TOKENS_PER_REQUEST * counters["requests"]
    }
    if not decoding:
        named_prefill = {name for name in increases if "prefill" in name}
        return named_prefill if active.keys() - named_prefill else set()
    prefill = active.keys() - decoding
    prefill_requests = sum(active[name]["requests"] for name in prefill)
    decode_requests = sum(active[name]["requests"] for name in decoding)
    return prefill if prefill_requests >= max(MIN_PREFILL_REQUESTS, MIN_PREFILL_SHARE * decode_requests) else set()
