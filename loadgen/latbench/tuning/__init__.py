"""Searches for the server settings with which a managed target serves the most within the objectives."""
