"""Checks that a stage's window held the load that was asked for, on a server in its steady state."""

import math
from collections.abc import Iterator

import numpy as np

from latbench.analysis.group_run import WARMUP, GroupRun, ends_s, has_failed
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import Records
from latbench.analysis.steadiness import (
    backlog_growth,
    conversation_s,
    is_overloaded,
    successes_in_order,
    time_per_token_ms,
)
from latbench.plan.commands import Period
from latbench.reasons import Effect, ErrorKind, ProblemKind
from latbench.result.stage import Problem, StageResult

# How much of the window may lack its full load: with no problem, and with only a note.
_MAX_SILENT_SHARE, _MAX_SILENT_S = 0.02, 0.1
_MAX_NOTED_SHARE, _MAX_NOTED_S = 0.1, 1
_MAX_TPOT_DRIFT = 0.03
_MAX_COUNT_DEVIATION = 0.1


def describe_failures(group_run: GroupRun, number: int) -> str:
    """Such as `3 of 20 warm-up requests failed (Timeout: ...)`. Empty if none of the period's requests failed."""
    store = group_run.record_store
    errors = store.errors[number]
    commonest = store.commonest_error(number)
    if not commonest:
        return ""
    sent = int((~store.records_of(number)["cut_off"]).sum())
    failed = sum(count for count, _ in errors.values())
    _, example = errors[commonest]
    names = {WARMUP: "warm-up requests", group_run.cooldown_number: "cool-down requests"}
    return f"{failed} of {sent} {names.get(number, 'requests')} failed ({commonest}: {example[:200]})"


def _meets_objectives(stage: StageResult) -> bool:
    outcomes = [objective.met for _, objective in stage.goals()]
    return stage.judged and bool(outcomes) and all(outcomes)


def _tpot_drifts(successes: Records) -> bool:
    if len(successes) < 3:
        return False
    medians_ms = [float(np.median(third)) for third in np.array_split(time_per_token_ms(successes), 3)]
    return max(medians_ms) > (1 + _MAX_TPOT_DRIFT) * min(medians_ms)


def _short_warmup(stage: StageResult, period: Period) -> Problem | None:
    """The verdict decides from this problem whether an objective could have been missed on a full server."""
    queued_ms = stage.ttft_ms.p50 - stage.ttft_ms.min if stage.ttft_ms else 0  # A server with a queue is full.
    reply_s = (stage.e2e_ms.p50 - queued_ms) / 1e3 if stage.e2e_ms else 0
    filling_s = conversation_s(period, reply_s)
    missing_s = filling_s - period.start_s
    if missing_s <= max(_MAX_SILENT_S, _MAX_SILENT_SHARE * stage.window.seconds):
        return None
    subject = "conversation" if filling_s > reply_s else "reply"
    cure = "raise load.warmup" if period.start_s else "remove load.warmup: 0s"
    message = (
        f"a {subject} takes {missing_s:.1f} s longer than the warm-up, so the server was not full, and throughput and"
        f" latency read low; {cure}"
    )
    is_slight = missing_s <= max(_MAX_NOTED_S, _MAX_NOTED_SHARE * stage.window.seconds)
    return Problem.of(ProblemKind.SHORT_WARMUP, message, "Note" if is_slight else "NotComparable")


def _growing_latency(group_run: GroupRun, stage: StageResult, period: Period, records: Records) -> Problem | None:
    """A latency that still grows would miss any objective in a longer stage."""
    measured = successes_in_order(records)
    whole_group = successes_in_order(group_run.record_store.records)
    if is_overloaded(measured, period.gamma_shape) and is_overloaded(whole_group, period.gamma_shape):
        message = (
            f"the server does not keep up with this rate: the wait grew by {backlog_growth(measured) * 1e3:.0f} ms each"
            " second, so a longer stage would read slower"
        )
        return Problem.of(ProblemKind.OVERLOADED, message, "Failed" if _meets_objectives(stage) else "Note")
    if group_run.still_slowing and _tpot_drifts(measured):
        message = (
            f"replies were still getting slower after a warm-up of {period.start_s:.0f} s, so the server is at or past"
            " its limit; lower the rate, or raise load.warmup"
        )
        effect: Effect = "Invalid" if _meets_objectives(stage) else "NotComparable"
        return Problem.of(ProblemKind.SHORT_WARMUP, message, effect)
    return None


def _stuck_users(group_run: GroupRun, stage: StageResult, period: Period) -> Problem | None:
    """A user who hangs in a warm-up request is missing from the window, and from the stage's own figures."""
    warmup = group_run.record_store.records_of(WARMUP)
    overhang_s = ends_s(warmup) - period.start_s
    failed = int((has_failed(warmup) & (overhang_s > 0)).sum())
    was_refused_throughout = not stage.requests.sent and has_failed(warmup).any()
    if was_refused_throughout or failed > group_run.spec.max_error_rate * (failed + stage.requests.sent):
        message = f"{describe_failures(group_run, WARMUP)}, which held their users into the window"
        return Problem.of(ProblemKind.USERS_STUCK, message, error_kind=group_run.record_store.commonest_error(WARMUP))
    if not stage.e2e_ms:
        return None
    is_stuck = (overhang_s > 0) & (warmup["took_ms"] > 2 * stage.e2e_ms.max)
    stuck_s = overhang_s[is_stuck].clip(max=stage.window.seconds).sum()
    stuck_share = stuck_s / (period.concurrency * stage.window.seconds)
    if stuck_share > _MAX_SILENT_SHARE:
        message = (
            f"users spent {stuck_share:.0%} of the window in warm-up requests far slower than any that was measured (up"
            f" to {warmup['took_ms'].max() / 1e3:.1f} s); raise load.warmup if the server was cold"
        )
        return Problem.of(ProblemKind.USERS_STUCK, message, "NotComparable")
    return None


def _rate_problems(group_run: GroupRun, stage: StageResult, period: Period, records: Records) -> Iterator[Problem]:
    is_flat = period.rate == period.end_rate and not period.trace_columns
    growing = None
    if is_flat and group_run.stage_group.cooldown:
        growing = _growing_latency(group_run, stage, period, records)
    # A search has its own test for a growing queue, and a stop in the cool-down has already named the cause.
    if growing and not group_run.spec.load.search and group_run.stopped_s == math.inf:
        yield growing
    # An overloaded server's replies are slow because it is full, and at a rate of 0 an empty server is right.
    if not growing and period.rate and (short_warmup := _short_warmup(stage, period)):
        yield short_warmup
    asked = (period.rate + period.end_rate) / 2 * stage.window.seconds
    if abs((period.count or 0) - asked) > _MAX_COUNT_DEVIATION * asked:
        message = f"the rate gives {asked:.2g} requests in this time, and {period.count} were sent; lengthen it"
        yield Problem.of(ProblemKind.LOAD_DIFFERS, message)


def _concurrency_problems(group_run: GroupRun, stage: StageResult, period: Period) -> Iterator[Problem]:
    if stuck_users := _stuck_users(group_run, stage, period):
        yield stuck_users
    elif not stage.requests.sent:
        message = "no request started in the window, as replies take longer than it lasts; raise the stage's duration"
        yield Problem.of(ProblemKind.NO_REQUESTS, message)
    if period.count and period.count < period.concurrency and not group_run.stage_group.cooldown:
        message = f"{period.count} requests cannot keep {period.concurrency} in flight; raise the stage's requests"
        yield Problem.of(ProblemKind.LOAD_DIFFERS, message)


def coverage_problems(group_run: GroupRun, number: int, stage: StageResult, records: Records) -> Iterator[Problem]:
    """The problems of the stage that is period `number`. `records` are its own."""
    if stage.stopped_early:
        return
    if number == 1 and (failures := describe_failures(group_run, WARMUP)):
        yield Problem.of(ProblemKind.WARMUP_ERRORS, failures)
    if stage.sampling_error:
        message = (
            f"median TPOT or throughput may be {stage.sampling_error:.0%} off, since replies varied widely and the"
            " stage reached its default limit; set a longer duration"
        )
        yield Problem.of(ProblemKind.IMPRECISE, message)
    period = group_run.stage_group.periods[number]
    if period.concurrency:
        yield from _concurrency_problems(group_run, stage, period)
    else:
        yield from _rate_problems(group_run, stage, period, records)


def drain_problem(previous: RecordStore, left_in_flight: int | None) -> Problem | None:
    """The problem of a stage, if the server may still work on requests of the previous stage group.

    `left_in_flight` is how many of them the server still shows, or None if it does not say.
    """
    if left_in_flight:
        message = (
            f"the server still had {left_in_flight} more requests in flight than before the previous stage;"
            " raise load.timeout so that none is left behind, or measure this stage in a run of its own"
        )
        return Problem.of(ProblemKind.NOT_DRAINED, message)
    gave_up = previous.has_error(ErrorKind.TIMEOUT) or previous.cut_off > 0
    if left_in_flight is None and gave_up:
        message = (
            "the previous stage gave up on requests, and the server does not show whether it still worked on them;"
            " set the target's podSelector, or measure this stage in a run of its own"
        )
        return Problem.of(ProblemKind.DRAIN_UNKNOWN, message)
    return None
