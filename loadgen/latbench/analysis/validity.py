"""Checks that the workers sent and read on time. A stage that passes is within load.timingTolerance of the truth."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.figures import latencies_ms
from latbench.analysis.percentiles import Sample
from latbench.analysis.record_store import MAX_UNTIMED_GAP_SHARE
from latbench.analysis.records import TIMED_FROM_START, Records, WorkerHealth
from latbench.latency import LATENCIES, PER_REQUEST_METRICS, Metric
from latbench.reasons import ProblemKind
from latbench.result.stage import ClientFigures, Problem, StageResult
from latbench.spec.load import TimingTolerance

# A late send changes the load and no latency, so these limits are wider than the default tolerance.
_MAX_LAG_MS = 25
_MAX_LAG_SHARE_OF_E2E = 0.05
_MAX_STALL_MS = 150
_MAX_STALL_SHARE_OF_E2E = 0.1
_MAX_STALL_SHARE_OF_WINDOW = 0.0025


def _tolerance_ms(tolerance: TimingTolerance, figure_ms: float) -> float:
    return max(tolerance.absolute.ms, tolerance.relative * figure_ms)


def client_figures(records: Records, health: list[WorkerHealth], workers: int, offered_per_s: float) -> ClientFigures:
    def largest_share(seconds_of: Callable[[WorkerHealth], float]) -> float | None:
        return max((min(seconds_of(worker) / worker.seconds, 1) for worker in health if worker.seconds), default=None)

    counted_streams = records[records["ok"] & records["counted"] & ~np.isnan(records["ttft_ms"])]
    streamed_tokens = (counted_streams["output_tokens"] - counted_streams["hidden_tokens"]).sum()
    figures = ClientFigures(
        workers=workers,
        offered_per_second=offered_per_s,
        send_lag_ms=Sample(records["lag_ms"]).summary(detailed=False),
        connect_ms=Sample(records["connect_ms"]).summary(detailed=False),
        round_trip_ms=min((worker.round_trip_us / 1e3 for worker in health if worker.round_trip_us), default=None),
        worker_cpu=largest_share(lambda worker: worker.cpu_s),
        worker_starved=largest_share(lambda worker: worker.starved_s),
        worker_throttled=largest_share(lambda worker: worker.throttled_s),
        longest_stall_ms=max((worker.longest_stall_s * 1e3 for worker in health), default=None),
        merged_reads=sum(worker.merged_reads for worker in health),
        tokens_per_event=streamed_tokens / counted_streams["events"].sum() if len(counted_streams) else None,
    )
    if events := int(records["events"].sum(dtype=np.int64)):
        unstamped_reads = sum(worker.unstamped_reads for worker in health)
        figures.timestamps = "Process" if unstamped_reads > events / 2 else "Kernel"
    return figures


def _cause_and_cure(client: ClientFigures) -> str:
    """Why a worker was late, and what to do."""
    cpu, starved, throttled = client.worker_cpu or 0, client.worker_starved or 0, client.worker_throttled or 0
    free_a_core = "stop other work on this machine, or in a cluster choose a node with podTemplate.spec.nodeSelector"
    if throttled > 0.01:
        return (
            f"A worker's CPU limit throttled it {throttled:.0%} of the time: raise or remove the limit"
            " (resources.limits.cpu in podTemplate, or --cpus of docker run)"
        )
    if starved > 0.1 and starved > cpu / 3:
        has_spare_workers = client.workers > 1 and cpu < 0.5
        cure = f"lower load.workers, {free_a_core}" if has_spare_workers else free_a_core
        return f"A worker waited for a core {starved:.0%} of the time, and needs a core of its own: {cure}"
    if cpu + starved > 0.85:
        return f"A worker used {cpu:.0%} of a core: raise load.workers"
    return f"A worker was held up for {client.longest_stall_ms or 0:.0f} ms: {free_a_core}"


def _how_to_accept(error_ms: float) -> str:
    """Offers twice the error that was seen, since the next run's will differ."""
    return f"To accept such an error, set load.timingTolerance.absolute to {math.ceil(2 * error_ms)}ms"


def _uncertainties_ms(records: Records, metric: Metric) -> NDArray[Any]:
    """For each request, how much of its latency may be due to a late read."""
    if LATENCIES[metric].includes_prefill:
        return records[f"{metric}_uncertainty_ms"]
    # The pace of decoding is timed from the first token to the last.
    at_either_end_ms = np.maximum(records["ttft_uncertainty_ms"], records["e2e_uncertainty_ms"])
    return np.asarray(at_either_end_ms / np.maximum(records["timed_tokens"], 1))


def _largest_error_ms(client: ClientFigures, records: Records) -> float:
    late_reads_ms = [float(_uncertainties_ms(records, metric).max(initial=0)) for metric in TIMED_FROM_START]
    late_send_ms = client.send_lag_ms.max if client.send_lag_ms else 0
    return max(client.longest_stall_ms or 0, late_send_ms, *late_reads_ms)


def _uncertain_figure(records: Records, tolerance: TimingTolerance) -> str | None:
    """Describes the first figure that would move by more than the tolerance if each token had come at its earliest."""
    decoding_metrics = [metric for metric in PER_REQUEST_METRICS if metric not in TIMED_FROM_START]
    for metric in (*TIMED_FROM_START, *decoding_metrics):
        uncertainties_ms = _uncertainties_ms(records, metric)
        if not uncertainties_ms.any():
            continue
        measured_ms = latencies_ms(records, metric)
        reported = Sample(measured_ms).summary(detailed=False)
        if not reported:
            continue
        earliest = Sample(measured_ms - uncertainties_ms).summary(detailed=False)
        for statistic in ("p50", "p90", "p95", "p99", "mean"):
            earliest_ms = getattr(earliest, statistic)
            uncertainty_ms = getattr(reported, statistic) - earliest_ms
            if uncertainty_ms > _tolerance_ms(tolerance, earliest_ms):
                return f"{statistic} {LATENCIES[metric].label} may be off by {uncertainty_ms:.1f} ms"
    return None


def _late_sending(stage: StageResult, tolerance: TimingTolerance) -> str | None:
    """Describes how the workers fell short of the planned load, if they did."""
    lag = stage.client.send_lag_ms
    reply_ms = stage.e2e_ms.p50 if stage.e2e_ms else 0
    accepted_ms = _tolerance_ms(tolerance, reply_ms)
    if lag and lag.p99 > max(accepted_ms, _MAX_LAG_MS, _MAX_LAG_SHARE_OF_E2E * reply_ms):
        offered = f"{stage.client.offered_per_second:.4g} a second were offered"
        if stage.load.rate and stage.load.ramp_to is None:
            offered += f" of {stage.load.rate:.4g} planned"
        return f"requests left up to {lag.p99:.0f} ms late (p99), and {offered}"
    if lag and reply_ms and stage.load.concurrency and lag.mean > accepted_ms:
        return f"users sat idle for {lag.mean:.1f} ms between requests, so fewer than planned were in flight"
    stall_ms, window_ms = stage.client.longest_stall_ms or 0, stage.window.seconds * 1e3
    max_stall_ms = max(_MAX_STALL_MS, _MAX_STALL_SHARE_OF_E2E * reply_ms, _MAX_STALL_SHARE_OF_WINDOW * window_ms)
    if stall_ms > max(accepted_ms, max_stall_ms):
        return f"a worker sent and read nothing for {stall_ms:.0f} ms"
    return None


def instrument_problems(
    stage: StageResult, records: Records, health: list[WorkerHealth], untimed_share: float, tolerance: TimingTolerance
) -> Iterator[Problem]:
    """`untimed_share` is the share of the gaps between tokens that could not be timed."""
    step_ms = 1e3 * max((worker.clock_step_s for worker in health), default=0)
    if step_ms > max(tolerance.absolute.ms, 1) / 2:
        message = (
            f"a worker's clock was set by {step_ms:.1f} ms. Let the clock be slewed instead (remove makestep from"
            f" chrony.conf, or run ntpd -x). {_how_to_accept(2 * step_ms)}"
        )
        yield Problem.of(ProblemKind.CLOCK_STEP, message)
        return
    advice = f"{_cause_and_cure(stage.client)}. {_how_to_accept(_largest_error_ms(stage.client, records))}"
    if late_sending := _late_sending(stage, tolerance):
        yield Problem.of(ProblemKind.CLIENT_BEHIND, f"{late_sending}. {advice}")
    uncertainty = _uncertain_figure(records, tolerance)
    if not uncertainty and untimed_share > MAX_UNTIMED_GAP_SHARE:
        uncertainty = f"{untimed_share:.0%} of the gaps between tokens could not be timed"
    if uncertainty:
        yield Problem.of(ProblemKind.LATE_READS, f"{uncertainty}, because replies were read late. {advice}")
