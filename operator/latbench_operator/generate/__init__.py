"""Generates the CRDs, the JSON schemas and the reference pages from the code. `make generate` runs it."""
