"""Cluster tests that do not fit CI's time. `make clouds` runs them, with the fixtures of the end-to-end tests."""

from e2e.conftest import api, gpu_pools, ns  # noqa: F401
