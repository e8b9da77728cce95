"""The instrument's check of itself. A stage that passes is within load.timingTolerance of the truth."""

import math
from collections.abc import Iterator

import numpy as np

from latbench.analysis.figures import latencies_ms
from latbench.analysis.percentiles import Sample
from latbench.analysis.record_store import MAX_UNTIMED_GAP_SHARE
from latbench.analysis.records import Records, WorkerHealth
from latbench.result.stage import ClientFigures, Problem, StageResult
from latbench.spec.load import TimingTolerance
from latbench.spec.objective import Metric

# A late send changes the load and no latency, so these limits are wider than the default tolerance.
_LAG_MS, _LAG_SHARE_OF_E2E = 25, 0.05
_STALL_MS, _STALL_SHARE_OF_E2E, _STALL_SHARE_OF_WINDOW = 150, 0.1, 0.0025
_TIMED: tuple[Metric, ...] = ("ttft", "ttfo", "e2e", "tpot")


def tolerance_ms(tolerance: TimingTolerance, figure_ms: float) -> float:
    return max(tolerance.absolute.ms, tolerance.relative * figure_ms)


def client_figures(records: Records, health: list[WorkerHealth], workers: int, offered_per_s: float) -> ClientFigures:
    def worst(name: str) -> float | None:
        return max((min(getattr(one, name) / one.seconds, 1) for one in health if one.seconds), default=None)

    ok, events = records[records["ok"]], int(records["events"].sum(dtype=np.int64))
    counted = ok[ok["counted"] & ~np.isnan(ok["ttft_ms"])]
    streamed_tokens = (counted["output_tokens"] - counted["hidden_tokens"]).sum()
    unstamped = sum(one.unstamped_reads for one in health)
    return ClientFigures(
        workers=workers,
        offered_per_second=offered_per_s,
        send_lag_ms=Sample(records["lag_ms"]).summary(detailed=False),
        connect_ms=Sample(records["connect_ms"]).summary(detailed=False),
        round_trip_ms=min((one.round_trip_us / 1e3 for one in health if one.round_trip_us), default=None),
        worker_cpu=worst("cpu_s"),
        worker_starved=worst("starved_s"),
        worker_throttled=worst("throttled_s"),
        longest_stall_ms=max((one.longest_stall_s * 1e3 for one in health), default=None),
        merged_reads=sum(one.merged_reads for one in health),
        tokens_per_event=streamed_tokens / counted["events"].sum() if len(counted) else None,
        timestamps=None if not events else "Process" if unstamped > events / 2 else "Kernel",
    )


def _cause(client: ClientFigures) -> str:
    cpu, starved, throttled = client.worker_cpu or 0, client.worker_starved or 0, client.worker_throttled or 0
    free_a_core = "stop other work on this machine, or choose a quieter node with podTemplate.spec.nodeSelector"
    if throttled > 0.01:
        return (
            f"A worker's CPU limit throttled it {throttled:.0%} of the time: raise or remove the limit"
            " (resources.limits.cpu in podTemplate, or --cpus of docker run)"
        )
    if starved > 0.1 and starved > cpu / 3:
        fewer_workers = "lower load.workers, " if client.workers > 1 and cpu < 0.5 else ""
        return (
            f"A worker waited for a core {starved:.0%} of the time, and needs a core of its own:"
            f" {fewer_workers}{free_a_core}"
        )
    if cpu + starved > 0.85:
        return f"A worker used {cpu:.0%} of a core: raise load.workers"
    return f"A worker was held up for {client.longest_stall_ms or 0:.0f} ms: {free_a_core}"


def _how_to_accept(error_ms: float) -> str:
    """Offers twice the error that was seen, since the next run's will differ."""
    return f"To accept such an error, set load.timingTolerance.absolute to {math.ceil(2 * error_ms)}ms"


def _largest_error_ms(client: ClientFigures, records: Records) -> float:
    uncertainties_ms = [float(records[f"{metric}_uncertainty_ms"].max(initial=0)) for metric in ("ttft", "ttfo", "e2e")]
    return max(client.longest_stall_ms or 0, client.send_lag_ms.max if client.send_lag_ms else 0, *uncertainties_ms)


def _doubted_figure(records: Records, tolerance: TimingTolerance) -> str | None:
    """Recomputes each figure as if every late read had done the most harm that it could."""
    for metric in _TIMED:
        measured = latencies_ms(records, metric)
        if metric == "tpot":
            uncertainties = np.maximum(records["ttft_uncertainty_ms"], records["e2e_uncertainty_ms"])
            uncertainties = uncertainties / np.maximum(records["timed_tokens"], 1)
        else:
            uncertainties = records[f"{metric}_uncertainty_ms"]
        if not uncertainties.any():
            continue
        reported, least = (Sample(values).summary(detailed=False) for values in (measured, measured - uncertainties))
        for name in ("p50", "p90", "p95", "p99", "mean") if reported else ():
            uncertainty_ms = getattr(reported, name) - getattr(least, name)
            if uncertainty_ms > tolerance_ms(tolerance, getattr(least, name)):
                return f"{name} {metric.upper()} may be off by {uncertainty_ms:.1f} ms"
    return None


def _lateness(stage: StageResult, tolerance: TimingTolerance) -> str | None:
    lag, stall_ms = stage.client.send_lag_ms, stage.client.longest_stall_ms or 0
    typical_ms = stage.e2e_ms.p50 if stage.e2e_ms else 0
    accepted_ms = tolerance_ms(tolerance, typical_ms)
    if lag and lag.p99 > max(accepted_ms, _LAG_MS, _LAG_SHARE_OF_E2E * typical_ms):
        planned = f" of {stage.load.rate:.4g} planned" if stage.load.rate and stage.load.ramp_to is None else ""
        offered = f"{stage.client.offered_per_second:.4g} a second were offered{planned}"
        return f"requests left up to {lag.p99:.0f} ms late (p99), and {offered}"
    if lag and typical_ms and stage.load.concurrency and lag.mean > accepted_ms:
        return f"users sat idle for {lag.mean:.1f} ms between requests, so fewer than planned were in flight"
    window_ms = stage.window.seconds * 1e3
    if stall_ms > max(accepted_ms, _STALL_MS, _STALL_SHARE_OF_E2E * typical_ms, _STALL_SHARE_OF_WINDOW * window_ms):
        return f"a worker sent and read nothing for {stall_ms:.0f} ms"
    return None


def _faults(
    stage: StageResult, records: Records, health: list[WorkerHealth], untimed_gaps: float, tolerance: TimingTolerance
) -> Iterator[tuple[str, str]]:
    step_ms = 1e3 * max((one.clock_step_s for one in health), default=0)
    if step_ms > max(tolerance.absolute.ms, 1) / 2:
        cure = "Let the clock be slewed instead (remove makestep from chrony.conf, or run ntpd -x)"
        yield "ClockStep", f"a worker's clock was set by {step_ms:.1f} ms. {cure}. {_how_to_accept(2 * step_ms)}"
        return
    cure = f"{_cause(stage.client)}. {_how_to_accept(_largest_error_ms(stage.client, records))}"
    if lateness := _lateness(stage, tolerance):
        yield "ClientBehind", f"{lateness}. {cure}"
    uncertainty = _doubted_figure(records, tolerance)
    if not uncertainty and untimed_gaps > MAX_UNTIMED_GAP_SHARE:
        uncertainty = f"{untimed_gaps:.0%} of the gaps between tokens could not be timed"
    if uncertainty:
        yield "LateReads", f"{uncertainty}, because replies were read late. {cure}"


def instrument_problems(
    stage: StageResult, records: Records, health: list[WorkerHealth], untimed_gaps: float, tolerance: TimingTolerance
) -> list[Problem]:
    """`untimed_gaps` is the share of the gaps behind ITL that could not be timed."""
    faults = _faults(stage, records, health, untimed_gaps, tolerance)
    return [Problem(kind=kind, effect="Invalid", message=message) for kind, message in faults]
