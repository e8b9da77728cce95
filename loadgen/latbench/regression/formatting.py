"""Puts the gate's findings, and the changes that may explain them, into words."""

from latbench.regression.band import HIGHER_IS_BETTER
from latbench.regression.history import latency_of
from latbench.result.formatting import number
from latbench.result.regression import Change, Finding, Regression

MAX_LISTED = 4
_UNITS = {
    "throughput": " tokens/s",
    "inputRate": " inputs/s",
    "goodput": " requests/s",
    "capacity": "",
    "errorRate": "",
}
_FIELDS = {
    "imageDigest": "image digest",
    "serverVersion": "server version",
    "gpuDriver": "GPU driver",
    "latbenchVersion": "latbench",
}


def listed(items: list[str]) -> str:
    """Short enough that what follows it survives the limit on a result's texts."""
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more


def label(figure: str) -> str:
    metric, _, percentile = figure.partition(".")
    return (
        f"{percentile} {metric.upper()}"
        if percentile
        else figure.replace("errorRate", "error rate").replace("inputRate", "throughput")
    )


def amount(figure: str, value: float) -> str:
    return f"{number(value * 100)}%" if figure == "errorRate" else number(value)


def unit(figure: str) -> str:
    return _UNITS.get(figure, " ms")


def _change_range(finding: Finding) -> str:
    low, high = finding.change_low, finding.change_high
    return "" if low is None or high is None else f"{low:+.1%} to {high:+.1%}"


def _value(figure: str, value: float | None) -> str:
    return "failed requests" if value is None else amount(figure, value) + unit(figure)


def describe_finding(finding: Finding) -> str:
    """Such as: p95 TTFT +23% (180 to 221 ms, and 219 ms in a second run)."""
    second = ""
    if finding.confirmed is not None:
        second = f", {'and' if finding.confirmed else 'but'} {_value(finding.figure, finding.second_value)}"
        second += " in a second run"
    figure, before = finding.figure, amount(finding.figure, finding.baseline)
    if finding.value is None:
        latency = latency_of(figure)
        holders = "requests that failed or gave no answer" if latency and latency.needs_answer else "failed requests"
        return f"{label(figure)} is held by {holders} (was {before}{unit(figure)}{second})"
    change = "" if finding.change is None or figure == "errorRate" else f" {finding.change:+.0%}"
    amounts = f"{before} to {amount(figure, finding.value)}{unit(figure)}"
    if change and (change_range := _change_range(finding)):
        return f"{label(figure)} {finding.change:+.1%} ({amounts}; likely range {change_range})"
    return f"{label(figure)}{change} ({amounts}{second})"


def describe_outcome(finding: Finding) -> str:
    """A figure inside its band may still have moved far, so it is not called unchanged."""
    if finding.method == "Rounds" and finding.outcome == "Unchanged":
        return "Within the limit"
    if finding.confirmed is not None:
        return "Regressed twice" if finding.confirmed else "Did not repeat"
    return "Within noise" if finding.outcome == "Unchanged" else finding.outcome


def describe_baseline(regression: Regression) -> str:
    """Empty where the baseline is not earlier runs, or the result does not name them."""
    runs = regression.baseline_runs
    if not runs:
        return ""
    first = f"{runs.first} of {runs.first_finished_at:%Y-%m-%d %H:%M %Z}"
    if runs.count == 1:
        return f"The baseline is the run {first}."
    last = f"{runs.last} of {runs.last_finished_at:%Y-%m-%d %H:%M %Z}"
    return f"The baseline is the mean of {runs.count} runs, from {first} to {last}."


def finding_cells(finding: Finding) -> dict[str, str]:
    """By heading, for a table."""
    figure = finding.figure
    second = "" if finding.confirmed is None else f", then {_value(figure, finding.second_value)}"
    has_rounds = finding.method == "Rounds"
    cells = {
        "Baseline": amount(figure, finding.baseline) + unit(figure),
        "Candidate" if has_rounds else "This run": _value(figure, finding.value) + second,
        "Change": "" if finding.change is None else f"{finding.change:+z.1%}",
    }
    if has_rounds:
        limit = finding.low if figure in HIGHER_IS_BETTER else finding.high
        is_relative = figure != "errorRate" and finding.baseline
        limit_text = f"{limit / finding.baseline - 1:+.1%}" if is_relative else amount(figure, limit)
        return cells | {"Likely range": _change_range(finding), "Limit": limit_text}
    return cells | {
        "Noise band": f"{amount(figure, finding.low)} to {amount(figure, finding.high)}",
    }


def describe_change(change: Change) -> str:
    """Such as: image v0.35.0 to v0.36.0."""
    field = _FIELDS.get(change.field, change.field)
    before, after = change.before, change.after
    since = f" (since {change.since:%Y-%m-%d})" if change.since else ""
    if before is None or after is None:
        setting = f"{field} {before or after or ''}".strip()
        verb = "added" if before is None else "removed"
        return f"{setting} {verb}{since}"
    if change.field == "imageDigest":
        before, after = (digest.rpartition(":")[2][:12] for digest in (before, after))
    elif change.field == "image" and before.rpartition(":")[0] == after.rpartition(":")[0]:
        before, after = (image.rpartition(":")[2] for image in (before, after))
    return f"{field} {before or 'set'} to {after or 'set'}{since}"
