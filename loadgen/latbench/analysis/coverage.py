"""Whether a stage's window held the load that its name says, on a server in its steady state."""

import math
from collections.abc import Iterator

import numpy as np

from latbench.analysis.group_run import Course, ends_s, has_failed
from latbench.analysis.records import Records
from latbench.analysis.steadiness import backlog_growth, in_order_sent, is_overloaded, token_times_ms, with_turns_s
from latbench.plan.commands import Segment
from latbench.result.stage import Problem, StageResult

_NOTABLE = 0.02
_MISLEADING = 0.1
_MIN_MISLEADING_S = 1
_MAX_TPOT_DRIFT = 0.03
_PROMISED_ERROR = 0.03


def failures_in(course: Course, number: int) -> str:
    """Such as `3 of 20 warm-up requests failed (Timeout: ...)`. Empty if none of the segment's requests failed."""
    errors, records = course.ledger.errors[number], course.ledger.records
    if not errors:
        return ""
    sent = int(((records["segment"] == number) & ~records["cut_off"]).sum())
    failed = sum(count for count, _ in errors.values())
    kind = max(errors, key=lambda kind: errors[kind][0])
    phase = "warm-up " if number == 0 else "cool-down " if number > len(course.stages) else ""
    return f"{failed} of {sent} {phase}requests failed ({kind}: {errors[kind][1][:200]})"


def _meets_objectives(stage: StageResult) -> bool:
    outcomes = [goal.met for _, goal in stage.goals()]
    return stage.judged and bool(outcomes) and all(outcomes)


def _tpot_drifts(records: Records) -> bool:
    if len(succeeded := in_order_sent(records)) < 3:
        return False
    medians_ms = [float(np.median(third)) for third in np.array_split(token_times_ms(succeeded), 3)]
    return max(medians_ms) > (1 + _MAX_TPOT_DRIFT) * min(medians_ms)


def _unfilled(stage: StageResult, segment: Segment) -> Iterator[Problem]:
    queued_ms = stage.ttft_ms.p50 - stage.ttft_ms.min if stage.ttft_ms else 0  # A server with a queue is full.
    reply_s = (stage.e2e_ms.p50 - queued_ms) / 1e3 if stage.e2e_ms else 0
    filling_s = with_turns_s(segment, reply_s)
    missing_s = filling_s - segment.start_s
    if missing_s <= max(0.1, _NOTABLE * stage.window.seconds):
        return
    message = (
        f"a {'conversation' if filling_s > reply_s else 'reply'} takes {missing_s:.1f} s longer than the warm-up, so"
        " the server was not full, and throughput and latency read low; "
    )
    message += "raise load.warmup" if segment.start_s else "remove load.warmup: 0s"
    if missing_s <= max(_MIN_MISLEADING_S, _MISLEADING * stage.window.seconds):
        yield Problem(kind="ShortWarmup", effect="Note", message=message)
    else:
        # The verdict decides from this whether an objective could have been missed on a full server.
        yield Problem(kind="ShortWarmup", effect="NotComparable", message=message)


def _unsteady(course: Course, stage: StageResult, segment: Segment, records: Records) -> Iterator[Problem]:
    """A latency that still grows would miss any objective in a longer stage."""
    measured = in_order_sent(records)
    whole_leg = in_order_sent(course.ledger.records)
    if is_overloaded(measured, segment.shape) and is_overloaded(whole_leg, segment.shape):
        message = (
            f"the server does not keep up with this rate: the wait grew by {backlog_growth(measured) * 1e3:.0f} ms each"
            " second, so a longer stage would read slower"
        )
        yield Problem(kind="Overloaded", effect="Failed" if _meets_objectives(stage) else "Note", message=message)
    elif course.still_slowing and _tpot_drifts(records):
        message = (
            f"replies were still getting slower after a warm-up of {segment.start_s:.0f} s, so the server is at or past"
            " its limit; lower the rate, or raise load.warmup"
        )
        effect = "Invalid" if _meets_objectives(stage) else "NotComparable"
        yield Problem.model_validate({"kind": "ShortWarmup", "effect": effect, "message": message})


def _stragglers(course: Course, stage: StageResult, segment: Segment) -> Iterator[Problem]:
    """A user who hangs in a warm-up request is missing from the window, and from the stage's own figures."""
    warmup = course.ledger.records[course.ledger.records["segment"] == 0]
    overhang_s = ends_s(warmup) - segment.start_s
    failed = int((has_failed(warmup) & (overhang_s > 0)).sum())
    was_refused_throughout = not stage.requests.sent and has_failed(warmup).any()
    if was_refused_throughout or failed > course.spec.max_error_rate * (failed + stage.requests.sent):
        message = f"{failures_in(course, 0)}, which held their users into the window"
        yield Problem(kind="UsersStuck", effect="Failed", message=message)
    elif stage.e2e_ms:
        stuck = (overhang_s > 0) & (warmup["took_ms"] > 2 * stage.e2e_ms.max)
        share = overhang_s[stuck].clip(max=stage.window.seconds).sum() / (segment.concurrency * stage.window.seconds)
        if share > _NOTABLE:
            message = (
                f"users spent {share:.0%} of the window in warm-up requests far slower than any that was measured (up"
                f" to {warmup['took_ms'].max() / 1e3:.1f} s); raise load.warmup if the server was cold"
            )
            yield Problem(kind="UsersStuck", effect="NotComparable", message=message)


def _rate_problems(course: Course, stage: StageResult, segment: Segment, records: Records) -> Iterator[Problem]:
    is_flat = segment.rate == segment.end_rate and not segment.recording
    unsteady = list(_unsteady(course, stage, segment, records)) if is_flat and course.leg.cooldown else []
    # A search has its own test for a growing queue, and a stop in the cool-down has already named the cause.
    if not course.spec.load.search and course.stopped_s == math.inf:
        yield from unsteady
    # An overloaded server's replies are slow because it is full, and at a rate of 0 an empty server is right.
    if not unsteady and segment.rate:
        yield from _unfilled(stage, segment)
    asked = (segment.rate + segment.end_rate) / 2 * stage.window.seconds
    if abs((segment.count or 0) - asked) > 0.1 * asked:
        message = f"the rate gives {asked:.2g} requests in this time, and {segment.count} were sent; lengthen it"
        yield Problem(kind="LoadDiffers", effect="NotComparable", message=message)


def _concurrency_problems(course: Course, stage: StageResult, segment: Segment) -> Iterator[Problem]:
    yield from (stuck := list(_stragglers(course, stage, segment)))
    if not stage.requests.sent and not stuck:
        message = "no request started in the window, as replies take longer than it lasts; raise the stage's duration"
        yield Problem(kind="NoRequests", effect="Invalid", message=message)
    if segment.count and segment.count < segment.concurrency and not course.leg.cooldown:
        message = f"{segment.count} requests cannot keep {segment.concurrency} in flight; raise the stage's requests"
        yield Problem(kind="LoadDiffers", effect="NotComparable", message=message)


def coverage_problems(course: Course, number: int, stage: StageResult, records: Records) -> Iterator[Problem]:
    """`records` are the stage's own."""
    segment = course.leg.segments[number]
    if stage.stopped_early:
        return
    if number == 1 and (failures := failures_in(course, 0)):
        yield Problem(kind="WarmupErrors", effect="Note", message=failures)
    if (error := 2 * course.standard_error) > _PROMISED_ERROR:
        message = (
            f"median TPOT or throughput may be {error:.0%} off, since replies varied widely and the stage reached its"
            " default limit; set a longer duration"
        )
        yield Problem(kind="Imprecise", effect="Note", message=message)
    if segment.concurrency:
        yield from _concurrency_problems(course, stage, segment)
    else:
        yield from _rate_problems(course, stage, segment, records)
