"""LatencyBenchmarkSchedule: starts runs on time, records them in a history, and reports regressions."""
