"""Seeded faults against benchmarks on the local test cluster. See docs/contributing/studies.md."""
