"""Whether a stage's window held the load that its name says, on a server in its steady state."""

import math
from collections.abc import Iterator

import numpy as np

from latbench.analysis.group_run import GroupRun, ends_s, has_failed
from latbench.analysis.records import Records
from latbench.analysis.steadiness import backlog_growth, in_order_sent, is_overloaded, token_times_ms, with_turns_s
from latbench.plan.commands import Period
from latbench.result.stage import Problem, StageResult

_NOTABLE = 0.02
_MISLEADING = 0.1
_MIN_MISLEADING_S = 1
_MAX_TPOT_DRIFT = 0.03


def failures_in(group_run: GroupRun, number: int) -> str:
    """Such as `3 of 20 warm-up requests failed (Timeout: ...)`. Empty if none of the period's requests failed."""
    errors, records = group_run.record_store.errors[number], group_run.record_store.records
    if not errors:
        return ""
    sent = int(((records["period"] == number) & ~records["cut_off"]).sum())
    failed = sum(count for count, _ in errors.values())
    kind = max(errors, key=lambda kind: errors[kind][0])
    phase = "warm-up " if number == 0 else "cool-down " if number > len(group_run.stages) else ""
    return f"{failed} of {sent} {phase}requests failed ({kind}: {errors[kind][1][:200]})"


def _meets_objectives(stage: StageResult) -> bool:
    outcomes = [goal.met for _, goal in stage.goals()]
    return stage.judged and bool(outcomes) and all(outcomes)


def _tpot_drifts(records: Records) -> bool:
    if len(succeeded := in_order_sent(records)) < 3:
        return False
    medians_ms = [float(np.median(third)) for third in np.array_split(token_times_ms(succeeded), 3)]
    return max(medians_ms) > (1 + _MAX_TPOT_DRIFT) * min(medians_ms)


def _unfilled(stage: StageResult, period: Period) -> Iterator[Problem]:
    queued_ms = stage.ttft_ms.p50 - stage.ttft_ms.min if stage.ttft_ms else 0  # A server with a queue is full.
    reply_s = (stage.e2e_ms.p50 - queued_ms) / 1e3 if stage.e2e_ms else 0
    filling_s = with_turns_s(period, reply_s)
    missing_s = filling_s - period.start_s
    if missing_s <= max(0.1, _NOTABLE * stage.window.seconds):
        return
    message = (
        f"a {'conversation' if filling_s > reply_s else 'reply'} takes {missing_s:.1f} s longer than the warm-up, so"
        " the server was not full, and throughput and latency read low; "
    )
    message += "raise load.warmup" if period.start_s else "remove load.warmup: 0s"
    if missing_s <= max(_MIN_MISLEADING_S, _MISLEADING * stage.window.seconds):
        yield Problem(kind="ShortWarmup", effect="Note", message=message)
    else:
        # The verdict decides from this whether an objective could have been missed on a full server.
        yield Problem(kind="ShortWarmup", effect="NotComparable", message=message)


def _unsteady(group_run: GroupRun, stage: StageResult, period: Period, records: Records) -> Iterator[Problem]:
    """A latency that still grows would miss any objective in a longer stage."""
    measured = in_order_sent(records)
    whole_leg = in_order_sent(group_run.record_store.records)
    if is_overloaded(measured, period.shape) and is_overloaded(whole_leg, period.shape):
        message = (
            f"the server does not keep up with this rate: the wait grew by {backlog_growth(measured) * 1e3:.0f} ms each"
            " second, so a longer stage would read slower"
        )
        yield Problem(kind="Overloaded", effect="Failed" if _meets_objectives(stage) else "Note", message=message)
    elif group_run.still_slowing and _tpot_drifts(records):
        message = (
            f"replies were still getting slower after a warm-up of {period.start_s:.0f} s, so the server is at or past"
            " its limit; lower the rate, or raise load.warmup"
        )
        effect = "Invalid" if _meets_objectives(stage) else "NotComparable"
        yield Problem.model_validate({"kind": "ShortWarmup", "effect": effect, "message": message})


def _stragglers(group_run: GroupRun, stage: StageResult, period: Period) -> Iterator[Problem]:
    """A user who hangs in a warm-up request is missing from the window, and from the stage's own figures."""
    warmup = group_run.record_store.records[group_run.record_store.records["period"] == 0]
    overhang_s = ends_s(warmup) - period.start_s
    failed = int((has_failed(warmup) & (overhang_s > 0)).sum())
    was_refused_throughout = not stage.requests.sent and has_failed(warmup).any()
    if was_refused_throughout or failed > group_run.spec.max_error_rate * (failed + stage.requests.sent):
        message = f"{failures_in(group_run, 0)}, which held their users into the window"
        yield Problem(kind="UsersStuck", effect="Failed", message=message)
    elif stage.e2e_ms:
        stuck = (overhang_s > 0) & (warmup["took_ms"] > 2 * stage.e2e_ms.max)
        share = overhang_s[stuck].clip(max=stage.window.seconds).sum() / (period.concurrency * stage.window.seconds)
        if share > _NOTABLE:
            message = (
                f"users spent {share:.0%} of the window in warm-up requests far slower than any that was measured (up"
                f" to {warmup['took_ms'].max() / 1e3:.1f} s); raise load.warmup if the server was cold"
            )
            yield Problem(kind="UsersStuck", effect="NotComparable", message=message)


def _rate_problems(group_run: GroupRun, stage: StageResult, period: Period, records: Records) -> Iterator[Problem]:
    is_flat = period.rate == period.end_rate and not period.recording
    unsteady = list(_unsteady(group_run, stage, period, records)) if is_flat and group_run.stage_group.cooldown else []
    # A search has its own test for a growing queue, and a stop in the cool-down has already named the cause.
    if not group_run.spec.load.search and group_run.stopped_s == math.inf:
        yield from unsteady
    # An overloaded server's replies are slow because it is full, and at a rate of 0 an empty server is right.
    if not unsteady and period.rate:
        yield from _unfilled(stage, period)
    asked = (period.rate + period.end_rate) / 2 * stage.window.seconds
    if abs((period.count or 0) - asked) > 0.1 * asked:
        message = f"the rate gives {asked:.2g} requests in this time, and {period.count} were sent; lengthen it"
        yield Problem(kind="LoadDiffers", effect="NotComparable", message=message)


def _concurrency_problems(group_run: GroupRun, stage: StageResult, period: Period) -> Iterator[Problem]:
    yield from (stuck := list(_stragglers(group_run, stage, period)))
    if not stage.requests.sent and not stuck:
        message = "no request started in the window, as replies take longer than it lasts; raise the stage's duration"
        yield Problem(kind="NoRequests", effect="Invalid", message=message)
    if period.count and period.count < period.concurrency and not group_run.stage_group.cooldown:
        message = f"{period.count} requests cannot keep {period.concurrency} in flight; raise the stage's requests"
        yield Problem(kind="LoadDiffers", effect="NotComparable", message=message)


def coverage_problems(group_run: GroupRun, number: int, stage: StageResult, records: Records) -> Iterator[Problem]:
    """`records` are the stage's own."""
    period = group_run.stage_group.periods[number]
    if stage.stopped_early:
        return
    if number == 1 and (failures := failures_in(group_run, 0)):
        yield Problem(kind="WarmupErrors", effect="Note", message=failures)
    if error := stage.sampling_error:
        message = (
            f"median TPOT or throughput may be {error:.0%} off, since replies varied widely and the stage reached its"
            " default limit; set a longer duration"
        )
        yield Problem(kind="Imprecise", effect="Note", message=message)
    if period.concurrency:
        yield from _concurrency_problems(group_run, stage, period)
    else:
        yield from _rate_problems(group_run, stage, period, records)
