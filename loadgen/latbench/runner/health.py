"""A worker's account of its own health, period by period."""

from latbench.analysis.process_stats import clock_step_s, read_process_stats
from latbench.analysis.records import WorkerHealth
from latbench.runner.loop_monitor import LoopMonitor


class HealthRecorder:
    def __init__(self, periods: int, loop_monitor: LoopMonitor) -> None:
        self._health = [WorkerHealth() for _ in range(periods)]
        self._loop_monitor = loop_monitor
        self._process_stats = read_process_stats()
        self._round_trip_us: int | None = None

    def note_round_trip(self, round_trip_us: int) -> None:
        if round_trip_us:
            self._round_trip_us = min(round_trip_us, self._round_trip_us or round_trip_us)

    def update(self, current: int) -> dict[int, WorkerHealth]:
        """Adds all since the last call to the current period. Returns that one and the one before, by number."""
        health, loop_monitor = self._health[current], self._loop_monitor
        before, now = self._process_stats, read_process_stats()
        self._process_stats = now
        health.seconds += now.at_s - before.at_s
        health.cpu_s += now.cpu_s - before.cpu_s
        health.starved_s += now.starved_s - before.starved_s
        health.throttled_s += now.throttled_s - before.throttled_s
        health.longest_stall_s = max(health.longest_stall_s, loop_monitor.longest_stall_ns / 1e9)
        health.merged_reads += loop_monitor.merged_reads
        health.unstamped_reads += loop_monitor.unstamped_reads
        health.round_trip_us = self._round_trip_us
        loop_monitor.merged_reads = loop_monitor.unstamped_reads = loop_monitor.longest_stall_ns = 0
        for other in self._health[: current + 1]:  # earlier periods may still have requests in flight
            other.clock_step_s = max(other.clock_step_s, clock_step_s(before, now))
        return {number: self._health[number] for number in range(max(0, current - 1), current + 1)}
