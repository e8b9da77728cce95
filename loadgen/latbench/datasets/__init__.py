"""Reads the prompt files and traces that users bring."""
