"""What the operating system says about a worker's share of the processor, and about the clock."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple


class ProcessStats(NamedTuple):
    at_s: float
    cpu_s: float
    starved_s: float
    throttled_s: float
    earliest_offset_s: float
    latest_offset_s: float
    """The wall clock less the steady one lies between these two, and changes only when the wall clock is set."""


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):  # Linux only
        return path.read_text()
    return ""


def _cpu_stat_file() -> Path:
    """A container sees its own cgroup as the root; elsewhere /proc names it."""
    root = Path("/sys/fs/cgroup")
    groups = [line.split(":", 2) for line in _text(Path("/proc/self/cgroup")).splitlines()]
    own = [root / kinds / path.lstrip("/") for _, kinds, path in groups if {"cpu", ""} & set(kinds.split(","))]
    files = [folder / "cpu.stat" for folder in (*own, root / "cpu", root)]
    return next((file for file in files if "throttled" in _text(file)), files[-1])


_CPU_STAT = _cpu_stat_file()
_SCHEDSTAT = Path("/proc/self/schedstat")


def read_process_stats() -> ProcessStats:
    words = _text(_CPU_STAT).split()
    stat = dict(zip(words[::2], words[1::2], strict=True))
    throttled_s = int(stat.get("throttled_usec", 0)) / 1e6 + int(stat.get("throttled_time", 0)) / 1e9
    starved_s = int((_text(_SCHEDSTAT) or "0 0").split()[1]) / 1e9
    before, wall, after = time.monotonic(), time.time(), time.monotonic()
    return ProcessStats(after, time.process_time(), starved_s, throttled_s, wall - after, wall - before)


def clock_step_s(earlier: ProcessStats, later: ProcessStats) -> float:
    return max(later.earliest_offset_s - earlier.latest_offset_s, earlier.earliest_offset_s - later.latest_offset_s, 0)
