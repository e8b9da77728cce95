"""Whether a stage's window held the load that its name says."""

from collections.abc import Iterator

from latbench.analysis.course import ends_s
from latbench.analysis.records import Records
from latbench.planning.orders import Segment
from latbench.result.stage import Problem, StageResult

_NOTABLE = 0.02
_MISLEADING = 0.25


def _unfilled(stage: StageResult, segment: Segment) -> Iterator[Problem]:
    reply_s = stage.e2e_ms.p50 / 1e3 if stage.e2e_ms else 0
    filling_s = max(mold.turns * reply_s + (mold.turns - 1) * mold.think_s for mold in segment.molds)
    missing_s, talks = filling_s - segment.start_s, filling_s > reply_s
    if missing_s > max(0.1, _NOTABLE * stage.window.seconds):
        yield Problem(
            kind="ShortWarmup",
            effect="NotComparable" if talks and missing_s > _MISLEADING * stage.window.seconds else "Note",
            message=f"a {'conversation' if talks else 'reply'} takes {missing_s:.1f} s longer than the warm-up, so the"
            " server was still filling and throughput reads low; raise load.warmup",
        )


def _stragglers(stage: StageResult, segment: Segment, warmup: Records, max_error_rate: float) -> Iterator[Problem]:
    """A user who hangs in a warm-up request is missing from the window, and from the stage's own figures."""
    overhang_s = ends_s(warmup) - segment.start_s
    failed = int((~warmup["ok"] & (overhang_s > 0)).sum())
    if failed > max_error_rate * (failed + stage.requests.sent):
        message = f"{failed} requests from the warm-up failed inside the window, and held their users until then"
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


def coverage_problems(
    stage: StageResult, segment: Segment, warmup: Records, max_error_rate: float, stopped: bool
) -> Iterator[Problem]:
    """`warmup` holds the warm-up's requests if this stage follows it."""
    if stopped:
        return
    if failed := int((~warmup["ok"]).sum()):
        yield Problem(kind="WarmupErrors", effect="Note", message=f"{failed} of {len(warmup)} warm-up requests failed")
    if not segment.concurrency:
        yield from _unfilled(stage, segment)
        asked = (segment.rate + segment.end_rate) / 2 * stage.window.seconds
        if abs((segment.count or 0) - asked) > 0.1 * asked:
            message = f"the rate gives {asked:.2g} requests in this time, and {segment.count} were sent; lengthen it"
            yield Problem(kind="LoadDiffers", effect="NotComparable", message=message)
        return
    yield from (stuck := list(_stragglers(stage, segment, warmup, max_error_rate)))
    if not stage.requests.sent and not stuck:
        message = "no request started in the window, as replies take longer than it lasts; raise the stage's duration"
        yield Problem(kind="NoRequests", effect="Invalid", message=message)
    if segment.count and segment.count < segment.concurrency:
        message = f"{segment.count} requests cannot keep {segment.concurrency} in flight; raise the stage's requests"
        yield Problem(kind="LoadDiffers", effect="NotComparable", message=message)
