"""Measures the latency of LLM servers. This package is the load generator and the command line."""

__version__ = "0.2.0"
