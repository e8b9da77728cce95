"""Reads what pods say about themselves. Nothing here calls the API server."""
