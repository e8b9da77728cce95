"""A worker's account of its own health, segment by segment."""

from latbench.analysis.process_stats import clock_step_s, read_vitals
from latbench.analysis.records import Health
from latbench.runner.loop_monitor import Pulse


class Checkup:
    def __init__(self, segments: int, pulse: Pulse) -> None:
        self._health = [Health() for _ in range(segments)]
        self._pulse = pulse
        self._vitals = read_vitals()
        self._round_trip_us: int | None = None

    def note_round_trip(self, round_trip_us: int) -> None:
        if round_trip_us:
            self._round_trip_us = min(round_trip_us, self._round_trip_us or round_trip_us)

    def update(self, current: int) -> dict[int, Health]:
        """Adds all since the last call to the current segment. Returns that one and the one before, by number."""
        health, pulse = self._health[current], self._pulse
        before, now = self._vitals, read_vitals()
        self._vitals = now
        health.seconds += now.at_s - before.at_s
        health.cpu_s += now.cpu_s - before.cpu_s
        health.starved_s += now.starved_s - before.starved_s
        health.throttled_s += now.throttled_s - before.throttled_s
        health.longest_stall_s = max(health.longest_stall_s, pulse.longest_stall_ns / 1e9)
        health.merged_reads += pulse.merged_reads
        health.unstamped_reads += pulse.unstamped_reads
        health.round_trip_us = self._round_trip_us
        pulse.merged_reads = pulse.unstamped_reads = pulse.longest_stall_ns = 0
        for other in self._health[: current + 1]:  # earlier segments may still have requests in flight
            other.clock_step_s = max(other.clock_step_s, clock_step_s(before, now))
        return {number: self._health[number] for number in range(max(0, current - 1), current + 1)}
