"""Builds the objects that the operator creates. Nothing here calls the API server."""
