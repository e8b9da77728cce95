"""Readers of the files that users bring: manifests, prompts and traces."""
