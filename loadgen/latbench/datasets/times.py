"""Turns a trace's column of times into seconds."""

import math
import re
from array import array
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.datasets.source import quote
from latbench.errors import BadInput
from latbench.spec.workload import TimeUnit

_EPOCH = datetime(1970, 1, 1)
_UNITS_PER_S = {"Seconds": 1, "Milliseconds": 1e3, "Microseconds": 1e6, "Nanoseconds": 1e9}
_GROUPED_WITH_DECIMALS = re.compile(r"[1-9]\d{0,2}(,\d{3})+\.\d+")
_MAX_TIME = 1e19
_MAX_SPAN_S = 1e9
_UNIX_SECONDS = (1.5e9, 2.2e9)  # 2017 to 2039
# Below these mean gaps between rows, seconds are as likely as milliseconds.
_MIN_FRACTIONAL_GAP_MS = 100
_MIN_WHOLE_GAP_MS = 10
_MIN_MOONCAKE_GAP_MS = 2
_ISO_ADVICE = "write times as 2023-11-16 18:17:03.979"
_DATE_AND_TIME = re.compile(
    r"(.{6,40}?)[\sT,]+(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s*(?:([AP])\.?M\.?)?"
    r"\s*(?:Z|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)?)?",
    re.IGNORECASE,
)
_UNAMBIGUOUS_LAYOUTS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y")
# The ways to read a date such as 01/02/2024. One file follows one of them.
_DAY_MONTH_ORDERS = [("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")]


def _midnight_s(date: str, order: tuple[str, ...]) -> float | None:
    without_punctuation = " ".join(re.findall(r"[^\W_]+", date))
    for layout in _UNAMBIGUOUS_LAYOUTS + order:
        with suppress(ValueError):
            return (datetime.strptime(without_punctuation, layout) - _EPOCH).total_seconds()
    return None


def _iso_time_s(text: str) -> float | None:
    """None unless the text is an ISO date with a time of day. One without a zone is taken as UTC."""
    if ":" not in text and "T" not in text:
        return None
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        return None
    return parsed.timestamp() if parsed.tzinfo else (parsed - _EPOCH).total_seconds()


class DateColumn:
    """Dates with a time of day. Whether the day or the month comes first is decided once all are known."""

    def __init__(self) -> None:
        self._seconds, self._days = array("d"), array("I")
        self._dates: dict[str, tuple[int, int]] = {}  # The day's number and first line.
        # Day 0 stands for ISO times, which are complete.
        self._midnights_s = {order: [0.0] for order in _DAY_MONTH_ORDERS}

    def add(self, value: Any, line: int) -> None:
        text = str(value).strip()
        seconds = _iso_time_s(text)
        day = 0
        if seconds is None:
            day, seconds = self._day_and_seconds(text, line)
        self._days.append(day)
        self._seconds.append(seconds)

    def _day_and_seconds(self, text: str, line: int) -> tuple[int, float]:
        parts = _DATE_AND_TIME.fullmatch(text) if len(text) < 80 else None
        if not parts or int(parts[2]) > (12 if parts[5] else 23):
            raise BadInput(f"line {line}: the time {quote(text)} is not a date with a time of day; {_ISO_ADVICE}")
        date, hour, minute, second, am_or_pm, sign, zone_hours, zone_minutes = parts.groups()
        hours = int(hour)
        if am_or_pm:
            hours = hours % 12 + (12 if am_or_pm.upper() == "P" else 0)
        seconds = hours * 3600 + int(minute) * 60 + float(second.replace(",", ".") if second else 0)
        if sign:
            offset_s = int(zone_hours) * 3600 + int(zone_minutes or 0) * 60
            seconds -= offset_s if sign == "+" else -offset_s
        if date not in self._dates:
            self._add_date(date, line)
        day, _ = self._dates[date]
        return day, seconds

    def _add_date(self, date: str, line: int) -> None:
        self._dates[date] = len(self._dates) + 1, line
        for order in list(self._midnights_s):
            midnight_s = _midnight_s(date, order)
            if midnight_s is None:
                del self._midnights_s[order]
            else:
                self._midnights_s[order].append(midnight_s)
        if not self._midnights_s:
            raise BadInput(
                f"line {line}: {quote(date)} is no date, or is not written like those above it; {_ISO_ADVICE}"
            )

    def seconds(self) -> NDArray[np.float64]:
        days = np.asarray(self._days)
        first, *others = (np.array(midnights)[days] for midnights in self._midnights_s.values())
        for other in others:
            # Only gaps matter, so a trace within one day needs no decision.
            differs = first - first[0] != other - other[0]
            if differs.any():
                day = max(days[differs.argmax()], 1)
                date = list(self._dates)[day - 1]
                _, line = self._dates[date]
                raise BadInput(f"line {line}: in {quote(date)} the day or the month may come first; {_ISO_ADVICE}")
        return np.asarray(first + self._seconds)


class NumberColumn:
    """Times as numbers, whose unit may be known only once all are read."""

    def __init__(self, separator: str) -> None:
        self._values = array("d")
        self._has_decimal_points = False
        # Semicolons separate the columns where a comma is the decimal mark, and there a point groups thousands.
        self._ambiguous_number = re.compile(r"[1-9]\d{0,2}" + ("[.,]" if separator == ";" else ",") + r"\d{3}")

    def add(self, value: Any, line: int) -> None:
        try:
            number = float(value) if type(value) in (int, float) else self._parse(str(value).strip(), line)
        except (ValueError, OverflowError):
            number = math.nan
        if not abs(number) < _MAX_TIME:
            raise BadInput(f"line {line}: the time is {quote(value)}; write a number")
        self._values.append(number)

    def _parse(self, text: str, line: int) -> float:
        if text.isdecimal():
            return float(text)
        if _GROUPED_WITH_DECIMALS.fullmatch(text):
            return float(text.replace(",", ""))
        if not self._ambiguous_number.fullmatch(text):
            self._has_decimal_points |= text.count(".") == 1
        elif not (self._has_decimal_points and "." in text):
            raise BadInput(f"line {line}: the time {text} may have thousands or decimals; save the numbers unformatted")
        return float("".join(text.split()).replace(",", "."))

    def why_not_milliseconds(self, has_mooncake_blocks: bool) -> str | None:
        """The evidence for another unit, if any. Mooncake uses milliseconds, but others use its column names too."""
        values = np.asarray(self._values)
        mean_gap = np.ptp(values) / max(len(values) - 1, 1)
        if not mean_gap:
            return None
        if _UNIX_SECONDS[0] <= values.min() <= _UNIX_SECONDS[1]:
            return "they look like Unix times in seconds"
        if values.min() > _UNIX_SECONDS[1] * 1000:
            return "they look like Unix times in microseconds or nanoseconds"
        if (values % 1).any():
            min_gap_ms = _MIN_FRACTIONAL_GAP_MS
        else:
            min_gap_ms = _MIN_MOONCAKE_GAP_MS if has_mooncake_blocks else _MIN_WHOLE_GAP_MS
        if mean_gap < min_gap_ms:
            return f"seconds give {1 / mean_gap:.3g} requests a second, and milliseconds give {1000 / mean_gap:,.0f}"
        return None

    def seconds(self, unit: TimeUnit) -> NDArray[np.float64]:
        values = np.asarray(self._values)
        at_s = np.asarray((values - values.min()) / _UNITS_PER_S[unit])
        if at_s.max() > _MAX_SPAN_S:
            raise BadInput(
                f"as {unit.lower()}, the times span over 30 years; check them, and load.replay.trace.timeUnit"
            )
        return at_s


def is_date(value: Any) -> bool:
    """Whether a time is meant as a date, and not as a number."""
    return bool(re.search(r"\d[-/:T]\d", str(value)))
