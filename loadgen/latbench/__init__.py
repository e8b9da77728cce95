"""Measures LLM serving latency. Nothing in this package needs a cluster."""

__version__ = "0.1.0"
