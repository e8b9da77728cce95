"""The reference page on reasons, problems and request errors, made from the enums that define them."""

import inspect
import math
from collections.abc import Iterable, Sequence

from latbench.reasons import ErrorKind, Explained, FaultReason, ProblemKind, ScheduleReason, VerdictReason
from latbench_operator.notices.notice import NoticeReason
from latbench_operator.waits import Reason

_INTRODUCTION = """# Reasons and problems

latbench names each cause in one word, and gives the details in a message. Look the word up here.
This page is generated from the code by `make generate`.

| Where you saw the word | Section |
|---|---|
| `verdict.reason` of a result, or the reason of a finished benchmark | [Verdicts](#verdicts) |
| `problems[].kind` of a stage or a target | [Problems](#problems) |
| `errors[].kind` of a stage | [Failed requests](#failed-requests) |
| `error.reason` of a target | [Faults](#faults), or [In a cluster](#in-a-cluster) |
| `reason` of a target in a benchmark's status, or of an Event | [In a cluster](#in-a-cluster) |
| A condition or an Event of a schedule | [Schedules](#schedules) |
| An Event about a notice | [Notices](#notices) |
"""
_PROBLEMS = """A problem is a finding that bears on the figures of a stage or a target. It has one of four effects.

- `Invalid`: latbench or its environment was at fault. The stage cannot pass, and is neither ranked nor compared.
- `Failed`: the server was at fault. The stage does not pass.
- `NotComparable`: the figures are valid, but they are kept out of rankings and baselines.
- `Note`: worth knowing when you read the figures."""
_IN_A_CLUSTER = """The operator shows the reason as soon as a target has to wait.
If the wait outlasts its limit, the reason becomes the target's `error`.
The target's finished stages are kept, and the other targets go on. Raise `spec.run` to try again."""


def _section(title: str, introduction: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"## {title}", "", introduction, "", f"| {' | '.join(headings)} |", "|" + "---|" * len(headings)]
    lines += [f"| `{word}` | {' | '.join(cells)} |" for word, *cells in rows]
    return "\n".join(lines) + "\n"


def _plain_section(title: str, heading: str, enum: type[Explained]) -> str:
    rows = [(member, member.help) for member in enum]
    return _section(title, inspect.getdoc(enum) or "", (heading, "Meaning"), rows)


def _duration(seconds: float) -> str:
    if seconds % 3600 == 0:
        return f"{seconds / 3600:g} h"
    if seconds % 60 == 0:
        return f"{seconds / 60:g} min"
    return f"{seconds:g} s"


def _limit(reason: Reason) -> str:
    if reason.timeout_s == 0:
        return "Fails at once"
    if reason.timeout_s == math.inf:
        return "No limit"
    if reason.setting:
        return f"{_duration(reason.timeout_s)}, or {reason.setting}"
    return _duration(reason.timeout_s)


def reasons_page() -> str:
    problems = [(kind, kind.effect, kind.help) for kind in ProblemKind]
    waits = [(reason, _limit(reason), reason.help) for reason in Reason]
    sections = [
        _plain_section("Verdicts", "Reason", VerdictReason),
        _section("Problems", _PROBLEMS, ("Problem", "Usual effect", "Meaning"), problems),
        _plain_section("Failed requests", "Error", ErrorKind),
        _plain_section("Faults", "Reason", FaultReason),
        _section("In a cluster", _IN_A_CLUSTER, ("Reason", "Limit", "Meaning"), waits),
        _plain_section("Schedules", "Reason", ScheduleReason),
        _plain_section("Notices", "Reason", NoticeReason),
    ]
    return "\n".join([_INTRODUCTION, *sections])
