"""Measures how far the latencies that latbench and its peers report are from the truth. See docs/benchmark.md."""
