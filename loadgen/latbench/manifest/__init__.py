"""Reads manifests, and explains what is wrong with them."""
