"""The error of each client's p99 TTFT against the request rate, as SVG on logarithmic axes."""

from math import log10
from statistics import median

from bench.figures import kept_rate, values
from bench.parts import RATES, accuracy_runs
from bench.run_store import TOOLS

COLOURS = ("#0072b2", "#d55e00", "#e69f00", "#009e73", "#cc79a7", "#555555")  # told apart with colour blindness too
DECADES_MS = (0.001, 0.01, 0.1, 1, 10, 100, 1000, 10000)


def _x(rate):
    return round(100 + 380 * log10(rate / RATES[0]) / log10(RATES[-1] / RATES[0]))


def _y(error_ms):
    return round(370 - 45 * log10(min(max(error_ms, DECADES_MS[0]), DECADES_MS[-1]) / DECADES_MS[0]))


def _text(x, y, text, anchor="start"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="#222">{text}</text>'


def _dot(x, y, colour, filled=True):
    return (
        f'<circle cx="{x}" cy="{y}" r="4.5" stroke="{colour}" stroke-width="2" fill="{colour if filled else "#fff"}"/>'
    )


def _series(by_rate, colour):
    errors = {rate: found for rate, runs in by_rate.items() if (found := values(runs, "error_ms", "ttft", "p99"))}
    points = " ".join(f"{_x(rate)},{_y(median(found))}" for rate, found in errors.items())
    yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
    for rate, found in errors.items():
        yield f'<path d="M{_x(rate)} {_y(min(found))}V{_y(max(found))}" stroke="{colour}"/>'
        yield _dot(_x(rate), _y(median(found)), colour, all(map(kept_rate, by_rate[rate])))


def plot(run_store):
    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 425" font-family="sans-serif" font-size="13">',
        '<rect width="760" height="425" fill="#fff"/>',
        _text(20, 28, "Error of the reported p99 TTFT in ms, each client on one core (lower is better)"),
        _text(290, 412, "requests per second asked for", "middle"),
        *(_text(_x(rate), 392, rate, "middle") for rate in RATES),
    ]
    for ms in DECADES_MS:
        lines += [f'<path d="M75 {_y(ms)}H505" stroke="#ddd"/>', _text(68, _y(ms) + 4, f"{ms:,}", "end")]
    for row, (tool, colour) in enumerate(zip(TOOLS, COLOURS, strict=True)):
        lines += _series(accuracy_runs(run_store, tool), colour)
        lines += [_dot(528, 60 + 24 * row, colour), _text(540, 64 + 24 * row, TOOLS[tool].title.replace("`", ""))]
    lines += [_dot(528, 220, "#222", filled=False), _text(540, 224, "did not send the rate")]
    return "\n".join([*lines, "</svg>\n"])
