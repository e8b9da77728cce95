"""Connects kopf's watches to the reconcile functions."""
