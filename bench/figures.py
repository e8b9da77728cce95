"""Figures drawn from repeated runs, and their form in a table."""

from collections import Counter
from statistics import median

ACCURATE_MS = 1
ON_TIME_TTFT_MS = 110


def dig(run, *path):
    for key in path:
        run = run.get(key) if run else None
    return run


def values(runs, *path):
    return [abs(value) for run in runs if (value := dig(run, *path)) is not None]


def number(value):
    return (
        f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.{2 if value >= 0.1 else 3}f}"
    )


def middle(runs, *path):
    found = values(runs, *path)
    return number(median(found)) if found else ""


def spread(runs, *path):
    """The median, with the range where the run was repeated."""
    found = values(runs, *path)
    return middle(runs, *path) + (f" ({number(min(found))} to {number(max(found))})" if len(found) > 1 else "")


def worst_error_ms(run):
    return max((abs(error["p99"]) for error in run.get("error_ms", {}).values()), default=float("inf"))


def kept_rate(run):
    """Whether all requests succeeded and arrived at the rate, within 1% plus three standard deviations of chance."""
    if run["failed"] or not run["succeeded"]:
        return False
    return run["sent_per_s"] >= run["load"]["rate"] * (0.99 - 3 / run["succeeded"] ** 0.5)


def referee_kept_up(run):
    """A referee that is behind still tells the truth, but its tokens come more slowly than the rate implies."""
    return run["true_ms"]["ttft"]["p50"] <= ON_TIME_TTFT_MS


def held(runs):
    """Whether most runs kept their rate and were accurate. A stage that latbench itself rejects has not held."""
    good = [run for run in runs if kept_rate(run) and worst_error_ms(run) <= ACCURATE_MS and run.get("valid", True)]
    return sum(map(referee_kept_up, good)) > len(runs) / 2


def verdict(runs):
    valid = sum(run["valid"] for run in runs)
    counts = Counter(kind for run in runs for kind in run["problems"])
    kinds = ", ".join(kind if n == len(runs) else f"{kind} in {n}" for kind, n in sorted(counts.items()))
    word = {len(runs): "valid", 0: "invalid"}.get(valid, f"{valid} of {len(runs)} valid")
    return word + (f": {kinds}" if kinds else "")
