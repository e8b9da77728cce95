"""Reconciles a LatencyBenchmark: observes it, applies the next step and writes its status."""
