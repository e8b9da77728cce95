"""Measures how far latbench and its peers are from the true latencies. See docs/contributing/benchmark.md."""
