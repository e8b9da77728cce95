"""Records for each period how much CPU a worker had, whether it read on time, and whether its clock was set."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from latbench.analysis.records import WorkerHealth
from latbench.runner.event_loop import EventLoop


class _ProcessStats(NamedTuple):
    """Totals that the operating system keeps for this process."""

    at_s: float
    cpu_s: float
    starved_s: float
    """The time for which it was ready to run and had no core."""
    throttled_s: float
    min_offset_s: float
    max_offset_s: float
    """The wall clock less the monotonic one lies between these two, and changes only when the wall clock is set."""


def _read_text(path: Path) -> str:
    """Empty where there is no such file, as on other systems than Linux."""
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _find_cpu_stat_file() -> Path:
    """A container sees its own cgroup as the root. Elsewhere, /proc names it."""
    root = Path("/sys/fs/cgroup")
    folders = []
    for line in _read_text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # cgroup v2 names no controller
            folders.append(root / controllers / path.lstrip("/"))
    files = [folder / "cpu.stat" for folder in (*folders, root / "cpu", root)]
    return next((file for file in files if "throttled" in _read_text(file)), files[-1])


_CPU_STAT = _find_cpu_stat_file()
_SCHEDSTAT = Path("/proc/self/schedstat")


def _read_process_stats() -> _ProcessStats:
    words = _read_text(_CPU_STAT).split()
    cpu_stat = dict(zip(words[::2], words[1::2], strict=True))
    # cgroup v2 has the first of these, and v1 the second.
    throttled_s = int(cpu_stat.get("throttled_usec", 0)) / 1e6 + int(cpu_stat.get("throttled_time", 0)) / 1e9
    schedstat = _read_text(_SCHEDSTAT).split()
    starved_s = int(schedstat[1]) / 1e9 if schedstat else 0
    before, wall, after = time.monotonic(), time.time(), time.monotonic()
    return _ProcessStats(after, time.process_time(), starved_s, throttled_s, wall - after, wall - before)


def _clock_step_s(earlier: _ProcessStats, later: _ProcessStats) -> float:
    return max(later.min_offset_s - earlier.max_offset_s, earlier.min_offset_s - later.max_offset_s, 0)


class HealthRecorder:
    def __init__(self, periods: int, event_loop: EventLoop) -> None:
        self._health = [WorkerHealth() for _ in range(periods)]
        self._event_loop = event_loop
        self._process_stats = _read_process_stats()
        self._min_round_trip_us: int | None = None

    def note_round_trip(self, round_trip_us: int) -> None:
        if round_trip_us:
            self._min_round_trip_us = min(round_trip_us, self._min_round_trip_us or round_trip_us)

    def update(self, period: int) -> dict[int, WorkerHealth]:
        """Adds all since the last call to this period. Returns its health and that of the one before, by number."""
        health, event_loop = self._health[period], self._event_loop
        before, now = self._process_stats, _read_process_stats()
        self._process_stats = now
        health.seconds += now.at_s - before.at_s
        health.cpu_s += now.cpu_s - before.cpu_s
        health.starved_s += now.starved_s - before.starved_s
        health.throttled_s += now.throttled_s - before.throttled_s
        health.longest_stall_s = max(health.longest_stall_s, event_loop.longest_stall_ns / 1e9)
        health.merged_reads += event_loop.merged_reads
        health.unstamped_reads += event_loop.unstamped_reads
        health.round_trip_us = self._min_round_trip_us
        event_loop.merged_reads = event_loop.unstamped_reads = event_loop.longest_stall_ns = 0
        for affected in self._health[: period + 1]:  # Earlier periods may still have requests in flight.
            affected.clock_step_s = max(affected.clock_step_s, _clock_step_s(before, now))
        return {number: self._health[number] for number in range(max(0, period - 1), period + 1)}
